"""Poses and IMU samples from a bag's topics, brought to the LiDAR by the bag's own mountings."""

import warnings
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.bags.bag import Bag, Topic
from bitloc.io.bags.drive import BagDrive
from bitloc.io.bags.frames import BASE, Frames, pose_values, trajectory_of
from bitloc.io.bags.messages import CLOUD_TYPES, IMU_TYPES, POSE_TYPES, frame_name, stamp_of
from bitloc.io.imu import settled_imu
from bitloc.io.recording import Drive


def open_source(path: Path, drive: Drive | None, topic: str | None = None) -> tuple[Bag, Frames, str | None]:
    """A bag, its TF, and the frame of the scans: the drive's if that is a bag, else of its own, if it has any."""
    if isinstance(drive, BagDrive) and path.samefile(drive.path):
        return drive.bag, drive.frames, drive.frame
    bag = Bag(path)
    if isinstance(drive, BagDrive):
        return bag, Frames(drive.bag, bag), drive.frame
    if not bag.of_types(CLOUD_TYPES) and topic is None:
        return bag, Frames(bag), None
    return bag, Frames(bag), bag.choose(topic, CLOUD_TYPES, "LiDAR", "--topic").frame()


def read_poses(bag: Bag, frames: Frames, name: str | None, sensor: str | None) -> Trajectory:
    """T_world_sensor from a topic, or from TF with `name` as the world. With no sensor, the poses as they are.

    `TOPIC@FRAME` says whose poses a topic holds. With no name, the bag must have one pose topic, or only TF.
    """
    name, _, child = (name or "").partition("@")
    topics = bag.of_types(POSE_TYPES)
    if not any(topic.name == "/" + frame_name(name) for topic in topics) and (name or not topics):
        body = child or sensor or BASE
        worlds = frames.worlds(body)
        if frame_name(name) in frames.names() or (worlds and frame_name(name) in ("", "tf")):
            return frames.trajectory(worlds[0] if frame_name(name) in ("", "tf") else frame_name(name), body)
        if worlds:
            choices = ", ".join([*(topic.name for topic in topics), *worlds])
            raise BitlocError(f"{name} is no file, and no pose topic or TF frame in {bag.path}. Give one of {choices}.")
    topic = bag.choose(name or None, POSE_TYPES, "pose", f"its name, or {bag.path}:TOPIC")
    trajectory, named = _read_topic(topic)
    if sensor is None:
        return trajectory
    body = frame_name(child) or named
    mounting = frames.mounting(body or BASE, sensor)
    if mounting is None:
        if child:
            raise BitlocError(f"No fixed TF in {bag.path} joins {child} to the scans' frame {sensor}. Check its name.")
        if body:
            _warn(f"No fixed TF joins {body} to {sensor}, so the poses of {topic} were taken as the LiDAR's own.")
        return trajectory
    if not body and not np.allclose(mounting, np.eye(4)):
        _warn(
            f"The poses of {topic} were taken as those of {BASE}. If they are the LiDAR's, give {topic.name}@{sensor}."
        )
    return Trajectory(trajectory.stamps, trajectory.poses @ mounting)


def read_imu(bag: Bag, frames: Frames, name: str | None, sensor: str | None) -> np.ndarray:
    """(N, 7) as from an IMU log, in the sensor's axes. With no sensor, in the IMU's own."""
    topic, places, rows = bag.choose(name, IMU_TYPES, "IMU", "--imu"), [], []
    for place, message in topic:
        rate, pull = message.angular_velocity, message.linear_acceleration
        places.append(place)
        rows.append((stamp_of(message), rate.x, rate.y, rate.z, pull.x, pull.y, pull.z))
    samples, frame = np.array(rows), frame_name(message.header.frame_id)
    samples[:, 0] = topic.settled(samples[:, 0], places)
    samples = settled_imu(topic, samples[(abs(samples) < 1e12).all(axis=1)])
    if sensor is not None and (mounting := frames.mounting(frame, sensor)) is not None:
        samples[:, 1:] = (samples[:, 1:].reshape(-1, 3) @ mounting[:3, :3]).reshape(-1, 6)
    elif sensor is not None:
        _warn(f"No fixed TF joins {frame} to {sensor}, so {topic} was taken to have the LiDAR's axes.")
    return samples


def _read_topic(topic: Topic) -> tuple[Trajectory, str]:
    """The poses, and the frame that they are of, if the messages name it."""
    places, rows = [], []
    for place, message in topic:
        pose = message.transform if hasattr(message, "transform") else getattr(message.pose, "pose", message.pose)
        places.append(place)
        rows.append((stamp_of(message), *pose_values(pose)))
    values = np.array(rows)
    values[:, 0] = topic.settled(values[:, 0], places)
    if not (trajectory := trajectory_of(values)):
        raise BitlocError(f"No pose of {topic} is finite and has a quaternion of length 1. Give another topic.")
    return trajectory, frame_name(getattr(message, "child_frame_id", ""))


def _warn(message: str) -> None:
    warnings.warn(message, BitlocWarning, stacklevel=3)
