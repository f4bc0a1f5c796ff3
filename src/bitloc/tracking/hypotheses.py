"""Look-alike places: several tracks are carried until the scans along the way leave only one.

A place has twins, and so has the next, but seldom the same ones. The leader must therefore beat every rival on the
scans that it has gathered, with each rival carried back along the leader's own path.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from bitloc.geometry.poses import invert
from bitloc.registration.steps import apart, rotated
from bitloc.site import verdict
from bitloc.site.calibration import Calibration
from bitloc.site.candidates import Candidate, Matcher, by_fit
from bitloc.tracking.sighting import Sighting, glance, settle, sight
from bitloc.tracking.track import Frame, Track

_CARRIED, _BORN = 6, 3
_WINDOW, _LEAST_VIEWS = 10, 4
_NEW_VIEW_DEG = 12.0
_DROPPED = 0.15  # behind the best fit of a scan


@dataclass(eq=False)
class Hypothesis:
    track: Track
    sighting: Sighting
    views: deque[tuple[Matcher, Candidate]] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    """Scans that each showed something new, where this hypothesis put them."""


class Hypotheses:
    def __init__(self, calibration: Calibration, scale: float, all_round: bool):
        self.carried: list[Hypothesis] = []
        self._calibration, self._new_view_m, self._all_round = calibration, scale / 6, all_round

    def update(
        self, matcher: Matcher, frame: Frame, found: list[Candidate], born: Callable[[Sighting], Track]
    ) -> Hypothesis | None:
        """Follow each to this scan, and start new ones from what the search found. Returns one that has won."""
        floor = max(
            verdict.LEAST_OF_USUAL * self._calibration.usual_fit,
            max((c.fit for c in found), default=0.0) - _DROPPED,
        )
        kept: list[Hypothesis] = []

        def is_new(candidate: Candidate) -> bool:
            return all(candidate.differs_from(other.sighting.candidate.pose) for other in kept)

        for hypothesis in self.carried:
            first = glance(matcher, frame, hypothesis.track)
            hypothesis.sighting = sight(first, frame, hypothesis.track, floor, self._calibration)
            if hypothesis.sighting.candidate.fit >= floor and is_new(hypothesis.sighting.candidate):
                hypothesis.track.absorb(frame, hypothesis.sighting.alignment, hypothesis.sighting.blind)
                kept.append(hypothesis)
        kept = sorted(kept, key=lambda hypothesis: -hypothesis.sighting.fit)[:_CARRIED]
        for candidate in by_fit(found)[:_BORN]:
            if candidate.fit >= floor and is_new(candidate):
                sighting = settle(matcher, candidate.pose, candidate.pose, candidate.motion)
                kept.append(Hypothesis(born(sighting), sighting))
        self.carried = sorted(kept, key=lambda hypothesis: -len(hypothesis.views))
        for hypothesis in kept:
            pose, turn = hypothesis.sighting.candidate.pose, 180.0 if self._all_round else _NEW_VIEW_DEG
            if not hypothesis.views or apart(pose, hypothesis.views[-1][1].pose, self._new_view_m, turn):
                hypothesis.views.append((matcher, hypothesis.sighting.candidate))

        leader = max(kept, key=lambda hypothesis: hypothesis.sighting.fit, default=None)
        if leader is None or leader.views[-1][0] is not matcher or leader.sighting.weak():
            return None
        return leader if self._wins(leader, [*found, *(other.sighting.candidate for other in kept)]) else None

    def _wins(self, leader: Hypothesis, others: list[Candidate]) -> bool:
        calibration, here = self._calibration, leader.sighting.candidate.pose
        if len(leader.views) < _LEAST_VIEWS:
            return False
        fit = np.mean([verdict.net_fit(c.fit, m.conflict(c), calibration.usual_conflict) for m, c in leader.views])
        near = np.concatenate([calibration.nearest(candidate.pose, self._all_round) for _, candidate in leader.views])
        impostor = calibration.impostor_fits[near].mean()
        if fit < max(impostor + verdict.ABOVE_IMPOSTORS * calibration.gap(impostor), 0.55 * calibration.usual_fit):
            return False
        rivals = [other.pose for other in by_fit(others) if other.differs_from(here) and other.fit > 0.6 * fit][:8]
        return all(self._outlasts(leader, rival @ invert(here)) for rival in rivals)

    def _outlasts(self, leader: Hypothesis, T_rival_leader: np.ndarray) -> bool:
        """Two clear wins and no clear loss. One win could be a parked van."""
        wins = 0
        for matcher, mine in leader.views:
            motion = rotated(T_rival_leader, mine.motion) if len(mine.motion) else None
            (theirs,) = matcher.register((T_rival_leader @ mine.pose)[None], 1, motion)
            if theirs.fit > mine.fit + verdict.CLEAR_LEAD / 2:
                return False
            lead = min(mine.fit - theirs.fit, verdict.lead_by_structure(matcher.sample, mine, theirs))
            wins += lead > verdict.CLEAR_LEAD and verdict.wins_throughout(matcher.sample, mine, theirs)
        return wins >= 2
