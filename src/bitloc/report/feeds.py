"""Giving a tracker a recorded drive: each scan with the odometry, IMU samples and hint of its time."""

import os
import warnings
from typing import Any

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.scan import Scan
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.drives import Drive
from bitloc.io.imu import read_hints
from bitloc.io.poses import drive_poses, read_imu_samples, read_poses
from bitloc.io.stamps import JUMP_S, lived_twice
from bitloc.report.gyro_check import checked_imu
from bitloc.site.estimate import Estimate

File = str | os.PathLike[str]
_ODOMETRY_GAP_S, _HINT_AGE_S, _SPEED = 1.5, 5.0, 15.0


class Feed:
    def __init__(
        self, tracker: Any, drive: Drive, odometry: Trajectory | File | None, imu: File | None, gnss: File | None = None
    ):
        self._tracker, self._stamps, settings = tracker, drive.stamps, tracker.settings
        self._poses, self._known = np.zeros((0, 4, 4)), np.zeros(len(drive), bool)
        self._imu = np.zeros((0, 7)) if imu is None else read_imu_samples(imu, drive, not settings.states_imu_mounting)
        self._hints = np.zeros((0, 4)) if gnss is None else read_hints(gnss)
        if drive.stamps_assumed and (imu is not None or gnss is not None):
            raise BitlocError("The scans have no stamps to pair an IMU log or GNSS hints with. Add a times.txt.")
        if odometry is not None:
            wheels = read_poses(odometry, drive, mounted=not settings.states_mounting)
            self._pair_odometry(drive_poses(drive, wheels) if wheels.stamps_assumed else wheels, drive.stamps_assumed)
        imu_times = self._imu[:, 0] + settings.imu_time_offset
        for name, times in (("IMU log", imu_times), ("GNSS hints", self._hints[:, 0])):
            if len(times):
                self._check_cover(
                    name, times, (self._stamps > times[0] - _HINT_AGE_S) & (self._stamps < times[-1] + _HINT_AGE_S)
                )
        self._unaided = lived_twice(self._stamps)
        if self._unaided.any() and any(aid is not None for aid in (odometry, imu, gnss)):
            message = f"{self._unaided.sum()} scans get no odometry, IMU or GNSS: the clock passed their times twice."
            warnings.warn(message, BitlocWarning, stacklevel=2)
            order = self._stamps.argsort()
            self._imu = self._imu[np.interp(imu_times, self._stamps[order], self._unaided[order]) == 0]
        if len(self._imu):
            self._imu = checked_imu(self._imu, imu, drive, settings)
        self._imu_times, self._sent = self._imu[:, 0] + settings.imu_time_offset, 0

    def __call__(self, index: int, scan: Scan) -> Estimate:
        stamp = self._stamps[index]
        if index and stamp < self._stamps[index - 1] - JUMP_S:
            self._sent = int(np.searchsorted(self._imu_times, stamp - JUMP_S))
        if self._unaided[index]:
            return self._tracker.update(scan)
        due = int(np.searchsorted(self._imu_times, stamp)) + 1  # one past the scan, so that its stamp is covered
        for sample in self._imu[self._sent : due]:
            self._tracker.add_imu(sample[0], sample[1:4], sample[4:])
        self._sent, extras = max(self._sent, due), {}
        if (latest := np.searchsorted(self._hints[:, 0], stamp, "right") - 1) >= 0:
            then, x, y, radius = self._hints[latest]
            extras = {"near": ((x, y), radius + _SPEED * (stamp - then))} if stamp - then < _HINT_AGE_S else {}
        return self._tracker.update(scan, self._poses[index] if self._known[index] else None, **extras)

    def _pair_odometry(self, odometry: Trajectory, by_order: bool) -> None:
        if not by_order:
            gap = max(_ODOMETRY_GAP_S, 2 * float(np.median(np.diff(odometry.stamps))) if len(odometry) > 1 else 0.0)
            self._poses, self._known = odometry.at(self._stamps, gap)
            self._check_cover("odometry", odometry.stamps, self._known)
        elif len(odometry) == len(self._stamps):
            self._poses, self._known = odometry.poses, np.ones(len(odometry), bool)
        else:
            raise BitlocError(
                f"The {len(self._stamps)} scans have no stamps, and the odometry has {len(odometry)} poses. "
                "Add a times.txt, or give one pose a scan."
            )

    def _check_cover(self, name: str, times: np.ndarray, covered: np.ndarray) -> None:
        if not covered.any():
            raise BitlocError(
                f"The {name} ({times[0]:.1f} to {times[-1]:.1f} s) and the scans ({self._stamps.min():.1f} to "
                f"{self._stamps.max():.1f} s) are not on the same clock."
            )
        if covered.mean() < 0.9:
            warnings.warn(f"Only {covered.mean():.0%} of the scans have {name}.", BitlocWarning, stacklevel=2)
