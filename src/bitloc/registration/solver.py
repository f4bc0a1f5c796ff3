"""The Gauss-Newton step: Schur elimination, preconditioned conjugate gradients in mixed precision, and refinement.

A system is (n, n + 1) [H | g] over translation, rotation and, when n is 12, the motion during the sweep.
"""

import math

import numpy as np

from bitloc.geometry.small import (
    IDENTITY,
    ZERO,
    Matrix,
    Vector,
    block_at,
    dot,
    plus,
    product,
    single,
    summed,
    times,
    transposed,
    truncated_inverse,
)
from bitloc.jit import inline, kernel

STOPS = ("small residual", "stagnation", "iteration limit")
SMALL_RESIDUAL, STAGNATION, ITERATION_LIMIT = range(3)
MAX_ITERATIONS = 10
NOTHING_HELD = (ZERO, ZERO, ZERO)

Report = tuple[int, int, bool]
"""Of the conjugate gradients: their iterations, why they stopped, and whether Jacobi stood in for IC(0)."""


@inline
def _single_product(m: Matrix, a: Vector) -> Vector:
    """Multiplied in float32. The result is widened, so that dot products are float64."""
    x, y, z = times((single(m[0]), single(m[1]), single(m[2])), single(a))
    return np.float64(x), np.float64(y), np.float64(z)


@kernel
def preconditioner(m: Matrix) -> tuple[Matrix, bool]:
    """M⁻¹ from the incomplete Cholesky factor, which keeps the zeros of `m`. If a pivot fails, Jacobi's and True."""
    floor = 1e-6 * max(m[0][0], m[1][1], m[2][2]) + 1e-30  # below this, float32 products cannot tell a pivot from 0
    first = m[0][0]
    a, b = m[1][0] / first, m[2][0] / first
    second = m[1][1] - a * a * first
    c = (m[2][1] - a * b * first) / second if m[2][1] != 0 else 0.0
    third = m[2][2] - b * b * first - c * c * second
    jacobi = not (first > floor and second > floor and third > floor)
    if jacobi:
        a, b, c, first, second, third = 0.0, 0.0, 0.0, max(first, floor), max(m[1][1], floor), max(m[2][2], floor)
    undo = ((1.0, 0.0, 0.0), (-a, 1.0, 0.0), (a * c - b, -c, 1.0))
    shrink = ((1 / first, 0.0, 0.0), (0.0, 1 / second, 0.0), (0.0, 0.0, 1 / third))
    return product(transposed(undo), product(shrink, undo)), jacobi


@kernel
def conjugate_gradients(m: Matrix, b: Vector) -> tuple[Vector, Report]:
    """Solve m·x = b, until the residual is 10⁻⁴ of the first or has twice in a row changed by under 1%."""
    inverse, jacobi = preconditioner(m)
    x, residual, direction, previous, stalls = ZERO, b, ZERO, 1.0, 0
    start = size = math.sqrt(dot(b, b))
    for iteration in range(MAX_ITERATIONS + 1):
        if size <= 1e-4 * start:
            return x, (iteration, SMALL_RESIDUAL, jacobi)
        if stalls == 2:
            return x, (iteration, STAGNATION, jacobi)
        if iteration < MAX_ITERATIONS:
            guide = _single_product(inverse, residual)
            energy = dot(residual, guide)
            direction, previous = plus(guide, direction, energy / previous), energy + 1e-300
            pushed = _single_product(m, direction)
            length = energy / dot(direction, pushed) if dot(direction, pushed) > 0 else 0.0
            x, residual = plus(x, direction, length), plus(residual, pushed, -length)
            before, size = size, math.sqrt(dot(residual, residual))
            stalls = stalls + 1 if abs(size - before) < 0.01 * before else 0
    return x, (MAX_ITERATIONS, ITERATION_LIMIT, jacobi)


@kernel
def solve_blocks(
    tt: Matrix, tr: Matrix, rr: Matrix, b_t: Vector, b_r: Vector, passes: int
) -> tuple[Vector, Vector, Report]:
    """Solve [[tt, tr], [trᵀ, rr]]·(t, r) = (b_t, b_r). A second pass solves for the first one's float64 residual."""
    rt, rr_inverse = transposed(tr), truncated_inverse(rr)
    carry = product(tr, rr_inverse)
    schur = summed(tt, product(carry, rt), -1.0)
    t, r, report = ZERO, ZERO, (0, 0, False)
    for n in range(passes):
        left_t = plus(plus(b_t, times(tt, t), -1.0), times(tr, r), -1.0)
        left_r = plus(plus(b_r, times(rt, t), -1.0), times(rr, r), -1.0)
        reduced = plus(left_t, times(carry, left_r), -1.0)
        change, outcome = conjugate_gradients(schur, reduced)
        if outcome[1] != SMALL_RESIDUAL or outcome[2]:  # singular, or nearly: a step along its null space is noise
            inverse = truncated_inverse(schur)
            solved = outcome[1] == SMALL_RESIDUAL
            change = times(inverse, times(schur, change) if solved else reduced)
        t, r = plus(t, change, 1.0), plus(r, times(rr_inverse, plus(left_r, times(rt, change), -1.0)), 1.0)
        report = outcome if n == 0 else report
    return t, r, report


@kernel
def eliminate_motion(system: np.ndarray) -> None:
    """Gauss-Jordan on the sweep's rows. The pose's rows become their Schur complement."""
    size = len(system)
    for i in range(6, size):
        pivot = 1 / max(system[i, i], 1e-9)
        for j in range(size + 1):
            system[i, j] *= pivot
        for k in range(size):
            factor = system[k, i] if k != i else 0.0
            for j in range(size + 1):
                system[k, j] -= factor * system[i, j]


@kernel
def solve(system: np.ndarray, held_t: Matrix, held_r: Matrix, offset: np.ndarray, step: np.ndarray) -> Report:
    """Fill `step` with the minimum of the system, except along held directions, where it undoes `offset`.

    `held_t` and `held_r` project onto the held translations and rotations. The system is used up.
    """
    eliminate_motion(system)
    size = len(system)
    tt, tr, rr = block_at(system, 0, 0), block_at(system, 0, 3), block_at(system, 3, 3)
    back_t = times(held_t, (-offset[0], -offset[1], -offset[2]))
    back_r = times(held_r, (-offset[3], -offset[4], -offset[5]))
    b_t = plus((-system[0, size], -system[1, size], -system[2, size]), times(tt, back_t), -1.0)
    b_r = plus((-system[3, size], -system[4, size], -system[5, size]), times(rr, back_r), -1.0)
    b_t, b_r = plus(b_t, times(tr, back_r), -1.0), plus(b_r, times(transposed(tr), back_t), -1.0)
    free_t, free_r = summed(IDENTITY, held_t, -1.0), summed(IDENTITY, held_r, -1.0)
    t, r, report = solve_blocks(
        _without(tt, free_t, held_t), product(free_t, product(tr, free_r)), _without(rr, free_r, held_r),
        times(free_t, b_t), times(free_r, b_r), 2,
    )  # fmt: skip
    step[0], step[1], step[2] = plus(back_t, t, 1.0)
    step[3], step[4], step[5] = plus(back_r, r, 1.0)
    for i in range(6, size):
        step[i] = -system[i, size]
        for j in range(6):
            step[i] -= system[i, j] * step[j]
    return report


@inline
def _without(m: Matrix, free: Matrix, held: Matrix) -> Matrix:
    """The block with its held directions cut loose, and given its mean stiffness so that it stays well conditioned."""
    return summed(product(free, product(m, free)), held, (m[0][0] + m[1][1] + m[2][2]) / 3)
