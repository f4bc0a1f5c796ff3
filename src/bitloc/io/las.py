"""LAS and LAZ, through laspy."""

from pathlib import Path

import laspy
import lazrs
import numpy as np

from bitloc.errors import BitlocError
from bitloc.io import records

_CHUNK = 1_000_000  # memory then follows what the file holds, whatever its header claims


def read_las(path: Path) -> records.Fields:
    try:
        with laspy.open(path, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False) as reader:
            header = reader.header
            count = records.check_count(header.point_count)
            if not header.are_points_compressed:
                stored = path.stat().st_size - header.offset_to_point_data
                records.require_bytes(stored, count * header.point_format.size)
            names = ["x", "y", "z", "intensity"]
            names += ["gps_time"] if "gps_time" in header.point_format.dimension_names else []
            chunks = list(reader.chunk_iterator(_CHUNK))
    except (laspy.LaspyException, lazrs.LazrsError) as error:
        raise BitlocError(f"it is cut short, damaged or not LAS ({error}). Copy it again.") from error
    return {name: np.concatenate([np.empty(0), *(np.asarray(chunk[name]) for chunk in chunks)]) for name in names}
