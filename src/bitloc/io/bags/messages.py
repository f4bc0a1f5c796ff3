"""ROS messages as bytes. The standard types are the same in every distribution, so a bag need not define them."""

import struct
from functools import cache
from typing import TYPE_CHECKING, Any

from bitloc.errors import BitlocError

if TYPE_CHECKING:
    from rosbags.typesys.store import Typestore

POINT_CLOUD = "sensor_msgs/PointCloud2"
CLOUD_TYPES = (POINT_CLOUD, "livox_ros_driver/CustomMsg", "livox_ros_driver2/CustomMsg", "livox_interfaces/CustomMsg")
IMU_TYPES = ("sensor_msgs/Imu",)
POSE_TYPES = (
    "nav_msgs/Odometry",
    "geometry_msgs/PoseStamped",
    "geometry_msgs/PoseWithCovarianceStamped",
    "geometry_msgs/TransformStamped",
)
TF_TYPES = ("tf2_msgs/TFMessage", "tf/tfMessage")


def deserialize(raw: bytes | memoryview, type: str, encoding: str) -> Any:
    from rosbags.serde import SerdeError

    store, name = typestore(_checked(encoding)), full_name(TF_TYPES[0] if type in TF_TYPES else type)
    try:
        return (store.deserialize_ros1 if encoding == "ros1" else store.deserialize_cdr)(memoryview(raw), name)
    except (SerdeError, AssertionError) as error:
        raise ValueError(error) from error


def byte_order(raw: bytes | memoryview, encoding: str) -> str:
    return ">" if _checked(encoding) == "cdr" and raw[1] == 0 else "<"


def header_stamp(raw: bytes | memoryview, encoding: str) -> float:
    seconds, nanoseconds = divmod(header_stamp_ns(raw, encoding), 10**9)
    return seconds + nanoseconds / 1e9


def header_stamp_ns(raw: bytes | memoryview, encoding: str) -> int:
    """It follows four bytes in either encoding: a sequence number, or CDR's preamble."""
    seconds, nanoseconds = struct.unpack_from(byte_order(raw, encoding) + "II", raw, 4)
    return seconds * 10**9 + nanoseconds


def header_frame(raw: bytes | memoryview, encoding: str) -> tuple[str, int]:
    """The frame's name, and the offset at which the header ends."""
    end = 16 + struct.unpack_from(byte_order(raw, encoding) + "I", raw, 12)[0]
    return frame_name(bytes(raw[16:end]).rstrip(b"\0").decode(errors="replace")), end


def full_name(type: str) -> str:
    return type.replace("/", "/msg/")


def frame_name(name: str) -> str:
    return name.lstrip("/")


def stamp_of(message: Any) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9


def _checked(encoding: str) -> str:
    if encoding not in ("ros1", "cdr"):
        raise BitlocError(f"its messages are encoded as {encoding!r}, not as ROS 1's or ROS 2's. Convert it.")
    return encoding


@cache
def typestore(encoding: str) -> "Typestore":
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    if encoding == "cdr":
        return get_typestore(Stores.ROS2_HUMBLE)
    store = get_typestore(Stores.ROS1_NOETIC)
    store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    return store
