"""From named columns, of any type and stride, to a scan."""

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import Scan
from bitloc.io.point_times import TIME_FIELDS, settle_times
from bitloc.io.records import Fields
from bitloc.jit import kernel

_INTENSITY_FIELDS = ("intensity", "reflectivity", "reflectance")
USED_FIELDS = frozenset(("x", "y", "z", *_INTENSITY_FIELDS, *TIME_FIELDS))


def scan_from_fields(fields: Fields, stamp: float | None = None) -> Scan:
    """Invalid points go first, so that their times, which drivers leave at zero, cannot mislead."""
    if not ("x" in fields and "y" in fields and "z" in fields):
        raise BitlocError(f"it needs fields x, y and z, and has {', '.join(fields) or 'none of them'}.")
    shine = next((name for name in _INTENSITY_FIELDS if name in fields), None)
    clock = next((name for name in TIME_FIELDS if name in fields), None)
    columns = [_native(fields[name]) if name else None for name in ("x", "y", "z", shine, clock)]
    stored = len(fields["x"])
    points, intensity = np.empty((stored, 3)), np.empty(stored if shine else 0, np.float32)
    times = np.empty(stored if clock else 0)
    count = _gather(*columns, points, intensity, times)  # type: ignore[call-arg, arg-type]
    points, intensity, times = points[:count], intensity[:count], times[:count]
    strays = settle_times(times, TIME_FIELDS[clock], stamp) if clock else None
    if strays:
        points[np.isnan(times)] = np.nan
    make = Scan if strays else Scan.of_valid
    return make(points, intensity if shine else None, None if strays is None else times, stamp)


def _native(values: np.ndarray) -> np.ndarray:
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder())


@kernel
def _gather(
    x: np.ndarray, y: np.ndarray, z: np.ndarray, shine: np.ndarray | None, clock: np.ndarray | None,
    points: np.ndarray, intensity: np.ndarray, times: np.ndarray,
) -> int:  # fmt: skip
    """Copies valid points in one pass, and counts them. Misses come at random, so are overwritten, not branched on."""
    count = np.uint64(0)
    for row in range(len(x)):
        a, b, c = np.float64(x[row]), np.float64(y[row]), np.float64(z[row])
        points[count, 0], points[count, 1], points[count, 2] = a, b, c
        if shine is not None:
            intensity[count] = shine[row]
        if clock is not None:
            times[count] = clock[row]
        size = a * a + b * b + c * c
        count += np.uint64((size > 0) & (size < np.inf))
    return int(count)
