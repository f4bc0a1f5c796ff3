"""A gyro's log: how far it turned between any two instants, and when it is not to be believed."""

import numpy as np
from scipy.ndimage import gaussian_filter1d, uniform_filter1d

VIBRATION = 0.05
"""rad/s, RMS, of what is too quick to be the rig's own motion."""
_SMOOTH_S, _WINDOW_S, _GAP_S = 0.035, 0.5, 0.06
_FASTEST, _MOST_SUDDEN, _HALF_SWEEP_S = 3.0, 20.0, 0.05  # rad/s and rad/s²


class Gyro:
    def __init__(self, times: np.ndarray, rates: np.ndarray):
        self.times, self.rates, self.period = times, rates, float(np.median(np.diff(times)))
        steps = (rates[1:] + rates[:-1]) / 2 * np.diff(times)[:, None]
        angles = np.cumsum(steps, axis=0)
        self._integrals = np.vstack([np.zeros(6), np.hstack([angles, np.cumsum(np.cross(angles, steps), axis=0)])]).T
        self._gaps = np.append(0, np.cumsum(np.diff(times) > max(_GAP_S, 2.5 * self.period)))
        # Smoothing twice over and taking the difference passes brisk motion, which one moving average would not.
        quick = rates
        for _ in range(2):
            quick = quick - gaussian_filter1d(quick, max(_SMOOTH_S / self.period, 0.5), axis=0, mode="nearest")
        quick[uniform_filter1d(np.diff(self._gaps, prepend=0).astype(float), self._count(6 * _SMOOTH_S)) > 1e-9] = 0
        self.shaking = np.sqrt(abs(uniform_filter1d(np.square(quick).sum(axis=1), self._count(_WINDOW_S))))
        """RMS rad/s around each sample."""

    def turns(self, start: np.ndarray, end: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        """Rotation vectors, in the gyro's axes at each start. Turns about a moving axis do not simply add."""
        first, last = (np.array([np.interp(at, self.times, row) for row in self._integrals]).T for at in (start, end))
        turn = last[:, :3] - first[:, :3]
        turn += (last[:, 3:] - first[:, 3:] - np.cross(first[:, :3], turn)) / 2
        return turn if bias is None else turn - np.outer(end - start, bias)

    def covers(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        first, last = np.searchsorted(self.times, start, "right") - 1, np.searchsorted(self.times, end)
        return (first >= 0) & (last < len(self.times)) & (self._gaps[first] == self._gaps.take(last, mode="clip"))

    def shakes(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return np.interp((start + end) / 2, self.times, self.shaking, 0, 0) > VIBRATION

    def jerks(self, times: np.ndarray) -> np.ndarray:
        """Whether a sweep then turns too far, or too unevenly, for registration to straighten it."""
        before, after = (
            self.turns(times + at, times + at + _HALF_SWEEP_S) / _HALF_SWEEP_S for at in (-_HALF_SWEEP_S, 0)
        )
        sudden = np.linalg.norm(after - before, axis=1) > _MOST_SUDDEN * _HALF_SWEEP_S
        jerked = sudden | (np.linalg.norm(after + before, axis=1) > 2 * _FASTEST)
        return jerked & self.covers(times - _HALF_SWEEP_S, times + _HALF_SWEEP_S)

    def _count(self, seconds: float) -> int:
        return int(np.clip(seconds / self.period, 3, len(self.times) + 3))
