"""Finding heading and position near a hypothesis, by correlating a levelled scan with a blurred map.

The field holds a byte for each cell, in tiles that overlap by a window's width. One 64-bit load therefore scores a
point at eight shifts along x, and eight loads at all 64 shifts of the window.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from bitloc.jit import inline, kernel
from bitloc.registration.surfels import traits

WINDOW = 8
HEADINGS = 90
PEAK = 15
_TILE, _ROW = 32, 32 + WINDOW
_LAYER_STEPS = 1.5  # layers are thicker than cells are wide, to forgive a degree or two of tilt


class Field(NamedTuple):
    directory: np.ndarray
    """(layers, Y, X) int32 tile numbers; tile 0 is empty."""
    tiles: np.ndarray
    """Flat uint8."""
    step: float


Parts = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]


def make_field(parts: Parts, extent: np.ndarray, step: float) -> Field:
    """For surfels that come in parts, each of centroids and surfels, so that a large map is never unpacked at once."""
    return _paint(lambda: ((points, _worth(surfels)) for points, surfels in parts()), extent, step)


def paint_field(points: np.ndarray, peaks: np.ndarray, step: float) -> Field:
    """For points with x, y, z >= 0, each worth from 0 to 1."""
    return _paint(lambda: [(points, peaks)], points.max(axis=0), step)


def _worth(surfels: np.ndarray) -> np.ndarray:
    """Walls say most about where a scan is, foliage less, and floors and ceilings next to nothing."""
    normals, flat, _ = traits(surfels)
    return np.where(normals[:, 2] < 0.75, np.where(flat, 1.0, 0.8), np.where(flat, 0.3, 0.6))


def _paint(parts: Parts, extent: np.ndarray, step: float) -> Field:
    cell = np.array([step, step, step * _LAYER_STEPS])
    high = (extent / cell).astype(int) + 2
    directory, count = np.zeros((high[2] + 1, high[1] // _TILE + 1, high[0] // _TILE + 1), np.int32), 0
    for points, peaks in parts():
        count = _splat(points / cell, peaks * PEAK, directory, np.zeros(0, np.uint8), count)
    tiles = np.zeros((count + 1) * _ROW * _ROW, np.uint8)
    for points, peaks in parts():
        _splat(points / cell, peaks * PEAK, directory, tiles, count)
    return Field(directory, tiles, float(step))


@kernel
def _splat(cells: np.ndarray, peaks: np.ndarray, directory: np.ndarray, tiles: np.ndarray, count: int) -> int:
    """Number the tiles that the surfels touch and, when given `tiles`, paint each surfel as a blob."""
    for s in range(len(cells)):
        x, y, z = cells[s, 0], cells[s, 1], cells[s, 2]
        for k in range(max(0, math.floor(z - 0.5)), math.floor(z + 0.5) + 1):
            for v in range(max(0, (int(y) - 1 - WINDOW) // _TILE), (int(y) + 1) // _TILE + 1):
                for u in range(max(0, (int(x) - 1 - WINDOW) // _TILE), (int(x) + 1) // _TILE + 1):
                    if directory[k, v, u] == 0:
                        count += 1
                        directory[k, v, u] = count
                    if len(tiles) == 0:
                        continue
                    for j in range(max(int(y) - 1, v * _TILE), min(int(y) + 2, v * _TILE + _ROW)):
                        for i in range(max(int(x) - 1, u * _TILE), min(int(x) + 2, u * _TILE + _ROW)):
                            away = (i + 0.5 - x) ** 2 + (j + 0.5 - y) ** 2 + 0.7 * (k + 0.5 - z) ** 2
                            value = int(peaks[s] * min(1.0, max(0.0, 1.1 - 0.4 * away)) ** 2 + 0.5)
                            at = (directory[k, v, u] * _ROW + j - v * _TILE) * _ROW + i - u * _TILE
                            tiles[at] = max(tiles[at], value)
    return count


@intrinsic
def _add_windows(typing_context: Any, tiles: Any, starts: Any, sums: Any) -> Any:
    """`sums` (64 uint16) = the total of the 8×8 windows at `starts`, whose number is a multiple of 16."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, offsets, target = (
            context.make_array(t)(context, builder, a) for t, a in zip(signature.args, args, strict=True)
        )
        index, word = ir.IntType(64), ir.IntType(64)
        narrow, wide = ir.VectorType(ir.IntType(8), WINDOW), ir.VectorType(ir.IntType(16), WINDOW)
        totals = [numba.core.cgutils.alloca_once_value(builder, wide(None)) for _ in range(WINDOW)]
        with numba.core.cgutils.for_range(builder, builder.lshr(offsets.nitems, index(4))) as group:
            rows = [word(0)] * WINDOW  # sixteen values of at most 15 cannot carry from one byte into the next
            for point in range(16):
                slot = builder.add(builder.shl(group.index, index(4)), index(point))
                corner = builder.gep(source.data, [builder.load(builder.gep(offsets.data, [slot]))])
                for row in range(WINDOW):
                    address = builder.bitcast(builder.gep(corner, [index(row * _ROW)]), word.as_pointer())
                    rows[row] = builder.add(rows[row], builder.load(address, align=1))
            for total, bytes_ in zip(totals, rows, strict=True):
                builder.store(
                    builder.add(builder.load(total), builder.zext(builder.bitcast(bytes_, narrow), wide)), total
                )
        for row, total in enumerate(totals):
            address = builder.bitcast(builder.gep(target.data, [index(row * WINDOW)]), wide.as_pointer())
            builder.store(builder.load(total), address, align=2)

    return numba.void(tiles, starts, sums), generate


