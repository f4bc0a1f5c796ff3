"""The network, which knows nothing of the track, as a check on it."""

from enum import Enum, auto

import numpy as np

from bitloc.site.finder import Query
from bitloc.site.places import GROUP
from bitloc.site.proposer import Proposer

_HYPOTHESES = 5
_GROUPS_A_SCAN = 48  # about a kilometre of route
_PATIENCE, _LONGEST_WAIT, _REST = 3, 48, 3  # scans


class Opinion(Enum):
    AGREES = auto()
    UNSURE = auto()
    OBJECTS = auto()


class Watchdog:
    def __init__(self, proposer: Proposer):
        self._proposer, self._reach = proposer, 2.5 * proposer.places.spacing
        self._turn, self._turns = 0, round(len(proposer.places.positions) / (GROUP * _GROUPS_A_SCAN))
        self.reset()

    def reset(self) -> None:
        self._against, self._wait, self._rest = 0, _PATIENCE, 0

    def rests(self) -> bool:
        """Whether its word for the last scan stands for this one too, as it does a few times after it agrees."""
        self._rest -= 1
        return self._rest >= 0

    def check(self, query: Query, position: np.ndarray) -> Opinion:
        """It objects after putting several scans in a row elsewhere, and then waits twice as long: in a tunnel, or
        beside the mapped route, it is the network that is lost."""
        offsets = self._proposer.propose(query.view, _HYPOTHESES, self._rivals(position))[0][:, :3, 3] - position
        near = np.einsum("ij,ij->i", offsets, offsets) < self._reach**2
        self._rest = _REST * bool(near[:1].any())
        if near.any():
            self._against, self._wait = 0, _PATIENCE
            return Opinion.AGREES if near[0] else Opinion.UNSURE
        self._against += 1
        if self._against < self._wait:
            return Opinion.UNSURE
        self._against, self._wait = 0, min(2 * self._wait, _LONGEST_WAIT)
        return Opinion.OBJECTS

    def _rivals(self, position: np.ndarray) -> np.ndarray | None:
        """In a large site, the places nearby and a share of the others in turn. A lost track loses to any share."""
        if self._turns < 2:
            return None
        places, self._turn = self._proposer.places, (self._turn + 1) % self._turns
        groups = np.zeros(-(-len(places.positions) // GROUP), bool)
        groups[self._turn :: self._turns] = True
        groups[places.tree.query(position, 24)[1] // GROUP] = True
        return groups.repeat(GROUP)[: len(places.positions)]
