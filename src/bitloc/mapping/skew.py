"""Telling scans that are bent by the sensor's motion from scans that were straightened already.

The test is the same for each theory of when points were measured: it is true if it makes nearby scans overlay better.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bitloc.geometry.poses import transform
from bitloc.geometry.scan import Scan
from bitloc.geometry.sweep import Sweep
from bitloc.geometry.voxels import thin
from bitloc.jit import thread_map
from bitloc.mapping.keyframes import Keyframe
from bitloc.registration.equations import NORMAL, RESIDUAL, TILT
from bitloc.registration.fitting import fit_surfels
from bitloc.registration.icp import FLAT_TILT, match
from bitloc.registration.nearest import surfels_under
from bitloc.registration.surface_map import Layer
from bitloc.registration.surfels import SurfelGrid

_VOXEL_M, _REACH_M = 0.25, 40.0
_SURFEL_COST_M = 0.015  # scans that miss each other altogether each form surfaces of their own, and must not score well
_CLEAR_GAIN = 0.975  # a guessed sweep must take the blur below this share

Group = list[tuple[Keyframe, Scan]]


def settle_skew(keyframes: list[Keyframe]) -> list[Keyframe]:
    """The keyframes of one drive: still if they need no deskewing, else with the sweep that can stand in for times."""
    if keyframes[0].drive.deskewed:
        return [keyframe.still() for keyframe in keyframes]
    scan = max((keyframe.raw() for keyframe in keyframes[:: len(keyframes) // 5 + 1]), key=len)
    if scan.times is not None:
        groups = _groups(keyframes, range(0, len(keyframes), max(8, len(keyframes) // 11)))
        sweep, bent = Sweep.of(scan), sum(thread_map(_pull, groups)) >= 0
    elif _is_all_round(scan):
        # Turns tell sweeps apart, where a straight road at one speed does not.
        turning = [
            sum(np.linalg.norm(k.velocity[:3]) for k in keyframes[n : n + 24]) for n in range(0, len(keyframes), 12)
        ]
        groups = _groups(keyframes, [len(keyframes) // 8, *(12 * np.array(turning).argsort()[-3:]).tolist()])
        sweep, blur = _guess_sweep(groups)
        bent = blur < _CLEAR_GAIN * _blur(_still(groups))
    else:
        sweep, bent = None, False
    return [replace(k, sweep=sweep) if bent else k.still() for k in keyframes]


def _groups(keyframes: list[Keyframe], starts: Iterable[int]) -> list[Group]:
    return list(thread_map(lambda n: [(k, _thinned(k.raw())) for k in keyframes[n : n + 24 : 3]], starts))


def _still(groups: list[Group]) -> list[Group]:
    return [[(k.still(), scan) for k, scan in group] for group in groups]


def _guess_sweep(groups: list[Group]) -> tuple[Sweep, float]:
    def blur(sweep: Sweep) -> float:
        return _blur([[(replace(k, sweep=sweep), scan) for k, scan in group] for group in groups])

    first = groups[0][0][0]
    interval = float(np.median(np.diff(first.drive.stamps))) if len(first.drive) > 1 else 0.0
    period = interval if 0.04 < interval < 0.12 else 0.1
    # A seam is usually along an axis, or else where the files begin.
    seams = [0.0, np.pi / 2, np.pi, -np.pi / 2]
    seams += [
        float(np.arctan2(y, x)) for x, y, _ in first.raw().points[:1] if min(abs(x), abs(y)) > 0.1 * np.hypot(x, y)
    ]
    # Only a change of speed or heading shows whether poses belong to the middle, the start or the end of a sweep.
    sweeps = [
        Sweep(seam, turn, start, period)
        for seam in seams
        for turn in (1.0, -1.0)
        for start in (-period / 2, 0.0, -period)
    ]
    handicaps = np.resize([1.0, 1.01, 1.01], len(sweeps))
    blurs = np.array(list(thread_map(blur, sweeps))) * handicaps
    return sweeps[blurs.argmin()], float(blurs.min())


def _is_all_round(scan: Scan) -> bool:
    return (
        int(np.count_nonzero(np.histogram(np.arctan2(scan.points[:, 1], scan.points[:, 0]), 12, (-np.pi, np.pi))[0]))
        > 8
    )


def _thinned(scan: Scan) -> Scan:
    kept = thin(scan.points, _VOXEL_M / 3, 0.5, _REACH_M, 10_000)
    return Scan(scan.points[kept], times=None if scan.times is None else scan.times[kept])


def _pull(group: Group) -> float:
    """Positive if scans that are straightened half way would overlay better still with more, and negative if with less.

    It is the slope of their squared distances from one set of surfaces. Blurs, which each fit their own, are too noisy
    to show the few centimetres of a slow robot.
    """
    bent, straight = (_placed(each) for each in (*_still([group]), group))
    if not len(bent):
        return 0.0
    grid, points, matches = _overlaid((bent + straight) / 2)
    surfels = surfels_under(grid, points, _VOXEL_M / 2)
    on = (surfels >= 0) & (matches[TILT] < FLAT_TILT)
    surfels, along = surfels[on], np.einsum("ij,ji->j", matches[NORMAL : NORMAL + 3], straight - bent)[on]
    along -= np.bincount(surfels, along)[surfels] / np.bincount(surfels)[surfels]  # a surface follows its points' mean
    return float(-matches[RESIDUAL, on] @ along)


def _blur(groups: list[Group]) -> float:
    """The summed distance of each group's straightened points from the surfaces that they form together."""
    overlays = [_overlaid(points) for points in map(_placed, groups) if len(points)]
    return sum(
        float(np.minimum(abs(matches[RESIDUAL]), _VOXEL_M).sum()) + _SURFEL_COST_M * len(grid.surfels)
        for grid, _, matches in overlays
    )


def _placed(group: Group) -> np.ndarray:
    return np.vstack([transform(k.pose, k.straighten(scan).points) for k, scan in group])


def _overlaid(points: np.ndarray) -> tuple[SurfelGrid, np.ndarray, np.ndarray]:
    """The surfaces that points form, the points in that grid's frame, and their matches."""
    points = points - (np.floor(points.min(axis=0)) - 1)
    grid = Layer.from_cells(*fit_surfels(points, np.ones(len(points)), _VOXEL_M)[:2], _VOXEL_M).grid
    return grid, points, match(grid, points, np.zeros(len(points)), np.eye(4), np.zeros(0))
