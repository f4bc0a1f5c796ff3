"""Rendering views on the device, by the function that walks rays on the CPU."""

from collections.abc import Iterator

import numpy as np
from numba import cuda

from bitloc.engine.cuda.runtime import Array, Stream, device_function, device_kernel
from bitloc.mapping.views import RANGE_NOISE, Renderer
from bitloc.registration.rays import cast

_BATCH = 256
_GRID = "Tuple((int32[:, :, ::1], uint32[:, ::1], uint32[:, ::1], uint32[::1], float64))"


def render_scans(renderer: Renderer, poses: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The points of `Renderer.scan` for each T_local_sensor.

    A ray that meets nothing ends far out of range. Thinning drops it for free, where an infinity would cost a copy.
    """
    stream, pool, rays = Stream(), renderer.survey.directions, renderer.rays
    # Chance comes from pools, as directions do. Each view starts anywhere in each, so no two pair them alike.
    chance = rng.random(len(pool)), rng.normal(0, RANGE_NOISE, len(pool))
    firsts = rng.integers(len(pool) - rays, size=(len(poses), 3))
    grid, pools = stream.upload(renderer.grid), stream.upload((pool, *chance))
    points, fetched = stream.empty((_BATCH, rays, 3), np.float32), stream.shared((_BATCH, rays, 3), np.float32).host
    for first in range(0, len(poses), _BATCH):
        views = stream.upload((poses[first : first + _BATCH], firsts[first : first + _BATCH]))
        stream.spread(render, len(views[0]) * rays, grid, *pools, *views, renderer.survey.sensor.max_range, points)
        stream.copy(fetched, points)
        stream.wait()
        yield from fetched[: len(views[0])].copy()


@device_kernel(
    f"{_GRID}, float64[:, ::1], float64[::1], float64[::1], float64[:, :, ::1], int64[:, ::1], float64, "
    "float32[:, :, ::1]"
)
def render(
    grid: tuple, directions: Array, draws: Array, noise: Array, poses: Array, firsts: Array, max_range: float,
    points: Array,
) -> None:  # fmt: skip
    n, r = divmod(cuda.grid(1), points.shape[1])
    if n < len(poses):
        directory, pages, bricks, surfels, voxel = grid
        T, ray = poses[n], directions[firsts[n, 0] + r]
        origin, turned = (T[0, 3], T[1, 3], T[2, 3]), (_dot(T[0], ray), _dot(T[1], ray), _dot(T[2], ray))
        reach = cast(directory, pages, bricks, surfels, voxel, origin, turned, draws[firsts[n, 1] + r], max_range)
        reach = min(reach, 2 * max_range) + noise[firsts[n, 2] + r]
        for axis in range(3):
            points[n, r, axis] = ray[axis] * reach


@device_function
def _dot(a: Array, b: Array) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
