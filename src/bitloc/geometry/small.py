"""3-vectors and 3×3 matrices as tuples, which kernels keep in registers and never allocate."""

import math
from typing import Any

import numpy as np

from bitloc.jit import inline, kernel

Vector = tuple[float, float, float]
Matrix = tuple[Vector, Vector, Vector]
"""Rows."""

ZERO: Vector = (0.0, 0.0, 0.0)
IDENTITY: Matrix = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))


@inline
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inline
def scaled(a: Vector, factor: Any) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@inline
def plus(a: Vector, b: Vector, factor: Any) -> Vector:
    """a + b·factor."""
    return a[0] + b[0] * factor, a[1] + b[1] * factor, a[2] + b[2] * factor


@inline
def unit(a: Vector) -> Vector:
    return scaled(a, 1 / math.sqrt(dot(a, a) + 1e-300))


@inline
def single(a: Vector) -> tuple:
    """In float32, so that products with other float32 values stay so."""
    return np.float32(a[0]), np.float32(a[1]), np.float32(a[2])


@inline
def times(m: Matrix, a: Vector) -> Vector:
    return dot(m[0], a), dot(m[1], a), dot(m[2], a)


@inline
def transposed(m: Matrix) -> Matrix:
    return (m[0][0], m[1][0], m[2][0]), (m[0][1], m[1][1], m[2][1]), (m[0][2], m[1][2], m[2][2])


@inline
def product(m: Matrix, n: Matrix) -> Matrix:
    columns = transposed(n)
    return times(columns, m[0]), times(columns, m[1]), times(columns, m[2])


@inline
def summed(m: Matrix, n: Matrix, factor: float) -> Matrix:
    """m + n·factor."""
    return plus(m[0], n[0], factor), plus(m[1], n[1], factor), plus(m[2], n[2], factor)


@inline
def row_at(array: np.ndarray, i: int | np.integer, j: int) -> Vector:
    return np.float64(array[i, j]), np.float64(array[i, j + 1]), np.float64(array[i, j + 2])


@inline
def block_at(array: np.ndarray, i: int, j: int) -> Matrix:
    return row_at(array, i, j), row_at(array, i + 1, j), row_at(array, i + 2, j)


@inline
def put_row(array: np.ndarray, i: int, j: int, a: Vector) -> None:
    array[i, j], array[i, j + 1], array[i, j + 2] = a


@inline
def from_eigen(values: Vector, axes: Matrix) -> Matrix:
    """The symmetric matrix with these eigenvalues along the rows of `axes`."""
    return product(
        transposed(axes), (scaled(axes[0], values[0]), scaled(axes[1], values[1]), scaled(axes[2], values[2]))
    )


@kernel
def eigen(m: Matrix) -> tuple[Vector, Matrix]:
    """The rising eigenvalues of a symmetric matrix, and its eigenvectors as orthonormal rows.

    The value furthest from the other two is a simple root of the cubic, and a 2×2 problem gives the rest. Repeated
    values therefore lose no digits.
    """
    mean = (m[0][0] + m[1][1] + m[2][2]) / 3
    a, b, c = summed(m, IDENTITY, -mean)
    spread = math.sqrt((dot(a, a) + dot(b, b) + dot(c, c)) / 6)
    if not spread > 1e-14 * abs(mean) + 1e-60:
        return (mean, mean, mean), IDENTITY
    a, b, c = scaled(a, 1 / spread), scaled(b, 1 / spread), scaled(c, 1 / spread)
    determinant = dot(a, cross(b, c))
    size = min(abs(determinant), 2.0)
    root = 1.7321 + size * (0.16053 - 0.01342 * size)  # of x³ − 3x = size, to three digits; Newton gives the others
    for _ in range(2):
        root -= (root * (root * root - 3) - size) / (3 * root * root - 3)
    a, b, c = summed((a, b, c), IDENTITY, -math.copysign(root, determinant))
    lone, second, third = cross(a, b), cross(b, c), cross(c, a)
    lone = second if dot(second, second) > dot(lone, lone) else lone
    lone = unit(third if dot(third, third) > dot(lone, lone) else lone)

    u = unit((-lone[1], lone[0], 0.0) if abs(lone[2]) < 0.7 else (0.0, -lone[2], lone[1]))
    v = cross(lone, u)
    uu, uv, vv = dot(u, times(m, u)), dot(v, times(m, u)), dot(v, times(m, v))
    half = (uu - vv) / 2
    gap = math.sqrt(half * half + uv * uv)
    high = unit(plus(scaled(u, gap + half + 1e-100), v, uv) if half >= 0 else plus(scaled(u, uv), v, gap - half))
    low, middle, alone = cross(lone, high), (uu + vv) / 2, dot(lone, times(m, lone))
    if determinant < 0:
        return (alone, middle - gap, middle + gap), (lone, low, high)
    return (middle - gap, middle + gap, alone), (low, high, lone)


@inline
def truncated_inverse(m: Matrix) -> Matrix:
    """The pseudo-inverse of a positive semi-definite matrix, whose SVD is its eigendecomposition."""
    (a, b, c), axes = eigen(m)
    cut = max(1e-8, 1e-6 * c)
    return from_eigen((1 / a if a > cut else 0.0, 1 / b if b > cut else 0.0, 1 / c if c > cut else 0.0), axes)
