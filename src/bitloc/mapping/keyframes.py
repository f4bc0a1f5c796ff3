"""Pairing scans with poses, and choosing the ones to build from."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.deskewing import deskew
from bitloc.geometry.poses import pose_difference
from bitloc.geometry.scan import Scan
from bitloc.geometry.sweep import Sweep
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.drives import Drive
from bitloc.io.stamps import ASSUMED_PERIOD_S

_STEP_M, _STEP_DEG = 0.25, 5.0
_LONGEST_STEP_M = 20.0  # a longer one is a gap in the drive, not part of the route
MAX_EXTENT_M = 40_000.0  # voxel keys reach a million of the finest voxels


@dataclass(frozen=True, eq=False)
class Keyframe:
    drive: Drive
    index: int
    pose: np.ndarray
    velocity: np.ndarray
    """Angular and linear, in the sensor's axes; zero when the scan needs no deskewing."""
    acceleration: np.ndarray
    sweep: Sweep | None = None

    def raw(self) -> Scan:
        return self.drive[self.index]

    def straighten(self, scan: Scan) -> Scan:
        """The scan without the motion during its sweep, and so without point times."""
        if not self.velocity.any():
            return Scan(scan.points)
        times = self.sweep.times(scan.points) if scan.times is None and self.sweep else scan.times
        if times is None:
            return Scan(scan.points)
        return Scan(deskew(scan.points, times, self.velocity, self.acceleration))

    def still(self) -> "Keyframe":
        return replace(self, velocity=np.zeros(6))


def poses_of(keyframes: list[Keyframe]) -> np.ndarray:
    return np.array([keyframe.pose for keyframe in keyframes])


def select_keyframes(drive: Drive, trajectory: Trajectory) -> list[Keyframe]:
    """The scans that have a pose and differ in it from the one before."""
    stamps = drive.stamps
    if drive.stamps_assumed:
        if len(drive) != len(trajectory):
            raise BitlocError(
                f"There are {len(drive)} scans without stamps and {len(trajectory)} poses, so they cannot be paired. "
                "Give one pose a scan, or put the scans' stamps in a times.txt beside them."
            )
        stamps = trajectory.stamps
    usual_gap = float(np.median(np.diff(trajectory.stamps))) if len(trajectory) > 1 else 0.0
    poses, known = trajectory.at(stamps, max(0.5, 2.5 * usual_gap))
    if known.mean() < 0.5:
        raise BitlocError(
            f"Only {known.sum()} of {len(drive)} scans have a pose: the scans run from {stamps.min():.3f} to "
            f"{stamps.max():.3f} s and the {len(trajectory)} poses from {trajectory.stamps[0]:.3f} to "
            f"{trajectory.stamps[-1]:.3f} s. Give the poses of this drive, on the scans' clock."
        )
    if not known.all():
        warnings.warn(f"{(~known).sum()} of {len(drive)} scans have no pose and are left out.", BitlocWarning, 2)
    return _spread_out(drive, trajectory, stamps, poses, known)


def keyframes_of(drive: Drive, trajectory: Trajectory) -> list[Keyframe]:
    """The same for a trajectory that was worked out from the drive, so has the very stamps of the scans to use."""
    stamps = rising_stamps(drive)
    return _spread_out(drive, trajectory, stamps, *trajectory.at(stamps, 0.0))


def rising_stamps(drive: Drive) -> np.ndarray:
    """The drive's stamps, carried on wherever its clock jumps back."""
    steps = np.diff(drive.stamps, prepend=-np.inf)
    return drive.stamps + np.cumsum(np.where(steps > 0, 0.0, ASSUMED_PERIOD_S - steps))


def _spread_out(
    drive: Drive, trajectory: Trajectory, stamps: np.ndarray, poses: np.ndarray, known: np.ndarray
) -> list[Keyframe]:
    velocities = trajectory.velocities(stamps)
    accelerations = (trajectory.velocities(stamps + 0.05) - trajectory.velocities(stamps - 0.05)) / 0.1
    keyframes: list[Keyframe] = []
    for index in np.flatnonzero(known).tolist():
        distance, angle = pose_difference(keyframes[-1].pose, poses[index]) if keyframes else (np.inf, np.inf)
        if distance >= _STEP_M or angle >= _STEP_DEG:
            keyframes.append(Keyframe(drive, index, poses[index], velocities[index], accelerations[index]))
    return keyframes


def spaced(keyframes: list[Keyframe], metres: float) -> list[Keyframe]:
    """One for each stretch of that length. A turn of 20° counts as one too."""
    poses = poses_of(keyframes)
    distances, angles = pose_difference(poses[:-1], poses[1:])
    along = np.append(0, np.cumsum(np.maximum(distances / metres, angles / 20)))
    return [keyframes[n] for n in np.unique(np.floor(along), return_index=True)[1]]


def hold_out(keyframes: list[Keyframe], most: int | None) -> tuple[list[Keyframe], list[Keyframe]]:
    """Those to build from, and an even few to try the result on."""
    every = max(int(np.clip(len(keyframes) // 25, 4, 10)), len(keyframes) // most if most else 0)
    return [k for i, k in enumerate(keyframes) if i % every != every // 2], keyframes[every // 2 :: every]


def check_extent(keyframes: list[Keyframe]) -> None:
    extent = np.ptp([keyframe.pose[:3, 3] for keyframe in keyframes], axis=0).max()
    if extent > MAX_EXTENT_M:
        raise BitlocError(
            f"The poses span {extent / 1000:,.0f} km and the limit is {MAX_EXTENT_M / 1000:.0f} km. "
            "Check that they are in metres and share one frame."
        )


def route_points(positions: np.ndarray, step: float) -> tuple[np.ndarray, float]:
    """Points at most `step` apart along the driven line, and its length."""
    lengths = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    driven = np.flatnonzero(lengths <= _LONGEST_STEP_M)
    between = [np.linspace(positions[i], positions[i + 1], int(lengths[i] / step) + 2)[1:-1] for i in driven]
    return np.vstack([positions, *between]), float(lengths[driven].sum())
