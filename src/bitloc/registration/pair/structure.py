"""A cloud's large planes, and the starting poses that they suggest when there is no guess."""

from itertools import combinations, permutations, product
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import invert, levelling_rotation, make_pose, transform
from bitloc.geometry.voxels import thin
from bitloc.registration import correlation
from bitloc.registration.equations import DISTANCE, NO_MATCH, NORMAL
from bitloc.registration.pair.cloud import Cloud
from bitloc.registration.steps import best_distinct

_PARALLEL = np.cos(np.radians(10))
_MAX_PLANES, _SEEDS = 12, 96
_MAX_WINDOWS = 24  # each way, in the search for a heading


class Planes(NamedTuple):
    """n·x = d, largest first. Each normal faces the side from which the plane was seen."""

    normals: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    """In sampled points."""

    def directions(self, count: int) -> np.ndarray:
        """The numbers of the largest planes that each face another way."""
        repeats = np.triu(self.normals @ self.normals.T > _PARALLEL, 1).any(axis=0)
        return np.flatnonzero(~repeats)[:count]


def find_planes(cloud: Cloud) -> Planes:
    """RANSAC, in which each fitted patch is a ready-made hypothesis."""
    matches = cloud.own_matches()
    flat = matches[DISTANCE] < NO_MATCH
    points, facing = cloud.sample[flat], matches[NORMAL : NORMAL + 3, flat].T.astype(float)
    band, least = max(0.05, 3 * cloud.noise), min(50, max(len(cloud.sample) // 60, 12))
    found: list[tuple] = []
    while len(found) < _MAX_PLANES and len(points) >= least:
        seeds, offsets = facing[:_SEEDS], np.einsum("ij,ij->i", facing[:_SEEDS], points[:_SEEDS])
        on = (abs(seeds @ points.T - offsets[:, None]) < 2 * band) & (abs(seeds @ facing.T) > _PARALLEL)
        members = on[on.sum(axis=1).argmax()]
        for _ in range(2 if members.sum() >= 3 else 0):
            middle = points[members].mean(axis=0)
            normal = np.linalg.eigh(np.cov(points[members].T))[1][:, 0]
            members = members | (abs((points - middle) @ normal) < band) & (abs(facing @ normal) > _PARALLEL)
        if members.sum() < least:
            break
        # A plane through the origin, such as a map's floor, was not seen from there: it faces the other points.
        eye = cloud.sample.mean(axis=0) if abs(normal @ middle) < 2 * band else np.zeros(3)
        normal *= 1 if normal @ (eye - middle) >= 0 else -1
        found.append((*normal, normal @ middle, members.sum()))
        points, facing = points[~members], facing[~members]
    table = np.array(sorted(found, key=lambda plane: -plane[4])).reshape(-1, 5)
    return Planes(table[:, :3], table[:, 3], table[:, 4])


def translation_by_planes(source: Planes, target: Planes, rotation: np.ndarray) -> np.ndarray:
    """Pair each plane with the parallel one at the nearest offset. Directions that no pair fixes stay at zero."""
    if not len(source.sizes) or not len(target.sizes):
        return np.zeros(3)
    gaps = target.offsets - source.offsets[:, None]
    costs = np.where(source.normals @ rotation.T @ target.normals.T > _PARALLEL, abs(gaps), np.inf)
    mine = np.flatnonzero(np.isfinite(costs.min(axis=1)))
    if not len(mine):
        return np.zeros(3)
    theirs, shift = costs[mine].argmin(axis=1), np.zeros(3)
    normals, gaps, weights = target.normals[theirs], gaps[mine, theirs], np.ones(len(mine))
    for _ in range(4):  # a plane that only one cloud saw has been given a wrong partner, and must lose its say
        shift = np.linalg.lstsq(normals * weights[:, None], gaps * weights, rcond=0.1)[0]
        weights = 1 / np.hypot(1, (normals @ shift - gaps) / 0.2)
    return shift


def corner_starts(source: Planes, target: Planes) -> list[np.ndarray]:
    """No turn, and every turn that lays two of the source's planes on two of the target's that meet at their angle."""
    rotations = [np.eye(3)]
    corners = (source.normals[list(pair)] for pair in combinations(source.directions(4), 2))
    for mine in [corner for corner in corners if abs(corner[0] @ corner[1]) < 0.87][:3]:
        for pair in permutations(target.directions(6), 2):
            theirs = target.normals[list(pair)]
            if abs(mine[0] @ mine[1] - theirs[0] @ theirs[1]) < 0.08:
                turn = Rotation.align_vectors(theirs, mine)[0].as_matrix()
                if all(np.trace(turn.T @ known) < 2.99 for known in rotations):
                    rotations.append(turn)
    return [make_pose(turn, translation_by_planes(source, target, turn)) for turn in rotations]


def heading_starts(source: Cloud, mine: Planes, target: Cloud, theirs: Planes, count: int) -> list[np.ndarray]:
    """Stand both clouds on a large plane, and correlate what rises from it over every heading and shift."""
    starts = []
    for base in theirs.directions(2):
        T_level_target, standing = _stand(target.centroids, theirs, base)
        if len(standing) < 16:
            continue
        low, high = np.percentile(standing, (2, 98), axis=0)
        step = max(min(target.extent / 12, 1.25), 0.2, (high - low).max() / (_MAX_WINDOWS * correlation.WINDOW))
        low, high = np.minimum(low, T_level_target[:3, 3]), np.maximum(high, T_level_target[:3, 3])
        standing = standing[((standing > low - step) & (standing < high + step)).all(axis=1)]
        T_field_level = make_pose(np.eye(3), (correlation.WINDOW + 2) * step - low)
        field = correlation.paint_field(transform(T_field_level, standing), np.ones(len(standing)), step)
        stride = (correlation.WINDOW - 1) * step
        spots = np.array(list(product(*(np.arange(low[n], high[n] + stride, stride) for n in (0, 1)), [0.0])))
        windows = T_field_level @ make_pose(np.tile(np.eye(3), (len(spots), 1, 1)), spots)
        for own in mine.directions(2):
            T_level_source, points = _stand(source.sample, mine, own)
            points = points[thin(points * (1, 1, 0.3), step, 0.0, np.inf, len(points))[:192]]
            if len(points) >= 16:
                poses, quality = correlation.search(field, points, windows, correlation.HEADINGS // 2, 1)
                best = best_distinct(poses, quality, 2 * step, 10.0, count, 0.6)
                starts += list(invert(T_field_level @ T_level_target) @ poses[best] @ T_level_source)
    return starts


def off_floor(points: np.ndarray, planes: Planes, base: int = 0) -> np.ndarray:
    """The points that lie on neither one plane nor any parallel to it."""
    if not len(planes.sizes):
        return points
    level = abs(planes.normals @ planes.normals[base]) > _PARALLEL
    heights = abs(points @ planes.normals[level].T - planes.offsets[level]).min(axis=1)
    return points[heights > 0.25 + 0.01 * np.linalg.norm(points, axis=1)]


def _stand(points: np.ndarray, planes: Planes, base: int) -> tuple[np.ndarray, np.ndarray]:
    """The pose that makes one plane the floor, and in that frame the points that rise from it."""
    pose = make_pose(levelling_rotation(planes.normals[base]), np.array([0.0, 0.0, -planes.offsets[base]]))
    return pose, transform(pose, off_floor(points, planes, base))


def layout(planes: Planes) -> tuple[float | None, float | None]:
    """The angle in radians at the largest corner, and the width: the larger side of the smallest cross-section.

    That is the same from anywhere in a passage, which its length and its largest wall are not.
    """
    cosines = planes.normals @ planes.normals.T
    weight = np.sqrt(np.outer(planes.sizes, planes.sizes))
    corners, facing = weight * (abs(cosines) < _PARALLEL), weight * (cosines < -_PARALLEL)
    gaps = -np.add.outer(planes.offsets, planes.offsets)
    angle = float(np.arccos(abs(cosines.flat[corners.argmax()]))) if corners.any() else None
    gaps = np.sort(gaps[np.triu((facing > 0.3 * facing.max(initial=0)) & (gaps > 0.1))])
    return angle, float(gaps[:2][-1]) if len(gaps) else None
