"""Gated planes in a cloud, fitted only where a source point asks for one, and matching points to them.

A place takes the plane of the smallest block around it that passes every gate. Small blocks keep small features, and
large ones reach across the gaps between a sensor's rings.
"""

import math

import numpy as np

from bitloc.geometry.planes import scatter
from bitloc.geometry.small import ZERO, Vector, dot, eigen, plus, put_row, row_at, scaled, unit
from bitloc.geometry.voxels import scrambled
from bitloc.jit import inline, kernel
from bitloc.registration.equations import NO_MATCH, RESIDUAL, TILT, lever_of, moving_frame, put_match, room_for_matches
from bitloc.registration.pair.cells import LEVELS, Cells, block_key, gather, nearest_centroid

MATCH_M = 1.0
"""How far a point looks for a surface."""
MIN_POINTS = 6
_MIN_FILL = 5  # octants of 64: a short line crosses four
_SHEET_FILL = 14  # a whole plane fills sixteen or more, and a ring that bends round a corner about ten
_GRAZING = 0.05
# Foliage, rock and corners are thicker than noise explains. Their normals err together, however many points they have.
_ROUGH_TILT, _ROUGHEST = 0.035, 0.6
LEAST_ROUGH_TILT = _ROUGH_TILT / 16
_LEAST_NOISE_M, _MOST_NOISE_M = 0.012, 0.1  # no real surface is flatter, and a curved one must still pass
_PROBES = 128
_LEAFY = 0.15

# A patch is a float32 row: normal, mean, and the variance of the normal, or one of these in its place.
_MEAN, _TILT, _SURFACE, _NAME = 3, 6, 7, 10
_TOO_SMALL, _NOT_FLAT = -1.0, -2.0
_CACHED = 1 << 13


def new_cache() -> tuple[np.ndarray, np.ndarray]:
    """For the patches of large blocks, which many points share."""
    return np.zeros(_CACHED, np.int64), np.empty((_CACHED, _TILT + 1), np.float32)


