"""Beam patterns, and what comes back along them."""

from dataclasses import dataclass

import numpy as np

from bitloc.geometry.scan import Scan

_BLIND_M = 0.3


@dataclass(frozen=True)
class SpinningSensor:
    beams: int = 32
    columns: int = 900
    up_deg: float = 15.0
    down_deg: float = -25.0
    max_range: float = 80.0
    noise: float = 0.02
    """Deviation of the range, metres."""
    period: float = 0.1

    def rays(self, stamp: float) -> tuple[np.ndarray, np.ndarray]:
        """Unit directions in the sensor's frame, and their times after the stamp."""
        phase = np.repeat(np.arange(self.columns) / self.columns, self.beams)
        elevation = np.tile(np.radians(np.linspace(self.down_deg, self.up_deg, self.beams)), self.columns)
        azimuth = np.pi - 2 * np.pi * phase
        level = np.cos(elevation)
        return np.stack([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)], 1), phase * self.period


@dataclass(frozen=True)
class NarrowSensor:
    """Two counter-rotating prisms draw a rosette that never repeats, in a cone about +x."""

    field_deg: float = 70.0
    points: int = 20_000
    max_range: float = 80.0
    noise: float = 0.02
    period: float = 0.1

    def rays(self, stamp: float) -> tuple[np.ndarray, np.ndarray]:
        times = np.arange(self.points) * (self.period / self.points)
        clock = 2j * np.pi * (times + stamp % 1000)
        offset = np.radians(self.field_deg) / 4 * (np.exp(243.17 * clock) + np.exp(-155.43 * clock))
        sideways = offset * np.sinc(abs(offset) / np.pi)
        return np.stack([np.cos(abs(offset)), sideways.real, sideways.imag], 1), times


Sensor = SpinningSensor | NarrowSensor


@dataclass(frozen=True, eq=False)
class Echoes:
    """Every ray of a sweep, in the sensor's frame. One that brought nothing back has an infinite range."""

    directions: np.ndarray
    ranges: np.ndarray
    intensity: np.ndarray
    times: np.ndarray | None
    stamp: float

    def scan(self) -> Scan:
        seen = np.flatnonzero(np.isfinite(self.ranges) & (self.ranges > _BLIND_M))
        points = self.directions.take(seen, axis=0) * self.ranges[seen, None]
        return Scan(points, self.intensity[seen], None if self.times is None else self.times[seen], self.stamp)
