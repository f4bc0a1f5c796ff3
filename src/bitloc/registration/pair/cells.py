"""A cloud as a pyramid of hashed cells, each twice as wide as the last, that hold the moments of their points.

The neighbourhood of a place, at any level, is the block of eight cells around the nearest corner.
"""

import math
from typing import NamedTuple

import numpy as np

from bitloc.geometry.planes import add_moments
from bitloc.geometry.small import Vector, dot, plus, put_row, row_at, scaled
from bitloc.geometry.voxels import scrambled, spread_index, table_size
from bitloc.jit import inline, kernel, popcount

LEVELS = 5
REACH_M = 25_000.0
"""How far from a cloud's centre its points may lie: keys hold 20 bits an axis."""
_HALF_SPAN, _AXIS = 1 << 19, (1 << 20) - 1
_CROWD = 80  # a surface sampled so thinly that its points stand alone puts fewer into a cell eight times as wide
_DENSE, _RANGES = 8, 64  # where the usual point shares its cell with this many, a lone one is rain or dust
_BATCH = 256


class Cells(NamedTuple):
    table: np.ndarray
    """Open-addressed cell numbers. Cell 0 is empty, and stands for all empty ones."""
    keys: np.ndarray
    sums: np.ndarray
    """(cells, 10) as `add_moments` keeps them, the finest level first."""
    octants: np.ndarray
    """A bit for each eighth of a cell that holds a point."""
    finest: int
    """The end of the finest level."""
    voxel: float


def make_cells(points: np.ndarray, centre: Vector, voxel: float, look_at: int, cells_a_point: float = 0.5) -> Cells:
    """From at most `look_at` of the points, less `centre`. Invalid points and strays are left out."""
    if len(points) > look_at:
        points = _spread(points, look_at)
    room = int(len(points) * cells_a_point) + 16_384
    while not (built := _build(points.ravel(), centre, voxel, room))[-1]:
        room *= 3
    return Cells._make((*built, voxel))


@kernel
def _spread(points: np.ndarray, count: int) -> np.ndarray:
    some = np.empty((count, 3))
    for step in range(count):
        put_row(some, step, 0, row_at(points, spread_index(step, count, len(points)), 0))
    return some


@inline
def _key(level: int, i: int, j: int, k: int) -> int:
    return (level + 1) << 60 | (i & _AXIS) << 40 | (j & _AXIS) << 20 | k & _AXIS


@inline
def _octant(i: int, j: int, k: int) -> int:
    return 1 << ((i & 1) << 2 | (j & 1) << 1 | k & 1)


@inline
def block_key(place: Vector, level: int, voxel: float) -> int:
    """The key of the lowest cell in the block around a place."""
    x, y, z = scaled(place, 1 / (voxel * (1 << level)))
    middle = _HALF_SPAN >> level
    return _key(level, math.floor(x - 0.5) + middle, math.floor(y - 0.5) + middle, math.floor(z - 0.5) + middle)


@inline
def _slot(table: np.ndarray, keys: np.ndarray, key: int) -> np.uint32:
    """Where a key's cell is listed, or belongs. Keys stay out of the table, so that it fits the processor's cache."""
    slot = np.uint32(scrambled(key) & (len(table) - 1))
    while (keys[table[slot]] != key) & (table[slot] != 0):
        slot = np.uint32((slot + 1) & (len(table) - 1))
    return slot


@inline
def _cell_of_block(table: np.ndarray, keys: np.ndarray, block: int, corner: int) -> np.uint32:
    return table[_slot(table, keys, block + ((corner >> 2) << 40 | (corner >> 1 & 1) << 20 | corner & 1))]


@inline
def gather(
    table: np.ndarray, keys: np.ndarray, sums: np.ndarray, octants: np.ndarray, block: int, total: np.ndarray
) -> int:
    """Fill `total` with a block's moments. Returns how many of its 64 octants hold points."""
    filled, n, x, y, z, xx, xy, xz, yy, yz, zz = 0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    for corner in range(8):
        c = _cell_of_block(table, keys, block, corner)
        filled += popcount(np.uint64(octants[c]))
        n, x, y, z, xx = n + sums[c, 0], x + sums[c, 1], y + sums[c, 2], z + sums[c, 3], xx + sums[c, 4]
        xy, xz, yy, yz, zz = xy + sums[c, 5], xz + sums[c, 6], yy + sums[c, 7], yz + sums[c, 8], zz + sums[c, 9]
    total[0], total[1], total[2], total[3], total[4] = n, x, y, z, xx
    total[5], total[6], total[7], total[8], total[9] = xy, xz, yy, yz, zz
    return filled


@inline
def nearest_centroid(
    table: np.ndarray, keys: np.ndarray, sums: np.ndarray, block: int, place: Vector
) -> tuple[Vector, bool]:
    nearest, least = place, np.inf
    for corner in range(8):
        cell = _cell_of_block(table, keys, block, corner)
        if sums[cell, 0] > 0:
            centroid = scaled(row_at(sums, cell, 1), 1 / sums[cell, 0])
            away = plus(centroid, place, -1.0)
            if dot(away, away) < least:
                nearest, least = centroid, dot(away, away)
    return nearest, least < np.inf


