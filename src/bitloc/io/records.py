"""What the readers of clouds share: limits, header lines, and tables of named fields read a block at a time."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from typing import BinaryIO, NamedTuple

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import Scan

Fields = dict[str, np.ndarray]
Layout = list[tuple[str, np.dtype, int]]
"""Each field's name, type and number of values."""

MAX_MAP_POINTS = 4_000_000_000
MAX_UNPACKED_BYTES = 2 << 30
"""For anything that must be decompressed in one piece."""
BLOCK_BYTES = 1 << 27
_MAX_HEADER_LINES = 10_000
_MAX_POINT_BYTES = 1 << 16
_BLOCK_LINES = 200_000


class Stored(NamedTuple):
    """A cloud whose header has been read and checked against the size of its file."""

    points: int
    blocks: Callable[[int], Iterator[Fields]]
    """Reads the points once, in at least one block of at most so many."""


def header_lines(stream: BinaryIO) -> Iterator[list[str]]:
    """The words of each line that has some, leaving the stream at the start of the next line."""
    for _ in range(_MAX_HEADER_LINES):
        line = stream.readline(1 << 16)
        if not line:
            return
        if words := line.decode("utf-8-sig", "replace").split():
            yield words


def check_count(count: int, limit: int) -> int:
    if not 0 <= count <= limit:
        raise BitlocError(f"its header claims {count:,} points; the limit is {limit:,}.")
    return count


def check_unpacked(size: int) -> int:
    if size > MAX_UNPACKED_BYTES:
        raise BitlocError(
            f"it claims to unpack to {size:,} bytes in one piece; the limit is {MAX_UNPACKED_BYTES:,}. "
            "Save it uncompressed, or in smaller pieces."
        )
    return size


def bytes_left(stream: BinaryIO) -> int:
    return os.fstat(stream.fileno()).st_size - stream.tell()


def block_sizes(count: int, most: int) -> Iterator[int]:
    return (min(most, count - start) for start in range(0, max(count, 1), most))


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


def stored_binary(stream: BinaryIO, layout: Layout, count: int) -> Stored:
    size = point_size(layout)
    require_bytes(bytes_left(stream), size * count)

    def blocks(most: int) -> Iterator[Fields]:
        for rows in block_sizes(count, min(most, BLOCK_BYTES // size)):
            yield binary_fields(stream.read(rows * size), layout, rows)

    return Stored(count, blocks)


def stored_text(stream: BinaryIO, layout: Layout, count: int) -> Stored:
    point_size(layout)
    starts = np.cumsum([0] + [width for _, _, width in layout])
    require_bytes(bytes_left(stream), 2 * count * int(starts[-1]) - 1)  # a digit and a space for each value

    def blocks(most: int) -> Iterator[Fields]:
        found, filled = 0, filter(bytes.strip, stream)
        for rows in block_sizes(count, min(most, _BLOCK_LINES)):
            lines = list(islice(filled, rows))
            found += len(lines)
            if len(lines) < rows or (lines and len(lines[-1].split()) < len(lines[0].split())):
                raise BitlocError(
                    f"it is cut short: expected {count:,} lines of points, found {found:,}. Copy it again."
                )
            table = np.loadtxt(lines, ndmin=2) if rows else np.empty((0, starts[-1]))
            if table.shape != (rows, starts[-1]):
                raise BitlocError(f"its header promises {starts[-1]} values a point, but it holds {table.shape[1]}.")
            yield {name: table[:, start] for (name, _, _), start in zip(layout, starts, strict=False)}

    return Stored(count, blocks)


def as_rows(scan: Scan) -> tuple[list[str], np.ndarray]:
    """Field names and a row for each point: float32, unless that would round map coordinates by a millimetre."""
    columns = dict(zip("xyz", scan.points.T, strict=True))
    columns |= {name: v for name, v in (("intensity", scan.intensity), ("time", scan.times)) if v is not None}
    wide = np.abs(scan.points).max(initial=0) > 8192
    return list(columns), np.stack(list(columns.values()), axis=1).astype("<f8" if wide else "<f4")
