"""One sweep of a LiDAR."""

from dataclasses import dataclass

import numpy as np

from bitloc.errors import BitlocError

MAX_POINTS = 200_000_000


@dataclass(frozen=True, eq=False)
class Scan:
    """Points that are not finite, or are exactly (0, 0, 0), are dropped with their intensities and times."""

    points: np.ndarray
    """(N, 3) float64, metres, sensor frame."""
    intensity: np.ndarray | None = None
    """(N,) float32, in the sensor's own units."""
    times: np.ndarray | None = None
    """(N,) float64, seconds after `stamp`."""
    stamp: float | None = None
    """Seconds."""

    def __post_init__(self) -> None:
        points = as_points(self.points)
        keep = _valid(points)
        object.__setattr__(self, "points", points[keep])
        for name, dtype in (("intensity", np.float32), ("times", np.float64)):
            if getattr(self, name) is not None:
                values = _as_array(name, getattr(self, name), dtype)
                if values.shape != (len(points),):
                    raise BitlocError(f"A scan's {name} must have shape {(len(points),)}, not {values.shape}.")
                object.__setattr__(self, name, values[keep])

    @classmethod
    def of_valid(
        cls, points: np.ndarray, intensity: np.ndarray | None, times: np.ndarray | None, stamp: float | None
    ) -> "Scan":
        """Without the checks, for a reader whose arrays are already contiguous, of the right types, and valid."""
        scan = object.__new__(cls)
        vars(scan).update(points=points, intensity=intensity, times=times, stamp=stamp)
        return scan

    def __len__(self) -> int:
        return len(self.points)


def as_scan(scan: Scan | np.ndarray) -> Scan:
    return scan if isinstance(scan, Scan) else Scan(scan)


def as_points(scan: Scan | np.ndarray) -> np.ndarray:
    """(N, 3) float64, for a kernel that skips invalid points itself."""
    points = _as_array("points", scan.points if isinstance(scan, Scan) else scan, np.float64)
    if points.ndim != 2 or points.shape[1] != 3:
        raise BitlocError(f"A scan's points must have shape (N, 3), not {points.shape}. Pass only x, y and z.")
    return points


def _valid(points: np.ndarray) -> np.ndarray | slice:
    with np.errstate(invalid="ignore", over="ignore"):
        if np.einsum("i,i", points.ravel(), points.ravel()) < np.inf and points[points[:, 0] == 0].any(axis=1).all():
            return slice(None)  # the usual case, which needs no mask
        size = np.einsum("ij,ij->i", points, points)
    return (size > 0) & (size < np.inf)


def _as_array(name: str, values: np.ndarray, dtype: type) -> np.ndarray:
    """One dtype, order and writability, so that no kernel is ever compiled a second time."""
    try:
        with np.errstate(invalid="ignore", over="ignore"):
            return np.require(values, dtype, ["C", "W", "A", "E"])
    except (TypeError, ValueError) as error:
        raise BitlocError(f"A scan's {name} must be an array of numbers: {error}") from error
