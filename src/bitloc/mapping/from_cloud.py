"""The groundwork for a site, from a map cloud and nothing else."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert, levelling_rotation, make_pose
from bitloc.geometry.scan import Scan
from bitloc.geometry.voxels import cell_numbers, thin
from bitloc.jit import thread_map
from bitloc.mapping.calibrate import measure_fit
from bitloc.mapping.floors import find_up, standing_places, typical_range
from bitloc.mapping.groundwork import Groundwork
from bitloc.mapping.journal import Journal, Record
from bitloc.mapping.keyframes import MAX_EXTENT_M
from bitloc.mapping.sensors import HEIGHT_M, Model, assumed_survey
from bitloc.mapping.slabs import fit_in_slabs
from bitloc.mapping.standing import place_spacing
from bitloc.mapping.surfaces import MARGIN_M, surfel_budget, voxel_within, with_coarse, without_holes
from bitloc.mapping.views import Renderer
from bitloc.progress import Progress
from bitloc.registration.equations import RESIDUAL, TILT
from bitloc.registration.fitting import VoxelMeans
from bitloc.registration.icp import FLAT_TILT, match
from bitloc.registration.surface_map import Layer, SurfaceMap
from bitloc.registration.surfels import centroids, traits, with_opacities
from bitloc.site import layout
from bitloc.site.places import Places

_FINE_M, _COARSE_M, _MANY_MEANS = 0.06, 0.16, 12_000_000
_FEWEST_POINTS = 500
_POINTS_A_SURFEL = 2.2  # with fewer, surfaces have holes
_STREET_WIDTH_M = 25.0  # turns the area of the floors into the route that would have mapped them
# Rendered views fit the map that they come from too well. A real scan sees gaps in it, and things that have moved.
_BEST_REAL_FIT, _REAL_CONFLICT = 0.9, 0.04


class _Shaped(NamedTuple):
    T_map_local: np.ndarray
    surfaces: SurfaceMap
    places: Places
    scale: float
    blur: float
    """The median distance of the cloud's points from its flat surfels."""
    holes: float
    """The share of its surfaces that are mapped so thinly that another point there would meet no surfel."""


def from_cloud(
    chunks: Iterator[np.ndarray], count: int, sensor: Model | Scan | None, journal: Journal, progress: Progress
) -> Groundwork:
    shaped = journal.stage("maps", partial(_shape, chunks, count, progress), _store, _restore)
    surfaces, places, findings = shaped.surfaces, shaped.places, assumed_survey(sensor, shaped.scale)
    places = replace(places, positions=places.positions + findings.up * (findings.sensor.height - HEIGHT_M))
    renderer, chosen = Renderer(surfaces.fine.grid, places, findings), np.linspace(0, len(places.positions) - 1, 60)
    views = list(thread_map(lambda n: renderer.view(int(chosen[n]), np.random.default_rng(n)), range(len(chosen))))
    ideal = measure_fit(surfaces, findings.sensor, [posed for posed in views if len(posed.view.points)])
    calibration = replace(
        ideal,
        tolerance=float(np.clip(3.5 * np.hypot(shaped.blur, 0.013), ideal.tolerance, 0.2)),
        usual_fit=min(ideal.usual_fit, _BEST_REAL_FIT, 1 - shaped.holes),
        usual_conflict=ideal.usual_conflict + _REAL_CONFLICT,
    )
    return Groundwork(shaped.T_map_local, surfaces, surfaces, renderer, calibration, [], [], 0.0)


