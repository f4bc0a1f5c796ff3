"""A smooth path through a world, and how a sensor is carried along it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter1d

_STEP_M = 0.1


@dataclass(frozen=True, eq=False)
class Route:
    waypoints: np.ndarray
    """(N, 3): x, y and the floor's height above the ground."""
    speed: float
    sensor_height: float
    lane: float = 0.0
    """How far right of the centre line the sensor travels, metres."""
    corner_m: float = 3.0
    sway_deg: tuple[float, float, float] = (1.0, 1.0, 0.0)
    """Amplitudes of roll, pitch and yaw about the direction of travel."""

    @cached_property
    def _centre_line(self) -> tuple[np.ndarray, np.ndarray]:
        along = _arc_length(self.waypoints)
        even = np.arange(0, along[-1], _STEP_M)
        line = np.stack([np.interp(even, along, axis) for axis in self.waypoints.T], 1)
        line = gaussian_filter1d(line, self.corner_m / _STEP_M, axis=0, mode="nearest")
        return _arc_length(line), line

    @property
    def length(self) -> float:
        return float(self._centre_line[0][-1])

    def at(self, distance: np.ndarray, right: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Points beside the centre line, and its heading there."""
        along, line = self._centre_line
        behind, here, ahead = (
            np.stack([np.interp(np.clip(distance, 0, self.length) + step, along, axis) for axis in line.T], 1)
            for step in (-0.5, 0.0, 0.5)
        )
        heading = np.arctan2(ahead[:, 1] - behind[:, 1], ahead[:, 0] - behind[:, 0])
        here[:, 0] += right * np.sin(heading)
        here[:, 1] -= right * np.cos(heading)
        return here, heading


def _arc_length(points: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1)))
