"""Finding where a drive comes back to a place, and bending its odometry to agree."""

from functools import partial

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import invert, pose_difference, transform
from bitloc.geometry.voxels import thin
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.mapping.chain import Chain
from bitloc.mapping.keyframes import Keyframe
from bitloc.mapping.pose_graph import Edge, optimize
from bitloc.mapping.survey import survey
from bitloc.progress import Progress, tracked
from bitloc.registration.pair.register import register
from bitloc.site.sensor import SensorProfile

_CLOSURE = np.diag(np.square([0.03] * 3 + [np.radians(0.1)] * 3))
_DRIFT, _TURN_DRIFT_DEG = 0.03, 0.02  # the most that is believed, for each metre between two visits
_LEAST_OVERLAP = 0.25
_SUBMAP_POINTS = 30_000
_ROUNDS = 3


def close_loops(chain: Chain, progress: Progress) -> Chain:
    """Each round looks for closures with the poses that the last one left."""
    keyframes, sensor = chain.keyframes, survey(chain.keyframes).sensor
    odometry = poses = chain.poses
    along = np.append(0, np.cumsum([np.linalg.norm(step.T_first_second[:3, 3]) for step in chain.steps]))
    unseen = np.append(0, np.cumsum([np.trace(step.covariance[:3, :3]) for step in chain.steps]))
    probes = np.unique(along // (sensor.scale / 5), return_index=True)[1]
    looks = np.array(list(thread_map(lambda n: _look(keyframes[n], sensor), probes, FEW_THREADS)))

    def slack(a: np.ndarray | int, b: int) -> np.ndarray:
        """How far odometry can have strayed between two keyframes."""
        return _DRIFT * (along[b] - along[a]) + 3 * np.sqrt(unseen[b] - unseen[a])

    def attempt(pair: tuple[int, int], poses: np.ndarray) -> Edge | None:
        a, b = pair
        found = _registered(keyframes, a, b, invert(poses[a]) @ poses[b], sensor)
        distance, angle = pose_difference(found, invert(odometry[a]) @ odometry[b]) if found is not None else (np.inf, 0)
        plausible = distance < 0.3 + slack(a, b) and angle < 3 + _TURN_DRIFT_DEG * (along[b] - along[a])
        return Edge(a, b, found, _CLOSURE, True) if found is not None and plausible else None

    closures: list[Edge] = []
    tried: set[tuple[int, int]] = set()
    for round_ in range(_ROUNDS):
        closed, tree, pairs = {edge.second for edge in closures}, KDTree(poses[probes, :3, 3] * (1, 1, 2)), []
        usual = np.median(np.linalg.norm(np.diff(looks, axis=0), axis=1)) if len(looks) > 1 else 0.0
        for n, b in enumerate(probes.tolist()):
            reach = sensor.scale / 2 + (slack(0, b) if round_ == 0 else 0)
            near = np.array(tree.query_ball_point(tree.data[n], reach), int)
            distances = np.linalg.norm(tree.data[near] - tree.data[n], axis=1)
            earlier = along[b] - along[probes[near]] > 2 * sensor.scale + 2 * distances
            near, distances = near[earlier], distances[earlier]
            if b in closed or not len(near):
                continue
            # Where drift may have parted two visits, how they look decides which to try.
            unlike = np.linalg.norm(looks[near] - looks[n], axis=1) + np.where(distances > slack(probes[near], b), np.inf, 0)
            chosen = [near[distances.argmin()]] * bool(distances.min() < sensor.scale / 2)
            chosen += [near[unlike.argmin()]] * bool(round_ == 0 and unlike.min() < 1.3 * usual)
            pairs += sorted({(int(probes[m]), b) for m in chosen} - tried)
        tried.update(pairs)
        attempts = thread_map(partial(attempt, poses=poses), pairs, FEW_THREADS)
        fresh = [edge for edge in tracked(attempts, len(pairs), "Closing loops", progress) if edge] if pairs else []
        closures += fresh
        if not fresh or not (confirmed := _confirmed(closures, odometry, along, sensor.scale)):
            break
        before, poses = poses, optimize(poses, [*chain.steps, *confirmed])[0]
        if pose_difference(before, poses)[0].max() < 0.5:
            break
    return chain.moved_to(poses)


def _look(keyframe: Keyframe, sensor: SensorProfile) -> np.ndarray:
    """A unit vector that does not depend on the heading: how much stands at each range and height."""
    view = sensor.view(keyframe.raw())
    reach, height = np.hypot(*view.points[:, :2].T), view.points[:, 2] + view.height
    counts = np.histogram2d(reach, height, (sensor.scale * np.geomspace(0.2, 4, 13), sensor.scale * np.geomspace(0.03, 1, 5)))[0]
    return np.sqrt(counts.ravel() / max(counts.sum(), 1))


def _registered(keyframes: list[Keyframe], a: int, b: int, guess: np.ndarray, sensor: SensorProfile) -> np.ndarray | None:
    """T_a_b, if the scans fix it beyond doubt."""
    target, source = (_submap(keyframes, n, sensor) for n in (a, b))
    fit = register(source, target, guess)
    if not fit.converged:
        fit = register(source, target)
    sound = fit.converged and not fit.weak and not fit.ambiguous and fit.overlap >= _LEAST_OVERLAP
    return fit.T_target_source if sound else None


def _submap(keyframes: list[Keyframe], centre: int, sensor: SensorProfile) -> np.ndarray:
    """A keyframe's points with, if they are few or its field is narrow, those of its neighbours."""
    clouds: list[np.ndarray] = []
    for n in (centre + step for step in (0, -1, 1, -2, 2, -4, 4, -6, 6, -9, 9)):
        if 0 <= n < len(keyframes) and (sum(map(len, clouds)) < _SUBMAP_POINTS / 2 or not sensor.all_round):
            points = keyframes[n].straighten(keyframes[n].raw()).points
            points = points[np.sort(thin(points, 0.03, sensor.min_range, sensor.max_range, _SUBMAP_POINTS))]
            clouds.append(transform(invert(keyframes[centre].pose) @ keyframes[n].pose, points))
    return np.vstack(clouds)


def _confirmed(closures: list[Edge], odometry: np.ndarray, along: np.ndarray, scale: float) -> list[Edge]:
    """Those that another closure nearby bears out, by way of the short stretches of odometry between the two."""
    first, second, measured = (np.array(column) for column in list(zip(*closures, strict=True))[:3])
    corrections = odometry[first] @ measured @ invert(odometry[second])
    pairs = KDTree(np.column_stack([along[first], along[second]])).query_pairs(3 * scale, output_type="ndarray")
    pairs = pairs[second[pairs[:, 0]] != second[pairs[:, 1]]]
    distances, angles = pose_difference(*(corrections[ends] @ odometry[second[pairs[:, 0]]] for ends in pairs.T))
    return [closures[n] for n in np.unique(pairs[(distances < 0.3) & (angles < 1.0)])]
