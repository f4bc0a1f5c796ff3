"""The kinds of site. A seed fixes what is built; the day decides what is parked, moved, grown or rebuilt."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from bitloc.geometry.poses import yaw_rotation
from bitloc.simulation import props
from bitloc.simulation.bare import apron, gallery, hall, pipe, tunnel
from bitloc.simulation.landforms import dunes, hills, open_pit, river_bed
from bitloc.simulation.routes import Route
from bitloc.simulation.scene import CAR, PERSON, Rng, Scene
from bitloc.simulation.sensors import NarrowSensor, SpinningSensor
from bitloc.simulation.world import World


def town(fixed: Rng, daily: Rng, length: float = 1000.0, loop: bool = False, rebuilt: float = 0.0) -> Scene:
    """A street grid on gentle hills. Each day has its own parked cars, and 4% of the houses in another shape.

    The route winds through it or, as a `loop`, goes round it and a little further. In the streets nearest
    the last share `rebuilt` of the route, every house, wall, tree and lamp is another.
    """
    side = max(1, round(length / 290) if loop else int(np.ceil(np.sqrt(length / 60 + 1) - 1)))
    xs, ys = (70 + np.append(0, np.cumsum(fixed.uniform(60, 85, side))) for _ in range(2))
    world = World((xs[-1] + 70, ys[-1] + 70), fixed, relief=0.5)
    snake = [(x, y, 0) for row, y in enumerate(ys) for x in (xs[:: -1 if row % 2 else 1][[0, -1]])]
    ring = [(xs[i], ys[j], 0) for i, j in ((0, 0), (-1, 0), (-1, -1), (0, -1), (0, 0), (1, 0))]
    route = _cut(ring, np.inf) if loop else _cut(snake, length)
    for streets, crossings, yaw in ((ys, xs, 0.0), (xs, ys, np.pi / 2)):
        for street in streets:
            for start, end in pairwise([10, *crossings, crossings[-1] + 60]):
                for hand in (-1, 1):
                    origin = np.array([street, 0, 0] if yaw else [0, street, 0])
                    side_of_block = origin, yaw, hand, start + 10, end - 10
                    middle = origin + yaw_rotation(yaw) @ ((start + end) / 2, 0, 0)
                    if np.linalg.norm(route - middle, axis=1).argmin() >= (1 - rebuilt) * len(route):
                        _street_side(
                            World((1, 1), np.random.default_rng(0)), fixed, daily, *side_of_block
                        )  # draws what it would have
                        anew = np.random.default_rng([hand + 1, *(100 * middle).astype(int).tolist()])
                        _street_side(world, anew, daily, *side_of_block)
                    else:
                        _street_side(world, fixed, daily, *side_of_block)
    traffic = ((CAR, 1.75, 8.0, 90.0), (CAR, -1.75, -8.0, 90.0), (PERSON, 7.0, 1.3, 50.0), (PERSON, -7.0, -1.3, 50.0))
    return Scene(world, Route(route, speed=8.0, sensor_height=1.8, lane=1.75, corner_m=5), traffic=traffic)


def _street_side(
    world: World, fixed: Rng, daily: Rng, origin: np.ndarray, yaw: float, hand: int, start: float, end: float
) -> None:
    def at(along: float, out: float) -> np.ndarray:
        return origin + yaw_rotation(yaw) @ (along, hand * out, 0)

    along = start
    while along + (width := fixed.uniform(7, 17)) < end:
        plot = np.random.default_rng(fixed.integers(1 << 32))
        plot = daily if daily.random() < 0.04 else plot
        if plot.random() < 0.88:
            props.building(world, plot, at(along + width / 2, plot.uniform(9, 15)), yaw - hand * np.pi / 2, width)
        if plot.random() < 0.3:
            world.box(at(along + width / 2, 8.2) - (0, 0, 0.4), (width, 0.25, plot.uniform(1.1, 2)), yaw)
        along += width + fixed.uniform(0, 6)
    for along in fixed.uniform(start, end, fixed.poisson((end - start) / 22)):
        props.tree(world, fixed, *at(along, fixed.uniform(6.8, 7.8))[:2])
    for along in np.arange(start + fixed.uniform(0, 15), end, 28):
        world.post(at(along, 6.3), 0.09, 7)
    for along in np.arange(start + 3, end - 3, 6):
        if daily.random() < 0.35:
            props.car(world, daily, at(along + daily.normal(0, 0.4), 4.8), yaw + daily.normal(0, 0.03))


def underpass(fixed: Rng, daily: Rng, length: float = 200.0) -> Scene:
    """A street that runs through a bare square tunnel of that length."""
    world, street = World((length + 320, 100), fixed), 70.0
    entry, origin = 90 + street, np.array([0, 50, 0])
    for hand in (-1, 1):
        world.box((entry + length / 2, 50 + 4.75 * hand, 0), (length, 0.5, 5))
        for start, end in ((10, entry - 3), (entry + length + 3, length + 310)):
            _street_side(world, fixed, daily, origin, 0.0, hand, start, end)
    world.box((entry + length / 2, 50, 5), (length, 10, 0.5))
    return Scene(world, Route(np.array([(90, 50, 0), (entry + length + street, 50, 0)]), 8.0, 1.8, lane=1.75))


def car_park(fixed: Rng, daily: Rng, floors: int = 3) -> Scene:
    """Identical decks joined by ramps. Only the day's cars tell one from another."""
    world, storey = World((80, 60), fixed), 3.0
    props.walls(world, (10, 10), (70, 49), floors * storey)
    core = (fixed.uniform(25, 50), 27, 0), (fixed.uniform(4, 8), 5, floors * storey)
    world.box(*core)
    waypoints = []
    for z in np.arange(floors) * storey:
        world.box((40, 27, z + storey - 0.3), (60, 34, 0.3))
        for x in (17.5, 62.5):
            world.box((x, 46.5, z + storey - 0.3), (15, 5, 0.3))
        world.box((40, 46.5, z + storey / 2 - 0.3), (30.15, 5, 0.3), pitch=np.arctan(storey / 30))
        for y in (12.6, 24.5, 29.5, 41.4):
            for bay, x in enumerate(np.arange(20, 61, 2.6)):
                if bay % 3 == 0:
                    world.box((x - 1.3, y, z), (0.5, 0.5, storey))
                if daily.random() < 0.5:
                    props.car(world, daily, (x, y + daily.normal(0, 0.15), z), np.pi / 2 + daily.normal(0, 0.03))
        waypoints += [(14, 46.5, z), (14, 18.5, z), (66, 18.5, z), (66, 46.5, z), (55, 46.5, z), (25, 46.5, z + storey)]
    return Scene(world, Route(np.array(waypoints[:-3]), speed=3.0, sensor_height=1.7, lane=0.8, corner_m=1.5))


