"""A robot's serialized messages, on a short drive through the `town` fixture's streets."""

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import invert, make_pose, pose_difference, yaw_rotation
from bitloc.io.bags.frames import pose_values
from bitloc.simulation import SpinningSensor, simulate
from tests.recordings import EPOCH, cloud, imu, odometry, types

MOUNT = make_pose(yaw_rotation(0.6), (1.2, -0.3, 1.5))
T_MAP_ODOM = make_pose(yaw_rotation(2.0), (40.0, -7.0, 0.5))


class Journey:
    def __init__(self, count=16):
        drive = simulate("town", 21, day=1, length=300, spacing=0.8, sensor=SpinningSensor(32, 450))
        first = 60
        drive.stamps = drive.stamps[: first + count]
        self.scans, self.stamps = [drive[first + n] for n in range(count)], EPOCH + drive.stamps[first:]
        self.bases = drive.trajectory.poses[first : first + count] @ invert(MOUNT)
        self.samples = drive.imu(rate=50) + EPOCH * np.eye(7)[0]

    def scan(self, index, vendor="velodyne"):
        scan = self.scans[index]
        return cdr(cloud(scan.points, self.stamps[index], vendor, scan.times, scan.intensity))

    def odometry(self, index, child="base_link", T_base_child=None):
        pose = invert(T_MAP_ODOM) @ self.bases[index] @ (np.eye(4) if T_base_child is None else T_base_child)
        return cdr(odometry(self.stamps[index], pose, child))

    def imu(self, index, frame):
        """In the base's axes, from the last scan to just past this one."""
        stamps = self.samples[:, 0] - 0.021
        due = self.samples[(stamps > self.stamps[index] - 0.11) & (stamps <= self.stamps[index])]
        return [cdr(imu(row[0], *(row[1:].reshape(2, 3) @ MOUNT[:3, :3].T), frame)) for row in due]


def cdr(build):
    message = build(types(False))
    return bytes(types(False).serialize_cdr(message, message.__msgtype__))


def decoded(raw, kind):
    return types(False).deserialize_cdr(raw, kind.replace("/", "/msg/"))


def matrix(pose):
    values = pose_values(pose)
    return make_pose(Rotation.from_quat(values[3:]).as_matrix(), values[:3])


def stamp_ns(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def close(a, b, metres=0.15):
    distance, angle = pose_difference(a, b)
    return distance < metres and angle < 1.0
