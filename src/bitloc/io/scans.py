"""Reading one scan, whatever its format."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import MAX_POINTS, Scan
from bitloc.io.faults import reading
from bitloc.io.fields import scan_from_fields
from bitloc.io.listing import SCAN_SUFFIXES
from bitloc.io.records import Stored

Opener = Callable[[BinaryIO, int], Stored]
"""Takes a file and a limit on its points."""

# Module and function by suffix; a format's library loads only when such a file is met.
_OPENERS = {
    ".pcd": ("pcd", "open_pcd"),
    ".ply": ("ply", "open_ply"),
    ".bin": ("bins", "open_bin"),
    ".las": ("las", "open_las"),
    ".laz": ("las", "open_las"),
    ".png": ("oxford", "open_png"),
}


def read_scan(path: str | os.PathLike[str], stamp: float | None = None) -> Scan:
    """Read a PCD, PLY, `.bin`, LAS or LAZ file. Invalid points are dropped."""
    return read_with(None, path, stamp)


def read_with(opener: Opener | None, path: str | os.PathLike[str], stamp: float | None) -> Scan:
    with open_cloud(path, MAX_POINTS, opener) as stored:
        fields, *more = stored.blocks(MAX_POINTS)
        if more:
            fields = {name: np.concatenate([block[name] for block in (fields, *more)]) for name in fields}
        return scan_from_fields(fields, stamp)


@contextmanager
def open_cloud(path: str | os.PathLike[str], limit: int, opener: Opener | None = None) -> Iterator[Stored]:
    """Whatever goes wrong within is reported with the file's name."""
    with reading(path):
        opener = opener or opener_of(Path(path).suffix)
        with open(path, "rb") as stream:
            yield opener(stream, limit)


@cache
def opener_of(suffix: str) -> Opener:
    if suffix.lower() not in _OPENERS:
        raise BitlocError(f"a scan file ends in one of {', '.join(SCAN_SUFFIXES)}.")
    module, function = _OPENERS[suffix.lower()]
    return getattr(import_module(f"bitloc.io.{module}"), function)
