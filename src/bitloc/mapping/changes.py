"""Revising a surface map by a new drive: what is new goes in, and what should have been seen but was not goes out."""

from dataclasses import dataclass

import numpy as np

from bitloc.geometry.poses import transform
from bitloc.geometry.voxels import cell_numbers
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.mapping.keyframes import Keyframe
from bitloc.mapping.slabs import fit_in_slabs
from bitloc.mapping.surfaces import Fusion, as_seen, ray_counts, with_coarse
from bitloc.progress import Progress, tracked
from bitloc.registration.bricks import brick_order
from bitloc.registration.nearest import surfels_under
from bitloc.registration.rays import render
from bitloc.registration.surface_map import Layer, SurfaceMap
from bitloc.registration.surfels import centroids, traits

_RAYS = 3000
_SECTORS, _LEAST_IN_SECTOR = 24, 10
_RELIABLE_RANGE = 0.7  # of the sensor's: further off, a dark surface may give no return
_SEEN_THROUGH = 1.5  # rays that would have ended on a surfel, were it still there
_DEPTHS = 2  # what is gone hides what is gone behind it
# Surfels that no real point came near are gone if the rays cast at them in their block, and the returns that those
# stand for, are this many, and are this share of all that were cast at it. The wide block spans a scan's rings.
_LEAST_RAYS, _LEAST_RETURNS = 2, 10
_UNSEEN_SHARES = ((4.0, 0.7), (12.0, 0.5))  # for a block of so many voxels


@dataclass(frozen=True, eq=False)
class Revision:
    surfaces: SurfaceMap
    added: int
    dropped: int
    """Surfels."""


def revise(
    old: Layer, tolerance: float, fusion: Fusion, keyframes: list[Keyframe], directions: np.ndarray, progress: Progress
) -> Revision:
    """`directions` are the sensor's rays. Surfels that stay are kept bit for bit, so updates do not wear a map down."""
    seen, voxel = np.zeros(len(old.surfels)), old.voxel

    def compare(keyframe: Keyframe) -> tuple[np.ndarray, np.ndarray]:
        points = fusion.prepare(keyframe)
        surfels = surfels_under(old.grid, points, 1.5 * tolerance)
        return surfels[surfels >= 0], points[surfels < 0]

    for surfels, new in tracked(
        thread_map(compare, keyframes, FEW_THREADS), len(keyframes), "Comparing scans", progress
    ):
        np.add.at(seen, surfels, 1.0)
        fusion.means.add(new)
    progress("Revising the map", 0, 1)
    cells, surfels, seen = _merged(old, seen, *fusion.take_means())
    ended, passed = ray_counts(Layer.from_cells(cells, surfels, voxel), [fusion.view(k) for k in keyframes])
    surfels = np.where(np.isnan(seen), as_seen(surfels, ended, passed), surfels)
    opacities = traits(surfels)[2]
    kept = (opacities > 0) & ~((seen == 0) & (opacities * passed >= _SEEN_THROUGH))
    cells, surfels, seen = cells[kept], surfels[kept], seen[kept]
    for depth in range(_DEPTHS):
        layer = Layer.from_cells(cells, surfels, voxel)
        kept = ~_gone(cells, surfels, seen, _expected(layer, fusion, keyframes[depth::_DEPTHS], directions))
        cells, surfels, seen = cells[kept], surfels[kept], seen[kept]
    surfaces = with_coarse(cells, surfels, np.ones(len(cells)), voxel, fusion.sensor.scale)
    added = int(np.isnan(seen).sum())
    progress("Revising the map", 1, 1)
    return Revision(surfaces, added, len(old.surfels) + added - len(cells))


def _merged(old: Layer, seen: np.ndarray, points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Cells, surfels and `seen`, with surfels for the new points, for which it is NaN. Old ones nearby help to give
    them their planes, and keep their own voxel if they were seen."""
    cells = old.cells()
    if not len(points):
        return cells, old.surfels, seen
    known = centroids(cells, old.surfels, old.voxel)
    blocks = cell_numbers(np.vstack([points, known]), 4 * old.voxel)
    nearby = (blocks[len(points) :] <= blocks[: len(points)].max()) & (seen > 0)
    found, fitted, _ = fit_in_slabs(
        np.vstack([points, known[nearby]]), np.append(weights, np.ones(nearby.sum())), old.voxel
    )
    cells = np.vstack([cells[seen > 0], found, cells[seen == 0]])
    surfels = np.concatenate([old.surfels[seen > 0], fitted, old.surfels[seen == 0]])
    seen = np.concatenate([seen[seen > 0], np.full(len(found), np.nan), seen[seen == 0]])
    first = np.flatnonzero(np.diff(np.maximum.accumulate(cell_numbers(cells + 0.5, 1.0)), prepend=-1))
    order = first[brick_order(cells[first])]
    return cells[order], surfels[order], seen[order]


def _expected(layer: Layer, fusion: Fusion, keyframes: list[Keyframe], directions: np.ndarray) -> np.ndarray:
    """For each surfel, how many of the sensor's rays end on it when they are cast at the map from the drive's poses.

    None is cast into a sector in which its scan is blank, since the sensor was covered there or its data was lost.
    """
    grid, sensor, counts = layer.grid, fusion.sensor, np.zeros(len(layer.surfels))

    def ends(keyframe: Keyframe) -> np.ndarray:
        rng, posed = np.random.default_rng(keyframe.index), fusion.view(keyframe)
        rays = directions[rng.integers(len(directions) - _RAYS) :][:_RAYS] @ posed.view.R_level_sensor.T
        rays = rays[np.bincount(_sectors(posed.view.points), minlength=_SECTORS)[_sectors(rays)] >= _LEAST_IN_SECTOR]
        pose, reach = posed.T_local_level, np.full(len(rays), _RELIABLE_RANGE * sensor.max_range)
        ranges = render(grid, pose[:3, 3].copy(), rays @ pose[:3, :3].T, rng.random(len(rays)), reach)
        hit = np.isfinite(ranges) & (ranges > sensor.min_range)
        return surfels_under(grid, transform(pose, rays[hit] * ranges[hit, None]), layer.voxel)

    for surfels in thread_map(ends, keyframes):
        np.add.at(counts, surfels[surfels >= 0], 1.0)
    return counts


def _sectors(points: np.ndarray) -> np.ndarray:
    return np.floor(np.arctan2(points[:, 1], points[:, 0]) * (_SECTORS / (2 * np.pi))).astype(int) % _SECTORS


def _gone(cells: np.ndarray, surfels: np.ndarray, seen: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """`seen` counts real points, and is NaN for a new surfel. Ground is judged apart from what stood on it."""
    level, old, unseen = traits(surfels)[0][:, 2] > 0.9, ~np.isnan(seen), seen == 0
    returns_a_ray = seen[old].sum() / max(expected[seen > 0].sum(), 1)
    gone = unseen.copy()
    for width, share in _UNSEEN_SHARES:
        block = 2 * cell_numbers(cells + 0.5, width) + level
        cast, missed = (np.bincount(block, expected * part)[block] for part in (old, unseen))
        gone &= (missed >= max(_LEAST_RAYS, _LEAST_RETURNS / max(returns_a_ray, 1e-9))) & (missed >= share * cast)
    return gone
