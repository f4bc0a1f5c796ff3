"""IMU logs and GNSS hints: tables of stamped samples."""

import os
import re
import warnings
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.io.tables import Table, read_table, to_seconds

_IMU_COLUMNS = [
    *(rf"(g|w|gyr|gyro|w_.*|.*angular.*|omega)[_.]?{axis}" for axis in "xyz"),
    *(rf"(a|acc|accel|a_.*|.*acceleration)[_.]?{axis}" for axis in "xyz"),
]
_HINT_COLUMNS = ["x|east.*", "y|north.*", "r|radius.*"]
_DEGREES_A_SECOND = re.compile(r"(deg(rees?)?|°)[ _/]*(per[ _])?s(ec(ond)?)?(?![a-z])|dps|[xyz][ _(\[]+(deg|°)")
_GRAVITY = 9.80665
FASTEST_TURN = 15.0  # rad/s: a log that is often above this is in degrees


def read_imu(path: str | os.PathLike[str]) -> np.ndarray:
    """(N, 7) stamp, gx, gy, gz, ax, ay, az in order of time. A header that names the columns overrides that order."""
    table = read_table(path := Path(path))
    samples = _stamped(table, _IMU_COLUMNS, "An IMU log has the header stamp,gx,gy,gz,ax,ay,az")
    turning, pull = np.median(np.linalg.norm(samples[:, 1:].reshape(-1, 2, 3), axis=2), axis=0)
    if (abs(turning - _GRAVITY) < 0.5 and pull < 0.5) or (abs(turning - 1) < 0.05 and 0 < pull < 0.5):
        raise BitlocError(f"{path} has the accelerations before the rates. Give it the header stamp,ax,ay,az,gx,gy,gz.")
    return settled_imu(path, samples, _DEGREES_A_SECOND.search(table.preamble) is not None)


def settled_imu(source: object, samples: np.ndarray, in_degrees: bool = False) -> np.ndarray:
    """In order of time, in rad/s and m/s², with a warning for each unit that had to change."""
    samples = _by_time(source, samples)
    turning, pull = np.linalg.norm(samples[:, 1:].reshape(-1, 2, 3), axis=2).T
    if in_degrees or np.percentile(turning, 99) > FASTEST_TURN:
        warnings.warn(f"The rates in {source} were taken as deg/s.", BitlocWarning, stacklevel=2)
        samples[:, 1:4] = np.radians(samples[:, 1:4])
    if abs(np.median(pull) - 1) < 0.25:
        warnings.warn(f"The accelerations in {source} are near 1, so were taken as g.", BitlocWarning, stacklevel=2)
        samples[:, 4:] *= _GRAVITY
    return samples


def read_hints(path: str | os.PathLike[str]) -> np.ndarray:
    """(N, 4) stamp, x, y, radius in order of time."""
    table = read_table(path := Path(path))
    if table.named(["lat.*", "lon.*"]) and not table.named(_HINT_COLUMNS):
        raise BitlocError(f"{path} holds latitudes and longitudes. Give x and y in metres, in the map's frame.")
    hints = _by_time(path, _stamped(table, _HINT_COLUMNS, "Give stamp, x, y and radius, in the map's frame"))
    if hints[:, 3].min() <= 0:
        raise BitlocError(f"{path} has a radius that is not positive.")
    return hints


def _stamped(table: Table, patterns: list[str], remedy: str) -> np.ndarray:
    """Seconds, then the columns of those names or, with no such header, the table as it is."""
    if table.rows and (columns := table.named(patterns)) and (stamps := table.named_stamps()) is not None:
        return np.column_stack([stamps, table.numbers(columns)])
    if table.width != len(patterns) + 1:
        raise BitlocError(f"{table.path} has {table.width} columns. {remedy}.")
    values = table.numbers(range(table.width))
    return np.column_stack([to_seconds(values[:, 0]), values[:, 1:]])


def _by_time(source: object, values: np.ndarray) -> np.ndarray:
    stamps, first = np.unique(values[:, 0], return_index=True)
    if not len(stamps):
        raise BitlocError(f"{source} holds no finite samples. Give another.")
    if 2 * len(stamps) < len(values):
        raise BitlocError(f"Most stamps in {source} repeat. Save the stamps with all of their digits.")
    return values[first]


def is_imu_log(table: Table) -> bool:
    return table.named(_IMU_COLUMNS) is not None
