"""KITTI's side files. Its odometry poses are of a camera, and `calib.txt` ties that to the LiDAR."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.poses import checked_pose, invert
from bitloc.io.faults import reading
from bitloc.io.tables import parse_table, read_text


def is_sequence(folder: Path) -> bool:
    return (folder / "calib.txt").is_file() or folder.parent.name == "sequences"


def side_folders(poses: Path) -> list[Path]:
    """Where the `calib.txt` and `times.txt` of a pose file may be: `poses/00.txt` goes with `sequences/00`."""
    home = Path(os.path.abspath(poses)).parent
    return [home.parent / "sequences" / poses.stem, home]


def read_dates(path: Path) -> np.ndarray:
    """The raw data's `timestamps.txt`, in seconds, as if it were UTC."""
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    with reading(path):
        return np.array(lines, "datetime64[ns]").astype(np.int64) / 1e9


def lidar_poses(path: Path, poses: np.ndarray, folders: Iterable[Path]) -> tuple[np.ndarray, Path | None]:
    """Poses in KITTI's format as those of the LiDAR, and the calibration that made them so, if one was needed.

    Other programs write the LiDAR's own poses in this format. A camera travels along its z axis, and a LiDAR does not.
    """
    folders = list(folders)
    travel = abs((invert(poses[:-1]) @ poses[1:])[:, :3, 3]).sum(axis=0)
    axis = int(travel.argmax()) if travel.max() > max(1.0, 0.6 * travel.sum()) else None
    for file in (folder / "calib.txt" for folder in folders):
        if file.is_file() and (T_camera_lidar := _read_calibration(file)) is not None:
            if axis != 0:
                return invert(T_camera_lidar) @ poses @ T_camera_lidar, file
            message = f"The poses in {path} travel along x, so were taken as the LiDAR's own, without {file}."
            warnings.warn(message, BitlocWarning, stacklevel=2)
            return poses, None
    if axis == 2 or (axis is None and any(is_sequence(folder) and folder.is_dir() for folder in folders)):
        raise BitlocError(
            f"The poses in {path} look like those of KITTI's camera, and no calib.txt with a Tr line was found. Put "
            "the sequence's calib.txt beside them or, if they are the LiDAR's own, save them in TUM format."
        )
    return poses, None


def _read_calibration(file: Path) -> np.ndarray | None:
    for line in read_text(file).splitlines():
        name, _, numbers = line.partition(":")
        if name.strip() == "Tr":
            table = parse_table(file, numbers)
            if table.width != 12:
                raise BitlocError(f"The Tr line of {file} has {table.width} numbers. It should be a 3×4 matrix.")
            return checked_pose(np.vstack([table.numbers(range(12)).reshape(3, 4), (0, 0, 0, 1)]), f"Tr in {file}")
    return None
