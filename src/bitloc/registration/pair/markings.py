"""Recovering a pair's weak translation from the markings on its walls."""

from dataclasses import dataclass, replace

import numpy as np

from bitloc.geometry.poses import invert, transform
from bitloc.geometry.scan import Scan
from bitloc.registration.markings import shift
from bitloc.registration.markings.strip import Section, Strip, lone_shift, near
from bitloc.registration.pair.fitting import Fit
from bitloc.registration.pair.prior import Prior

_GUESS_M = 0.75  # how far off a bare guess may be, when it has to choose among repeated markings
_REFIT_M = 1.0


@dataclass(frozen=True, eq=False)
class _Reading:
    fit: Fit
    section: Section
    """Abreast of the target's sensor, in the target's local frame."""
    held_at: float
    """The metres from there to the source's sensor, as the fit has it."""
    strips: tuple[Strip, Strip]
    peaks: shift.Peaks

    def pose(self, metres: float) -> np.ndarray:
        return self.section.slide(metres - self.held_at) @ self.fit.pose


def by_markings(source: Scan, target: Scan, fits: list[Fit], prior: Prior) -> list[Fit]:
    """One fit whose weak shift is measured, if the walls single it out. Otherwise the fits as they are.

    A bare tunnel fits back to front too, so the markings are also asked which of several fits is right.
    """
    if any(fit.repeats or lone_shift(fit.alignment.slides) is None for fit in fits):
        return fits
    readings = sorted((_read(source, target, fit, prior) for fit in fits), key=lambda each: -each.peaks.best)
    best = readings[0]
    if len(readings) > 1 and readings[1].peaks.best > shift.RIVAL * best.peaks.best:
        return fits

    def possible(metres: float) -> bool:
        return prior.allows(best.pose(metres))

    def likely(metres: float) -> bool:
        return possible(metres) and (prior.is_wide or abs(metres - best.held_at) < _GUESS_M)

    if (found := shift.measure(*best.strips, best.peaks, possible, likely)) is None:
        return fits
    fit, pose = best.fit, best.pose(found.metres)
    if abs(found.metres - best.held_at) > _REFIT_M:  # the axis is known only to a fraction of a degree
        again = fit.pair.fit(pose, pose)
        if not again.objection and lone_shift(again.alignment.slides) is not None:
            return [replace(again, marked=found.deviation)]
    return [replace(fit, alignment=replace(fit.alignment, pose=pose), marked=found.deviation)]


def _read(source: Scan, target: Scan, fit: Fit, prior: Prior) -> _Reading:
    twist = fit.alignment.slides[lone_shift(fit.alignment.slides)]
    mine = Section.at(fit.pose[:3, 3], twist / np.linalg.norm(twist[:3]))
    # A map's origin is no sensor's, and can be anywhere.
    held_at = -mine.distance_to(np.zeros(3)) if np.linalg.norm(fit.pose[:3, 3]) < shift.REACH_M else 0.0
    theirs = mine.slid(-held_at)

    def strip(scan: Scan, T_local_scan: np.ndarray, section: Section) -> Strip:
        scan = near(scan, transform(invert(T_local_scan), section.pose[:3, 3]))
        return Strip(scan, *section.unrolled(transform(T_local_scan, scan.points)))

    strips = strip(source, fit.pose @ prior.T_local_source, mine), strip(target, invert(prior.T_target_local), theirs)
    return _Reading(fit, theirs, held_at, strips, shift.peaks(*strips))
