"""Training samples: stored views, shifted, turned, tilted, thinned and occluded anew each time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitloc.geometry.polar import BANDS, COLUMNS, RINGS, PolarGrid, project
from bitloc.geometry.poses import yaw_of
from bitloc.jit import inline, kernel

_UNIT_M = 0.01
OCCLUDERS = 3
OCCLUDER_POINTS = 48

Point = tuple[np.float32, np.float32, np.float32]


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
        # The bank is the largest thing in training. Byte arrays grow in place, where stacking would copy it whole.
        axes, starts, heights, poses = [bytearray() for _ in range(3)], [0], [], []
        for points, height, pose in views:
            for axis, values in zip(axes, (points.T / _UNIT_M).astype(np.int16), strict=True):
                axis.extend(values.tobytes())
            starts.append(starts[-1] + len(points))
            heights.append(height)
            poses.append(pose)
        while len(axes) > 1:
            axes[0].extend(axes.pop(1))
        return cls(
            np.frombuffer(axes[0], np.int16).reshape(3, -1), np.array(starts), np.array(heights), np.array(poses)
        )

    def __len__(self) -> int:
        return len(self.heights)

    def cloud(self, view: int) -> np.ndarray:
        """(3, N) metres."""
        return self.points[:, self.starts[view] : self.starts[view + 1]] * np.float32(_UNIT_M)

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


class Changes(NamedTuple):
    """What turns stored views into samples, a row for each."""

    starts: np.ndarray
    lengths: np.ndarray
    """Of the run of the bank's points that is kept."""
    shifts: np.ndarray
    turns: np.ndarray
    tilts: np.ndarray
    heights: np.ndarray
    occluders: np.ndarray
    """(B, OCCLUDERS, 4): bearing, half angle (0 for none), distance and top."""


