"""The network, which knows nothing of the track, as a check on it."""

from enum import Enum, auto

import numpy as np

from bitloc.site.finder import Query
from bitloc.site.places import Places

_HYPOTHESES = 5
_PATIENCE, _LONGEST_WAIT = 3, 48


class Opinion(Enum):
    AGREES = auto()
    UNSURE = auto()
    OBJECTS = auto()


class Watchdog:
    def __init__(self, places: Places):
        self._reach = 2.5 * places.spacing
        self.reset()

    def reset(self) -> None:
        self._against, self._wait = 0, _PATIENCE

    def check(self, query: Query, position: np.ndarray) -> Opinion:
        """It objects after putting several scans in a row elsewhere, and then waits twice as long: in a tunnel, or
        beside the mapped route, it is the network that is lost."""
        offsets = query.proposals(_HYPOTHESES)[:, :3, 3] - position
        near = np.einsum("ij,ij->i", offsets, offsets) < self._reach**2
        if near.any():
            self.reset()
            return Opinion.AGREES if near[0] else Opinion.UNSURE
        self._against += 1
        if self._against < self._wait:
            return Opinion.UNSURE
        self._against, self._wait = 0, min(2 * self._wait, _LONGEST_WAIT)
        return Opinion.OBJECTS
