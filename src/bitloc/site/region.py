"""Where the caller knows the sensor to be."""

from dataclasses import dataclass

import numpy as np

from bitloc.site.candidates import DISTINCT_M, Candidate


@dataclass(frozen=True, eq=False)
class Region:
    centre: np.ndarray
    axes: np.ndarray
    """(2 or 3, 3) the directions in which distance counts."""
    radius: float
    trusted: bool = True
    """If not, it only says where to look, and rules out no look-alike."""

    def holds(self, positions: np.ndarray, margin: float = DISTINCT_M) -> np.ndarray:
        offsets = (positions - self.centre) @ self.axes.T
        return np.sqrt((offsets * offsets).sum(axis=-1)) <= self.radius + margin

    def allows(self, positions: np.ndarray) -> np.ndarray:
        return self.holds(positions) | (not self.trusted)

    def keep(self, candidates: list[Candidate]) -> list[Candidate]:
        return [c for c in candidates if self.radius == np.inf or self.allows(c.pose[:3, 3])]


EVERYWHERE = Region(np.zeros(3), np.eye(3), np.inf)
