"""LiDAR odometry: following a track on its own last keyframes."""

from dataclasses import replace
from functools import cache

import numpy as np

from bitloc.geometry.poses import invert, make_pose
from bitloc.registration.diagnosis import FIRM, SEEN
from bitloc.registration.equations import DISTANCE, RESIDUAL, straightened
from bitloc.registration.pair.cloud import Cloud, PlaneProblem
from bitloc.registration.pair.patches import is_leafy
from bitloc.registration.pair.register import register
from bitloc.registration.refine import Alignment, agreement, refine
from bitloc.registration.terrain.ground import made_up_scan
from bitloc.tracking.landmarks import by_landmarks, mostly_standing
from bitloc.tracking.motion import POSE, TWIST
from bitloc.tracking.track import Frame, Keyframe, Track

MIN_POINTS = 100
_POINTS, _ROUGH_POINTS = 3000, 500
# Added for each metre driven: about 0.3% and 0.15° over 100 m, before the heading's error has its effect.
_DRIFT = np.diag([0.03**2] * 3 + [np.radians(0.03) ** 2] * 3)
_LEAST, _GOOD = 0.28, 0.42  # of the agreement. Chance gives 0.25, a field with trees 0.4 and a street 0.7
_FULL_OVERLAP = 0.45
_SUDDEN_FALL = 0.7  # of the usual overlap
_SEARCHED = np.repeat([[0.5, 0.1], [15.0, 1.0]], 3, axis=1) ** 2  # the least and greatest variances
# The most noise that is put down to leaves. None of their normals is sure, but thousands beat a guess.
_LEAF_TILT = 0.003
_CAPTURE_M = 1.0
_BY_LANDMARKS = np.diag([0.3**2] * 3 + [0.02**2] * 3)

Attempt = tuple[Alignment, float]
"""With its quality."""


