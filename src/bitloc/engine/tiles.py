"""The generators of matrix kernels, and the Numba functions that call what they emit."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from bitloc.engine.forms import FORMS, I32, I64, Form, declare, load_vector, splat
from bitloc.jit import kernel


def emit_tile(
    builder: Any, form: Form, bits: Any, bit_stride: Any, weights: Any, words: Any, sums: Any, sum_stride: Any
) -> None:
    """Emit `sums[row, output] = 32·words − 2·popcount(bits[row] XOR weights[output])` for one tile.

    `bits` and `sums` point at 32-bit values, with strides counted in them; `weights` points at arranged bytes.
    """
    wide = ir.VectorType(I32, form.lanes)
    grid = [(row, vector) for row in range(form.rows) for vector in range(form.vectors)]
    counters = {cell: cgutils.alloca_once(builder, form.counter) for cell in grid}
    totals = {cell: cgutils.alloca_once_value(builder, wide(None)) for cell in grid}

    with cgutils.for_range_slice(builder, I64(0), words, I64(form.safe_words)) as (start, _):
        end = builder.add(start, I64(form.safe_words))
        for counter in counters.values():
            builder.store(form.counter(None), counter)
        with cgutils.for_range(
            builder, builder.select(builder.icmp_signed("<", end, words), end, words), start
        ) as loop:
            offsets = [builder.add(builder.mul(bit_stride, I64(row)), loop.index) for row in range(form.rows)]
            values = [[builder.load(counters[row, v]) for v in range(form.vectors)] for row in range(form.rows)]
            next_weights = builder.gep(weights, [builder.mul(loop.index, I64(form.block * form.word_bytes))])
            form.count(builder, [builder.load(builder.gep(bits, [offset])) for offset in offsets], next_weights, values)
            for row, vector in grid:
                builder.store(values[row][vector], counters[row, vector])
        for cell in grid:
            widened = form.widen(builder, builder.load(counters[cell]))
            builder.store(builder.add(builder.load(totals[cell]), widened), totals[cell])

    length = splat(builder, builder.trunc(builder.mul(words, I64(32)), I32), form.lanes)
    for row, vector in grid:
        offset = builder.add(builder.mul(sum_stride, I64(row)), I64(vector * form.lanes))
        different = builder.load(totals[row, vector])
        address = builder.bitcast(builder.gep(sums, [offset]), wide.as_pointer())
        builder.store(builder.sub(length, builder.add(different, different)), address, align=4)


@intrinsic(prefer_literal=True)
def binary_tile(
    typing_context: Any, form: Any, bits: Any, first_bit: Any, bit_stride: Any, weights: Any, first_weight: Any,
    words: Any, sums: Any, first_sum: Any, sum_stride: Any,
) -> Any:  # fmt: skip
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left, right, out = (_pointer(context, builder, signature, args, at) for at in (1, 4, 7))
        emit_tile(builder, FORMS[form.literal_value], left, args[3], right, args[6], out, args[9])

    n = numba.int64
    return numba.void(form, bits, n, n, weights, n, n, sums, n, n), generate


@cache
def convolution_kernel(form: Form) -> Callable[..., None]:
    """The binary convolution in one form. Numba caches each apart, keyed by the numbers that it closes over."""
    number, rows, block, word_bytes = FORMS.index(form), form.rows, form.block, form.word_bytes

    def convolve(
        bits: np.ndarray, weights: np.ndarray, size: int, stride: int, sums: np.ndarray, first: int, last: int
    ) -> None:
        """Fill blocks `first` to `last` of `sums`, whose columns and outputs are padded to whole tiles."""
        batch, columns, width = bits.shape
        words, outputs = size * width, sums.shape[2]
        # With the first columns repeated at the end, every window is one run of words.
        ring = np.empty(((sums.shape[1] - 1) * stride + size, width), np.uint32)
        for n in range(batch):
            for column in range(len(ring)):
                source = column if column < columns else column % columns
                for word in range(width):
                    ring[column, word] = bits[n, source, word]
            for b in range(first, last):
                for row in range(0, sums.shape[1], rows):
                    binary_tile(
                        number, ring, row * stride * width, stride * width, weights, b * block * words * word_bytes,
                        words, sums, (n * sums.shape[1] + row) * outputs + b * block, outputs,
                    )  # fmt: skip

    convolve.__qualname__ = f"convolve_{form.name}"
    return kernel(convolve)


@kernel
def threshold(sums: np.ndarray, thresholds: np.ndarray, flips: np.ndarray, bits: np.ndarray) -> None:
    for n in range(bits.shape[0]):
        for column in range(bits.shape[1]):
            for word in range(bits.shape[2]):
                at = (n * sums.shape[1] + column) * sums.shape[2] + 32 * word
                bits[n, column, word] = _at_least(sums, at, thresholds, 32 * word) ^ flips[word]


@intrinsic
def _at_least(typing_context: Any, sums: Any, first_sum: Any, thresholds: Any, first_threshold: Any) -> Any:
    """32 comparisons as the bits of one word."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.VectorType(I32, 32)
        left, right = (load_vector(builder, _pointer(context, builder, signature, args, at), 0, wide) for at in (0, 2))
        return builder.bitcast(builder.icmp_signed(">=", left, right), I32)

    return numba.uint32(sums, numba.int64, thresholds, numba.int64), generate


