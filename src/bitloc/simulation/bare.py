"""Sites with too little in them to fix a pose, or only just enough."""

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import yaw_rotation
from bitloc.simulation import props
from bitloc.simulation.raycast import BOX, CYLINDER
from bitloc.simulation.routes import Route
from bitloc.simulation.scene import CAR, Rng, Scene
from bitloc.simulation.world import World

_OUT_OF_RANGE_M = 120.0
_Z_ALONG_X = np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]])
_ALONG_X, _ALONG_Y, _ABOUT_Z = (1.0, 0, 0, 0, 0, 0), (0.0, 1, 0, 0, 0, 0), (0.0, 0, 0, 0, 0, 1)


def tunnel(fixed: Rng, daily: Rng, length: float = 200.0, lamp_spacing: float | None = None) -> Scene:
    """A straight round bore whose ends are out of range: bare, or with evenly spaced lamps."""
    world = World((length + 2 * _OUT_OF_RANGE_M, 20), fixed)
    radius, middle = fixed.uniform(4.6, 5.4), length / 2 + _OUT_OF_RANGE_M
    world.add(CYLINDER, (middle, 10, 1.5), (radius, radius, middle), _Z_ALONG_X, 0.35)
    for x in np.arange(0, 2 * middle, lamp_spacing) if lamp_spacing else ():
        world.box((x, 10 + radius - 0.7, 3), (0.6, 0.9, 0.5), reflectivity=0.9)
    route = Route(_along_x(length, 10, 0), speed=8.0, sensor_height=1.8, lane=1.6)
    return Scene(world, route, traffic=((CAR, -1.6, -8.0, 150.0),), symmetries=() if lamp_spacing else (_ALONG_X,))


def pipe(fixed: Rng, daily: Rng, length: float = 40.0) -> Scene:
    """A round pipe with no floor, crawled off its centre."""
    world, radius = World((length + 2 * _OUT_OF_RANGE_M, 20), fixed), fixed.uniform(0.8, 3.0)
    middle = length / 2 + _OUT_OF_RANGE_M
    world.add(CYLINDER, (middle, 10, 5), (radius, radius, middle), _Z_ALONG_X, 0.35)
    route = Route(_along_x(length, 10, 5), speed=0.8, sensor_height=-0.35 * radius, lane=0.2 * radius)
    return Scene(world, route, symmetries=(_ALONG_X, (0.0, 5, -10, 1, 0, 0)))


def gallery(
    fixed: Rng, daily: Rng, length: float = 60.0, bend_radius: float | None = None, slope: float = 0.0,
    post_spacing: float | None = None,
) -> Scene:  # fmt: skip
    """A square mine tunnel: straight or curved, level or a ramp, bare or with thin posts along one wall."""
    width, height, piece = fixed.uniform(3.5, 8), fixed.uniform(3, 5), 10.0
    if bend_radius:  # short enough that the steps between straight pieces are lost in the noise
        piece = 0.1 if slope else 0.5
    beyond = min(_OUT_OF_RANGE_M, 1.2 * bend_radius) if bend_radius else _OUT_OF_RANGE_M
    bend, pitch = 1 / bend_radius if bend_radius else 0.0, Rotation.from_euler("y", -np.arctan(slope)).as_matrix()
    span = length + 2 * beyond
    reach = min(span, 2 * bend_radius) if bend_radius else span
    start = np.array([10 + (bend_radius or 0), 10, 2 + span * abs(slope)])
    world = World((start[0] + reach + 10, reach + 20 if bend else 20), fixed)

    def centre(along: float) -> np.ndarray:
        chord = along * np.sinc(along * bend / (2 * np.pi))
        return start + yaw_rotation(along * bend / 2) @ (chord, 0, along * slope)

    def put(shape: int, along: float, offset: tuple[float, float], half: tuple[float, float, float]) -> None:
        axes = yaw_rotation(along * bend) @ pitch
        world.add(shape, centre(along) + axes @ (0, *offset), half, axes, 0.35)

    for along in np.arange(0, span, piece):
        for side in (-1, 1):
            put(BOX, along, (side * (width / 2 + 0.2), height / 2), (0.7 * piece, 0.2, height / 2 + 0.3))
            put(BOX, along, (0, height / 2 + side * (height / 2 + 0.2)), (0.7 * piece, width / 2 + 0.3, 0.2))
    for along in np.arange(0, span, post_spacing) if post_spacing else ():
        put(CYLINDER, along, (width / 2 - 0.35, height / 2), (0.08, 0.08, height / 2))
    line = np.array([centre(along) for along in np.arange(beyond, beyond + length)])
    spin = np.array([0, 0, bend])
    twist = (*(np.array([1, 0, slope]) - np.cross(spin, start)), *spin)
    route = Route(line, speed=3.0, sensor_height=1.5, lane=0.15 * width)
    return Scene(world, route, symmetries=() if post_spacing else (twist,))


def hall(fixed: Rng, daily: Rng, length: float = 40.0) -> Scene:
    """A long empty room. Only its end walls fix a pose along it."""
    width, height = fixed.uniform(4, 8), fixed.uniform(3, 5)
    world = World((length + 10, 20), fixed)
    props.walls(world, (5, 5), (length + 5, 5 + width), height)
    world.box((length / 2 + 5, 5 + width / 2, height), (length + 1, width + 1, 0.2))
    line = np.array([(8, 5 + width / 2, 0), (2 + length, 5 + width / 2, 0)])
    return Scene(world, Route(line, speed=2.0, sensor_height=1.2, lane=0.7, corner_m=0.5))


def apron(fixed: Rng, daily: Rng, length: float = 60.0, rail: bool = False, post_spacing: float | None = None) -> Scene:
    """Flat open ground: bare, or beside a guard rail, or beside a row of posts, or both."""
    world, middle = World((length + 2 * _OUT_OF_RANGE_M, 2 * _OUT_OF_RANGE_M), fixed), length / 2 + _OUT_OF_RANGE_M
    y = _OUT_OF_RANGE_M + fixed.uniform(2.5, 5)
    if rail:
        world.box((middle, y - 0.12, 0.5), (2 * middle, 0.08, 0.35))
    for x in np.arange(0, 2 * middle, post_spacing) if post_spacing else ():
        world.post((x, y, 0), 0.08, 0.85 if rail else 1.5)
    symmetries = () if post_spacing else (_ALONG_X,) if rail else (_ALONG_X, _ALONG_Y, _ABOUT_Z)
    return Scene(world, Route(_along_x(length, _OUT_OF_RANGE_M, 0), 8.0, 1.8), symmetries=symmetries)


def _along_x(length: float, y: float, z: float) -> np.ndarray:
    return np.array([(_OUT_OF_RANGE_M, y, z), (_OUT_OF_RANGE_M + length, y, z)])
