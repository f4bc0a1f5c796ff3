"""LiDAR odometry: following a track on its own last keyframes."""

from dataclasses import replace

import numpy as np

from bitloc.geometry.poses import invert, make_pose
from bitloc.registration.diagnosis import SEEN
from bitloc.registration.equations import RESIDUAL
from bitloc.registration.pair.cloud import Cloud, PlaneProblem
from bitloc.registration.pair.register import register
from bitloc.registration.refine import Alignment, agreement, refine
from bitloc.registration.steps import step_between, travel
from bitloc.tracking.motion import POSE
from bitloc.tracking.track import Frame, Keyframe, Track

MIN_POINTS = 100
_POINTS, _ROUGH_POINTS = 3000, 500
# Added for each metre driven: about 0.3% and 0.15° over 100 m, before the heading's error has its effect.
_DRIFT = np.diag([0.03**2] * 3 + [np.radians(0.03) ** 2] * 3)
_LEAST_AGREEMENT, _LEAST_OVERLAP = 0.35, 0.15
_GOOD = 1.2
_CAPTURE_M, _SHRINK = 1.0, 3.0


class Reckoner:
    def __init__(self, track: Track):
        self.track = track
        self._built_from: Keyframe | None = None

    def follow(self, frame: Frame) -> Alignment | None:
        """Register a frame, and correct the track by it. None if it does not lie on the keyframes."""
        track = self.track
        if len(frame.points) < MIN_POINTS or not track.keyframes:
            return None
        if self._built_from is not track.keyframes[-1]:
            self._built_from = track.keyframes[-1]
            self._T_world_map = make_pose(np.eye(3), self._built_from.pose[:3, 3])
            self._map = Cloud.target(np.vstack([k.points() for k in track.keyframes]) - self._T_world_map[:3, 3])
        expected, motion = track.expected(frame)
        prior, problem = (
            invert(self._T_world_map) @ expected,
            PlaneProblem(frame.points[:_POINTS], self._map, frame.phases.values),
        )
        alignment, quality = self._refined(problem, prior, prior, motion)
        for search in (self._from_afar, self._from_anywhere):
            newly_weak = alignment.diagnosis.ratios.min() < SEEN and not track.held.any()
            if quality < _GOOD or (self._is_loose() and (newly_weak or quality < 1.3 * _GOOD)):
                start = search(frame, prior) if quality < _GOOD or search == self._from_afar else alignment.pose
                if travel(step_between(alignment.pose, start)) > 0.2:
                    other = self._refined(problem, start, prior, motion)
                    alignment, quality = max((alignment, quality), other, key=_merit)
        if quality < 1:
            return None
        alignment = replace(alignment, pose=self._T_world_map @ alignment.pose)
        self._settle_drift(alignment)
        track.absorb(frame, alignment)
        return alignment

    def extend(self, frame: Frame, alignment: Alignment | None, spacing: float) -> None:
        track = self.track
        before = track.keyframes[-1].pose[:3, 3] if track.keyframes else track.motion.pose[:3, 3]
        if track.remember(frame, alignment.motion if alignment else track.expected(frame)[1], spacing):
            track.drift = track.drift + _DRIFT * np.linalg.norm(track.keyframes[-1].pose[:3, 3] - before)

    def restart(self) -> None:
        """Forget the keyframes. What was uncertain relative to them is now drift."""
        self.track.keyframes.clear()
        self._move_to_drift(np.eye(6))

    def _from_afar(self, frame: Frame, prior: np.ndarray) -> np.ndarray:
        """Shrunk, the same clouds match from three times as far."""
        small, start = Cloud.source(self._map.raw / _SHRINK), prior.copy()
        start[:3, 3] /= _SHRINK
        problem = PlaneProblem(frame.points[: 2 * _ROUGH_POINTS] / _SHRINK, small)
        pose = refine(problem, start, start, (0.8, 0.4, 0.15), [2 * _ROUGH_POINTS] * 3).pose.copy()
        pose[:3, 3] *= _SHRINK
        return pose

    def _from_anywhere(self, frame: Frame, prior: np.ndarray) -> np.ndarray:
        spread = self.track.motion.covariance[POSE, POSE] + np.diag([0.5**2] * 3 + [0.1**2] * 3)
        return register(frame.points, self._map.raw, prior, guess_covariance=spread).T_target_source

    def _is_loose(self) -> bool:
        return 4 * np.trace(self.track.motion.covariance[:3, :3]) > _CAPTURE_M**2

    def _refined(
        self, problem: PlaneProblem, start: np.ndarray, prior: np.ndarray, motion: np.ndarray
    ) -> tuple[Alignment, float]:
        """With its quality, of which 1 is the least that can be believed."""
        tolerance = max(0.1, 3.5 * self._map.noise)
        widths = [max(width, tolerance) for width in (1.0, 0.4, 0.1)]
        alignment = refine(problem, start, prior, widths, [_ROUGH_POINTS, _ROUGH_POINTS, _POINTS], motion)
        overlap = np.mean(abs(alignment.matches[RESIDUAL]) < tolerance)
        agreeing = agreement(alignment.matches, alignment.diagnosis, tolerance)
        return alignment, float(min(agreeing / _LEAST_AGREEMENT, overlap / _LEAST_OVERLAP))

    def _settle_drift(self, alignment: Alignment) -> None:
        """Keyframes laid down while a direction was weak share the track's error along it, and cannot mend that."""
        if np.trace(self.track.held) > np.trace(alignment.diagnosis.held) + 0.5:
            self._move_to_drift(self.track.held)

    def _move_to_drift(self, projector: np.ndarray) -> None:
        track, kept = self.track, np.eye(16)
        own = track.motion.covariance
        track.drift = track.drift + projector @ own[POSE, POSE] @ projector
        kept[POSE, POSE] -= projector
        track.motion.covariance = kept @ own @ kept.T
        track.motion.covariance[POSE, POSE] += 0.3**2 * projector * np.array([1, 1, 1, 0.01, 0.01, 0.01])


def _merit(attempt: tuple[Alignment, float]) -> float:
    """A pose that slid off what would fix it agrees easily in the directions that are left."""
    return attempt[1] * 0.6 ** len(attempt[0].diagnosis.weak_twists)