@inline
def _claim(table: np.ndarray, keys: np.ndarray, sums: np.ndarray, key: int, count: int) -> tuple[np.uint32, int]:
    """The cell with this key, made if it is new, and the number of cells."""
    slot = _slot(table, keys, key)
    if table[slot] == 0:
        table[slot], keys[count] = count, key
        for term in range(10):
            sums[count, term] = 0.0
        count += 1
    return table[slot], count


@kernel
def _build(coordinates: np.ndarray, centre: Vector, voxel: float, room: int) -> tuple:
    """The fields of `Cells` but the last. `finest` is 0 if there was not room for them."""
    table, keys, parents = np.zeros(table_size(room), np.uint32), np.empty(room, np.int64), np.zeros(room, np.uint32)
    sums, octants = np.empty((room, 10)), np.zeros(room, np.uint8)
    wanted, eighths, cells = np.empty(_BATCH, np.int64), np.empty(_BATCH, np.uint8), np.empty(_BATCH, np.uint32)
    count = _claim(table, keys, sums, 0, 0)[1]
    # Three short loops, of which the first runs in vectors and none waits for another, take half the time of one.
    for first in range(0, len(coordinates), 3 * _BATCH):
        batch = coordinates[first : first + 3 * _BATCH]
        if count + _BATCH > room:
            return table, keys, sums, octants, 0
        for p in range(len(batch) // 3):
            point = batch[3 * p], batch[3 * p + 1], batch[3 * p + 2]
            local = plus(point, centre, -1.0)
            valid = (dot(point, point) > 0) & (dot(local, local) < REACH_M**2)
            x, y, z = scaled(local, 2 / voxel) if valid else (0.0, 0.0, 0.0)
            i, j, k = int(np.int32(np.floor(x))), int(np.int32(np.floor(y))), int(np.int32(np.floor(z)))
            wanted[p] = _key(0, (i >> 1) + _HALF_SPAN, (j >> 1) + _HALF_SPAN, (k >> 1) + _HALF_SPAN) if valid else 0
            eighths[p] = _octant(i, j, k)
        for p in range(len(batch) // 3):
            cells[p], count = _claim(table, keys, sums, wanted[p], count) if wanted[p] else (np.uint32(0), count)
        for p in range(len(batch) // 3):
            if cells[p]:
                x, y, z = plus((batch[3 * p], batch[3 * p + 1], batch[3 * p + 2]), centre, -1.0)
                add_moments(sums[cells[p]], x, y, z, 1.0)
                octants[cells[p]] |= eighths[p]

    finest, child = count, 1
    while child < count and keys[child] >> 60 < LEVELS:
        if count == room:
            return table, keys, sums, octants, 0
        i, j, k = keys[child] >> 40 & _AXIS, keys[child] >> 20 & _AXIS, keys[child] & _AXIS
        parents[child], count = _claim(table, keys, sums, _key(keys[child] >> 60, i >> 1, j >> 1, k >> 1), count)
        for term in range(10):
            sums[parents[child], term] += sums[child, term]
        octants[parents[child]] |= _octant(i, j, k)
        child += 1
    _drop_strays(table, keys, sums, octants, parents, finest, voxel)
    return table, keys, sums, octants, finest


@kernel
def _drop_strays(
    table: np.ndarray, keys: np.ndarray, sums: np.ndarray, octants: np.ndarray, parents: np.ndarray,
    finest: int, voxel: float,
) -> None:  # fmt: skip
    """Remove points that stand alone where a surface would have many. Far returns stand alone among their like."""
    total, points, squares = np.empty(10), np.zeros(_RANGES), np.zeros(_RANGES)
    for cell in range(1, finest, 4):
        points[_range_of(sums, cell)] += sums[cell, 0]
        squares[_range_of(sums, cell)] += sums[cell, 0] ** 2
    for cell in range(1, finest):
        if sums[cell, 0] > 1 or sums[parents[cell], 0] > 2:
            continue
        if squares[_range_of(sums, cell)] <= _DENSE * points[_range_of(sums, cell)]:
            wide = parents[parents[parents[cell]]]
            level = 0 if sums[wide, 0] > _CROWD else 1
            if sums[parents[cell], 0] > 1 or sums[parents[wide], 0] <= _CROWD / 2:
                continue
            gather(table, keys, sums, octants, block_key(row_at(sums, cell, 1), level, voxel), total)
            if total[0] > 1:
                continue
        ancestor = np.uint32(cell)
        for term in range(10):
            total[term] = sums[cell, term]
        while ancestor:
            for term in range(10):
                sums[ancestor, term] -= total[term]
            ancestor = parents[ancestor]


@inline
def _range_of(sums: np.ndarray, cell: int) -> int:
    """In whole metres."""
    return min(int(math.sqrt(dot(row_at(sums, cell, 1), row_at(sums, cell, 1))) / sums[cell, 0]), _RANGES - 1)


@kernel
def centroids(sums: np.ndarray, finest: int) -> np.ndarray:
    """Of the finest cells."""
    found, count = np.empty((finest, 3)), 0
    for cell in range(1, finest):
        put_row(found, count, 0, scaled(row_at(sums, cell, 1), 1 / sums[cell, 0]))
        count += sums[cell, 0] > 0
    return found[:count]
