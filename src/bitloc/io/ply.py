"""The vertices of a PLY file, ascii or binary."""

import io
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import Scan
from bitloc.io import records

_TYPES = {
    "char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4",
    "double": "f8", "int8": "i1", "uint8": "u1", "int16": "i2", "uint16": "u2", "int32": "i4", "uint32": "u4",
    "int64": "i8", "uint64": "u8", "float32": "f4", "float64": "f8",
}  # fmt: skip
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


def open_ply(stream: BinaryIO, limit: int) -> records.Stored:
    encoding, elements = _read_header(stream)
    for name, count, properties in elements:
        if any(kind not in _TYPES for kind, _ in properties) and (name == "vertex" or (count and encoding != "ascii")):
            raise BitlocError(f"its {name} element has a list or an unknown type. Save it again as a point cloud.")
        layout = [
            (label.lower().removeprefix("scalar_"), np.dtype(_BYTE_ORDERS[encoding] + _TYPES[kind]), 1)
            for kind, label in properties
            if kind in _TYPES
        ]
        if name == "vertex":
            stored = records.stored_text if encoding == "ascii" else records.stored_binary
            return stored(stream, layout, records.check_count(count, limit))
        if encoding == "ascii":
            for _ in zip(range(count), stream, strict=False):
                pass
        elif count:
            stream.seek(count * records.point_size(layout), io.SEEK_CUR)
    raise BitlocError("it has no vertex element.")


def _read_header(stream: BinaryIO) -> tuple[str, list[tuple[str, int, list[tuple[str, str]]]]]:
    """The encoding, and each element's name, count and (type, name) properties."""
    lines = records.header_lines(stream)
    if next(lines, None) != ["ply"]:
        raise BitlocError("it is not a PLY file: its first line is not 'ply'.")
    encoding = None
    elements: list[tuple[str, int, list[tuple[str, str]]]] = []
    for words in lines:
        match words:
            case ["format", name, *_] if name in _BYTE_ORDERS:
                encoding = name
            case ["element", name, count]:
                elements.append((name, records.check_count(int(count), records.MAX_MAP_POINTS), []))
            case ["property", kind, *_, name] if elements:
                elements[-1][2].append((kind, name))
            case ["end_header"] if encoding:
                return encoding, elements
    raise BitlocError("its header has no known format line, or no end_header.")


def write_ply(path: Path, scan: Scan) -> None:
    """Binary, with the intensities and point times that the scan has."""
    names, rows = records.as_rows(scan)
    properties = "".join(f"property {'double' if rows.itemsize == 8 else 'float'} {name}\n" for name in names)
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(scan)}\n{properties}end_header\n"
    path.write_bytes(header.encode() + rows.tobytes())
