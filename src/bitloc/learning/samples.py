"""Training samples: stored views, shifted, turned, tilted, thinned and occluded anew each time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bitloc.geometry.polar import BANDS, COLUMNS, RINGS, PolarGrid, project
from bitloc.geometry.poses import yaw_of
from bitloc.jit import kernel

_UNIT_M = 0.01
_OCCLUDERS = 3
_OCCLUDER_POINTS = 48


@dataclass(frozen=True, eq=False)
class ViewBank:
    points: np.ndarray
    """(3, all points) int16 centimetres, levelled, view after view."""
    starts: np.ndarray
    heights: np.ndarray
    poses: np.ndarray
    """T_local_level."""

    @classmethod
    def collect(cls, views: Iterable[tuple[np.ndarray, float, np.ndarray]]) -> "ViewBank":
        """From each view's levelled points, height above the ground and pose."""
        packed = [((points.T / _UNIT_M).astype(np.int16), height, pose) for points, height, pose in views]
        points, heights, poses = zip(*packed, strict=True)
        starts = np.cumsum([0, *(view.shape[1] for view in points)])
        return cls(np.ascontiguousarray(np.hstack(points)), starts, np.array(heights), np.array(poses))

    def __len__(self) -> int:
        return len(self.heights)

    def fit_grid(self) -> PolarGrid:
        """Rings and bands that follow where this site's structure lies. The lowest band holds the ground."""
        every = max(1, self.points.shape[1] // 300_000)
        picked = np.arange(0, self.points.shape[1], every)
        x, y, z = self.points[:, picked] * _UNIT_M
        reach, above = np.hypot(x, y), z + self.heights[np.searchsorted(self.starts, picked, "right") - 1]
        ground = float(np.clip(np.median(reach) / 30, 0.15, 0.4))
        standing = above > ground if (above > ground).mean() > 0.02 else np.ones(len(above), bool)
        shares = np.linspace(0.002, 0.985, RINGS + 1)
        # Equal shares alone would make the far rings too wide to tell one place from the next.
        rings = np.quantile(reach[standing], shares)
        rings = 0.5 * rings + 0.5 * np.linspace(rings[0] ** 0.5, rings[-1] ** 0.5, RINGS + 1) ** 2
        bands = np.quantile(above[standing], np.arange(BANDS - 1) / (BANDS - 1)) + 0.01 * np.arange(BANDS - 1)
        return PolarGrid(tuple(rings.round(3).tolist()), tuple(bands.round(3).tolist()), _sector(np.arctan2(y, x)))


def _sector(azimuths: np.ndarray) -> tuple[int, int]:
    """The fewest columns, in pairs, that hold nearly all points; the whole circle if that is most of it."""
    counts = np.histogram(azimuths % (2 * np.pi), COLUMNS, (0, 2 * np.pi))[0]
    running = np.cumsum([0, *counts, *counts])
    for width in range(4, 2 * COLUMNS // 3, 2):
        held = running[width : width + COLUMNS] - running[:COLUMNS]
        if held.max() >= 0.99 * len(azimuths):
            return int(held.argmax()), width
    return 0, COLUMNS


@dataclass(frozen=True, eq=False)
class Sampler:
    bank: ViewBank
    grid: PolarGrid
    shift: float
    """How far a view may be moved before what it hides and shows would be wrong."""
    all_round: bool

    def draw(self, views: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Images (B, columns, BANDS), and the position and heading that each is seen from."""
        count, bank = len(views), self.bank
        shifts = rng.uniform(-1, 1, (count, 3)) * (self.shift, self.shift, 0)
        turns = rng.uniform(-1, 1, count) * (np.pi if self.all_round else 0.12)
        badly_levelled = np.where(rng.random((count, 1)) < 0.1, 3.0, 1.0)
        tilts = rng.normal(0, 0.012, (count, 2)) * badly_levelled
        heights = bank.heights[views] + rng.normal(0, 0.06, count) * badly_levelled[:, 0]
        lengths = (np.diff(bank.starts)[views] * np.minimum(1, rng.uniform(0.35, 1.3, count))).astype(np.int64)

        # An occluder stands where the view has a point, so that it is in the field of view, and is car-sized at most.
        towards = bank.points[:2, np.minimum(bank.starts[views, None] + np.arange(_OCCLUDERS), bank.starts[-1] - 1)]
        distance = np.maximum(np.hypot(*(towards * _UNIT_M)) * rng.uniform(0.2, 0.9, towards.shape[1:]), 1.0)
        half_angle = np.minimum(
            np.arctan(rng.uniform(0.2, 2.2, distance.shape) / distance), 0.5 if self.all_round else 0.15
        )
        half_angle *= rng.random(distance.shape) < 0.4
        top = rng.uniform(1.2, 2.6, distance.shape)
        occluders = np.stack([np.arctan2(towards[1], towards[0]) - turns[:, None], half_angle, distance, top], -1)
        if self.all_round:  # the vehicle's own body, or a lost part of the sweep
            blind = rng.random(count) < 0.25
            occluders[blind, 0, 1:] = rng.uniform((0.1, 0, 0), (0.9, 0, 0), (blind.sum(), 3))

        images = np.zeros((count, COLUMNS, BANDS), np.uint32)
        _draw(
            bank.points, bank.starts[views], lengths, shifts, turns, tilts, heights, occluders, self.grid.tables, images
        )
        poses = bank.poses[views]
        return (
            images.take(self.grid.columns, axis=1),
            poses[:, :3, 3] + np.einsum("bij,bj->bi", poses[:, :3, :3], shifts),
            yaw_of(poses) + turns,
        )


@kernel
def _draw(
    points: np.ndarray, starts: np.ndarray, lengths: np.ndarray, shifts: np.ndarray, turns: np.ndarray,
    tilts: np.ndarray, heights: np.ndarray, occluders: np.ndarray, tables: tuple, images: np.ndarray,
) -> None:  # fmt: skip
    f32 = np.float32
    for b in range(len(images)):
        count, start = lengths[b], starts[b]
        room = count + _OCCLUDERS * _OCCLUDER_POINTS
        x, y, z = np.zeros(room, f32), np.zeros(room, f32), np.zeros(room, f32)
        cos, sin = f32(math.cos(turns[b])), f32(math.sin(turns[b]))
        shift_x, shift_y, tilt_x, tilt_y = f32(shifts[b, 0]), f32(shifts[b, 1]), f32(tilts[b, 0]), f32(tilts[b, 1])
        us, vs, ws = (
            points[0, start : start + count],
            points[1, start : start + count],
            points[2, start : start + count],
        )
        for p in range(count):
            u, v = f32(us[p]) * f32(_UNIT_M) - shift_x, f32(vs[p]) * f32(_UNIT_M) - shift_y
            x[p], y[p], z[p] = cos * u + sin * v, cos * v - sin * u, f32(ws[p]) * f32(_UNIT_M) + tilt_x * u + tilt_y * v
        for o in range(_OCCLUDERS):
            bearing, half_angle, distance, top = (
                occluders[b, o, 0],
                occluders[b, o, 1],
                occluders[b, o, 2],
                occluders[b, o, 3],
            )
            if half_angle == 0:
                continue
            along_x, along_y, edge = f32(math.cos(bearing)), f32(math.sin(bearing)), f32(math.cos(half_angle))
            slope = f32((top - heights[b]) / distance if distance > 0 else 1e6)
            for p in range(count):
                reach = np.sqrt(x[p] * x[p] + y[p] * y[p])
                hidden = (
                    (x[p] * along_x + y[p] * along_y > edge * reach) & (reach > f32(distance)) & (z[p] < slope * reach)
                )
                x[p], y[p] = (f32(0), f32(0)) if hidden else (x[p], y[p])  # inside the first ring, so left out
            for n in range(_OCCLUDER_POINTS):
                p, angle = count + o * _OCCLUDER_POINTS + n, bearing + half_angle * (2 * n / _OCCLUDER_POINTS - 1)
                x[p], y[p], z[p] = (
                    distance * math.cos(angle),
                    distance * math.sin(angle),
                    top * (n % 4 + 1) / 4 - heights[b],
                )
        project(x, y, z, heights[b], tables, images[b])
