"""The rclpy node. It keeps to calls that Humble has, and passes messages to and from the relay still serialized:
rclpy would take longer to build their Python objects than bitloc takes to track a scan."""

import ctypes
import gc
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from importlib import import_module
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.clock import Clock, ClockType
from rclpy.exceptions import InvalidTopicNameException
from rclpy.executors import ExternalShutdownException, SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.validate_topic_name import validate_topic_name

from bitloc.errors import BitlocError
from bitloc.io.bags import outgoing
from bitloc.io.bags.messages import CLOUD_TYPES, IMU_TYPES, POINT_CLOUD
from bitloc.report.mountings import with_mountings
from bitloc.ros.health import LARGE_SCANS, STALE, Health
from bitloc.ros.parameters import Parameters
from bitloc.ros.rehearsal import rehearse
from bitloc.ros.relay import Relay
from bitloc.site.site import Site
from bitloc.tracking.settings import Settings

_TICK_S = 1.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # as in malloc.h
_LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class LocalizerNode(Node):
    """ROS parameters override `parameters` and `settings`. Spin it on one thread."""

    def __init__(
        self, site: Site, parameters: Parameters | None = None, settings: Settings | None = None, **options: Any
    ):
        super().__init__("bitloc", **options)
        self._given = given = self._declared(parameters or Parameters())
        settings = with_mountings(self._declared(settings or Settings()), given.mounting, given.imu_mounting)
        if given.calibration:
            settings = settings.calibrated(given.calibration)
        self._health = Health(given.scan_timeout, self.get_logger().warning)
        self._scan_topic = self._resolved(given.topic)
        aids = [
            ("imu", IMU_TYPES[0], self._resolved(given.imu)),
            ("odometry", outgoing.ODOMETRY, self._resolved(given.odometry)),
        ]
        rehearse(site)
        self.relay = Relay(site, given, settings, self._health, self._publish, self._now_ns)

        self._outlets = {
            "pose": self._publisher(outgoing.POSE, "~/pose", 10),
            "odometry": self._publisher(outgoing.ODOMETRY, "~/odometry", 10),
            "diagnostics": self._publisher(outgoing.DIAGNOSTICS, "/diagnostics", 10),
        }
        self._join_tf()
        if given.map_points:
            self._latch_map(*outgoing.map_cloud(self._now_ns(), given.map_frame, site.points(), given.map_points))
        for source, type, topic in aids:
            if topic:
                self._listen(source, type, topic, QoSProfile(depth=1000, reliability=ReliabilityPolicy.BEST_EFFORT))
        self._listen("initialpose", outgoing.POSE, "initialpose", QoSProfile(depth=1))
        self.create_service(_ros_type("std_srvs/Trigger", "srv"), "~/relocalize", self._relocalize)

        steady = Clock(clock_type=ClockType.STEADY_TIME)  # a simulation's clock stops when its scans do
        self._patience = self.create_timer(max(given.aid_wait, 1e-4), self._stop_waiting, clock=steady)
        self._patience.cancel()
        self._scans, self._state = None, ""
        self.create_timer(_TICK_S, self._tick, clock=steady)
        self.get_logger().info("Ready.")

    def _declared(self, defaults: Any) -> Any:
        """Types are left open, so that `5` serves for `5.0`. The dataclass checks them."""
        values = {}
        for entry in fields(defaults):
            if isinstance(value := getattr(defaults, entry.name), str | int | float | tuple | list):
                about = entry.metadata.get("description", "a field of bitloc.Settings")
                descriptor = ParameterDescriptor(description=about, read_only=True, dynamic_typing=True)
                default = [*map(float, value)] or None if isinstance(value, tuple | list) else value
                declared = self.declare_parameter(entry.name, default, descriptor).value
                values[entry.name] = value if declared is None else declared
        return replace(defaults, **values)

    def _resolved(self, topic: str) -> str:
        try:
            validate_topic_name(topic or "none")
        except InvalidTopicNameException:
            raise BitlocError(
                f"{topic!r} is not a topic's name. The node takes topics, such as /imu/data, not files."
            ) from None
        return topic and self.resolve_topic_name(topic)

    def _join_tf(self) -> None:
        try:
            _ros_type(outgoing.TF)
        except BitlocError as error:
            self.get_logger().warning(f"TF is neither read nor published. {error}")
            return
        self._listen("tf_static", outgoing.TF, "/tf_static", QoSProfile(depth=100, durability=_LATCHED.durability))
        if not self._given.odometry:
            self._listen("tf", outgoing.TF, "/tf", QoSProfile(depth=1000, reliability=ReliabilityPolicy.BEST_EFFORT))
        if self._given.publish_tf:
            self._outlets["tf"] = self._publisher(outgoing.TF, "/tf", 100)

    def _latch_map(self, cloud: bytes, link: bytes | None) -> None:
        self._publisher(POINT_CLOUD, "~/map", _LATCHED).publish(cloud)
        if link:
            with suppress(BitlocError):  # `_join_tf` has said why
                self._publisher(outgoing.TF, "/tf_static", _LATCHED).publish(link)

    def _publisher(self, type: str, topic: str, qos: Any) -> Any:
        return self.create_publisher(_ros_type(type), topic, qos)

    def _publish(self, outlet: str, raw: bytes) -> None:
        if outlet in self._outlets:
            self._outlets[outlet].publish(raw)

    def _listen(self, source: str, type: str, topic: str, qos: Any) -> Any:
        return self.create_subscription(_ros_type(type), topic, partial(self._take, source, type), qos, raw=True)

    def _take(self, source: str, type: str, raw: bytes) -> None:
        waited = self.relay.is_waiting
        self.relay.take(source, raw, type)
        if self.relay.is_waiting != waited:
            self._patience.cancel() if waited else self._patience.reset()

    def _stop_waiting(self) -> None:
        self._patience.cancel()
        self.relay.flush()

    def _relocalize(self, _: Any, response: Any) -> Any:
        self.relay.relocalize()
        response.success, response.message = True, "The pose is forgotten, and will be searched for from the next scan."
        return response

    def _tick(self) -> None:
        # By the first tick, TF has had time to come, so even the first pose is of the right frame.
        self._scans = self._scans or self._subscribe_to_scans()
        level, message, values = self._health.status()
        name = f"{self.get_fully_qualified_name().lstrip('/')}: localization"
        self._publish("diagnostics", outgoing.diagnostics(self._now_ns(), name, level, message, values))
        state = values["state"] if values["scans"] != "0" else message
        if state != self._state and level == STALE:
            self.get_logger().warning(message)
        elif state != self._state:
            self.get_logger().info(message)
        self._state = state

    def _subscribe_to_scans(self) -> Any:
        """The topic's type is known only once it has a publisher. Latched clouds are maps, not scans."""
        wanted, offered = self._scan_topic, {}
        for topic, _ in self.get_topic_names_and_types():
            for source in self.get_publishers_info_by_topic(topic):
                type = source.topic_type.replace("/msg/", "/")
                if type in CLOUD_TYPES and (topic == wanted or source.qos_profile.durability != _LATCHED.durability):
                    offered[topic] = type
        listed = ", ".join(sorted(offered)) or "none"
        if wanted not in offered and (wanted or len(offered) != 1):
            cause = f"nothing publishes scans on {wanted}" if wanted else "set the parameter topic, or start one LiDAR"
            self._health.awaited = f"{cause}; LiDAR topics: {listed}"
            return None
        topic = wanted or listed
        reliability = ReliabilityPolicy.RELIABLE if self._given.reliable else ReliabilityPolicy.BEST_EFFORT
        self._health.awaited = f"no scan has come on {topic} yet. {LARGE_SCANS}"
        return self._listen("scan", offered[topic], topic, QoSProfile(depth=1, reliability=reliability))  # the newest

    def _now_ns(self) -> int:
        return self.get_clock().now().nanoseconds


