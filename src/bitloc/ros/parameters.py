"""What the node can be told."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from bitloc.errors import BitlocError


def _described(default: Any, description: str) -> Any:
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True)
class Parameters:
    topic: str = _described("", "PointCloud2 or Livox CustomMsg; empty: the only such topic")
    imu: str = _described("", "an Imu topic; empty: none")
    odometry: str = _described("", "an Odometry topic; empty: odom_frame on /tf, if it is there")
    map_frame: str = _described("map", "the frame of the site's map")
    odom_frame: str = _described("odom", "the frame that odometry is given in")
    base_frame: str = _described("base_link", "the frame whose pose is published")
    publish_tf: bool = _described(True, "false if a filter downstream owns the map's transform")
    transform_tolerance: float = _described(0.3, "seconds that map -> odom is stamped ahead of its scan")
    initial_pose: tuple[float, ...] = _described((), "x, y, z and yaw in degrees, of the base; it is checked")
    mounting: str = _described("", "a pose file with T_base_sensor; empty: from /tf_static")
    imu_mounting: str = _described("", "a pose file with T_imu_sensor; empty: from /tf_static")
    calibration: str = _described("", "the IMU's calibration file")
    deskewed: bool = _described(False, "the scans are corrected for motion already")
    reliable: bool = _described(False, "ask for lost parts of scans again; the driver must publish reliably")
    aid_wait: float = _described(0.05, "seconds that a scan waits for the odometry and IMU samples of its time")
    scan_timeout: float = _described(1.0, "seconds without a scan before diagnostics turn stale")
    map_points: int = _described(1_000_000, "at most, in the published map; 0: no map")

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, kind = getattr(self, entry.name), type(entry.default)
            if kind is tuple:
                valid = not isinstance(value, str) and hasattr(value, "__len__") and len(value) in (0, 4)
                valid, wanted = valid and all(map(_is_number, value)), "four numbers"
            elif kind is float:
                valid, wanted = _is_number(value) and 0 <= value < 1e6, "a number of seconds, 0 or more"
            elif kind is int:
                valid, wanted = type(value) is int and value >= 0, "a whole number, 0 or more"
            else:
                valid, wanted = isinstance(value, kind), "text" if kind is str else "true or false"
            if not valid:
                raise BitlocError(f"The parameter {entry.name} must be {wanted}, not {value!r}.")
        frames = {name: getattr(self, name).lstrip("/") for name in ("map_frame", "odom_frame", "base_frame")}
        if len(set(frames.values()) - {""}) < 3:
            raise BitlocError("The parameters map_frame, odom_frame and base_frame must be three different names.")
        vars(self).update(frames)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
