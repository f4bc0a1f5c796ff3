"""One belief about where the sensor is, carried from scan to scan."""

import math
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bitloc.geometry.sweep import Phases
from bitloc.registration.diagnosis import SEEN, WeakDirection
from bitloc.registration.equations import straightened
from bitloc.registration.refine import Alignment
from bitloc.registration.steps import moved, rotated, shifted_covariance, step_between
from bitloc.site.estimate import Estimate, State
from bitloc.tracking.motion import POSE, Motion
from bitloc.tracking.sensing import Interval

_UNMEASURED = 1e4 * np.eye(6)
_WELL_SEEN = 4 * SEEN
_SWEEP_TWIST_ERROR = np.array([1.0] * 3 + [0.1] * 3)
_KEYFRAME_POINTS, _KEYFRAMES = 70_000, 16
_DENSE = 8000  # points: sparser scans are kept closer together, to fill in the surfaces


class Frame(NamedTuple):
    """An even sample of a scan, in any axes that are fixed to the sensor."""

    points: np.ndarray
    phases: Phases
    T_frame_sensor: np.ndarray
    """A rotation alone."""


@dataclass(frozen=True, eq=False)
class Keyframe:
    frame: Frame
    pose: np.ndarray
    """Of the frame's axes, at mid-sweep."""
    motion: np.ndarray

    @cached_property
    def points(self) -> np.ndarray:
        return straightened(self.frame.points, self.frame.phases.values, self.pose, self.motion) + self.pose[:3, 3]


class Track:
    """Its filter holds the sensor's pose at the scan's stamp. Registration works on a frame's axes at mid-sweep."""

    def __init__(self, motion: Motion):
        self.motion = motion
        self.held = np.zeros((6, 6))
        """What the last registration did not measure."""
        self.drift = np.zeros((6, 6))
        """The covariance of the keyframes that the filter has been following in place of a map."""
        self.keyframes: deque[Keyframe] = deque()
        self._sweep_twist = np.zeros(6)

    @property
    def covariance(self) -> np.ndarray:
        return self.motion.covariance[POSE, POSE] + self.drift

    @property
    def deviation(self) -> float:
        return math.sqrt(self.covariance[:3, :3].trace())

    def predict(self, interval: Interval) -> None:
        before = self.motion.pose[:3, 3]
        self.motion.predict(interval)
        if self.drift.any():
            self.drift = shifted_covariance(self.drift, self.motion.pose[:3, 3] - before)

    def expected(self, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
        """The frame's pose at mid-sweep, and its motion during the sweep."""
        if frame.phases.stamp is None:
            return self._at_mid_sweep(frame, np.zeros(0)), np.zeros(0)
        # The last sweep's own motion needs no clock, and the stamps may only be counting scans.
        twist = self.motion.twist if self.motion.sensed else self._sweep_twist
        motion = rotated(self.motion.pose, twist * frame.phases.seconds)
        return self._at_mid_sweep(frame, motion), motion

    def _at_mid_sweep(self, frame: Frame, motion: np.ndarray) -> np.ndarray:
        pose = self.motion.pose @ frame.T_frame_sensor.T
        return moved(pose, -frame.phases.stamp * motion) if frame.phases.stamp else pose

    def absorb(
        self,
        frame: Frame,
        alignment: Alignment,
        blind: np.ndarray | None = None,
        held_covariance: np.ndarray | None = None,
    ) -> None:
        """Take in a registration. `blind` is a translation that it fixed only up to look-alikes. With a
        `held_covariance`, its weak directions were held at something that is a measurement too."""
        phase, self.held = frame.phases.stamp or 0.0, alignment.diagnosis.held * (held_covariance is None)
        # A direction that has only just come into view rests on a few points, all at one moment of the sweep.
        ratios = alignment.diagnosis.ratios
        doubt = (_WELL_SEEN / min([_WELL_SEEN, *(r for r in ratios.tolist() if r >= SEEN)])) ** 2
        covariance = alignment.covariance(_UNMEASURED if self.held.any() else held_covariance, phase, doubt)
        # Where few things fix a direction, each at one moment of the sweep, a false motion can fit as well as the true.
        if len(alignment.motion) and self._sweep_twist.any():
            surprise = (alignment.motion - self.expected(frame)[1])[:3]
            covariance[:3, :3] += surprise[:, None] * surprise
        if blind is not None and np.linalg.norm(new := blind - self.held[:3, :3] @ blind) > 0.3:
            along = np.append(new, np.zeros(3)) / np.linalg.norm(new)
            self.held, covariance = (
                self.held + np.outer(along, along),
                covariance + _UNMEASURED @ np.outer(along, along),
            )
        self.motion.correct(at_stamp(frame, alignment.pose, alignment.motion), covariance, self.held)
        before = self._sweep_twist
        self.note_sweep(frame, alignment.motion)
        self._sweep_twist = before + (self._sweep_twist - before) / doubt

    def absorb_travel(self, twist: np.ndarray, metres: float, deviation: float) -> None:
        """Take in the distance moved since the last scan along a weak twist, which the next sweep will go on with."""
        self.motion.observe_travel(twist, metres, deviation)
        own = rotated(self.motion.pose.T.copy(), twist)
        self._sweep_twist = self._sweep_twist + own * (own[:3] @ (self.motion.twist - self._sweep_twist)[:3])

    def note_sweep(self, frame: Frame, motion: np.ndarray, first: bool = False) -> None:
        """The `first` sweep is all that is known of the twist."""
        if len(motion):
            self._sweep_twist = rotated(self.motion.pose.T.copy(), motion / frame.phases.seconds)
            if first:
                self.motion.set_twist(self._sweep_twist, np.hypot(_SWEEP_TWIST_ERROR, 0.3 * self._sweep_twist))

    def remember(self, frame: Frame, motion: np.ndarray, spacing: float) -> bool:
        """Keep the frame as a keyframe, if the sensor has moved or turned enough since the last one."""
        spacing *= min(len(frame.points) / _DENSE, 1.0)
        if self.keyframes:
            last = self.keyframes[-1]
            step = step_between(last.pose @ last.frame.T_frame_sensor, self.motion.pose)
            if step[:3] @ step[:3] < spacing**2 and step[3:] @ step[3:] < 0.3**2:
                return False
        self.keyframes.append(Keyframe(frame, self._at_mid_sweep(frame, motion), motion))
        while len(self.keyframes) > min(_KEYFRAMES, _KEYFRAME_POINTS / max(len(frame.points), 1)):
            self.keyframes.popleft()
        return True

    def estimate(self, state: State, weak: tuple[WeakDirection, ...] = (), fit: float = 0.0) -> Estimate:
        covariance = self.covariance
        return Estimate(state, self.motion.pose.copy(), (covariance + covariance.T) / 2, weak, fit)


def at_stamp(frame: Frame, pose: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """The sensor's pose at the stamp, from the frame's at mid-sweep."""
    pose = moved(pose, frame.phases.stamp * motion) if frame.phases.stamp else pose
    return pose @ frame.T_frame_sensor
