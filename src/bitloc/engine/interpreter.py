"""The kernel that runs a `Listing` on the CPU."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from bitloc.engine import instructions as codes
from bitloc.engine.forms import FORMS, SPAN, Form
from bitloc.engine.instructions import Instruction, attention, bent, instruction_at, pooled
from bitloc.engine.tiles import binary_tile, real_tile, sixteen_signs
from bitloc.jit import inline, kernel

_ROWS, _CHUNK = Form.rows, 4 * Form.rows


def real_block(form: Form) -> int:
    """The outputs in a tile of real products, so that its sums stay in registers."""
    return 32 if form.name == "avx512" else 8


def room(op: Instruction) -> int:
    """The values that each row of the kernel's buffers must hold."""
    if op.code == codes.ATTEND:
        return op.tokens_in
    if op.code in (codes.TOKENWISE, codes.BLEND):
        return 0
    signs = op.tokens_in * op.width_in // 16 if op.code == codes.BINARY_PRODUCT else 0
    return max(op.taps * op.width_in, op.width + SPAN, signs)


@cache
def kernel_for(form: Form) -> Callable[..., None]:
    number, block, word_bytes, lanes = FORMS.index(form), form.block, form.word_bytes, real_block(form)

    def run(
        instructions: np.ndarray, reals: np.ndarray, whole: np.ndarray, floats: np.ndarray, packed: np.ndarray,
        arena: np.ndarray, batch: int, room: int,
    ) -> None:  # fmt: skip
        patches, results = np.empty(_CHUNK * room), np.empty(_CHUNK * room)
        signs, words, sums = np.empty(batch * room, np.uint16), patches.view(np.uint32), results.view(np.int32)
        halves = patches.view(np.uint16)
        for n in range(len(instructions)):
            op = instruction_at(instructions, n)
            source, target, rows = arena[batch * op.source :], arena[batch * op.target :], batch * op.tokens
            table, constants = whole[op.table :], reals[op.constants :]
            if op.code == codes.TOKENWISE:
                _tokenwise(op, source, target, table, reals, arena, batch)
            elif op.code == codes.BLEND:
                _blend(op, source, target, table, constants, rows)
            elif op.code == codes.ATTEND:
                keys, values = arena[batch * table[0] :], arena[batch * table[1] :]
                _attend(op, source, keys, values, target, constants, patches[: op.tokens_in], rows)
            elif op.code == codes.PRODUCT:
                length, stride = op.taps * op.width_in, op.width + -op.width % lanes
                for first in range(0, rows, _CHUNK):
                    count = min(_CHUNK, rows - first)
                    _gather(op, source, table, op.width_in, 0, op.width_in, patches, length, first, count)
                    for output in range(0, stride, lanes):
                        for row in range(0, count, _ROWS):
                            real_tile(
                                lanes, patches, row * length, floats, op.weights + output * length, length, results,
                                row * stride + output, stride,
                            )  # fmt: skip
                    for row in range(count):
                        _copy(results[row * stride :], target[(first + row) * op.width :], op.width)
            else:
                pitch, outputs = op.width_in // 16, op.width // op.groups
                share, stride = pitch // op.groups, outputs + -outputs % block
                length = (op.taps * share + 1) // 2
                for row in range(batch * op.tokens_in):
                    for half in range(pitch):
                        signs[row * pitch + half] = sixteen_signs(
                            source, 16 * (row * pitch + half), constants, 16 * half
                        )
                for first in range(0, rows, _CHUNK):
                    count = min(_CHUNK, rows - first)
                    for group in range(op.groups):
                        _gather(op, signs, table, pitch, group * share, share, halves, 2 * length, first, count)
                        for output in range(0, stride, block):
                            weights = op.weights + (group * stride + output) * length * word_bytes
                            for row in range(0, count, _ROWS):
                                binary_tile(
                                    number, words, row * length, length, packed, weights, length, sums,
                                    row * stride + output, stride,
                                )  # fmt: skip
                        _corrected(op, sums, stride, whole[op.corrections :], target, group * outputs, first, count)

    run.__qualname__ = f"run_{form.name}"
    return kernel(run)


