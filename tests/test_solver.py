import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag, eigh, expm, null_space
from scipy.spatial.transform import Rotation

from bitloc.geometry import small
from bitloc.geometry.poses import make_pose
from bitloc.registration import equations, solver, steps
from bitloc.registration.diagnosis import diagnose_matches

seeds = st.integers(0, 2**32 - 1)


def rows(matrix):
    return tuple(map(tuple, np.asarray(matrix, float).tolist()))


def turn(rng):
    return Rotation.from_quat(rng.normal(size=4)).as_matrix()


def with_eigenvalues(rng, values):
    axes = turn(rng)
    return axes @ np.diag(values) @ axes.T


def skew(v):
    return np.cross(np.eye(3), v)


@given(seeds, st.lists(st.sampled_from([-3.0, 0.0, 1e-9, 1.0, 1 + 1e-9, 7.0, 1e6]), min_size=3, max_size=3))
def test_eigen_is_exact_also_for_repeated_values(seed, values):
    matrix = with_eigenvalues(np.random.default_rng(seed), values)
    found, axes = map(np.array, small.eigen(rows(matrix)))
    slack = 1e-12 * abs(matrix).max() + 1e-20
    assert np.allclose(found, sorted(values), 0, slack) and np.allclose(axes @ axes.T, np.eye(3), 0, 1e-12)
    assert np.allclose(axes.T @ np.diag(found) @ axes, matrix, 0, 100 * slack)


@pytest.mark.parametrize("rank", range(4))
def test_the_truncated_inverse_is_the_pseudo_inverse_at_every_rank(rank):
    matrix = with_eigenvalues(np.random.default_rng(rank), np.array([50.0, 2.0, 0.01]) * (np.arange(3) < rank))
    assert np.allclose(small.truncated_inverse(rows(matrix)), np.linalg.pinv(matrix, 1e-9))


@given(seeds)
def test_conjugate_gradients_reach_the_float64_solution_in_a_step_or_two(seed):
    rng = np.random.default_rng(seed)
    matrix, b = with_eigenvalues(rng, 10 ** rng.uniform(0, 3, 3)), rng.normal(size=3)
    x, (iterations, stop, jacobi) = solver.conjugate_gradients(rows(matrix), tuple(b))
    assert np.linalg.norm(matrix @ x - b) < 2e-4 * np.linalg.norm(b)
    assert iterations <= 2 and stop == solver.SMALL_RESIDUAL and not jacobi


def test_the_incomplete_factor_keeps_the_zeros_of_the_matrix():
    arrow = np.array([[4.0, 1, 2], [1, 3, 0], [2, 0, 5]])
    inverse, jacobi = solver.preconditioner(rows(arrow))
    factor = np.linalg.cholesky(np.linalg.inv(inverse))
    assert not jacobi and abs(factor[2, 1]) < 1e-12 and np.allclose((factor @ factor.T)[arrow != 0], arrow[arrow != 0])
    x, (iterations, *_) = solver.conjugate_gradients(rows(arrow), (1.0, 2.0, 3.0))
    assert iterations > 1 and np.allclose(arrow @ x, (1, 2, 3), atol=1e-3)


def test_a_failed_pivot_falls_back_to_jacobi_and_a_hopeless_system_stops():
    matrix = with_eigenvalues(np.random.default_rng(0), [5.0, 1.0, 0.0])
    b = matrix @ (1, 2, 3)
    x, (_, stop, jacobi) = solver.conjugate_gradients(rows(matrix), tuple(b))
    assert jacobi and stop == solver.SMALL_RESIDUAL and np.allclose(matrix @ x, b, atol=1e-3)
    assert solver.conjugate_gradients(rows(np.diag([1.0, 1, 0])), (0.0, 0.0, 1.0))[1] == (2, solver.STAGNATION, True)
    zero, beyond = rows(np.zeros((3, 3))), b + null_space(matrix, 1e-9)[:, 0]
    shift, *_ = solver.solve_blocks(rows(matrix), zero, rows(np.eye(3)), tuple(beyond), (0.0, 0.0, 0.0), 2)
    assert np.allclose(shift, np.linalg.pinv(matrix, 1e-9) @ b, atol=1e-4)


def test_refinement_lowers_the_float32_residual():
    rng, residuals = np.random.default_rng(0), []
    for _ in range(20):
        jacobian, b = rng.normal(size=(30, 6)) * (1, 1, 0.05, 20, 20, 3), rng.normal(size=6)
        H = jacobian.T @ jacobian
        blocks = rows(H[:3, :3]), rows(H[:3, 3:]), rows(H[3:, 3:]), tuple(b[:3]), tuple(b[3:])
        residuals.append([np.linalg.norm(H @ np.hstack(solver.solve_blocks(*blocks, n)[:2]) - b) for n in (1, 2)])
    once, twice = np.array(residuals).T
    assert (twice < 1e-3 * once).all() and twice.max() < 1e-10


