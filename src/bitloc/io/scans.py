"""Reading one scan, whatever its format."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import MAX_POINTS, Scan
from bitloc.io.point_times import TIME_FIELDS, relative_times
from bitloc.io.records import Fields, Stored

# Module and function by suffix; a format's library loads only when such a file is met.
READERS = {
    ".pcd": ("pcd", "open_pcd"),
    ".ply": ("ply", "open_ply"),
    ".bin": ("bins", "open_bin"),
    ".las": ("las", "open_las"),
    ".laz": ("las", "open_las"),
}


def read_scan(path: str | os.PathLike[str], stamp: float | None = None) -> Scan:
    """Read a PCD, PLY, KITTI or nuScenes `.bin`, LAS or LAZ file. Invalid points are dropped."""
    with open_cloud(Path(path), MAX_POINTS) as stored:
        fields, *more = stored.blocks(MAX_POINTS)
        if more:
            fields = {name: np.concatenate([block[name] for block in (fields, *more)]) for name in fields}
        return scan_from_fields(fields, stamp)


@contextmanager
def open_cloud(path: Path, limit: int) -> Iterator[Stored]:
    """Whatever goes wrong within is reported with the file's name."""
    if path.suffix.lower() not in READERS:
        raise BitlocError(f"Cannot read {path}: a scan file ends in one of {', '.join(READERS)}.")
    module, function = READERS[path.suffix.lower()]
    try:
        with path.open("rb") as stream:
            yield getattr(import_module(f"bitloc.io.{module}"), function)(stream, limit)
    except OSError as error:
        raise BitlocError(f"Cannot read {path}: {error.strerror or error}.") from error
    except BitlocError as error:
        raise BitlocError(f"Cannot read {path}: {error}") from error
    except (ValueError, OverflowError, struct.error) as error:
        raise BitlocError(f"Cannot read {path}: it is damaged ({error}).") from error


def scan_from_fields(fields: Fields, stamp: float | None = None) -> Scan:
    if not all(axis in fields for axis in "xyz"):
        raise BitlocError(f"it needs fields x, y and z, and has {', '.join(fields)}.")
    points = np.empty((len(fields["x"]), 3))
    with np.errstate(invalid="ignore"):
        points[:, 0], points[:, 1], points[:, 2] = fields["x"], fields["y"], fields["z"]
    clock = next((name for name in TIME_FIELDS if name in fields), None)
    times = relative_times(fields[clock], TIME_FIELDS[clock], stamp) if clock else None
    if times is not None:
        points[np.isnan(times)] = np.nan
    intensity = next((fields[name] for name in ("intensity", "reflectivity", "reflectance") if name in fields), None)
    return Scan(points, intensity, times, stamp)
