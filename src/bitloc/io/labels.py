"""Per-point labels that say what is static: SemanticKITTI's `.label` files, or `.npy` files of booleans."""

from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.io.faults import reading
from bitloc.io.listing import names_in
from bitloc.io.recording import Drive

_STATIC_CLASSES = (40, 44, 48, 49, 50, 51, 60)  # road, parking, sidewalk, other ground, building, fence, lane marking


class Labels:
    """A folder with a file for each scan of a drive, in the same order."""

    def __init__(self, folder: Path, drive: Drive):
        with reading(folder):
            names = names_in(folder, (".label", ".npy"))
        if len(names) != (stored := getattr(drive, "stored", len(drive))):
            raise BitlocError(f"{folder} has {len(names)} .label or .npy files for {stored} scans. Give one for each.")
        self.files = [folder / names[place] for place in getattr(drive, "kept", range(stored))]

    def static(self, index: int, points: int) -> np.ndarray:
        file = self.files[index]
        with reading(file, EOFError):
            if file.suffix.lower() == ".label":
                values = np.isin(np.fromfile(file, "<u4") & 0xFFFF, _STATIC_CLASSES)  # the upper half is the instance
            else:
                values = np.ravel(np.load(file, allow_pickle=False))
            if len(values) != points or not np.isin(values, (0, 1)).all():
                raise BitlocError(
                    f"it must hold a label for each of the scan's {points:,} valid points (in .npy, 0 or 1), "
                    f"and it holds {len(values):,} values."
                )
        return values.astype(bool)
