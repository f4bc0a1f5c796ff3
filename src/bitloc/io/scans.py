"""Reading one scan, whatever its format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import MAX_POINTS, Scan
from bitloc.io.bins import read_bin
from bitloc.io.faults import reading
from bitloc.io.fields import scan_from_fields
from bitloc.io.listing import SCAN_SUFFIXES
from bitloc.io.records import Stored

# Module and function by suffix; a format's library loads only when such a file is met.
_OPENERS = {
    ".pcd": ("pcd", "open_pcd"),
    ".ply": ("ply", "open_ply"),
    ".las": ("las", "open_las"),
    ".laz": ("las", "open_las"),
    ".png": ("oxford", "open_png"),
}


def read_scan(path: str | os.PathLike[str], stamp: float | None = None) -> Scan:
    """Read a PCD, PLY, `.bin`, LAS or LAZ file. Invalid points are dropped."""
    if os.fspath(path).lower().endswith(".bin"):
        return read_bin(os.fspath(path), stamp)
    with open_cloud(path, MAX_POINTS) as stored:
        fields, *more = stored.blocks(MAX_POINTS)
        if more:
            fields = {name: np.concatenate([block[name] for block in (fields, *more)]) for name in fields}
        return scan_from_fields(fields, stamp)


@contextmanager
def open_cloud(path: str | os.PathLike[str], limit: int) -> Iterator[Stored]:
    """A file with a header, of at most `limit` points. Whatever goes wrong within is reported with its name."""
    with reading(path):
        if (suffix := os.path.splitext(path)[1].lower()) not in _OPENERS:
            raise BitlocError(f"a scan file ends in one of {', '.join(SCAN_SUFFIXES)}.")
        module, function = _OPENERS[suffix]
        with open(path, "rb") as stream:
            yield getattr(import_module(f"bitloc.io.{module}"), function)(stream, limit)
