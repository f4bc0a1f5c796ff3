"""Open ground with nothing on it."""

import numpy as np
from scipy.ndimage import gaussian_filter

from bitloc.simulation.raycast import CELL_M
from bitloc.simulation.routes import Route
from bitloc.simulation.scene import Rng, Scene
from bitloc.simulation.world import World

_MARGIN_M = 90.0


def hills(fixed: Rng, daily: Rng, length: float = 200.0, relief: float = 1.2, hill_m: float = 8.0) -> Scene:
    """Rolling ground, whose height has the deviation `relief`."""
    return _crossed(World(_size(length), fixed, relief, hill_m), fixed, length)


def dunes(fixed: Rng, daily: Rng, length: float = 200.0, relief: float = 1.0, crest_m: float = 30.0) -> Scene:
    """Wavering ridges about `crest_m` apart, steeper on their lee side."""
    world, wind = World(_size(length), fixed), fixed.uniform(0, np.pi)
    x, y = CELL_M * np.indices(world.heights.shape)
    phase = 2 * np.pi * (x * np.cos(wind) + y * np.sin(wind)) / crest_m + 1.2 * _noise(world, fixed, 14)
    world.heights = relief * (1 + 0.3 * _noise(world, fixed, 10)) * (np.sin(phase) + 0.25 * np.sin(2 * phase))
    return _crossed(world, fixed, length)


def river_bed(fixed: Rng, daily: Rng, length: float = 200.0, depth: float = 3.0) -> Scene:
    """A dry channel that meanders between low banks, with bars on its floor."""
    world = World(_size(length), fixed)
    aside = CELL_M * np.arange(world.heights.shape[1]) - _MARGIN_M - 7 * _noise(world, fixed, 15)
    world.heights = 0.3 * _noise(world, fixed, 5) - depth * np.exp(-((aside / 16) ** 4))
    return _crossed(world, fixed, length)


def open_pit(fixed: Rng, daily: Rng, length: float = 100.0, depth: float = 14.0) -> Scene:
    """A lopsided bowl with benches, and spoil on its floor."""
    world = World(_size(length), fixed)
    x, y = CELL_M * np.indices(world.heights.shape) - np.reshape(_size(length), (2, 1, 1)) / 2
    level = ((np.hypot(x * 60 / (length + 20), y) + 5 * _noise(world, fixed, 14) - 15) / 18).clip(0, 4)
    world.heights = depth / 4 * (level - np.sin(2 * np.pi * level) / (2 * np.pi)) + 0.25 * _noise(world, fixed, 4)
    return _crossed(world, fixed, length)


def _size(length: float) -> tuple[float, float]:
    return length + 2 * _MARGIN_M, 2 * _MARGIN_M


def _noise(world: World, rng: Rng, metres: float) -> np.ndarray:
    noise = gaussian_filter(rng.normal(size=world.heights.shape), metres / CELL_M, mode="wrap")
    return (noise - noise.mean()) / noise.std()


def _crossed(world: World, rng: Rng, length: float) -> Scene:
    along = np.arange(0.0, length + 1, 2)
    line = np.column_stack([_MARGIN_M + along, _MARGIN_M + 8 * np.sin(along / 30 + rng.uniform(0, 6)), 0 * along])
    return Scene(world, Route(line, speed=3.0, sensor_height=2.0, lane=1.5, sway_deg=(4, 4, 0)))