def terrain(fixed: Rng, daily: Rng, length: float = 400.0, objects_per_hectare: float = 25.0) -> Scene:
    """Open rolling ground with scattered rocks and trees."""
    size = (length + 160, 240)
    world = World(size, fixed, relief=2.0, hill_m=16)
    xs = np.arange(80, length + 90, 10)
    waypoints = np.column_stack([xs, 120 + 25 * np.sin(xs / 45 + fixed.uniform(0, 6)), 0 * xs])
    for x, y in fixed.uniform((0, 0), size, (int(objects_per_hectare * size[0] * size[1] / 1e4), 2)):
        if abs(y - np.interp(x, xs, waypoints[:, 1])) > 6:
            if fixed.random() < 0.5:
                props.tree(world, fixed, x, y)
            else:
                world.blob((x, y, 0.2), fixed.uniform(0.5, 2.2, 3))
    return Scene(world, Route(_cut(waypoints, length), speed=4.0, sensor_height=1.6, lane=1.0, sway_deg=(4, 4, 0)))


def courtyard(fixed: Rng, daily: Rng) -> Scene:
    """Buildings around a planted yard, walked with a 70° sensor in the hand."""
    length, width = fixed.uniform(42, 54), fixed.uniform(30, 38)
    world = World((length + 50, width + 50), fixed, relief=0.08, hill_m=10)
    centre = np.array([length / 2 + 25, width / 2 + 25, 0])
    for quarter in range(4):
        out, span = (length / 2, width / 2) if quarter % 2 == 0 else (width / 2, length / 2)
        axes, along = yaw_rotation(quarter * np.pi / 2), -span - 3
        while along < span:
            front = fixed.uniform(6, 13)
            base = centre + axes @ (out + fixed.uniform(0, 3), along + front / 2, 0)
            props.building(world, fixed, base, (quarter + 2) * np.pi / 2, front)
            along += front
    corners = np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)] * 2) * (length / 2 - 8, width / 2 - 8, 0)
    for index, spot in enumerate(fixed.uniform(-0.5, 0.5, (70, 3)) * (length, width, 0)):
        if abs((abs(spot) - abs(corners[0]))[:2].max()) < 2.8:
            continue
        if index % 4 == 0:
            props.tree(world, fixed, *(centre + spot)[:2])
        elif index % 4 == 1:
            world.blob(centre + spot + (0, 0, 0.4), fixed.uniform(0.5, 1.0, 3), depth=0.15)
        elif index % 4 == 2:
            world.box(centre + spot, fixed.uniform((0.5, 0.4, 0.5), (2.0, 1.0, 1.4)), fixed.uniform(0, 3))
        elif daily.random() < 0.5:
            world.box(centre + spot, (0.6, 0.6, 1.1), daily.uniform(0, 3))
    route = Route(centre + corners, speed=1.2, sensor_height=1.4, lane=0.5, corner_m=2, sway_deg=(8, 12, 50))
    return Scene(world, route, NarrowSensor(), traffic=((PERSON, -1.4, -1.2, 40.0),))


