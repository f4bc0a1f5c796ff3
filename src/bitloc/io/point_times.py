"""Per-point times, from whatever unit and origin a driver chose to seconds after the scan's stamp."""

import numpy as np

from bitloc.jit import kernel

_ANY_UNIT = (1.0, 1e-3, 1e-6, 1e-9)
TIME_FIELDS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("time", "t", "timestamp", "timestamps", "time_stamp", "offset_time"), _ANY_UNIT),
    "gps_time": (1.0,),
}
"""Field names, and the units in seconds that each is found in."""
_SAMPLE = np.arange(256) * 0.6180339887 % 1  # even, and never in step with the rows of an organized cloud
_SHORTEST_SWEEP_S, _LONGEST_SWEEP_S = 0.005, 0.55


def settle_times(times: np.ndarray, units: tuple[float, ...], stamp: float | None) -> int | None:
    """Rewrites float64 times as seconds after the stamp, and strays as NaN.

    Returns the number of strays, or None when the values do not describe one sweep.
    """
    if not len(times):
        return None
    sample = times[(_SAMPLE * len(times)).astype(np.intp)]
    sample.sort()
    first, last = _sweep_ends(sample)
    span = last - first
    unit = next((unit for unit in units if _SHORTEST_SWEEP_S < span * unit < _LONGEST_SWEEP_S), None)
    if unit is None:
        return None
    low, high, middle = first - span, last + span, (first + last) / 2 * unit
    reach = 1.5 * max(span * unit, 0.1)  # a stamp is of the sweep's start or end, or of its arrival soon after
    if stamp is not None and abs(middle - stamp) < min(reach, abs(middle) - reach):
        origin = stamp / unit
    elif abs(middle) < reach:
        origin = 0.0
    else:
        origin = times.min(where=times >= low, initial=high)
    return _rescale(times, low, high, origin, unit)


@kernel
def _sweep_ends(ordered: np.ndarray) -> tuple[float, float]:
    """Nearly the first and last time, with up to a tenth of strays on each side. Equal if times hardly differ."""
    start, stop = 0, len(ordered)
    while stop and np.isnan(ordered[stop - 1]):
        stop -= 1
    if not stop:
        return 0.0, 0.0
    early, late = ordered[stop // 10], ordered[stop - 1 - stop // 10]
    while ordered[start] < early - 3 * (late - early):
        start += 1
    while ordered[stop - 1] > late + 3 * (late - early):
        stop -= 1
    trim = (stop - start) // 50
    first, last = ordered[start + trim], ordered[stop - 1 - trim]
    for time in ordered:
        if first < time < last:
            return first, last
    return 0.0, 0.0  # as when an epoch time was rounded to float32


@kernel
def _rescale(times: np.ndarray, low: float, high: float, origin: float, unit: float) -> int:
    strays = 0
    for row in range(len(times)):
        inside = (times[row] >= low) & (times[row] <= high)
        times[row] = (times[row] - origin) * unit if inside else np.nan
        strays += not inside
    return strays
