"""Ground as a height field: which points are ground, and a smooth surface through them that knows its own error."""

import math
from typing import NamedTuple

import numpy as np

from bitloc.jit import inline, kernel

HEIGHT, SLOPE_X, SLOPE_Y, DEVIATION = range(4)
UNKNOWN = 10.0
"""The deviation where there is no surface."""
_CELL_M, _MOST_CELLS = 1.0, 4_000_000
_STEEPEST, _STEP_M, _LOOK = 1.1, 0.2, 2  # ground rises no faster than this from any cell so near
_REACH = 6  # cells
_NOISE_M, _CUBIC = 0.02, 0.004  # a quadric misses the ground by about this times the cube of the cells between
_SLOPE_PRIOR, _BEND_PRIOR = 1 / 0.4**2, 1 / 0.04**2


class Relief(NamedTuple):
    nodes: np.ndarray
    """(X, Y, 4) float32, at the middles of the cells."""
    x: float
    y: float
    """Of the first node."""
    cell: float


class Cells(NamedTuple):
    """A level cloud on a plan."""

    means: np.ndarray
    """(X, Y, 3) of the points in each cell that is ground, from its middle and in cells along x and y; else NaN."""
    firsts: np.ndarray
    """The index of one point in each of those."""
    share: float
    """Of the occupied cells, those that are ground."""
    x: float
    y: float
    cell: float

    @classmethod
    def of(cls, points: np.ndarray, low: np.ndarray, high: np.ndarray) -> "Cells":
        """Of the points between two corners of the plan."""
        (x, y), size = np.asarray(low, float).tolist(), np.subtract(high, low)
        cell = max(_CELL_M, math.sqrt(size.prod() / _MOST_CELLS), size.max() / _MOST_CELLS)
        means, firsts, occupied = _ground_cells(points, x, y, cell, *(size / cell + 2).astype(int).tolist())
        firsts = np.sort(firsts[firsts >= 0])
        return cls(means, firsts, len(firsts) / max(occupied, 1), x + cell / 2, y + cell / 2, cell)

    def relief(self) -> Relief:
        return Relief(fit_quadrics(self.means, self.cell), self.x, self.y, self.cell)


@kernel
def _ground_cells(points: np.ndarray, x: float, y: float, cell: float, rows: int, columns: int) -> tuple:
    means, firsts = np.zeros((rows, columns, 3), np.float32), np.empty((rows, columns), np.int64)
    spans, occupied = np.zeros((rows, columns, 3), np.float32), 0  # count, lowest, highest
    for p in range(len(points)):
        u, v, z = (points[p, 0] - x) / cell, (points[p, 1] - y) / cell, np.float32(points[p, 2])
        if 0 <= u < rows and 0 <= v < columns:
            i, j = int(u), int(v)
            if spans[i, j, 0] == 0:
                firsts[i, j], spans[i, j, 1], spans[i, j, 2] = p, z, z
                occupied += 1
            spans[i, j, 0] += 1
            spans[i, j, 1], spans[i, j, 2] = min(spans[i, j, 1], z), max(spans[i, j, 2], z)
            for axis, value in enumerate((u - i - 0.5, v - j - 0.5, float(points[p, 2]))):
                means[i, j, axis] += (value - means[i, j, axis]) / spans[i, j, 0]
    for i in range(rows):
        for j in range(columns):
            ground = spans[i, j, 0] > 0 and spans[i, j, 2] - spans[i, j, 1] < _STEEPEST * cell
            for a in range(max(i - _LOOK, 0), min(i + _LOOK + 1, rows) if ground else 0):
                for b in range(max(j - _LOOK, 0), min(j + _LOOK + 1, columns)):
                    rise = _STEP_M + _STEEPEST * cell * math.sqrt((a - i) ** 2 + (b - j) ** 2)
                    ground &= spans[a, b, 0] == 0 or spans[i, j, 1] - spans[a, b, 1] < rise
            if not ground:
                means[i, j, 2], firsts[i, j] = np.nan, -1
    return means, firsts, occupied


