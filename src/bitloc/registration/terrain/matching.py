"""Laying points on a relief: many rough poses at once, or one with the full diagnosis."""

import math
from typing import NamedTuple

import numpy as np

from bitloc.geometry.poses import invert
from bitloc.geometry.small import block_at, plus, row_at, scaled, single, times
from bitloc.jit import kernel
from bitloc.registration.diagnosis import LEAST_TILT
from bitloc.registration.equations import (
    DOUBTFUL_TILT,
    LEVER,
    NO_MATCH,
    NORMAL,
    RESIDUAL,
    TILT,
    lever_of,
    moving_frame,
    normal_equations,
    put_match,
    room_for_matches,
    room_for_rows,
)
from bitloc.registration.solver import NOTHING_HELD, solve
from bitloc.registration.steps import take_step, travel
from bitloc.registration.terrain.ground import Ground
from bitloc.registration.terrain.relief import DEVIATION, HEIGHT, SLOPE_X, SLOPE_Y, Relief, surface_at

_VAGUEST_M, _DOUBTFUL_M = 0.15, 0.05  # deviations of the surface: for a match, and for one that counts a quarter
_WIDTHS_M = (1e3, 3.0, 1.0, 0.6, 0.4, 0.3, 0.2, 0.2, 0.15, 0.15)
_ROUGH_STAGES, _LEAST_SLID = 4, 48
_FITS_M, _CHANCE = 0.08, 0.45
_SLOPE_NOISE = 0.003


