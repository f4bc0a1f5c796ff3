"""The motion model: a Kalman filter on the pose, its twist, the gyro's bias and the odometry's scale.

The twist is in the sensor's axes and wanders freely. Wheels and gyro, where there are any, measure it over each
interval, and the pose then follows it. Errors of the pose are steps, as in registration.
"""

from copy import copy

import numpy as np

from bitloc.registration.steps import moved, rotated, screw_step, skew, solved, step_between
from bitloc.tracking.sensing import Interval
from bitloc.tracking.settings import Settings

POSE, TWIST, SPEED, RATE, BIAS, SCALE = slice(6), slice(6, 12), slice(6, 9), slice(9, 12), slice(12, 15), 15
_EYE = np.eye(16)
_ANY_TWIST = np.array([10.0] * 3 + [0.5] * 3)
_BIAS_WALK, _SCALE_WALK = 1e-4, 2e-4  # for each √s, and each √m
_SURPRISE = 25.0  # a squared Mahalanobis distance that noise does not reach: a slip, a bump, or a gyro that is wrong


class Motion:
    def __init__(self, pose: np.ndarray, covariance: np.ndarray, settings: Settings, bias: np.ndarray):
        self.pose, self.settings = pose, settings
        self.values = np.concatenate([np.zeros(12), bias, [0.0]])  # the pose's place stays zero
        deviations = [*np.zeros(6), *_ANY_TWIST, *[settings.gyro_bias] * 3, settings.odometry_scale_error]
        self.covariance = np.diag(np.square(deviations))
        self.covariance[POSE, POSE] = covariance
        self._calmest = np.repeat([settings.acceleration, settings.angular_acceleration], 3) ** 2
        self._liveliness, self._seconds, self._predicted = self._calmest, 0.0, np.zeros(6)
        self._turn_memory, self._last_rate = np.full((2, 3), 1e-2), np.zeros(3)
        self._forwards = False
        self.sensed = False
        """Whether wheels measured the last interval."""

    def copy(self) -> "Motion":
        twin = copy(self)
        twin.values, twin.covariance = self.values.copy(), self.covariance.copy()
        return twin

    def inherit(self, other: "Motion") -> None:
        """Keep what another has learned about the sensors."""
        self.values[12:], self.covariance[12:, 12:] = other.values[12:], other.covariance[12:, 12:]

    @property
    def twist(self) -> np.ndarray:
        return self.values[TWIST]

    def set_twist(self, twist: np.ndarray, deviations: np.ndarray) -> None:
        self.values[TWIST], self.covariance[TWIST, TWIST] = twist, np.diag(deviations**2)

    def predict(self, interval: Interval) -> None:
        seconds, span = interval.seconds, abs(interval.seconds)
        if interval.gyro is None and interval.odometry is None and span:
            # A sway reverses, so goes on only as far as it has tended to, and for little longer than it was seen.
            persistence = np.clip(self._turn_memory[0] / self._turn_memory[1], 0.0, 1.0)
            self._last_rate = self.values[RATE].copy()
            self.values[RATE] *= persistence * min(2 * self._seconds / span, 1.0) if self._seconds else 1.0
        wander = np.zeros(16)
        wander[TWIST], wander[BIAS] = self._liveliness * (span + interval.unknown), _BIAS_WALK**2 * span
        self.covariance += np.diag(wander)
        if interval.odometry is not None:
            self._observe_odometry(interval.odometry, span)
        if interval.gyro is not None:
            # A mounting or a clock that is slightly off errs in proportion to the rate.
            noise = self.settings.gyro_noise**2 / span + (0.02 * np.linalg.norm(interval.gyro)) ** 2
            residual = interval.gyro - self.values[RATE] - self.values[BIAS]
            self._observe(_EYE[RATE] + _EYE[BIAS], residual, noise * np.eye(3))

        velocity = rotated(self.pose, self.twist)
        step, rotation, transition = screw_step(velocity * seconds), self.pose[:3, :3] * seconds, _EYE.copy()
        swing = -skew(step[:3])
        transition[:3, 3:6], transition[:3, RATE] = swing, swing @ rotation / 2
        transition[:3, SPEED] = transition[3:6, RATE] = rotation
        self.pose, self.covariance = moved(self.pose, step), transition @ self.covariance @ transition.T
        if interval.unknown:
            self.covariance[POSE, POSE] += (np.outer(velocity, velocity) + np.diag(wander[TWIST])) * interval.unknown**2
        self._seconds, self._predicted, self.sensed = span, self.twist.copy(), interval.odometry is not None
        self._forwards = seconds > 0

    def correct(self, pose: np.ndarray, covariance: np.ndarray, held: np.ndarray) -> None:
        """Take in a registered pose. `held` projects onto the components that it did not measure.

        Nothing along those may change or grow surer. A weak axis is known to a fraction of a degree, and the filter
        would otherwise take that wobble for a view along it.
        """
        residual, free = step_between(self.pose, pose), np.eye(6) - held
        seen, spread = free @ residual, self.covariance[POSE, POSE] + covariance
        if seen @ solved(spread, seen) > _SURPRISE:
            self.covariance[POSE, POSE] += np.diag(seen**2)
        allowed = _EYE.copy()
        if held.any():
            to_sensor = np.kron(np.eye(2), self.pose[:3, :3].T)
            allowed[POSE, POSE], allowed[TWIST, TWIST] = free, to_sensor @ free @ to_sensor.T
            allowed[BIAS, BIAS], allowed[SCALE, SCALE] = allowed[RATE, RATE], not held[:3].any()
        self._observe(_EYE[POSE], residual, covariance, allowed)
        self._turn_memory = 0.9 * self._turn_memory + self._last_rate * (self.values[RATE], self._last_rate) + 1e-5
        if self._seconds and self.covariance[6, 6] < _ANY_TWIST[0] ** 2:
            change = np.minimum((self.twist - self._predicted) ** 2 / self._seconds, 4 * self._liveliness)
            self._liveliness = np.maximum(0.8 * self._liveliness + 0.2 * 2 * change, self._calmest)

    @property
    def seconds(self) -> float:
        """Of the last interval, if it went forwards."""
        return self._seconds * self._forwards

    def travel(self, axis: np.ndarray) -> tuple[float, float]:
        """The metres moved along an axis in the last interval, and their deviation."""
        row = self._travel_row(axis)
        return float(row @ self.values), float(np.sqrt(abs(row @ self.covariance @ row)))

    def observe_travel(self, twist: np.ndarray, metres: float, deviation: float) -> None:
        """Take in the distance moved along a weak twist in the last interval. The pose slides only along that."""
        row, before = self._travel_row(twist[:3]), self.pose
        self._observe(row[None], np.array([metres - row @ self.values]), np.array([[deviation**2]]))
        self.pose = moved(before, screw_step(twist * (twist[:3] @ (self.pose - before)[:3, 3])))

    def _travel_row(self, axis: np.ndarray) -> np.ndarray:
        return self.seconds * axis @ self.pose[:3, :3] @ _EYE[SPEED]

    def _observe_odometry(self, twist: np.ndarray, span: float) -> None:
        metres, angle = np.linalg.norm(twist[:3]) * span, np.linalg.norm(twist[3:]) * span
        self.covariance[SCALE, SCALE] += _SCALE_WALK**2 * metres
        jacobian, scale = _EYE[TWIST].copy(), 1 + self.values[SCALE]
        # Written about the reading, so that an unknown speed does not hide the scale's part in it.
        jacobian[:3, SPEED], jacobian[:3, SCALE] = scale * np.eye(3), twist[:3] / scale
        # Wheels know nothing of a sway or a change of slope, so say little about turning.
        shift, turn = self.settings.odometry_noise**2 * (metres + 0.01 * span), (0.05 * span) ** 2 + (0.05 * angle) ** 2
        noise = np.diag(np.repeat([shift, turn + 0.01**2 * metres], 3)) / span**2
        self._observe(jacobian, twist - self.twist * np.repeat([scale, 1.0], 3), noise)

    def _observe(
        self, jacobian: np.ndarray, residual: np.ndarray, noise: np.ndarray, allowed: np.ndarray = _EYE
    ) -> None:
        """Joseph's form, which holds for a gain that `allowed` has cut down."""
        shared = jacobian @ self.covariance
        gain = allowed @ solved(shared @ jacobian.T + noise, shared).T
        change, kept = gain @ residual, _EYE - gain @ jacobian
        self.covariance = kept @ self.covariance @ kept.T + gain @ noise @ gain.T
        self.pose = moved(self.pose, change[POSE])
        self.values[6:] += change[6:]
