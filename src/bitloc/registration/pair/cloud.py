"""A cloud made ready for registration, and the problem of laying one such on another."""

import math
from copy import copy
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import make_pose, transform
from bitloc.geometry.voxels import thin
from bitloc.registration.diagnosis import LEAST_TILT
from bitloc.registration.equations import TILT
from bitloc.registration.pair.cells import centroids, make_cells
from bitloc.registration.pair.patches import (
    LEAST_ROUGH_TILT,
    MATCH_M,
    match_patches,
    new_cache,
    new_memory,
    range_noise,
)
from bitloc.registration.pair.sight import Sight, look

SAMPLE_POINTS = 3000
_SOURCE_POINTS, _MAP_POINTS = 24_000, 300_000
_RAYS, _RETURNS, _OUTLINE_REACH_M = 140_000, 30_000, 60.0
_VOXEL_M, _CRAMPED_VOXEL_M, _CRAMPED_M = 0.2, 0.1, 1.5


class Cloud:
    """Works in a local frame: the cloud's own if its origin can be a sensor's, else one moved to its middle."""

    def __init__(self, points: np.ndarray, look_at: int, cells_a_point: float = 0.5):
        self.raw = points
        self.centre, self.extent = _whereabouts(points)
        voxel = _VOXEL_M if self.extent > _CRAMPED_M else _CRAMPED_VOXEL_M
        self.cells = make_cells(points, tuple(self.centre.tolist()), voxel, look_at, cells_a_point)

    @classmethod
    def source(cls, points: np.ndarray) -> "Cloud":
        """Only a sample of it will be used, for which part of a scan is enough. A map needs all its points."""
        return cls(points, _SOURCE_POINTS if len(points) < _MAP_POINTS else len(points))

    @classmethod
    def target(cls, points: np.ndarray) -> "Cloud":
        return cls(points, len(points))

    @classmethod
    def thinned(cls, points: np.ndarray) -> "Cloud":
        """A target with few points in each cell."""
        return cls(points, len(points), 1.5)

    @cached_property
    def T_cloud_local(self) -> np.ndarray:
        return make_pose(np.eye(3), self.centre)

    @cached_property
    def noise(self) -> float:
        return range_noise(self.cells)

    @cached_property
    def cache(self) -> tuple[np.ndarray, np.ndarray]:
        return new_cache()

    @cached_property
    def sight(self) -> Sight:
        """From the local origin."""
        return Sight(*look(self.raw, tuple(self.centre.tolist()), _RAYS), self.noise)

    @cached_property
    def returns(self) -> np.ndarray:
        """Measured points, evenly thinned. A centroid in a corner lies in the air, and these never do."""
        points = self.raw[thin(self.raw, 1e-3, 1e-9, 1e12, _RAYS)] - self.centre if self.centre.any() else self.raw
        return points.take(thin(points, 0.4 * self.cells.voxel, 0.3, _OUTLINE_REACH_M, _RAYS)[:_RETURNS], axis=0)

    @cached_property
    def centroids(self) -> np.ndarray:
        return centroids(self.cells.sums, self.cells.finest)

    @cached_property
    def sample(self) -> np.ndarray:
        return self._sample_of(self.centroids)

    def own_matches(self, count: int = SAMPLE_POINTS) -> np.ndarray:
        return PlaneProblem(self.sample, self).match(np.eye(4), np.zeros(0), min(count, len(self.sample)))

    @cached_property
    def spacing(self) -> float:
        """Between neighbouring returns near the sensor: the voxel size, if the scan was saved thinned."""
        if len(self.returns) >= 8000:
            return 0.1
        tree = KDTree(self.returns, balanced_tree=False, compact_nodes=False)
        return float(np.median(tree.query(self.returns[:: len(self.returns) // 200 + 1], [3])[0]))

    def sample_within(self, other: "Cloud", T_other_self: np.ndarray) -> np.ndarray:
        """A sample of the part that a much smaller cloud covers."""
        if self.extent < 3 * other.extent and len(self.raw) < _MAP_POINTS:
            return self.sample
        placed = transform(T_other_self, self.centroids)
        low, high = np.percentile(other.centroids, (1, 99), axis=0)
        return self._sample_of(self.centroids[((placed > low - MATCH_M) & (placed < high + MATCH_M)).all(axis=1)])

    def _sample_of(self, points: np.ndarray) -> np.ndarray:
        """In scattered order, on voxels that are as wide as the density asks."""
        voxel = min(self.cells.voxel * math.sqrt(max(len(points) / SAMPLE_POINTS, 1.0)), 0.5)
        return points.take(thin(points, voxel, 0.0, np.inf, len(points))[:SAMPLE_POINTS], axis=0)


class PlaneProblem:
    """Source points against the planes of a target cloud."""

    noisiest_tilt = np.inf

    def __init__(self, points: np.ndarray, target: Cloud, phases: np.ndarray | None = None):
        self.points, self.target, self.phases = (
            points,
            target,
            np.zeros(len(points)) if phases is None else phases[: len(points)],
        )
        self._memory, self._most_tilt, self._caution = new_memory(len(points)), np.inf, 1.0

    def without_rough(self, caution: float) -> "PlaneProblem":
        """With the normals taken as `caution` times as noisy."""
        flat = copy(self)
        flat._most_tilt, flat._caution = LEAST_ROUGH_TILT, caution
        return flat

    def match(self, pose: np.ndarray, motion: np.ndarray, count: int) -> np.ndarray:
        target = self.target
        matches = match_patches(
            target.cells,
            target.noise,
            target.cache,
            self._memory,
            self.points[:count],
            self.phases,
            pose,
            motion,
            self._most_tilt,
        )
        if self._caution != 1:
            matches[TILT] = self._caution * (matches[TILT] + LEAST_TILT) - LEAST_TILT
        return matches


def _whereabouts(points: np.ndarray) -> tuple[np.ndarray, float]:
    """The local frame's origin, and the median distance of the points from their middle."""
    some = points[thin(points, 1e-3, 1e-9, 1e12, 255)]
    if not len(some):
        return np.zeros(3), 0.0
    half = len(some) // 2
    middle = np.partition(some, half, axis=0)[half]
    extent = math.sqrt(np.partition(np.square(some - middle).sum(axis=1), half)[half])
    return middle if math.hypot(*middle.tolist()) > 20 + 5 * extent else np.zeros(3), extent