class Reckoner:
    def __init__(self, track: Track, usual_agreement: float = 0.0):
        self.track, self._usual = track, usual_agreement
        self._built_from: Keyframe | None = None
        self._last: np.ndarray | None = None
        self._believed_quality = self._believed_overlap = 0.0

    def follow(self, frame: Frame) -> Alignment | None:
        """Register a frame, and correct the track by it. None if it does not lie on the keyframes."""
        track = self.track
        if len(frame.points) < MIN_POINTS or not track.keyframes:
            return None
        self._gather_keyframes()
        expected, motion = track.expected(frame)
        prior = invert(self._T_world_map) @ expected
        problem, attempt = self._first_attempt(frame, prior, motion)
        ratios = attempt[0].diagnosis.ratios
        in_the_open = (ratios < SEEN).sum() > 1 and not track.motion.sensed and not _is_pipe(attempt[0])
        newly_doubtful = ratios.min() < (FIRM if self._is_loose() else SEEN) and not track.held.any()
        rough = None
        if attempt[1] < max(_GOOD, 0.8 * self._usual) or in_the_open or newly_doubtful:
            rough = by_landmarks(problem, attempt[0], prior)
        if rough is not None:
            other = self._refined(problem, rough, rough if in_the_open else prior, motion)
            attempt = other if in_the_open else max(attempt, other, key=_merit)
        alignment, quality = self._searched(frame, problem, attempt, prior, motion)
        if not self._believes(alignment, quality):
            return None
        alignment = replace(alignment, pose=self._T_world_map @ alignment.pose)
        self._last = alignment.pose
        roughly_known = _BY_LANDMARKS if in_the_open and rough is not None else None
        self._settle_drift(0.0 if roughly_known is not None else np.trace(alignment.diagnosis.held))
        track.absorb(frame, alignment, held_covariance=roughly_known)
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
        self.track.motion.covariance[TWIST, TWIST] += np.outer(self.track.motion.twist, self.track.motion.twist)
        self._usual = self._believed_quality = self._believed_overlap = 0.0

    def _gather_keyframes(self) -> None:
        keyframes = self.track.keyframes
        if self._built_from is not keyframes[-1]:
            self._built_from = keyframes[-1]
            self._T_world_map = make_pose(np.eye(3), keyframes[-1].pose[:3, 3])
            self._map = Cloud.thinned(np.vstack([k.points for k in keyframes]) - self._T_world_map[:3, 3])

    def _first_attempt(self, frame: Frame, prior: np.ndarray, motion: np.ndarray) -> tuple[PlaneProblem, Attempt]:
        problem = PlaneProblem(frame.points[:_POINTS], self._map, frame.phases.values)
        attempt = self._refined(problem, prior, prior, motion)
        if (
            len(attempt[0].diagnosis.weak_twists)
            and self._overlap(attempt[0]) > _FULL_OVERLAP
            and is_leafy(attempt[0].matches)
        ):
            chosen = mostly_standing(frame.points, attempt[0], _POINTS)
            problem = PlaneProblem(frame.points[chosen], self._map, frame.phases.values[chosen])
            problem.noisiest_tilt = _LEAF_TILT
            attempt = self._refined(problem, prior, prior, motion)
        return problem, attempt

    def _searched(
        self, frame: Frame, problem: PlaneProblem, best: Attempt, prior: np.ndarray, motion: np.ndarray
    ) -> Attempt:
        """Ever wider starts, for as long as the best attempt is poor."""

        def or_from(start: np.ndarray) -> Attempt:
            return max(best, self._refined(problem, start, prior, motion), key=_merit)

        poor = max(_LEAST, 0.65 * self._usual)
        if best[1] < poor and self._last is not None:
            best = or_from(invert(self._T_world_map) @ self._last)
        if best[1] < poor:
            spread = np.diag(np.diag(self.track.motion.covariance)[POSE].clip(*_SEARCHED))
            if (found := register(frame.points, self._map.raw, prior, guess_covariance=spread)).converged:
                best = or_from(found.T_target_source)
        # With no speed known yet, the rings on the ground make standing still fit passably whatever the truth.
        if not self._usual and best[1] < _GOOD and (found := register(frame.points, self._map.raw)).converged:
            best = or_from(found.T_target_source)
        return best

    def _believes(self, alignment: Alignment, quality: float) -> bool:
        """Another place's ground agrees with this one's, and can be all that a weak pose rests on. So a scan that
        suddenly overlaps far less must fix every direction, and agree about as well as usual."""
        overlap = self._overlap(alignment)
        convincing = quality >= 0.8 * self._believed_quality and not len(alignment.diagnosis.weak_twists)
        believed = quality >= max(_LEAST, 0.55 * self._usual) and (
            convincing or overlap >= _SUDDEN_FALL * self._believed_overlap
        )
        self._usual = 0.7 * (self._usual or quality) + 0.3 * quality
        if believed:
            self._believed_quality = self._usual
            self._believed_overlap = 0.7 * (self._believed_overlap or overlap) + 0.3 * overlap
        return believed

    @property
    def _tolerance(self) -> float:
        return min(max(0.1, 3.5 * self._map.noise), 0.14)

    def _overlap(self, alignment: Alignment) -> float:
        return float(np.mean(abs(alignment.matches[RESIDUAL]) < self._tolerance))

    def _is_loose(self) -> bool:
        return 4 * np.trace(self.track.motion.covariance[:3, :3]) > _CAPTURE_M**2

    def _refined(self, problem: PlaneProblem, start: np.ndarray, prior: np.ndarray, motion: np.ndarray) -> Attempt:
        """With its agreement, which counts only if enough of the scan overlaps."""
        widths = [max(width, self._tolerance) for width in (1.0, 0.4, 0.1)]
        alignment = refine(problem, start, prior, widths, [_ROUGH_POINTS, _ROUGH_POINTS, _POINTS], motion)
        return alignment, self._quality(alignment)

    def _quality(self, alignment: Alignment) -> float:
        agreeing = agreement(alignment.matches, alignment.diagnosis, self._tolerance)
        return min(agreeing, self._overlap(alignment) / _FULL_OVERLAP)

    def _settle_drift(self, now_held: float) -> None:
        """Keyframes laid down while a direction was weak share the track's error along it, and cannot mend that."""
        if np.trace(self.track.held) > now_held + 0.5:
            self._move_to_drift(self.track.held)

    def _move_to_drift(self, projector: np.ndarray) -> None:
        track, kept = self.track, np.eye(16)
        own = track.motion.covariance
        track.drift = track.drift + projector @ own[POSE, POSE] @ projector
        kept[POSE, POSE] -= projector
        track.motion.covariance = kept @ own @ kept.T
        track.motion.covariance[POSE, POSE] += 0.3**2 * projector * np.array([1, 1, 1, 0.01, 0.01, 0.01])


@cache
def warm_up() -> None:
    """Run the kernels that only hard scans need, so that none of those waits for a compiler. A field with posts
    and bare hills send registration down all of its paths."""
    rng = np.random.default_rng(0)
    rays = rng.normal((0, 0, -1), (3, 3, 0.2), (12_000, 3))
    posts = rng.uniform((-6, -6, -0.8), (6, 6, -0.8), (8, 1, 3)) + rng.normal(0, (0.02, 0.02, 0.25), (8, 40, 3))
    points = np.vstack([rays * (-1.5 / rays[:, 2:]), *posts])
    for cloud in (points, made_up_scan()):
        register(cloud, cloud)
    straightened(points, np.zeros(len(points)), np.eye(4), np.zeros(0))


def _is_pipe(alignment: Alignment) -> bool:
    """Weak along one axis and about the same. Its far wall would pass for something that stands on the ground."""
    weak = alignment.diagnosis.weak_twists
    return len(weak) == 2 and not weak[0, 3:].any() and abs(weak[0, :3] @ weak[1, 3:]) > 0.95


def _merit(attempt: Attempt) -> float:
    """How near its points lie to surfaces. A pose that slid off what would fix it agrees easily in what is left."""
    closeness = np.mean(
        1 / (1 + np.square(attempt[0].matches[DISTANCE] / 0.2) + np.square(attempt[0].matches[RESIDUAL] / 0.1))
    )
    return float(closeness) * 0.8 ** len(attempt[0].diagnosis.weak_twists)