@dataclass(frozen=True, eq=False)
class Sampler:
    bank: ViewBank
    grid: PolarGrid
    shift: float
    """How far a view may be moved before what it hides and shows would be wrong."""
    all_round: bool

    def draw(self, views: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Images (B, columns, BANDS), and the position and heading that each is seen from."""
        changes, positions, headings = self.vary(views, rng)
        images = np.zeros((len(views), COLUMNS, BANDS), np.uint32)
        _draw(self.bank.points, *changes, self.grid.tables, images)
        return images.take(self.grid.columns, axis=1), positions, headings

    def clouds(self, changes: Changes) -> Iterator[np.ndarray]:
        """Each view's (3, N) points: those kept, in their order, then the occluders'. Hidden ones go to the z axis."""
        return (_changed(self.bank.points, *change) for change in zip(*changes, strict=True))

    def vary(self, views: np.ndarray, rng: np.random.Generator) -> tuple[Changes, np.ndarray, np.ndarray]:
        """Random changes to the views, and the position and heading that each is then seen from."""
        count, bank = len(views), self.bank
        shifts = rng.uniform(-1, 1, (count, 3)) * (self.shift, self.shift, 0)
        turns = rng.uniform(-1, 1, count) * (np.pi if self.all_round else 0.12)
        badly_levelled = np.where(rng.random((count, 1)) < 0.1, 3.0, 1.0)
        tilts = rng.normal(0, 0.012, (count, 2)) * badly_levelled
        heights = bank.heights[views] + rng.normal(0, 0.06, count) * badly_levelled[:, 0]
        lengths = (np.diff(bank.starts)[views] * np.minimum(1, rng.uniform(0.35, 1.3, count))).astype(np.int64)

        # An occluder stands where the view has a point, so that it is in the field of view, and is car-sized at most.
        towards = bank.points[:2, np.minimum(bank.starts[views, None] + np.arange(OCCLUDERS), bank.starts[-1] - 1)]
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

        poses = bank.poses[views]
        return (
            Changes(bank.starts[views], lengths, shifts, turns, tilts, heights, occluders),
            poses[:, :3, 3] + np.einsum("bij,bj->bi", poses[:, :3, :3], shifts),
            yaw_of(poses) + turns,
        )


@inline
def move_of(shift: np.ndarray, turn: float, tilt: np.ndarray) -> tuple:
    f32 = np.float32
    return f32(math.cos(turn)), f32(math.sin(turn)), f32(shift[0]), f32(shift[1]), f32(tilt[0]), f32(tilt[1])


@inline
def moved(stored_x: int, stored_y: int, stored_z: int, move: tuple) -> Point:
    """A point of the bank, in metres, after the view's shift, turn and tilt."""
    f32, (cos, sin, shift_x, shift_y, tilt_x, tilt_y) = np.float32, move
    u, v = f32(stored_x) * f32(_UNIT_M) - shift_x, f32(stored_y) * f32(_UNIT_M) - shift_y
    return cos * u + sin * v, cos * v - sin * u, f32(stored_z) * f32(_UNIT_M) + tilt_x * u + tilt_y * v


@inline
def shadow_of(occluder: np.ndarray, height: float) -> tuple:
    """Its direction, the cosine at its edges, where it begins, and the slope of its top."""
    f32, bearing, half_angle, distance, top = np.float32, occluder[0], occluder[1], occluder[2], occluder[3]
    edge, slope = math.cos(half_angle) if half_angle else 2.0, (top - height) / distance if distance > 0 else 1e6
    return f32(math.cos(bearing)), f32(math.sin(bearing)), f32(edge), f32(distance), f32(slope)


@inline
def hidden(x: np.float32, y: np.float32, z: np.float32, shadow: tuple) -> bool:
    along_x, along_y, edge, distance, slope = shadow
    reach = np.float32(math.sqrt(x * x + y * y))
    return (x * along_x + y * along_y > edge * reach) & (reach > distance) & (z < slope * reach)


@inline
def occluder_point(occluder: np.ndarray, n: int, height: float) -> Point:
    f32, bearing, half_angle, distance, top = np.float32, occluder[0], occluder[1], occluder[2], occluder[3]
    angle = bearing + half_angle * (2 * n / OCCLUDER_POINTS - 1)
    return f32(distance * math.cos(angle)), f32(distance * math.sin(angle)), f32(top * (n % 4 + 1) / 4 - height)


@kernel
def _draw(
    points: np.ndarray, starts: np.ndarray, lengths: np.ndarray, shifts: np.ndarray, turns: np.ndarray,
    tilts: np.ndarray, heights: np.ndarray, occluders: np.ndarray, tables: tuple, images: np.ndarray,
) -> None:  # fmt: skip
    for b in range(len(images)):
        cloud = _changed(points, starts[b], lengths[b], shifts[b], turns[b], tilts[b], heights[b], occluders[b])
        project(cloud[0], cloud[1], cloud[2], heights[b], tables, images[b])


@kernel
def _changed(
    points: np.ndarray, start: int, count: int, shift: np.ndarray, turn: float, tilt: np.ndarray, height: float,
    occluders: np.ndarray,
) -> np.ndarray:  # fmt: skip
    f32, move = np.float32, move_of(shift, turn, tilt)
    cloud = np.zeros((3, count + OCCLUDERS * OCCLUDER_POINTS), f32)
    x, y, z, us, vs, ws = cloud[0], cloud[1], cloud[2], points[0, start:], points[1, start:], points[2, start:]
    for p in range(count):
        x[p], y[p], z[p] = moved(us[p], vs[p], ws[p], move)
    for o, occluder in enumerate(occluders):
        if occluder[1] == 0:
            continue
        shadow = shadow_of(occluder, height)
        for p in range(count):
            # The z axis is inside the first ring, so it is left out.
            x[p], y[p] = (f32(0), f32(0)) if hidden(x[p], y[p], z[p], shadow) else (x[p], y[p])
        for n in range(OCCLUDER_POINTS):
            p = count + o * OCCLUDER_POINTS + n
            x[p], y[p], z[p] = occluder_point(occluder, n, height)
    return cloud
