"""Measuring the motion between two visits to a place, and telling whether to believe it."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import invert, pose_difference, transform
from bitloc.geometry.voxels import thin
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.mapping.chain import Chain
from bitloc.mapping.pose_graph import Edge
from bitloc.registration.pair.cloud import Cloud
from bitloc.registration.pair.fitting import Pair
from bitloc.registration.pair.prior import Prior
from bitloc.registration.pair.register import register
from bitloc.site.sensor import SensorProfile, View

_CLOSURE = np.diag(np.square([0.03] * 3 + [np.radians(0.1)] * 3))
_DRIFT, _TURN_DRIFT_DEG = 0.03, 0.02  # the most that is believed, for each metre between two visits
_BREAK_M = 1e6
_LEAST_OVERLAP = 0.25
_ENOUGH_POINTS, _WITNESSES = 15_000, 1800


class Visits:
    """A chain's keyframes, by their numbers."""

    def __init__(self, chain: Chain, sensor: SensorProfile):
        self.chain, self.sensor, self.poses = chain, sensor, chain.poses
        self.probes = chain.every(sensor.scale / 5)
        """Keyframes a few metres apart."""
        steps = [(np.linalg.norm(s.T_first_second[:3, 3]), np.trace(s.covariance[:3, :3])) for s in chain.steps]
        followed = np.reshape(steps, (-1, 2)) * (np.diff(chain.parts) == 0)[:, None]
        self._driven, self._unseen = np.vstack([np.zeros(2), followed.cumsum(axis=0)]).T
        self.along = self._driven + _BREAK_M * chain.parts
        """Metres from the start, with the parts far from one another."""

    def views(self, keyframes: np.ndarray) -> list[View]:
        """Straightened, so with no point times."""
        chosen = [self.chain.keyframes[n] for n in keyframes]
        return list(
            thread_map(lambda k: replace(self.sensor.view(k.straighten(k.raw())), times=None), chosen, FEW_THREADS)
        )

    def measure(self, a: int, b: int, guess: np.ndarray | None) -> Edge | None:
        """A closure, if the scans fix it beyond doubt."""
        target, source = self._submap(a), self._submap(b)
        fit = register(source, target, guess)
        fit = register(source, target) if guess is not None and not fit.converged else fit
        if not fit.converged or fit.weak or fit.ambiguous or fit.overlap < _LEAST_OVERLAP:
            return None
        return Edge(a, b, fit.T_target_source, _CLOSURE, True)

    def measure_at(self, poses: np.ndarray, a: int, b: int) -> Edge | None:
        """The same, with a guess from those poses if they put the two close together."""
        guess = invert(poses[a]) @ poses[b]
        return self.measure(a, b, guess if np.linalg.norm(guess[:3, 3]) < self.sensor.scale / 2 else None)

    def conflict(self, a: int, b: int, pose: np.ndarray) -> float:
        """The share of two keyframes' points that lie where the other saw empty space, with the second at that pose."""
        source, target = Cloud.source(self._submap(b)), Cloud.target(self._submap(a))
        local = Prior.of(source, target, invert(self.poses[a]) @ pose, None, None).pose
        return Pair(source, target, local).conflict(local, _WITNESSES)

    def drift(self, a: np.ndarray | int, b: int) -> tuple[np.ndarray, np.ndarray]:
        """The metres and degrees by which odometry can have strayed between two keyframes. The way from one part to
        another may be as long as the drive."""
        same_part = self.chain.parts[a] == self.chain.parts[b]
        metres, unseen = (
            np.where(same_part, abs(sums[b] - sums[a]), sums[-1]) for sums in (self._driven, self._unseen)
        )
        return _DRIFT * metres + 3 * np.sqrt(unseen), _TURN_DRIFT_DEG * metres

    def correction(self, closure: Edge) -> np.ndarray:
        """What moves the second keyframe, and all around it, to where the closure puts it."""
        return self.poses[closure.first] @ closure.T_first_second @ invert(self.poses[closure.second])

    def confirmed(self, closures: list[Edge]) -> list[Edge]:
        """Those that another closure nearby bears out, by way of the short stretches of odometry between the two."""
        if not closures:
            return []
        ends, corrections = np.array([edge[:2] for edge in closures]), np.array(list(map(self.correction, closures)))
        pairs, second = KDTree(self.along[ends]).query_pairs(3 * self.sensor.scale, output_type="ndarray"), ends[:, 1]
        pairs = pairs[second[pairs[:, 0]] != second[pairs[:, 1]]]
        distances, angles = pose_difference(*(corrections[side] @ self.poses[second[pairs[:, 0]]] for side in pairs.T))
        return [closures[n] for n in np.unique(pairs[(distances < 0.3) & (angles < 1.0)])]

    def _submap(self, centre: int) -> np.ndarray:
        """A keyframe's points with, if they are few or its field is narrow, those of its neighbours."""
        keyframes, parts, sensor = self.chain.keyframes, self.chain.parts, self.sensor
        clouds: list[np.ndarray] = []
        for n in (centre + step for step in (0, -1, 1, -2, 2, -4, 4, -6, 6, -9, 9)):
            wanted = sum(map(len, clouds)) < _ENOUGH_POINTS or not sensor.all_round
            if wanted and 0 <= n < len(keyframes) and parts[n] == parts[centre]:
                points = keyframes[n].straighten(keyframes[n].raw()).points
                points = points[np.sort(thin(points, 0.03, sensor.min_range, sensor.max_range, 2 * _ENOUGH_POINTS))]
                clouds.append(transform(invert(self.poses[centre]) @ self.poses[n], points))
        return np.vstack(clouds)
