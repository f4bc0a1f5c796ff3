"""What the localizer and the odometry share."""

import math
from copy import copy

import numpy as np
from numpy.typing import ArrayLike

from bitloc.errors import BitlocError
from bitloc.site.estimate import Estimate, State
from bitloc.tracking.markings import Markings
from bitloc.tracking.motion import BIAS
from bitloc.tracking.reckoning import warm_up
from bitloc.tracking.sensing import Senses
from bitloc.tracking.settings import Settings
from bitloc.tracking.track import Track

NO_SCAN = "no usable scan has come yet"


class Tracker:
    """It keeps state, so one thread at a time may call it."""

    def __init__(self, settings: Settings | None):
        if settings is not None and not isinstance(settings, Settings):
            raise BitlocError(f"`settings` must be a bitloc.Settings, not a {type(settings).__name__}.")
        self.settings = settings or Settings()
        self._senses, self._estimate = Senses(self.settings), Estimate(State.SEARCHING, reason=NO_SCAN)
        self._track: Track | None = None
        self._markings = Markings()
        warm_up()

    def add_imu(self, stamp: float, gyro: ArrayLike, acceleration: ArrayLike) -> None:
        """Rates in rad/s. The acceleration serves only to tell standing still, so its unit is free."""
        self._senses.add_imu(stamp, gyro, acceleration)

    @property
    def gyro_bias(self) -> np.ndarray:
        """rad/s, in the IMU's axes, as learned so far."""
        bias = self._track.motion.values[BIAS] if self._track else self._senses.resting_bias()
        return self.settings.R_imu_lidar @ bias

    def predict(self, stamp: float) -> Estimate:
        """The last estimate carried to another instant, which changes nothing. It coasts once scans are overdue."""
        if not math.isfinite(stamp):
            raise BitlocError(f"Cannot predict for the stamp {stamp}.")
        if self._track is None:
            return self._estimate
        ahead, interval = copy(self._track), self._senses.until(stamp)
        ahead.motion = ahead.motion.copy()
        ahead.predict(interval)
        overdue = abs(interval.seconds) > max(3 * self._senses.usual_interval, 0.5)
        return self._published(ahead.estimate(State.COASTING if overdue else self._estimate.state, self._estimate.weak))

    def _published(self, estimate: Estimate) -> Estimate:
        """From the frame that tracks work in to the user's."""
        return estimate
