"""A cloud's ground, levelled, with all that matching needs of it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitloc.geometry.poses import levelling_rotation, make_pose
from bitloc.registration.terrain.landmarks import Landmarks
from bitloc.registration.terrain.relief import Cells, Relief

OPEN, BARE = 0.8, 0.97
"""Shares of the plan that are ground: enough to match by, and so much that there is nothing else."""
LEAST_RELIEF_M = 0.12
_LEAST_CELLS = 150
_SCAN_REACH_M, _MAP_M = 56.0, 35.0


@dataclass(frozen=True, eq=False)
class Ground:
    T_level_cloud: np.ndarray
    cells: Cells
    indices: np.ndarray
    """Of one point in each cell of ground, in scattered order."""
    points: np.ndarray
    """Those points, levelled."""

    @classmethod
    def of(cls, points: np.ndarray) -> "Ground | None":
        """Levelled on its best plane. None unless the cloud is open ground that rolls."""
        if len(points) < _LEAST_CELLS:
            return None
        rotation = levelling_rotation(_up(points))
        level = points @ rotation.T
        some = level[:: len(level) // 2000 + 1, :2]
        low, high = some.min(axis=0) - 3, some.max(axis=0) + 3
        if np.median(np.hypot(*some.T)) < _MAP_M:  # a scan: its furthest returns are too sparse for a surface
            low, high = low.clip(-_SCAN_REACH_M, 0), high.clip(0, _SCAN_REACH_M)
        cells = Cells.of(level, low, high)
        if cells.share < OPEN or len(cells.firsts) < _LEAST_CELLS:
            return None
        indices = np.random.default_rng(0).permutation(cells.firsts)
        ground = cls(make_pose(rotation, np.zeros(3)), cells, indices, level[indices])
        return ground if unevenness(ground.points) > LEAST_RELIEF_M else None

    @property
    def bare(self) -> bool:
        return self.cells.share >= BARE

    @cached_property
    def relief(self) -> Relief:
        return self.cells.relief()

    @cached_property
    def landmarks(self) -> Landmarks:
        return Landmarks.of(self.relief)


def unevenness(points: np.ndarray) -> float:
    """How far level points typically lie from their best plane. A median, so that a few things on flat ground do not
    count, scaled to be a deviation."""
    plan = np.column_stack([points[:, :2] - points[0, :2], np.ones(len(points))])
    heights = points[:, 2] - plan @ np.linalg.solve(plan.T @ plan + 1e-9 * np.eye(3), plan.T @ points[:, 2])
    return float(1.48 * np.median(abs(heights - np.median(heights))))


def made_up_scan() -> np.ndarray:
    """Of rolling ground, for running the kernels before a real scan has to wait for them."""
    x, y = np.random.default_rng(0).uniform(-14, 14, (2, 4000))
    return np.column_stack([x, y, 0.6 * np.sin(x / 3) * np.cos(y * y / 40 + x / 9) - 1.8])


def _up(points: np.ndarray) -> np.ndarray:
    """A sensor is above the ground, and blind to that just below it. In a cloud with no such hole, z points up."""
    some = points[:: len(points) // 3000 + 1]
    normal = np.linalg.eigh(np.cov(some.T))[1][:, 0]
    heights, squares = points @ normal, np.einsum("ij,ij->i", points, points)
    nearest = np.argpartition(squares, 100)[:100]
    height, aside = np.median(heights[nearest]), np.sqrt(abs(squares - heights**2)[nearest].min())
    from_sensor = abs(height) > 0.2 and (aside > 0.5 * abs(height) or abs(normal[2]) < 0.5)
    return normal * np.copysign(1.0, -height if from_sensor else normal[2])
