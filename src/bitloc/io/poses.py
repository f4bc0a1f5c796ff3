"""The poses and IMU samples that belong to a drive, from wherever they are kept."""

import os
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.trajectory import Trajectory
from bitloc.io import nuscenes
from bitloc.io.imu import read_imu
from bitloc.io.listing import bag_files, parent_of
from bitloc.io.recording import Drive, Recording
from bitloc.io.stamps import lived_twice
from bitloc.io.trajectories import read_described

Given = Trajectory | str | os.PathLike[str]
_TRUTHS = ("poses.tum", "poses.txt", "poses.csv", "global_pose.csv", "gps/ins.csv", "groundtruth*.csv")


def drive_poses(drive: Drive, given: Given) -> Trajectory:
    """T_map_sensor, where the sensor's frame is that of the drive's scans.

    `given` is a trajectory, a pose file, a data set's folder, a topic or TF frame of the drive's bag, or another bag as
    `BAG` or `BAG:TOPIC`. Poses without stamps get those of the scans, by order.
    """
    trajectory = read_poses(given, drive)
    if trajectory.stamps_assumed:
        return _paired_by_order(drive, trajectory, given)
    if lived_twice(drive.stamps).any():
        raise BitlocError(
            "The scans' clock jumps back and passes the same times again, so poses cannot be paired with them. "
            "Split the recording at the jump."
        )
    return trajectory


def read_poses(given: Given, drive: Drive | None = None, topic: str | None = None, mounted: bool = True) -> Trajectory:
    """As `drive_poses`, with no pairing. With no drive, `topic` chooses the LiDAR of a bag that has several.

    Unless `mounted`, a bag's poses stay those of the frame that they were recorded for.
    """
    if isinstance(given, Trajectory):
        return given
    if source := _find_in_bag(given, drive):
        from bitloc.io.bags import motion

        bag, frames, sensor = motion.open_source(source[0], drive, topic)
        return motion.read_poses(bag, frames, source[1], sensor if mounted else None)
    path = Path(given)
    if path.is_dir() and not (path := find_ground_truth(path) or path).is_file():
        raise BitlocError(f"{path} is a folder with no pose file in it that bitloc knows. Give the file itself.")
    if nuscenes.is_table(path) and (files := getattr(drive, "files", None)):
        return nuscenes.read_poses(path.parent, {file.name for file in files})
    return read_described(path, getattr(drive, "folder", None))[0]


def read_imu_samples(given: str | os.PathLike[str], drive: Drive, mounted: bool = True) -> np.ndarray:
    """(N, 7) from an IMU log, a topic of the drive's bag, or another bag. If `mounted`, a bag's TF turns them."""
    if source := _find_in_bag(given, drive):
        from bitloc.io.bags import motion

        bag, frames, sensor = motion.open_source(source[0], drive)
        return motion.read_imu(bag, frames, source[1], sensor if mounted else None)
    return read_imu(given)


def _find_in_bag(given: str | os.PathLike[str], drive: Drive | None) -> tuple[Path, str | None] | None:
    """The bag that a user means, and the name that they gave in it; None if they mean a file of another kind."""
    text, path = os.fspath(given), Path(given)
    own = drive if isinstance(drive, Recording) and drive.kind == "bag" else None
    if own and path.is_dir() and text in own.frames.names():  # type: ignore[attr-defined]
        return own.path, text  # a folder may share a frame's name, as `map` often does
    if path.is_file() or (path.exists() and bag_files(path)):
        return (path, None) if bag_files(path) else None
    file, colon, name = text.rpartition(":")
    if colon and Path(file).exists() and bag_files(Path(file)):
        return Path(file), name
    return (own.path, text) if own and "." not in text else None  # no ROS name has a dot: that is a missing file


def find_ground_truth(folder: Path) -> Path | None:
    """The pose file that lies with a drive's folder, where its layout keeps one."""
    whole = Path(os.path.abspath(folder))
    if tables := [folder] if (folder / "ego_pose.json").is_file() else nuscenes.table_folders(folder):
        return tables[0] / "ego_pose.json"
    found = [file for pattern in _TRUTHS for file in sorted(folder.glob(pattern))]
    found += [
        parent_of(folder) / name
        for name in (f"ground_truth/groundtruth_{whole.name}.csv", f"groundtruth_{whole.name}.csv")
    ]
    found += [whole.parent.parent / "poses" / f"{whole.name}.txt"] if whole.parent.name == "sequences" else []
    return next(filter(Path.is_file, found), None)


def _paired_by_order(drive: Drive, trajectory: Trajectory, given: Given) -> Trajectory:
    poses = trajectory.poses
    if isinstance(drive, Recording) and len(poses) == drive.stored:
        poses = poses[drive.kept]
    if len(poses) != len(drive) or (np.diff(drive.stamps) <= 0).any():
        source = "The trajectory" if isinstance(given, Trajectory) else given
        raise BitlocError(
            f"{source} has {len(poses)} poses without stamps for {len(drive)} scans, so they cannot be paired. "
            "Give one pose for each scan, in order of time, or poses with stamps."
        )
    return Trajectory(drive.stamps, poses)
