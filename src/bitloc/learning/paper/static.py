"""Which points are static, for the teacher's pooling: by the user's labels, or by what persists."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bitloc.geometry.voxels import find_slot, table_size, voxel_key
from bitloc.jit import kernel


@dataclass(frozen=True, eq=False)
class StaticCells:
    table: np.ndarray
    voxel: float

    @classmethod
    def voted(
        cls, clouds: Iterable[tuple[np.ndarray, np.ndarray | float]], voxel: float, least: float = 0.0
    ) -> "StaticCells":
        """Each cloud's points vote for their voxel, which takes the cloud's mean vote. Its sum must pass `least`."""
        keys, votes = np.empty(0, np.int64), np.empty(0)
        pending: list[tuple[np.ndarray, np.ndarray]] = []
        for points, vote in clouds:
            mine, which, counts = np.unique(_keys(points, voxel), return_inverse=True, return_counts=True)
            pending.append((mine, np.bincount(which, np.broadcast_to(vote, len(which)), len(mine)) / counts))
            if len(pending) * len(mine) > len(keys):  # so that memory follows the site, not the drive
                (keys, votes), pending = _summed([(keys, votes), *pending]), []
        keys, votes = _summed([(keys, votes), *pending])
        return cls(_table(keys[votes > least]), voxel)

    def holds(self, points: np.ndarray) -> np.ndarray:
        return _found(self.table, _keys(points, self.voxel))


def _summed(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    keys, votes = map(np.concatenate, zip(*parts, strict=True))
    keys, which = np.unique(keys, return_inverse=True)
    return keys, np.bincount(which, votes, len(keys))


@kernel
def _keys(points: np.ndarray, voxel: float) -> np.ndarray:
    keys = np.empty(len(points), np.int64)
    for p in range(len(points)):
        keys[p] = voxel_key(points[p, 0], points[p, 1], points[p, 2], 1 / voxel)
    return keys


@kernel
def _table(keys: np.ndarray) -> np.ndarray:
    table = np.zeros(table_size(len(keys)), np.int64)
    for key in keys:
        table[find_slot(table, key)] = key
    return table


@kernel
def _found(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    found = np.empty(len(keys), np.bool_)
    for n, key in enumerate(keys):
        found[n] = table[find_slot(table, key)] == key
    return found
