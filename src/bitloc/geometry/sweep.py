"""When a spinning sensor measured each point, for scans that were saved without point times."""

from typing import NamedTuple

import numpy as np

from bitloc.geometry.scan import Scan


class Sweep(NamedTuple):
    seam: float
    """The azimuth about the sensor's z at which a scan begins, radians."""
    turn: float
    """+1 anticlockwise, −1 clockwise."""
    start: float
    """Seconds after the stamp."""
    period: float

    def times(self, points: np.ndarray) -> np.ndarray:
        turns = self.turn * (np.arctan2(points[:, 1], points[:, 0]) - self.seam) / (2 * np.pi)
        return self.start + self.period * (turns - np.floor(turns))

    @classmethod
    def of(cls, scan: Scan) -> "Sweep | None":
        """The sweep that explains a scan's own times, if one does."""
        if scan.times is None or not len(scan) or not (period := float(np.ptp(scan.times))) > 0:
            return None
        start, azimuth = float(scan.times.min()), np.arctan2(scan.points[:, 1], scan.points[:, 0])
        for turn in (1.0, -1.0):
            seam = np.exp(1j * (azimuth - turn * 2 * np.pi * (scan.times - start) / period)).mean()
            if abs(seam) > 0.98:
                return cls(float(np.angle(seam)), turn, start, period)
        return None


class Phases(NamedTuple):
    """Points' times as registration takes them."""

    values: np.ndarray
    """In sweeps from the middle one; zeros without usable times."""
    stamp: float | None
    """The scan's stamp on that scale, or None."""
    seconds: float
    """Of a sweep."""

    @classmethod
    def of(cls, times: np.ndarray | None, count: int) -> "Phases":
        if times is None or not count or not 0 < (span := float(times.max()) - (first := float(times.min()))) < np.inf:
            return cls(np.zeros(count), None, 0.1)
        middle, sweep = first + span / 2, max(span, 0.1)
        # Times that count from somewhere else, such as the epoch, put the stamp at the first of them.
        return cls((times - middle) / sweep, (-middle if abs(middle) < 1.5 * sweep else -span / 2) / sweep, sweep)
