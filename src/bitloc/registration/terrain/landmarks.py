"""The peaks, pits and saddles of a relief, and a dictionary of their fingerprints.

They are found from curvature. The spot where the slope is zero would move as soon as the scan was tilted.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter

from bitloc.registration.filters import filtered, gaussian
from bitloc.registration.terrain.fingerprints import fingerprints, likeliest
from bitloc.registration.terrain.relief import DEVIATION, SLOPE_X, SLOPE_Y, Relief

KINDS = ("peak", "pit", "saddle")
_SMOOTHING, _APART = 2.5, 7  # cells
_LEAST_BEND, _VAGUEST_M = 0.002, 0.2  # 1/m
_ASKED, _COMPARED, _ANSWERS = 8, 200, 24


class Landmarks(NamedTuple):
    spots: np.ndarray
    """(N, 2)."""
    kinds: np.ndarray
    """Numbers in `KINDS`."""
    bends: np.ndarray
    """(N, 2) principal curvatures, the keys of the dictionary."""
    prints: np.ndarray

    @classmethod
    def of(cls, relief: Relief) -> "Landmarks":
        """Those with the most ground in view around them come first."""
        nodes, known = relief.nodes, relief.nodes[..., DEVIATION] < _VAGUEST_M
        planes = np.array([known, known * nodes[..., SLOPE_X], known * nodes[..., SLOPE_Y]], np.float32)
        support, *slopes = filtered(planes, gaussian(_SMOOTHING), gaussian(_SMOOTHING))
        (xx, xy), (yx, yy) = (np.gradient(slope / (support + 1e-3), relief.cell) for slope in slopes)
        mean, spread = (xx + yy) / 2, np.sqrt(np.square(xx - yy) + np.square(xy + yx)) / 2
        strengths = np.array(
            [-mean * (-mean > spread), mean * (mean > spread), np.sqrt(np.maximum(spread**2 - mean**2, 0))]
        )
        strengths *= support > 0.5
        kinds, i, j = np.nonzero(
            (strengths == maximum_filter(strengths, (1, _APART, _APART))) & (strengths > _LEAST_BEND)
        )
        order = np.argsort(-support[i, j] * np.sqrt(strengths[kinds, i, j]), kind="stable")
        kinds, i, j = kinds[order], i[order], j[order]
        spots = np.column_stack([relief.x + relief.cell * i, relief.y + relief.cell * j])
        bends = mean[i, j, None] + spread[i, j, None] * (-1, 1)
        return cls(spots, kinds, bends, fingerprints(relief, spots))

    def starts(self, mine: "Landmarks") -> np.ndarray:
        """Poses on the plan that lay another relief's landmarks on those of the same kind here that look like them."""
        found = [np.empty((0, 4, 4))]
        for spot, kind, bends, fingerprint in zip(*(field[:_ASKED] for field in mine), strict=True):
            alike = np.flatnonzero(self.kinds == kind)
            alike = alike[np.argsort(np.square(self.bends[alike] - bends).sum(axis=1))[:_COMPARED]]
            found.append(likeliest(fingerprint, spot, self.prints[alike], self.spots[alike], _ANSWERS)[0])
        return np.vstack(found)
