"""Point-to-plane alignment of a scan to a surfel grid, and how well each point then fits.

A step is (translation, rotation) along the map's axes, about the sensor. When points have times, six more unknowns
take up the sensor's motion during the sweep. `phases` then holds each point's time, in sweeps from the middle one,
and the pose is that of mid-sweep.
"""

import math

import numpy as np

from bitloc.jit import inline, kernel
from bitloc.registration.surfels import NORMAL_UNIT, THICKNESS, SurfelGrid, nearest_surfel

# Of the motion in one sweep, in units of a point's residual: about 1 m and 0.1 rad against 5 cm.
MOTION_PRIOR = (0.003, 0.3)
_DAMPING = 1e-3
NO_MATCH = 1e3


@inline
def _lever(
    pose: np.ndarray, motion: np.ndarray, x: float, y: float, z: float, phase: float
) -> tuple[float, float, float]:
    """From the sensor to a point, in the map's axes."""
    u = pose[0, 0] * x + pose[0, 1] * y + pose[0, 2] * z
    v = pose[1, 0] * x + pose[1, 1] * y + pose[1, 2] * z
    w = pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z
    a, b, c = phase * motion[3], phase * motion[4], phase * motion[5]
    p, q, r = b * w - c * v, c * u - a * w, a * v - b * u
    return (
        u + p + (b * r - c * q) / 2 + phase * motion[0],
        v + q + (c * p - a * r) / 2 + phase * motion[1],
        w + r + (a * q - b * p) / 2 + phase * motion[2],
    )


@kernel
def match(
    grid: SurfelGrid, points: np.ndarray, phases: np.ndarray, pose: np.ndarray, motion: np.ndarray, out: np.ndarray
) -> None:
    """Fill the columns of `out` (9, N) float32 with each point's lever, normal, residual, distance and thickness.

    A point with no surfel nearby gets a zero normal, and `NO_MATCH` for the residual and distance.
    """
    directory, pages, bricks, surfels, voxel = grid
    for p in range(out.shape[1]):
        x, y, z = _lever(pose, motion, points[p, 0], points[p, 1], points[p, 2], phases[p])
        s, dx, dy, dz = nearest_surfel(
            directory,
            pages,
            bricks,
            surfels,
            (x + pose[0, 3]) / voxel,
            (y + pose[1, 3]) / voxel,
            (z + pose[2, 3]) / voxel,
        )
        unit = NORMAL_UNIT if s >= 0 else 0.0
        at = np.uint64(max(s, 0))
        nx, ny, nz = surfels[at, 3] * unit, surfels[at, 4] * unit, surfels[at, 5] * unit
        out[0, p], out[1, p], out[2, p], out[3, p], out[4, p], out[5, p] = x, y, z, nx, ny, nz
        out[6, p] = voxel * (nx * dx + ny * dy + nz * dz) if s >= 0 else NO_MATCH
        out[7, p] = voxel * math.sqrt(dx * dx + dy * dy + dz * dz) if s >= 0 else NO_MATCH
        out[8, p] = surfels[at, THICKNESS]


@kernel
def normal_equations(
    matches: np.ndarray, phases: np.ndarray, width: float, rows: np.ndarray, system: np.ndarray
) -> None:
    """Fill `system` (n, n + 1) with [H | g] for n = 6 or 12 unknowns, under a Geman-McClure kernel of `width` metres.

    `rows` (13, N) float32 is scratch space.
    """
    f32, count, size = np.float32, matches.shape[1], len(system)
    for p in range(count):
        x, y, z, nx, ny, nz, e = (
            matches[0, p],
            matches[1, p],
            matches[2, p],
            matches[3, p],
            matches[4, p],
            matches[5, p],
            matches[6, p],
        )
        # The root of the weight. Foliage and edges, whose normals mean less, count for less.
        root = f32(1) / ((f32(1) + e * e * f32(1 / width**2)) * (f32(1) + matches[8, p] * matches[8, p] * f32(1 / 600)))
        nx, ny, nz = nx * root, ny * root, nz * root
        rows[0, p], rows[1, p], rows[2, p] = nx, ny, nz
        rows[3, p], rows[4, p], rows[5, p] = y * nz - z * ny, z * nx - x * nz, x * ny - y * nx
        rows[size, p] = e * root
    for i in range(6, size):
        for p in range(count):
            rows[i, p] = rows[i - 6, p] * f32(phases[p])
    for i in range(size):
        for j in range(i, size + 1):
            total = f32(0)
            for p in range(count):
                total += rows[i, p] * rows[j, p]
            system[i, j] = total
        for j in range(i):
            system[i, j] = system[j, i]


