"""What spoils a sweep: rain, and things close by that travel with the sensor.

Each takes the echoes, the sensor's height above the floor, and a generator. The same seed gives the same things.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bitloc.geometry.poses import yaw_rotation
from bitloc.simulation import raycast
from bitloc.simulation.scene import PERSON, Rng
from bitloc.simulation.sensors import Echoes
from bitloc.simulation.world import solid

Nuisance = Callable[[Echoes, float, Rng], Echoes]

_LORRY = (14.0, 2.5, 3.8)
_NOISE_M = 0.02


def rain(echoes: Echoes, height: float, rng: Rng) -> Echoes:
    """Returns halve every 25 to 70 m, 2 to 10% of the rays end on a drop, and ranges err by 2 to 5 cm more."""
    half_lost_m, drops, noise = rng.uniform((25, 0.02, 0.02), (70, 0.1, 0.05))
    count, weather = len(echoes.ranges), int(rng.integers(1 << 32))
    rng = np.random.default_rng([weather, round(1e3 * abs(echoes.stamp))])  # each sweep meets other drops
    ranges = echoes.ranges + rng.normal(0, noise, count)
    ranges[rng.exponential(half_lost_m / np.log(2), count) < ranges] = np.inf
    struck = np.flatnonzero(rng.random(count) < drops)
    ranges[struck] = np.minimum(echoes.ranges[struck], 0.5 + rng.exponential(2.5, len(struck)))
    return replace(echoes, ranges=ranges)


def crowd(echoes: Echoes, height: float, rng: Rng) -> Echoes:
    """10 to 30 people, 0.8 to 5 m away."""
    people = rng.uniform((0.8, 0, 0), (5, 2 * np.pi, np.pi), (rng.integers(10, 31), 3))
    boxes = [_box(yaw_rotation(bearing) @ (away, 0, -height), PERSON, yaw) for away, bearing, yaw in people]
    return _behind(echoes, boxes, rng)


def lorry(echoes: Echoes, height: float, rng: Rng) -> Echoes:
    """Alongside, 0.8 to 2.5 m away; one time in three, on both sides."""
    sides = ((-1,), (1,), (-1, 1))[rng.integers(3)]
    bases = [(rng.uniform(-4, 6), side * (rng.uniform(0.8, 2.5) + _LORRY[1] / 2), -height) for side in sides]
    return _behind(echoes, [_box(np.array(base), _LORRY, rng.normal(0, 0.02)) for base in bases], rng)


def screen(echoes: Echoes, height: float, rng: Rng) -> Echoes:
    """A third to 85% of the field of view is covered by something within 1.2 m, such as the robot's load."""
    azimuths = np.arctan2(echoes.directions[:, 1], echoes.directions[:, 0])
    share, start, away = rng.uniform((1 / 3, 0, 0.2), (0.85, 1, 1.2))
    covered = (azimuths / np.ptp(azimuths) - start) % 1 < share
    near = rng.normal(away, _NOISE_M, len(azimuths)) / np.hypot(echoes.directions[:, 0], echoes.directions[:, 1])
    return replace(echoes, ranges=np.where(covered, np.minimum(near, echoes.ranges), echoes.ranges))


def _box(base: np.ndarray, size: tuple[float, float, float], yaw: float) -> np.ndarray:
    return solid(raycast.BOX, np.add(base, (0, 0, size[2] / 2)), np.divide(size, 2), yaw_rotation(yaw), 0.5)


def _behind(echoes: Echoes, solids: list[np.ndarray], rng: Rng) -> Echoes:
    ranges = raycast.first_hits(echoes.directions, np.array(solids)) + rng.normal(0, _NOISE_M, len(echoes.ranges))
    return replace(echoes, ranges=np.minimum(ranges, echoes.ranges))
