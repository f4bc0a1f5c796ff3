"""What the PCD and PLY readers share: header lines, and tables of named fields."""

import io
import warnings
from collections.abc import Iterator

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import MAX_POINTS, Scan

Fields = dict[str, np.ndarray]
Layout = list[tuple[str, np.dtype, int]]
"""Each field's name, type and number of values."""

_MAX_HEADER_LINES = 10_000
_MAX_POINT_BYTES = 1 << 16


def header_lines(stream: io.BytesIO) -> Iterator[list[str]]:
    """The words of each line that has some, leaving the stream at the start of the next line."""
    for _ in range(_MAX_HEADER_LINES):
        line = stream.readline(1 << 16)
        if not line:
            return
        if words := line.decode("utf-8-sig", "replace").split():
            yield words


def check_count(count: int) -> int:
    if not 0 <= count <= MAX_POINTS:
        raise BitlocError(f"its header claims {count:,} points; the limit is {MAX_POINTS:,}.")
    return count


def point_size(layout: Layout) -> int:
    size = sum(dtype.itemsize * width for _, dtype, width in layout)
    if not 0 < size <= _MAX_POINT_BYTES:
        raise BitlocError(f"its header claims {size:,} bytes a point; the limit is {_MAX_POINT_BYTES:,}.")
    return size


def require_bytes(found: int, expected: int) -> None:
    if found < expected:
        raise BitlocError(f"it is cut short: expected {expected:,} bytes of points, found {found:,}. Copy it again.")


def binary_fields(body: bytes, layout: Layout, count: int, by_field: bool = False) -> Fields:
    """The first value of each field, from whole points in a row or, `by_field`, whole fields in a row."""
    size = point_size(layout)
    require_bytes(len(body), size * count)
    fields, offset = {}, 0
    for name, dtype, width in layout:
        step = dtype.itemsize * width
        fields[name] = np.ndarray(count, dtype, body, offset if count else 0, step if by_field else size)
        offset += step * count if by_field else step
    return fields


def text_fields(body: bytes, layout: Layout, count: int) -> Fields:
    point_size(layout)
    starts = np.cumsum([0] + [width for _, _, width in layout])
    lines = [line for line in body.splitlines() if line.strip()][:count]
    if len(lines) < count:
        raise BitlocError(f"it is cut short: expected {count:,} lines of points, found {len(lines):,}. Copy it again.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns of an empty table
        table = np.loadtxt(lines, ndmin=2) if count else np.empty((0, starts[-1]))
    if table.shape != (count, starts[-1]):
        raise BitlocError(f"its header promises {count:,} rows of {starts[-1]} values, but it holds {table.shape}.")
    return {name: table[:, start] for (name, _, _), start in zip(layout, starts, strict=False)}


def as_rows(scan: Scan) -> tuple[list[str], np.ndarray]:
    """Field names and a row for each point: float32, unless that would round map coordinates by a millimetre."""
    columns = dict(zip("xyz", scan.points.T, strict=True))
    columns |= {name: v for name, v in (("intensity", scan.intensity), ("time", scan.times)) if v is not None}
    wide = np.abs(scan.points).max(initial=0) > 8192
    return list(columns), np.stack(list(columns.values()), axis=1).astype("<f8" if wide else "<f4")