def orchard(fixed: Rng, daily: Rng, rows: int = 6, row_length: float = 50.0) -> Scene:
    """Rows of trees grown from one pattern. They differ by about 10 cm, and their leaves stir from day to day."""
    world = World((row_length + 40, 4 * rows + 44), fixed, relief=0.05, hill_m=10)
    pattern = fixed.normal((0, 0, 2.1), (0.45, 0.35, 0.5), (12, 3))
    for y in 20 + 4 * np.arange(rows + 1):
        for x in np.arange(20, 20 + row_length, 2.5):
            foot = fixed.normal(np.array([x, y, 0]), (0.06, 0.06, 0))
            world.post(foot - (0, 0, 0.2), fixed.uniform(0.06, 0.09), 2.0, 0.3)
            for clump in pattern * fixed.normal(1, 0.04) + fixed.normal(0, 0.1, pattern.shape):
                world.blob(foot + clump + daily.normal(0, 0.015, 3), fixed.uniform(0.25, 0.4, 3), depth=0.12)
    ends = np.array([16, 22 + row_length])
    snake = [(x, 22 + 4 * row, 0) for row in range(rows) for x in ends[:: -1 if row % 2 else 1]]
    return Scene(
        world, Route(np.array(snake), speed=1.5, sensor_height=1.2, lane=0.25, corner_m=0.8, sway_deg=(3, 3, 4))
    )


def corridor(fixed: Rng, daily: Rng, length: float = 50.0) -> Scene:
    """An indoor passage with door frames and cabinets, and boxes that come and go."""
    world, width = World((length + 14, 12), fixed), fixed.uniform(2.4, 3.0)
    props.walls(world, (5, 5), (length + 9, 5 + width), 2.8)
    world.box((length / 2 + 7, 6.5, 2.8), (length + 6, 5, 0.2))
    for wall in (5, 5 + width):
        for x in fixed.uniform(6, length + 8, int(length / 4)):
            world.box((x, wall, 0), fixed.uniform((0.2, 0.3, 0.9), (1.4, 0.9, 2.8)), 0, fixed.uniform(0.2, 0.8))
        for x in daily.uniform(6, length + 8, int(length / 25)):
            world.box((x, wall, 0), daily.uniform(0.4, 0.8, 3))
    line = np.array([(7, 5 + width / 2, 0), (7 + length, 5 + width / 2, 0)])
    return Scene(
        world, Route(line, speed=1.0, sensor_height=0.7, lane=0.3, corner_m=0.5), SpinningSensor(16, 900, 15, -15)
    )


def warehouse(fixed: Rng, daily: Rng, aisles: int = 4, bays: int = 9, turnover: float = 0.3) -> Scene:
    """Aisles of identical racks. Only the loads tell them apart, and each day the share `turnover` is another."""
    bay, pitch, tiers = 2.8, 2.4 + fixed.uniform(2.8, 3.4), (0.1, 1.9, 3.7)
    east, north = 17 + bays * bay, 5 + aisles * pitch + 2.6
    world = World((east + 5, north + 5), fixed)
    props.walls(world, (5, 5), (east, north), 7)
    world.box(((5 + east) / 2, (5 + north) / 2, 7), (east - 4, north - 4, 0.2))
    world.box((5.7, fixed.uniform(8, north - 3), 0), (1.4, fixed.uniform(2, 5), 2.6))
    for y in (6.3 + pitch * np.arange(aisles + 1)[:, None] + (-0.6, 0.6)).ravel():
        for x in 11 + bay * np.arange(bays + 1):
            world.box((x, y, 0), (0.1, 1.1, 5.5))
        for z in tiers:
            world.box((11 + bays * bay / 2, y, z - 0.1), (bays * bay, 1.1, 0.1))
            for x in 11 + bay / 2 * (0.5 + np.arange(2 * bays)):
                usual, today = fixed.random(2), daily.random(3)
                stocked, height = today[:2] if today[2] < turnover else usual
                if stocked < 0.75:
                    world.box((x, y, z), (1.1, 1.0, 0.7 + 0.8 * height))
    ends = np.array([8.5, east - 3])
    snake = [(x, 6.3 + pitch * (row + 0.5), 0) for row in range(aisles) for x in ends[:: -1 if row % 2 else 1]]
    route = Route(np.array(snake), speed=1.5, sensor_height=1.0, lane=0.3, corner_m=0.8)
    return Scene(world, route, SpinningSensor(16, 900, 15, -15))


def _cut(waypoints: list | np.ndarray, length: float) -> np.ndarray:
    """The first `length` metres of a polyline, a point a metre."""
    points = np.array(waypoints, float)
    along = np.append(0, np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1)))
    return np.stack([np.interp(np.arange(0, min(length, along[-1])), along, axis) for axis in points.T], 1)


SCENES: dict[str, Callable[..., Scene]] = {
    scene.__name__: scene
    for scene in (
        town, underpass, car_park, terrain, courtyard, orchard, corridor, warehouse, tunnel, pipe, gallery, hall,
        apron, hills, dunes, river_bed, open_pit,
    )
}  # fmt: skip
