"""Setting the best candidate against rivals that the network need not have offered."""

import numpy as np

from bitloc.registration.diagnosis import WeakDirection
from bitloc.registration.steps import moved
from bitloc.site import verdict
from bitloc.site.calibration import Calibration
from bitloc.site.candidates import DISTINCT_DEG, DISTINCT_M, Candidate, Matcher, by_fit
from bitloc.site.estimate import Estimate, State
from bitloc.site.region import Region
from bitloc.site.sensor import SensorProfile

LOOSEST_M = 0.7  # of the position's deviation: three times this would be a wrong pose


def challenge(
    matcher: Matcher,
    found: list[Candidate],
    calibration: Calibration,
    region: Region,
    sensor: SensorProfile,
    thorough: bool,
) -> tuple[Estimate, Candidate | None]:
    """An estimate of T_local_level, and the candidate that it is about. The rivals tried are added to `found`.

    They are the best pose slid the way that it is least held, and the twins that the build found for its place. In a
    thorough search, a rival that wins is challenged in turn.
    """
    if not found:
        return Estimate(State.SEARCHING, reason=verdict.NO_MATCH), None
    for _ in range(3 if thorough else 1):
        best = by_fit(found)[0]
        alignment = matcher.refine(best)
        slides, direction = _slides(best.pose, alignment.information[:6, :6], sensor.scale)
        slid = region.keep(matcher.register(slides, 2, best.motion, best.fit))
        found += slid
        neighbours = calibration.nearest(best.pose, sensor.all_round)
        twins = calibration.twins(neighbours, best.pose)
        twin_fits = calibration.impostor_fits[neighbours] * region.allows(twins[:, :3, 3])
        if len(twins := twins[twin_fits > 0.6 * best.fit]):
            found += region.keep(matcher.register(np.vstack([twins, matcher.approach(twins, 2)]), 3, None, best.fit))
        rivals = [candidate for candidate in by_fit(found) if candidate.differs_from(best.pose)]
        if not rivals or rivals[0].fit <= best.fit:
            break

    case = verdict.Case(
        best=best,
        rivals=rivals,
        sample=matcher.sample,
        conflict=matcher.conflict(best),
        rival_conflict=matcher.conflict(rivals[0]) if thorough and rivals else 0.0,
        impostor_fit=twin_fits.max(),
        usual_footprint=calibration.footprints[neighbours].min(),
        narrow=matcher.sample.is_narrow(sensor),
    )
    reason = case.objection(calibration, thorough)
    phase, weak = matcher.sample.phases.stamp or 0.0, alignment.diagnosis.weak(best.pose[:3, 3])
    covariance = alignment.covariance(phase=phase)
    if not reason and not weak and np.trace(covariance[:3, :3]) <= LOOSEST_M**2:
        pose = moved(alignment.pose, phase * alignment.motion) if matcher.sample.moving else alignment.pose
        return Estimate(State.TRACKING, pose, covariance, fit=best.fit, rival_fit=case.rival_fit), best
    # A map's surfels pass no gates, so their errors can outweigh noise. A pose that slides freely is weak all the same.
    kept = max((c.fit / max(best.fit, 1e-9) for c in slid if c in rivals), default=0.0)
    if not weak and reason == verdict.AMBIGUOUS and kept > 0.9:
        weak = (WeakDirection(*direction, min(1.0, kept)),)
    weak = weak if reason in ("", verdict.AMBIGUOUS) else ()
    reason = verdict.UNCONSTRAINED if weak or not reason else reason
    return Estimate(State.SEARCHING, weak=weak, fit=best.fit, rival_fit=case.rival_fit, reason=reason), best


def _slides(pose: np.ndarray, information: np.ndarray, lever: float) -> tuple[np.ndarray, tuple[str, np.ndarray]]:
    """The pose moved both ways along its least constrained direction, just far enough to be another answer."""
    units = np.array([1, 1, 1, 1 / lever, 1 / lever, 1 / lever])
    step = np.linalg.eigh(information * units * units[:, None])[1][:, 0] * units
    shift, turn = np.linalg.norm(step[:3]), np.linalg.norm(step[3:])
    direction = ("translation", step[:3] / shift) if shift > turn * lever else ("rotation", step[3:] / turn)
    step *= 1.5 / max(shift / DISTINCT_M, turn / np.radians(DISTINCT_DEG))
    return np.array([moved(pose, step), moved(pose, -step)]), direction
