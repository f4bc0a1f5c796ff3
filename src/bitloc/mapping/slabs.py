"""Voxel work on a whole map's points, a slab at a time, so that its tables stay small however large the map is.

Slabs are whole voxels wide and keep their points' order. Each result is therefore what one pass over all would give.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar

import numpy as np

from bitloc.geometry.voxels import thin
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.registration.bricks import brick_order
from bitloc.registration.fitting import fit_surfels

T = TypeVar("T")

_POINTS_A_SLAB, _MOST_SLABS = 250_000, 32  # picking a slab out reads all points, so their number must not grow for ever
_FIT_REACH = 2  # voxels: the widest neighbourhood that a plane is fitted to


def count_voxels(points: np.ndarray, voxel: float) -> int:
    slabs = _Slabs(points, voxel)
    return sum(slabs.map(lambda low, high: len(_firsts(points.take(slabs.rows(low, high), axis=0), voxel))))


def count_holes(points: np.ndarray, fresh: np.ndarray, voxel: float) -> int:
    """The voxels that hold a `fresh` point and none of the others."""
    slabs = _Slabs(points, voxel)
    cells = slabs.cells_of(fresh)

    def holes(low: int, high: int) -> int:
        known, mine = points.take(slabs.rows(low, high), axis=0), fresh[(low <= cells) & (cells < high)]
        return int((_firsts(np.vstack([known, mine]), voxel) >= len(known)).sum()) if len(mine) else 0

    return sum(slabs.map(holes))


def fit_in_slabs(points: np.ndarray, weights: np.ndarray, voxel: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `fit_surfels`."""
    slabs = _Slabs(points, voxel)

    def fit(low: int, high: int) -> list[np.ndarray]:
        rows = slabs.rows(low - _FIT_REACH, high + _FIT_REACH)
        fitted = fit_surfels(points.take(rows, axis=0), weights[rows], voxel)
        along = fitted[0][:, slabs.axis]
        return [part[(low <= along) & (along < high)] for part in fitted]

    cells, surfels, totals = map(np.concatenate, zip(*slabs.map(fit), strict=True))
    order = brick_order(cells)
    return cells[order], surfels[order], totals[order]


def _firsts(points: np.ndarray, voxel: float) -> np.ndarray:
    """The first point of each voxel."""
    return thin(points, voxel, 0.0, np.inf, len(points))


class _Slabs:
    """Across the cloud's longest side, with about as many points in each."""

    def __init__(self, points: np.ndarray, voxel: float):
        sample, count = points[:: len(points) // 10_000 + 1], min(len(points) // _POINTS_A_SLAB + 1, _MOST_SLABS)
        self.axis, self._voxel = int(np.ptp(sample, axis=0).argmax()), voxel
        self._cells, ranked = self.cells_of(points), np.sort(self.cells_of(sample))
        self._edges = [-(1 << 30), *np.unique(ranked[np.arange(1, count) * len(ranked) // count]).tolist(), 1 << 30]

    def cells_of(self, points: np.ndarray) -> np.ndarray:
        along = points[:, self.axis] * (1 / self._voxel)
        return np.floor(along, out=along).astype(np.int32)

    def rows(self, low: int, high: int) -> np.ndarray:
        return np.flatnonzero((low <= self._cells) & (self._cells < high))

    def map(self, work: Callable[[int, int], T]) -> list[T]:
        """`work` gets a slab's first voxel, and the one after its last."""
        return list(thread_map(lambda edges: work(*edges), pairwise(self._edges), FEW_THREADS))
