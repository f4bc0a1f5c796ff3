"""Fusing keyframes into a surface map."""

from dataclasses import replace
from functools import reduce

import numpy as np

from bitloc.geometry.poses import invert, levelling_rotation, make_pose, transform
from bitloc.geometry.scan import Scan
from bitloc.geometry.voxels import thin
from bitloc.jit import core_count, thread_map
from bitloc.mapping.keyframes import Keyframe
from bitloc.mapping.slabs import count_holes, count_voxels, fit_in_slabs
from bitloc.mapping.survey import Survey
from bitloc.registration.fitting import VoxelMeans
from bitloc.registration.rays import count_rays
from bitloc.registration.surface_map import Layer, SurfaceMap
from bitloc.registration.surfels import centroids, traits, with_opacities
from bitloc.site.sensor import SensorProfile, View

MARGIN_M = 20.0
"""Between the local frame's origin and all that is mapped."""
_HOLES = 0.3
_MOST_TALLIES = 30_000_000  # each thread that counts rays has one for every surfel
_SURFELS_PER_KM = 1_150_000
_SMALL_SITE_SURFELS = 450_000


class PosedView:
    """Kept in single precision, since a build holds one for each keyframe."""

    def __init__(self, view: View, T_local_level: np.ndarray):
        self._view, self.T_local_level = _in_precision(view, np.float32), T_local_level

    @classmethod
    def of(cls, scan: Scan, sensor: SensorProfile, T_local_sensor: np.ndarray) -> "PosedView":
        view = sensor.view(scan)
        return cls(view, T_local_sensor @ view.T_level_sensor.T)

    @property
    def view(self) -> View:
        return _in_precision(self._view, np.float64)

    def local_points(self) -> np.ndarray:
        return transform(self.T_local_level, self.view.points)


def _in_precision(view: View, kind: type) -> View:
    return replace(view, points=view.points.astype(kind), times=None if view.times is None else view.times.astype(kind))


def local_frame(keyframes: list[Keyframe], survey: Survey) -> np.ndarray:
    """T_map_local: a frame with z up in which all that the sensor can have seen has small, positive coordinates."""
    rotation = levelling_rotation(survey.up)
    corner = np.min([rotation @ keyframe.pose[:3, 3] for keyframe in keyframes], axis=0)
    return invert(make_pose(rotation, survey.sensor.max_range + MARGIN_M - corner))


class Fusion:
    """Brings keyframes into the local frame, on any thread, and gathers their points."""

    def __init__(self, sensor: SensorProfile, T_map_local: np.ndarray, route_m: float):
        self.sensor, self.T_local_map, self._route_m = sensor, invert(T_map_local), route_m
        self.means = VoxelMeans(max(0.04, sensor.scale / 110))
        self._views: dict[Keyframe, PosedView] = {}

    def prepare(self, keyframe: Keyframe) -> np.ndarray:
        """The points to add. Its view is made too, while the scan is at hand."""
        scan, sensor = keyframe.straighten(keyframe.raw()), self.sensor
        kept = thin(scan.points, self.means.voxel, sensor.min_range, sensor.max_range, 150_000)
        self.view(keyframe, scan)
        return transform(self.T_local_map @ keyframe.pose, scan.points[np.sort(kept)])

    def view(self, keyframe: Keyframe, straightened: Scan | None = None) -> PosedView:
        if keyframe not in self._views:
            scan = keyframe.straighten(keyframe.raw()) if straightened is None else straightened
            self._views[keyframe] = PosedView.of(scan, self.sensor, self.T_local_map @ keyframe.pose)
        return self._views[keyframe]

    def take_means(self) -> tuple[np.ndarray, np.ndarray]:
        """The points gathered and their weights. Their table, the largest thing in a build, is let go."""
        means, self.means = self.means, VoxelMeans(self.means.voxel)
        return means.means()

    def finest_voxel(self, unseen: list[PosedView]) -> float:
        """The smallest voxel that keeps the map within its size, and leaves few holes for unseen views to fall in."""
        points, fresh = self.means.means()[0], [posed.local_points() for posed in unseen]
        voxel = voxel_within(points, 1.75 * self.means.voxel, surfel_budget(self._route_m))
        return without_holes(points, np.vstack([points[:0], *fresh]), voxel, self.sensor.scale / 38)[0]


def without_holes(points: np.ndarray, fresh: np.ndarray, voxel: float, coarsest: float) -> tuple[float, float]:
    """The voxel, grown until few `fresh` points fall where the others leave one empty, and the share that still do."""
    while True:
        holes = count_holes(points, fresh, voxel) / max(len(fresh), 1)
        if holes <= _HOLES or voxel >= coarsest:
            return round(voxel, 3), float(holes)
        voxel *= 1.12


def surfel_budget(route_m: float) -> float:
    return max(_SMALL_SITE_SURFELS, _SURFELS_PER_KM * route_m / 1000)


def voxel_within(points: np.ndarray, voxel: float, budget: float) -> float:
    """The voxel, grown until the points fill no more than `budget` of them."""
    while (count := count_voxels(points, voxel)) > budget:
        voxel *= max(1.03, (count / budget) ** 0.55)
    return voxel


def fit_map(points: np.ndarray, weights: np.ndarray, voxel: float, views: list[PosedView], scale: float) -> SurfaceMap:
    cells, surfels, weights = fit_in_slabs(points, weights, voxel)
    surfels = as_seen(surfels, *ray_counts(Layer.from_cells(cells, surfels, voxel), views))
    lasting = traits(surfels)[2] > 0  # what nearly every ray went through was a passer-by
    return with_coarse(cells[lasting], surfels[lasting], weights[lasting], voxel, scale)


def as_seen(surfels: np.ndarray, ended: np.ndarray, passed: np.ndarray) -> np.ndarray:
    """Each as opaque as its `ray_counts` found it."""
    return with_opacities(surfels, (ended + 1) / (ended + passed + 1))


def with_coarse(cells: np.ndarray, surfels: np.ndarray, weights: np.ndarray, voxel: float, scale: float) -> SurfaceMap:
    step = float(np.clip(scale / 12, 0.3, 1.0))
    coarse_voxel = max(2.5 * voxel, step)
    coarse = fit_in_slabs(centroids(cells, surfels, voxel), np.sqrt(weights), coarse_voxel)
    return SurfaceMap(Layer.from_cells(cells, surfels, voxel), Layer.from_cells(*coarse[:2], coarse_voxel), step)


def ray_counts(layer: Layer, views: list[PosedView]) -> np.ndarray:
    """(2, N): for each surfel, the views' rays that ended on it, and those that went through it."""
    grid, threads = layer.grid, min(core_count(), max(2, _MOST_TALLIES // len(layer.surfels)))

    def tally(first: int) -> np.ndarray:
        counts = np.zeros((len(layer.surfels), 2), np.int32)
        for posed in views[first::threads]:
            count_rays(grid, posed.T_local_level[:3, 3].copy(), posed.local_points(), counts)
        return counts

    return reduce(np.add, thread_map(tally, range(threads))).T
