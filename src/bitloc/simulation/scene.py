"""What every kind of site provides."""

from dataclasses import dataclass, field

import numpy as np

from bitloc.simulation.routes import Route
from bitloc.simulation.sensors import Sensor, SpinningSensor
from bitloc.simulation.world import World

Rng = np.random.Generator
CAR, PERSON = (4.4, 1.8, 1.5), (0.4, 0.5, 1.75)


@dataclass(frozen=True, eq=False)
class Scene:
    world: World
    route: Route
    sensor: Sensor = field(default_factory=SpinningSensor)
    traffic: tuple[tuple[tuple[float, float, float], float, float, float], ...] = ()
    """Streams of movers along the route: their size, offset to the right, speed and mean spacing."""
    symmetries: tuple[tuple[float, ...], ...] = ()
    """The twists (velocity at the world's origin, then spin) that leave the world as it is, so cannot be seen."""
