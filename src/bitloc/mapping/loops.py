"""Finding where a drive comes back to a place, and bending its odometry to agree."""

from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import invert, pose_difference, transform
from bitloc.geometry.voxels import thin
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.mapping.chain import Chain
from bitloc.mapping.pose_graph import Edge, optimize
from bitloc.progress import Progress, tracked
from bitloc.registration.pair.register import register
from bitloc.site.sensor import SensorProfile

_CLOSURE = np.diag(np.square([0.03] * 3 + [np.radians(0.1)] * 3))
_DRIFT, _TURN_DRIFT_DEG = 0.03, 0.02  # the most that is believed, for each metre between two visits
_BREAK_M = 1e6  # what a break counts as: across it, nothing is known
_LEAST_OVERLAP = 0.25
_ENOUGH_POINTS = 15_000
_ROUNDS = 3
_FEWEST_TRIES = 30  # on looks alone, where one that fails costs a whole search


def close_loops(chain: Chain, sensor: SensorProfile, progress: Progress) -> Chain:
    """Each round looks for closures with the poses that the last one left."""
    search, poses = _Search(chain, sensor), chain.poses
    closures: list[Edge] = []
    for round_ in range(_ROUNDS):
        pairs = search.candidates(poses, {edge.second for edge in closures}, widely=round_ == 0)
        attempts = thread_map(partial(search.attempt, poses), pairs, FEW_THREADS)
        fresh = [edge for edge in tracked(attempts, len(pairs), "Closing loops", progress) if edge] if pairs else []
        closures += fresh
        if not fresh or not (confirmed := search.confirmed(closures)):
            break
        chain = replace(chain, closures=tuple(confirmed))
        before, poses = poses, optimize(_parts_together(poses, chain), chain.edges)[0]
        if pose_difference(before, poses)[0].max() < 0.5:
            break
    return chain.moved_to(poses)


def _parts_together(poses: np.ndarray, chain: Chain) -> np.ndarray:
    """Parts can lie at any angle to one another, which is too far for the solver to start from."""
    poses, groups = poses.copy(), chain.parts.copy()
    for a, b, T_a_b, *_ in chain.closures:
        if groups[a] != groups[b]:
            stays, moves, T_stays_moves = (a, b, T_a_b) if groups[a] < groups[b] else (b, a, invert(T_a_b))
            moved = groups == groups[moves]
            poses[moved], groups[moved] = (
                poses[stays] @ T_stays_moves @ invert(poses[moves]) @ poses[moved],
                groups[stays],
            )
    return poses


