"""Measuring a direction that no plane faces, by what stands out along it: posts, lamps, edges and foliage."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import invert, make_pose, transform
from bitloc.geometry.small import plus, row_at
from bitloc.jit import kernel
from bitloc.registration.diagnosis import are_shifts
from bitloc.registration.equations import DISTANCE, DOUBTFUL_TILT, RESIDUAL, put_match, room_for_matches
from bitloc.registration.pair.cloud import Cloud, PlaneProblem
from bitloc.registration.pair.patches import MATCH_M
from bitloc.registration.pair.sight import exposed, seen_empty
from bitloc.registration.steps import moved, screw_step, twist_in_frame

MIN_POINTS = 6
_POINTS = 384  # each outline has this many matches, repeated if need be: `confirms` is its test, not their number
_TILT = 0.002
_AGREE_M = 0.1
_FEW, _STILL_M = 24, 0.15
_LEAST_SPREAD_M = 2.0  # anything smaller may be one person, who need not have stood still


@dataclass(frozen=True, eq=False)
class Outline:
    """The points of both clouds that one twist exposes."""

    twist: np.ndarray
    """At the origin of the target's frame."""
    source: np.ndarray
    target: np.ndarray
    blind: np.ndarray
    """(k, 3) directions that other outlines answer for."""

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.target)

    @cached_property
    def _normals(self) -> np.ndarray:
        velocities = self.twist[:3] + np.cross(self.twist[3:], self.target)
        velocities -= velocities @ self.blind.T @ self.blind
        return velocities / np.linalg.norm(velocities, axis=1, keepdims=True).clip(1e-9)

    @cached_property
    def _tilts(self) -> np.ndarray:
        """A face across the twist is thin along it. The sides of a thing are deep, and say little."""
        distances, near = self._tree.query(self.target, min(10, len(self.target)))
        depths, close = (
            np.einsum("nki,ni->nk", self.target[near] - self.target[:, None], self._normals),
            distances < 0.3,
        )
        return _TILT + DOUBTFUL_TILT * (depths**2 * close).sum(axis=1) / close.sum(axis=1) / _AGREE_M**2

    def match(self, pose: np.ndarray) -> np.ndarray:
        levers = self.source @ pose[:3, :3].T
        partners = self._tree.query(levers + pose[:3, 3], distance_upper_bound=MATCH_M)[1]
        return _as_matches(levers, pose, partners, self.target, self._normals, self._tilts)

    @cached_property
    def _unit_twist(self) -> np.ndarray:
        """Scaled to move the points a metre."""
        velocities = self.twist[:3] + np.cross(self.twist[3:], self.target)
        return self.twist / np.sqrt(np.square(velocities).sum(axis=1).mean())

    def slid(self, pose: np.ndarray, metres: float) -> np.ndarray:
        return moved(np.eye(4), screw_step(metres * self._unit_twist)) @ pose

    def agreeing(self, pose: np.ndarray) -> np.ndarray:
        """The source's points that have a partner at this pose."""
        matches = self.match(pose)
        return self.source[(abs(matches[RESIDUAL]) < _AGREE_M) & (matches[DISTANCE] < 4 * _AGREE_M)]

    def dispute(self, source: Cloud, target: Cloud, pose: np.ndarray) -> float:
        """The points that lie where the other cloud saw nothing, as a share of those and of the agreeing ones."""
        refuted = seen_empty(target.sight, transform(pose, self.source)).sum()
        refuted += seen_empty(source.sight, transform(invert(pose), self.target[:_POINTS])).sum()
        return float(refuted / (refuted + 2 * len(self.agreeing(pose)) + MIN_POINTS))

    def confirms(self, pose: np.ndarray) -> bool:
        agreeing = self.agreeing(pose)
        if len(agreeing) < max(MIN_POINTS, 0.25 * len(self.source)):
            return False
        # Where a ring grazes a rail, a few points are exposed too, but they travel with the sensor.
        if len(agreeing) < _FEW and are_shifts(self.twist[None])[0] and abs(self.twist[:3] @ pose[:3, 3]) < _STILL_M:
            return False
        # Rain agrees with rain at any pose. A thing must lose its partner when it is slid away.
        by_chance = np.mean([len(self.agreeing(self.slid(pose, metres))) for metres in (-0.4, 0.4)])
        if len(agreeing) - by_chance < 2.4 * np.sqrt(len(agreeing) + by_chance):
            return False
        return bool(np.linalg.norm(np.subtract(*np.percentile(agreeing, (97, 3), axis=0))) > _LEAST_SPREAD_M)

    def uncertainty(self, pose: np.ndarray) -> np.ndarray:
        """A 6×6 covariance: a thing's outline changes with the viewpoint, and a few points find it only roughly."""
        twist = twist_in_frame(self._unit_twist, make_pose(np.eye(3), -pose[:3, 3]))
        return np.outer(twist, twist) * (0.005**2 + 0.08**2 / max(len(self.agreeing(pose)), 1))


