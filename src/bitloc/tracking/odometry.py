"""A trajectory with no map."""

import numpy as np

from bitloc.geometry.scan import Scan, as_scan
from bitloc.geometry.sweep import Phases
from bitloc.geometry.voxels import thin
from bitloc.registration.steps import moved, step_between
from bitloc.site.estimate import Estimate, State
from bitloc.tracking.base import Tracker
from bitloc.tracking.motion import Motion
from bitloc.tracking.reckoning import MIN_POINTS, Reckoner
from bitloc.tracking.settings import Settings
from bitloc.tracking.track import Frame, Keyframe, Track

_LOOK_AT, _POINTS = 40_000, 10_000
_MAX_RANGE_M = 120.0
_PATIENCE = 3  # scans that may fail to register before the keyframes are given up


class Odometry(Tracker):
    """Poses in the frame of the first scan that has points."""

    def __init__(self, settings: Settings | None = None):
        super().__init__(settings)
        self._scale, self._misses, self._moving_start = 0.0, 0, True
        self.restarts = 0
        """How often scans stopped fitting the ones before. Across each, the poses are joined only by a guess."""

    def update(self, scan: Scan | np.ndarray, odometry: np.ndarray | None = None) -> Estimate:
        """`odometry` is T_odom_sensor at the scan's stamp."""
        scan = as_scan(scan)
        interval, frame = self._senses.advance(scan.stamp, odometry), self._frame(scan)
        if self._track is None:
            if len(frame.points) >= MIN_POINTS:
                self._track = Track(Motion(np.eye(4), 1e-12 * np.eye(6), self.settings, self._senses.resting_bias()))
                self._reckoner = Reckoner(self._track)
                self._reckoner.extend(frame, None, 0.0)
                self._markings.follow(self._track, scan, None)
                self._estimate = self._track.estimate(State.TRACKING)
            return self._estimate
        track, reckoner = self._track, self._reckoner
        track.predict(interval)
        if self._moving_start and interval.seconds > 0 and len(frame.points) >= MIN_POINTS:
            self._straighten_first(frame, interval.seconds)
        alignment = reckoner.follow(frame)
        self._misses = 0 if alignment else self._misses + (len(frame.points) >= MIN_POINTS)
        if self._misses >= _PATIENCE:
            reckoner.restart()
            self._misses, self.restarts = 0, self.restarts + 1
        measured = self._markings.follow(track, scan, alignment)
        if alignment or not track.keyframes:
            reckoner.extend(frame, alignment, self._scale / 7)
        weak = alignment.diagnosis.weak(track.motion.pose[:3, 3]) if alignment else ()
        weak = tuple(direction for n, direction in enumerate(weak) if n != measured)
        self._estimate = track.estimate(
            State.COASTING if not alignment else State.DEGRADED if weak else State.TRACKING, weak
        )
        return self._estimate

    def _frame(self, scan: Scan) -> Frame:
        if not self._scale and len(scan) >= MIN_POINTS:
            ranges = np.linalg.norm(scan.points[thin(scan.points, 0.2, 0.3, _MAX_RANGE_M, 5000)], axis=1)
            self._scale = float(np.clip(np.median(ranges), 2, 20)) if len(ranges) >= MIN_POINTS else 0.0
        # The nearest returns are the robot itself, which would vote for no motion.
        kept = thin(scan.points, max(self._scale / 60, 0.06), self._scale / 8, _MAX_RANGE_M, _LOOK_AT)[:_POINTS]
        return Frame(
            scan.points.take(kept, axis=0),
            Phases.of(None if scan.times is None else scan.times[kept], len(kept)),
            np.eye(4),
        )

    def _straighten_first(self, frame: Frame, seconds: float) -> None:
        """A start at speed bends the first scan by an unknown motion. The second is bent alike, so a rigid fit of the
        two gives that motion."""
        track, self._moving_start = self._reckoner.track, False
        first = track.keyframes[0].frame
        if first.phases.stamp is None or frame.phases.stamp is None:
            return
        trial = Track(track.motion.copy())
        trial.keyframes.append(
            Keyframe(first._replace(phases=Phases.of(None, len(first.points))), np.eye(4), np.zeros(0))
        )
        if Reckoner(trial).follow(frame._replace(phases=Phases.of(None, len(frame.points)))):
            step = step_between(np.eye(4), trial.motion.pose)
            motion = step * (first.phases.seconds / seconds)
            track.keyframes[0] = Keyframe(first, moved(np.eye(4), -first.phases.stamp * motion), motion)
            track.motion.pose, track.motion.values = trial.motion.pose, trial.motion.values
            track.note_sweep(frame, motion)
