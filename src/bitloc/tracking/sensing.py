"""What the clock, the wheels and the gyro say about the time from one scan to the next."""

import math
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bitloc.errors import BitlocError
from bitloc.geometry.poses import checked_pose
from bitloc.geometry.trajectory import twists_between
from bitloc.io.stamps import JUMP_S
from bitloc.tracking.settings import Settings

_USUAL_INTERVAL_S = 0.1
_LONGEST_S = 30.0  # no velocity lasts so long: the clock has jumped, or the robot was paused
_FASTEST = 70.0  # m/s: odometry that claims more was reset
_IMU_GAP_S, _IMU_SAMPLES = 0.1, 40_000
_REST_S, _REST_GYRO, _REST_ACCELERATION = 1.0, 0.02, 0.02  # rad/s, and as a share of gravity


class Interval(NamedTuple):
    seconds: float
    """Negative for a scan that came late."""
    unknown: float
    """Further seconds that may have passed, when the stamp cannot be right."""
    odometry: np.ndarray | None
    """The mean twist, in the sensor's axes."""
    gyro: np.ndarray | None
    """The mean rate, in the sensor's axes, with its bias."""


class Senses:
    def __init__(self, settings: Settings):
        self.settings = settings
        self.stamp: float | None = None
        self.usual_interval, self._odometry = _USUAL_INTERVAL_S, np.zeros((0, 4))
        self._times: list[float] = []
        self._samples: list[np.ndarray] = []

    def add_imu(self, stamp: float, gyro: ArrayLike, acceleration: ArrayLike) -> None:
        try:
            time, sample = float(stamp) + self.settings.imu_time_offset, np.array([gyro, acceleration], np.float64)
            sample = sample.reshape(2, 3)
        except (TypeError, ValueError) as error:
            raise BitlocError("An IMU sample is a stamp, three rates in rad/s and three accelerations.") from error
        if not (math.isfinite(time) and (abs(sample) < 1e6).all()):
            return
        if self._times and time < self._times[-1] - JUMP_S:
            self._times, self._samples = [], []
        if not self._times or time > self._times[-1]:
            self._times.append(time)
            self._samples.append(sample)
        if len(self._times) > _IMU_SAMPLES:
            del self._times[: _IMU_SAMPLES // 2], self._samples[: _IMU_SAMPLES // 2]

    def resting_bias(self) -> np.ndarray:
        """The mean rate over the first second, if the IMU lay still through it. A steady turn looks the same, so
        this is only where learning starts. Otherwise it starts from the settings."""
        stated = np.array(self.settings.initial_gyro_bias)
        count = bisect_right(self._times, self._times[0] + _REST_S) if self._times else 0
        if not 10 <= count < len(self._times):
            return stated @ self.settings.R_imu_lidar
        mean, spread = np.mean(self._samples[:count], axis=0), np.std(self._samples[:count], axis=0)
        still = spread[0].max() < _REST_GYRO and spread[1].max() < _REST_ACCELERATION * np.linalg.norm(mean[1])
        plausible = np.linalg.norm(mean[0] - stated) < 3 * self.settings.gyro_bias
        return (mean[0] if still and plausible else stated) @ self.settings.R_imu_lidar

    def until(self, stamp: float) -> Interval:
        """From the last scan to any instant, without odometry."""
        seconds = 0.0 if self.stamp is None else min(max(stamp - self.stamp, -_LONGEST_S), _LONGEST_S)
        return Interval(seconds, 0.0, None, self._mean_rate(*sorted((stamp - seconds, stamp))))

    def advance(self, stamp: float | None, odometry: np.ndarray | None) -> Interval:
        """To the next scan. One with no stamp comes after the usual interval."""
        pose = self._odometry[:0] if odometry is None else checked_pose(odometry, "The odometry")
        if stamp is None or not math.isfinite(stamp):
            stamp = 0.0 if self.stamp is None else self.stamp + self.usual_interval
        interval = self.until(float(stamp))
        if self.stamp is not None and (abs(interval.seconds) < 1e-4 or interval.seconds < -JUMP_S):
            interval = Interval(0.0, self.usual_interval, None, None)
        elif interval.seconds == _LONGEST_S:
            interval = Interval(0.0, _LONGEST_S, None, None)
        elif interval.seconds > 0:
            self.usual_interval += 0.3 * (min(interval.seconds, 3 * self.usual_interval) - self.usual_interval)
        if len(pose) and len(self._odometry):
            mount, seconds = self.settings.T_base_sensor, interval.seconds or interval.unknown or self.usual_interval
            twist = np.roll(twists_between((self._odometry @ mount)[None], (pose @ mount)[None])[0], 3) / seconds
            if np.linalg.norm(twist[:3]) < _FASTEST:
                interval = Interval(seconds, 0.0, twist, interval.gyro)
        self.stamp, self._odometry = float(stamp), pose
        return interval

    def _mean_rate(self, start: float, end: float) -> np.ndarray | None:
        """The steady rate that gives the same turn, if samples cover the time."""
        first, last = max(bisect_right(self._times, start) - 1, 0), bisect_left(self._times, end) + 1
        times = np.array(self._times[first:last]) - start
        if end <= start or not len(times):
            return None
        knots = np.concatenate([[0.0], times[(times > 0) & (times < end - start)], [end - start]])
        if max(np.diff(times).max(initial=0), times[0], knots[-1] - times[-1]) > _IMU_GAP_S:
            return None
        rates = np.array([np.interp(knots, times, axis) for axis in np.array(self._samples[first:last])[:, 0].T]).T
        turns = (rates[1:] + rates[:-1]) / 2 * np.diff(knots)[:, None]
        coning = np.cross(np.cumsum(turns, axis=0), turns).sum(axis=0) / 2  # turns about a moving axis do not just add
        return (turns.sum(axis=0) + coning) @ self.settings.R_imu_lidar / (end - start)