@inline
def _window_start(directory: np.ndarray, i: int, j: int, k: int) -> int:
    u, v, layer = np.uint64(i >> 5), np.uint64(j >> 5), np.uint64(k)
    inside = (
        (layer < np.uint64(directory.shape[0]))
        & (v < np.uint64(directory.shape[1]))
        & (u < np.uint64(directory.shape[2]))
    )
    return (directory[layer, v, u] * _ROW + (j & 31)) * _ROW + (i & 31) if inside else 0


@kernel
def correlate(field: Field, points: np.ndarray, pose: np.ndarray, first: int, scores: np.ndarray) -> None:
    """Fill `scores[h, 8·row + column]` for the points turned by heading `first + h` about z, placed by `pose`, and
    shifted by (column − 3.5, row − 3.5) steps. Points beyond the last multiple of 16 are left out."""
    directory, tiles, step = field
    count = len(points) & ~15
    xs, ys, zs = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
    for p in range(count):
        xs[p], ys[p], zs[p] = points[p, 0], points[p, 1], points[p, 2]
    cells, starts = np.empty((3, count), np.int32), np.empty(count, np.int64)
    for h in range(len(scores)):
        cos, sin = math.cos((first + h) * 2 * math.pi / HEADINGS), math.sin((first + h) * 2 * math.pi / HEADINGS)
        for axis in range(3):
            per_metre = 1 / (step * _LAYER_STEPS if axis == 2 else step)
            a = np.float32((pose[axis, 0] * cos + pose[axis, 1] * sin) * per_metre)
            b = np.float32((pose[axis, 1] * cos - pose[axis, 0] * sin) * per_metre)
            c = np.float32(pose[axis, 2] * per_metre)
            d = np.float32(pose[axis, 3] * per_metre - (0 if axis == 2 else (WINDOW - 1) / 2))
            for p in range(count):
                cells[axis, p] = np.int32(np.floor(a * xs[p] + b * ys[p] + c * zs[p] + d))
        for p in range(count):
            starts[p] = _window_start(directory, cells[0, p], cells[1, p], cells[2, p])
        _add_windows(tiles, starts, scores[h])


@kernel
def search(field: Field, points: np.ndarray, poses: np.ndarray, turn: int, peaks: int) -> tuple[np.ndarray, np.ndarray]:
    """The best `peaks` separate poses around each of `poses`, within `turn` headings either way, with scores 0 to 1."""
    count = min(2 * turn + 1, HEADINGS)
    scores = np.empty((count, WINDOW * WINDOW), np.uint16)
    found, quality = np.empty((len(poses) * peaks, 4, 4)), np.empty(len(poses) * peaks)
    for n in range(len(poses)):
        correlate(field, points, poses[n], -turn, scores)
        for slot in range(n * peaks, (n + 1) * peaks):
            top, h, shift = np.uint16(0), 0, 0
            for heading in range(count):
                highest = np.uint16(0)
                for at in range(WINDOW * WINDOW):
                    highest = max(highest, scores[heading, at])
                if highest > top:
                    top, h = highest, heading
            while scores[h, shift] != top:
                shift += 1
            row, column = shift // WINDOW, shift % WINDOW
            quality[slot] = top / (PEAK * max(len(points), 1))
            cos, sin = math.cos((h - turn) * 2 * math.pi / HEADINGS), math.sin((h - turn) * 2 * math.pi / HEADINGS)
            for axis in range(4):
                x, y = poses[n, axis, 0], poses[n, axis, 1]
                found[slot, axis, 0], found[slot, axis, 1] = x * cos + y * sin, y * cos - x * sin
                found[slot, axis, 2], found[slot, axis, 3] = poses[n, axis, 2], poses[n, axis, 3]
            found[slot, 0, 3] += (column - (WINDOW - 1) / 2) * field.step
            found[slot, 1, 3] += (row - (WINDOW - 1) / 2) * field.step
            for heading in range(h - 3, h + 4):
                for j in range(max(0, row - 2), min(WINDOW, row + 3)):
                    for i in range(max(0, column - 2), min(WINDOW, column + 3)):
                        if 0 <= heading < count or count == HEADINGS:
                            scores[heading % count, j * WINDOW + i] = 0
    return found, quality
