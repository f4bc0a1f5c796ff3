"""The surface map: at most one small oriented patch (a surfel) in each voxel, four bytes apiece.

From its lowest bit, a surfel holds:

- its centroid within the voxel, in 4 bits an axis;
- its normal, as a point of the upper half of an octahedron, in 6 bits an axis;
- its thickness, the deviation of the surface about its plane, in 4 bits;
- its opacity, the chance that a ray which meets it ends there, in 4 bits.
"""

import math
from typing import NamedTuple

import numpy as np

from bitloc.jit import inline, kernel, popcount
from bitloc.registration.bricks import brick_at, mask_of, page_at

FLAT = 0.195
"""The greatest thickness, in voxels, at which a surfel is a plane rather than foliage, a pole or an edge."""
_THICKNESS_STEP = FLAT / 6
_OPAQUE = 15


class SurfelGrid(NamedTuple):
    """Coordinates are metres from the grid's corner, so never negative."""

    directory: np.ndarray
    pages: np.ndarray
    bricks: np.ndarray
    surfels: np.ndarray
    """(N,) uint32."""
    voxel: float


@inline
def pack(centroid: np.ndarray, x: float, y: float, z: float, thickness: float) -> int:
    """An opaque surfel with the normal (x, y, z). The centroid is from the voxel's corner. Units: voxels."""
    surfel = _OPAQUE << 28 | min(int(thickness / _THICKNESS_STEP), 15) << 24
    for axis in range(3):
        surfel |= min(max(int(16 * centroid[axis]), 0), 15) << 4 * axis
    scale = math.copysign(31 / (abs(x) + abs(y) + abs(z)), z)
    return surfel | (round((x + y) * scale) + 31) << 12 | (round((x - y) * scale) + 31) << 18


@inline
def offset_of(surfel: int) -> tuple[float, float, float]:
    """The centroid, in voxels from the voxel's corner."""
    return ((surfel & 15) + 0.5) / 16, ((surfel >> 4 & 15) + 0.5) / 16, ((surfel >> 8 & 15) + 0.5) / 16


@inline
def normal_of(surfel: int) -> tuple[float, float, float]:
    """A unit vector that never points down."""
    u, v = (surfel >> 12 & 63) - 31.0, (surfel >> 18 & 63) - 31.0
    x, y, z = u + v, u - v, 62 - abs(u + v) - abs(u - v)
    scale = 1 / math.sqrt(x * x + y * y + z * z)
    return x * scale, y * scale, z * scale


@inline
def thickness_of(surfel: int) -> float:
    return ((surfel >> 24 & 15) + 0.5) * _THICKNESS_STEP


@inline
def opacity_of(surfel: int) -> float:
    return (surfel >> 28) / _OPAQUE


def with_opacities(surfels: np.ndarray, opacities: np.ndarray | float) -> np.ndarray:
    return surfels & np.uint32(0x0FFFFFFF) | np.rint(_OPAQUE * opacities).astype(np.uint32) << np.uint32(28)


@kernel
def centroids(cells: np.ndarray, surfels: np.ndarray, voxel: float) -> np.ndarray:
    points = np.empty((len(cells), 3))
    for s in range(len(cells)):
        for axis, offset in enumerate(offset_of(surfels[s])):
            points[s, axis] = (cells[s, axis] + offset) * voxel
    return points


@kernel
def traits(surfels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(N, 3) normals, which surfels are flat, and their opacities."""
    normals, flat = np.empty((len(surfels), 3), np.float32), np.empty(len(surfels), np.bool_)
    opacities = np.empty(len(surfels), np.float32)
    for s, surfel in enumerate(surfels):
        normals[s, 0], normals[s, 1], normals[s, 2] = normal_of(surfel)
        flat[s], opacities[s] = thickness_of(surfel) < FLAT, opacity_of(surfel)
    return normals, flat, opacities


@kernel
def surfels_under(grid: SurfelGrid, points: np.ndarray, tolerance: float) -> np.ndarray:
    """For each point, the nearest surfel if that is within a voxel and its plane within the tolerance, or -1."""
    directory, pages, bricks, surfels, voxel = grid
    found = np.empty(len(points), np.int64)
    for p in range(len(points)):
        x, y, z = points[p, 0] / voxel, points[p, 1] / voxel, points[p, 2] / voxel
        s, dx, dy, dz = nearest_surfel(directory, pages, bricks, surfels, x, y, z)
        nx, ny, nz = normal_of(surfels[max(s, 0)])
        found[p] = s if dx * dx + dy * dy + dz * dz < 1 and abs(nx * dx + ny * dy + nz * dz) * voxel < tolerance else -1
    return found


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
                mask = mask_of(bricks, brick)
                rest = mask & np.uint64(window)
                while rest:
                    below = (rest - np.uint64(1)) & ~rest
                    rest &= rest - np.uint64(1)
                    bit, s = popcount(below), np.uint64(bricks[brick, 2]) + np.uint64(popcount(mask & below))
                    a, b, c = offset_of(surfels[s])
                    dx, dy, dz = x - (i + (bit >> 4)) - a, y - (j + (bit >> 2 & 3)) - b, z - (k + (bit & 3)) - c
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
