"""The kernel that runs one stage of a graph of real tensors.

The arena has a row for each sample. A block's warps are shared out evenly among its tokens, as teams.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from bitloc.engine import instructions as codes
from bitloc.engine.cuda import products
from bitloc.engine.cuda.runtime import ALL_LANES, Array, device_function, device_kernel
from bitloc.engine.instructions import Instruction, attention, bent, instruction_at, pooled
from bitloc.jit import inline

WARPS = 24  # which 1, 2, 3, 4 and 8 tokens share evenly


class _Team(NamedTuple):
    first: int
    rows: int
    """The block's tokens."""
    row: int
    """Which of them is this team's. In a sample's last block, it may be none."""
    member: int
    size: int


def room(op: Instruction) -> int:
    """The scores, or the words of signs, that each token needs beside the arena."""
    if op.code == codes.ATTEND:
        return op.groups * op.tokens_in
    return op.groups * products.STEP * _steps(op) if op.code == codes.BINARY_PRODUCT else 1


@device_kernel(
    "int64[:, ::1], float64[::1], int32[::1], float32[::1], uint32[:, :, ::1], float64[:, ::1], float64[::1], "
    "uint32[::1], int64, int64, int64, int64"
)
def run_stage(
    instructions: Array, reals: Array, whole: Array, floats: Array, packed: Array, arenas: Array, all_scores: Array,
    all_signs: Array, first: int, end: int, rows: int, room: int,
) -> None:  # fmt: skip
    tokens, size = instruction_at(instructions, first).tokens, 32 * WARPS // rows
    sample, part = divmod(cuda.blockIdx.x, (tokens + rows - 1) // rows)
    team = _Team(part * rows, min(rows, tokens - part * rows), cuda.threadIdx.x // size, cuda.threadIdx.x % size, size)
    arena, mine = arenas[sample], cuda.blockIdx.x * rows * room
    scores, signs, moments = all_scores[mine:], all_signs[mine:], cuda.shared.array((WARPS, 2), np.float64)
    for n in range(first, end):
        op = instruction_at(instructions, n)
        table, constants = whole[op.table :], reals[op.constants :]
        if op.code == codes.TOKENWISE:
            _tokenwise(op, team, arena, table, reals, moments)
        elif op.code == codes.BINARY_PRODUCT:
            _take_signs(op, team, arena, table, constants, signs, room)
            cuda.syncthreads()
            _count(op, team, signs, room, packed, whole[op.corrections :], arena)
        elif op.code == codes.ATTEND:
            _attend(op, team, arena, table, constants, scores[team.row * room :])
        elif op.code == codes.BLEND:
            _blend(op, team, arena, table, constants)
        else:
            _product(op, team, arena, table, floats[op.weights :])
        cuda.syncthreads()


@device_function
def _at(array: Array, index: int) -> float:
    """Unsigned, or each index would be checked for counting from the end."""
    return array[np.uint64(index)]


@device_function
def _split(number: int, divisor: int) -> tuple[int, int]:
    """`divmod` of small positive numbers. The signed 64-bit one takes several times as long."""
    quotient = int(np.int64(np.uint32(number) // np.uint32(divisor)))
    return quotient, number - quotient * divisor


@device_function
def _warp_total(x: float) -> float:
    for step in range(5):
        x += cuda.shfl_xor_sync(ALL_LANES, x, 1 << step)
    return x


@device_function
def _tokenwise(op: Instruction, team: _Team, arena: Array, steps: Array, reals: Array, moments: Array) -> None:
    """A value stays in its register from one `normalize` to the next."""
    token, width = team.first + team.row, op.width if team.row < team.rows else 0
    given, out, first, mean, gain = op.source + token * width, op.target + token * width, 0, 0.0, 1.0
    while True:
        end = first
        while end < op.taps and _at(steps, 3 * end) != codes.NORMALIZE:
            end += 1
        c, total, squares = team.member, 0.0, 0.0
        while c < width:  # `range` with a step would divide, in 64 bits
            x = (_at(arena, given + c) - mean) * gain
            for step in range(first, end):
                x = _stepped(x, steps[3 * step :], token, c, width, arena, reals)
            arena[np.uint64(out + c)] = x
            c, total, squares = c + team.size, total + x, squares + x * x
        if end == op.taps:
            return
        mean, square = _team_totals(team, total / op.width, squares / op.width, moments)
        gain, given, first = 1 / math.sqrt(max(square - mean * mean, 0.0) + reals[op.constants]), out, end + 1


@device_function
def _stepped(x: float, step: Array, token: int, c: int, width: int, arena: Array, reals: Array) -> float:
    code, start, size = step[0], step[1], step[2]
    if code == codes.PLACE:
        return x + _at(reals, start + token * width + c)
    if code != codes.ADD and code != codes.TIMES:
        return bent(code, x, reals[start:], c, width)
    if size > width:
        y = pooled(arena[start + token * size :], size, c, width)
    else:
        y = _at(arena, start + token * size + (c if size == width else _split(c, size)[1]))
    return x + y if code == codes.ADD else x * y


@device_function
def _team_totals(team: _Team, a: float, b: float, moments: Array) -> tuple[float, float]:
    a, b = _warp_total(a), _warp_total(b)
    if cuda.laneid == 0:
        moments[cuda.threadIdx.x >> 5, 0], moments[cuda.threadIdx.x >> 5, 1] = a, b
    cuda.syncthreads()
    a = b = 0.0
    if cuda.laneid < team.size >> 5:
        warp = team.row * (team.size >> 5) + cuda.laneid
        a, b = moments[warp, 0], moments[warp, 1]
    cuda.syncthreads()
    return _warp_total(a), _warp_total(b)


@inline
def _steps(op: Instruction) -> int:
    """The matrix instructions that it takes to cover one group's inputs."""
    return (op.taps * op.width_in // op.groups + 32 * products.STEP - 1) // (32 * products.STEP)


@device_function
def _take_signs(
    op: Instruction, team: _Team, arena: Array, table: Array, offsets: Array, signs: Array, room: int
) -> None:
    """Lay out the signs under each token's window, group after group: a thread for each, and so a warp for a word."""
    share, length, cells = op.width_in // op.groups, 32 * products.STEP * _steps(op), (team.first + team.row) * op.taps
    bit = team.member
    while team.row < team.rows and bit < op.groups * length:
        group, within = _split(bit, length)
        tap, c = _split(within, share)
        cell, c = _at(table, cells + tap) if tap < op.taps else -1, group * share + c
        positive = cell >= 0 and _at(arena, op.source + cell * op.width_in + c) + _at(offsets, c) >= 0
        word = cuda.ballot_sync(ALL_LANES, positive)
        if cuda.laneid == 0:
            signs[team.row * room + (bit >> 5)] = word
        bit += team.size


@device_function
def _count(
    op: Instruction, team: _Team, signs: Array, room: int, packed: Array, corrections: Array, arena: Array
) -> None:
    """A warp for each tile of outputs. The block's tokens are the first of the tile's rows."""
    outputs, steps, row = op.width // op.groups, _steps(op), cuda.laneid >> 2
    tiles, job = (outputs + products.OUTPUTS - 1) // products.OUTPUTS, np.int64(cuda.threadIdx.x >> 5)
    while job < op.groups * tiles:
        group, tile = _split(job, tiles)
        at = min(row, team.rows - 1) * room + group * products.STEP * steps + (cuda.laneid & 3)
        weights, counts = op.weights // products.STEP_BYTES + job * steps, products.no_counts()
        for step in range(steps):
            low, high = _at(signs, at + products.STEP * step), _at(signs, at + products.STEP * step + 4)
            counts = products.counted(low, low, high, high, packed[weights + step], counts)
        for o in range(8):
            output, token = products.output(tile, o), team.first + row
            if row < team.rows and output < outputs:
                output += group * outputs
                correction = _at(corrections, op.padded * token * op.width + output)
                arena[np.uint64(op.target + token * op.width + output)] = correction + products.total(counts, 0, o)
        job += WARPS


@device_function
def _product(op: Instruction, team: _Team, arena: Array, table: Array, weights: Array) -> None:
    """`weights` is (taps·channels, outputs)."""
    token, output = team.first + team.row, team.member
    while team.row < team.rows and output < op.width:
        total = 0.0
        for tap in range(op.taps):
            cell = _at(table, token * op.taps + tap)
            given, column = op.source + cell * op.width_in, tap * op.width_in * op.width + output
            for c in range(op.width_in if cell >= 0 else 0):
                total += _at(arena, given + c) * _at(weights, column + c * op.width)
        arena[op.target + token * op.width + output] = total
        output += team.size


@device_function
def _blend(op: Instruction, team: _Team, arena: Array, table: Array, weights: Array) -> None:
    token, c = team.first + team.row, team.member
    while team.row < team.rows and c < op.width:
        total = 0.0
        for tap in range(op.taps):
            cell = _at(table, token * op.taps + tap)
            if cell >= 0:
                total += _at(weights, tap * op.width + c) * _at(arena, op.source + cell * op.width + c)
        arena[op.target + token * op.width + c] = total
        c += team.size


@device_function
def _attend(op: Instruction, team: _Team, arena: Array, table: Array, levels: Array, scores: Array) -> None:
    """A warp for each score, then for each head's softmax, and then a thread for each channel."""
    keys, values, others, size = table[0], table[1], op.tokens_in, op.width // op.groups
    token, heads = team.first + team.row, op.groups if team.row < team.rows else 0
    pair = team.member >> 5
    while pair < heads * others:
        head, other = _split(pair, others)
        c, score = head * size + cuda.laneid, 0.0
        while c < (head + 1) * size:
            score += _at(arena, op.source + token * op.width + c) * _at(arena, keys + other * op.width + c)
            c += 32
        score = _warp_total(score)
        if cuda.laneid == 0:
            scores[pair] = score
        pair += team.size >> 5
    cuda.syncthreads()
    head = team.member >> 5
    while head < heads:
        _soften(scores[head * others :], others, size, levels, op.taps)
        head += team.size >> 5
    cuda.syncthreads()
    c = team.member
    while c < heads * size:
        first, total = _split(c, size)[0] * others, 0.0
        for other in range(others):
            total += _at(scores, first + other) * _at(arena, values + other * op.width + c)
        arena[op.target + token * op.width + c] = total
        c += team.size


@device_function
def _soften(scores: Array, count: int, size: int, levels: Array, stepped: int) -> None:
    top, total = -math.inf, 0.0
    for other in range(cuda.laneid, count, 32):
        top = max(top, scores[other])
    for step in range(5):
        top = max(top, cuda.shfl_xor_sync(ALL_LANES, top, 1 << step))
    for other in range(cuda.laneid, count, 32):
        scores[other] = math.exp((scores[other] - top) / math.sqrt(np.float64(size)))
        total += scores[other]
    total = _warp_total(total)
    for other in range(cuda.laneid, count, 32):
        scores[other] = attention(scores[other], total, levels, stepped)
