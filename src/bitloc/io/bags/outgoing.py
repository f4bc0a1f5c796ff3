"""Serialized ROS 2 messages, for a live topic or a bag. Stamps are whole nanoseconds."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import make_pose
from bitloc.io.bags.messages import full_name, typestore

POSE, ODOMETRY, PATH = "geometry_msgs/PoseWithCovarianceStamped", "nav_msgs/Odometry", "nav_msgs/Path"
TF, DIAGNOSTICS, TEXT = "tf2_msgs/TFMessage", "diagnostic_msgs/DiagnosticArray", "std_msgs/String"
MAP_POINTS = 1_000_000
_FLOAT32, _NEAR_M = 7, 8000.0  # PointField's code, and how far that type keeps millimetres

Placing = list[float]
"""x, y, z, qx, qy, qz, qw."""


def placing(poses: np.ndarray) -> Any:
    """A `Placing` for a pose, or a list of them for (N, 4, 4) poses."""
    return np.concatenate([poses[..., :3, 3], Rotation.from_matrix(poses[..., :3, :3]).as_quat()], axis=-1).tolist()


def pose(stamp_ns: int, frame: str, where: Placing, covariance: np.ndarray) -> bytes:
    return _bytes(POSE, _header(stamp_ns, frame), _uncertain_pose(where, covariance))


def odometry(
    stamp_ns: int, frame: str, child: str, where: Placing, covariance: np.ndarray, twist: np.ndarray,
    twist_covariance: np.ndarray,
) -> bytes:  # fmt: skip
    """`twist` is linear, then angular, in the child's axes."""
    rates = _new(
        "geometry_msgs/Twist", *(_new("geometry_msgs/Vector3", *part) for part in twist.reshape(2, 3).tolist())
    )
    moving = _new("geometry_msgs/TwistWithCovariance", rates, twist_covariance.ravel())
    return _bytes(ODOMETRY, _header(stamp_ns, frame), child, _uncertain_pose(where, covariance), moving)


def transform(stamp_ns: int, parent: str, child: str, where: Placing) -> bytes:
    link = _placed("Transform", "Vector3", where)
    return _bytes(TF, [_new("geometry_msgs/TransformStamped", _header(stamp_ns, parent), child, link)])


def path(frame: str, stamps_ns: list[int], placings: Iterable[Placing]) -> bytes:
    poses = [
        _new("geometry_msgs/PoseStamped", _header(stamp, frame), _placed("Pose", "Point", where))
        for stamp, where in zip(stamps_ns, placings, strict=True)
    ]
    return _bytes(PATH, _header(stamps_ns[0], frame), poses)


def text(words: str) -> bytes:
    return _bytes(TEXT, words)


def diagnostics(stamp_ns: int, name: str, level: int, message: str, values: Mapping[str, str]) -> bytes:
    pairs = [_new("diagnostic_msgs/KeyValue", *pair) for pair in values.items()]
    status = _new("diagnostic_msgs/DiagnosticStatus", level, name, message, "bitloc", pairs)
    return _bytes(DIAGNOSTICS, _header(stamp_ns, ""), [status])


def map_cloud(stamp_ns: int, frame: str, points: np.ndarray, most: int = MAP_POINTS) -> tuple[bytes, bytes | None]:
    """A cloud of float32, which is all that viewers read. A map that is far from its origin, as in UTM, is given in
    the frame `<frame>_centre`, and the second message is the fixed link to that."""
    points, link = points[:: -(-len(points) // most)], None
    if abs(points).max() > _NEAR_M:
        centre = np.round((points.min(axis=0) + points.max(axis=0)) / 2)
        link = transform(stamp_ns, frame, f"{frame}_centre", placing(make_pose(np.eye(3), centre)))
        points, frame = points - centre, f"{frame}_centre"
    fields = [_new("sensor_msgs/PointField", axis, 4 * at, _FLOAT32, 1) for at, axis in enumerate("xyz")]
    data = points.astype("<f4", order="C").view(np.uint8).ravel()
    layout = 1, len(points), fields, False, 12, len(data), data, True
    return _bytes("sensor_msgs/PointCloud2", _header(stamp_ns, frame), *layout), link


def _new(type: str, *values: Any) -> Any:
    return typestore("cdr").types[full_name(type)](*values)


def _bytes(type: str, *values: Any) -> bytes:
    return bytes(typestore("cdr").serialize_cdr(_new(type, *values), full_name(type)))


def _header(stamp_ns: int, frame: str) -> Any:
    return _new("std_msgs/Header", _new("builtin_interfaces/Time", *divmod(stamp_ns, 10**9)), frame)


def _placed(kind: str, position_kind: str, where: Placing) -> Any:
    position, turn = _new(f"geometry_msgs/{position_kind}", *where[:3]), _new("geometry_msgs/Quaternion", *where[3:])
    return _new(f"geometry_msgs/{kind}", position, turn)


def _uncertain_pose(where: Placing, covariance: np.ndarray) -> Any:
    return _new("geometry_msgs/PoseWithCovariance", _placed("Pose", "Point", where), covariance.ravel())
