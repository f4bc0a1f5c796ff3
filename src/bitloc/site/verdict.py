"""Whether the best candidate may be believed."""

import math

import numpy as np

from bitloc.site.candidates import Candidate

MIN_POINTS = 60

TOO_LITTLE = "the scan shows too little structure"
NO_MATCH = "no mapped place fits the scan well enough"
AMBIGUOUS = "another pose fits about as well"
UNCONSTRAINED = "the surroundings leave a direction free"
LOOK_ALIKE = "this place has a look-alike, and the scan fits no better than an impostor would"


def objection(best: Candidate, rivals: list[Candidate], impostor_fit: float, usual_fit: float, thorough: bool) -> str:
    if best.counted < MIN_POINTS:
        return TOO_LITTLE
    if best.fit < 0.6 * usual_fit:
        return NO_MATCH
    if not all(beats(best, rival) for rival in rivals):
        return AMBIGUOUS
    if best.fit < impostor_fit + 0.2 * (1 - impostor_fit):
        return LOOK_ALIKE
    return ""


def beats(best: Candidate, rival: Candidate) -> bool:
    won, lost = np.count_nonzero(best.on_map > rival.on_map), np.count_nonzero(best.on_map < rival.on_map)
    return won > 1.8 * lost and won - lost > 4 * math.sqrt(won + lost) and won - lost > 0.03 * best.counted
