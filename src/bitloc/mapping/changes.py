"""Revising a surface map by a new drive: what is new goes in, and what should have been seen but was not goes out."""

from dataclasses import dataclass

import numpy as np

from bitloc.geometry.poses import transform
from bitloc.geometry.voxels import cell_numbers
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.mapping.keyframes import Keyframe
from bitloc.mapping.surfaces import Fusion, lasting_surfels, with_coarse
from bitloc.progress import Progress, tracked
from bitloc.registration.bricks import brick_order
from bitloc.registration.rays import render
from bitloc.registration.surface_map import Layer, SurfaceMap
from bitloc.registration.surfels import centroids, surfels_under, traits

_RAYS = 3000
_RELIABLE_RANGE = 0.7  # of the sensor's: further off, a dark surface may give no return
_DEPTHS = 2  # what is gone hides what is gone behind it
# A block of surfels is gone when the rays cast at it, and the returns that those stand for, are this many, and
# this share of them met surfels that no real point came near.
_LEAST_RAYS, _LEAST_RETURNS, _UNSEEN_SHARE = 2, 10, 0.7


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
    old_cells = old.cells()
    new_cells, new_surfels = _new_surfels(old, old_cells, fusion, keyframes)
    cells, surfels = np.vstack([old_cells, new_cells]), np.append(old.surfels, new_surfels)
    order = brick_order(cells)
    cells, surfels, seen = cells[order], surfels[order], np.append(seen, np.full(len(new_cells), np.nan))[order]
    for depth in range(_DEPTHS):
        layer = Layer.from_cells(cells, surfels, voxel)
        kept = ~_gone(cells, surfels, seen, _expected(layer, fusion, keyframes[depth::_DEPTHS], directions))
        cells, surfels, seen = cells[kept], surfels[kept], seen[kept]
    surfaces, added = (
        with_coarse(cells, surfels, np.ones(len(cells)), voxel, fusion.sensor.scale),
        int(np.isnan(seen).sum()),
    )
    progress("Revising the map", 1, 1)
    return Revision(surfaces, added, len(old_cells) + added - len(cells))


def _new_surfels(
    old: Layer, cells: np.ndarray, fusion: Fusion, keyframes: list[Keyframe]
) -> tuple[np.ndarray, np.ndarray]:
    """In the voxels that were empty. Old surfels nearby help to give them their planes."""
    (points, weights), known = fusion.means.means(), centroids(cells, old.surfels, old.voxel)
    if not len(points):
        return cells[:0], old.surfels[:0]
    blocks = cell_numbers(np.vstack([points, known]), 4 * old.voxel)
    nearby = blocks[len(points) :] <= blocks[: len(points)].max()
    points, weights = np.vstack([points, known[nearby]]), np.append(weights, np.ones(nearby.sum()))
    found, surfels, weights = lasting_surfels(points, weights, old.voxel, [fusion.view(k) for k in keyframes])
    fresh = cell_numbers(np.vstack([cells[nearby], found]) + 0.5, 1.0)[nearby.sum() :] >= nearby.sum()
    return found[fresh], surfels[fresh]


def _expected(layer: Layer, fusion: Fusion, keyframes: list[Keyframe], directions: np.ndarray) -> np.ndarray:
    """For each surfel, how many of the sensor's rays end on it when they are cast at the map from the drive's poses."""
    grid, reach, counts = (
        layer.grid,
        np.full(_RAYS, _RELIABLE_RANGE * fusion.sensor.max_range),
        np.zeros(len(layer.surfels)),
    )

    def ends(keyframe: Keyframe) -> np.ndarray:
        rng, pose = np.random.default_rng(keyframe.index), fusion.T_local_map @ keyframe.pose
        rays = directions[rng.integers(len(directions) - _RAYS) :][:_RAYS]
        ranges = render(grid, pose[:3, 3].copy(), rays @ pose[:3, :3].T, rng.random(_RAYS), reach)
        hit = np.isfinite(ranges) & (ranges > fusion.sensor.min_range)
        return surfels_under(grid, transform(pose, rays[hit] * ranges[hit, None]), layer.voxel)

    for surfels in thread_map(ends, keyframes):
        np.add.at(counts, surfels[surfels >= 0], 1.0)
    return counts


def _gone(cells: np.ndarray, surfels: np.ndarray, seen: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """`seen` counts real points, and is NaN for a new surfel. Ground is judged apart from what stood on it."""
    block = 2 * cell_numbers(cells + 0.5, 4.0) + (traits(surfels)[0][:, 2] > 0.9)
    old, unseen = ~np.isnan(seen), seen == 0
    returns_a_ray = seen[old].sum() / max(expected[seen > 0].sum(), 1)
    cast, missed = (np.bincount(block, expected * part)[block] for part in (old, unseen))
    return (
        unseen
        & (missed >= max(_LEAST_RAYS, _LEAST_RETURNS / max(returns_a_ray, 1e-9)))
        & (missed >= _UNSEEN_SHARE * cast)
    )