class _Search:
    """Among probes: keyframes a few metres apart."""

    def __init__(self, chain: Chain, sensor: SensorProfile):
        self._chain, self._sensor, self._odometry = chain, sensor, chain.poses
        metres = [np.linalg.norm(step.T_first_second[:3, 3]) for step in chain.steps]
        self._along = np.append(0, np.cumsum(metres)) + _BREAK_M * chain.parts
        self._unseen = np.append(0, np.cumsum([np.trace(step.covariance[:3, :3]) for step in chain.steps]))
        self._probes = chain.every(sensor.scale / 5)
        self._look = cache(self._look_of)
        self._tried: set[tuple[int, int]] = set()

    def candidates(self, poses: np.ndarray, closed: set[int], widely: bool) -> list[tuple[int, int]]:
        """For each probe, the nearest earlier visit. `widely` adds the scans either side of each break, and the most
        alike of the visits that drift may have moved away."""
        probes, scale = self._probes, self._sensor.scale
        tree, pairs, alike = KDTree(poses[probes, :3, 3] * (1, 1, 2)), set(), []
        for n, b in enumerate(probes.tolist()):
            near = np.array(tree.query_ball_point(tree.data[n], scale / 2 + widely * self._slack(0, b)), int)
            distances = np.linalg.norm(tree.data[near] - tree.data[n], axis=1)
            earlier = self._along[b] - self._along[probes[near]] > 2 * (scale + distances)
            near, distances = near[earlier], distances[earlier]
            if b in closed or not len(near):
                continue
            if distances.min() < scale / 2:
                pairs.add((int(probes[near[distances.argmin()]]), b))
            if widely and len(near := near[distances < self._slack(probes[near], b)]):
                unlike = np.linalg.norm(np.array([self._look(m) for m in near.tolist()]) - self._look(n), axis=1)
                alike.append((unlike.min(), int(probes[near[unlike.argmin()]]), b))
        if widely:
            alike = sorted(alike)[: max(_FEWEST_TRIES, len(probes) // 10)]
            pairs |= {(a, b) for unlike, a, b in alike if unlike < self._usual_unlikeness}
            breaks = np.flatnonzero(np.diff(self._chain.parts)).tolist()
            pairs |= {
                (max(a - i, 0), min(a + 1 + j, len(poses) - 1)) for a in breaks for i in (0, 1) for j in (0, 1, 2)
            }
        pairs -= self._tried
        self._tried |= pairs
        return sorted(pairs)

    def attempt(self, poses: np.ndarray, pair: tuple[int, int]) -> Edge | None:
        """A closure, if the scans fix it beyond doubt and odometry can have strayed so far from it."""
        a, b = pair
        target, source, guess = self._submap(a), self._submap(b), invert(poses[a]) @ poses[b]
        close = np.linalg.norm(guess[:3, 3]) < self._sensor.scale / 2
        fit = register(source, target, guess if close else None)
        fit = register(source, target) if close and not fit.converged else fit
        if not fit.converged or fit.weak or fit.ambiguous or fit.overlap < _LEAST_OVERLAP:
            return None
        distance, angle = pose_difference(fit.T_target_source, invert(self._odometry[a]) @ self._odometry[b])
        plausible = distance < 0.3 + self._slack(a, b) and angle < 3 + _TURN_DRIFT_DEG * (
            self._along[b] - self._along[a]
        )
        return Edge(a, b, fit.T_target_source, _CLOSURE, True) if plausible else None

    def confirmed(self, closures: list[Edge]) -> list[Edge]:
        """Those that another closure nearby bears out, by way of the short stretches of odometry between the two."""
        first, second, measured = (np.array(column) for column in list(zip(*closures, strict=True))[:3])
        odometry, ends = self._odometry, np.column_stack([self._along[first], self._along[second]])
        corrections = odometry[first] @ measured @ invert(odometry[second])
        pairs = KDTree(ends).query_pairs(3 * self._sensor.scale, output_type="ndarray")
        pairs = pairs[second[pairs[:, 0]] != second[pairs[:, 1]]]
        distances, angles = pose_difference(*(corrections[side] @ odometry[second[pairs[:, 0]]] for side in pairs.T))
        return [closures[n] for n in np.unique(pairs[(distances < 0.3) & (angles < 1.0)])]

    def _slack(self, a: np.ndarray | int, b: int) -> np.ndarray:
        """How far odometry can have strayed between two keyframes."""
        return _DRIFT * (self._along[b] - self._along[a]) + 3 * np.sqrt(self._unseen[b] - self._unseen[a])

    @cached_property
    def _usual_unlikeness(self) -> float:
        """Of neighbouring probes."""
        some = range(0, len(self._probes) - 1, len(self._probes) // 40 + 1)
        return float(np.median([np.linalg.norm(self._look(n + 1) - self._look(n)) for n in some]))

    def _look_of(self, probe: int) -> np.ndarray:
        """A unit vector that does not depend on the heading: how much stands at each range and height."""
        view, scale = self._sensor.view(self._chain.keyframes[self._probes[probe]].raw()), self._sensor.scale
        edges = scale * np.geomspace(0.2, 4, 13), scale * np.geomspace(0.03, 1, 5)
        counts = np.histogram2d(np.hypot(*view.points[:, :2].T), view.points[:, 2] + view.height, edges)[0]
        return np.sqrt(counts.ravel() / max(counts.sum(), 1))

    def _submap(self, centre: int) -> np.ndarray:
        """A keyframe's points with, if they are few or its field is narrow, those of its neighbours."""
        keyframes, parts, sensor = self._chain.keyframes, self._chain.parts, self._sensor
        clouds: list[np.ndarray] = []
        for n in (centre + step for step in (0, -1, 1, -2, 2, -4, 4, -6, 6, -9, 9)):
            wanted = sum(map(len, clouds)) < _ENOUGH_POINTS or not sensor.all_round
            if wanted and 0 <= n < len(keyframes) and parts[n] == parts[centre]:
                points = keyframes[n].straighten(keyframes[n].raw()).points
                points = points[np.sort(thin(points, 0.03, sensor.min_range, sensor.max_range, 2 * _ENOUGH_POINTS))]
                clouds.append(transform(invert(keyframes[centre].pose) @ keyframes[n].pose, points))
        return np.vstack(clouds)
