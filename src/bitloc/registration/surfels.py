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

from bitloc.geometry.small import scaled, single
from bitloc.jit import inline, kernel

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
    return scaled(single((surfel << 1 & 30 | 1, surfel >> 3 & 30 | 1, surfel >> 7 & 30 | 1)), np.float32(1 / 32))


@inline
def normal_of(surfel: int) -> tuple:
    """A float32 unit vector that never points down."""
    u, v = np.float32((surfel >> 12 & 63) - 31), np.float32((surfel >> 18 & 63) - 31)
    x, y, z = u + v, u - v, np.float32(62) - abs(u + v) - abs(u - v)
    scale = np.float32(1) / np.float32(math.sqrt(x * x + y * y + z * z))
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
