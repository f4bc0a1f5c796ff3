"""Limits on the motion between two scans, from a vehicle's steering or from a gyro."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitloc.errors import BitlocError


@dataclass(frozen=True, eq=False)
class Bounds:
    """An interval for each component of T_target_source: x, y, z in metres, then its rotation vector in radians.

    They limit only the directions that the clouds leave weak. A component with no limit has infinite ends.
    """

    low: np.ndarray
    high: np.ndarray

    def __post_init__(self) -> None:
        try:
            low, high = np.array([self.low, self.high], np.float64).reshape(2, 6)
        except (TypeError, ValueError) as error:
            raise BitlocError("Bounds need six lower and six upper ends: x, y, z, then the rotation vector.") from error
        if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
            raise BitlocError(f"No motion lies within the bounds from {low.tolist()} to {high.tolist()}.")
        object.__setattr__(self, "low", low)
        object.__setattr__(self, "high", high)

    @classmethod
    def vehicle(cls, distance: float, max_steering_deg: float, wheelbase: float) -> "Bounds":
        """For a steered vehicle that drove at most `distance` metres, with its sensor's z up."""
        if not (distance >= 0 and 0 <= max_steering_deg < 90 and wheelbase > 0):
            raise BitlocError("A vehicle needs a distance of 0 or more, steering under 90°, and a positive wheelbase.")
        yaw = distance * math.tan(math.radians(max_steering_deg)) / wheelbase
        high = np.array([distance, distance, distance, np.inf, np.inf, yaw])
        return cls(-high, high)

    @classmethod
    def gyro(cls, rate: Sequence[float] | np.ndarray, seconds: float, rate_error: float) -> "Bounds":
        """For a mean `rate` (rad/s, in the sensor's axes) that is off by at most `rate_error`."""
        turn, slack = np.append(np.zeros(3), np.multiply(rate, seconds)), np.repeat([np.inf, rate_error * seconds], 3)
        return cls(turn - slack, turn + slack)

    def __and__(self, other: "Bounds") -> "Bounds":
        return Bounds(np.maximum(self.low, other.low), np.minimum(self.high, other.high))

    def excess(self, motion: np.ndarray) -> np.ndarray:
        return motion - motion.clip(self.low, self.high)

    def narrowed(self, covariance: np.ndarray) -> np.ndarray:
        """No deviation above half its interval: two of them span it from any point inside."""
        shrink = np.minimum(1.0, (self.high - self.low) / 2 / np.sqrt(np.diag(covariance)).clip(1e-12))
        return covariance * np.outer(shrink, shrink)
