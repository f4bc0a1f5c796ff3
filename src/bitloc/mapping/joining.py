"""Joining the parts of a drive that odometry could not follow from one to the next.

Nothing is known of how two parts lie, so no limit on drift guards against a look-alike. A join must instead be the only
one that the scans offer.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product

import numpy as np

from bitloc.geometry.poses import invert, pose_difference
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.mapping.chain import Chain
from bitloc.mapping.closures import Visits
from bitloc.mapping.pose_graph import Edge
from bitloc.mapping.rough_map import ELSEWHERE_DEG, ELSEWHERE_M, REACH, RoughMap
from bitloc.progress import Progress, tracked
from bitloc.site.verdict import CLEAR_LEAD

_MOST_SOUGHT, _MOST_VERIFIED, _COMPARED = 100, 6, 5  # scans of a part, so that work grows no faster than a drive
# Traffic is why a visit's own scans conflict. The share is for what a view from elsewhere adds.
_CONFLICT_TIMES, _CONFLICT_SHARE = 2.0, 0.01


def join_parts(visits: Visits, progress: Progress) -> Chain:
    """With the closures that tie parts together, and with those parts moved together."""
    chain = visits.chain
    if not (breaks := np.flatnonzero(np.diff(chain.parts)).tolist()):
        return chain
    for last in tracked(breaks, len(breaks), "Bridging breaks", progress):
        chain = _tied(chain, _across(visits, last))

    visits, groups, larger = Visits(chain, visits.sensor), chain.joined(), list[tuple[np.ndarray, RoughMap]]()
    numbers, sizes = np.unique(groups, return_counts=True)
    parts = [np.flatnonzero(groups == number) for number in numbers[np.argsort(-sizes, kind="stable")]]
    for n in tracked(range(1, len(parts)), len(parts) - 1, "Joining parts", progress) if len(parts) > 1 else ():
        probes = _probes(visits, parts[n - 1])
        if rough := RoughMap.of(visits.views(probes), visits.poses[probes], visits.sensor):
            larger.append((parts[n - 1], rough))
        for closures in _meetings(visits, parts[n], larger):
            chain = _tied(chain, closures)
    return chain


def _tied(chain: Chain, closures: list[Edge]) -> Chain:
    """The part that starts later moves. Parts that are tied already are left to the search for loops."""
    groups, poses = chain.joined(), chain.poses
    if not closures or groups[closures[0].first] == groups[closures[0].second]:
        return chain
    stays, moves, T_stays_moves = closures[0][:3]
    if (groups == groups[moves]).argmax() < (groups == groups[stays]).argmax():
        stays, moves, T_stays_moves = moves, stays, invert(T_stays_moves)
    moved = groups == groups[moves]
    poses[moved] = poses[stays] @ T_stays_moves @ invert(poses[moves]) @ poses[moved]
    return replace(chain.moved_to(poses), closures=(*chain.closures, *closures))


def _across(visits: Visits, last: int) -> list[Edge]:
    """Between the scans either side of a break, since the sensor is most likely still where it was."""
    parts = visits.chain.parts
    before = [a for a in (last, last - 1) if a >= 0 and parts[a] == parts[last]]
    after = [b for b in range(last + 1, min(last + 4, len(parts))) if parts[b] == parts[last + 1]]
    found = thread_map(lambda pair: visits.measure_at(visits.poses, *pair), product(before, after), FEW_THREADS)
    closures = visits.confirmed(list(filter(None, found)))
    return closures if _agree(visits, closures) and _same_things(visits, closures) else []


def _meetings(visits: Visits, part: np.ndarray, others: list[tuple[np.ndarray, RoughMap]]) -> Iterator[list[Edge]]:
    """For each of the others that the part meets beyond doubt, the closures between the two."""
    probes = _probes(visits, part)
    sought = np.unique(np.linspace(0, len(probes) - 1, min(len(probes) // 3 + 2, _MOST_SOUGHT)).astype(int))
    views = visits.views(probes[sought])
    for other, rough in others:
        sightings = list(thread_map(rough.find, views))
        clear = [n for n in np.argsort([-each.lead for each in sightings]) if sightings[n].lead >= CLEAR_LEAD]
        closures = []
        for n in clear[:_MOST_VERIFIED]:
            # Its neighbours are registered too, since a lone closure is never believed.
            at, pose = sought[n], sightings[n].pose
            for b in probes[max(at - 1, 0) : at + 2].tolist():
                moved = pose @ invert(visits.poses[probes[at]]) @ visits.poses[b]
                a = _nearest(visits, other, moved)
                closures.append(visits.measure(a, b, invert(visits.poses[a]) @ moved))
        found = list(filter(None, closures))
        if _agree(visits, found) and _same_things(visits, confirmed := visits.confirmed(found)):
            yield confirmed


def _agree(visits: Visits, closures: list[Edge]) -> bool:
    """Whether they all put one part in the same place in the other, but for the drift of both on the way between."""
    for one, other in combinations(closures, 2):
        pose, (metres, degrees) = visits.poses[other.second], visits.drift(one.second, other.second)
        distance, angle = pose_difference(visits.correction(one) @ pose, visits.correction(other) @ pose)
        if distance > ELSEWHERE_M / 2 + 2 * metres or angle > ELSEWHERE_DEG / 2 + 2 * degrees:
            return False
    return True


def _same_things(visits: Visits, closures: list[Edge]) -> bool:
    """Whether the two visits see through each other's points little more than the first one's own scans do.

    Registration forgives what may have moved. But within one drive, only the parked cars tell one deck from another.
    """
    if not closures:
        return False
    first, second = (_around(visits, keyframe) for keyframe in closures[0][:2])
    poses = visits.correction(closures[0]) @ visits.poses[second]
    nearest = [_nearest(visits, first, pose) for pose in poses]
    chosen = np.argsort(pose_difference(visits.poses[nearest], poses)[0])[:_COMPARED]
    across = [visits.conflict(nearest[n], second[n], poses[n]) for n in chosen]
    own = [visits.conflict(a, b, visits.poses[b]) for a, b in list(zip(first, first[2:], strict=False))[::3]]
    return bool(np.median(across) <= _CONFLICT_TIMES * np.median(own or [0.0]) + _CONFLICT_SHARE)


def _around(visits: Visits, keyframe: int) -> np.ndarray:
    """The probes of its stretch of the drive."""
    return _probes(visits, np.flatnonzero(abs(visits.along - visits.along[keyframe]) <= REACH * visits.sensor.scale))


def _probes(visits: Visits, part: np.ndarray) -> np.ndarray:
    return np.union1d(np.intersect1d(visits.probes, part), part[[0, -1]])


def _nearest(visits: Visits, part: np.ndarray, pose: np.ndarray) -> int:
    """The keyframe that shares most with a scan from there. A narrow sensor must also face the same way."""
    distances, angles = pose_difference(visits.poses[part], pose)
    return int(part[np.argmin(distances / visits.sensor.scale + (not visits.sensor.all_round) * angles / 45)])
