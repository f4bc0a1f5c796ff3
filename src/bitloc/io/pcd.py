"""The Point Cloud Library's format: ascii, binary and binary_compressed."""

import struct
import warnings
from collections.abc import Iterator
from copy import copy
from pathlib import Path
from typing import BinaryIO

import lzf
import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.scan import Scan
from bitloc.io import records
from bitloc.io.lzf_stream import LzfCursor

_LZF_BEST_RATIO = 88  # a three-byte back reference gives at most 264 bytes


def open_pcd(stream: BinaryIO, limit: int) -> records.Stored:
    header: dict[str, list[str]] = {}
    for key, *values in records.header_lines(stream):
        header[key.upper()] = values
        if key.upper() == "DATA":
            break
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE", "DATA") if not header.get(key)]:
        raise BitlocError(f"it is not a PCD file: its header has no {', '.join(missing)} line.")
    widths = header.get("COUNT", ["1"] * len(header["FIELDS"]))
    if not len(header["FIELDS"]) == len(header["SIZE"]) == len(header["TYPE"]) == len(widths):
        raise BitlocError("its FIELDS, SIZE, TYPE and COUNT lines differ in length.")
    layout = [
        (name.lower(), _field_type(kind, size), max(int(width), 1))
        for name, kind, size, width in zip(header["FIELDS"], header["TYPE"], header["SIZE"], widths, strict=True)
    ]
    # Some writers leave WIDTH and HEIGHT at 0, so POINTS has the last word.
    sides = header.get("POINTS") or header.get("WIDTH", []) + header.get("HEIGHT", [])
    if not sides:
        raise BitlocError("its header has neither POINTS nor WIDTH.")
    count = records.check_count(int(sides[0]) * (int(sides[1]) if len(sides) > 1 else 1), limit)
    if [float(value) for value in header.get("VIEWPOINT", [])] not in ([], [0, 0, 0, 1, 0, 0, 0]):
        message = (
            f"PCD files in {Path(stream.name).parent} have a VIEWPOINT; it is ignored and the points are left unmoved."
        )
        warnings.warn(message, BitlocWarning, stacklevel=1)

    encoding = header["DATA"][0].lower()
    if encoding == "ascii":
        return records.stored_text(stream, layout, count)
    if encoding == "binary" or (encoding == "binary_compressed" and not count):
        return records.stored_binary(stream, layout, count)
    if encoding == "binary_compressed":
        return _stored_compressed(stream, layout, count)
    raise BitlocError(f"its DATA is {encoding!r}, not ascii, binary or binary_compressed.")


def write_pcd(path: Path, scan: Scan) -> None:
    """Binary, with the intensities and point times that the scan has."""
    names, rows = records.as_rows(scan)
    count = len(names)
    header = (
        f"VERSION 0.7\nFIELDS {' '.join(names)}\nSIZE{f' {rows.itemsize}' * count}\nTYPE{' F' * count}\n"
        f"COUNT{' 1' * count}\nWIDTH {len(scan)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(scan)}\n"
        "DATA binary\n"
    )
    path.write_bytes(header.encode() + rows.tobytes())


def _field_type(kind: str, size: str) -> np.dtype:
    code = kind.lower() + size
    if code not in ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"):
        raise BitlocError(f"a field has TYPE {kind} and SIZE {size}, which PCD does not define.")
    return np.dtype("<" + code)


def _stored_compressed(stream: BinaryIO, layout: records.Layout, count: int) -> records.Stored:
    """The format compresses all of the points as one piece, a field after a field."""
    records.require_bytes(records.bytes_left(stream), 8)
    packed, size = struct.unpack("<II", stream.read(8))
    records.require_bytes(records.bytes_left(stream), packed)
    if size != count * records.point_size(layout):
        layout = [field for field in layout if field[0] != "_"]  # PCL leaves padding out when it compresses
    implied = count * records.point_size(layout)
    mismatch = BitlocError(f"its compressed points do not unpack to the {implied:,} bytes that its header implies.")
    if size != implied or size > packed * _LZF_BEST_RATIO:
        raise mismatch

    def blocks(most: int) -> Iterator[records.Fields]:
        if count > most:
            yield from _in_blocks(LzfCursor(stream, stream.tell(), stream.tell() + packed), layout, count, most)
            return
        body = lzf.decompress(stream.read(packed), records.check_unpacked(size))
        if body is None or len(body) != size:
            raise mismatch
        yield records.binary_fields(body, layout, count, by_field=True)

    return records.Stored(count, blocks)


def _in_blocks(cursor: LzfCursor, layout: records.Layout, count: int, most: int) -> Iterator[records.Fields]:
    """A first pass finds where each field begins. They are then unpacked side by side."""
    cursors, sizes = [copy(cursor)], [dtype.itemsize * width for _, dtype, width in layout]
    for size in sizes[:-1]:
        cursor.skip(count * size)
        cursors.append(copy(cursor))
    for rows in records.block_sizes(count, min(most, records.BLOCK_BYTES // sum(sizes))):
        yield {
            name: each.read(rows * size).view(dtype)[::width]
            for (name, dtype, width), each, size in zip(layout, cursors, sizes, strict=True)
        }
