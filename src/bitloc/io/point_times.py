"""Per-point times, from whatever unit and origin a driver chose to seconds after the scan's stamp."""

import numpy as np

_ANY_UNIT = (1.0, 1e-3, 1e-6, 1e-9)
TIME_FIELDS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("time", "t", "timestamp", "time_stamp", "offset_time"), _ANY_UNIT),
    "gps_time": (1.0,),
}
"""Field names, and the units in seconds that each is found in."""
_LONGEST_SWEEP_S = 0.55


def relative_times(raw: np.ndarray, units: tuple[float, ...], stamp: float | None) -> np.ndarray | None:
    """Seconds after the stamp, NaN for a stray time, or None when the field does not describe one sweep."""
    with np.errstate(invalid="ignore"):
        raw = raw.astype(np.float64)
    sample = raw[:: max(1, len(raw) // 500) | 1]
    sample = np.sort(sample[np.isfinite(sample)])
    if len(sample) < 2:
        return None
    first, last = sample[len(sample) // 50], sample[-1 - len(sample) // 50]
    span = last - first
    unit = next((unit for unit in units if 0.005 < span * unit < _LONGEST_SWEEP_S), None)
    if unit is None:
        return None
    raw[~((raw >= first - span) & (raw <= last + span))] = np.nan
    if abs(first * unit) < 1:
        return raw * unit
    on_the_same_clock = stamp is not None and abs(first * unit - stamp) < 1
    return (raw - (stamp / unit if stamp is not None and on_the_same_clock else np.nanmin(raw))) * unit
