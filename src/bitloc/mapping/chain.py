"""A drive followed by odometry, as keyframes and the uncertain steps between them."""

import warnings
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.poses import invert, pose_difference
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.drives import Drive
from bitloc.jit import thread_map
from bitloc.mapping.keyframes import Keyframe, keyframes_of, poses_of, rising_stamps, spaced
from bitloc.mapping.pose_graph import Edge
from bitloc.mapping.skew import settle_skew
from bitloc.progress import Progress, tracked
from bitloc.report.feeds import Feed, File
from bitloc.site.estimate import Estimate, State
from bitloc.tracking.odometry import Odometry
from bitloc.tracking.settings import Settings

# Deviations after a metre: usually, and along a weak direction or when coasting.
_DRIFT, _UNSEEN = np.repeat([[0.01, np.radians(0.02)], [0.3, np.radians(2)]], 3, axis=1)
_UNKNOWN = np.diag(np.square([100.0] * 3 + [3.0] * 3))
_WORTH_SAYING_M = 20.0


class Aids(NamedTuple):
    """What `bitloc.run_odometry` takes beside a drive."""

    odometry: Trajectory | File | None
    imu: File | None
    settings: Settings | None


@dataclass(frozen=True, eq=False)
class Chain:
    trajectory: Trajectory
    keyframes: list[Keyframe]
    parts: np.ndarray
    """A number for each keyframe, which rises where odometry lost its way and began again."""
    steps: list[Edge]
    """From each keyframe to the next."""
    closures: tuple[Edge, ...] = ()

    @property
    def poses(self) -> np.ndarray:
        return poses_of(self.keyframes)

    @property
    def edges(self) -> list[Edge]:
        return [*self.steps, *self.closures]

    def every(self, metres: float) -> np.ndarray:
        """The numbers of keyframes about that far apart."""
        chosen = set(spaced(self.keyframes, metres))
        return np.flatnonzero([keyframe in chosen for keyframe in self.keyframes])

    def joined(self) -> np.ndarray:
        """For each keyframe, a number that it shares with all that steps and closures tie it to."""
        groups = self.parts.copy()
        for edge in self.closures:
            if groups[edge.first] != groups[edge.second]:
                groups[groups == groups[edge.second]] = groups[edge.first]
        return groups

    def moved_to(self, poses: np.ndarray) -> "Chain":
        """With its keyframes at those poses. Every other scan moves with the keyframe before it."""
        moved = (poses @ invert(self.poses))[self._keyframe_before()] @ self.trajectory.poses
        keyframes = [replace(keyframe, pose=pose) for keyframe, pose in zip(self.keyframes, poses, strict=True)]
        return replace(self, trajectory=Trajectory(self.trajectory.stamps, moved), keyframes=keyframes)

    def only(self, kept: np.ndarray, whither: str) -> tuple[Trajectory, list[Keyframe]]:
        """Of the keyframes that could be tied to `whither`."""
        scans, keyframes = kept[self._keyframe_before()], [self.keyframes[n] for n in np.flatnonzero(kept)]
        if not kept.all():
            at = self.keyframes[np.flatnonzero(np.diff(kept))[0] + 1].index
            warnings.warn(
                f"The drive breaks off at scan {at}, and {(~scans).sum()} of its {len(scans)} scans could not be "
                f"joined to {whither}, so are left out. To use them, give the drive's poses.",
                BitlocWarning,
                stacklevel=2,
            )
        return Trajectory(self.trajectory.stamps[scans], self.trajectory.poses[scans]), keyframes

    def _keyframe_before(self) -> np.ndarray:
        stamps = rising_stamps(self.keyframes[0].drive)[[keyframe.index for keyframe in self.keyframes]]
        return (np.searchsorted(stamps, self.trajectory.stamps, "right") - 1).clip(0)


def follow(drive: Drive, aids: Aids, progress: Progress) -> Chain:
    """In the frame of the first scan. Scans that odometry could not register get no pose."""
    tracker, estimates, parts = Odometry(aids.settings), [], []
    feed, scans = Feed(tracker, drive, aids.odometry, aids.imu), thread_map(drive.__getitem__, range(len(drive)), 1)
    for index, scan in enumerate(tracked(scans, len(drive), "Following the drive", progress)):
        estimates.append(feed(index, scan))
        parts.append(tracker.restarts)
    followed = np.array([estimate.state in (State.TRACKING, State.DEGRADED) for estimate in estimates])
    if followed.mean() < 0.5:
        raise BitlocError(
            f"Only {followed.sum()} of {len(drive)} scans could be followed. They must be in order, in metres and in "
            "the sensor's own frame. If they are far apart, give their poses."
        )
    estimates, indices = [estimates[n] for n in np.flatnonzero(followed)], np.flatnonzero(followed)
    trajectory = Trajectory(rising_stamps(drive)[followed], np.array([estimate.T_map_sensor for estimate in estimates]))
    keyframes = settle_skew(keyframes_of(drive, trajectory))
    at, parts = np.searchsorted(indices, [k.index for k in keyframes]), [parts[k.index] for k in keyframes]
    doubts, steps = _doubts(estimates, trajectory.poses, indices), []
    for n, (a, b) in enumerate(pairwise(keyframes)):
        axes = np.kron(np.eye(2), a.pose[:3, :3])
        covariance = axes.T @ (doubts[at[n + 1]] - doubts[at[n]]) @ axes if parts[n] == parts[n + 1] else _UNKNOWN
        steps.append(Edge(n, n + 1, invert(a.pose) @ b.pose, covariance))
    return Chain(trajectory, keyframes, np.array(parts), steps)


def _doubts(estimates: list[Estimate], poses: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The covariance that the steps up to each estimate add up to, along the map's axes."""
    metres, unseen = np.append(0, pose_difference(poses[:-1], poses[1:])[0]), np.zeros((len(poses), 6, 6))
    for projector, estimate in zip(unseen, estimates, strict=True):
        for weak in estimate.weak:
            at = slice(3) if weak.kind == "translation" else slice(3, 6)
            projector[at, at] += np.outer(weak.axis, weak.axis)
    if (blind := unseen[:, :3, :3].any(axis=(1, 2))) @ metres > _WORTH_SAYING_M:
        warnings.warn(
            f"The scans leave the distance driven open for {blind @ metres:.0f} m, first at scan "
            f"{indices[blind.argmax()]}. There it comes from the odometry, if given, or else from the speed before.",
            BitlocWarning,
            stacklevel=2,
        )
    return np.cumsum(
        (metres + 0.01)[:, None, None] * (np.diag(_DRIFT**2) + unseen * np.outer(_UNSEEN, _UNSEEN)), axis=0
    )