def new_memory(count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each point, the block that it was last in, and the patch, surface point and name that it found there."""
    return np.zeros(count, np.int64), np.empty((count, _NAME + 1), np.float32)


def is_leafy(matches: np.ndarray) -> bool:
    """Whether many of them rest on rough patches."""
    tilts = matches[TILT, matches[RESIDUAL] < NO_MATCH]
    return bool((tilts > LEAST_ROUGH_TILT).sum() > _LEAFY * len(tilts))


@kernel
def fit_patch(total: np.ndarray, filled: int, half_width: float, noise: float) -> tuple[Vector, Vector, float, float]:
    """A block's normal, mean, thickness and the variance of its normal, which is negative if it fails a gate."""
    if total[0] < MIN_POINTS or filled < _MIN_FILL:
        return ZERO, ZERO, 0.0, _TOO_SMALL
    mean, covariance = scatter(total)
    (thin, wide, _), axes = eigen(covariance)
    thin = max(thin, 0.0) * total[0] / (total[0] - 3)
    if wide < (0.3 * half_width) ** 2:
        return ZERO, ZERO, 0.0, _TOO_SMALL
    if thin > (1.5 * noise) ** 2:
        return axes[0], mean, math.sqrt(thin), _ROUGH_TILT * thin / wide if thin < _ROUGHEST * wide else _NOT_FLAT
    # All points of one ring lie in a plane through the sensor, whatever they hit.
    if wide < 16 * thin or (abs(dot(axes[0], unit(mean))) < _GRAZING and filled < _SHEET_FILL):
        return ZERO, ZERO, 0.0, _TOO_SMALL
    return axes[0], mean, math.sqrt(thin), max(thin, noise**2 / 4) / (wide * min(total[0], 3.0 * filled))


@kernel
def range_noise(cells: Cells) -> float:
    """The deviation of ranges, from how thick the cloud's flat patches are.

    Noise along a ray hardly thickens ground that the ray grazes, so patches count by how squarely they are seen.
    """
    table, keys, sums, octants, finest, voxel = cells
    total, votes, weight = np.empty(10), np.zeros(200), 0.0
    for probe in range(_PROBES if finest > 1 else 0):
        cell = 1 + int((probe * 0.6180339887) % 1.0 * (finest - 1))
        for level in range(LEVELS - 1 if sums[cell, 0] > 0 else 0):
            block = block_key(scaled(row_at(sums, cell, 1), 1 / sums[cell, 0]), level, voxel)
            filled = gather(table, keys, sums, octants, block, total)
            normal, mean, thickness, tilt = fit_patch(total, filled, voxel * (1 << level), _MOST_NOISE_M)
            if tilt > 0 and thickness < 1.5 * _MOST_NOISE_M:
                facing = max(abs(dot(normal, unit(mean))), 0.3)
                votes[min(int(thickness / facing * 1000), len(votes) - 1)] += facing**2
                weight += facing**2
                break
    millimetres, below = 0, votes[0]
    while below < 0.4 * weight:
        millimetres += 1
        below += votes[millimetres]
    return min(max((millimetres + 1) / 1000, _LEAST_NOISE_M), _MOST_NOISE_M)


@kernel
def match_patches(
    cells: Cells,
    noise: float,
    cache: tuple,
    memory: tuple,
    points: np.ndarray,
    phases: np.ndarray,
    pose: np.ndarray,
    motion: np.ndarray,
    most_tilt: float,
) -> np.ndarray:
    """Each point keeps its patch for as long as it stays in the same smallest block."""
    table, keys, sums, octants, _, voxel = cells
    (cached, patches), (blocks, found) = cache, memory
    matches, total = room_for_matches(len(points)), np.empty(10)
    frame, position = moving_frame(pose, motion), (pose[0, 3], pose[1, 3], pose[2, 3])
    for p in range(len(points)):
        point = plus(position, lever_of(frame, row_at(points, p, 0), phases[p]), 1.0)
        block = block_key(point, 0, voxel)
        if block != blocks[p]:
            blocks[p] = block
            _look_up(table, keys, sums, octants, voxel, noise, cached, patches, point, total, found, p)
        # On a curved wall the normal holds at the patch's mean, which lies off the surface. So the lever goes to the
        # mean, and the residual is taken from the surface point.
        away, lever = plus(point, row_at(found, p, _SURFACE), -1.0), plus(row_at(found, p, _MEAN), position, -1.0)
        usable = 0 < found[p, _TILT] < most_tilt and dot(away, away) < MATCH_M**2
        tilt, name = max(float(found[p, _TILT]), 0.0), int(found[p, _NAME])
        put_match(matches, p, lever if usable else ZERO, row_at(found, p, 0), away, tilt, name, usable)
    return matches


@inline
def _look_up(
    table: np.ndarray, keys: np.ndarray, sums: np.ndarray, octants: np.ndarray, voxel: float, noise: float,
    cached: np.ndarray, patches: np.ndarray, place: Vector, total: np.ndarray, found: np.ndarray, p: int,
) -> None:  # fmt: skip
    """Fill row p of `found` for the surface nearest a place."""
    found[p, _TILT], found[p, _NAME] = _TOO_SMALL, 0
    top, filled, block = LEVELS - 1, 0, 0
    while True:  # from empty space, hop to the nearest centroid of ever smaller cells
        block = block_key(place, 0, voxel)
        filled = gather(table, keys, sums, octants, block, total)
        if total[0] > 0:
            break
        level, hopped = 0, False
        while not hopped:
            level += 1
            if level > top or voxel * (1 << level) > MATCH_M:
                return
            place, hopped = nearest_centroid(table, keys, sums, block_key(place, level, voxel), place)
        top = level - 1 if top == level else level
    surface = scaled((total[1], total[2], total[3]), 1 / total[0])

    normal, mean, _, tilt = fit_patch(total, filled, voxel, noise)
    level, slot = 1, _slot(block)
    while tilt == _TOO_SMALL and level < LEVELS:
        block = block_key(surface, level, voxel)
        slot = _slot(block)
        if cached[slot] != block:
            filled = gather(table, keys, sums, octants, block, total)
            normal, mean, _, tilt = fit_patch(total, filled, voxel * (1 << level), noise)
            cached[slot], patches[slot, _TILT] = block, tilt
            put_row(patches, slot, 0, normal)
            put_row(patches, slot, _MEAN, mean)
        normal, mean, tilt = row_at(patches, slot, 0), row_at(patches, slot, _MEAN), float(patches[slot, _TILT])
        level += 1
    if tilt > 0 and (tilt > LEAST_ROUGH_TILT or abs(dot(normal, plus(surface, mean, -1.0))) < 4 * noise):
        put_row(found, p, 0, normal)
        put_row(found, p, _MEAN, mean)
        put_row(found, p, _SURFACE, surface)
        found[p, _TILT], found[p, _NAME] = tilt, slot


@inline
def _slot(block: int) -> int:
    return scrambled(block) & (_CACHED - 1)
