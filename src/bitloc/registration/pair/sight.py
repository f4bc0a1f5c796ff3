"""The space that a scan saw to be empty: a place is, when the rays on all four sides of it ended further away.

Inside a room or a tunnel, no surface can be nearer than every ray around it, however thin the rings are. This test
therefore does not mistake a scan's pattern for the scene's shape, as fitted normals can.
"""

import math
from typing import NamedTuple

import numpy as np

from bitloc.geometry.small import Vector, cross, dot, plus, row_at, scaled, unit
from bitloc.geometry.voxels import spread_index
from bitloc.jit import inline, kernel

_COLUMNS, _ROWS = 720, 230  # about half a degree
_WINDOW = 8  # cells: more than the gap between the rings of a 16-beam sensor
_SLIDES_M = (0.4, 1.3)
_CONE = 0.1  # radians: a slide this far off must be exposed too, or a wall that bends a little would count


class Sight(NamedTuple):
    image: np.ndarray
    """For each cell, the row in `rays` of its shortest ray, or 0. The columns wrap round by a window's width."""
    rays: np.ndarray
    """Column, row and range."""
    noise: float


@inline
def _pixel(place: Vector) -> tuple[float, float, float]:
    """Column, row and range. Azimuth is measured round a square, which keeps its order and needs no arctangent."""
    x, y, z = place
    distance, across = math.sqrt(dot(place, place)), y / (abs(x) + abs(y) + 1e-12)
    quarters = 1 + across if x >= 0 else 3 - across
    return quarters * (_COLUMNS / 4.0001), (z / distance + 1) * (_ROWS / 2.0001), distance


@kernel
def look(points: np.ndarray, viewpoint: Vector, look_at: int) -> tuple[np.ndarray, np.ndarray]:
    """The arrays of a `Sight`."""
    looked = min(len(points), look_at)
    image = np.zeros((_ROWS + 2 * _WINDOW, _COLUMNS + 2 * _WINDOW), np.int32)
    rays = np.empty((looked + 1, 3), np.float32)
    rays[0, 2] = np.inf
    for ray in range(1, looked + 1):
        point = row_at(points, spread_index(ray - 1, looked, len(points)), 0)
        u, v, distance = _pixel(plus(point, viewpoint, -1.0))
        if 1e-3 < distance < 1e6 and dot(point, point) > 0:
            rays[ray, 0], rays[ray, 1], rays[ray, 2] = u, v, distance
            i, j = np.uint32(int(v) + _WINDOW), np.uint32(int(u) + _WINDOW)
            image[i, j] = ray if distance < rays[np.uint32(image[i, j]), 2] else image[i, j]
    for row in range(len(image)):
        for column in range(_WINDOW):
            image[row, column] = image[row, column + _COLUMNS]
            image[row, column + _COLUMNS + _WINDOW] = image[row, column + _WINDOW]
    return image, rays


@inline
def _is_empty(image: np.ndarray, rays: np.ndarray, noise: float, place: Vector) -> bool:
    u, v, distance = _pixel(place)
    if not 0.3 < distance < 1e6:
        return False
    clear, row, column = 1.008 * distance + 0.04 + 4 * noise, int(v) + _WINDOW, int(u) + _WINDOW
    for ray in (image[row, column], image[row - 1, column], image[row + 1, column], image[row + 2, column]):
        if ray:  # most places lie on a surface, and the first ray met shows it
            if rays[ray, 2] < clear:
                return False
            break
    # Squared angles to the nearest ray in each quarter, negative where that ray stops short.
    a = b = c = d = np.inf
    for ring in range(1, _WINDOW + 1):
        for i in range(-ring, ring + 1):
            for j in range(-ring, ring + 1, 1 if abs(i) == ring or ring == 1 else 2 * ring):
                ray = image[np.uint32(row + i), np.uint32(column + j)]
                if ray:
                    right, up = rays[ray, 0] - u, rays[ray, 1] - v
                    right -= math.copysign(_COLUMNS, right) if abs(right) > _COLUMNS / 2 else 0.0
                    angle = math.copysign(right * right + up * up + 1e-9, rays[ray, 2] - clear)
                    a = angle if right >= 0 and up >= 0 and abs(angle) < abs(a) else a
                    b = angle if right >= 0 and up < 0 and abs(angle) < abs(b) else b
                    c = angle if right < 0 and up >= 0 and abs(angle) < abs(c) else c
                    d = angle if right < 0 and up < 0 and abs(angle) < abs(d) else d
        if min(a, b, c, d) < 0:
            return False
        if max(a, b, c, d) < np.inf:
            return True
    return False


@kernel
def seen_empty(sight: Sight, places: np.ndarray) -> np.ndarray:
    """For places given from the viewpoint."""
    image, rays, noise = sight
    empty = np.empty(len(places), np.bool_)
    for p in range(len(places)):
        empty[p] = _is_empty(image, rays, noise, row_at(places, p, 0))
    return empty


@kernel
def exposed(sight: Sight, points: np.ndarray, twist: np.ndarray) -> np.ndarray:
    """Which of a scan's own points a short slide along the twist, towards the viewpoint, would put in empty space.

    If none, the scene is the same all along the twist. Those that would are what can measure it.
    """
    image, rays, noise = sight
    shift, turn = (twist[0], twist[1], twist[2]), (twist[3], twist[4], twist[5])
    spin, found = math.sqrt(dot(turn, turn)) + 1e-9, np.zeros(len(points), np.bool_)
    for p in range(len(points)):
        point = row_at(points, p, 0)
        velocity = plus(shift, cross(turn, point), 1.0)
        inward = scaled(cross(turn, velocity), 1 / spin)
        for slide in _SLIDES_M:
            amount = -math.copysign(min(slide / math.sqrt(dot(velocity, velocity)), 0.5 / spin), dot(velocity, point))
            angle = amount * spin
            place = plus(plus(point, velocity, amount), inward, amount * angle * (0.5 - angle * angle / 24))
            place = plus(place, cross(turn, inward), amount * amount * angle / 6)
            if not found[p] and _is_empty(image, rays, noise, place):
                side = scaled(unit(cross(velocity, plus(point, (1e-3, 2e-3, 3e-3), 1.0))), _CONE * slide)
                other = cross(unit(velocity), side)
                for aside in (side, other, scaled(side, -1.0), scaled(other, -1.0)):
                    found[p] = _is_empty(image, rays, noise, plus(place, aside, 1.0))
                    if not found[p]:
                        break
    return found
