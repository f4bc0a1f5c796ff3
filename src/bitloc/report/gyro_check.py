"""Whether an IMU turns as the scans do. A wrong unit, mounting or sign would otherwise drag every pose with it."""

import warnings

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.trajectory import twists_between
from bitloc.io.drives import Drive
from bitloc.site.estimate import State
from bitloc.tracking.odometry import Odometry
from bitloc.tracking.settings import Settings

_STRETCHES, _SCANS = 4, 8
_LONGEST_STEP_S = 0.35  # over a longer one, the scans alone are no witness
_TURNING = 0.1  # rad/s: well above any bias
_LEAST_STEPS, _CLEAR_SHARE = 4, 0.7


def checked_imu(samples: np.ndarray, source: object, drive: Drive, settings: Settings) -> np.ndarray:
    """The samples as they are, with their rates taken as deg/s, or none of them, with a warning for the last two."""
    if len(drive) <= _LEAST_STEPS:
        return samples
    gyro, seen = _paired_rates(samples[:, 0] + settings.imu_time_offset, samples[:, 1:4] @ settings.R_imu_lidar, drive)
    if not _contradict(gyro, seen):
        return samples
    if np.linalg.norm(np.radians(gyro) - seen) < 0.5 * np.linalg.norm(seen):
        warnings.warn(f"The rates in {source} match the scans as deg/s, and were taken so.", BitlocWarning, 2)
        return np.hstack([samples[:, :1], np.radians(samples[:, 1:4]), samples[:, 4:]])
    worst = np.linalg.norm(gyro - seen, axis=1).argmax()
    warnings.warn(
        f"The rates in {source} contradict the scans, so the IMU is left out: it turns at {gyro[worst].round(2)} "
        f"rad/s where they turn at {seen[worst].round(2)}. Check its unit and clock, and give its axes with "
        "--imu-mounting. A Livox driver's extrinsic setting turns the points but not the IMU.",
        BitlocWarning,
        stacklevel=2,
    )
    return samples[:0]


def _paired_rates(times: np.ndarray, rates: np.ndarray, drive: Drive) -> tuple[np.ndarray, np.ndarray]:
    """Mean rates from scan to scan by the gyro and by the scans alone, where each part of the drive turns most."""
    stamps, steps = drive.stamps, np.diff(drive.stamps)
    turned = np.cumsum(rates * np.diff(times, prepend=times[0])[:, None], axis=0)
    usable = (steps > 0) & (steps < _LONGEST_STEP_S) & (stamps[:-1] >= times[0]) & (stamps[1:] <= times[-1])
    gyro = np.diff([np.interp(stamps, times, axis) for axis in turned.T]).T / np.where(usable, steps, np.inf)[:, None]
    activity = np.convolve(np.linalg.norm(gyro, axis=1) + 1e-6 * usable, np.ones(min(_SCANS, len(steps))), "valid")
    pairs = {}
    for starts in np.array_split(np.arange(len(activity)), min(_STRETCHES, len(activity) // _SCANS + 1)):
        start, odometry, last = int(starts[activity[starts].argmax()]), Odometry(), None
        for index in range(start, min(start + _SCANS + 1, len(drive)) if activity[start] else 0):
            try:
                estimate = odometry.update(drive[index])
            except BitlocError:
                break
            pose = None if estimate.state is State.COASTING else estimate.T_map_sensor
            if pose is not None and last is not None and usable[index - 1]:
                seen = twists_between(last[None], pose[None])[0, :3] / steps[index - 1]
                blind = np.array([w.axis for w in estimate.weak if w.kind == "rotation"]).reshape(-1, 3) @ pose[:3, :3]
                both = np.array([gyro[index - 1], seen])
                pairs[index - 1] = both - both @ np.linalg.pinv(blind) @ blind  # a round tunnel does not show roll
            last = pose
    paired = np.array(list(pairs.values())).reshape(-1, 2, 3)
    return paired[:, 0], paired[:, 1]


def _contradict(gyro: np.ndarray, seen: np.ndarray) -> bool:
    faster = np.maximum(np.linalg.norm(gyro, axis=1), np.linalg.norm(seen, axis=1))
    apart = (np.linalg.norm(gyro - seen, axis=1) > 0.6 * faster)[faster > _TURNING]
    return len(apart) >= _LEAST_STEPS and apart.mean() > _CLEAR_SHARE
