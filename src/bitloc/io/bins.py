"""Headerless `.bin` scans: four floats a point (KITTI) or five (nuScenes)."""

from typing import BinaryIO

import numpy as np

from bitloc.errors import BitlocError
from bitloc.io import records


def open_bin(stream: BinaryIO, limit: int) -> records.Stored:
    size = records.bytes_left(stream)
    records.check_count(size // 16, limit)
    values = np.fromfile(stream, "<f4")
    # A size can fit both layouts. Read in fives, only nuScenes has small whole ring numbers in the last place.
    rings = values[4::5]
    with np.errstate(invalid="ignore"):
        has_rings = size % 20 == 0 and rings.any() and ((rings == rings.round()) & (rings >= 0) & (rings < 256)).all()
    if not has_rings and size % 16:
        raise BitlocError(
            f"it is cut short, or not float32 x, y, z, intensity: expected a multiple of 16 bytes, found {size:,}."
        )
    fields = dict(zip(("x", "y", "z", "intensity"), values.reshape(-1, 5 if has_rings else 4).T, strict=False))
    return records.Stored(len(fields["x"]), lambda _: iter([fields]))
