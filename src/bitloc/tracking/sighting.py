"""Registering a scan to the map near where a track expects it, searching wider only as far as need be."""

import math
from dataclasses import dataclass, replace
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
_LEVER_M = 10.0  # at which an error of angle counts as one of position
_SWEPT_DEVIATIONS, _ALLOWED_DEVIATIONS = 3.5, 4.0
_LEAST_SPREAD = np.diag([0.1**2] * 3 + [0.02**2] * 3)
_ALL_ON_MAP, _NO_LOOK_ALIKE = 0.97, 1.15  # a fit, and a multiple of the impostors' fit
_LEAD = 0.02
_APPROACHED, _SCORED = 6, 5


@dataclass(frozen=True, eq=False)
class Sighting:
    matcher: Matcher
    alignment: Alignment
    expected: np.ndarray
    """The pose that its weak directions were held at."""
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


def glance(matcher: Matcher, frame: Frame, track: Track) -> Sighting:
    """The nearest fit to where the track expects the scan."""
    expected, motion = track.expected(frame)
    return settle(matcher, _start(matcher, track, expected, motion), expected, motion)


def sight(first: Sighting, frame: Frame, track: Track, good_enough: float, calibration: Calibration) -> Sighting:
    """The scan's pose near the track, after a `glance`. A fit below `good_enough` widens the search."""
    matcher, expected, covariance = first.matcher, first.expected, track.covariance
    axis = _loose_axis(first, covariance, expected, calibration)
    if first.fit >= good_enough and (
        axis is None or (first.fit > _ALL_ON_MAP and first.alignment.diagnosis.ratios[:3].min() < SEEN)
    ):
        return first
    if first.candidate.counted < verdict.MIN_POINTS:
        return first

    starts = [np.empty((0, 4, 4)) if first.fit >= good_enough else matcher.seeds(expected[None], 0, 4)]
    if axis is not None:
        starts.append(_starts_along(axis, first, covariance, expected))
    found = matcher.register(matcher.approach(np.vstack(starts), _APPROACHED), _SCORED, first.alignment.motion)
    if (leader := by_fit([first.candidate, *found])[0]).fit < good_enough:
        found += matcher.persist(leader.pose)
    return _chosen(first, found, covariance, expected)


def _start(matcher: Matcher, track: Track, expected: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """The prediction, brought within reach of the fine map if it may be further off."""
    variances = track.covariance.diagonal().tolist()
    reach = math.sqrt(sum(variances[:3]) + _LEVER_M**2 * sum(variances[3:]))
    if reach > 2 * matcher.surfaces.coarse.voxel and not track.held.any():
        return matcher.approach(np.vstack([expected[None], matcher.seeds(expected[None], 0, 2)]), 1)[0]
    if reach > matcher.surfaces.fine.voxel / 2:
        step = step_between(expected, matcher.pull(expected, motion))
        return moved(expected, step - track.held @ step)
    return expected


def _loose_axis(
    first: Sighting, covariance: np.ndarray, expected: np.ndarray, calibration: Calibration
) -> np.ndarray | None:
    """A translation both uncertain and thinly constrained, along which the nearest fit need not be the right one."""
    shifts = first.alignment.diagnosis.ratios[:3].tolist()
    axis = first.alignment.diagnosis.twists[shifts.index(min(shifts)), :3]
    loose = min(shifts) < max(SEEN, SLENDER * sum(shifts)) and axis @ covariance[:3, :3] @ axis > _CAPTURE_M**2
    if loose and min(shifts) >= SEEN:  # a row of look-alikes would have shown when the site was built
        loose = first.fit < _NO_LOOK_ALIKE * calibration.impostor_fits[calibration.nearest(expected, True)].mean()
    return axis if loose else None


def _starts_along(axis: np.ndarray, first: Sighting, covariance: np.ndarray, expected: np.ndarray) -> np.ndarray:
    pose, reach = first.alignment.pose, _SWEPT_DEVIATIONS * math.sqrt(axis @ covariance[:3, :3] @ axis)
    count = min(2 * math.ceil(reach / first.matcher.surfaces.coarse.voxel) + 1, _MAX_STARTS)
    offsets = axis @ (expected - pose)[:3, 3] + np.linspace(-reach, reach, count)
    return np.array([moved(pose, np.append(offset * axis, [0, 0, 0])) for offset in offsets])


def _chosen(first: Sighting, found: list[Candidate], covariance: np.ndarray, expected: np.ndarray) -> Sighting:
    """The best fit or, among equals that the track allows, the nearest, which is then blind towards the others."""
    matcher, (best, *others) = first.matcher, by_fit([first.candidate, *found])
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
    return replace(chosen, blind=away / np.linalg.norm(away))


def settle(matcher: Matcher, start: np.ndarray, prior: np.ndarray, motion: np.ndarray) -> Sighting:
    return Sighting(matcher, matcher.refine_from(start, prior, motion), prior)


def allows(covariance: np.ndarray, expected: np.ndarray, pose: np.ndarray) -> bool:
    step = step_between(expected, pose)
    return bool(step @ np.linalg.solve(covariance + _LEAST_SPREAD, step) < _ALLOWED_DEVIATIONS**2)


def _leads(matcher: Matcher, best: Candidate, rival: Candidate) -> bool:
    return best.fit > rival.fit + _LEAD and verdict.beats(matcher.sample, best, rival)
