"""Whether the best candidate may be believed.

No fixed threshold serves: a wrong pose in a corridor fits better than a right one in a street that has changed. So a
fit is held against this scan's own rivals, and against the gap that the build measured at this place between what
impostors reach and what true poses usually do.
"""

import math
from dataclasses import dataclass

import numpy as np

from bitloc.registration.steps import apart
from bitloc.site.calibration import Calibration
from bitloc.site.candidates import Candidate
from bitloc.site.sample import Sample

MIN_POINTS = 60
CLEAR_LEAD = 0.1
"""A difference of fits that chance and parked cars seldom make."""
_LEAST_LEAD, _LEAD_OF_GAP = 0.035, 0.35
LEAST_OF_USUAL = 0.45
"""The share of the usual fit below which a pose is no candidate."""
_LEAST_FIT = 0.12
# Heights above the impostors' fit, as shares of the gap from that to the usual fit.
ABOVE_IMPOSTORS, CLEAR_OF_IMPOSTORS, _FAR_ABOVE_IMPOSTORS = 0.4, 0.5, 0.8
_TWIN, _CLOSE_TWIN, _CLOSE_TWIN_FIT = 0.6, 0.8, 0.5  # two shares of the usual fit, and a fit
_WIDE_LEAD, _WIDE_LEAD_OF_FIT = 0.12, 0.13
_FAR_M, _FAR_DEG = 1.8, 15.0
_MIN_FOOTPRINT, _SMALL_FOOTPRINT = 8, 20
_PARTIAL = 0.65  # of the footprint that mapping scans had
_MOST_SWEPT_M = 1.5
_LUCKY_LEAD, _LUCKY_FIT = 1.3, 0.55  # each for a footprint of one cell; they fall with its root

TOO_LITTLE = "the scan shows too little structure"
NO_MATCH = "no mapped place fits the scan well enough"
AMBIGUOUS = "another pose fits about as well"
UNCONSTRAINED = "the surroundings leave a direction free"
NO_NETWORK = "a map-only site needs an initial pose or a GNSS hint"
LOOK_ALIKE = "the scan fits no better than one from a look-alike place would"
AGAINST_HINT = "a place outside the hint fits better"


