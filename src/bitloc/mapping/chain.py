"""A drive followed by odometry, as keyframes and the uncertain steps between them."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.poses import invert, pose_difference
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.drives import Drive
from bitloc.jit import thread_map
from bitloc.mapping.keyframes import Keyframe, select_keyframes
from bitloc.mapping.pose_graph import Edge
from bitloc.mapping.skew import settle_skew
from bitloc.progress import Progress, tracked
from bitloc.report.feeds import Aids, Feed
from bitloc.site.estimate import State
from bitloc.tracking.odometry import Odometry

_DRIFT = np.square([0.01] * 3 + [np.radians(0.02)] * 3)  # for each metre
_UNSEEN = np.square([0.3] * 3 + [np.radians(2)] * 3)  # for each metre along a weak direction, or of coasting


@dataclass(frozen=True, eq=False)
class Chain:
    trajectory: Trajectory
    keyframes: list[Keyframe]
    steps: list[Edge]
    """From each keyframe to the next."""

    @property
    def poses(self) -> np.ndarray:
        return np.array([keyframe.pose for keyframe in self.keyframes])

    def moved_to(self, poses: np.ndarray) -> "Chain":
        """With its keyframes at those poses. Every other scan moves with the keyframe before it."""
        stamps = self.keyframes[0].drive.stamps[[keyframe.index for keyframe in self.keyframes]]
        before = (np.searchsorted(stamps, self.trajectory.stamps, "right") - 1).clip(0)
        trajectory = Trajectory(self.trajectory.stamps, (poses @ invert(self.poses))[before] @ self.trajectory.poses)
        return Chain(trajectory, [replace(k, pose=pose) for k, pose in zip(self.keyframes, poses, strict=True)], self.steps)


def follow(drive: Drive, aids: Aids, progress: Progress) -> Chain:
    """In the frame of the first scan."""
    feed, poses, doubts = Feed(Odometry(aids.settings), drive, aids), [np.eye(4)], [np.zeros((6, 6))]
    followed = np.zeros(len(drive), bool)
    scans = tracked(thread_map(drive.__getitem__, range(len(drive)), 1), len(drive), "Following the drive", progress)
    for index, scan in enumerate(scans):
        estimate = feed(index, scan)
        pose = poses[-1] if estimate.T_map_sensor is None else estimate.T_map_sensor
        followed[index] = estimate.state in (State.TRACKING, State.DEGRADED)
        unseen = np.zeros((6, 6)) if followed[index] else np.eye(6)
        for weak in estimate.weak:
            at = slice(3) if weak.kind == "translation" else slice(3, 6)
            unseen[at, at] += np.outer(weak.axis, weak.axis)
        metres = pose_difference(poses[-1], pose)[0] + 0.01
        doubts.append(doubts[-1] + metres * (np.diag(_DRIFT) + unseen * np.sqrt(np.outer(_UNSEEN, _UNSEEN))))
        poses.append(pose)
    if followed.mean() < 0.5:
        raise BitlocError(
            f"Only {followed.sum()} of {len(drive)} scans could be followed. They must be in order, in metres and in "
            "the sensor's own frame. If they are far apart, give their poses."
        )
    rising = drive.stamps > np.maximum.accumulate(np.append(-np.inf, drive.stamps[:-1]))
    trajectory = Trajectory(drive.stamps[rising], np.array(poses[1:])[rising])
    keyframes = settle_skew([k for k in select_keyframes(drive, trajectory) if followed[k.index] and rising[k.index]])
    steps = []
    for n, (a, b) in enumerate(zip(keyframes, keyframes[1:], strict=False)):
        axes = np.kron(np.eye(2), a.pose[:3, :3])
        steps.append(Edge(n, n + 1, invert(a.pose) @ b.pose, axes.T @ (doubts[b.index + 1] - doubts[a.index + 1]) @ axes))
    unsure = [step for step in steps if np.trace(step.covariance[:3, :3]) > _UNSEEN[0] / 5]
    if (metres := sum(np.linalg.norm(step.T_first_second[:3, 3]) for step in unsure)) > 5:
        warnings.warn(
            f"The scans leave the motion open for {metres:.0f} m, first at scan {keyframes[unsure[0].first].index}. "
            "Lengths there come from the odometry, if any, or else from the speed before.",
            BitlocWarning,
            stacklevel=2,
        )
    return Chain(trajectory, keyframes, steps)
