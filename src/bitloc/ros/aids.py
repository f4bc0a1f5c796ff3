"""Odometry, IMU samples and fixed TF links, kept as they arrive until a scan needs them."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.bags.frames import Link, Tree, ancestors, fixed_mounting, pose_values
from bitloc.io.bags.messages import frame_name, stamp_of
from bitloc.io.stamps import JUMP_S
from bitloc.registration.steps import moved, step_between

_ORIGIN = np.eye(4)
_KEPT = 4000  # samples: seconds of the fastest source
_GAP_S, _AHEAD_S = 1.5, 0.25  # the furthest that odometry is interpolated, and carried on past its last sample


def checked_values(pose: Any) -> tuple[float, ...]:
    """Of a `Pose` or a `Transform`."""
    values = pose_values(pose)
    if not (math.isfinite(sum(values)) and abs(math.hypot(*values[3:]) - 1) < 0.1):
        raise BitlocError("its pose is not finite, or its quaternion is not of length 1.")
    return values


# For one pose at a time, SciPy's `Rotation` would be a fifth of all that the node adds to a scan.
def matrix_of(values: Sequence[float]) -> np.ndarray:
    """From x, y, z, qx, qy, qz, qw."""
    sine = math.hypot(*values[3:6])
    scale = 2 * math.atan2(sine, values[6]) / sine if sine else 0.0
    return moved(_ORIGIN, np.array([*values[:3], *(scale * part for part in values[3:6])]))


def values_of(pose: np.ndarray) -> list[float]:
    step = step_between(_ORIGIN, pose).tolist()
    angle = math.hypot(*step[3:])
    scale = math.sin(angle / 2) / angle if angle else 0.0
    return [*step[:3], *(scale * part for part in step[3:]), math.cos(angle / 2)]


class FixedLinks:
    def __init__(self) -> None:
        self._tree: Tree = {}
        self._known: dict[tuple[str, str], np.ndarray | None] = {}

    def add(self, link: Any) -> None:
        """A `TransformStamped`."""
        motion = Trajectory(np.zeros(1), matrix_of(checked_values(link.transform))[None])
        self._tree[frame_name(link.child_frame_id)] = Link(frame_name(link.header.frame_id), motion)
        self._known.clear()

    def between(self, a: str, b: str) -> np.ndarray | None:
        """T_a_b, if fixed links join the two."""
        if (a, b) not in self._known:
            self._known[a, b] = fixed_mounting(self._tree, a, b)
        return self._known[a, b]

    def root(self, frame: str) -> str:
        """The one frame that is fixed to it and may still be given a parent."""
        return ancestors(self._tree, frame)[-1]


class Stream:
    """Stamped samples from one source, in order of time."""

    def __init__(self, expected: bool):
        self.expected, self.frame = expected, ""
        """Whether there is such a source, and the frame that its samples are of."""
        self.stamps: deque[float] = deque(maxlen=_KEPT)
        self.samples: deque[tuple[float, ...]] = deque(maxlen=_KEPT)
        self._latest, self._silent = -math.inf, False

    def add(self, message: Any, frame: str, sample: tuple[float, ...]) -> None:
        stamp = stamp_of(message)
        if stamp < self._latest - JUMP_S or frame != self.frame:
            self.clear()
        elif stamp <= self._latest:
            return
        self.stamps.append(stamp)
        self.samples.append(sample)
        self.expected, self.frame, self._latest, self._silent = True, frame, stamp, False

    def clear(self) -> None:
        self.stamps.clear()
        self.samples.clear()

    def is_awaited(self, stamp: float) -> bool:
        """A source that let the last scan down is not waited for until it speaks again."""
        return self.expected and not self._silent and self._latest < stamp

    def pass_by(self, stamp: float) -> bool:
        """A scan goes ahead. Returns whether the source has samples from about its time."""
        self._silent = self._latest < stamp
        return -_AHEAD_S < self._latest - stamp < 30


def pose_at(odometry: Stream, stamp: float) -> np.ndarray | None:
    stamps, samples = odometry.stamps, odometry.samples
    if not stamps or not stamps[0] - 1e-3 <= stamp <= stamps[-1] + _AHEAD_S:
        return None
    if len(stamps) == 1:
        return matrix_of(samples[0]) if stamp < stamps[0] + 1e-3 else None
    after = min(max(bisect_left(stamps, stamp), 1), len(stamps) - 1)
    # Past the end, a short base would magnify the jitter of its stamps.
    before = after - 1 if stamp <= stamps[-1] else max(bisect_left(stamps, 2 * stamps[-1] - stamp) - 1, 0)
    if stamps[after] - stamps[before] > _GAP_S and stamps[after] - stamp > 1e-3:
        return None
    start, end = matrix_of(samples[before]), matrix_of(samples[after])
    return moved(start, step_between(start, end) * ((stamp - stamps[before]) / (stamps[after] - stamps[before])))