def _shape(chunks: Iterator[np.ndarray], count: int, progress: Progress) -> _Shaped:
    origin, means, sample = _gather(chunks, count, progress)
    progress("Fitting surfaces", 0, 1)
    (points, weights), finest = means.means(), 1.75 * means.voxel
    del means  # its table is twice the size of the points
    crowd = cell_numbers(points, 10.0)
    among_others = np.bincount(crowd)[crowd] >= 8  # a stray return would stretch the index for nothing
    points, weights = points[among_others], weights[among_others]
    del crowd
    if len(points) < _FEWEST_POINTS:
        raise BitlocError(f"The map has under {_FEWEST_POINTS} points that lie together. Give a whole map, in metres.")
    _check_extent(np.ptp(points, axis=0).max())

    least = voxel_within(points, finest, len(points) / _POINTS_A_SURFEL)
    turn = levelling_rotation(find_up(_rough(points - points.min(axis=0), max(least, 0.4))[0]))
    points = points @ turn.T
    T_local_origin = make_pose(turn, MARGIN_M - points.min(axis=0))
    points += T_local_origin[:3, 3]
    rough, density = _rough(points, max(least, 0.25))
    scale = typical_range(rough, standing_places(rough, density, 2.0))
    places = standing_places(rough, density, place_spacing(scale))

    route_m = len(places.positions) * places.spacing**2 / _STREET_WIDTH_M
    voxel, apart = voxel_within(points, max(least, scale / 63), surfel_budget(route_m)), np.zeros(len(points), bool)
    apart[thin(points, scale / 8, 0.0, np.inf, len(points))[::4]] = True
    voxel, holes = without_holes(points[~apart], points[apart], voxel, scale / 28)
    cells, surfels, weights = fit_in_slabs(points, weights, voxel)
    surfaces = with_coarse(cells, _with_likely_opacities(cells, surfels, weights, voxel), weights, voxel, scale)
    matches = match(surfaces.fine.grid, sample, np.zeros(len(sample)), T_local_origin, np.zeros(0))
    blur = float(np.median(np.append(abs(matches[RESIDUAL, matches[TILT] < FLAT_TILT]), 0.0)))
    progress("Fitting surfaces", 1, 1)
    return _Shaped(make_pose(np.eye(3), origin) @ invert(T_local_origin), surfaces, places, scale, blur, holes)


def _gather(chunks: Iterator[np.ndarray], count: int, progress: Progress) -> tuple[np.ndarray, VoxelMeans, np.ndarray]:
    """An origin within the map and, from there, the means of its voxels and a sample of its points."""
    origin, means, samples, done, far = np.zeros(3), VoxelMeans(_FINE_M), [np.empty((0, 3))], 0, 0
    progress("Reading the map", 0, count)
    for chunk in chunks:
        origin = origin if done else np.median(chunk[:: len(chunk) // 1000 + 1], axis=0)
        points, done = chunk - origin, done + len(chunk)
        if (furthest := max(points.max(), -points.min())) > MAX_EXTENT_M:
            points = points[abs(points).max(axis=1) <= MAX_EXTENT_M]
            far += len(chunk) - len(points)
            _check_extent(furthest if far > count / 1000 else 0.0)
        means.add(points)
        samples.append(points[:: count // 100_000 + 1].copy())
        if means.count > _MANY_MEANS and means.voxel < _COARSE_M:
            finer, means = means, VoxelMeans(_COARSE_M)
            means.add(*finer.means())
            del finer
        progress("Reading the map", min(done, count - 1), count)
    progress("Reading the map", count, count)
    if means.count < _FEWEST_POINTS:
        raise BitlocError(f"The map has under {_FEWEST_POINTS} distinct points. Give a whole map, in metres.")
    return origin, means, np.vstack(samples)


def _check_extent(extent: float) -> None:
    if extent > MAX_EXTENT_M:
        raise BitlocError(
            f"The map spans {extent / 1000:,.0f} km and the limit is {MAX_EXTENT_M / 1000:.0f} km. "
            "Check that it is in metres, and that its tiles share one frame."
        )


def _rough(points: np.ndarray, voxel: float) -> tuple[Layer, np.ndarray]:
    cells, surfels, counts = fit_in_slabs(points, np.ones(len(points)), voxel)
    return Layer.from_cells(cells, _with_likely_opacities(cells, surfels, counts, voxel), voxel), counts


def _with_likely_opacities(cells: np.ndarray, surfels: np.ndarray, weights: np.ndarray, voxel: float) -> np.ndarray:
    """A cloud keeps no rays. But passers-by leave fewer points than what is around them, and foliage is not flat."""
    block = cell_numbers(centroids(cells, surfels, voxel), 16 * voxel)
    usual = np.bincount(block, weights)[block] / np.bincount(block)[block]
    return with_opacities(surfels, (2 * weights / usual).clip(0.15, 1) * np.where(traits(surfels)[1], 1.0, 0.55))


def _store(shaped: _Shaped) -> Record:
    arrays = layout.surface_arrays(shaped.surfaces) | layout.place_arrays(shaped.places)
    return {"scale": shaped.scale, "blur": shaped.blur, "holes": shaped.holes}, arrays | {
        "T_map_local": shaped.T_map_local
    }


def _restore(facts: dict, arrays: dict[str, np.ndarray]) -> _Shaped:
    return _Shaped(arrays["T_map_local"].copy(), layout.surfaces_of(arrays), layout.places_of(arrays), **facts)