@kernel
def fit_quadrics(means: np.ndarray, cell: float) -> np.ndarray:
    """A quadric at each node. A cell counts for less the further a quadric can stray on the way to it, so the fit is
    tight where returns are dense, and still bridges the gaps between a scan's rings."""
    rows, columns, _ = means.shape
    nodes, system = np.zeros((rows, columns, 4), np.float32), np.empty((6, 7))
    starts, listed = np.zeros((rows, columns + 1), np.int32), np.empty((rows, columns), np.int32)
    for i in range(rows):  # each row's ground cells, so that the empty ones cost nothing
        for j in range(columns):
            listed[i, starts[i, j]] = j
            starts[i, j + 1] = starts[i, j] + (means[i, j, 2] == means[i, j, 2])
    near = np.empty((3, (2 * _REACH + 1) ** 2))
    for i in range(rows):
        for j in range(columns):
            count, nearest = 0, np.inf
            for a in range(max(i - _REACH, 0), min(i + _REACH + 1, rows)):
                for n in range(starts[a, max(j - _REACH, 0)], starts[a, min(j + _REACH + 1, columns)]):
                    b = listed[a, n]
                    u, v = a - i + means[a, b, 0], b - j + means[a, b, 1]
                    near[0, count], near[1, count], near[2, count] = u, v, means[a, b, 2]
                    count, nearest = count + 1, min(nearest, u * u + v * v)
            nodes[i, j, DEVIATION] = UNKNOWN
            if count >= 6 and nearest < (0.6 * _REACH) ** 2:
                _quadric_system(near, count, system)
                for k in range(5, 0, -1):  # from the last unknown up; the matrix is positive definite
                    pivot = 1 / system[k, k]
                    for row in range(k):
                        factor = system[k, row] * pivot
                        system[row, 6] -= factor * system[k, 6]
                        for column in range(row + 1):
                            system[row, column] -= factor * system[k, column]
                height = system[0, 6] / system[0, 0]
                along_x = (system[1, 6] - system[1, 0] * height) / system[1, 1]
                along_y = (system[2, 6] - system[2, 0] * height - system[2, 1] * along_x) / system[2, 2]
                nodes[i, j, HEIGHT], nodes[i, j, SLOPE_X], nodes[i, j, SLOPE_Y] = height, along_x / cell, along_y / cell
                # The cells' misses are alike, so many of them say little more than the nearest one.
                nodes[i, j, DEVIATION] = math.sqrt(1 / system[0, 0] + _CUBIC**2 * nearest**3 / 4)
    return nodes


@inline
def _quadric_system(near: np.ndarray, count: int, system: np.ndarray) -> None:
    """For the terms 1, u, v, u², uv and v², with the heights as the right-hand side."""
    s = su = sv = uu = uv = vv = uuu = uuv = uvv = vvv = u4 = u3v = u2v2 = uv3 = v4 = 0.0
    z = zu = zv = zuu = zuv = zvv = 0.0
    for n in range(count):
        u, v, h = near[0, n], near[1, n], near[2, n]
        a, b, c = u * u, u * v, v * v
        w = 1 / (_NOISE_M**2 + _CUBIC**2 * (a + c) * (a + c) * (a + c))
        s, su, sv, uu, uv, vv = s + w, su + w * u, sv + w * v, uu + w * a, uv + w * b, vv + w * c
        uuu, uuv, uvv, vvv = uuu + w * a * u, uuv + w * a * v, uvv + w * c * u, vvv + w * c * v
        u4, u3v, u2v2, uv3, v4 = u4 + w * a * a, u3v + w * a * b, u2v2 + w * a * c, uv3 + w * b * c, v4 + w * c * c
        z, zu, zv = z + w * h, zu + w * h * u, zv + w * h * v
        zuu, zuv, zvv = zuu + w * h * a, zuv + w * h * b, zvv + w * h * c
    table = (
        (s, su, sv, uu, uv, vv, z),
        (su, uu + _SLOPE_PRIOR, uv, uuu, uuv, uvv, zu),
        (sv, uv, vv + _SLOPE_PRIOR, uuv, uvv, vvv, zv),
        (uu, uuu, uuv, u4 + _BEND_PRIOR, u3v, u2v2, zuu),
        (uv, uuv, uvv, u3v, u2v2 + _BEND_PRIOR / 2, uv3, zuv),
        (vv, uvv, vvv, u2v2, uv3, v4 + _BEND_PRIOR, zvv),
    )
    for row in range(6):
        for column in range(7):
            system[row, column] = table[row][column]


@inline
def surface_at(nodes: np.ndarray, u: float, v: float, field: int) -> float:
    """Bilinear, at grid coordinates. Off the grid, everything is `UNKNOWN`."""
    if not (0 <= u < nodes.shape[0] - 1 and 0 <= v < nodes.shape[1] - 1):
        return UNKNOWN
    i, j, one = np.uint64(int(u)), np.uint64(int(v)), np.uint64(1)
    s, t = u - int(u), v - int(v)
    return (1 - t) * ((1 - s) * nodes[i, j, field] + s * nodes[i + one, j, field]) + t * (
        (1 - s) * nodes[i, j + one, field] + s * nodes[i + one, j + one, field]
    )
