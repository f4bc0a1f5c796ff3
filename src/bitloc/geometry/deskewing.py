"""Taking the sensor's motion out of a sweep."""

import numpy as np

from bitloc.geometry.small import cross, plus, put_row, row_at, scaled
from bitloc.jit import kernel


@kernel
def deskew(points: np.ndarray, times: np.ndarray, velocity: np.ndarray, acceleration: np.ndarray) -> np.ndarray:
    """Points measured `times` after a stamp, as they were at the stamp. The rates are angular, then linear."""
    rates, straight = np.vstack((velocity, acceleration)), np.empty_like(points)
    for p in range(len(points)):
        point, time = row_at(points, p, 0), times[p]
        turn = scaled(plus(row_at(rates, 0, 0), row_at(rates, 1, 0), time / 2), time)
        swept = plus(cross(turn, point), plus(row_at(rates, 0, 3), row_at(rates, 1, 3), time / 2), time)
        put_row(straight, p, 0, plus(plus(point, swept, 1.0), cross(turn, swept), 0.5))
    return straight