class OutlinedProblem:
    """Planes and outlines together. Every point is always used."""

    noisiest_tilt = np.inf

    def __init__(self, planes: PlaneProblem, outlines: list[Outline]):
        self.planes, self.outlines = planes, outlines
        self.phases = np.zeros(len(planes.points) + _POINTS * len(outlines))

    def match(self, pose: np.ndarray, motion: np.ndarray, count: int) -> np.ndarray:
        parts = [line.match(pose).take(np.arange(_POINTS), axis=1, mode="wrap") for line in self.outlines]
        return np.hstack([self.planes.match(pose, motion, len(self.planes.points)), *parts])


def find_outlines(source: Cloud, target: Cloud, pose: np.ndarray, twists: np.ndarray) -> list[Outline]:
    """For twists at the source's sensor, the outlines of those that expose enough of both clouds."""
    twists = twist_in_frame(twists, make_pose(pose[:3, :3].T, np.zeros(3)))
    shifts, turns = twists[are_shifts(twists)], twists[~are_shifts(twists)]
    shifts /= np.linalg.norm(shifts[:, :3], axis=1, keepdims=True)
    if len(shifts) > 1:  # these span whatever a turn would add
        shifts, turns = _along_structure(source, shifts), turns[:0]
    outlines, along = [], shifts[:, :3] @ pose[:3, :3].T
    for n, twist in enumerate([*shifts, *turns]):
        if len(mine := _standing_out(source, twist)) >= MIN_POINTS:
            in_target = twist_in_frame(twist, pose)
            if len(theirs := _standing_out(target, in_target)) >= MIN_POINTS:
                outlines.append(Outline(in_target, mine[:_POINTS], theirs, along[:0] if n < len(along) else along))
    return outlines


def _standing_out(cloud: Cloud, twist: np.ndarray) -> np.ndarray:
    """Exposed points that have company. Rain and dust are exposed too, but alone."""
    points = cloud.returns[exposed(cloud.sight, cloud.returns, twist)]
    if len(points) < MIN_POINTS:
        return points[:0]
    gaps = KDTree(points).query(points, [3])[0][:, 0]
    return points[gaps < max(0.25, 1.5 * cloud.spacing) + 0.02 * np.linalg.norm(points, axis=1)]


def _along_structure(cloud: Cloud, shifts: np.ndarray) -> np.ndarray:
    """The same translations on other axes, the first along whatever runs through the scene, as a rail does.

    A rail is exposed along every direction but its own, so only these axes can show that it does not fix that one.
    """
    points = np.vstack([_standing_out(cloud, twist) for twist in shifts]) @ shifts[:, :3].T
    if len(points) < MIN_POINTS:
        return shifts[:0]
    return np.linalg.eigh(np.cov(points.T))[1].T[::-1] @ shifts


@kernel
def _as_matches(
    levers: np.ndarray, pose: np.ndarray, partners: np.ndarray,
    targets: np.ndarray, normals: np.ndarray, tilts: np.ndarray,
) -> np.ndarray:  # fmt: skip
    matches = room_for_matches(len(levers))
    for p in range(len(levers)):
        at, lever = min(partners[p], len(targets) - 1), row_at(levers, p, 0)
        away = plus(plus(lever, (pose[0, 3], pose[1, 3], pose[2, 3]), 1.0), row_at(targets, at, 0), -1.0)
        put_match(matches, p, lever, row_at(normals, at, 0), away, tilts[at], p, partners[p] == at)
    return matches
