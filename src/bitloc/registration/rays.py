"""Walking rays through a surfel grid: to learn what stops them, and to render views."""

import math

import numpy as np

from bitloc.jit import inline, kernel
from bitloc.registration.bricks import brick_at, page_at, voxel_at, voxel_in
from bitloc.registration.surfels import FLAT, SurfelGrid, normal_of, offset_of, opacity_of, thickness_of

Vector = tuple[float, float, float]


@inline
def _floor(value: float) -> int:
    return int(np.int64(math.floor(value)))  # on a GPU, math.floor gives a float


@inline
def _next_surfel(
    directory: np.ndarray, pages: np.ndarray, bricks: np.ndarray, surfels: np.ndarray,
    origin: Vector, direction: Vector, t: float, end: float,
) -> tuple[int, float, float]:  # fmt: skip
    """The next surfel that the ray meets after `t` (or -1), the range to it, and where to go on. Units: voxels."""
    (ox, oy, oz), (dx, dy, dz) = origin, direction
    per_x, per_y, per_z = 1 / (abs(dx) + 1e-12), 1 / (abs(dy) + 1e-12), 1 / (abs(dz) + 1e-12)
    while t < end:
        i, j, k = _floor(ox + t * dx), _floor(oy + t * dy), _floor(oz + t * dz)
        page = page_at(directory, i, j, k)
        brick = brick_at(pages, page, i, j, k)
        span = 0 if brick else 3 if page else 31  # an empty brick or page is crossed in one step
        leave = 1e-4 + max(
            t,
            min(
                ((i | span) + 1 - ox if dx >= 0 else ox - (i & ~span)) * per_x,
                ((j | span) + 1 - oy if dy >= 0 else oy - (j & ~span)) * per_y,
                ((k | span) + 1 - oz if dz >= 0 else oz - (k & ~span)) * per_z,
            ),
        )
        s = voxel_in(bricks, brick, i, j, k)
        if s >= 0:
            x, y, z = offset_of(surfels[s])
            x, y, z = x + i - ox, y + j - oy, z + k - oz
            if thickness_of(surfels[s]) < FLAT:
                nx, ny, nz = normal_of(surfels[s])
                hit = (nx * x + ny * y + nz * z) / (nx * dx + ny * dy + nz * dz)
                if t - 0.5 <= hit <= leave + 0.5:
                    return s, hit, leave
            else:
                hit = x * dx + y * dy + z * dz
                if x * x + y * y + z * z - hit * hit < 0.3:
                    return s, hit, leave
        t = leave
    return -1, end, end


@kernel
def count_rays(grid: SurfelGrid, origin: np.ndarray, points: np.ndarray, counts: np.ndarray) -> None:
    """Add up for each surfel the measured rays that ended on it, and those that went clean through it."""
    directory, pages, bricks, surfels, voxel = grid
    start = (origin[0] / voxel, origin[1] / voxel, origin[2] / voxel)
    for p in range(len(points)):
        x, y, z = points[p, 0] / voxel, points[p, 1] / voxel, points[p, 2] / voxel
        s = voxel_at(directory, pages, bricks, math.floor(x), math.floor(y), math.floor(z))
        if s >= 0:
            counts[s, 0] += 1
        x, y, z = x - start[0], y - start[1], z - start[2]
        length = math.sqrt(x * x + y * y + z * z)
        dx, dy, dz = direction = x / length, y / length, z / length
        s, hit, t = _next_surfel(directory, pages, bricks, surfels, start, direction, 0.0, length - 2)
        while s >= 0:
            # A ray that ends on the surfel's own plane only grazed it.
            nx, ny, nz = normal_of(surfels[s])
            beyond = (length - hit) * abs(nx * dx + ny * dy + nz * dz)
            if beyond > 1 or (thickness_of(surfels[s]) > FLAT and length - hit > 2):
                counts[s, 1] += 1
            s, hit, t = _next_surfel(directory, pages, bricks, surfels, start, direction, t, length - 2)


@inline
def cast(
    directory: np.ndarray, pages: np.ndarray, bricks: np.ndarray, surfels: np.ndarray, voxel: float,
    origin: Vector, direction: Vector, draw: float, max_range: float,
) -> float:  # fmt: skip
    """A ray's range, or infinity. It ends where the light left in it falls below its draw from (0, 1)."""
    start, t, light = (origin[0] / voxel, origin[1] / voxel, origin[2] / voxel), 0.0, 1.0
    while True:
        s, hit, t = _next_surfel(directory, pages, bricks, surfels, start, direction, t, max_range / voxel)
        if s < 0:
            return np.inf
        light *= 1 - opacity_of(surfels[s])
        if light <= draw:
            return hit * voxel


@kernel
def render(
    grid: SurfelGrid, origin: np.ndarray, directions: np.ndarray, draws: np.ndarray, max_ranges: np.ndarray
) -> np.ndarray:
    """What `cast` gives for each ray from one origin."""
    directory, pages, bricks, surfels, voxel = grid
    start, ranges = (origin[0], origin[1], origin[2]), np.empty(len(directions))
    for r in range(len(directions)):
        direction = directions[r, 0], directions[r, 1], directions[r, 2]
        ranges[r] = cast(directory, pages, bricks, surfels, voxel, start, direction, draws[r], max_ranges[r])
    return ranges


@kernel
def clearances(grid: SurfelGrid, origins: np.ndarray, directions: np.ndarray, max_ranges: np.ndarray) -> np.ndarray:
    """How far each ray gets from its own origin before it has lost most of its light, or infinity."""
    directory, pages, bricks, surfels, voxel = grid
    ranges = np.empty(len(origins))
    for r in range(len(origins)):
        start = origins[r, 0], origins[r, 1], origins[r, 2]
        direction = directions[r, 0], directions[r, 1], directions[r, 2]
        ranges[r] = cast(directory, pages, bricks, surfels, voxel, start, direction, 0.2, max_ranges[r])
    return ranges
