"""Scans from ROS messages, recorded or live."""

import struct
from typing import Any

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import MAX_POINTS, Scan
from bitloc.io import records
from bitloc.io.bags.messages import byte_order, header_frame, header_stamp, stamp_of
from bitloc.io.fields import USED_FIELDS, scan_from_fields

_TYPES = {
    order: {code: np.dtype(order + name) for code, name in enumerate("i1 u1 i2 u2 i4 u4 f4 f8 i8 u8".split(), 1)}  # noqa: SIM905
    for order in "<>"
}
_LIVOX_POINT = (("offset_time", "u4", 0), ("x", "f4", 4), ("y", "f4", 8), ("z", "f4", 12), ("reflectivity", "u1", 16))
_LIVOX_POINT_BYTES = 19


def scan_from_point_cloud(message: Any, stamp: float | None = None) -> Scan:
    """From a `sensor_msgs/PointCloud2`, as rclpy or rosbags gives it. `stamp` replaces the header's."""
    height, step = message.height, message.point_step
    count, row = records.check_count(height * message.width, MAX_POINTS), message.width * step
    data = np.frombuffer(message.data, np.uint8)
    # Some drivers leave `row_step` at 0, or at its value before the cloud was filtered.
    pitch = max(message.row_step, row) if height > 1 and len(data) != height * row else row
    records.require_bytes(len(data), (height - 1) * pitch + row if count else 0)
    if count and pitch > row:
        data = np.ndarray((height, row), np.uint8, data, 0, (pitch, 1)).ravel()
    types, fields = _TYPES[">" if message.is_bigendian else "<"], {}
    for field in message.fields:
        if (name := field.name.lower()) in USED_FIELDS:
            dtype = types.get(field.datatype)
            if dtype is None or (count and field.offset + dtype.itemsize > step):
                raise BitlocError(f"its field {name} has an unknown type, or lies outside a point's {step} bytes.")
            fields[name] = np.ndarray(count, dtype, data, field.offset if count else 0, step)
    stamp = stamp_of(message) if stamp is None else stamp
    return scan_from_fields(fields, stamp) if count else Scan(np.empty((0, 3)), stamp=stamp)


def scan_from_livox(raw: bytes | memoryview, encoding: str = "cdr", stamp: float | None = None) -> Scan:
    """From a Livox `CustomMsg` that is still serialized, as rclpy gives it with `raw=True`.

    Deserializing would make a Python object of each point. `encoding` is `cdr` or `ros1`.
    """
    order, at, step = byte_order(raw, encoding), header_frame(raw, encoding)[1], _LIVOX_POINT_BYTES
    if encoding == "cdr":  # it aligns each value to its size, counting from the fifth byte
        at, step = at + (4 - at) % 8, step + 1
    timebase, count = struct.unpack_from(order + "Q8xI", raw, at)
    at += 20
    records.require_bytes(len(raw) - at, (records.check_count(count, MAX_POINTS) - 1) * step + _LIVOX_POINT_BYTES)
    fields: records.Fields = {
        name: np.ndarray(count, order + kind, raw, at + offset if count else 0, step)
        for name, kind, offset in _LIVOX_POINT
    }
    stamp = header_stamp(raw, encoding) if stamp is None else stamp
    if 1e-6 < abs(lead := timebase / 1e9 - stamp) < 0.2:
        fields["offset_time"] = fields["offset_time"] + lead * 1e9
    return scan_from_fields(fields, stamp)
