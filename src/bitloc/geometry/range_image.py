"""The published networks' input, and the six numbers in which they give a pose."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import make_pose
from bitloc.jit import kernel

CHANNELS = 5
"""Range, x, y, z and intensity."""


@dataclass(frozen=True)
class RangeGrid:
    rows: int
    columns: int
    up_deg: float
    down_deg: float
    mean: tuple[float, ...] = (0.0,) * CHANNELS
    deviation: tuple[float, ...] = (1.0,) * CHANNELS

    @classmethod
    def fitted(cls, rows: int, columns: int, points: np.ndarray) -> "RangeGrid":
        """To a sample of (3, N) points that have no intensity."""
        points = points.astype(np.float64)
        ranges = np.linalg.norm(points, axis=0)
        down, up = np.degrees(np.arcsin(np.quantile(points[2] / ranges.clip(1e-3), (0.01, 0.99)))).round(1).tolist()
        values = np.vstack([ranges, points])
        mean, deviation = values.mean(axis=1).round(2).tolist(), values.std(axis=1).round(2).clip(0.1).tolist()
        return cls(rows, columns, max(up, down + 1), down, (*mean, 0.0), (*deviation, 1.0))

    def project(self, points: np.ndarray, intensity: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The standardized (pixels, CHANNELS) image of (3, N) points with z up, and each pixel's point or −1.

        The nearest point wins a pixel, and of equals the first. Points on the z axis are left out.
        """
        x, y, z = points = np.ascontiguousarray(points, np.float32)
        shine = np.zeros(len(x), np.float32) if intensity is None else intensity
        level, scale = np.sqrt(x * x + y * y), self.rows / np.radians(self.up_deg - self.down_deg)
        column = (np.float32(np.pi) - np.arctan2(y, x)) * np.float32(self.columns / (2 * np.pi))
        row = (np.float32(np.radians(self.up_deg)) - np.arctan2(z, level)) * np.float32(scale)
        standard = np.array([self.mean, 1 / np.array(self.deviation)], np.float32)
        return _fill(points, shine, level, row, column, self.rows, self.columns, standard)


@kernel
def _fill(
    points: np.ndarray, shine: np.ndarray, level: np.ndarray, row: np.ndarray, column: np.ndarray, rows: int,
    columns: int, standard: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    winners, nearest = np.full(rows * columns, -1, np.int32), np.full(rows * columns, np.inf, np.float32)
    for p in range(len(level)):
        pixel = min(max(int(row[p]), 0), rows - 1) * columns + min(max(int(column[p]), 0), columns - 1)
        square = level[p] * level[p] + points[2, p] * points[2, p]
        nearer = (level[p] > 0) & (square < nearest[pixel])
        nearest[pixel], winners[pixel] = (square, np.int32(p)) if nearer else (nearest[pixel], winners[pixel])
    image = np.zeros((rows * columns, CHANNELS), np.float32)
    for pixel, p in enumerate(winners):  # type: ignore[assignment]
        if p >= 0:
            for c, value in enumerate((np.sqrt(nearest[pixel]), points[0, p], points[1, p], points[2, p], shine[p])):
                image[pixel, c] = (value - standard[0, c]) * standard[1, c]
    return image, winners


@dataclass(frozen=True)
class PoseCode:
    """A position, standardized axis by axis, then the logarithm of the quaternion that has w ≥ 0."""

    centre: Sequence[float]
    spread: Sequence[float]

    @classmethod
    def fitted(cls, positions: np.ndarray) -> "PoseCode":
        return cls(tuple(positions.mean(axis=0).tolist()), tuple(positions.std(axis=0).clip(0.1).tolist()))

    def encode(self, poses: np.ndarray) -> np.ndarray:
        turns = Rotation.from_matrix(poses[..., :3, :3].reshape(-1, 3, 3)).as_rotvec().reshape(*poses.shape[:-2], 3)
        return np.concatenate([(poses[..., :3, 3] - self.centre) / self.spread, turns / 2], -1)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        turns = Rotation.from_rotvec(2.0 * codes[..., 3:].reshape(-1, 3)).as_matrix().reshape(*codes.shape[:-1], 3, 3)
        return make_pose(turns, codes[..., :3] * self.spread + self.centre)
