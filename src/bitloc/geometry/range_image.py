"""The published networks' input, and the six numbers in which they give a pose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import make_pose
from bitloc.jit import inline, kernel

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

    @property
    def pixels(self) -> int:
        return self.rows * self.columns

    @cached_property
    def tables(self) -> tuple:
        """For the kernels."""
        up, down = math.radians(self.up_deg), math.radians(self.down_deg)
        standard = np.array([self.mean, 1 / np.array(self.deviation)])
        return self.rows, self.columns, up, self.rows / (up - down), standard

    def project(self, points: np.ndarray, intensity: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The standardized (pixels, CHANNELS) image of (3, N) points with z up, and each pixel's point or −1.

        The nearest point wins a pixel, and of equals the first. Points on the z axis are left out.
        The last bit of a value can move the network's pose, so the work is in float64, where devices round alike.
        """
        x, y, z = points = np.asarray(points, np.float32).astype(np.float64, order="C")
        shine = np.zeros(len(x)) if intensity is None else np.array(intensity, np.float64)
        return _fill(points, shine, np.arctan2(y, x), np.arctan2(z, np.sqrt(x * x + y * y)), self.tables)


@inline
def pixel_at(azimuth: float, elevation: float, tables: tuple) -> int:
    rows, columns, up, per_radian, _ = tables
    row, column = int((up - elevation) * per_radian), int((math.pi - azimuth) * (columns / (2 * math.pi)))
    return min(max(row, 0), rows - 1) * columns + min(max(column, 0), columns - 1)


@inline
def range_of(x: float, y: float, z: float) -> np.float32:
    return np.float32(math.sqrt(x * x + y * y + z * z))


@inline
def pixel_values(x: float, y: float, z: float, shine: float, tables: tuple) -> tuple:
    mean, gain, reach = tables[4][0], tables[4][1], range_of(np.float64(x), np.float64(y), np.float64(z))
    return (
        np.float32((reach - mean[0]) * gain[0]),
        np.float32((x - mean[1]) * gain[1]),
        np.float32((y - mean[2]) * gain[2]),
        np.float32((z - mean[3]) * gain[3]),
        np.float32((shine - mean[4]) * gain[4]),
    )


@kernel
def _fill(
    points: np.ndarray, shine: np.ndarray, azimuths: np.ndarray, elevations: np.ndarray, tables: tuple
) -> tuple[np.ndarray, np.ndarray]:
    x, y, z, pixels = points[0], points[1], points[2], tables[0] * tables[1]
    winners, nearest = np.full(pixels, -1, np.int32), np.full(pixels, np.inf, np.float32)
    for p in range(len(x)):
        pixel, reach = pixel_at(azimuths[p], elevations[p], tables), range_of(x[p], y[p], z[p])
        nearer = ((x[p] != 0) | (y[p] != 0)) & (reach < nearest[pixel])
        nearest[pixel], winners[pixel] = (reach, np.int32(p)) if nearer else (nearest[pixel], winners[pixel])
    image = np.zeros((pixels, CHANNELS), np.float32)
    for pixel, p in enumerate(winners):  # type: ignore[assignment]
        if p >= 0:
            for c, value in enumerate(pixel_values(x[p], y[p], z[p], shine[p], tables)):
                image[pixel, c] = value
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
