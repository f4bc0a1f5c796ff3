"""Reading a bare map: which way is up, where a sensor could stand, and how far it would see from there."""

import math

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from bitloc.errors import BitlocError
from bitloc.geometry.poses import levelling_rotation
from bitloc.geometry.voxels import cell_numbers, thin
from bitloc.mapping.sensors import HEIGHT_M, Model, rays
from bitloc.registration.rays import clearances, render
from bitloc.registration.surface_map import Layer
from bitloc.registration.surfels import traits
from bitloc.site.places import Places

_LEVEL = math.cos(math.radians(25))
_HEADROOM_M = 1.0
_WELL_MAPPED = 0.3  # of the points that the better floors have
_SMALLEST_FLOOR_M2 = 14.0  # a van's roof is less
_OUTLOOK = Model(1, 15)


def find_up(layer: Layer) -> np.ndarray:
    """The side of the floors on which things stand. Indoors that is nearly as true of ceilings and walls, so +z
    loses only to far better evidence."""
    points, (normals, flat, _) = layer.points(), traits(layer.surfels)
    chosen = thin(points, 0.5, 0.0, np.inf, 1_000_000)
    points, normals, flat = points[chosen], normals[chosen], flat[chosen]
    sides, areas = [], []
    for axis in np.eye(3):
        for width in (0.7, 0.8, 0.9, 0.95):
            along = normals @ axis
            axis = (along * (abs(along) > width) * flat) @ normals + 1e-9 * axis
            axis /= np.linalg.norm(axis)
        for side in (axis, -axis):
            sides.append(side)
            areas.append(_floor_areas(points, flat & (abs(normals @ side) > _LEVEL), side))
    floors, furnished = (np.array(areas).T + 1) * np.where(np.array(sides)[:, 2] > 0.7, 4, 1)
    first = int(floors.argmax()) & ~1
    up = sides[first + int(furnished[first : first + 2].argmax())]
    return np.array([0.0, 0.0, np.sign(up[2])]) if abs(up[2]) > math.cos(math.radians(4)) else up


def _floor_areas(points: np.ndarray, level: np.ndarray, up: np.ndarray) -> tuple[int, int]:
    """The level points that lie lowest in their column, and those of them with something standing there too."""
    turned = points @ levelling_rotation(up).T
    column = cell_numbers(turned * (1, 1, 0), 4.0)
    low, high = np.full(column.max() + 1, np.inf), np.full(column.max() + 1, -np.inf)
    np.minimum.at(low, column, turned[:, 2])
    np.maximum.at(high, column, turned[:, 2])
    floor = level & (turned[:, 2] < low[column] + 0.8)
    return int(floor.sum()), int((floor & ((high - low)[column] > 1.5)).sum())


def standing_places(layer: Layer, density: np.ndarray, spacing: float) -> Places:
    """On floors that have headroom, are well mapped, join up, and look out on something. `density` is each surfel's
    number of points, once thinned."""
    points, (normals, _, _) = layer.points(), traits(layer.surfels)
    floor = np.flatnonzero(normals[:, 2] > _LEVEL)
    above, upwards = points[floor] + (0, 0, 1.2 * layer.voxel), np.tile([0.0, 0.0, 1.0], (len(floor), 1))
    floor = floor[np.isinf(clearances(layer.grid, above, upwards, np.full(len(floor), _HEADROOM_M)))]
    if not len(floor):
        raise BitlocError("The map has no floor for a sensor to stand on. Give a whole map in metres, with its ground.")

    column = cell_numbers(points[floor] * (1, 1, 0), spacing)
    order = np.lexsort((points[floor, 2], column))
    floor, column = floor[order], column[order]
    starts = np.flatnonzero((np.diff(column, prepend=-1) != 0) | (np.diff(points[floor, 2], prepend=0) > 0.5))
    weights = np.add.reduceat(density[floor], starts)
    positions, ups = (
        np.add.reduceat(v[floor] * density[floor, None], starts) / weights[:, None] for v in (points, normals)
    )
    areas = np.diff(starts, append=len(floor)) * layer.voxel**2
    mapped = weights >= _WELL_MAPPED * np.percentile(weights[areas >= min(0.5 * spacing**2, areas.max())], 80)
    positions, ups = positions[mapped] + (0, 0, HEIGHT_M), ups[mapped]

    tree = KDTree(positions * (1, 1, 2.5))
    pairs = tree.query_pairs(1.6 * spacing, output_type="ndarray")
    part = connected_components(coo_array((np.ones(len(pairs)), pairs.T), (len(positions),) * 2), directed=False)[1]
    sizes = np.bincount(part)
    # The top of a roof or of a ceiling is a floor too, but sees only sky.
    outlook = np.bincount(part, np.isfinite(_ranges(layer, positions, _OUTLOOK, 24)).mean(axis=1)) / sizes
    large = sizes >= min(_SMALLEST_FLOOR_M2 / spacing**2, sizes.max())
    kept = (large & (outlook >= 0.2 * outlook[large & (sizes >= 0.1 * sizes.max())].max()))[part]
    slopes = ups[tree.query(tree.data[kept], range(1, min(13, len(ups)) + 1))[1]].mean(axis=1)
    return Places.grouped(positions[kept], slopes, spacing)


def typical_range(layer: Layer, places: Places) -> float:
    """A sensor profile's `scale`: the median range in scans thinned as a survey thins them."""
    directions, pooled = rays(Model(-20, 15), 6000, np.random.default_rng(0)), [np.array([2.0])]
    for position in places.positions[:: len(places.positions) // 48 + 1]:
        ranges = render(layer.grid, position, directions, np.full(6000, 0.5), np.full(6000, 80.0))
        pooled.append(ranges[thin(directions * ranges.clip(max=1e3)[:, None], 0.25, 0.3, 100.0, 6000)])
    return float(np.clip(np.median(np.concatenate(pooled)), 2.0, 25.0))


def _ranges(layer: Layer, positions: np.ndarray, model: Model, count: int) -> np.ndarray:
    directions = rays(model, count * len(positions), np.random.default_rng(0))
    return clearances(layer.grid, positions.repeat(count, 0), directions, np.full(len(directions), 60.0)).reshape(
        -1, count
    )
