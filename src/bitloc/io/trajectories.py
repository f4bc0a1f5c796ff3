"""Trajectory files: TUM, KITTI, CSV with a header, and each data set's own ground truth."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.poses import invert
from bitloc.geometry.trajectory import Trajectory
from bitloc.io import kitti, nuscenes
from bitloc.io.drafts import drafted
from bitloc.io.pose_tables import PoseRows, euler_poses, read_rows
from bitloc.io.stamps import ASSUMED_PERIOD_S
from bitloc.io.tables import read_stamps, read_table

# As the data sets publish them: x, y, z, roll, pitch, yaw on the vehicle.
_OXFORD_INS = (-1.7132, 0.1181, 1.1948, -0.0125, 0.0400, 0.0050)
_OXFORD_LEFT = (-0.60072, -0.34077, -0.26837, -0.0053948, -0.041998, -3.1337)
_OXFORD_RIGHT = (-0.61153, 0.55676, -0.27023, 0.0027052, -0.041999, -3.1357)
_MULRAN_OUSTER = (1.7042, -0.021, 1.8047, *np.radians([0.0001, 0.0003, 179.6654]))


def read_trajectory(path: str | os.PathLike[str]) -> Trajectory:
    """Read T_world_sensor poses. A data set's own ground truth is brought to its LiDAR."""
    return read_described(Path(path))[0]


def read_described(path: Path, scans: Path | None = None) -> tuple[Trajectory, str]:
    """The trajectory, and how the file was read. `scans` is the folder of the drive that it belongs to, if known."""
    if nuscenes.is_table(path):
        return nuscenes.read_poses(path.parent), "nuScenes' ego poses, brought to the LiDAR"
    table = read_table(path)
    if not table.lines:
        raise BitlocError(f"{path} holds no poses. Each line should be: stamp x y z qx qy qz qw.")
    rows, home = read_rows(table), Path(os.path.abspath(scans)) if scans else None
    if rows.w_first:
        warnings.warn(f"{path} has {rows.form}.", BitlocWarning, stacklevel=3)
    poses, form, folders = rows.poses, rows.form, kitti.side_folders(path)
    if rows.matrices and rows.stamps is None:
        poses, calibration = kitti.lidar_poses(path, poses, [*([home, home.parent] if home else []), *folders])
        form += f", of KITTI's camera, brought to the LiDAR by {calibration}" if calibration else ""
    elif rows.matrices and path.stem.startswith("global_pose"):
        poses, form = poses @ euler_poses(np.array(_MULRAN_OUSTER)), f"{form}, of MulRan's car, brought to the LiDAR"
    elif table.named(["northing", "utm_zone", "velocity_north"]):
        side, lidar = ("right", _OXFORD_RIGHT) if home and home.name == "velodyne_right" else ("left", _OXFORD_LEFT)
        poses = poses @ invert(euler_poses(np.array(_OXFORD_INS))) @ euler_poses(np.array(lidar))
        form += f", of Oxford's INS, brought to the {side} LiDAR"
    stamps = _side_stamps(folders, len(poses)) if rows.stamps is None else rows.stamps
    if stamps is None:
        return Trajectory(np.arange(len(poses)) * ASSUMED_PERIOD_S, poses, stamps_assumed=True), form
    return _in_order(path, rows, stamps, poses), form


def _side_stamps(folders: Sequence[Path], count: int) -> np.ndarray | None:
    """For poses without their own, those of a `times.txt` with as many, if they rise."""
    listed = (read_stamps(folder / "times.txt") for folder in folders if (folder / "times.txt").is_file())
    return next((stamps for stamps in listed if len(stamps) == count and (np.diff(stamps) > 0).all()), None)


def _in_order(path: Path, rows: PoseRows, stamps: np.ndarray, poses: np.ndarray) -> Trajectory:
    stamps, first, group = np.unique(stamps, return_index=True, return_inverse=True)
    if (clash := np.flatnonzero(abs(poses - poses[first][group]).max(axis=(1, 2)) > 2e-3)).size:
        raise BitlocError(
            f"{path}, line {rows.lines[clash[0]]}: the same stamp as line {rows.lines[first[group[clash[0]]]]}, "
            "with another pose. Save the stamps with all of their digits."
        )
    return Trajectory(stamps, poses[first])


def write_trajectory(path: str | os.PathLike[str], trajectory: Trajectory) -> None:
    lines = (tum_line(stamp, pose) for stamp, pose in zip(trajectory.stamps, trajectory.poses, strict=True))
    with drafted(Path(path)) as draft:
        draft.write_text("".join(lines), encoding="utf-8")


def pose_cells(pose: np.ndarray) -> list[str]:
    """x, y, z, qx, qy, qz, qw as text."""
    return [f"{v:.6f}" for v in pose[:3, 3]] + [f"{v:.9f}" for v in Rotation.from_matrix(pose[:3, :3]).as_quat()]


def tum_line(stamp: float, pose: np.ndarray) -> str:
    return f"{stamp:.6f} {' '.join(pose_cells(pose))}\n"
