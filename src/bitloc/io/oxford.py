"""The Oxford Radar RobotCar data set's raw scans: PNG images with a column for each firing."""

from typing import BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin

from bitloc.errors import BitlocError
from bitloc.io import records

_BEAMS, _ROWS, _MAX_FIRINGS = 32, 106, 100_000
_ELEVATIONS = np.linspace(-0.1862, 0.5353, _BEAMS)
_RANGE_STEP_M, _NEAREST_M, _BASE_TO_BEAMS_M = 0.002, 1.0, 0.090805


def is_scan(image: Image.Image) -> bool:
    return image.mode == "L" and image.height == _ROWS and image.width <= _MAX_FIRINGS


def open_png(stream: BinaryIO, limit: int) -> records.Stored:
    try:
        image = PngImagePlugin.PngImageFile(stream)
        if not is_scan(image):
            raise BitlocError(f"it is not a raw Velodyne scan of Oxford's, a grey image of {_ROWS} rows.")
        count = records.check_count(_BEAMS * image.width, limit)
        firings = np.ascontiguousarray(np.asarray(image).T)
    except SyntaxError as error:  # Pillow's word for a damaged file
        raise ValueError(error) from error
    ranges = firings[:, 32:96].view("<u2") * _RANGE_STEP_M
    ranges[ranges <= _NEAREST_M] = np.nan
    azimuth, level = np.radians(firings[:, 96:98].view("<u2") / 100), ranges * np.cos(_ELEVATIONS)
    fields = {
        "x": level * np.sin(azimuth),
        "y": -level * np.cos(azimuth),
        "z": ranges * np.sin(_ELEVATIONS) - _BASE_TO_BEAMS_M,
        "intensity": firings[:, :32],
        "timestamp": firings[:, 98:].view("<i8").repeat(_BEAMS),
    }
    return records.Stored(count, lambda _: iter([{name: values.ravel() for name, values in fields.items()}]))
