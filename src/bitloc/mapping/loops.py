"""Finding where a drive comes back to a place, and bending its odometry to agree."""

from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import invert, pose_difference
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.mapping.chain import Chain
from bitloc.mapping.closures import Visits
from bitloc.mapping.joining import join_parts
from bitloc.mapping.pose_graph import Edge, optimize
from bitloc.progress import Progress, tracked
from bitloc.site.sensor import SensorProfile

_ROUNDS = 3
_FEWEST_TRIES = 30  # on looks alone, where one that fails costs a whole search


def close_loops(chain: Chain, sensor: SensorProfile, progress: Progress) -> Chain:
    """Within each part first, so that it shows each place only once when the others are looked for in it."""
    closed = _closed(Visits(chain, sensor), progress)
    joined = join_parts(Visits(closed, sensor), progress)
    return _closed(Visits(joined, sensor), progress) if len(joined.closures) > len(closed.closures) else closed


def _closed(visits: Visits, progress: Progress) -> Chain:
    """Each round looks for closures with the poses that the last one left."""
    search, chain, poses, known = _Search(visits), visits.chain, visits.poses, visits.chain.closures
    closures: list[Edge] = []
    for round_ in range(_ROUNDS):
        pairs = search.candidates(poses, {edge.second for edge in (*known, *closures)}, widely=round_ == 0)
        attempts = thread_map(partial(search.attempt, poses), pairs, FEW_THREADS)
        fresh = [edge for edge in tracked(attempts, len(pairs), "Closing loops", progress) if edge] if pairs else []
        closures += fresh
        if not fresh or not (confirmed := visits.confirmed(closures)):
            break
        chain = replace(chain, closures=(*known, *confirmed))
        before, poses = poses, optimize(poses, chain.edges)[0]
        if pose_difference(before, poses)[0].max() < 0.5:
            break
    return chain.moved_to(poses)


class _Search:
    """Among probes that steps and closures tie to one another."""

    def __init__(self, visits: Visits):
        self._visits, self._probes, self._scale = visits, visits.probes, visits.sensor.scale
        self._groups = visits.chain.joined()[visits.probes]
        self._look = cache(self._look_of)
        self._tried: set[tuple[int, int]] = set()

    def candidates(self, poses: np.ndarray, closed: set[int], widely: bool) -> list[tuple[int, int]]:
        """For each probe, the nearest earlier visit. `widely` adds the most alike of the visits that drift may have
        moved away."""
        visits, probes, scale = self._visits, self._probes, self._scale
        tree, pairs, alike = KDTree(poses[probes, :3, 3] * (1, 1, 2)), set(), []
        for n, b in enumerate(probes.tolist()):
            near = np.array(tree.query_ball_point(tree.data[n], scale / 2 + widely * visits.drift(0, b)[0]), int)
            distances = np.linalg.norm(tree.data[near] - tree.data[n], axis=1)
            earlier = visits.along[b] - visits.along[probes[near]] > 2 * (scale + distances)
            earlier &= self._groups[near] == self._groups[n]
            near, distances = near[earlier], distances[earlier]
            if b in closed or not len(near):
                continue
            if distances.min() < scale / 2:
                pairs.add((int(probes[near[distances.argmin()]]), b))
            if widely and len(near := near[distances < visits.drift(probes[near], b)[0]]):
                unlike = np.linalg.norm(np.array([self._look(m) for m in near.tolist()]) - self._look(n), axis=1)
                alike.append((unlike.min(), int(probes[near[unlike.argmin()]]), b))
        alike = sorted(alike)[: max(_FEWEST_TRIES, len(probes) // 10)]
        pairs |= {(a, b) for unlike, a, b in alike if unlike < self._usual_unlikeness}
        pairs -= self._tried
        self._tried |= pairs
        return sorted(pairs)

    def attempt(self, poses: np.ndarray, pair: tuple[int, int]) -> Edge | None:
        """A closure from which odometry can have strayed as far as it has."""
        (a, b), visits = pair, self._visits
        if not (closure := visits.measure_at(poses, a, b)):
            return None
        distance, angle = pose_difference(closure.T_first_second, invert(visits.poses[a]) @ visits.poses[b])
        metres, degrees = visits.drift(a, b)
        return closure if distance < 0.3 + metres and angle < 3 + degrees else None

    @cached_property
    def _usual_unlikeness(self) -> float:
        """Of neighbouring probes."""
        some = range(0, len(self._probes) - 1, len(self._probes) // 40 + 1)
        return float(np.median([np.linalg.norm(self._look(n + 1) - self._look(n)) for n in some]))

    def _look_of(self, probe: int) -> np.ndarray:
        """A unit vector that does not depend on the heading: how much stands at each range and height."""
        view = self._visits.sensor.view(self._visits.chain.keyframes[self._probes[probe]].raw())
        edges = self._scale * np.geomspace(0.2, 4, 13), self._scale * np.geomspace(0.03, 1, 5)
        counts = np.histogram2d(np.hypot(*view.points[:, :2].T), view.points[:, 2] + view.height, edges)[0]
        return np.sqrt(counts.ravel() / max(counts.sum(), 1))
