"""Rigid transforms as 4×4 float64 arrays. `T_a_b` takes points in frame b to frame a."""

import math

import numpy as np

from bitloc.errors import BitlocError


def make_pose(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    """(..., 3, 3) and (..., 3) -> (..., 4, 4)."""
    pose = np.zeros((*np.shape(rotation)[:-2], 4, 4))
    pose[..., :3, :3] = rotation
    pose[..., :3, 3] = translation
    pose[..., 3, 3] = 1.0
    return pose


def invert(pose: np.ndarray) -> np.ndarray:
    rotation = pose[..., :3, :3].swapaxes(-1, -2)
    return make_pose(rotation, -(rotation @ pose[..., :3, 3:])[..., 0])


def transform(pose: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ pose[:3, :3].T + pose[:3, 3]


def yaw_rotation(yaw: np.ndarray | float) -> np.ndarray:
    """(...) radians -> (..., 3, 3) rotations about z."""
    rotation = np.zeros((*np.shape(yaw), 3, 3))
    rotation[..., 0, 0] = rotation[..., 1, 1] = np.cos(yaw)
    rotation[..., 1, 0] = np.sin(yaw)
    rotation[..., 0, 1] = -rotation[..., 1, 0]
    rotation[..., 2, 2] = 1.0
    return rotation


def yaw_of(pose: np.ndarray) -> np.ndarray:
    """The turn about z that is left of rotations or poses once their tilt is undone, in radians."""
    return np.arctan2(pose[..., 1, 0] - pose[..., 0, 1], pose[..., 0, 0] + pose[..., 1, 1])


def levelling_rotation(up: np.ndarray) -> np.ndarray:
    """The smallest rotation that takes the unit vector `up` to +z."""
    x, y, z = up.tolist()
    if z < -1 + 1e-9:
        return np.diag([1.0, -1.0, -1.0])
    k = (1 - z) / (x * x + y * y) if z < 0 else 1 / (1 + z)  # the same number, without cancellation
    return np.array([[1 - k * x * x, -k * x * y, -x], [-k * x * y, 1 - k * y * y, -y], [x, y, z]])


def pose_difference(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Distance in metres and angle in degrees between poses; broadcasts."""
    distance = np.sqrt(np.square(a[..., :3, 3] - b[..., :3, 3]).sum(-1))
    chord = np.sqrt(np.square(a[..., :3, :3] - b[..., :3, :3]).sum((-1, -2)) / 8)
    return distance, (360 / math.pi) * np.arcsin(np.minimum(chord, 1.0))


def checked_pose(values: np.ndarray, name: str, mend: bool = True) -> np.ndarray:
    """A user's pose as a new float64 array. One that was typed has few digits, so `mend` makes it exactly rigid."""
    pose = checked_matrix(values, 4, name)
    turn = pose[:3, :3]
    if abs(pose[3] - (0, 0, 0, 1)).max() > 1e-6:
        raise BitlocError(f"{name} must have the last row 0 0 0 1, not {pose[3].tolist()}. Is it transposed?")
    if (error := abs(turn @ turn.T - np.eye(3)).max()) > 0.02 or np.linalg.det(turn) < 0:
        raise BitlocError(f"{name} is not a rigid transform: its upper left 3×3 must be a rotation.")
    if mend and error > 1e-9:
        left, _, right = np.linalg.svd(turn)
        pose[:3, :3] = left @ right
    return pose


def checked_matrix(values: np.ndarray, side: int, name: str) -> np.ndarray:
    try:
        matrix = np.array(values, np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise BitlocError(f"{name} must be a {side}×{side} array of numbers: {error}") from error
    if matrix.shape != (side, side):
        raise BitlocError(f"{name} must be a {side}×{side} array, not one of shape {matrix.shape}.")
    if not (abs(matrix) < 1e15).all():
        raise BitlocError(f"{name} holds a number that is not finite, or is absurdly large.")
    return matrix
