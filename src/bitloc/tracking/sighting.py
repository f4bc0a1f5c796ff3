"""Registering a scan to the map near where a track expects it, searching wider only as far as need be."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitloc.registration.diagnosis import SEEN, SLENDER, WeakDirection
from bitloc.registration.equations import RESIDUAL
from bitloc.registration.refine import Alignment
from bitloc.registration.steps import apart, moved, step_between
from bitloc.site import verdict
from bitloc.site.calibration import Calibration
from bitloc.site.candidates import Candidate, Matcher, by_fit
from bitloc.tracking.track import Frame, Track

_SAME_M, _SAME_DEG = 0.5, 4.0
_CAPTURE_M = 0.3  # of deviation: with more, the nearest minimum need not be the right one
_MAX_STARTS = 25
_ALL_ON_MAP, _NO_LOOK_ALIKE = 0.97, 1.15


@dataclass(frozen=True, eq=False)
class Sighting:
    matcher: Matcher
    alignment: Alignment
    blind: np.ndarray | None = None
    """A translation along which another pose, that the track also allows, fits as well."""

    @cached_property
    def candidate(self) -> Candidate:
        """Scored in full, to be set against others."""
        return self.matcher.score(self.alignment.pose, self.alignment.motion)

    @cached_property
    def fit(self) -> float:
        """On bare ground there is no structure to score, so all points count."""
        fit, counted = self.matcher.rough_fit(self.alignment.matches)
        return fit if counted >= verdict.MIN_POINTS else float(np.mean(abs(self.alignment.matches[RESIDUAL]) < 0.1))

    def weak(self) -> tuple[WeakDirection, ...]:
        weak = self.alignment.diagnosis.weak(self.alignment.pose[:3, 3])
        if self.blind is None or np.linalg.norm(self.alignment.diagnosis.held[:3, :3] @ self.blind) > 0.95:
            return weak
        return (*weak, WeakDirection("translation", self.blind, 1.0, repeats=True))


def sight(matcher: Matcher, frame: Frame, track: Track, good_enough: float, calibration: Calibration) -> Sighting:
    """The scan's pose near the track. A fit below `good_enough` widens the search."""
    (expected, motion), covariance = track.expected(frame), track.covariance
    start, reach = expected, math.sqrt(np.trace(covariance[:3, :3]) + 100 * np.trace(covariance[3:, 3:]))
    if reach > 2 * matcher.surfaces.coarse.voxel and not track.held.any():
        start = matcher.approach(np.vstack([expected[None], matcher.seeds(expected[None], 0, 2)]), 1)[0]
    elif reach > matcher.surfaces.fine.voxel / 2:
        step = step_between(expected, matcher.pull(expected, motion))
        start = moved(expected, step - track.held @ step)
    first = settle(matcher, start, expected, motion)
    shifts = first.alignment.diagnosis.ratios[:3]
    axis = first.alignment.diagnosis.twists[shifts.argmin(), :3]
    loose = shifts.min() < max(SEEN, SLENDER * shifts.sum()) and axis @ covariance[:3, :3] @ axis > _CAPTURE_M**2
    if loose and shifts.min() >= SEEN:  # a row of look-alikes would have shown when the site was built
        loose = first.fit < _NO_LOOK_ALIKE * calibration.impostor_fits[calibration.nearest(expected, True)].mean()
    if first.fit >= good_enough and (not loose or (shifts.min() < SEEN and first.fit > _ALL_ON_MAP)):
        return first
    if first.candidate.counted < verdict.MIN_POINTS:
        return first

    starts = [np.empty((0, 4, 4)) if first.fit >= good_enough else matcher.seeds(expected[None], 0, 4)]
    if loose:
        reach = 3.5 * math.sqrt(axis @ covariance[:3, :3] @ axis)
        count = min(2 * math.ceil(reach / matcher.surfaces.coarse.voxel) + 1, _MAX_STARTS)
        centre = moved(
            first.alignment.pose, np.append(axis * (axis @ (expected - first.alignment.pose)[:3, 3]), [0, 0, 0])
        )
        starts.append(
            np.array([moved(centre, np.append(s * axis, [0, 0, 0])) for s in np.linspace(-reach, reach, count)])
        )
    found = matcher.register(matcher.approach(np.vstack(starts), 6), 5, first.alignment.motion)
    if (leader := by_fit([first.candidate, *found])[0]).fit < good_enough:
        found += matcher.persist(leader.pose)
    best, *others = by_fit([first.candidate, *found])
    rivals = [other for other in others if apart(other.pose, best.pose, _SAME_M, _SAME_DEG)]
    rivals = [
        rival for rival in rivals if allows(covariance, expected, rival.pose) and not _leads(matcher, best, rival)
    ]
    if not rivals:
        return first if best is first.candidate else settle(matcher, best.pose, expected, best.motion)
    nearest, *_, furthest = sorted([best, *rivals], key=lambda c: np.linalg.norm((c.pose - expected)[:3, 3]))
    chosen = first if nearest is first.candidate else settle(matcher, nearest.pose, expected, nearest.motion)
    away = (furthest.pose - nearest.pose)[:3, 3]
    if not allows(covariance, expected, furthest.pose) or np.linalg.norm(away) < _SAME_M:
        return chosen
    return Sighting(matcher, chosen.alignment, away / np.linalg.norm(away))


def settle(matcher: Matcher, start: np.ndarray, prior: np.ndarray, motion: np.ndarray) -> Sighting:
    return Sighting(matcher, matcher.refine_from(start, prior, motion))


def allows(covariance: np.ndarray, expected: np.ndarray, pose: np.ndarray) -> bool:
    step = step_between(expected, pose)
    return bool(step @ np.linalg.solve(covariance + np.diag([0.1**2] * 3 + [0.02**2] * 3), step) < 4**2)


def _leads(matcher: Matcher, best: Candidate, rival: Candidate) -> bool:
    return best.fit > rival.fit + 0.02 and verdict.beats(matcher.sample, best, rival)
