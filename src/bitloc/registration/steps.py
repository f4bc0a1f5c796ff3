"""Steps between poses: (translation, rotation vector) along the target's axes, turning about the sensor."""

import math

import numpy as np
from scipy.linalg import lapack

from bitloc.geometry.small import Vector, block_at, cross, dot, plus, product, put_row, scaled, transposed, unit
from bitloc.jit import inline, kernel

TYPICAL_LEVER_M = 15.0


@inline
def turned(v: Vector, turn: Vector) -> Vector:
    angle = math.sqrt(dot(turn, turn)) + 1e-12
    swept = cross(turn, v)
    return plus(plus(v, swept, math.sin(angle) / angle), cross(turn, swept), 2 * (math.sin(angle / 2) / angle) ** 2)


@kernel
def take_step(pose: np.ndarray, step: np.ndarray) -> None:
    for axis in range(3):
        column = pose[0, axis], pose[1, axis], pose[2, axis]
        pose[0, axis], pose[1, axis], pose[2, axis] = turned(column, (step[3], step[4], step[5]))
        pose[axis, 3] += step[axis]


def moved(pose: np.ndarray, step: np.ndarray) -> np.ndarray:
    result = pose.copy()
    take_step(result, step)
    return result


@kernel
def step_between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The step that `moved` takes from one pose to the other."""
    a, b, c = product(block_at(end, 0, 0), transposed(block_at(start, 0, 0)))
    sine, cosine = scaled((c[1] - b[2], a[2] - c[0], b[0] - a[1]), 0.5), (a[0] + b[1] + c[2] - 1) / 2
    axis = unit(sine)
    if cosine < -0.9:  # near half a turn the sine has few digits left, and the symmetric part gives the axis
        a, b, c = (
            (2 * (a[0] - cosine), a[1] + b[0], a[2] + c[0]),
            (a[1] + b[0], 2 * (b[1] - cosine), b[2] + c[1]),
            (a[2] + c[0], b[2] + c[1], 2 * (c[2] - cosine)),
        )
        axis = unit(a if a[0] >= max(b[1], c[2]) else b if b[1] >= c[2] else c)
    step = np.empty((1, 6))
    put_row(step, 0, 0, (end[0, 3] - start[0, 3], end[1, 3] - start[1, 3], end[2, 3] - start[2, 3]))
    put_row(step, 0, 3, scaled(axis, math.atan2(dot(sine, axis), cosine)))
    return step[0]


@kernel
def travel(step: np.ndarray) -> float:
    """About how far a step, with any change of the sweep's motion after it, moves a point."""
    total = 0.0
    for i in range(len(step)):
        total += (step[i] * (1 if i % 6 < 3 else TYPICAL_LEVER_M) * (1 if i < 6 else 0.3)) ** 2
    return math.sqrt(total)


def twist_in_frame(twists: np.ndarray, T_new_old: np.ndarray) -> np.ndarray:
    """(..., 6) twists, each a velocity at the origin and a spin, from one frame into another."""
    spins = twists[..., 3:] @ T_new_old[:3, :3].T
    return np.concatenate([twists[..., :3] @ T_new_old[:3, :3].T + np.cross(T_new_old[:3, 3], spins), spins], -1)


@kernel
def screw_step(twist: np.ndarray) -> np.ndarray:
    """The step that follows a twist all along its arc, so that a slide through a curved tunnel stays inside it."""
    shift, turn, step = (twist[0], twist[1], twist[2]), (twist[3], twist[4], twist[5]), twist.copy()
    angle, swept = math.sqrt(dot(turn, turn)) + 1e-12, cross(turn, shift)
    shift = plus(shift, swept, 2 * (math.sin(angle / 2) / angle) ** 2)
    step[0], step[1], step[2] = plus(shift, cross(turn, swept), (1 - math.sin(angle) / angle) / angle**2)
    return step


def rotated(pose: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Both halves of a step, turned by a pose's rotation."""
    return (step.reshape(2, 3) @ pose[:3, :3].T).ravel()


def solved(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`np.linalg.solve` for a small matrix, without the cost of its wrapping."""
    _, _, solution, failed = lapack.dgesv(matrix, right)
    if failed:
        raise np.linalg.LinAlgError("Singular matrix")
    return np.ascontiguousarray(solution)


def skew(vector: np.ndarray) -> np.ndarray:
    """The matrix of the cross product with a vector."""
    x, y, z = vector.tolist()
    return np.array([[0.0, -z, y], [z, 0.0, -x], [-y, x, 0.0]])


def shifted_covariance(covariance: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """The covariance of the same pose, about a point `offset` further on."""
    if not offset.any():
        return covariance
    lever = np.eye(6)
    lever[:3, 3:] = -skew(offset)
    return lever @ covariance @ lever.T


@kernel
def apart(a: np.ndarray, b: np.ndarray, metres: float, degrees: float) -> bool:
    distance = chord = 0.0
    for i in range(3):
        distance += (a[i, 3] - b[i, 3]) ** 2
        for j in range(3):
            chord += (a[i, j] - b[i, j]) ** 2
    return distance > metres**2 or chord > 8 * np.sin(np.radians(degrees) / 2) ** 2


@kernel
def best_distinct(
    poses: np.ndarray, scores: np.ndarray, metres: float, degrees: float, keep: int, least: float
) -> np.ndarray:
    """Indices of up to `keep` poses, best first, that are apart and score at least `least` times the best."""
    chosen, left, count = np.empty(keep, np.int64), scores.copy(), 0
    while count < keep and len(left):
        best = 0
        for n in range(len(left)):
            best = n if left[n] > left[best] else best
        if left[best] < 0 or (count > 1 and left[best] < least * scores[chosen[0]]):
            break
        chosen[count], left[best] = best, -1.0
        count += 1
        for n in range(len(left)):
            if left[n] >= 0 and not apart(poses[n], poses[best], metres, degrees):
                left[n] = -1.0
    return chosen[:count]
