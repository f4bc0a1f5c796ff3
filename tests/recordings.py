"""Bags for the tests and the reading benchmark, written by rosbags and mcap as each vendor's driver would fill them.

A message here is a function that builds it from a type store, so that it can be written as ROS 1's or as ROS 2's.
"""

from functools import cache

import numpy as np
from mcap import writer as mcap
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

EPOCH = 1_700_000_000.0
POINTS = np.random.default_rng(0).uniform(-40, 40, (200, 3)).astype("f4").astype(float)
TIMES, SHINE = np.linspace(0, 0.1, 200), np.arange(200)
STAMPS = EPOCH + np.arange(12) / 10
XYZ = [("x", "f4", 0), ("y", "f4", 4), ("z", "f4", 8)]
VENDORS = {
    # fields, bytes a point, the time field's units a second, and whether it counts from the epoch
    "velodyne": ([*XYZ, ("intensity", "f4", 12), ("ring", "u2", 16), ("time", "f4", 18)], 22, 1, False),
    "ouster": ([*XYZ, ("intensity", "f4", 16), ("reflectivity", "u2", 24), ("t", "u4", 20)], 48, 1e9, False),
    "hesai": ([*XYZ, ("intensity", "f4", 16), ("ring", "u2", 32), ("timestamp", "f8", 24)], 48, 1, True),
    "robosense": ([*XYZ, ("intensity", "u1", 12), ("ring", "u2", 13), ("timestamp", "f8", 15)], 23, 1, True),
    "livox": ([*XYZ, ("intensity", "f4", 12), ("tag", "u1", 16), ("timestamp", "f8", 18)], 26, 1e9, True),
    "autoware": ([*XYZ, ("intensity", "u1", 12), ("channel", "u2", 14), ("time_stamp", "u4", 28)], 32, 1e9, False),
    "old autoware": ([*XYZ, ("intensity", "f4", 16), ("time_stamp", "f8", 40)], 48, 1, True),
    "reordered": ([("z", "f8", 0), ("x", "f8", 8), ("y", "f8", 16), ("time", "f8", 24)], 32, 1, False),
    "bare": (XYZ, 12, 1, False),
}
_CODES = {"u1": 2, "u2": 4, "u4": 6, "f4": 7, "f8": 8}
_LIVOX = {
    "CustomPoint": "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\nuint8 reflectivity\nuint8 tag\nuint8 line",
    "CustomMsg": "std_msgs/Header header\nuint64 timebase\nuint32 point_num\nuint8 lidar_id\nuint8[3] rsvd\n"
    "CustomPoint[] points",
}


@cache
def types(ros1):
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    if ros1:
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    for name, text in _LIVOX.items():
        store.register(get_types_from_msg(text, f"livox_ros_driver2/msg/{name}"))
    return store


def new(store, name, *values):
    return store.types[name.replace("/", "/msg/")](*values)


def header(store, stamp, frame):
    time = new(store, "builtin_interfaces/Time", int(stamp), round(stamp % 1 * 1e9))
    return new(store, "std_msgs/Header", *[0] * (store is types(True)), time, frame)


def cloud(points, stamp, vendor="velodyne", times=None, intensity=None, clock=None, order="<", rows=1, padding=0):
    """`clock` is the stamp by the clock of the points, if that is not the header's."""

    def build(store):
        layout, step, per_second, absolute = VENDORS[vendor]
        names, kinds, offsets = zip(*layout, strict=True)
        table = np.zeros(
            len(points), {"names": names, "formats": [order + k for k in kinds], "offsets": offsets, "itemsize": step}
        )
        table["x"], table["y"], table["z"] = points.T
        if intensity is not None and "intensity" in names:
            table["intensity"] = intensity
        if times is not None:
            table[names[-1]] = (times + absolute * (stamp if clock is None else clock)) * per_second
        data = np.pad(table.view(np.uint8).reshape(rows, -1), ((0, 0), (0, padding)), constant_values=77)
        fields = [new(store, "sensor_msgs/PointField", name, at, _CODES[kind], 1) for name, kind, at in layout]
        return new(
            store, "sensor_msgs/PointCloud2", header(store, stamp, "lidar"), rows, len(points) // rows, fields,
            order == ">", step, data.shape[1], data.ravel(), True,
        )  # fmt: skip

    return build


def livox(points, stamp, times, intensity, frame="lidar", timebase=None):
    def build(store):
        rows = zip(np.rint(times * 1e9).astype(int).tolist(), *points.T.tolist(), map(int, intensity), strict=True)
        listed = [new(store, "livox_ros_driver2/CustomPoint", *row, 16, 1) for row in rows]
        return new(
            store, "livox_ros_driver2/CustomMsg", header(store, stamp, frame), round((timebase or stamp) * 1e9),
            len(listed), 0, np.zeros(3, np.uint8), listed,
        )  # fmt: skip

    return build


