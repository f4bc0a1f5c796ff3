"""The kernel that runs a `Program`.

Real values are float64. A window of the published networks takes millions of signs, so in float32 the order of a sum
decides one of them in most windows, and moves the pose by metres.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from bitloc.engine.forms import FORMS, Form
from bitloc.engine.real_operations import Attend, BinaryProduct, Blend, Product, Tokenwise
from bitloc.engine.tiles import binary_tile, real_tile, sixteen_signs
from bitloc.jit import inline, kernel

CODES = (Tokenwise, BinaryProduct, Product, Blend, Attend)
_TOKENWISE, _BINARY_PRODUCT, _PRODUCT, _BLEND, _ATTEND = range(len(CODES))
STEPS = ("affine", "normalize", "add", "leak", "sign", "place", "times", "gelu", "sigmoid")
_AFFINE, _NORMALIZE, _ADD, _LEAK, _SIGN, _PLACE, _TIMES, _GELU, _SIGMOID = range(len(STEPS))
_WHOLE = "code source target tokens_in width_in tokens width table count groups weights constants corrections padded"
INSTRUCTION = np.dtype([*((name, np.int64) for name in _WHOLE.split()), ("epsilon", np.float64)])
"""`source` and `target` are starts in the arena for a batch of one. `table` holds `count` taps a token, or steps."""
_ROWS, _CHUNK = Form.rows, 4 * Form.rows


def real_block(form: Form) -> int:
    """The outputs in a tile of real products, so that its sums stay in registers."""
    return 32 if form.name == "avx512" else 8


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
        for op in instructions:
            source, target, rows = arena[batch * op.source :], arena[batch * op.target :], batch * op.tokens
            table, constants = whole[op.table :], reals[op.constants :]
            if op.code == _TOKENWISE:
                _tokenwise(op, source, target, table, reals, arena, batch)
            elif op.code == _BLEND:
                _blend(op, source, target, table, constants, rows)
            elif op.code == _ATTEND:
                keys, values = arena[batch * table[0] :], arena[batch * table[1] :]
                _attend(op, source, keys, values, target, constants, patches[: op.tokens_in], rows)
            elif op.code == _PRODUCT:
                length, stride = op.count * op.width_in, op.width + -op.width % lanes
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
                length = (op.count * share + 1) // 2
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
    op: Any, source: np.ndarray, table: np.ndarray, pitch: int, offset: int, share: int, patches: np.ndarray,
    length: int, first: int, count: int,
) -> None:  # fmt: skip
    """Lay out what is under the window for some rows, `share` values a tap. Zeros fill the rest, up to whole tiles."""
    for n in range((count + -count % _ROWS) * length):
        patches[n] = 0
    for row in range(count):
        sample, token = divmod(first + row, op.tokens)
        for tap in range(op.count):
            cell = table[token * op.count + tap]
            if cell >= 0:
                start, to = (
                    np.uint64((sample * op.tokens_in + cell) * pitch + offset),
                    np.uint64(row * length + tap * share),
                )
                for n in range(np.uint64(share)):  # unsigned, or each index would be checked for counting from the end
                    patches[to + n] = source[start + n]


@inline
def _corrected(
    op: Any, sums: np.ndarray, stride: int, corrections: np.ndarray, target: np.ndarray, offset: int, first: int,
    count: int,
) -> None:  # fmt: skip
    for row in range(count):
        mine, out = sums[row * stride :], target[(first + row) * op.width + offset :]
        correction = corrections[op.padded * ((first + row) % op.tokens) * op.width + offset :]
        for n in range(op.width // op.groups):
            out[n] = np.int32(mine[n] + correction[n])


@inline
def _blend(op: Any, source: np.ndarray, target: np.ndarray, table: np.ndarray, weights: np.ndarray, rows: int) -> None:
    width = op.width
    for row in range(rows):
        (sample, token), out = divmod(row, op.tokens), target[row * width :]
        for c in range(width):
            out[c] = 0.0
        for tap in range(op.count):
            cell = table[token * op.count + tap]
            if cell >= 0:
                x, weight = source[(sample * op.tokens_in + cell) * width :], weights[tap * width :]
                for c in range(width):
                    out[c] += weight[c] * x[c]


@inline
def _attend(
    op: Any, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, target: np.ndarray, levels: np.ndarray,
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
                value, share = values[start + other * width :], shares[other] / total
                if op.count:
                    m0, m1, m2 = int(share > levels[0] / 2), int(shares[other] > 0.7), int(shares[other] > 0.9)
                    share = levels[0] * (m0 - m1 + levels[1] * (m1 - m2) + levels[2] * m2)
                for c in range(size):
                    out[c] += share * value[c]


@inline
def _tokenwise(
    op: Any, source: np.ndarray, target: np.ndarray, steps: np.ndarray, reals: np.ndarray, arena: np.ndarray, batch: int
) -> None:
    width = op.width
    for row in range(batch * op.tokens):
        x, given = target[row * width :], source[row * width :]
        gains, offsets = reals[steps[1] :], reals[steps[1] + width :]
        for c in range(width):
            x[c] = given[c] * gains[c] + offsets[c]
        for step in range(1, op.count):
            code, start, size = steps[3 * step], steps[3 * step + 1], steps[3 * step + 2]
            if code in (_ADD, _TIMES):
                _combine(x, width, arena[batch * start + row * size :], size, code == _ADD)
            elif code == _PLACE:
                _combine(x, width, reals[start + row % op.tokens * width :], width, True)
            else:
                _apply(code, x, width, reals[start:], op.epsilon)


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
            first, end, total = c * size // width, -(-(c + 1) * size // width), 0.0
            for n in range(first, end):
                total += other[n]
            x[c] = x[c] + total / (end - first) if add else x[c] * total / (end - first)


@inline
def _apply(code: int, x: np.ndarray, width: int, constants: np.ndarray, epsilon: float) -> None:
    if code == _AFFINE:
        offsets = constants[width:]
        for c in range(width):
            x[c] = x[c] * constants[c] + offsets[c]
    elif code == _NORMALIZE:
        mean = variance = 0.0
        for c in range(width):
            mean += x[c]
        mean /= width
        for c in range(width):
            variance += (x[c] - mean) ** 2
        gain = 1 / math.sqrt(variance / width + epsilon)
        for c in range(width):
            x[c] = (x[c] - mean) * gain
    elif code == _LEAK:
        for c in range(width):
            leaked = x[c] * constants[c]
            x[c] = x[c] if x[c] >= 0 else leaked
    elif code == _SIGN:
        for c in range(width):
            x[c] = 1.0 if x[c] >= 0 else -1.0
    elif code == _GELU:
        for c in range(width):
            x[c] *= 0.5 + 0.5 * math.erf(x[c] * math.sqrt(0.5))
    else:
        for c in range(width):
            x[c] = 1 / (1 + math.exp(-x[c]))
