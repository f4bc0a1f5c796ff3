"""What the last scans on the map were like, so that a change is noticed."""

import numpy as np

from bitloc.site.calibration import Calibration
from bitloc.site.verdict import CLEAR_LEAD
from bitloc.tracking.sighting import Sighting

_RATE = 0.3
_SLIGHT_FALL, _LEAST_FALL, _ABRUPT_FALL = 0.03, 0.04, 0.14  # of the fit from one scan to the next
_FALL_OF_GAP = 0.4
_ABRUPT_SHRINKING, _RECOVERED = 0.5, 0.7  # of the footprint


class Habit:
    def __init__(self, calibration: Calibration):
        self._calibration, self._fit, self._footprint = calibration, 0.0, 0.0

    def learn(self, sighting: Sighting, afresh: bool) -> None:
        rate = 1.0 if afresh else _RATE
        self._fit += rate * (sighting.fit - self._fit)
        self._footprint += rate * (sighting.matcher.sample.footprint - self._footprint)

    def least_fit(self, pose: np.ndarray, vouched_for: bool) -> float:
        """A lower one could mean another place. Less of a fall is allowed where the build found close look-alikes,
        unless the network vouches for the pose."""
        if vouched_for:
            return self._fit - _ABRUPT_FALL
        gap = self._calibration.usual_fit - self._calibration.impostor_fit(pose)
        return self._fit - min(max(_FALL_OF_GAP * gap, _LEAST_FALL), _ABRUPT_FALL)

    def kept_by(self, sighting: Sighting) -> bool:
        """Whether the scan fits so nearly like the last ones that no search would rule for another place."""
        return sighting.fit >= self._fit - _SLIGHT_FALL

    def broken_by(self, sighting: Sighting, coasting: bool = False) -> bool:
        """Whether the scan fits far worse, or sees far less, than both the last ones and the mapping ones. To end
        `coasting` it must see more, or a view that stays half blocked would soon pass by chance."""
        if sighting.fit < min(self._fit - _ABRUPT_FALL, self._calibration.usual_fit - CLEAR_LEAD):
            return True
        calibration = self._calibration
        needed = sighting.matcher.sample.footprint / (_RECOVERED if coasting else _ABRUPT_SHRINKING)
        return needed < self._footprint and bool(
            needed < calibration.footprints[calibration.nearest(sighting.alignment.pose, True)].max()
        )
