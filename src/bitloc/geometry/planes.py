"""Fitting planes, and finding which way is up in a single scan."""

import math

import numpy as np

from bitloc.geometry.small import Matrix, Vector, dot, eigen, put_row, row_at
from bitloc.jit import inline, kernel

_TRIALS = 96
_SAMPLE = 384
_DRAWS = 8


@inline
def add_moments(sums: np.ndarray, x: float, y: float, z: float, weight: float) -> None:
    """Accumulate the ten sums that `fit_plane` reads."""
    sums[0] += weight
    sums[1] += weight * x
    sums[2] += weight * y
    sums[3] += weight * z
    sums[4] += weight * x * x
    sums[5] += weight * x * y
    sums[6] += weight * x * z
    sums[7] += weight * y * y
    sums[8] += weight * y * z
    sums[9] += weight * z * z


@inline
def scatter(sums: np.ndarray | tuple) -> tuple[Vector, Matrix]:
    """The mean and covariance of the points behind ten sums."""
    share = 1 / sums[0]
    x, y, z = sums[1] * share, sums[2] * share, sums[3] * share
    xy, xz, yz = sums[5] * share - x * y, sums[6] * share - x * z, sums[8] * share - y * z
    xx, yy, zz = sums[4] * share - x * x, sums[7] * share - y * y, sums[9] * share - z * z
    return (x, y, z), ((xx, xy, xz), (xy, yy, yz), (xz, yz, zz))


@kernel
def fit_plane(sums: np.ndarray) -> tuple[float, float, float, float, float]:
    """The unit normal, then the points' deviation along it (thickness) and along their second axis (width)."""
    values, axes = eigen(scatter(sums)[1])
    x, y, z = axes[0] if values[2] > 1e-12 else (0.0, 0.0, 1.0)
    return x, y, z, math.sqrt(max(values[0], 0.0)), math.sqrt(max(values[1], 0.0))


@kernel
def dominant_plane(
    points: np.ndarray, z_low: float, z_high: float, band: float, is_ground: bool
) -> tuple[float, float, float, float, int]:
    """The best-supported plane whose normal, facing the sensor, has its z between the two bounds.

    Points are in scattered order. Those within `band` of a plane support it. For ground, points below it
    count against it, and so do those just above, which mark a slice through walls rather than a surface.
    Returns the normal, the sensor's distance and the support among the first 384 points.
    """
    count = min(len(points), _SAMPLE)
    xs, ys, zs = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
    for i in range(count):
        xs[i], ys[i], zs[i] = points[i, 0], points[i, 1], points[i, 2]
    best, best_score, trials, state = (0.0, 0.0, 1.0, 0.0), 0.0, 0, 12345
    for _ in range(30 * _TRIALS if count >= 10 else 0):
        state = state * 6364136223846793005 + 1442695040888963407
        i = ((state >> 16) & 0xFFFF) * count >> 16
        j = ((state >> 32) & 0xFFFF) * count >> 16
        k = ((state >> 48) & 0xFFFF) * count >> 16
        ux, uy, uz, vx, vy, vz = (
            xs[j] - xs[i],
            ys[j] - ys[i],
            zs[j] - zs[i],
            xs[k] - xs[i],
            ys[k] - ys[i],
            zs[k] - zs[i],
        )
        nx, ny, nz = uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx
        d = -(nx * xs[i] + ny * ys[i] + nz * zs[i])
        scale = np.float32(math.copysign(1 / (math.sqrt(nx * nx + ny * ny + nz * nz) + 1e-9), d))
        nx, ny, nz, d = nx * scale, ny * scale, nz * scale, d * scale
        if not (z_low <= nz <= z_high and d > band):
            continue
        on = against = np.float32(0)
        for m in range(count):
            height = (nx * xs[m] + ny * ys[m] + nz * zs[m] + d) * np.float32(1 / band)
            on += max(np.float32(0), np.float32(1) - height * height)
            against += np.float32(height < np.float32(-2)) + np.float32(0.8) * np.float32(
                np.float32(1) < height < np.float32(3)
            )
        score = float(on - against if is_ground else on)
        if score > best_score:
            best, best_score = (float(nx), float(ny), float(nz), float(d)), score
        trials += 1
        # Three points of a plane with this support have been drawn, many times over.
        if trials == 4 * _TRIALS or (trials >= _TRIALS // 3 and trials * (best_score / count) ** 3 > _DRAWS):
            break
    if best_score == 0:
        return 0.0, 0.0, 1.0, 0.0, 0
    px, py, pz, distance = best
    for _ in range(2):
        sums = np.zeros(10)
        for m in range(min(len(points), 3 * _SAMPLE)):
            x, y, z = row_at(points, m, 0)
            add_moments(sums, x, y, z, np.float64(abs(px * x + py * y + pz * z + distance) < band))
        px, py, pz, _thickness, width = fit_plane(sums)
        distance = -(px * sums[1] + py * sums[2] + pz * sums[3]) / sums[0]
        if distance < 0:
            px, py, pz, distance = -px, -py, -pz, -distance
    return px, py, pz, distance, int(best_score) if width > 2.5 * band and z_low <= pz <= z_high else 0


@kernel
def _below(points: np.ndarray, sine: float) -> np.ndarray:
    """Those under an elevation."""
    low, count = np.empty((len(points), 3)), 0
    for p in range(len(points)):
        point = row_at(points, p, 0)
        put_row(low, count, 0, point)
        count += point[2] < sine * math.sqrt(dot(point, point))
    return low[:count]


def find_up(points: np.ndarray, max_tilt: float, band: float) -> tuple[np.ndarray, float | None]:
    """The up direction within `max_tilt` radians of +z, and the height above the ground if that is in view.

    Without ground, walls are taken as upright: two give the direction, and one gives the tilt towards it.
    """
    lean = math.sin(max_tilt)
    *normal, height, support = dominant_plane(
        _below(points[: 4 * _SAMPLE], 0.5 * lean), math.cos(max_tilt), 2.0, band, True
    )
    if support >= 12:
        return np.array(normal), height
    up, walls = np.array([0.0, 0.0, 1.0]), []
    for _ in range(2):
        *normal, distance, support = dominant_plane(points, -lean, lean, band, False)
        if support < 30:
            break
        walls.append(np.array(normal))
        points = points[abs(points @ walls[-1] + distance) > 2 * band]
    if walls:
        corner = np.cross(walls[0], walls[-1])
        up = corner * np.sign(corner[2]) if abs(corner[2]) > 0.6 else up - walls[0] * walls[0][2]
    return up / np.linalg.norm(up), None
