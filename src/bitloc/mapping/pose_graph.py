"""Poses that best agree with measured motions between them: Gauss-Newton, on SciPy's sparse LU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import bsr_array
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import invert, make_pose

_ROUNDS = 30
_FALSE = 5.0  # deviations at which a doubtful edge counts for half


class Edge(NamedTuple):
    first: int
    second: int
    T_first_second: np.ndarray
    covariance: np.ndarray
    """6×6: the second's position, then its rotation, both along the first's axes."""
    doubtful: bool = False
    """It may be plain false, as a loop closure can."""


def optimize(poses: np.ndarray, edges: Sequence[Edge]) -> tuple[np.ndarray, np.ndarray]:
    """The poses, with the first held where it is, and which edges they bear out. The edges must join all poses."""
    first, second, measured, covariances, doubtful = map(np.array, zip(*edges, strict=True))
    whitening, ends = np.linalg.inv(np.linalg.cholesky(covariances)), np.column_stack([first, second]).ravel()
    for round_ in range(_ROUNDS):
        residuals, jacobians = linearize(poses[first], poses[second], measured)
        residuals = (whitening @ residuals[..., None])[..., 0]
        # The first rounds believe everything: until a loop is shut, a true closure is as far off as a false one.
        misfits = np.square(residuals / _FALSE).sum(axis=1) * doubtful
        roots = 1 / (1 + misfits) if round_ >= 2 else np.ones(len(edges))
        blocks = (roots[:, None, None, None] * whitening[:, None] @ jacobians).reshape(-1, 6, 6)
        jacobian = bsr_array((blocks, ends, 2 * np.arange(len(edges) + 1)), (6 * len(edges), 6 * len(poses))).tocsc()[
            :, 6:
        ]
        solver = splu((jacobian.T @ jacobian).tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        step = np.append(np.zeros(6), -solver.solve(jacobian.T @ (roots[:, None] * residuals).ravel())).reshape(-1, 6)
        poses = make_pose(
            Rotation.from_rotvec(step[:, 3:]).as_matrix() @ poses[:, :3, :3], poses[:, :3, 3] + step[:, :3]
        )
        if round_ >= 2 and abs(step).max() < 1e-3:
            break
    return poses, misfits < 1


def linearize(first: np.ndarray, second: np.ndarray, measured: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(M, 6) residuals, and their (M, 2, 6, 6) slopes as either pose shifts along and turns about the world's axes."""
    motion, back = invert(first) @ second, first[:, :3, :3].swapaxes(1, 2)
    turns = Rotation.from_matrix(motion[:, :3, :3] @ measured[:, :3, :3].swapaxes(1, 2)).as_rotvec()
    jacobians = np.zeros((len(first), 2, 6, 6))
    jacobians[:, 1, :3, :3] = jacobians[:, 1, 3:, 3:] = back
    jacobians[:, 0] = -jacobians[:, 1]
    jacobians[:, 0, :3, 3:] = np.cross(motion[:, :3, 3:], back, axis=1)
    return np.hstack([(motion - measured)[:, :3, 3], turns]), jacobians
