"""Matching whatever stands on the ground, point to point.

This reaches further than planes do, and needs no more than a few trees in a field. It cannot tell a scan's pattern
from a scene's shape, so its answer is only ever a start or a rough prior.
"""

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import transform
from bitloc.registration.equations import DISTANCE, LEVER, NO_MATCH, NORMAL, PATCH, RESIDUAL
from bitloc.registration.pair.cloud import PlaneProblem
from bitloc.registration.refine import MIN_MATCHES, Alignment, refine
from bitloc.registration.steps import moved, step_between

_POINTS, _PROBES, _GROUND_POINTS = 200, 80, 300
_HEADINGS = np.radians(np.arange(-15, 16, 2.5))
_WIDTHS_M, _REACH_M = (1.2, 0.4), 2.5
_CLEARANCE_M = 0.4


class _StandingProblem:
    """Some points against planes, which hold height and tilt, and the standing ones along two level axes each."""

    noisiest_tilt = np.inf

    def __init__(self, planes: PlaneProblem, source: np.ndarray, target: np.ndarray, level: np.ndarray):
        self.planes, self.source, self.tree, self.level = planes, source, KDTree(target, balanced_tree=False), level
        self.count = min(_GROUND_POINTS, len(planes.points))
        self.phases = np.zeros(self.count + 2 * len(source))

    def match(self, pose: np.ndarray, motion: np.ndarray, count: int) -> np.ndarray:
        placed, parts = transform(pose, self.source), [self.planes.match(pose, motion, self.count)]
        distances, nearest = self.tree.query(placed, distance_upper_bound=_REACH_M)
        found, away = np.isfinite(distances), placed - self.tree.data[nearest % self.tree.n]
        for axis in self.level:
            matches = np.zeros((PATCH + 1, len(placed)), np.float32)
            matches[PATCH] = np.arange(len(placed))
            matches[LEVER : LEVER + 3], matches[NORMAL : NORMAL + 3] = (placed - pose[:3, 3]).T, np.outer(axis, found)
            matches[RESIDUAL], matches[DISTANCE] = np.where(found, (away @ axis, distances), NO_MATCH)
            parts.append(matches)
        return np.hstack(parts)


def _standing(points: np.ndarray, alignment: Alignment) -> np.ndarray:
    """Which points of the target's frame are clear of the ground that `alignment` found, if it found any."""
    matches, up = alignment.matches, alignment.diagnosis.twists[2, :3]  # the best seen translation
    on_ground = (abs(up @ matches[NORMAL : NORMAL + 3]) > 0.95) & (abs(matches[RESIDUAL]) < 0.2)
    if on_ground.sum() < MIN_MATCHES:
        return np.zeros(len(points), bool)
    ground, levers = np.median(up @ matches[LEVER : LEVER + 3, on_ground]), points - alignment.pose[:3, 3]
    return abs(levers @ up - ground) > _CLEARANCE_M + 0.03 * np.linalg.norm(levers, axis=1)


def mostly_standing(points: np.ndarray, alignment: Alignment, count: int) -> np.ndarray:
    """Indices of so many points, of which the ground gets a seventh if there are enough others."""
    standing = _standing(transform(alignment.pose, points), alignment)
    turns = np.where(standing, np.cumsum(standing), 6 * np.cumsum(~standing))
    return np.argsort(turns, kind="stable")[: min(count, max(7 * int(standing.sum()) // 6, count // 3))]


def by_landmarks(planes: PlaneProblem, alignment: Alignment, prior: np.ndarray) -> np.ndarray | None:
    """The pose from `prior`, with the ground that `alignment` found. None if too little stands on it."""
    axes = alignment.diagnosis.twists[:3, :3]
    source = planes.points[_standing(transform(alignment.pose, planes.points), alignment)][:_POINTS]
    target = planes.target.centroids[_standing(planes.target.centroids, alignment)]
    if min(len(source), len(target)) < MIN_MATCHES:
        return None
    problem = _StandingProblem(planes, source, target, axes[:2])
    # Foliage offers a near neighbour at any heading, so descent alone stops short. The headings are tried in turn.
    back = step_between(alignment.pose, prior)[:3] @ axes[:2].T @ axes[:2]
    starts = np.array([moved(alignment.pose, np.append(back, angle * axes[2])) for angle in _HEADINGS])
    placed = source[:_PROBES] @ starts[:, :3, :3].transpose(0, 2, 1) + starts[:, None, :3, 3]
    gaps = problem.tree.query(placed, distance_upper_bound=1.5)[0]
    start = starts[np.minimum(gaps, 1.5).sum(axis=1).argmin()]
    return refine(problem, start, start, _WIDTHS_M, [len(problem.phases)] * len(_WIDTHS_M), settled_at=0.05).pose