@kernel
def _solve(system: np.ndarray) -> None:
    """Gauss-Jordan elimination of a positive definite [H | g], leaving H⁻¹g in the last column."""
    size = len(system)
    for i in range(size):
        pivot = 1 / max(system[i, i], 1e-9)
        for j in range(i, size + 1):
            system[i, j] *= pivot
        for k in range(size):
            factor = system[k, i] if k != i else 0.0
            for j in range(i, size + 1):
                system[k, j] -= factor * system[i, j]


@kernel
def _turn(pose: np.ndarray, x: float, y: float, z: float) -> None:
    """Turn the pose's axes by a rotation vector."""
    angle = math.sqrt(x * x + y * y + z * z) + 1e-12
    a, b = math.sin(angle) / angle, 2 * (math.sin(angle / 2) / angle) ** 2
    for axis in range(3):
        u, v, w = pose[0, axis], pose[1, axis], pose[2, axis]
        p, q, r = y * w - z * v, z * u - x * w, x * v - y * u
        pose[0, axis] = u + a * p + b * (y * r - z * q)
        pose[1, axis] = v + a * q + b * (z * p - x * r)
        pose[2, axis] = w + a * r + b * (x * q - y * p)


def moved(pose: np.ndarray, step: np.ndarray) -> np.ndarray:
    result = pose.copy()
    result[:3, 3] += step[:3]
    _turn(result, *step[3:].tolist())
    return result


@kernel
def align(
    grid: SurfelGrid, points: np.ndarray, phases: np.ndarray, poses: np.ndarray, motions: np.ndarray,
    moving: bool, widths: np.ndarray, settled: float,
) -> np.ndarray:  # fmt: skip
    """Refine each of `poses`, and with `moving` its motion, in place: a Gauss-Newton step for each kernel width.

    A step under `settled` metres moves on to the last width, or ends the work. Returns how well each fitted at its
    last step, from 0 to 1.
    """
    size, count = 12 if moving else 6, len(points)
    matches, rows = np.empty((9, count), np.float32), np.empty((13, count), np.float32)
    system, fits = np.empty((size, size + 1)), np.zeros(len(poses))
    for n in range(len(poses)):
        pose, motion, step = poses[n], motions[n], 0
        while step < len(widths):
            match(grid, points, phases, pose, motion, matches)
            normal_equations(matches, phases, widths[step], rows, system)
            for i in range(size):
                prior = MOTION_PRIOR[(i - 6) // 3] if i >= 6 else 0.0
                system[i, size] += prior * motion[i % 6]
                system[i, i] += prior + _DAMPING * (system[i, i] + count * (0.1 if i % 6 < 3 else 1.0))
            _solve(system)
            travel = 0.0
            for i in range(size):
                change = -system[i, size]
                travel += (change * (1 if i % 6 < 3 else 15) * (1 if i < 6 else 0.3)) ** 2
                if i < 3:
                    pose[i, 3] += change
                elif i >= 6:
                    motion[i - 6] += change
            _turn(pose, -system[3, size], -system[4, size], -system[5, size])
            if travel >= settled**2:
                step += 1
            else:
                step = len(widths) if widths[step] == widths[-1] else max(step + 1, len(widths) - 2)
        for p in range(count):
            fits[n] += 1 / (count * (1 + (matches[6, p] / widths[-1]) ** 2))
    return fits