def imu(stamp, rate=(0, 0, 0), pull=(0, 0, 9.8), frame="imu"):
    def build(store):
        turn, spread = new(store, "geometry_msgs/Quaternion", 0, 0, 0, 1), np.zeros(9)
        gyro, force = (new(store, "geometry_msgs/Vector3", *values) for values in (rate, pull))
        return new(store, "sensor_msgs/Imu", header(store, stamp, frame), turn, spread, gyro, spread, force, spread)

    return build


def _placed(store, kind, point, pose):
    turn = new(store, "geometry_msgs/Quaternion", *Rotation.from_matrix(pose[:3, :3]).as_quat())
    return new(store, f"geometry_msgs/{kind}", new(store, f"geometry_msgs/{point}", *pose[:3, 3]), turn)


def pose_stamped(stamp, pose):
    return lambda store: new(
        store, "geometry_msgs/PoseStamped", header(store, stamp, "map"), _placed(store, "Pose", "Point", pose)
    )


def odometry(stamp, pose, child="base_link"):
    def build(store):
        still = new(store, "geometry_msgs/Twist", *[new(store, "geometry_msgs/Vector3", 0, 0, 0)] * 2)
        place = new(store, "geometry_msgs/PoseWithCovariance", _placed(store, "Pose", "Point", pose), np.zeros(36))
        twist = new(store, "geometry_msgs/TwistWithCovariance", still, np.zeros(36))
        return new(store, "nav_msgs/Odometry", header(store, stamp, "odom"), child, place, twist)

    return build


def tf(stamp, parent, child, pose):
    def build(store):
        link = _placed(store, "Transform", "Vector3", pose)
        stamped = new(store, "geometry_msgs/TransformStamped", header(store, stamp, parent), child, link)
        return new(store, "tf2_msgs/TFMessage", [stamped])

    return build


def write_bag(path, records, start=EPOCH + 500, step=0.1, chunk=None):
    """(topic, message) records, recorded `step` seconds apart. The words in the path's name choose the format."""
    words = path.name.replace(".", "_").split("_")
    ros1 = "bag" in words or "ros1" in words
    store, channels = types(ros1), {}
    writer = (_Mcap if path.suffix == ".mcap" else _ros1 if ros1 else _ros2)(path, words, chunk)
    with writer:
        for number, (topic, build) in enumerate(records):
            message = build(store)
            kind = message.__msgtype__
            if topic not in channels:
                channels[topic] = writer.add_connection(topic, kind, typestore=store)
            raw = (
                store.serialize_ros1(message, kind)
                if ros1
                else store.serialize_cdr(message, kind, little_endian="big" not in words)
            )
            writer.write(channels[topic], round((start + number * step) * 1e6) * 1000, raw)
    return path


def _ros1(path, words, chunk):
    writer = rosbag1.Writer(path)
    writer.chunk_threshold = chunk or writer.chunk_threshold
    for codec in {"lz4", "bz2"}.intersection(words):
        writer.set_compression(rosbag1.Writer.CompressionFormat[codec.upper()])
    return writer


def _ros2(path, words, chunk):
    plugin = rosbag2.StoragePlugin.MCAP if "mcap" in words else rosbag2.StoragePlugin.SQLITE3
    writer = rosbag2.Writer(path, version=8, storage_plugin=plugin)
    for mode in {"file", "message"}.intersection(words):
        writer.set_compression(rosbag2.CompressionMode[mode.upper()], rosbag2.CompressionFormat.ZSTD)
    return writer


class _Mcap:
    """The mcap library's writer, called as those of rosbags are."""

    def __init__(self, path, words, chunk):
        self.ros1, self.stream = "ros1" in words, path.open("wb")
        self.writer = mcap.Writer(
            self.stream,
            chunk or 1 << 20,
            mcap.CompressionType[next((word.upper() for word in words if word in ("lz4", "zstd")), "NONE")],
            mcap.IndexType.NONE if "unindexed" in words else mcap.IndexType.ALL,
            use_chunking="unchunked" not in words,
        )

    def __enter__(self):
        self.writer.start("ros1" if self.ros1 else "ros2")

    def __exit__(self, *_):
        self.writer.finish()
        self.stream.close()

    def add_connection(self, topic, kind, typestore):
        text = typestore.generate_msgdef(kind, ros_version=1 if self.ros1 else 2)[0].encode()
        name, encodings = (kind.replace("/msg", ""), ("ros1msg", "ros1")) if self.ros1 else (kind, ("ros2msg", "cdr"))
        return self.writer.register_channel(topic, encodings[1], self.writer.register_schema(name, encodings[0], text))

    def write(self, channel, time, raw):
        self.writer.add_message(channel, time, bytes(raw), time)
