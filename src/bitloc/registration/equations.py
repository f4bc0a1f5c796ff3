"""Point-to-plane matches, whatever they were made against, and the normal equations that follow from them.

A step is (translation, rotation) along the target's axes, about the sensor. When points have times, six more unknowns
take up the sensor's motion during the sweep. `phases` then holds each point's time, in sweeps from the middle one,
and the pose is that of mid-sweep.
"""

import math

import numpy as np

from bitloc.geometry.small import (
    ZERO,
    Matrix,
    Vector,
    block_at,
    cross,
    dot,
    plus,
    put_row,
    row_at,
    scaled,
    single,
    times,
)
from bitloc.jit import inline, kernel

# The rows of an array of matches, which has a float32 column for each point.
LEVER = 0  # and the next two: from the sensor to where the normal holds
NORMAL = 3  # and the next two; zero without a match
RESIDUAL = 6
DISTANCE = 7
TILT = 8  # the variance of the normal's direction, rad²
PATCH = 9  # a number below PATCHES, shared by the matches that rest on one plane fit
PATCHES = 1024
NO_MATCH = 1e3
"""The residual and distance of a point without a match."""
DOUBTFUL_TILT = 0.01
"""A match with this much counts a quarter."""
# Of the motion in one sweep, in units of a point's residual: about 1 m and 0.1 rad against 5 cm.
MOTION_PRIOR = (0.003, 0.3)


@kernel
def room_for_matches(count: int) -> np.ndarray:
    return np.empty((PATCH + 1, count), np.float32)


@kernel
def room_for_rows(count: int) -> np.ndarray:
    """For `normal_equations` to leave each match's Jacobian, then its residual, times the root of its weight."""
    return np.empty((13, count), np.float32)


@inline
def put_match(
    matches: np.ndarray, p: int, lever: Vector, normal: Vector, away: Vector, tilt: float, patch: int, found: bool
) -> None:
    """`away` leads from the surface to the point."""
    matches[LEVER, p], matches[LEVER + 1, p], matches[LEVER + 2, p] = lever
    matches[NORMAL, p], matches[NORMAL + 1, p], matches[NORMAL + 2, p] = normal if found else (0.0, 0.0, 0.0)
    matches[RESIDUAL, p] = dot(normal, away) if found else NO_MATCH
    matches[DISTANCE, p] = math.sqrt(dot(away, away)) if found else NO_MATCH
    matches[TILT, p], matches[PATCH, p] = tilt, patch & (PATCHES - 1)


@inline
def _trust(matches: np.ndarray, p: int) -> np.float32:
    """The root of a match's weight before its residual is known. Foliage and edges, whose normals mean less, lose."""
    return np.float32(1) / (np.float32(1) + matches[TILT, p] * np.float32(1 / DOUBTFUL_TILT))


@kernel
def normal_equations(
    matches: np.ndarray, phases: np.ndarray, width: float, motion: np.ndarray, rows: np.ndarray, system: np.ndarray
) -> None:
    """Fill `system` (n, n + 1) with [H | g] for n = 6 or 12 unknowns, under a Geman-McClure kernel `width` m wide."""
    f32, count, size = np.float32, matches.shape[1], len(system)
    for p in range(count):
        x, y, z, e = matches[LEVER, p], matches[LEVER + 1, p], matches[LEVER + 2, p], matches[RESIDUAL, p]
        root = _trust(matches, p) / (f32(1) + e * e * f32(1 / width**2))
        nx, ny, nz = matches[NORMAL, p] * root, matches[NORMAL + 1, p] * root, matches[NORMAL + 2, p] * root
        rows[0, p], rows[1, p], rows[2, p] = nx, ny, nz
        rows[3, p], rows[4, p], rows[5, p] = y * nz - z * ny, z * nx - x * nz, x * ny - y * nx
        rows[size, p] = e * root
    for i in range(6, size):
        for p in range(count):
            rows[i, p] = rows[i - 6, p] * f32(phases[p])
    for i in range(size):
        for j in range(i, size + 1):
            total = f32(0)
            for p in range(count):
                total += rows[i, p] * rows[j, p]
            system[i, j] = total
        for j in range(i):
            system[i, j] = system[j, i]
    for i in range(6, size):
        system[i, i] += MOTION_PRIOR[(i - 6) // 3]
        system[i, size] += MOTION_PRIOR[(i - 6) // 3] * motion[i - 6]


@kernel
def cost(matches: np.ndarray, width: float) -> tuple[float, int]:
    """The mean robust squared residual of the matched points, and how many they are."""
    f32 = np.float32
    total, weight, found = f32(0), f32(1e-20), np.int32(0)
    for p in range(matches.shape[1]):
        square, matched = matches[RESIDUAL, p] * matches[RESIDUAL, p], matches[DISTANCE, p] < f32(NO_MATCH)
        trust = _trust(matches, p) * f32(matched)
        total += trust * trust * square / (f32(1) + square * f32(1 / width**2))
        weight += trust * trust
        found = np.int32(found + np.int32(matched))
    return float(total / weight) if found else width**2, int(found)


@kernel
def advance(matches: np.ndarray, phases: np.ndarray, step: np.ndarray) -> None:
    """Change the residuals as a small step would, with every point kept on the plane that it has."""
    for part in range(0, len(step), 6):
        shift = single((step[part], step[part + 1], step[part + 2]))
        turn = single((step[part + 3], step[part + 4], step[part + 5]))
        for p in range(matches.shape[1]):
            lever = matches[LEVER, p], matches[LEVER + 1, p], matches[LEVER + 2, p]
            normal = matches[NORMAL, p], matches[NORMAL + 1, p], matches[NORMAL + 2, p]
            change = dot(normal, shift) + dot(normal, cross(turn, lever))
            matches[RESIDUAL, p] += change * np.float32(phases[p]) if part else change


@inline
def moving_frame(pose: np.ndarray, motion: np.ndarray) -> tuple[Matrix, Vector, Vector]:
    """For `lever_of`: the rotation, and the shift and turn during the sweep. An empty `motion` is none."""
    if len(motion) == 0:
        return block_at(pose, 0, 0), ZERO, ZERO
    return block_at(pose, 0, 0), (motion[0], motion[1], motion[2]), (motion[3], motion[4], motion[5])


@inline
def lever_of(frame: tuple[Matrix, Vector, Vector], point: Vector, phase: float) -> Vector:
    """From the sensor to a point, in the target's axes."""
    lever, turn = times(frame[0], point), scaled(frame[2], phase)
    swept = cross(turn, lever)
    return plus(plus(plus(lever, swept, 1.0), cross(turn, swept), 0.5), frame[1], phase)


@kernel
def straightened(points: np.ndarray, phases: np.ndarray, pose: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Each point's lever: the scan without its sweep's bend, in the target's axes, about the sensor at mid-sweep."""
    levers, frame = np.empty((len(points), 3)), moving_frame(pose, motion)
    for p in range(len(points)):
        put_row(levers, p, 0, lever_of(frame, row_at(points, p, 0), phases[p]))
    return levers
