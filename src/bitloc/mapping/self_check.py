"""Trying a finished site on views that it was not made from."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import transform
from bitloc.geometry.scan import Scan
from bitloc.report.evaluation import right_and_wrong
from bitloc.site.check import SelfCheck, Tally, WeakSpot
from bitloc.site.finder import Finder


@dataclass(frozen=True, eq=False)
class Trial:
    position: np.ndarray
    right: bool
    wrong: bool
    reason: str
    network_errors: np.ndarray
    """Of the best five hypotheses."""


def try_scan(finder: Finder, scan: Scan, T_local_sensor: np.ndarray) -> Trial:
    position, estimate = T_local_sensor[:3, 3], finder.locate(scan)
    errors = np.linalg.norm(finder.proposer.propose(finder.sensor.view(scan), 5)[0][:, :3, 3] - position, axis=1)
    if estimate.T_map_sensor is None:
        return Trial(position, False, False, estimate.reason, errors)
    right, wrong = right_and_wrong(estimate.T_map_sensor, T_local_sensor)
    return Trial(position, bool(right), bool(wrong), "the pose found differs from the one given", errors)


def summarize(
    scans: list[Trial], rendered: list[Trial], route_m: float, T_map_local: np.ndarray, radius: float
) -> SelfCheck:
    return SelfCheck(route_m, _tally(scans), _tally(rendered), _weak_spots(scans + rendered, T_map_local, radius))


def _tally(trials: list[Trial]) -> Tally:
    return Tally(
        len(trials),
        sum(trial.right for trial in trials),
        sum(trial.wrong for trial in trials),
        float(np.median([trial.network_errors[0] for trial in trials])),
        float(np.mean([trial.network_errors.min() < 5 for trial in trials])),
    )


def _weak_spots(trials: list[Trial], T_map_local: np.ndarray, radius: float) -> tuple[WeakSpot, ...]:
    """Neighbourhoods with a wrong pose, or where a third or more of the views were missed; the worst first."""
    positions = np.array([trial.position for trial in trials])
    around = KDTree(positions).query_ball_point(positions, radius)
    open_misses = {i for i, trial in enumerate(trials) if not trial.right}
    spots = []
    for i in sorted(open_misses, key=lambda i: (not trials[i].wrong, -len(open_misses.intersection(around[i])), i)):
        missed = open_misses.intersection(around[i])
        if i in open_misses and (trials[i].wrong or len(missed) >= max(2, len(around[i]) / 3)):
            reason = (
                trials[i].reason
                if trials[i].wrong
                else Counter(trials[j].reason for j in sorted(missed)).most_common(1)[0][0]
            )
            views = sum(j in missed or trials[j].right for j in around[i])
            spots.append(
                WeakSpot(tuple(transform(T_map_local, positions[i]).tolist()), radius, len(missed), views, reason)
            )
            open_misses -= missed
    return tuple(spots)
