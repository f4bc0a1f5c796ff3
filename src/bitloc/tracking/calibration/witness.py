"""How the scans say that the sensor turned."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert
from bitloc.geometry.scan import Scan
from bitloc.geometry.sweep import Phases
from bitloc.io.drives import Drive
from bitloc.progress import Progress, tracked
from bitloc.site.estimate import State
from bitloc.tracking.calibration.gyro import Gyro
from bitloc.tracking.odometry import Odometry
from bitloc.tracking.settings import Settings

_KNOTS, _SETTLING = 21, 2
_LONGEST_STEP_S = 0.6


class Steps(NamedTuple):
    """From the middle of each sweep to that of the next, where registration knows the pose best."""

    start: np.ndarray
    end: np.ndarray
    turn: np.ndarray
    """(N, 3) rotation vectors, in the LiDAR's axes."""
    metres: np.ndarray
    range: np.ndarray
    """Of the median return."""
    timed: np.ndarray
    followed: np.ndarray
    """Whether both scans were registered."""
    seen: np.ndarray
    """Whether both also fixed all three rotations."""

    @property
    def seconds(self) -> np.ndarray:
        return self.end - self.start

    @property
    def rates(self) -> np.ndarray:
        return self.turn / self.seconds[:, None]

    def where(self, kept: np.ndarray) -> "Steps":
        return Steps(*(field[kept] for field in self))


def witness(drive: Drive, indices: range, gyro: Gyro, rough: Settings | None, progress: Progress) -> Steps:
    """With a `rough` calibration, the gyro straightens each sweep and predicts the next. Only what the scans fix is
    used, so the gyro cannot confirm itself."""
    stage = "Following the drive" + " with the gyro" * bool(rough)
    rows = list(tracked(_follow(drive, indices, gyro, rough), len(indices), stage, progress))
    times, poses, ranges, timed, followed, seen = map(np.array, zip(*rows, strict=True))
    moves = invert(poses[:-1]) @ poses[1:]
    turns, metres = Rotation.from_matrix(moves[:, :3, :3]).as_rotvec(), np.linalg.norm(moves[:, :3, 3], axis=1)
    steps = Steps(times[:-1], times[1:], turns, metres, ranges[1:], *(a[1:] & a[:-1] for a in (timed, followed, seen)))
    return steps.where((steps.seconds > 1e-3) & (steps.seconds < _LONGEST_STEP_S))


def _follow(drive: Drive, indices: range, gyro: Gyro, rough: Settings | None) -> Iterator[tuple]:
    odometry, sent, age = Odometry(rough), -np.inf, 0
    # A scan that is badly bent would spoil those that are registered to it, so odometry begins again after each.
    around = np.arange(-0.1, 0.21, 0.05) if rough is None else np.arange(0, 0.11, 0.05) - rough.imu_time_offset
    jerked = gyro.jerks((drive.stamps[indices, None] + around).ravel()).reshape(len(indices), -1)
    for index, around_scan in zip(indices, jerked, strict=True):
        try:
            scan = drive[index]
        except BitlocError:
            scan = Scan(np.empty((0, 3)))
        phases = Phases.of(scan.times, len(scan))
        middle, timed = drive.stamps[index] - (phases.stamp or 0.0) * phases.seconds, phases.stamp is not None
        scan = Scan.of_valid(scan.points, None, phases.values * phases.seconds if timed else None, float(middle))
        if around_scan.any():
            odometry, sent, age, scan = Odometry(rough), -np.inf, 0, Scan(np.empty((0, 3)), stamp=scan.stamp)
        elif rough:
            until = middle - rough.imu_time_offset + 0.05
            for n in range(*np.searchsorted(gyro.times, (max(sent, until - 1), until))):
                odometry.add_imu(gyro.times[n], gyro.rates[n], np.zeros(3))
            scan, sent = _without_swerve(scan, gyro, rough), until
        restarts, estimate = odometry.restarts, odometry.update(scan)
        followed = estimate.state in (State.TRACKING, State.DEGRADED) and restarts == odometry.restarts
        age += followed
        seen = followed and age > _SETTLING and all(weak.kind == "translation" for weak in estimate.weak)
        some = scan.points[:: len(scan) // 499 + 1]
        reach = np.median(np.linalg.norm(some, axis=1)) if len(some) else 0.0
        yield (
            middle,
            np.eye(4) if estimate.T_map_sensor is None else estimate.T_map_sensor,
            reach,
            timed,
            followed,
            seen,
        )


def _without_swerve(scan: Scan, gyro: Gyro, settings: Settings) -> Scan:
    """As if it had turned steadily, which is the motion that registration solves for."""
    if scan.times is None or scan.stamp is None:
        return scan
    knots, now = np.linspace(scan.times.min(), scan.times.max(), _KNOTS), scan.stamp - settings.imu_time_offset
    turns = gyro.turns(np.full(_KNOTS, now), now + knots, np.array(settings.initial_gyro_bias)) @ settings.R_imu_lidar
    turns -= np.outer(knots, knots @ turns / (knots @ knots))
    each = Rotation.from_rotvec(np.array([np.interp(scan.times, knots, axis) for axis in turns.T]).T)
    return replace(scan, points=each.apply(scan.points))
