"""Registration with no guess: try the starts that the clouds' structure suggests, and keep all that nothing refutes."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import transform
from bitloc.registration.pair.fitting import Fit, Pair
from bitloc.registration.pair.prior import Prior
from bitloc.registration.pair.structure import Planes, corner_starts, heading_starts, off_floor
from bitloc.registration.steps import apart, best_distinct, step_between, travel

_APPROACHED, _FITTED = 16, 5
_DISTINCT_M, _DISTINCT_DEG = 0.5, 5.0


def search(pair: Pair, mine: Planes, theirs: Planes, prior: Prior, finish: Callable[[Fit], Fit]) -> list[Fit]:
    """Fits that are about equally good, that nearest the prior first. If none is sound, the least bad one."""
    tree, witnesses = KDTree(pair.target.centroids), off_floor(pair.planes.points, mine)[:400]

    def support(pose: np.ndarray, reach: float = 0.3) -> float:
        """Floors overlap wherever the sensors stood, so only what rises from them counts."""
        return float(np.isfinite(tree.query(transform(pose, witnesses), distance_upper_bound=reach)[0]).sum() + 5)

    def best(starts: list[np.ndarray], count: int, reach: float) -> list[np.ndarray]:
        poses = np.array(starts).reshape(-1, 4, 4)
        scores = np.array([support(pose, reach) * (1 - pair.conflict(pose, 100)) ** 4 for pose in poses])
        return list(poses[best_distinct(poses, scores, 2 * _DISTINCT_M, _DISTINCT_DEG, count, 0.5)])

    corners = corner_starts(mine, theirs)
    starts = best([*corners, *heading_starts(pair.source, mine, pair.target, theirs, 6)], _APPROACHED, 0.7)
    starts = best([pair.rough(start).pose for start in [corners[0], *starts]], _FITTED, 0.3)

    fits: list[Fit] = []
    for start in [prior.pose, *starts]:
        fit = pair.fit(start, start)
        if len(fit.alignment.diagnosis.weak_twists) and start is not prior.pose:
            # Nothing supports where the start happened to lie along those directions.
            held = pair.fit(fit.pose, prior.pose)
            fit = fit if held.objection else held
        fits.append(fit if fit.objection else finish(fit))
    sound = [fit for fit in fits if not fit.objection and (not prior.bounds or prior.allows(fit.pose) or len(fit.alignment.diagnosis.weak_twists))]
    if not sound:
        return fits[:1]

    supports = np.array([max(map(support, [fit.pose, *fit.repeats])) for fit in sound])
    disputes = np.array([fit.dispute for fit in sound]) + np.where(supports < 0.5 * supports.max(), np.inf, 0.0)
    clean = disputes <= 1.5 * disputes.min() + 0.005
    kept: list[Fit] = []
    for n in sorted(range(len(sound)), key=lambda n: travel(step_between(prior.pose, sound[n].pose))):
        known = (pose for fit in kept for pose in (fit.pose, *fit.repeats))
        distinct = all(apart(sound[n].pose, pose, _DISTINCT_M, _DISTINCT_DEG) for pose in known)
        if clean[n] and supports[n] >= 0.7 * supports[clean].max() and distinct:
            kept.append(sound[n])
    return kept
