"""Trying a finished site on views that it was not made from."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import invert, transform
from bitloc.geometry.scan import Scan
from bitloc.jit import thread_map
from bitloc.mapping.calibrate import hinted
from bitloc.mapping.groundwork import Groundwork
from bitloc.progress import Progress, tracked
from bitloc.report.evaluation import right_and_wrong
from bitloc.site.check import SelfCheck, Tally, WeakSpot
from bitloc.site.finder import Finder
from bitloc.site.terrain import Terrain


@dataclass(frozen=True, eq=False)
class Trial:
    position: np.ndarray
    right: bool
    wrong: bool
    reason: str
    network_errors: np.ndarray
    """Of the best five hypotheses, if there is a network."""


def self_check(finder: Finder, groundwork: Groundwork, places: np.ndarray, seed: int, progress: Progress) -> SelfCheck:
    """Try the held-out scans, and fresh views of some of those places, on the trial map."""
    surfaces, renderer, held_out = groundwork.trial_surfaces, groundwork.renderer, groundwork.held_out
    if surfaces is not finder.surfaces:
        finder = replace(finder, surfaces=surfaces, terrain=finder.terrain and Terrain.of(surfaces))
    T_local_map = invert(groundwork.T_map_local)
    total = len(held_out) + max(60, len(places) // 10 * bool(finder.proposer))

    def trial(index: int) -> Trial:
        if index < len(held_out):
            return _try_scan(finder, held_out[index].raw(), T_local_map @ held_out[index].pose)
        rng = np.random.default_rng([seed, 1, index])
        pose = renderer.pose(int(rng.choice(places)), rng)
        return _try_scan(finder, renderer.scan(pose, rng), pose)

    trials = list(tracked(thread_map(trial, range(total)), total, "Self-check", progress))
    spots = _weak_spots(trials, groundwork.T_map_local, 5 * finder.places.spacing)
    scans = _tally(trials[: len(held_out)]) if held_out else None
    return SelfCheck(groundwork.route_m, scans, _tally(trials[len(held_out) :]), spots)


def _try_scan(finder: Finder, scan: Scan, T_local_sensor: np.ndarray) -> Trial:
    position = T_local_sensor[:3, 3]
    query = finder.query(scan, hinted(finder, position))
    estimate, view = query.locate()[0], query.view
    proposals = view.lifted(finder.proposer.propose(view, 5)[0]) if finder.proposer else np.empty((0, 4, 4))
    errors = np.linalg.norm(proposals[:, :3, 3] - position, axis=1)
    if estimate.T_map_sensor is None:
        return Trial(position, False, False, estimate.reason, errors)
    right, wrong = right_and_wrong(estimate.T_map_sensor, T_local_sensor)
    return Trial(position, bool(right), bool(wrong), "the pose found differs from the one given", errors)


def _tally(trials: list[Trial]) -> Tally:
    errors = [trial.network_errors for trial in trials if len(trial.network_errors)]
    return Tally(
        len(trials),
        sum(trial.right for trial in trials),
        sum(trial.wrong for trial in trials),
        float(np.median([each[0] for each in errors])) if errors else None,
        float(np.mean([each.min() < 5 for each in errors])) if errors else None,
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