def spin(site: Site, parameters: Parameters, settings: Settings, ros_args: Sequence[str] = ()) -> None:
    """Run the node until it is stopped. `ros_args` begin with `--ros-args`."""
    try:
        rclpy.init(args=["bitloc", *ros_args])
    except RuntimeError as error:
        raise BitlocError(f"ROS refused its arguments. {error}") from error
    try:
        node, executor = LocalizerNode(site, parameters, settings), SingleThreadedExecutor()
        executor.add_node(node)
        _steady_memory()
        executor.spin()
    except (KeyboardInterrupt, ExternalShutdownException):
        pass
    except RuntimeError:
        if rclpy.ok():  # otherwise a signal closed ROS under a call
            raise
    finally:
        rclpy.try_shutdown()


def _steady_memory() -> None:
    """A full collection of Numba's objects would last longer than a scan. And glibc would hand each large scan's
    buffers back to the system, to fault them in again for the next at several times the cost of reading it."""
    gc.collect()
    gc.freeze()
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def _ros_type(name: str, kind: str = "msg") -> Any:
    package, _, type = name.partition("/")
    try:
        return getattr(import_module(f"{package}.{kind}"), type)
    except ImportError as error:
        raise BitlocError(f"The ROS package {package} was not found. Install it, and source its setup.bash.") from error
