"""Serialized messages in, a `Localizer` in the middle, serialized messages out."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert, make_pose, transform, yaw_rotation
from bitloc.geometry.scan import Scan
from bitloc.io.bags import outgoing
from bitloc.io.bags.clouds import scan_from_livox, scan_from_point_cloud
from bitloc.io.bags.messages import (
    IMU_TYPES,
    POINT_CLOUD,
    deserialize,
    frame_name,
    header_frame,
    header_stamp_ns,
)  # fmt: skip
from bitloc.io.faults import DAMAGE
from bitloc.io.imu import FASTEST_TURN
from bitloc.registration.steps import shifted_covariance, step_between
from bitloc.ros.aids import FixedLinks, Stream, checked_values, matrix_of, pose_at, values_of
from bitloc.ros.health import Health
from bitloc.ros.parameters import Parameters
from bitloc.site.estimate import Estimate
from bitloc.site.site import Site
from bitloc.tracking.localizer import Localizer
from bitloc.tracking.settings import Settings

_TWIST_OVER_S = 0.1


class _Arrival(NamedTuple):
    raw: bytes
    type: str
    stamp_ns: int
    frame: str
    time: float


class Relay:
    """`publish` takes "pose", "odometry" or "tf", and a message. One thread at a time may call it."""

    def __init__(
        self, site: Site, parameters: Parameters, settings: Settings, health: Health,
        publish: Callable[[str, bytes], None], now_ns: Callable[[], int] = time.time_ns,
    ):  # fmt: skip
        self._site, self._parameters, self._settings = site, parameters, settings
        self._health, self._publish, self._now_ns = health, publish, now_ns
        self.localizer = Localizer(site, None, settings)
        self._links, self._imu, self._odometry = (
            FixedLinks(),
            Stream(bool(parameters.imu)),
            Stream(bool(parameters.odometry)),
        )
        self._waiting: _Arrival | None = None
        self._body, self._T_body_sensor = parameters.base_frame, settings.T_base_sensor
        """The frame whose pose is published: the base or, if nothing says how it is mounted, the sensor."""
        self._parents: dict[str, str] = {}
        """Of the frames that others move on /tf."""
        self._height, self._hint, self._imu_samples, self._too_fast = 0.0, None, 0, 0
        if len(start := parameters.initial_pose):
            self._hint = make_pose(yaw_rotation(math.radians(start[3] % 360)), np.array(start[:3]))

    @property
    def is_waiting(self) -> bool:
        """Whether a scan is held for its odometry or IMU samples. `flush` ends the wait."""
        return self._waiting is not None

    def take(self, source: str, raw: bytes, type: str = POINT_CLOUD) -> None:
        """`source` is "scan" (of that `type`), "imu", "odometry", "tf", "tf_static" or "initialpose"."""
        with self._reported(source):
            if source == "scan":
                self._hold(raw, type)
            else:
                getattr(self, f"_take_{source}")(raw)
        if self._waiting:
            stamp = self._waiting.stamp_ns / 1e9
            if not (self._odometry.is_awaited(stamp) or self._imu.is_awaited(stamp - self._settings.imu_time_offset)):
                self.flush()

    def relocalize(self) -> None:
        self._hint = None
        self.localizer.reset()

    def flush(self) -> None:
        """Localize the newest scan, with whatever aids have come."""
        arrival, self._waiting = self._waiting, None
        if arrival is None:
            return
        stamp = arrival.stamp_ns / 1e9
        self._mount(arrival.frame)
        if self._hint is not None:
            self.localizer.reset(self._on_the_map(self._hint) @ self._T_body_sensor)
            self._hint = None
        self._feed_imu(arrival.frame, stamp)
        T_odom_body = aid = self._odometry_at(stamp)
        if T_odom_body is not None and not self._settings.states_mounting:
            aid = T_odom_body @ self._T_body_sensor
        estimate = self.localizer.update(self._scan(arrival), aid)
        if estimate.T_map_sensor is not None:
            self._announce(arrival.stamp_ns, estimate, T_odom_body)
        self._health.scan_done(stamp, estimate, time.perf_counter() - arrival.time)

    @contextmanager
    def _reported(self, source: str) -> Iterator[None]:
        """One bad message must not stop a robot's localization."""
        try:
            yield
        except DAMAGE as error:
            cause = error if isinstance(error, BitlocError) else f"it is damaged ({error}). Check its publisher."
            self._health.problem(source, f"A message on the {source} topic was left out: {cause}")

    def _hold(self, raw: bytes, type: str) -> None:
        if not (stamp_ns := header_stamp_ns(raw, "cdr")):
            self._health.problem("stamps", "The scans have no stamps, so their less exact times of arrival are used.")
        self._waiting = _Arrival(
            raw, type, stamp_ns or self._now_ns(), header_frame(raw, "cdr")[0], time.perf_counter()
        )

    def _take_imu(self, raw: bytes) -> None:
        message = deserialize(raw, IMU_TYPES[0], "cdr")
        rate, pull = message.angular_velocity, message.linear_acceleration
        self._imu.add(message, frame_name(message.header.frame_id), (rate.x, rate.y, rate.z, pull.x, pull.y, pull.z))
        self._imu_samples += 1
        self._too_fast += math.hypot(rate.x, rate.y, rate.z) > FASTEST_TURN

    def _take_odometry(self, raw: bytes) -> None:
        message, odom = deserialize(raw, outgoing.ODOMETRY, "cdr"), self._parameters.odom_frame
        if (parent := frame_name(message.header.frame_id)) not in (odom, ""):
            raise BitlocError(f"it is in the frame {parent}, not {odom}. Set the parameter odom_frame.")
        child = frame_name(message.child_frame_id) or self._parameters.base_frame
        self._odometry.add(message, child, checked_values(message.pose.pose))

    def _take_tf(self, raw: bytes) -> None:
        for link in deserialize(raw, outgoing.TF, "cdr").transforms:
            parent, child = frame_name(link.header.frame_id), frame_name(link.child_frame_id)
            if parent != self._parameters.map_frame:  # that one is our own
                self._parents[child] = parent
            if parent == self._parameters.odom_frame and child == self._links.root(self._body):
                self._odometry.add(link, child, checked_values(link.transform))

    def _take_tf_static(self, raw: bytes) -> None:
        for link in deserialize(raw, outgoing.TF, "cdr").transforms:
            self._links.add(link)

    def _take_initialpose(self, raw: bytes) -> None:
        message, world = deserialize(raw, outgoing.POSE, "cdr"), self._parameters.map_frame
        if (frame := frame_name(message.header.frame_id)) not in (world, ""):
            raise BitlocError(f"it is in the frame {frame}. Give it in {world}: in RViz, make that the fixed frame.")
        self._hint = matrix_of(checked_values(message.pose.pose))

    def _scan(self, arrival: _Arrival) -> Scan:
        """One that cannot be read counts as an empty one."""
        stamp = arrival.stamp_ns / 1e9
        scan = Scan(np.empty((0, 3)), stamp=stamp)
        with self._reported("scan"):
            if arrival.type == POINT_CLOUD:
                scan = scan_from_point_cloud(deserialize(arrival.raw, POINT_CLOUD, "cdr"), stamp)
            else:
                scan = scan_from_livox(arrival.raw, "cdr", stamp)
        if self._parameters.deskewed:
            return Scan.of_valid(scan.points, scan.intensity, None, stamp)
        if scan.times is None and len(scan) > 100:
            self._health.mention(
                "The scans have no usable point times, so the motion during each sweep is not corrected."
            )
        return scan

    def _mount(self, sensor: str) -> None:
        if self._settings.states_mounting:
            return
        base = self._parameters.base_frame
        if (mounting := self._links.between(base, sensor or base)) is None:
            self._health.problem(
                "mounting",
                f"No fixed TF joins {base} to the scans' frame {sensor}, so poses are those of {sensor}. "
                f"Publish that link, or set the parameter mounting or base_frame.",
            )
            self._body, self._T_body_sensor = sensor, np.eye(4)
        elif mounting is not self._T_body_sensor:
            self._body, self._T_body_sensor = base, mounting
            # A site that has seen its sensor knows better than TF.
            site = self._site.mounted(mounting) if self._site.sensor.height_spread else self._site
            if site.sensor != self.localizer.site.sensor:
                self.localizer = Localizer(site, None, self._settings)

    def _on_the_map(self, T_map_body: np.ndarray) -> np.ndarray:
        """RViz sends no height. It is that of the map there, on the storey nearest to where the robot was."""
        if T_map_body[2, 3] == 0:
            places = transform(self._site.T_map_local, self._site.finder.places.positions)
            away = np.linalg.norm(places[:, :2] - T_map_body[:2, 3], axis=1)
            heights = places[away <= away.min() + 2 * self._site.finder.places.spacing, 2]
            T_map_body[2, 3] = heights[abs(heights - self._height).argmin()] - self._T_body_sensor[2, 3]
        return T_map_body

    def _feed_imu(self, sensor: str, stamp: float) -> None:
        imu, stated = self._imu, self._settings.states_imu_mounting
        if not imu.expected:
            return
        T_imu_sensor = np.eye(4) if stated else self._links.between(imu.frame, sensor)
        if not imu.pass_by(stamp - self._settings.imu_time_offset):
            self._health.problem("imu", "No IMU samples have the scans' time. Check the IMU's topic and its clock.")
        elif self._too_fast > max(10, self._imu_samples / 100):
            self._health.problem(
                "imu", "The IMU is left out: its rates are too high for rad/s. Check its driver's units."
            )
        elif T_imu_sensor is None:
            self._health.problem(
                "imu",
                f"The IMU is left out: no fixed TF joins {imu.frame} to {sensor}. "
                "Publish that link, or set the parameter calibration or imu_mounting.",
            )
        else:
            for when, sample in zip(
                imu.stamps, np.reshape(imu.samples, (-1, 2, 3)) @ T_imu_sensor[:3, :3], strict=True
            ):
                self.localizer.add_imu(when, *sample)
        imu.clear()

    def _odometry_at(self, stamp: float) -> np.ndarray | None:
        """T_odom_body."""
        odometry = self._odometry
        if not odometry.expected:
            return None
        odometry.pass_by(stamp)
        if (pose := pose_at(odometry, stamp)) is None:
            problem = "No odometry has the scans' time. Check its source and its clock"
        elif (mounting := self._links.between(odometry.frame, self._body)) is None:
            problem = f"No fixed TF joins the odometry's frame {odometry.frame} to {self._body}. Publish that link"
        else:
            return pose @ mounting
        self._health.problem("odometry time", f"{problem}; until then no TF is published.")
        return None

    def _announce(self, stamp_ns: int, estimate: Estimate, T_odom_body: np.ndarray | None) -> None:
        world = self._parameters.map_frame
        pose, covariance = self._of_body(estimate)
        where, self._height = values_of(pose), (pose @ self._T_body_sensor)[2, 3]
        self._publish("pose", outgoing.pose(stamp_ns, world, where, covariance))
        if self._parameters.publish_tf and (link := self._link(stamp_ns, pose, T_odom_body)):
            self._publish("tf", link)
        self._publish(
            "odometry",
            outgoing.odometry(stamp_ns, world, self._body, where, covariance, *self._twist(stamp_ns, pose, covariance)),
        )

    def _link(self, stamp_ns: int, T_map_body: np.ndarray, T_odom_body: np.ndarray | None) -> bytes | None:
        """A frame has one parent, so the map's link goes to the top of the robot's tree."""
        world, odom, root = self._parameters.map_frame, self._parameters.odom_frame, self._links.root(self._body)
        if T_odom_body is not None:
            ahead = stamp_ns + round(1e9 * self._parameters.transform_tolerance)
            return outgoing.transform(ahead, world, odom, values_of(T_map_body @ invert(T_odom_body)))
        if self._odometry.expected:
            return None
        if root in self._parents or root == world:
            self._health.problem(
                "parent",
                f"No TF is published, since {self._body} hangs from {self._parents.get(root, root)} already. "
                "Check the parameters odom_frame and base_frame.",
            )
            return None
        T_map_root = T_map_body @ self._links.between(self._body, root)
        return outgoing.transform(stamp_ns, world, root, values_of(T_map_root))

    def _of_body(self, estimate: Any) -> tuple[np.ndarray, np.ndarray]:
        pose = estimate.T_map_sensor @ invert(self._T_body_sensor)
        return pose, shifted_covariance(estimate.covariance, (pose - estimate.T_map_sensor)[:3, 3])

    def _twist(self, stamp_ns: int, pose: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The motion model's, in the body's axes, so it does not jump when the pose does. Its covariance is an upper
        bound, which takes the two ends of the step as independent."""
        ahead = self.localizer.predict(stamp_ns / 1e9 + _TWIST_OVER_S)
        if ahead.T_map_sensor is None:
            return np.zeros(6), 1e6 * np.eye(6)
        (later, later_covariance), turn = self._of_body(ahead), np.zeros((6, 6))
        turn[:3, :3] = turn[3:, 3:] = pose[:3, :3].T / _TWIST_OVER_S
        step = turn @ step_between(pose, later)
        step[:3] -= np.cross(step[3:], step[:3]) * (_TWIST_OVER_S / 2)  # from the chord to the tangent
        return step, turn @ (covariance + later_covariance) @ turn.T
