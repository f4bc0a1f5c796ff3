"""A cloud as a pyramid of hashed cells, each twice as wide as the last, that hold the moments of their points.

The neighbourhood of a place, at any level, is the block of eight cells around the nearest corner.
"""

import math
from typing import NamedTuple

import numpy as np

from bitloc.geometry.planes import add_moments
from bitloc.geometry.small import Vector, dot, plus, row_at, scaled
from bitloc.geometry.voxels import find_slot, spread_index, table_size
from bitloc.jit import inline, kernel, popcount

LEVELS = 5
REACH_M = 25_000.0
"""How far from a cloud's centre its points may lie: keys hold 20 bits an axis."""
_HALF_SPAN, _AXIS = 1 << 19, (1 << 20) - 1
_CROWD = 80  # a surface sampled so thinly that its points stand alone puts fewer into a cell eight times as wide


class Cells(NamedTuple):
    table: np.ndarray
    rows: np.ndarray
    """For each slot of the hash table, its cell. Cell 0 is empty, and stands for all empty ones."""
    sums: np.ndarray
    """(cells, 10) as `add_moments` keeps them, the finest level first."""
    octants: np.ndarray
    """A bit for each eighth of a cell that holds a point."""
    finest: int
    """The end of the finest level."""
    voxel: float


def make_cells(points: np.ndarray, centre: Vector, voxel: float, look_at: int) -> Cells:
    """From at most `look_at` of the points, less `centre`. Invalid points and strays are left out."""
    room = min(len(points), look_at) // 2 + 4096
    while not (built := _build(points, centre, voxel, look_at, room))[-1]:
        room *= 3
    return Cells(*built, voxel)


@inline
def _key(level: int, i: int, j: int, k: int) -> int:
    return (level + 1) << 60 | (i & _AXIS) << 40 | (j & _AXIS) << 20 | k & _AXIS


@inline
def block_key(place: Vector, level: int, voxel: float) -> int:
    """The key of the lowest cell in the block around a place."""
    x, y, z = scaled(place, 1 / (voxel * (1 << level)))
    middle = _HALF_SPAN >> level
    return _key(level, math.floor(x - 0.5) + middle, math.floor(y - 0.5) + middle, math.floor(z - 0.5) + middle)


@inline
def _cell_of_block(table: np.ndarray, rows: np.ndarray, block: int, corner: int) -> int:
    return rows[find_slot(table, block + ((corner >> 2) << 40 | (corner >> 1 & 1) << 20 | corner & 1))]


@inline
def gather(
    table: np.ndarray, rows: np.ndarray, sums: np.ndarray, octants: np.ndarray, block: int, total: np.ndarray
) -> int:
    """Fill `total` with a block's moments. Returns how many of its 64 octants hold points."""
    filled = 0
    for term in range(10):
        total[term] = 0.0
    for corner in range(8):
        cell = np.uint32(_cell_of_block(table, rows, block, corner))
        filled += popcount(np.uint64(octants[cell]))
        for term in range(10):
            total[term] += sums[cell, term]
    return filled


@inline
def nearest_centroid(
    table: np.ndarray, rows: np.ndarray, sums: np.ndarray, block: int, place: Vector
) -> tuple[Vector, bool]:
    nearest, least = place, np.inf
    for corner in range(8):
        cell = _cell_of_block(table, rows, block, corner)
        if sums[cell, 0] > 0:
            centroid = scaled(row_at(sums, cell, 1), 1 / sums[cell, 0])
            away = plus(centroid, place, -1.0)
            if dot(away, away) < least:
                nearest, least = centroid, dot(away, away)
    return nearest, least < np.inf


@inline
def _claim(
    table: np.ndarray, rows: np.ndarray, sums: np.ndarray, keys: np.ndarray, key: int, count: int
) -> tuple[int, int]:
    """The cell with this key, made if it is new, and the number of cells."""
    slot = find_slot(table, key)
    if table[slot] == 0:
        table[slot], rows[slot], keys[count] = key, count, key
        for term in range(10):
            sums[count, term] = 0.0
        count += 1
    return rows[slot], count


@kernel
def _build(points: np.ndarray, centre: Vector, voxel: float, look_at: int, room: int) -> tuple:
    """The fields of `Cells` but the last. `finest` is 0 if there was not room for them."""
    table, rows = np.zeros(table_size(room), np.int64), np.zeros(table_size(room), np.int32)
    sums, octants = np.empty((room, 10)), np.zeros(room, np.uint8)
    keys, parents = np.empty(room, np.int64), np.zeros(room, np.int32)
    for term in range(10):
        sums[0, term] = 0.0
    count, looked, cell, last = 1, min(len(points), look_at), 0, 0
    for step in range(looked):
        point = row_at(points, spread_index(step, looked, len(points)), 0)
        x, y, z = local = plus(point, centre, -1.0)
        if dot(point, point) > 0 and dot(local, local) < REACH_M**2:
            i, j, k = math.floor(x * (2 / voxel)), math.floor(y * (2 / voxel)), math.floor(z * (2 / voxel))
            key = _key(0, (i >> 1) + _HALF_SPAN, (j >> 1) + _HALF_SPAN, (k >> 1) + _HALF_SPAN)
            if key != last:
                if count == room:
                    return table, rows, sums, octants, 0
                (cell, count), last = _claim(table, rows, sums, keys, key, count), key
            add_moments(sums[cell], x, y, z, 1.0)
            octants[cell] |= 1 << ((i & 1) << 2 | (j & 1) << 1 | k & 1)

    finest, child = count, 1
    while child < count and keys[child] >> 60 < LEVELS:
        if count == room:
            return table, rows, sums, octants, 0
        i, j, k = keys[child] >> 40 & _AXIS, keys[child] >> 20 & _AXIS, keys[child] & _AXIS
        cell, count = _claim(table, rows, sums, keys, _key(keys[child] >> 60, i >> 1, j >> 1, k >> 1), count)
        for term in range(10):
            sums[cell, term] += sums[child, term]
        octants[cell] |= 1 << ((i & 1) << 2 | (j & 1) << 1 | k & 1)
        parents[child] = cell
        child += 1
    _drop_strays(table, rows, sums, octants, parents, finest, voxel)
    return table, rows, sums, octants, finest


@kernel
def _drop_strays(
    table: np.ndarray, rows: np.ndarray, sums: np.ndarray, octants: np.ndarray, parents: np.ndarray,
    finest: int, voxel: float,
) -> None:  # fmt: skip
    """Remove points that stand alone where the cloud is dense. Far returns stand alone too, but among their like."""
    total = np.empty(10)
    for cell in range(1, finest):
        if sums[cell, 0] > 1:
            continue
        wide = parents[parents[parents[cell]]]
        level = 0 if sums[wide, 0] > _CROWD else 1
        if level == 1 and (sums[parents[cell], 0] > 1 or sums[parents[wide], 0] <= _CROWD / 2):
            continue
        gather(table, rows, sums, octants, block_key(row_at(sums, cell, 1), level, voxel), total)
        if total[0] == 1:
            ancestor = cell
            for term in range(10):
                total[term] = sums[cell, term]
            while ancestor:
                for term in range(10):
                    sums[ancestor, term] -= total[term]
                ancestor = parents[ancestor]


@kernel
def centroids(sums: np.ndarray, finest: int) -> np.ndarray:
    """Of the finest cells."""
    found, count = np.empty((finest, 3)), 0
    for cell in range(1, finest):
        found[count, 0], found[count, 1], found[count, 2] = scaled(row_at(sums, cell, 1), 1 / sums[cell, 0])
        count += sums[cell, 0] > 0
    return found[:count]