@given(seeds, st.integers(0, 3), st.integers(0, 3), st.sampled_from([6, 12]))
def test_the_step_equals_a_direct_solve_with_held_directions_at_the_prior(seed, shifts, turns, size):
    rng = np.random.default_rng(seed)
    jacobian, g, offset = rng.normal(size=(40, size)), rng.normal(size=size), rng.normal(size=6)
    H, U, A = jacobian.T @ jacobian, turn(rng)[:, :shifts], turn(rng)[:, :turns]
    held = block_diag(U @ U.T, A @ A.T, np.zeros((size - 6, size - 6)))
    back, Z = -held[:, :6] @ offset, np.linalg.eigh(held)[1][:, : size - shifts - turns]
    expected, step = back - Z @ np.linalg.solve(Z.T @ H @ Z, Z.T @ (g + H @ back)), np.empty(size)
    solver.solve(np.column_stack([H, g]), rows(U @ U.T), rows(A @ A.T), offset, step)
    assert np.allclose(step, expected, atol=1e-8)


@given(seeds, st.sampled_from([0.0, 1e-9, 0.3, 2.0, 3.0, np.pi - 1e-7]))
def test_steps_undo_each_other_and_a_screw_follows_the_exponential(seed, angle):
    rng = np.random.default_rng(seed)
    start, step = make_pose(turn(rng), rng.normal(size=3)), np.append(rng.normal(size=3), angle * turn(rng)[0])
    end = steps.moved(start, step)
    assert np.allclose(end[:3, :3], Rotation.from_rotvec(step[3:]).as_matrix() @ start[:3, :3])
    assert np.allclose(steps.step_between(start, end), step, atol=1e-7)
    generator = np.vstack([np.column_stack([skew(step[3:]), step[:3]]), np.zeros(4)])
    assert np.allclose(steps.moved(np.eye(4), steps.screw_step(step)), expm(generator), atol=1e-7)
    twist = steps.twist_in_frame(step, start)
    assert np.allclose(np.column_stack([skew(twist[3:]), twist[:3]]), (start @ generator @ np.linalg.inv(start))[:3])


@given(seeds, st.sampled_from([(1, 1, 1), (0.01, 1, 1), (0.01, 0.01, 1)]))
def test_the_diagnosis_equals_the_plain_generalized_eigenproblems(seed, facing):
    rng, count = np.random.default_rng(seed), 800
    levers, normals = rng.normal((3, 1, -1), (9, 4, 1), (count, 3)), rng.normal(0, facing, (count, 3))
    normals[:, 2] += 2 * np.sign(normals[:, 2]) * (facing[0] < 1)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    tilts, patches = rng.uniform(0, 1e-3, count), rng.integers(0, 300, count)
    matches = np.column_stack([levers, normals, np.zeros((count, 2)), tilts, patches]).T.astype(np.float32, order="C")
    scratch, system = equations.room_for_rows(count), np.empty((6, 7))
    equations.normal_equations(matches, np.zeros(count), 0.1, np.zeros(0), scratch, system)
    twists, ratios, held = diagnose_matches(matches, scratch, system, np.inf)

    B, weights = np.array([np.vstack([np.eye(3), skew(lever)]) for lever in levers]), (1 + tilts / 0.01) ** -2
    J, N = np.einsum("nij,nj->ni", B, normals), np.einsum("n,nij,nkj->ik", weights * (tilts + 1e-4), B, B)
    H = (J.T * weights) @ J

    def tested(P):
        values, vectors = eigh(P.T @ H @ P, P.T @ N @ P)
        terms = np.sort([np.bincount(patches, weights * (J @ P @ x) ** 2) for x in vectors.T])
        return values * terms[:, :-5].sum(axis=1) / terms.sum(axis=1), vectors

    shifts, axes = tested(np.eye(6)[:, :3])
    Q = axes[:, shifts >= 8]
    turns, _ = tested(np.vstack([-Q @ np.linalg.solve(Q.T @ H[:3, :3] @ Q, Q.T @ H[:3, 3:]), np.eye(3)]))
    assert np.allclose(ratios, np.append(shifts, turns), rtol=0.02, atol=0.02)
    assert round(np.trace(held)) == (ratios < 8).sum() == {1: 0, 2: 1, 3: 3}[1 + facing.count(0.01)]
    assert np.allclose(held @ held, held) and np.allclose(twists[:3, :3] @ twists[:3, :3].T, np.eye(3))
