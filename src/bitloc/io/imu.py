"""IMU logs and GNSS hints: tables of stamped samples."""

import os
import re
import warnings
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.io.tables import parse_table, read_table, read_text, to_seconds

_IMU_COLUMNS = [
    r".*(stamp|time).*|t|ts|sec",
    *(rf"(g|w|gyr|gyro|w_.*|.*angular.*|omega)[_.]?{axis}" for axis in "xyz"),
    *(rf"(a|acc|accel|a_.*|.*acceleration)[_.]?{axis}" for axis in "xyz"),
]
_FASTEST_TURN = 15.0  # rad/s: a log that is often above this is in degrees


def read_imu(path: str | os.PathLike[str]) -> np.ndarray:
    """(N, 7) stamp, gx, gy, gz, ax, ay, az in order of time. A header that names the columns overrides that order."""
    text = read_text(path := Path(path))
    table = parse_table(path, text)
    columns = table.named(_IMU_COLUMNS) or (list(range(7)) if table.width == 7 else None)
    if columns is None:
        raise BitlocError(f"{path} has {table.width} columns. An IMU log has the header stamp,gx,gy,gz,ax,ay,az.")
    samples = _by_time(path, table.numbers(columns))
    turning, pull = np.linalg.norm(samples[:, 1:].reshape(-1, 2, 3), axis=2).T
    if abs(np.median(turning) - 9.81) < 0.5 and np.median(pull) < 0.5:
        raise BitlocError(f"{path} has the accelerations before the rates. Give it the header stamp,ax,ay,az,gx,gy,gz.")
    in_degrees = re.search(r"deg|°|dps", text[:2000].lower()) is not None
    if in_degrees or np.percentile(turning, 99) > _FASTEST_TURN:
        warnings.warn(f"The rates in {path} were taken as deg/s.", BitlocWarning, stacklevel=2)
        samples[:, 1:4] = np.radians(samples[:, 1:4])
    return samples


def read_hints(path: str | os.PathLike[str]) -> np.ndarray:
    """(N, 4) stamp, x, y, radius in order of time."""
    table = read_table(path := Path(path))
    columns = table.named([_IMU_COLUMNS[0], "x|east.*", "y|north.*", "r|radius.*"])
    if columns is None and table.width != 4:
        raise BitlocError(f"{path} has {table.width} columns. Give stamp, x, y and radius, in the map's frame.")
    hints = _by_time(path, table.numbers(columns or range(4)))
    if hints[:, 3].min() <= 0:
        raise BitlocError(f"{path} has a radius that is not positive.")
    return hints


def _by_time(path: Path, values: np.ndarray) -> np.ndarray:
    stamps, first = np.unique(to_seconds(values[:, 0]), return_index=True)
    if 2 * len(stamps) < len(values):
        raise BitlocError(f"Most stamps in {path} repeat. Save the stamps with all of their digits.")
    return np.column_stack([stamps, values[first, 1:]])
