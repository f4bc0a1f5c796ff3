"""Stamps that repeat, step back or jump."""

import warnings

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning

ASSUMED_PERIOD_S = 0.1
JUMP_S = 1.0
"""A stamp further back than this is a clock that was reset, not a scan out of order."""
_LEAP_S = 30.0  # a clock that steps so far ahead did not pass the times between
_LASTING = 3  # scans


def usable_stamps(stamps: np.ndarray, source: object) -> np.ndarray:
    """The indices of the scans to keep, with a warning about the others. Their stamps rise, but for lasting jumps."""
    if (np.diff(stamps) > 0).all() and np.isfinite(stamps).all():
        return np.arange(len(stamps))
    if 3 * len(np.unique(stamps)) < len(stamps):
        raise BitlocError(f"Most stamps in {source} repeat. Save the stamps with all of their digits.")
    indices = np.flatnonzero(np.isfinite(stamps))
    kept: list[int] = []
    values, jumps, last = stamps[indices].tolist(), [], -np.inf
    for at, stamp in enumerate(values):
        following = values[at + 1 : at + _LASTING]
        if stamp > last:
            if following and all(last < later < stamp - JUMP_S for later in following):
                continue  # one stamp far ahead must not cost all of the scans that follow
        elif stamp < last - JUMP_S and len(following) == _LASTING - 1 and all(stamp < s <= last for s in following):
            jumps.append(f"by {last - stamp:.1f} s at scan {len(kept)}")
        else:
            continue
        kept.append(at)
        last = stamp
    if skipped := len(stamps) - len(kept):
        message = f"Skipped {skipped} of the {len(stamps)} scans in {source}: their stamps repeat or are out of order."
        warnings.warn(message, BitlocWarning, stacklevel=3)
    if jumps:
        more = f", and {len(jumps) - 1} more times" if len(jumps) > 1 else ""
        message = f"The clock of {source} jumps back {jumps[0]}{more}. Timing starts afresh from there."
        warnings.warn(message, BitlocWarning, stacklevel=3)
    return indices[kept]


def lived_twice(stamps: np.ndarray) -> np.ndarray:
    """Which stamps a clock that jumped back passed more than once. Nothing can be paired with those by time."""
    steps = np.diff(stamps)
    if not (steps < -JUMP_S).any():
        return np.zeros(len(stamps), bool)
    runs = np.split(stamps, np.flatnonzero((steps < -JUMP_S) | (steps > _LEAP_S)) + 1)
    return np.sum([(stamps >= run.min()) & (stamps <= run.max()) for run in runs], axis=0) > 1
