"""Taking rain, snow and dust out of a scan.

A view keeps one point a voxel, so a few percent of rays that end in mid-air become a third of it.
"""

import math

import numpy as np

from bitloc.geometry.scan import Scan
from bitloc.geometry.small import put_row, scaled
from bitloc.geometry.voxels import cell_numbers
from bitloc.jit import kernel

_REACH_M = 12.0  # a drop further off returns too little light
_RAYS_A_CONE, _SHELL = 24, 0.12  # the second in natural logarithms of range
_LEAST_SHARE = 0.008  # of the points: a dry scan has fewer, at the edges of things


def without_drops(scan: Scan) -> Scan:
    """The scan itself, unless it is full of near returns that the rays around them went past."""
    drops = _drops(scan.points)
    if drops.sum() <= _LEAST_SHARE * len(drops):
        return scan
    intensity, times = (None if values is None else values[~drops] for values in (scan.intensity, scan.times))
    return Scan(scan.points[~drops], intensity, times, scan.stamp)


@kernel
def _drops(points: np.ndarray) -> np.ndarray:
    """Rays are grouped in narrow cones. A drop has few of its cone's returns at its own range, and most beyond."""
    count, shells = len(points), 32
    per_radian = math.sqrt(count / (4 * _RAYS_A_CONE))  # a sensor's field is about 4 steradians
    aims, depths = np.empty((count, 3)), np.empty(count, np.int32)
    for p in range(count):
        x, y, z = points[p, 0], points[p, 1], points[p, 2]
        reach = math.sqrt(x * x + y * y + z * z) + 1e-6
        put_row(aims, p, 0, scaled((x, y, z), per_radian / reach))
        depths[p] = int(min(max(shells - 2 + math.log(reach / _REACH_M) / _SHELL, 1), shells - 2))
    cones = cell_numbers(aims, 1.0)
    counts, drops = np.zeros((cones.max() + 1 if count else 0, shells), np.int32), np.zeros(count, np.bool_)
    for p in range(count):
        counts[cones[p], depths[p]] += 1
    for p in range(count):
        cone, depth = counts[cones[p]], depths[p]
        alike = cone[depth - 1] + cone[depth] + cone[depth + 1]
        drops[p] = 4 * alike <= cone[depth + 2 :].sum() and alike <= 3
    return drops
