"""Fusing keyframes into a surface map."""

from dataclasses import dataclass

import numpy as np

from bitloc.geometry.poses import invert, levelling_rotation, make_pose, transform
from bitloc.geometry.voxels import thin
from bitloc.jit import core_count, thread_map
from bitloc.mapping.keyframes import Keyframe
from bitloc.mapping.survey import Survey
from bitloc.registration.fitting import VoxelMeans, fit_surfels
from bitloc.registration.rays import count_rays
from bitloc.registration.surface_map import Layer, SurfaceMap
from bitloc.registration.surfels import OPACITY, OPAQUE, centroids
from bitloc.site.sensor import SensorProfile, View
from bitloc.site.verdict import MIN_POINTS

_HOLES = 0.3
_SURFELS_PER_KM = 1_150_000
_SMALL_SITE_SURFELS = 450_000


@dataclass(frozen=True, eq=False)
class PosedView:
    view: View
    T_local_level: np.ndarray


def local_frame(keyframes: list[Keyframe], survey: Survey) -> np.ndarray:
    """T_map_local: a frame with z up in which all that the sensor can have seen has small, positive coordinates."""
    rotation = levelling_rotation(survey.up)
    corner = np.min([rotation @ keyframe.pose[:3, 3] for keyframe in keyframes], axis=0) - survey.sensor.max_range - 20
    return invert(make_pose(rotation, -corner))


class Fusion:
    """Takes keyframes one by one, and gives the map of those so far at any time."""

    def __init__(self, sensor: SensorProfile, T_map_local: np.ndarray, route_length: float):
        self.sensor, self.T_local_map = sensor, invert(T_map_local)
        self.views: list[PosedView] = []
        self._means = VoxelMeans(max(0.04, sensor.scale / 110))
        self._budget = max(_SMALL_SITE_SURFELS, _SURFELS_PER_KM * route_length / 1000)

    def prepare(self, keyframe: Keyframe) -> tuple[np.ndarray, PosedView]:
        """The part of adding a keyframe that threads may share: its points in the local frame, and its view."""
        scan, pose, sensor = keyframe.straighten(keyframe.raw()), self.T_local_map @ keyframe.pose, self.sensor
        kept = thin(scan.points, self._means.voxel, sensor.min_range, sensor.max_range, 150_000)
        view = sensor.view(scan)
        return transform(pose, scan.points[np.sort(kept)]), PosedView(view, pose @ view.T_level_sensor.T)

    def add(self, points: np.ndarray, view: PosedView) -> None:
        self._means.add(points)
        if len(view.view.points) >= MIN_POINTS:
            self.views.append(view)

    def finest_voxel(self, unseen: list[PosedView]) -> float:
        """The smallest voxel that keeps the map within its size, and leaves few holes for unseen views to fall in."""
        points, _ = self._means.means()
        voxel = 1.75 * self._means.voxel
        while (count := len(thin(points, voxel, 0.0, np.inf, len(points)))) > self._budget:
            voxel *= max(1.03, (count / self._budget) ** 0.55)
        fresh = [transform(posed.T_local_level, posed.view.points) for posed in unseen]
        both = np.vstack([points, *fresh])
        while voxel < self.sensor.scale / 38:
            # Thinning keeps the first point of each voxel, so a fresh point survives only where the map has none.
            kept = thin(both, voxel, 0.0, np.inf, len(both))
            if (kept >= len(points)).sum() <= _HOLES * sum(map(len, fresh)):
                break
            voxel *= 1.12
        return round(voxel, 3)

    def surface_map(self, voxel: float) -> SurfaceMap:
        points, weights = self._means.means()
        cells, surfels, weights = fit_surfels(points, weights, voxel)
        surfels[:, OPACITY] = np.rint(OPAQUE * self._opacities(Layer.from_cells(cells, surfels, voxel)))
        lasting = surfels[:, OPACITY] > 0  # what nearly every ray went through was a passer-by
        cells, surfels, weights = cells[lasting], surfels[lasting], weights[lasting]
        step = float(np.clip(self.sensor.scale / 12, 0.3, 1.0))
        coarse_voxel = max(2.5 * voxel, step)
        coarse = fit_surfels(centroids(cells, surfels, voxel), np.sqrt(weights), coarse_voxel)
        return SurfaceMap(Layer.from_cells(cells, surfels, voxel), Layer.from_cells(*coarse[:2], coarse_voxel), step)

    def _opacities(self, layer: Layer) -> np.ndarray:
        grid, threads = layer.grid, core_count()

        def tally(first: int) -> np.ndarray:
            counts = np.zeros((len(layer.surfels), 2), np.int32)
            for posed in self.views[first::threads]:
                pose = posed.T_local_level
                count_rays(grid, pose[:3, 3].copy(), transform(pose, posed.view.points), counts)
            return counts

        ended, passed = np.sum(list(thread_map(tally, range(threads))), axis=0).T
        return (ended + 1) / (ended + passed + 1)
