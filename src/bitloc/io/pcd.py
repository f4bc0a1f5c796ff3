"""The Point Cloud Library's format: ascii, binary and binary_compressed."""

import io
import struct
import warnings
from pathlib import Path

import lzf
import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.scan import Scan
from bitloc.io import records

_LZF_BEST_RATIO = 88  # a three-byte back reference gives at most 264 bytes


def read_pcd(path: Path) -> records.Fields:
    stream = io.BytesIO(path.read_bytes())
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
    count = records.check_count(int(sides[0]) * (int(sides[1]) if len(sides) > 1 else 1))
    if [float(value) for value in header.get("VIEWPOINT", [])] not in ([], [0, 0, 0, 1, 0, 0, 0]):
        message = f"PCD files in {path.parent} have a VIEWPOINT; it is ignored and the points are left unmoved."
        warnings.warn(message, BitlocWarning, stacklevel=1)

    encoding, body = header["DATA"][0].lower(), stream.read()
    if encoding == "ascii":
        return records.text_fields(body, layout, count)
    if encoding == "binary":
        return records.binary_fields(body, layout, count)
    if encoding == "binary_compressed":
        stored = [field for field in layout if field[0] != "_"]  # PCL leaves padding out when it compresses
        body = _decompress(body, {count * records.point_size(layout), count * records.point_size(stored)})
        padded = len(body) == count * records.point_size(layout)
        return records.binary_fields(body, layout if padded else stored, count, by_field=True)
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


def _decompress(body: bytes, sizes: set[int]) -> bytes:
    if sizes == {0}:
        return b""
    records.require_bytes(len(body), 8)
    packed, size = struct.unpack_from("<II", body)
    records.require_bytes(len(body) - 8, packed)
    plausible = size in sizes and size <= packed * _LZF_BEST_RATIO
    points = lzf.decompress(body[8 : 8 + packed], size) if plausible else None
    if points is None or len(points) != size:
        raise BitlocError(f"its compressed points do not unpack to the {max(sizes):,} bytes that its header implies.")
    return points