class ReliefProblem(NamedTuple):
    """A source's ground on a target's relief and, if the target is a scan too, its ground on the source's relief.
    Each scan's surface is good only near its sensor, so the two ways cover different parts."""

    source: Ground
    relief: Relief
    phases: np.ndarray
    target: Ground | None = None
    # A match's tilt only lowers its weight. A slope that is fitted over metres is surer than the core allows any patch
    # to be, so this brings the total down to that.
    noisiest_tilt: float = _SLOPE_NOISE**2 - LEAST_TILT

    @property
    def T_level_target(self) -> np.ndarray:
        return self.target.T_level_cloud if self.target else np.eye(4)

    def match(self, pose: np.ndarray, motion: np.ndarray, count: int) -> np.ndarray:
        """For a pose between the clouds' own frames."""
        source, target = self.source, self.target
        level = pose @ source.T_level_cloud.T
        if target is None:
            return match_relief(self.relief, source.points[:count], self.phases, level, motion)
        level, share = (
            target.T_level_cloud @ level,
            min(max(count // 2, count - len(target.points)), len(source.points)),
        )
        ahead = match_relief(self.relief, source.points[:share], self.phases, level, motion)
        back = match_relief(source.relief, target.points[: count - share], self.phases, invert(level), motion)
        R_target_level, R_level_source = target.T_level_cloud[:3, :3].T, level[:3, :3]
        _turn(ahead, R_target_level.copy(), np.zeros(3), 1.0)
        _turn(back, R_target_level @ R_level_source, -pose[:3, 3], -1.0)  # its levers were from the target's origin
        return np.concatenate([ahead, back], axis=1)


@kernel
def _turn(matches: np.ndarray, rotation: np.ndarray, shift: np.ndarray, facing: float) -> None:
    """Into other axes, with the levers shifted and the normals multiplied by `facing`."""
    a, b, c = block_at(rotation, 0, 0)
    turn, offset = (single(a), single(b), single(c)), single((shift[0], shift[1], shift[2]))
    for p in range(matches.shape[1]):
        lever = times(turn, (matches[LEVER, p], matches[LEVER + 1, p], matches[LEVER + 2, p]))
        matches[LEVER, p], matches[LEVER + 1, p], matches[LEVER + 2, p] = plus(lever, offset, np.float32(1))
    for p in range(matches.shape[1]):
        normal = times(turn, (matches[NORMAL, p], matches[NORMAL + 1, p], matches[NORMAL + 2, p]))
        matches[NORMAL, p], matches[NORMAL + 1, p], matches[NORMAL + 2, p] = scaled(normal, np.float32(facing))


def roughness(ground: Ground) -> float:
    """How far a cloud's own points typically lie from its relief: the range noise, and any grass or gravel."""
    misses = abs(match_relief(ground.relief, ground.points[:500], np.zeros(500), np.eye(4), np.zeros(0))[RESIDUAL])
    return float(1.48 * np.median(misses[misses < NO_MATCH])) if (misses < NO_MATCH).any() else 0.0


def surface_deviations(matches: np.ndarray) -> np.ndarray:
    return _DOUBTFUL_M * np.sqrt(matches[TILT] / DOUBTFUL_TILT)


@kernel
def match_relief(
    relief: Relief, points: np.ndarray, phases: np.ndarray, pose: np.ndarray, motion: np.ndarray
) -> np.ndarray:
    """Each point with the ground straight above or below it."""
    nodes, x, y, cell = relief
    matches, frame = room_for_matches(len(points)), moving_frame(pose, motion)
    for p in range(len(points)):
        lever = lever_of(frame, row_at(points, p, 0), phases[p])
        u, v = (lever[0] + pose[0, 3] - x) / cell, (lever[1] + pose[1, 3] - y) / cell
        deviation, normal, above = surface_at(nodes, u, v, DEVIATION), (0.0, 0.0, 1.0), 0.0
        if deviation < _VAGUEST_M:
            along_x, along_y = surface_at(nodes, u, v, SLOPE_X), surface_at(nodes, u, v, SLOPE_Y)
            normal = scaled((-along_x, -along_y, 1.0), 1 / math.sqrt(1 + along_x * along_x + along_y * along_y))
            above = lever[2] + pose[2, 3] - surface_at(nodes, u, v, HEIGHT)
        tilt = DOUBTFUL_TILT * (deviation / _DOUBTFUL_M) ** 2
        put_match(matches, p, lever, normal, (0.0, 0.0, above), tilt, p, deviation < _VAGUEST_M)
    return matches


def screen(relief: Relief, points: np.ndarray, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop poses on the plan onto the relief, and slide the likelier ones home. With each fit beyond chance."""
    poses = poses.copy()
    scores = _slide(relief, points, poses, 0, _ROUGH_STAGES, 3 * _FITS_M)
    poses = poses[np.argsort(-scores)[: max(_LEAST_SLID, len(poses) // 4)]]
    return poses, _slide(relief, points, poses, _ROUGH_STAGES, len(_WIDTHS_M), _FITS_M)


@kernel
def _slide(relief: Relief, points: np.ndarray, poses: np.ndarray, first: int, end: int, fits: float) -> np.ndarray:
    """Through those stages, in place."""
    count, still, step = len(points), np.zeros(0), np.zeros(6)
    phases, rows, system, scores = np.zeros(count), room_for_rows(count), np.empty((6, 7)), np.zeros(len(poses))
    for n in range(len(poses)):
        for stage in range(first, end):
            matches = match_relief(relief, points, phases, poses[n], still)
            if stage == 0:  # from any height, straight down
                total, found = 0.0, 1e-9
                for p in range(count):
                    if matches[NORMAL + 2, p] > 0:
                        total, found = total + matches[RESIDUAL, p] / matches[NORMAL + 2, p], found + 1
                poses[n, 2, 3] -= total / found
                continue
            normal_equations(matches, phases, _WIDTHS_M[stage], still, rows, system)
            # Until the tilt is right, the slopes would carry the pose anywhere.
            stiffness = 1e-3 + system[2, 2] * (10.0 if stage == 1 else 2e-4)
            for i, lever in enumerate((1.0, 1.0, 0.0, 0.0, 0.0, 15.0)):
                system[i, i] += 1e-3 + stiffness * lever * lever
            solve(system, NOTHING_HELD, NOTHING_HELD, step, step)
            take_step(poses[n], step)
            if stage > 5 and travel(step) < 0.05:
                break
        for p in range(count):
            if matches[RESIDUAL, p] < NO_MATCH:
                scores[n] += 1 / (1 + (matches[RESIDUAL, p] / fits) ** 2) - _CHANCE
    return scores
