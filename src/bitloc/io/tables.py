"""Tables of numbers in text files, as people, programs and spreadsheets save them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError


@dataclass(frozen=True)
class Table:
    values: np.ndarray
    """(rows, columns), all finite."""
    lines: list[int]
    """Each row's line number."""
    names: list[str]
    """Lower-case words of the last header or comment above the first row that has one for each column."""


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BitlocError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BitlocError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8.") from error


def read_table(path: Path) -> Table:
    rows: list[list[float]] = []
    lines: list[int] = []
    headers = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        content, _, comment = line.partition("#")
        cells = _cells(content)
        numbers = [_number(cell) for cell in cells]
        if not rows and (not cells or math.isnan(numbers[0])) and sum(map(math.isfinite, numbers)) <= len(cells) / 2:
            headers.append(_cells(re.sub(r"\[.*?\]|\(.*?\)", "", content if cells else comment).lower()))
        elif cells:
            if bad := [cell for cell, value in zip(cells, numbers, strict=True) if not math.isfinite(value)]:
                raise BitlocError(f"{path}, line {number}: {bad[0][:40]!r} is not a finite number. Mend that line.")
            if rows and len(cells) != len(rows[0]):
                raise BitlocError(
                    f"{path}, line {number}: found {len(cells)} columns where line {lines[0]} has {len(rows[0])}."
                )
            rows.append(numbers)
            lines.append(number)
    values = np.array(rows) if rows else np.empty((0, 0))
    return Table(values, lines, next((names for names in reversed(headers) if len(names) == values.shape[1]), []))


def to_seconds(stamps: np.ndarray) -> np.ndarray:
    """Epoch stamps in ms, µs or ns as seconds; anything smaller is taken to be seconds already."""
    largest = np.abs(stamps).max(initial=0)
    return stamps / (1e9 if largest > 1e17 else 1e6 if largest > 1e14 else 1e3 if largest > 1e11 else 1.0)


def _cells(line: str) -> list[str]:
    line = line.replace('"', " ").replace("−", "-")
    # A comma between digits is a decimal mark when something else separates the cells.
    if "." not in line and re.search(r"\d[;\s]+[-+]?\d", line):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return line.replace(",", " ").replace(";", " ").replace("|", " ").split()


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
