"""Things that several scenes are furnished with."""

import numpy as np

from bitloc.geometry.poses import yaw_rotation
from bitloc.simulation.world import Triple, World


def car(world: World, rng: np.random.Generator, base: Triple, yaw: float) -> None:
    length, height, paint = rng.uniform(3.7, 4.9), rng.uniform(0.6, 0.9), rng.uniform(0.1, 0.9)
    world.box(np.add(base, (0, 0, 0.2)), (length, 1.8, height), yaw, paint)
    world.box(np.add(base, (0, 0, 0.2 + height)), (length * rng.uniform(0.5, 0.75), 1.6, 0.55), yaw, 0.1)


def tree(world: World, rng: np.random.Generator, x: float, y: float) -> None:
    trunk, crown = rng.uniform(2.2, 4), rng.uniform(1.2, 2.8)
    world.post((x, y, -0.3), rng.uniform(0.12, 0.3), trunk + crown, 0.3)
    for _ in range(3):
        centre = np.add((x, y, trunk + crown), rng.normal(0, 0.25 * crown, 3))
        world.blob(centre, crown * rng.uniform(0.6, 1.0, 3), depth=0.5)


def building(world: World, rng: np.random.Generator, front: Triple, facing: float, width: float) -> None:
    """A house whose front is centred on `front` and looks along `facing`, often with a bay or a porch."""
    axes = yaw_rotation(facing)
    depth, height, paint = rng.uniform(7, 12), rng.uniform(4, 14), rng.uniform(0.2, 0.7)
    yaw = facing + (rng.normal(0, 0.08) if rng.random() < 0.3 else 0)
    world.box(front + axes @ (-depth / 2, 0, -1.5), (depth, width, height + 1.5), yaw, paint)
    for _ in range(rng.integers(0, 3)):
        size = (rng.uniform(1, 3), rng.uniform(1.5, 4), rng.uniform(3.5, height + 1))
        world.box(front + axes @ (0, rng.uniform(-0.3, 0.3) * width, -1), size, yaw, paint * 0.8)


def walls(world: World, low: tuple[float, float], high: tuple[float, float], height: float) -> None:
    """Four walls around a rectangle."""
    (x, y), (length, width) = np.add(low, high) / 2, np.subtract(high, low)
    for side in (-1, 1):
        world.box((x, y + side * (width / 2 + 0.15), -1), (length, 0.3, height + 1))
        world.box((x + side * (length / 2 + 0.15), y, -1), (0.3, width, height + 1))
