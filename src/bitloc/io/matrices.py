"""One pose, or one covariance, in a text file."""

import json
import re
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.io.pose_tables import read_rows
from bitloc.io.tables import Table, parse_table, read_text

_POSE_FORMS = "a 4×4 or 3×4 matrix, x y z qx qy qz qw, one TUM line, or the JSON of `bitloc register`"


def read_pose(path: Path) -> np.ndarray:
    table = _table(path, "T_target_source")
    values = table.numbers(range(table.width))
    if values.shape in ((4, 4), (3, 4), (1, 16), (1, 12), (16, 1), (12, 1)):
        return np.vstack([values.reshape(-1, 4), (0, 0, 0, 1)])[:4]
    if values.shape in ((1, 7), (1, 8)) or (len(values) == 1 and table.named(["x", "y", "z"])):
        return read_rows(table).poses[0]
    raise BitlocError(f"{path} holds {len(values)} rows of {values.shape[1]} numbers. A pose is {_POSE_FORMS}.")


def read_covariance(path: Path) -> np.ndarray:
    table = _table(path, "covariance")
    if (size := len(table.rows) * table.width) != 36:
        raise BitlocError(f"{path} holds {size} numbers. A covariance is a 6×6 matrix: x, y, z, then rotations.")
    return table.numbers(range(table.width)).reshape(6, 6)


def _table(path: Path, key: str) -> Table:
    if (text := read_text(path).lstrip()).startswith("{"):
        try:
            text = str(np.array(json.loads(text)[key], np.float64).reshape(1, -1).tolist())
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise BitlocError(f"{path} is not a JSON object with an array of numbers named {key!r}.") from error
    if "[[" in re.sub(r"\s", "", text):  # as JSON or NumPy prints an array, with line breaks anywhere
        text = re.sub(r"array|[][()\s]", " ", text)
    return parse_table(path, text)
