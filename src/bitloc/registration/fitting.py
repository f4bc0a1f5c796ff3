"""From points to surfels."""

import math

import numpy as np

from bitloc.geometry.planes import add_moments, fit_plane
from bitloc.geometry.voxels import find_slot, key_cells, table_size, voxel_key
from bitloc.jit import kernel
from bitloc.registration.bricks import Tiles, brick_order, voxel_at
from bitloc.registration.surfels import FLAT, pack


class VoxelMeans:
    """Running means of the points in each voxel. Memory follows the voxels, not the points."""

    def __init__(self, voxel: float):
        self.voxel, self.count = voxel, 0
        self._keys, self._rows = np.zeros(64, np.int64), np.zeros(64, np.int32)
        self._sums = np.zeros((32, 4))

    def add(self, points: np.ndarray, weights: np.ndarray | None = None) -> None:
        if self.count + len(points) > len(self._sums):
            held, held_weights = self.means()
            size = int(table_size(self.count + len(points)))
            self._keys, self._rows, self._sums = (
                np.zeros(size, np.int64),
                np.zeros(size, np.int32),
                np.zeros((size // 2, 4)),
            )
            self.count = _accumulate(held, held_weights, self.voxel, self._keys, self._rows, self._sums, 0)
        weights = np.ones(len(points)) if weights is None else weights
        self.count = _accumulate(points, weights, self.voxel, self._keys, self._rows, self._sums, self.count)

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """(N, 3) centroids and the weight behind each."""
        sums = self._sums[: self.count]
        return sums[:, :3] / sums[:, 3:], sums[:, 3].copy()

    def cells(self) -> np.ndarray:
        """Each mean's voxel. Rounding can put a mean just outside it, so it cannot be worked out from the mean."""
        used = np.flatnonzero(self._keys)
        keys = np.empty(self.count, np.int64)
        keys[self._rows[used]] = self._keys[used]
        return key_cells(keys)


def fit_surfels(points: np.ndarray, weights: np.ndarray, voxel: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Voxel coordinates, opaque surfels and their weights, in brick order, for weighted points with x, y, z >= 0.

    Each plane is fitted to the points within about a voxel and a half, so they should be finer than the voxels.
    """
    merged = VoxelMeans(voxel)
    merged.add(points, weights)
    means, totals = merged.means()
    cells = merged.cells()
    order = brick_order(cells)
    cells, means, totals = cells[order], means[order], totals[order]
    tiles, surfels = Tiles.of(cells), np.empty(len(cells), np.uint32)
    _fit(
        tiles.directory(),
        tiles.pages,
        tiles.bricks,
        cells,
        means / voxel - cells,
        points * (1 / voxel),
        weights,
        surfels,
    )
    return cells, surfels, totals


@kernel
def _accumulate(
    points: np.ndarray,
    weights: np.ndarray,
    voxel: float,
    keys: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    count: int,
) -> int:
    for p in range(len(points)):
        key = voxel_key(points[p, 0], points[p, 1], points[p, 2], 1 / voxel)
        slot = find_slot(keys, key)
        if keys[slot] == 0:
            keys[slot], rows[slot] = key, count
            count += 1
        for axis in range(3):
            sums[rows[slot], axis] += weights[p] * points[p, axis]
        sums[rows[slot], 3] += weights[p]
    return count


@kernel
def _fit(
    directory: np.ndarray, pages: np.ndarray, bricks: np.ndarray,
    cells: np.ndarray, offsets: np.ndarray, points: np.ndarray, weights: np.ndarray, surfels: np.ndarray,
) -> None:  # fmt: skip
    """Fill in the surfels, widening the neighbourhood until its points spread in two directions."""
    moments = np.zeros((len(cells), 10), np.float32)
    for p in range(len(points)):
        i, j, k = math.floor(points[p, 0]), math.floor(points[p, 1]), math.floor(points[p, 2])
        s = voxel_at(directory, pages, bricks, i, j, k)
        if s >= 0:
            add_moments(moments[s], points[p, 0] - i, points[p, 1] - j, points[p, 2] - k, weights[p])
    sums = np.zeros(10)
    for s in range(len(cells)):
        nx, ny, nz, thickness = 0.0, 0.0, 1.0, 1.0
        for reach in (1, 2):
            sums[:] = 0
            found = 0
            for a in range(-reach, reach + 1):
                for b in range(-reach, reach + 1):
                    for c in range(-reach, reach + 1):
                        n = voxel_at(directory, pages, bricks, cells[s, 0] + a, cells[s, 1] + b, cells[s, 2] + c)
                        if n >= 0:
                            _add_shifted(sums, moments, n, a, b, c)
                            found += 1
            nx, ny, nz, thickness, width = fit_plane(sums)
            if found >= 5 and width > 0.35:
                break
            thickness = max(thickness, 1.05 * FLAT)
        surfels[s] = pack(offsets[s], nx, ny, nz, thickness)


@kernel
def _add_shifted(sums: np.ndarray, moments: np.ndarray, n: int, a: int, b: int, c: int) -> None:
    """Add voxel n's moments about a corner (a, b, c) away, scaled so that crowded voxels do not drown the rest."""
    scale = 1 / math.sqrt(moments[n, 0])
    x, y, z = moments[n, 1] / moments[n, 0], moments[n, 2] / moments[n, 0], moments[n, 3] / moments[n, 0]
    add_moments(sums, x + a, y + b, z + c, moments[n, 0] * scale)
    for term, product in enumerate((x * x, x * y, x * z, y * y, y * z, z * z)):
        sums[4 + term] += (moments[n, 4 + term] - moments[n, 0] * product) * scale
