"""Casting rays at solids and a height field."""

import math

import numpy as np

from bitloc.jit import inline, kernel

BOX, CYLINDER, SPHERE = 0, 1, 2
# A solid is a row: the 3×4 map from the world to a shape that spans -1 to 1, then these.
SHAPE, REFLECTIVITY, DEPTH, TOP, ROW = 12, 13, 14, 15, 16
CELL_M = 2.0

Vector = tuple[float, float, float]


@inline
def _slab(start: float, step: float, near: float, far: float) -> tuple[float, float]:
    step = step if abs(step) > 1e-12 else 1e-12
    a, b = (-1 - start) / step, (1 - start) / step
    return max(near, min(a, b)), min(far, max(a, b))


@inline
def _to_shape(solids: np.ndarray, s: int, v: Vector, is_point: float) -> Vector:
    return (
        solids[s, 0] * v[0] + solids[s, 1] * v[1] + solids[s, 2] * v[2] + solids[s, 3] * is_point,
        solids[s, 4] * v[0] + solids[s, 5] * v[1] + solids[s, 6] * v[2] + solids[s, 7] * is_point,
        solids[s, 8] * v[0] + solids[s, 9] * v[1] + solids[s, 10] * v[2] + solids[s, 11] * is_point,
    )


@inline
def _hit(solids: np.ndarray, s: int, origin: Vector, direction: Vector, free_path: float) -> float:
    """The range to solid `s`, or infinity. From inside, its far wall is hit. Foliage lets a ray in by its depth."""
    ox, oy, oz = _to_shape(solids, s, origin, 1.0)
    dx, dy, dz = _to_shape(solids, s, direction, 0.0)
    shape = solids[s, SHAPE]
    near, far = _slab(oz, dz, -np.inf, np.inf)
    if shape == BOX:
        near, far = _slab(ox, dx, near, far)
        near, far = _slab(oy, dy, near, far)
    else:
        z = 1.0 if shape == SPHERE else 0.0
        a = dx * dx + dy * dy + z * dz * dz + 1e-18
        b = ox * dx + oy * dy + z * oz * dz
        discriminant = b * b - a * (ox * ox + oy * oy + z * oz * oz - 1)
        if discriminant < 0:
            return np.inf
        near, far = max(near, (-b - math.sqrt(discriminant)) / a), min(far, (-b + math.sqrt(discriminant)) / a)
    if solids[s, DEPTH] > 0:
        near = max(near, 0.0) + free_path * solids[s, DEPTH]
    if near > far or far <= 0:
        return np.inf
    return near if near > 0 else far


@kernel
def _brightness(solids: np.ndarray, s: int, origin: Vector, direction: Vector, distance: float) -> float:
    """Reflectivity, dimmed by the angle of incidence."""
    point = (
        origin[0] + distance * direction[0],
        origin[1] + distance * direction[1],
        origin[2] + distance * direction[2],
    )
    x, y, z = _to_shape(solids, s, point, 1.0)
    if solids[s, SHAPE] == BOX:
        face = max(abs(x), abs(y), abs(z))
        x, y, z = 1.0 * (abs(x) == face), 1.0 * (abs(y) == face), 1.0 * (abs(z) == face)
    elif solids[s, SHAPE] == CYLINDER:
        x, y, z = (0.0, 0.0, 1.0) if abs(z) > 1 - 1e-6 else (x, y, 0.0)
    along = length = 0.0
    for axis in range(3):
        component = solids[s, axis] * x + solids[s, 4 + axis] * y + solids[s, 8 + axis] * z
        along += component * direction[axis]
        length += component * component
    return solids[s, REFLECTIVITY] * (0.3 + 0.7 * abs(along) / math.sqrt(length + 1e-18))


@inline
def ground_height(heights: np.ndarray, u: float, v: float) -> float:
    """Bilinear height at grid coordinates; level beyond the edge."""
    u, v = min(max(u, 0.0), heights.shape[0] - 1.001), min(max(v, 0.0), heights.shape[1] - 1.001)
    i, j = int(u), int(v)
    low = heights[i, j] + (u - i) * (heights[i + 1, j] - heights[i, j])
    high = heights[i, j + 1] + (u - i) * (heights[i + 1, j + 1] - heights[i, j + 1])
    return low + (v - j) * (high - low)


@kernel
def cast(
    origins: np.ndarray, directions: np.ndarray, times: np.ndarray, free_paths: np.ndarray, max_range: float,
    solids: np.ndarray, starts: np.ndarray, members: np.ndarray, heights: np.ndarray, steepest: float,
    movers: np.ndarray, velocities: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """Each ray's range (infinity for a miss) and brightness, with x and y counted from the grid's corner.

    Grid cell c holds the solids `members[starts[c]:starts[c + 1]]`, tallest first.
    """
    ranges, brightness = np.full(len(origins), np.inf), np.zeros(len(origins))
    for ray in range(len(origins)):
        ox, oy, oz = origin = origins[ray, 0], origins[ray, 1], origins[ray, 2]
        dx, dy, dz = direction = directions[ray, 0], directions[ray, 1], directions[ray, 2]
        best, t, closing = max_range, 0.0, steepest * math.hypot(dx, dy) - dz
        while closing > 0 and t < max_range:  # each step is the longest that cannot pass through the ground
            gap = oz + t * dz - ground_height(heights, (ox + t * dx) / CELL_M, (oy + t * dy) / CELL_M)
            if gap < 2e-3:
                best, brightness[ray] = t, 0.15 * (0.3 + 0.7 * abs(dz))
                break
            t += gap / closing

        i, j, t, struck = math.floor(ox / CELL_M), math.floor(oy / CELL_M), 0.0, -1
        while t < best and 0 <= i < heights.shape[0] and 0 <= j < heights.shape[1]:
            to_x = ((i + (dx > 0)) * CELL_M - ox) / dx if dx != 0 else np.inf
            to_y = ((j + (dy > 0)) * CELL_M - oy) / dy if dy != 0 else np.inf
            leave = min(to_x, to_y, best)
            cell = i * heights.shape[1] + j
            for m in range(starts[cell], starts[cell + 1]):
                if solids[members[m], TOP] < oz + min(t * dz, leave * dz):
                    break
                distance = _hit(solids, members[m], origin, direction, free_paths[ray])
                if distance < best:
                    best, struck = distance, members[m]
            t = leave
            if to_x < to_y:
                i += 1 if dx > 0 else -1
            else:
                j += 1 if dy > 0 else -1
        if struck >= 0:
            brightness[ray] = _brightness(solids, struck, origin, direction, best)

        for m in range(len(movers)):
            relative = (ox - velocities[m, 0] * times[ray], oy - velocities[m, 1] * times[ray], oz)
            distance = _hit(movers, m, relative, direction, 0.0)
            if distance < best:
                best, brightness[ray] = distance, _brightness(movers, m, relative, direction, distance)
        if best < max_range:
            ranges[ray] = best
    return ranges, brightness


@kernel
def first_hits(directions: np.ndarray, solids: np.ndarray) -> np.ndarray:
    """The range from the origin to the nearest of a few solids, or infinity."""
    ranges = np.full(len(directions), np.inf)
    for s in range(len(solids)):
        for ray in range(len(directions)):
            direction = directions[ray, 0], directions[ray, 1], directions[ray, 2]
            ranges[ray] = min(ranges[ray], _hit(solids, s, (0.0, 0.0, 0.0), direction, 0.0))
    return ranges
