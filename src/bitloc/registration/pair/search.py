"""Registration with no guess: try the starts that the clouds' structure suggests, and keep all that nothing refutes."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import transform
from bitloc.registration.pair.fitting import Fit
from bitloc.registration.pair.prior import Prior
from bitloc.registration.pair.structure import Planes, corner_starts, heading_starts, off_floor
from bitloc.registration.steps import apart, best_distinct, step_between, travel

_APPROACHED, _FITTED = 16, 5
_LUCKY_AGREEMENT, _LUCKY_CONFLICT = 0.33, 0.075
_DISTINCT_M, _DISTINCT_DEG = 0.5, 5.0


def search(
    first: Fit, mine: Planes, theirs: Planes, prior: Prior, usual_period: Callable[[], float | None]
) -> list[Fit]:
    """The sound fits that are about equally good, that nearest the prior first. `first` is the fit from the prior."""
    pair = first.pair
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
    landed = [pair.rough(start) for start in [corners[0], *starts]]
    # One that is weak may yet slide to where the prior allows it.
    starts = best([each.pose for each in landed if len(each.slides) or prior.allows(each.pose)], _FITTED, 0.3)

    fits = [first]
    for start in starts:
        fit = pair.fit(start, start)
        if len(fit.alignment.slides):  # nothing supports where the start happened to lie along those directions
            held = pair.fit(fit.pose, prior.pose)
            fit = fit if held.objection else held
        # The best of many starts can agree by luck, so must do better than the one from the prior.
        if not fit.objection and fit.agreement > _LUCKY_AGREEMENT and fit.conflict < _LUCKY_CONFLICT * fit.agreement:
            fits.append(fit)
    sound = [pair.along_posts(fit, prior, usual_period) for fit in fits if not fit.objection]
    sound = [fit for fit in sound if prior.allows(fit.pose, fit.alignment.slides)]
    if not sound:
        return []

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
