"""The network, which knows nothing of the track, as a check on it."""

import numpy as np

from bitloc.site.finder import Query
from bitloc.site.places import Places

_HYPOTHESES = 5
_PATIENCE, _LONGEST_WAIT = 3, 48


class Watchdog:
    def __init__(self, places: Places):
        self._reach = max(3 * places.spacing, 4.0)
        self.reset()

    def reset(self) -> None:
        self._against, self._wait = 0, _PATIENCE

    def objects(self, query: Query, pose: np.ndarray) -> bool:
        """True when it has put several scans in a row elsewhere. Each time that it says so, it waits twice as long:
        in a tunnel, or beside the mapped route, it is the network that is lost."""
        offsets = query.proposals(_HYPOTHESES)[:, :3, 3] - pose[:3, 3]
        if (np.einsum("ij,ij->i", offsets, offsets) < self._reach**2).any():
            self.reset()
            return False
        self._against += 1
        if self._against < self._wait:
            return False
        self._against, self._wait = 0, min(2 * self._wait, _LONGEST_WAIT)
        return True
