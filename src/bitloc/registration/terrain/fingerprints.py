"""A spot's fingerprint is the heights on rings around it. Comparing two gives a heading, and how alike they are."""

import numpy as np

from bitloc.geometry.poses import make_pose, yaw_rotation
from bitloc.jit import kernel
from bitloc.registration.terrain.relief import DEVIATION, HEIGHT, Relief, surface_at

_RADII_M, SECTORS = np.array([3.0, 6.0, 9.0, 12.5, 16.0, 20.5, 26.0]), 48
_RING = _RADII_M[:, None] * np.exp(2j * np.pi * np.arange(SECTORS) / SECTORS)
OFFSETS = np.column_stack([_RING.real.ravel(), _RING.imag.ravel()])
_TURNED = np.array([np.roll(np.arange(_RING.size).reshape(_RING.shape), n, 1).ravel() for n in range(SECTORS)])
_VAGUEST_M, _LEAST_SHARED, _ROUGHLY_M = 0.3, 30, 0.08


def fingerprints(relief: Relief, spots: np.ndarray) -> np.ndarray:
    """(N, len(OFFSETS)) float32 for (N, 2) spots; NaN where the ground is not known."""
    return _sample(relief, np.ascontiguousarray(spots, float), OFFSETS)


@kernel
def _sample(relief: Relief, spots: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    nodes, x, y, cell = relief
    heights = np.empty((len(spots), len(offsets)), np.float32)
    for s in range(len(spots)):
        for n in range(len(offsets)):
            u, v = (spots[s, 0] + offsets[n, 0] - x) / cell, (spots[s, 1] + offsets[n, 1] - y) / cell
            known = surface_at(nodes, u, v, DEVIATION) < _VAGUEST_M
            heights[s, n] = surface_at(nodes, u, v, HEIGHT) if known else np.nan
    return heights


def misfits(mine: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(SECTORS, N) mean squared differences from one fingerprint at each heading, and how many heights each is of.

    A scan does not know its height or its tilt, so the best plane is taken out of each difference. Every sum that this
    needs is a matrix product.
    """
    (known, height), (seen, other) = _centred(mine), _centred(theirs)
    known, height, (x, y) = known[_TURNED], height[_TURNED], (OFFSETS.T / 10).astype(np.float32)
    by_seen = [known, known * x, known * y, known * x * x, known * x * y, known * y * y, height, height * x, height * y]
    n, sx, sy, xx, xy, yy, d, dx, dy, dd = (np.vstack([*by_seen, height**2]) @ seen.T).reshape(10, SECTORS, -1)
    e, ex, ey, de = (np.vstack([*by_seen[:3], height]) @ other.T).reshape(4, SECTORS, -1)
    d, dx, dy, dd, count = d - e, dx - ex, dy - ey, dd - 2 * de + known @ np.square(other).T, np.maximum(n, 1)
    xx, xy, yy = xx - sx * sx / count + 1e-3, xy - sx * sy / count, yy - sy * sy / count + 1e-3
    dx, dy = dx - d * sx / count, dy - d * sy / count
    left = dd - d * d / count - (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / np.maximum(xx * yy - xy * xy, 1e-6)
    return np.maximum(left, 0) / count, n


def likeliest(
    mine: np.ndarray, spot: np.ndarray, theirs: np.ndarray, spots: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The poses on the plan that lay a spot on those most like it, with how much better than flat ground each fits."""
    misfit, shared = misfits(mine, np.vstack([np.zeros_like(mine), theirs]))
    scores = shared[:, 1:] * np.log((misfit[0, 0] + _ROUGHLY_M**2) / (misfit[:, 1:] + _ROUGHLY_M**2))
    peaks = (shared[:, 1:] >= _LEAST_SHARED) & (scores >= np.roll(scores, 1, 0)) & (scores >= np.roll(scores, -1, 0))
    heading, entry = np.nonzero(peaks & (scores > 0))
    best = np.argsort(-scores[heading, entry])[:count]
    heading, entry = heading[best], entry[best]
    turns = yaw_rotation(2 * np.pi * heading / SECTORS)
    shifts = np.pad(spots[entry] - turns[:, :2, :2] @ spot, ((0, 0), (0, 1)))
    return make_pose(turns, shifts), scores[heading, entry].astype(float)


def _centred(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ones where they are known, and the heights about their mean, which float32 needs."""
    known = np.isfinite(heights)
    filled, weights = np.where(known, heights, np.float32(0)), known.astype(np.float32)
    return weights, filled - weights * (filled.sum(-1, keepdims=True) / np.maximum(weights.sum(-1, keepdims=True), 1))
