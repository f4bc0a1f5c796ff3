"""Tables of numbers in text files, as people, programs and spreadsheets save them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError

_COMMENT = re.compile(r"#(?!N/A|VALUE!|REF!|DIV/0!|NUM!|NAME\?)")  # a spreadsheet's error is a cell
_STAMP = r".*(stamp|time).*|t|ts|(.*[_.])?secs?"
_GROUPED, _QUOTED_DECIMAL = re.compile(r'"-?\d{1,3}(,\d{3})+\.\d+"'), re.compile(r'("-?\d+),(\d+(?:[eE].?\d+)?")')
_NANOSECONDS = r"(.*[_.])?n(ano)?secs?"
LARGEST_NUMBER = 1e100  # sums of squares of smaller ones stay finite


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[list[str]]
    """All of one width."""
    lines: list[int]
    """Each row's line number."""
    headers: list[list[str]]
    """The lower-case words of each line above the first row, without units in brackets."""
    preamble: str = ""
    """Those lines as they are, in lower case."""

    @property
    def width(self) -> int:
        return len(self.rows[0]) if self.rows else 0

    def named(self, patterns: Sequence[str]) -> list[int] | None:
        """The column for each pattern, if a header names them all."""
        for names in reversed(self.headers):
            found = [[i for i, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in patterns]
            if all(found) and len(names) == self.width:
                return [matches[0] for matches in found]
        return None

    def named_stamps(self) -> np.ndarray | None:
        """Seconds, if a header names them. ROS exports may split the stamp, or put the record time before it."""
        if columns := self.named([r"(.*[_.])?secs?", _NANOSECONDS]):
            return self.numbers(columns) @ (1, 1e-9)
        columns = self.named([r".*header.stamp"]) or self.named([_STAMP])
        return to_seconds(self.numbers(columns)[:, 0]) if columns else None

    def counts(self) -> bool:
        """Whether the first column rises by one, as an index does. So may stamps."""
        return bool((np.diff(self.numbers([0])[:, 0]) == 1).all())

    def is_numbered(self) -> bool:
        return self.rows[0][0] in ("0", "1") and self.counts()

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """(rows, columns), all finite."""
        values = np.array([[_number(row[column]) for column in columns] for row in self.rows])
        values = values.reshape(len(self.rows), len(columns))
        if (bad := np.argwhere(~(abs(values) < LARGEST_NUMBER))).size:
            row, column = bad[0]
            cell = self.rows[row][columns[column]][:40]
            fault = "far too large" if np.isfinite(values[row, column]) else "not a finite number"
            raise BitlocError(f"{self.path}, line {self.lines[row]}: {cell!r} is {fault}. Mend that line.")
        return values


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BitlocError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BitlocError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8.") from error


def read_table(path: Path) -> Table:
    return parse_table(path, read_text(path))


def parse_table(path: Path, text: str) -> Table:
    table = Table(path, [], [], [])
    for number, line in enumerate(lines := text.splitlines(), 1):
        content, *comment = _COMMENT.split(line, maxsplit=1)
        cells = _cells(content)
        if not table.rows and 2 * sum(math.isfinite(_number(cell)) for cell in cells) <= len(cells):
            table.headers.append(_cells(re.sub(r"\[.*?\]|\(.*?\)", "", content if cells else "".join(comment)).lower()))
        elif cells:
            if table.rows and len(cells) != table.width:
                raise BitlocError(
                    f"{path}, line {number}: found {len(cells)} columns where line {table.lines[0]} has {table.width}."
                )
            table.rows.append(cells)
            table.lines.append(number)
    above = " ".join(lines[: table.lines[0] - 1] if table.lines else [])
    return replace(table, preamble=above.lower())


def read_stamps(path: Path) -> np.ndarray:
    """Seconds from a file with one stamp a line, perhaps after the line's number."""
    text = read_text(path)
    table = parse_table(path, text)
    numbered = table.width == 2 and table.is_numbered()
    if table.width == 2 and "." not in text and not numbered and all(len(row[1]) <= 6 for row in table.rows):
        table = parse_table(path, text.replace(",", "."))  # one column, with decimal commas; nanoseconds are longer
    if table.width > 1 and not (numbered and all("." in row[1] or len(row[1]) > 9 for row in table.rows[1:])):
        raise BitlocError(f"{path} has {table.width} columns. Give one stamp a line, with a decimal point.")
    return to_seconds(table.numbers([-1])[:, 0])


def to_seconds(stamps: np.ndarray) -> np.ndarray:
    """Epoch stamps in ms, µs or ns as seconds; anything smaller is taken to be seconds already."""
    largest = np.abs(stamps).max(initial=0)
    return stamps / (1e9 if largest > 1e17 else 1e6 if largest > 1e14 else 1e3 if largest > 1e11 else 1.0)


def _cells(line: str) -> list[str]:
    line = line.replace("−", "-")
    if '"' in line:  # a spreadsheet quotes a number that has commas, between thousands or as its decimal mark
        line = _GROUPED.sub(lambda number: number[0].replace(",", ""), line)
        line = (line if "." in line else _QUOTED_DECIMAL.sub(r"\1.\2", line)).replace('"', " ")
    # A comma between digits is a decimal mark when something else separates the cells.
    if "." not in line and re.search(r"\d[;\s]+[-+]?\d", line):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return line.replace(",", " ").replace(";", " ").replace("|", " ").split()


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
