"""Binary convolution on the tensor cores.

They count `a AND w` several times as fast as `a XOR w`, and for n bits the ±1 dot product follows from it:
n − 2·count(w) − 2·count(a) + 4·count(a AND w). The first two terms are each output's offset.

A warp fills a tile of 16 rows (the output columns of all images in turn) and 32 outputs. Lane 4·g + t holds rows
g and g + 8, and of each eight outputs the two from 2·t on.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import cuda
from numba.extending import intrinsic

from bitloc.engine.cuda.runtime import ALL_LANES, Array, device_function, device_kernel
from bitloc.engine.graph import unpack_bits

ROWS, OUTPUTS = 16, 32
"""Of a tile."""
STEP = 8  # words an instruction
STEP_BYTES = 4 * STEP * OUTPUTS
_CONVOLUTION = "uint32[:, :, ::1], uint32[:, :, :, ::1], int32[::1], int64, int64"


def arrange(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(outputs, words) weights as (tiles, steps, 8, lanes), so that a warp loads whole lines; and their offsets."""
    outputs, words = weights.shape
    padded = np.pad(weights, ((0, -outputs % OUTPUTS), (0, -words % STEP)))
    fragments = padded.reshape(len(padded) // OUTPUTS, 4, 8, -1, 2, 4).transpose(0, 3, 1, 4, 2, 5)
    offsets = 32 * words - 2 * unpack_bits(padded).sum(axis=1, dtype=np.int32)
    return fragments.reshape(len(fragments), -1, 8, 32), offsets.astype(np.int32)


@intrinsic
def _and_count(typing_context: Any, a0: Any, a1: Any, a2: Any, a3: Any, w0: Any, w1: Any, counts: Any) -> Any:
    """`counts` + count(a AND w) for 16 rows, 8 outputs and 256 bits, each spread over the warp."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        instruction = ir.InlineAsm(
            ir.FunctionType(ir.LiteralStructType([word] * 4), [word] * 10),
            "mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            ",".join(["=r"] * 4 + ["r"] * 10),
            side_effect=True,  # or the compiler may move it into a branch that only some lanes take
        )
        result = builder.call(instruction, [*args[:6], *(builder.extract_value(args[6], i) for i in range(4))])
        return context.make_tuple(builder, signature.return_type, [builder.extract_value(result, i) for i in range(4)])

    return counts(*[numba.uint32] * 6, counts), generate


@device_function
def no_counts() -> tuple:
    zeros = (np.int32(0), np.int32(0), np.int32(0), np.int32(0))
    return zeros, zeros, zeros, zeros, zeros


@device_function
def counted(a0: int, a1: int, a2: int, a3: int, w: Array, counts: tuple) -> tuple:
    """The counts after one more step of a tile's weights. Whole warps must call it."""
    lane = cuda.laneid
    return (
        _and_count(a0, a1, a2, a3, w[0, lane], w[1, lane], counts[0]),
        _and_count(a0, a1, a2, a3, w[2, lane], w[3, lane], counts[1]),
        _and_count(a0, a1, a2, a3, w[4, lane], w[5, lane], counts[2]),
        _and_count(a0, a1, a2, a3, w[6, lane], w[7, lane], counts[3]),
        _and_count(a0, a1, a2, a3, ALL_LANES, ALL_LANES, counts[4]),  # count(a), already in the lanes that need it
    )


@device_function
def total(counts: tuple, r: int, o: int) -> int:
    """This lane's sum for its r-th row and o-th output, less the output's offset."""
    both = counts[0] + counts[1] + counts[2] + counts[3]
    return 4 * both[4 * (o >> 1) + 2 * r + (o & 1)] - 2 * counts[4][2 * r]


@device_function
def _position(rows: int, weights: Array) -> tuple[int, int, bool]:
    """This lane's first row, its tile of outputs, and whether its warp has anything to do."""
    warp = cuda.grid(1) >> 5
    first = warp // len(weights) * ROWS
    return first + (cuda.laneid >> 2), warp % len(weights), first < rows


@device_function
def _tile(bits: Array, weights: Array, offsets: Array, size: int, stride: int, row: int, tile: int, out: Array) -> None:
    """Fill this lane's share of a tile's sums, (2 rows, 8 outputs). Whole warps must call it."""
    batch, columns, width = bits.shape
    per_image, ring, lane = np.uint32(columns // stride), columns * width, cuda.laneid
    images, starts = cuda.local.array(2, np.int64), cuda.local.array(2, np.int64)
    for r in range(2):
        at = np.uint32(min(row + 8 * r, batch * per_image - 1))  # spare rows repeat the last
        images[r], starts[r] = at // per_image * ring, at % per_image * stride * width
    counts = no_counts()
    for step in range(weights.shape[1]):
        word = STEP * step + (lane & 3)
        a0, a1 = _word(bits, images[0], starts[0], word, size), _word(bits, images[1], starts[1], word, size)
        a2 = _word(bits, images[0], starts[0], word + 4, size)
        a3 = _word(bits, images[1], starts[1], word + 4, size)
        counts = counted(a0, a1, a2, a3, weights[tile, step], counts)
    for r in range(2):
        for o in range(8):
            out[r, o] = offsets[output(tile, o)] + total(counts, r, o)


@device_function
def _word(bits: Array, image: int, start: int, word: int, size: int) -> np.uint32:
    """A word of the window that begins `start` words into an image and wraps around; zero past the window's end."""
    ring, at = bits.shape[1] * bits.shape[2], start + word
    return bits.flat[image + (at if at < ring else at - ring)] if word < size * bits.shape[2] else np.uint32(0)


@device_function
def output(tile: int, o: int) -> int:
    """Which output is this lane's o-th in a tile."""
    return OUTPUTS * tile + 8 * (o >> 1) + 2 * (cuda.laneid & 3) + (o & 1)


@device_kernel(f"{_CONVOLUTION}, int32[:, ::1]")
def convolve(bits: Array, weights: Array, offsets: Array, size: int, stride: int, sums: Array) -> None:
    """`sums` is (rows, outputs)."""
    row, tile, needed = _position(len(sums), weights)
    if needed:
        mine = cuda.local.array((2, 8), np.int32)
        _tile(bits, weights, offsets, size, stride, row, tile, mine)
        for r in range(2):
            for o in range(8):
                if row + 8 * r < len(sums) and output(tile, o) < sums.shape[1]:
                    sums[row + 8 * r, output(tile, o)] = mine[r, o]


@device_kernel(f"{_CONVOLUTION}, int32[::1], uint32[::1], uint32[:, ::1]")
def convolve_and_threshold(
    bits: Array, weights: Array, offsets: Array, size: int, stride: int, thresholds: Array, flips: Array, words: Array
) -> None:
    """The sums never leave the registers. A tile's outputs are one word of the (rows, outputs / 32) `words`."""
    row, tile, needed = _position(len(words), weights)
    if needed:
        mine = cuda.local.array((2, 8), np.int32)
        _tile(bits, weights, offsets, size, stride, row, tile, mine)
        for r in range(2):
            word = 0
            for o in range(8):
                word |= (mine[r, o] >= thresholds[output(tile, o)]) << (output(tile, o) & 31)
            word |= cuda.shfl_xor_sync(ALL_LANES, word, 1)
            word |= cuda.shfl_xor_sync(ALL_LANES, word, 2)
            if cuda.laneid & 3 == 0 and row + 8 * r < len(words):
                words[row + 8 * r, tile] = word ^ flips[tile]


@device_kernel("int32[:, ::1], int32[::1], uint32[::1], uint32[:, ::1]")
def threshold(sums: Array, thresholds: Array, flips: Array, words: Array) -> None:
    """A thread for each sum, and so a warp for each word."""
    row, channel = divmod(cuda.grid(1), sums.shape[1])
    if row < len(sums):
        word = cuda.ballot_sync(ALL_LANES, sums[row, channel] >= thresholds[channel])
        if cuda.laneid == 0:
            words[row, channel >> 5] = word ^ flips[channel >> 5]