@inline
def _copy(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for n in range(count):
        target[n] = source[n]


@inline
def _gather(
    op: Instruction, source: np.ndarray, table: np.ndarray, pitch: int, offset: int, share: int, patches: np.ndarray,
    length: int, first: int, count: int,
) -> None:  # fmt: skip
    """Lay out what is under the window for some rows, `share` values a tap. Zeros fill the rest, up to whole tiles."""
    for n in range((count + -count % _ROWS) * length):
        patches[n] = 0
    for row in range(count):
        sample, token = divmod(first + row, op.tokens)
        for tap in range(op.taps):
            cell = table[token * op.taps + tap]
            if cell >= 0:
                start, to = (
                    np.uint64((sample * op.tokens_in + cell) * pitch + offset),
                    np.uint64(row * length + tap * share),
                )
                for n in range(np.uint64(share)):  # unsigned, or each index would be checked for counting from the end
                    patches[to + n] = source[start + n]


@inline
def _corrected(
    op: Instruction, sums: np.ndarray, stride: int, corrections: np.ndarray, target: np.ndarray, offset: int,
    first: int, count: int,
) -> None:  # fmt: skip
    for row in range(count):
        mine, out = sums[row * stride :], target[(first + row) * op.width + offset :]
        correction = corrections[op.padded * ((first + row) % op.tokens) * op.width + offset :]
        for n in range(op.width // op.groups):
            out[n] = np.int32(mine[n] + correction[n])


@inline
def _blend(
    op: Instruction, source: np.ndarray, target: np.ndarray, table: np.ndarray, weights: np.ndarray, rows: int
) -> None:
    width = op.width
    for row in range(rows):
        (sample, token), out = divmod(row, op.tokens), target[row * width :]
        for c in range(width):
            out[c] = 0.0
        for tap in range(op.taps):
            cell = table[token * op.taps + tap]
            if cell >= 0:
                x, weight = source[(sample * op.tokens_in + cell) * width :], weights[tap * width :]
                for c in range(width):
                    out[c] += weight[c] * x[c]


@inline
def _attend(
    op: Instruction, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, target: np.ndarray, levels: np.ndarray,
    shares: np.ndarray, rows: int,
) -> None:  # fmt: skip
    width, size = op.width, op.width // op.groups
    for row in range(rows):
        for head in range(0, width, size):
            query, out = queries[row * width + head :], target[row * width + head :]
            start, top, total = row // op.tokens * len(shares) * width + head, -np.inf, 0.0
            for other in range(len(shares)):
                key, score = keys[start + other * width :], 0.0
                for c in range(size):
                    score += query[c] * key[c]
                shares[other], top = score, max(top, score)
            for other in range(len(shares)):
                shares[other] = math.exp((shares[other] - top) / math.sqrt(size))
                total += shares[other]
            for c in range(size):
                out[c] = 0.0
            for other in range(len(shares)):
                value, share = values[start + other * width :], attention(shares[other], total, levels, op.taps)
                for c in range(size):
                    out[c] += share * value[c]


@inline
def _tokenwise(
    op: Instruction,
    source: np.ndarray,
    target: np.ndarray,
    steps: np.ndarray,
    reals: np.ndarray,
    arena: np.ndarray,
    batch: int,
) -> None:
    width = op.width
    for row in range(batch * op.tokens):
        x, given = target[row * width :], source[row * width :]
        gains, offsets = reals[steps[1] :], reals[steps[1] + width :]
        for c in range(width):
            x[c] = given[c] * gains[c] + offsets[c]
        for step in range(1, op.taps):
            code, start, size = steps[3 * step], steps[3 * step + 1], steps[3 * step + 2]
            if code in (codes.ADD, codes.TIMES):
                _combine(x, width, arena[batch * start + row * size :], size, code == codes.ADD)
            elif code == codes.PLACE:
                _combine(x, width, reals[start + row % op.tokens * width :], width, True)
            else:
                _apply(code, x, width, reals[start:], reals[op.constants])


@inline
def _combine(x: np.ndarray, width: int, other: np.ndarray, size: int, add: bool) -> None:
    if size <= width:
        for first in range(0, width, size):
            part = x[first:]
            for c in range(size):
                part[c] = part[c] + other[c] if add else part[c] * other[c]
    elif add and size == 4 * width:  # the usual widths get loops that the compiler can vectorize
        for c in range(width):
            x[c] += 0.25 * (other[4 * c] + other[4 * c + 1] + other[4 * c + 2] + other[4 * c + 3])
    elif add and size == 8 * width:
        for c in range(width):
            total = 0.0
            for n in range(8):
                total += other[8 * c + n]
            x[c] += 0.125 * total
    else:
        for c in range(width):
            y = pooled(other, size, c, width)
            x[c] = x[c] + y if add else x[c] * y


@inline
def _apply(code: int, x: np.ndarray, width: int, constants: np.ndarray, epsilon: float) -> None:
    if code == codes.NORMALIZE:
        mean = variance = 0.0
        for c in range(width):
            mean += x[c]
        mean /= width
        for c in range(width):
            variance += (x[c] - mean) ** 2
        gain = 1 / math.sqrt(variance / width + epsilon)
        for c in range(width):
            x[c] = (x[c] - mean) * gain
    elif code == codes.AFFINE:  # with the code known, each of these loops is vectorized
        _bend(codes.AFFINE, x, width, constants)
    elif code == codes.LEAK:
        _bend(codes.LEAK, x, width, constants)
    elif code == codes.SIGN:
        _bend(codes.SIGN, x, width, constants)
    else:
        _bend(code, x, width, constants)


@inline
def _bend(code: int, x: np.ndarray, width: int, constants: np.ndarray) -> None:
    for c in range(width):
        x[c] = bent(code, x[c], constants, c, width)
