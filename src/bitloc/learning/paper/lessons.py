"""What the published networks learn from, and what they are tried on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
from scipy.spatial import KDTree

from bitloc.engine.diffusion import FRAMES, WINDOW_STRIDE
from bitloc.geometry.poses import make_pose, transform, yaw_rotation
from bitloc.geometry.range_image import PoseCode, RangeGrid
from bitloc.learning.paper.static import StaticCells
from bitloc.learning.samples import Sampler

VALIDATION_EVERY = 20
_MOST_VALIDATED = 256
_LONE_SHARE = 0.15
_LONGEST_STRIDE_M = 4.0  # two scans at 10 Hz and 20 m/s


class Batch(NamedTuple):
    images: np.ndarray
    """(B, FRAMES, pixels, CHANNELS)."""
    codes: np.ndarray
    """(B, FRAMES, 6) poses."""
    static: np.ndarray
    """(B, FRAMES, pixels) labels, if they were asked for."""


@dataclass(frozen=True, eq=False)
class Trial:
    """Frames as they were seen. Each window is scored by its last."""

    image: Callable[[int], np.ndarray]
    poses: np.ndarray
    windows: np.ndarray
    """(M, FRAMES) frame numbers."""

    def at_most(self, count: int) -> "Trial":
        windows = self.windows[:: -(-len(self.windows) // count)]
        frames = np.unique(windows)
        return Trial(lambda n: self.image(frames[n]), self.poses[frames], np.searchsorted(frames, windows))


class Lessons(Protocol):
    grid: RangeGrid
    code: PoseCode
    windows: int
    """In an epoch."""
    validation: Trial

    def draw(self, count: int, rng: np.random.Generator, labelled: bool = False) -> Batch: ...


def windows_within(runs: np.ndarray) -> np.ndarray:
    """Frames i − 2, i and i + 2, wherever all belong to one run. `runs` numbers each frame's."""
    windows = np.arange(len(runs) - WINDOW_STRIDE * (FRAMES - 1))[:, None] + WINDOW_STRIDE * np.arange(FRAMES)
    return windows[runs[windows[:, 0]] == runs[windows[:, -1]]]


def batch_of(frames: list[tuple[np.ndarray, np.ndarray]], codes: np.ndarray) -> Batch:
    """From each frame's image and labels, and (B, FRAMES, 6) poses."""
    images, static = (np.array(part, np.float32) for part in zip(*frames, strict=True))
    return Batch(
        images.reshape(len(codes), FRAMES, *images.shape[1:]),
        codes.astype(np.float32),
        static.reshape(len(codes), FRAMES, -1),
    )


class ViewLessons:
    """From the views that the default preset learns from, varied in the same way."""

    def __init__(self, sampler: Sampler, chances: np.ndarray, grid: RangeGrid, static: StaticCells, lifts: np.ndarray):
        """`lifts` say how far above its pose each view was taken."""
        bank = sampler.bank
        self.grid, self.code, self.sampler, self._static = grid, PoseCode.fitted(bank.poses[:, :3, 3]), sampler, static
        self._seen_from = bank.poses @ make_pose(np.eye(3)[None].repeat(len(bank), 0), np.outer(lifts, (0, 0, 1)))
        held = np.arange(len(bank))[:: max(VALIDATION_EVERY, len(bank) // _MOST_VALIDATED)]
        self._views = np.delete(np.arange(len(bank)), held)
        self._chances, self._tree = (
            chances[self._views] / chances[self._views].sum(),
            KDTree(bank.poses[self._views, :3, 3]),
        )
        self.windows, self.chances = len(self._views), chances
        alone = np.arange(len(held))[:, None].repeat(FRAMES, 1)
        self.validation = Trial(cache(lambda n: grid.project(bank.cloud(held.item(n)))[0]), bank.poses[held], alone)

    def draw(self, count: int, rng: np.random.Generator, labelled: bool = False) -> Batch:
        """A window is three views along a straight line, each turned its own way. Some are one view repeated."""
        bank, last = self.sampler.bank, rng.choice(self._views, count, p=self._chances)
        strides = yaw_rotation(rng.uniform(0, 2 * np.pi, count))[:, :, 0] * rng.uniform(
            0, _LONGEST_STRIDE_M, (count, 1)
        )
        line = bank.poses[last, None, :3, 3] + strides[:, None] * np.arange(FRAMES)[::-1, None]
        views = self._views[self._tree.query(line)[1].ravel()]
        changes, frames = self.sampler.vary(views, rng)[0], []
        for n, cloud in enumerate(self.sampler.clouds(changes)):
            image, winners = self.grid.project(cloud)
            static = np.zeros(len(winners) * labelled, bool)
            if labelled:
                stored = (winners >= 0) & (winners < changes.lengths[n])  # the rest are occluders
                points = bank.cloud(views[n]).T[winners[stored]]
                static[stored] = self._static.holds(transform(self._seen_from[views[n]], points))
            frames.append((image, static))
        codes = self.code.encode(bank.poses[views] @ make_pose(yaw_rotation(changes.turns), changes.shifts))
        batch, lone = batch_of(frames, codes.reshape(count, FRAMES, -1)), rng.random(count) < _LONE_SHARE
        for part in batch:
            part[lone, :-1] = part[lone, -1:]
        return batch
