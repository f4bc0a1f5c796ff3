"""TUM trajectories: `stamp x y z qx qy qz qw`, a pose a line."""

import os
import re
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError
from bitloc.geometry.poses import make_pose
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.tables import Table, read_table, to_seconds

_COLUMN_NAMES = [
    r".*(stamp|time).*|t|ts|sec",
    *(rf"(t|p|.*pos.*|p_.*|trans.*)?[_.]?{axis}" for axis in "xyz"),
    *(rf"(q|q_.*|.*quat.*|.*orientation|rot.*)[_.]?{axis}" for axis in "xyzw"),
]


def read_trajectory(path: str | os.PathLike[str]) -> Trajectory:
    """Read T_world_sensor poses. A header that names the columns overrides their TUM order."""
    path = Path(path)
    table = read_table(path)
    if not table.lines:
        raise BitlocError(f"{path} holds no poses. Each line should be: stamp x y z qx qy qz qw.")
    values = table.numbers(_columns(path, table))
    norms = np.linalg.norm(values[:, 4:], axis=1)
    if (bad := np.flatnonzero(abs(norms - 1) > 0.1)).size:
        raise BitlocError(
            f"{path}, line {table.lines[bad[0]]}: the quaternion has length {norms[bad[0]]:.3g}, not 1. "
            "Each line should be: stamp x y z qx qy qz qw."
        )
    stamps, first, group = np.unique(to_seconds(values[:, 0]), return_index=True, return_inverse=True)
    if (clash := np.flatnonzero(abs(values - values[first][group]).max(axis=1) > 1e-3)).size:
        raise BitlocError(
            f"{path}, line {table.lines[clash[0]]}: the same stamp as line {table.lines[first[group[clash[0]]]]}, "
            "with another pose. Save the stamps with all of their digits."
        )
    return Trajectory(stamps, make_pose(Rotation.from_quat(values[first, 4:]).as_matrix(), values[first, 1:4]))


def as_trajectory(source: Trajectory | str | os.PathLike[str]) -> Trajectory:
    return source if isinstance(source, Trajectory) else read_trajectory(source)


def write_trajectory(path: str | os.PathLike[str], trajectory: Trajectory) -> None:
    lines = (tum_line(stamp, pose) for stamp, pose in zip(trajectory.stamps, trajectory.poses, strict=True))
    Path(path).write_text("".join(lines), encoding="utf-8")


def pose_cells(pose: np.ndarray) -> list[str]:
    """x, y, z, qx, qy, qz, qw as text."""
    return [f"{v:.6f}" for v in pose[:3, 3]] + [f"{v:.9f}" for v in Rotation.from_matrix(pose[:3, :3]).as_quat()]


def tum_line(stamp: float, pose: np.ndarray) -> str:
    return f"{stamp:.6f} {' '.join(pose_cells(pose))}\n"


def has_w_first(table: Table) -> bool:
    """Whether a header puts the quaternion's w before its x, y and z."""
    return any(re.search(r"w\b.*x\b.*y\b.*z$", " ".join(names)) for names in table.headers)


def _columns(path: Path, table: Table) -> list[int]:
    if named := table.named(_COLUMN_NAMES):
        return named
    has_index = table.width == 9 and (np.diff(table.numbers([0])[:, 0]) == 1).all()
    if table.width != 8 and not has_index:
        raise BitlocError(
            f"{path}, line {table.lines[0]}: found {table.width} columns. "
            "A TUM trajectory has 8: stamp x y z qx qy qz qw."
        )
    columns = list(range(table.width - 8, table.width))
    if has_w_first(table):
        columns[4:] = [*columns[5:], columns[4]]
    return columns