@intrinsic
def sixteen_signs(typing_context: Any, values: Any, first_value: Any, offsets: Any, first_offset: Any) -> Any:
    """The bits of `values + offsets >= 0`, which holds for −0 too."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.VectorType(ir.DoubleType(), 16)
        left, right = (load_vector(builder, _pointer(context, builder, signature, args, at), 0, wide) for at in (0, 2))
        return builder.bitcast(builder.fcmp_ordered(">=", builder.fadd(left, right), wide(None)), ir.IntType(16))

    return numba.uint16(values, numba.int64, offsets, numba.int64), generate


@intrinsic(prefer_literal=True)
def real_tile(
    typing_context: Any, lanes: Any, values: Any, first_value: Any, weights: Any, first_weight: Any, length: Any,
    sums: Any, first_sum: Any, sum_stride: Any,
) -> Any:  # fmt: skip
    """`sums[row, output] = values[row] · weights[:, output]` in float64, for (length, lanes) float32 weights."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        count, size = lanes.literal_value, args[5]
        wide, narrow = ir.VectorType(ir.DoubleType(), count), ir.VectorType(ir.FloatType(), count)
        rows, columns, out = (_pointer(context, builder, signature, args, at) for at in (1, 3, 6))
        fused = declare(builder, f"llvm.fmuladd.v{count}f64", wide, 3)
        totals = [cgutils.alloca_once_value(builder, wide(None)) for _ in range(Form.rows)]
        with cgutils.for_range(builder, size) as loop:
            weight = builder.fpext(
                load_vector(builder, builder.gep(columns, [builder.mul(loop.index, I64(count))]), 0, narrow), wide
            )
            for row, total in enumerate(totals):
                value = builder.load(builder.gep(rows, [builder.add(builder.mul(size, I64(row)), loop.index)]))
                builder.store(builder.call(fused, [splat(builder, value, count), weight, builder.load(total)]), total)
        for row, total in enumerate(totals):
            address = builder.bitcast(builder.gep(out, [builder.mul(args[8], I64(row))]), wide.as_pointer())
            builder.store(builder.load(total), address, align=8)

    n = numba.int64
    return numba.void(lanes, values, n, weights, n, n, sums, n, n), generate


def _pointer(context: Any, builder: Any, signature: Any, args: Any, at: int) -> Any:
    """Into the array that is argument `at`, as far as the next argument says."""
    return builder.gep(context.make_array(signature.args[at])(context, builder, args[at]).data, [args[at + 1]])