@dataclass(frozen=True, eq=False)
class Case:
    best: Candidate
    rivals: list[Candidate]
    sample: Sample
    conflict: float
    """The share of the best candidate's rays that pass through the map."""
    rival_conflict: float
    """The same for its best rival."""
    impostor_fit: float
    """The best that mapping scans from near it fitted anywhere else."""
    usual_footprint: float
    """The least that they saw."""
    narrow: bool = False
    """Whether the scan has far less of the horizon than they had."""

    @property
    def rival_fit(self) -> float:
        return max((rival.fit for rival in self.rivals), default=0.0)

    @property
    def _partial(self) -> bool:
        """A scan that sees less than the mapping scans did is easier to mistake than they were."""
        return self.narrow or self.sample.footprint < _PARTIAL * self.usual_footprint

    @property
    def _far_rivals(self) -> list[Candidate]:
        """Only a rival that is another place must be led by a margin. One close by need only lose the sign test."""
        return [rival for rival in self.rivals if apart(rival.pose, self.best.pose, _FAR_M, _FAR_DEG)]

    def objection(self, calibration: Calibration, thorough: bool) -> str:
        """Why the best candidate is not to be believed, or "". A quick search may have missed rivals, so needs more."""
        footprint, gap = self.sample.footprint, calibration.gap(self.impostor_fit)
        rival_fit = max((rival.fit for rival in self._far_rivals), default=0.0) if thorough else self.rival_fit
        support = net_fit(self.best.fit, self.conflict, calibration.usual_conflict)
        lead = net_fit(self.best.fit, self.conflict, max(calibration.usual_conflict, self.rival_conflict)) - rival_fit
        if self.best.counted < MIN_POINTS or footprint < _MIN_FOOTPRINT:
            return TOO_LITTLE
        if support < max(LEAST_OF_USUAL * calibration.usual_fit, _LEAST_FIT):
            return NO_MATCH
        needed = min(max(_LEAD_OF_GAP * gap, _LEAST_LEAD), CLEAR_LEAD)
        if lead < needed or not all(beats(self.sample, self.best, rival) for rival in self.rivals):
            return AMBIGUOUS
        twins = (rival for rival in self.rivals if rival.fit > _TWIN * calibration.usual_fit)
        if any(lead_by_structure(self.sample, self.best, twin) < _LEAST_LEAD for twin in twins):
            return AMBIGUOUS
        # A corner, a doorway or a glimpse past a lorry has more look-alikes than any search will find.
        small = footprint < _SMALL_FOOTPRINT or self._partial
        if small and not (thorough and lead >= _LUCKY_LEAD / math.sqrt(footprint)):
            return TOO_LITTLE
        # Its pieces are each of one moment, so a false motion in the sweep can lay each on something else.
        if small and np.linalg.norm(self.best.motion[:3]) > _MOST_SWEPT_M:
            return TOO_LITTLE
        clear = (thorough or lead >= CLEAR_OF_IMPOSTORS * gap) and self._stands_out(
            calibration, support, rival_fit, thorough
        )
        return "" if clear else LOOK_ALIKE

    def _stands_out(self, calibration: Calibration, support: float, rival_fit: float, thorough: bool) -> bool:
        """From the impostors that the build found at this place."""
        usual, footprint = calibration.usual_fit, self.sample.footprint
        # The fewer cells a scan covers, the more of a middling fit can be luck.
        support -= _LUCKY_FIT * math.sqrt(max(usual - support, 0.0) / footprint)
        # A twin that the build never met shows that this scan is not like the mapping ones, and may have others.
        twin = max((rival.fit for rival in self._far_rivals), default=0.0)
        unforeseen = twin > max(_TWIN * usual, self.impostor_fit + CLEAR_LEAD)
        # A glimpse of something that is built twice here may as well be of a third that was never mapped.
        if (unforeseen and self._partial) or (self.narrow and twin > _TWIN * usual):
            return False
        far_above_twin = support >= twin + _FAR_ABOVE_IMPOSTORS * calibration.gap(twin)
        if self.narrow and twin > LEAST_OF_USUAL * usual and not far_above_twin:
            return False
        unforeseen = unforeseen and not leads_widely(support, twin)
        # If that one fits nearly as a true pose does, no better fit shows that the search has met them all.
        if unforeseen and (twin > _CLOSE_TWIN * usual or not far_above_twin):
            return False
        above = (support - self.impostor_fit) / calibration.gap(self.impostor_fit)
        if calibration.bare:  # any smooth ground fits much of any other, and its cells are no separate witnesses
            believed = above >= _FAR_ABOVE_IMPOSTORS
        elif not thorough:
            believed = above >= CLEAR_OF_IMPOSTORS
        elif self.impostor_fit > max(_CLOSE_TWIN * usual, _CLOSE_TWIN_FIT):
            believed = above >= ABOVE_IMPOSTORS and not self._partial
        else:
            needed = _FAR_ABOVE_IMPOSTORS if self._partial else ABOVE_IMPOSTORS
            has_twin = self.impostor_fit > _TWIN * usual
            believed = above >= needed or (leads_widely(support, rival_fit) and not (self._partial and has_twin))
        # Between twins, a scan that fits neither as well as usual must not be decided by a few parked cars.
        if believed and max(self.impostor_fit, rival_fit) > _TWIN * usual and above < _FAR_ABOVE_IMPOSTORS:
            return all(wins_throughout(self.sample, self.best, rival) for rival in self._far_rivals)
        return believed


def net_fit(fit: float, conflict: float, excused: float) -> float:
    """Clutter and unmapped corners only fail to support a pose. Seeing through a mapped wall speaks against it."""
    return fit - 1.5 * max(0.0, conflict - excused)


def leads_widely(fit: float, rival_fit: float) -> bool:
    """By more than the best of many wrong poses leads the next."""
    return fit - rival_fit >= _WIDE_LEAD + _WIDE_LEAD_OF_FIT * fit


def beats(sample: Sample, best: Candidate, rival: Candidate) -> bool:
    """A sign test on the points that fit one pose and not the other."""
    votes = _votes(sample, best, rival)
    return bool(votes.sum() > 3 * math.sqrt(votes @ votes))


def wins_throughout(sample: Sample, best: Candidate, rival: Candidate) -> bool:
    """Whether the lead is spread over the scan. The measure is 1 for an even one, and √s for one in a share s."""
    votes, sizes = (np.bincount(sample.blocks, values) for values in (_votes(sample, best, rival), sample.weights))
    return bool(votes.sum() * math.sqrt(sizes @ sizes) > 0.58 * sizes.sum() * math.sqrt(votes @ votes))


def lead_by_structure(sample: Sample, best: Candidate, rival: Candidate) -> float:
    """Without what is floor or ceiling at either pose. Those are mapped at a grazing angle and so in patches, and a
    twin must not lose for having fewer of them."""
    both = best.counts & rival.counts
    return float(_votes(sample, best, rival) @ both / max(sample.weights @ both, 1e-9))


def _votes(sample: Sample, best: Candidate, rival: Candidate) -> np.ndarray:
    return sample.weights * (best.on_map.view(np.int8) - rival.on_map.view(np.int8))
