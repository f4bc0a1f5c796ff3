"""Rigid transforms as 4×4 float64 arrays. `T_a_b` takes points in frame b to frame a."""

import math

import numpy as np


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
