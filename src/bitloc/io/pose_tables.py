"""Telling from its header or its width what a table of poses holds."""

import re
import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.poses import make_pose
from bitloc.io.tables import Table, to_seconds

_POSITION = [rf"(t|p|.*pos(?!.*(orient|rot|quat)).*|p_.*|.*translation|trans)?[_.]?{axis}" for axis in "xyz"]
_NORTH_EAST_DOWN = ["northing", "easting", "down"]
_QUATERNION = [rf"(q|q_.*|.*quat.*|.*orientation|.*rot.*)[_.]?{axis}" for axis in "xyzw"]
_ANGLES = [rf"(.*[_.])?{name}(_?(rad|deg).*)?" for name in ("roll", "pitch", "yaw")]
_DEGREES = re.compile(r"(roll|pitch|yaw|angles)[ _(\[]*(in )?(deg|°)")
_FORMS = (
    "A TUM trajectory has 8: stamp x y z qx qy qz qw. KITTI's has 12, a 3×4 matrix. "
    "Any other needs a header that names the columns."
)


@dataclass(frozen=True, eq=False)
class PoseRows:
    stamps: np.ndarray | None
    poses: np.ndarray
    lines: list[int]
    form: str
    """How the columns were read, in words."""
    matrices: bool = False
    w_first: bool = False


def read_rows(table: Table) -> PoseRows:
    stamps = table.named_stamps()
    position = table.named(_POSITION) or table.named(_NORTH_EAST_DOWN)
    if position and (turn := table.named(_QUATERNION)):
        if stamps is None and table.width == 8 and 0 not in position + turn and not table.is_numbered():
            stamps = _first_column(table)  # under a name of its own
        return _quaternions(table, stamps, position + turn, "as its header says")
    if position and (turn := table.named(_ANGLES)):
        return _angles(table, stamps, position + turn)
    if table.width in (9, 14) and table.counts():
        table = replace(table, rows=[row[1:] for row in table.rows])
    if table.width in (12, 13, 16, 17):
        return _matrices(table)
    if table.width == 7 and table.numbers([0]).min() > 1e14:  # NCLT's, which has rows with no pose
        filled = [at for at, row in enumerate(table.rows) if "nan" not in "".join(row).lower()]
        table = replace(table, rows=[table.rows[at] for at in filled], lines=[table.lines[at] for at in filled])
        return _angles(table, to_seconds(table.numbers([0])[:, 0]), list(range(1, 7)))
    if table.width != 8 and not (table.width == 7 and _lacks_only_stamps(table)):
        raise BitlocError(f"{table.path}, line {table.lines[0]}: found {table.width} columns. {_FORMS}")
    columns, stamps = list(range(table.width - 7, table.width)), _first_column(table) if table.width == 8 else None
    if any(re.search(r"w\b.*x\b.*y\b.*z$", " ".join(names)) for names in table.headers):
        return _quaternions(table, stamps, [*columns[:3], *columns[4:], columns[3]], "as its header says")
    return _quaternions(table, stamps, columns, "as in TUM format")


def euler_poses(values: np.ndarray) -> np.ndarray:
    """From x, y, z, roll, pitch and yaw in radians, with R = Rz Ry Rx."""
    return make_pose(Rotation.from_euler("xyz", values[..., 3:]).as_matrix(), values[..., :3])


def _quaternions(table: Table, stamps: np.ndarray | None, columns: list[int], why: str) -> PoseRows:
    values, w_first = table.numbers(columns), columns[6] < columns[3]
    if (bad := np.flatnonzero(~_are_unit(values[:, 3:]))).size:
        raise BitlocError(
            f"{table.path}, line {table.lines[bad[0]]}: the quaternion has length "
            f"{np.linalg.norm(values[bad[0], 3:]):.3g}, not 1. Each line should be: stamp x y z qx qy qz qw."
        )
    poses = make_pose(Rotation.from_quat(values[:, 3:]).as_matrix(), values[:, :3])
    form = f"quaternions in the order {'w x y z' if w_first else 'x y z w'}, {why}"
    return PoseRows(stamps, poses, table.lines, form, w_first=w_first)


def _angles(table: Table, stamps: np.ndarray | None, columns: list[int]) -> PoseRows:
    values = table.numbers(columns)
    declared = _DEGREES.search(table.preamble) is not None
    in_degrees = declared or abs(values[:, 3:]).max() > 2 * np.pi + 0.1
    if in_degrees and not declared:
        message = f"The angles in {table.path} exceed a full turn in radians, so were taken as degrees."
        warnings.warn(message, BitlocWarning, stacklevel=2)
    if in_degrees:
        values[:, 3:] = np.radians(values[:, 3:])
    form = f"roll, pitch and yaw in {'degrees' if in_degrees else 'radians'}"
    return PoseRows(stamps, euler_poses(values), table.lines, form)


def _matrices(table: Table) -> PoseRows:
    first = table.width % 4
    values = table.numbers(range(first, first + 12)).reshape(-1, 3, 4)
    turn = values[:, :, :3].clip(-2, 2)
    bent = (abs(turn @ turn.swapaxes(1, 2) - np.eye(3)).max(axis=(1, 2)) > 0.02) | (np.linalg.det(turn) < 0)
    if table.width > 13:
        bent |= abs(table.numbers(range(first + 12, first + 16)) - (0, 0, 0, 1)).max(axis=1) > 1e-6
    if bent.any():
        raise BitlocError(
            f"{table.path}, line {table.lines[bent.argmax()]}: found {table.width} columns that are not a pose's "
            f"matrix, row by row. {_FORMS}"
        )
    poses = make_pose(Rotation.from_matrix(turn).as_matrix(), values[:, :, 3])
    stamps = _first_column(table) if first and not table.is_numbered() else None
    return PoseRows(stamps, poses, table.lines, "matrices, row by row", matrices=True)


def _lacks_only_stamps(table: Table) -> bool:
    """Seven columns may instead be TUM's with one of the position's gone."""
    values = table.numbers(range(7))
    headed = any(len(names) == 8 and "x" in " ".join(names) for names in table.headers)
    return bool(_are_unit(values[:, 3:]).all() and abs(values[:, 0]).max() < 1e8 and not headed)


def _first_column(table: Table) -> np.ndarray:
    return to_seconds(table.numbers([0])[:, 0])


def _are_unit(quaternions: np.ndarray) -> np.ndarray:
    return abs(np.linalg.norm(quaternions.clip(-9, 9), axis=1) - 1) <= 0.1
