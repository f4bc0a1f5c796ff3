"""The surface map: at most one small oriented patch (a surfel) in each voxel, eight bytes apiece."""

import math
from typing import NamedTuple

import numpy as np

from bitloc.jit import inline, popcount
from bitloc.registration.bricks import brick_at, index_bricks, page_at

# A surfel's signed bytes: its centroid's offset from the voxel's centre in 1/32 voxels, its normal times 124, then
THICKNESS = 6  # the deviation of the surface about its plane, in 1/64 voxels
OPACITY = 7  # the chance, in 1/15, that a ray which meets it ends there
OFFSET_UNIT = 1 / 32
NORMAL_UNIT = 1 / 124
THICKNESS_UNIT = 1 / 64
OPAQUE = 15
FLAT = 12  # the greatest THICKNESS at which a surfel is taken as a plane rather than as foliage, a pole or an edge


class SurfelGrid(NamedTuple):
    """Coordinates are metres from the grid's corner, so never negative."""

    directory: np.ndarray
    pages: np.ndarray
    bricks: np.ndarray
    surfels: np.ndarray
    """(N, 8) int8."""
    voxel: float


def make_grid(corners: np.ndarray, masks: np.ndarray, surfels: np.ndarray, voxel: float) -> SurfelGrid:
    return SurfelGrid(*index_bricks(corners, masks), np.require(surfels, np.int8, ["C", "W"]), float(voxel))


def centroids(cells: np.ndarray, surfels: np.ndarray, voxel: float) -> np.ndarray:
    return (cells + 0.5 + surfels[:, :3] * OFFSET_UNIT) * voxel


@inline
def nearest_surfel(
    directory: np.ndarray, pages: np.ndarray, bricks: np.ndarray, surfels: np.ndarray, x: float, y: float, z: float
) -> tuple[int, float, float, float]:
    """The nearest surfel in the eight voxels around a point (or -1), and the point's offset from it. Units: voxels."""
    low_i, low_j, low_k = math.floor(x - 0.5), math.floor(y - 0.5), math.floor(z - 0.5)
    best, least, best_x, best_y, best_z = -1, np.inf, 0.0, 0.0, 0.0
    for i in range(low_i & ~3, low_i + 2, 4):
        for j in range(low_j & ~3, low_j + 2, 4):
            for k in range(low_k & ~3, low_k + 2, 4):
                brick = brick_at(pages, page_at(directory, i, j, k), i, j, k)
                # The part of the 2×2×2 block that lies in this brick, as a mask.
                window = (0x0001000100010001 * _row_bits(low_k - k) * 0x1111) & _plane_bits(low_j - j, low_i - i)
                mask = bricks[brick, 0]
                rest = mask & np.uint64(window)
                while rest:
                    below = (rest - np.uint64(1)) & ~rest
                    rest &= rest - np.uint64(1)
                    bit, s = popcount(below), bricks[brick, 1] + np.uint64(popcount(mask & below))
                    dx = x - (i + (bit >> 4) + 0.5) - surfels[s, 0] * OFFSET_UNIT
                    dy = y - (j + (bit >> 2 & 3) + 0.5) - surfels[s, 1] * OFFSET_UNIT
                    dz = z - (k + (bit & 3) + 0.5) - surfels[s, 2] * OFFSET_UNIT
                    distance = dx * dx + dy * dy + dz * dz
                    if distance < least:
                        best, least, best_x, best_y, best_z = int(np.int64(s)), distance, dx, dy, dz
    return best, best_x, best_y, best_z


@inline
def _row_bits(first: int) -> int:
    """Bits `first` and `first + 1` of four, for `first` from -1 to 3."""
    return (3 << (first + 1)) >> 1 & 15


@inline
def _plane_bits(first_j: int, first_i: int) -> int:
    rows = (0xFF << 4 * (first_j + 1)) >> 4 & 0xFFFF
    return (rows | rows << 16) << 16 * first_i if first_i >= 0 else rows
