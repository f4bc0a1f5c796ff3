"""Matching a scan to a surfel grid, and screening many poses against it."""

from typing import NamedTuple

import numpy as np

from bitloc.geometry.small import dot, scaled
from bitloc.jit import kernel
from bitloc.registration.equations import (
    DISTANCE,
    DOUBTFUL_TILT,
    LEVER,
    NO_MATCH,
    NORMAL,
    PATCH,
    PATCHES,
    RESIDUAL,
    TILT,
    lever_of,
    moving_frame,
    normal_equations,
    room_for_matches,
    room_for_rows,
)
from bitloc.registration.nearest import nearest_surfels
from bitloc.registration.solver import NOTHING_HELD, solve
from bitloc.registration.steps import take_step, travel
from bitloc.registration.surfels import FLAT, SurfelGrid, normal_of, thickness_of

_TILT_PER_THICKNESS = DOUBTFUL_TILT / 0.383**2  # of a surfel in voxels, squared
FLAT_TILT = _TILT_PER_THICKNESS * FLAT**2
"""A match with less rests on a plane, rather than on foliage, a pole or an edge."""
_DAMPING = 1e-3


class SurfelProblem(NamedTuple):
    grid: SurfelGrid
    points: np.ndarray
    phases: np.ndarray
    # A map is fused from many viewpoints, so even its foliage does not lean with one scan's pattern.
    noisiest_tilt: float = 0.003

    def match(self, pose: np.ndarray, motion: np.ndarray, count: int) -> np.ndarray:
        return match(self.grid, self.points[:count], self.phases, pose, motion)


@kernel
def match(grid: SurfelGrid, points: np.ndarray, phases: np.ndarray, pose: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Each point with the nearest surfel of the eight voxels around it."""
    f32, count, voxel = np.float32, len(points), grid.voxel
    matches, places, taken = room_for_matches(count), np.empty((3, count)), np.empty(count, np.uint32)
    frame, position, flat = moving_frame(pose, motion), (pose[0, 3], pose[1, 3], pose[2, 3]), points.ravel()
    for p in range(count):  # each of these loops runs in vectors
        places[0, p], places[1, p], places[2, p] = lever_of(
            frame, (flat[3 * p], flat[3 * p + 1], flat[3 * p + 2]), phases[p]
        )
    for axis in range(3):
        for p in range(count):
            matches[LEVER + axis, p], places[axis, p] = places[axis, p], (places[axis, p] + position[axis]) / voxel
    found, away = nearest_surfels(grid, places)
    for p in range(count):
        taken[p], matches[PATCH, p] = grid.surfels[np.uint64(max(found[p], 0))], found[p] & (PATCHES - 1)
    for p in range(count):
        normal = scaled(normal_of(taken[p]), f32(found[p] >= 0))
        matches[NORMAL, p], matches[NORMAL + 1, p], matches[NORMAL + 2, p] = normal
    for p in range(count):
        offset = scaled((away[0, p], away[1, p], away[2, p]), f32(voxel))
        residual = dot(offset, (matches[NORMAL, p], matches[NORMAL + 1, p], matches[NORMAL + 2, p]))
        matches[RESIDUAL, p] = residual if found[p] >= 0 else f32(NO_MATCH)
    for p in range(count):
        offset = scaled((away[0, p], away[1, p], away[2, p]), f32(voxel))
        matches[DISTANCE, p] = np.sqrt(dot(offset, offset)) if found[p] >= 0 else f32(NO_MATCH)
    for p in range(count):
        matches[TILT, p] = _TILT_PER_THICKNESS * thickness_of(taken[p]) ** 2
    return matches


@kernel
def align(
    grid: SurfelGrid, points: np.ndarray, phases: np.ndarray, poses: np.ndarray, motions: np.ndarray,
    widths: np.ndarray, settled: float,
) -> np.ndarray:  # fmt: skip
    """Move each of `poses` and its row of `motions` (6 wide, or 0) in place: one damped step for each kernel width.

    A step under `settled` metres moves on to the last width, or ends the work. Returns how well each fitted at its
    last step, from 0 to 1. Nothing is diagnosed or held: this finds which poses deserve `refine`.
    """
    size, count = 6 + motions.shape[1], len(points)
    rows, system, step, fits = room_for_rows(count), np.empty((size, size + 1)), np.zeros(size), np.zeros(len(poses))
    for n in range(len(poses)):
        pose, motion, stage = poses[n], motions[n], 0
        while stage < len(widths):
            matches = match(grid, points, phases, pose, motion)
            normal_equations(matches, phases, widths[stage], motion, rows, system)
            for i in range(size):
                system[i, i] += _DAMPING * (system[i, i] + count * (0.1 if i % 6 < 3 else 1.0))
            solve(system, NOTHING_HELD, NOTHING_HELD, step, step)
            take_step(pose, step)
            for i in range(6, size):
                motion[i - 6] += step[i]
            if travel(step) >= settled:
                stage += 1
            else:
                stage = len(widths) if widths[stage] == widths[-1] else max(stage + 1, len(widths) - 2)
        for p in range(count):
            fits[n] += 1 / (count * (1 + (matches[RESIDUAL, p] / widths[-1]) ** 2))
    return fits
