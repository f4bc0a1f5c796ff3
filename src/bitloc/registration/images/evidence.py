"""What the network is shown: how well two images match around the flow so far, for each cell of 4×4 pixels.

Nothing here is learned. The classic estimators each offer a step, and each fails somewhere; the network weighs them.
"""

from typing import NamedTuple

import numpy as np

from bitloc.jit import kernel
from bitloc.registration.filters import block_means, blurred, enlarged, filtered, gaussian, warped

CELL, RADIUS = 4, 3
_SIDE = 2 * RADIUS + 1
_SHIFTS = _SIDE**2
_XX, _XY, _YY, _XE, _YE, _EE, _AA, _BB, _SEEN, _TERMS = range(10)
STEPS, FEATURES = 5, _SHIFTS + 40
_OFFSETS = np.mgrid[-RADIUS : RADIUS + 1, -RADIUS : RADIUS + 1][::-1].reshape(2, -1).astype(np.float32)
_NEAR, _WIDE = 0.8, 2.4  # cells
_FAINTEST = 0.01  # of the image's own deviation: less contrast than this is not amplified


class Belief(NamedTuple):
    """Each is (2, h, w), for x and y in every cell."""

    flow: np.ndarray
    """In the level's pixels."""
    log_scale: np.ndarray
    """Of the Laplace distribution of its error."""
    heat: np.ndarray
    """The probability that the error is under a pixel."""

    @classmethod
    def guessed(cls, flow: np.ndarray) -> "Belief":
        return cls(flow, np.full_like(flow, 0.7), np.zeros_like(flow))

    def finer(self, level: np.ndarray) -> "Belief":
        flow, log_scale = (enlarged(part, 2, *cells_of(level)) for part in self[:2])
        return Belief(2 * flow, np.minimum(log_scale + np.float32(np.log(2)), 4), np.zeros_like(flow))


def cells_of(level: np.ndarray) -> tuple[int, int]:
    return level.shape[1] // CELL, level.shape[2] // CELL


def pyramid(image: np.ndarray, levels: int) -> list[np.ndarray]:
    """Finest first, each the local contrast and the mask of known pixels, in whole cells. NaN is unknown."""
    known = np.isfinite(image)
    some = image[::3, ::3][known[::3, ::3]]
    mean, deviation = (some.mean(), some.std()) if len(some) else (0.0, 0.0)
    planes = np.array([np.where(known, (image - mean) / (deviation or 1.0), 0), known], np.float32)
    found = [_contrast(planes)]
    for _ in range(levels - 1):
        planes = block_means(blurred(planes, 0.7), 2)
        found.append(_contrast(planes))
    return found


def _contrast(planes: np.ndarray) -> np.ndarray:
    """From values times their weights, and the weights. Any smooth change of lighting drops out."""
    (fine, weight), (coarse, support), known = blurred(planes, 0.6), blurred(planes, 2.0), planes[1] > 0.3
    support += 1e-6
    detail = (fine / (weight + 1e-6) - coarse / support) * known
    detail /= np.sqrt(blurred(np.square(detail)[None], 2.0)[0] / support + _FAINTEST**2)
    height, width = detail.shape
    level = np.zeros((2, height + -height % CELL, width + -width % CELL), np.float32)
    level[0, :height, :width], level[1, :height, :width] = detail, known
    return level


def gather(source: np.ndarray, target: np.ndarray, belief: Belief, first: bool) -> tuple[np.ndarray, np.ndarray]:
    """(FEATURES, h, w), and the (STEPS, 2, h, w) steps on offer. `first` marks a level's first pass."""
    sums = _sums_at(source, target, belief)
    pooled = blurred(sums, _NEAR)
    own, near, wide = sums[_SHIFTS:], pooled[_SHIFTS:], blurred(sums[_SHIFTS:], _WIDE)
    costs = pooled[:_SHIFTS] / np.sqrt((near[_AA] + 0.02) * (near[_BB] + 0.02))
    best = costs.max(axis=0)
    odds = np.exp(15 * (costs - best).clip(-2, 0)).reshape(_SHIFTS, -1)
    mean, square = (np.vstack([_OFFSETS, _OFFSETS**2]) @ odds / odds.sum(axis=0)).reshape(2, *belief.flow.shape)
    steps = np.array([mean, _descent(near), _descent(wide), _towards_peers(belief, 1.2), _towards_peers(belief, 4.0)])
    flat = steps.reshape(-1, *best.shape)
    sizes = [abs(flat), np.sqrt(abs(square - mean**2)), abs(_texture(near)), abs(_texture(wide)), near[_AA : _BB + 1]]
    sizes.append(np.array([terms[_EE] / (terms[_AA] + terms[_BB] + 0.02) for terms in (own, near, wide)]))
    plain = [own[_SEEN], wide[_SEEN], best, np.full_like(best, first), near[_XY] / (near[_XX] + near[_YY] + 0.01)]
    logs = 0.5 * np.log(np.vstack(sizes) + 0.01) + 1
    return np.vstack([costs, flat / (abs(flat) + 0.5), logs, 0.5 * belief.log_scale, plain]), steps


def grip(source: np.ndarray, target: np.ndarray, belief: Belief) -> np.ndarray:
    """(2, h, w): how sharply the match falls off along x, and the way it falls least. Noise matches nothing, so gives
    none, however much gradient it has. Cells at an edge are left out, or the edge itself would count."""
    sums = _sums_at(source, target, belief)
    around, own = sums[:_SHIFTS].reshape(_SIDE, _SIDE, *sums.shape[1:])[RADIUS - 1 :, RADIUS - 1 :], sums[_SHIFTS:]
    xx, yy = 2 * around[1, 1] - around[1, 0] - around[1, 2], 2 * around[1, 1] - around[0, 1] - around[2, 1]
    xy = (around[0, 2] + around[2, 0] - around[0, 0] - around[2, 2]) / 4
    terms = blurred(np.array([xx, xy, yy, own[_SEEN]]) * (own[_SEEN] > 0.95), 1.7)
    return _texture(terms)[::2] / (terms[3] + 0.05)


def _sums_at(source: np.ndarray, target: np.ndarray, belief: Belief) -> np.ndarray:
    return cell_sums(source, warped(target, enlarged(belief.flow, CELL, *source.shape[1:]), RADIUS))


def _descent(terms: np.ndarray) -> np.ndarray:
    """The damped Lucas-Kanade step."""
    xx, yy, xy = terms[_XX] + 0.005, terms[_YY] + 0.005, terms[_XY]
    return np.array([yy * terms[_XE] - xy * terms[_YE], xx * terms[_YE] - xy * terms[_XE]]) / (xx * yy - xy * xy)


def _texture(terms: np.ndarray) -> np.ndarray:
    """The squared gradient along x, along y, and along the direction in which it is least."""
    xx, yy = terms[_XX], terms[_YY]
    return np.array([xx, yy, (xx + yy) / 2 - np.sqrt(np.square(xx - yy) / 4 + np.square(terms[_XY]))])


def _towards_peers(belief: Belief, sigma: float) -> np.ndarray:
    """The step onto the affine flow that fits the surer cells around."""
    weights = np.exp(-2 * belief.log_scale.clip(-2.5, 4))
    planes, taps = np.vstack([weights, weights * belief.flow]), [gaussian(sigma, power) for power in range(3)]
    total, value = filtered(planes, taps[0], taps[0]).reshape(2, *weights.shape)
    (x, along_x), (y, along_y) = (
        filtered(planes, taps[n], taps[1 - n]).reshape(2, *weights.shape) / total for n in (0, 1)
    )
    xx, xy, yy = (filtered(weights, taps[n], taps[2 - n]) / total for n in range(3))
    mean, ridge = value / total, 0.02 * sigma**2
    xx, xy, yy = xx - x * x + ridge, xy - x * y, yy - y * y + ridge
    along_x, along_y = along_x - x * mean, along_y - y * mean
    rise = (x * (yy * along_x - xy * along_y) + y * (xx * along_y - xy * along_x)) / (xx * yy - xy * xy)
    return mean - rise - belief.flow


@kernel
def cell_sums(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Each cell's mean product at every shift, then its gradient terms. The target has a margin of `RADIUS`."""
    _, height, width = source.shape
    sums = np.empty((_SHIFTS + _TERMS, height // CELL, width // CELL), np.float32)
    lines, quarter = np.zeros((_SHIFTS + _TERMS, width), np.float32), np.float32(0.25)
    for y in range(height):
        for shift in range(_SHIFTS):
            row, left = np.uint64(y + shift // _SIDE), shift % _SIDE
            for x in range(width):
                lines[shift, x] += source[0, y, x] * target[0, row, np.uint64(x + left)]
        for x in range(1, width - 1 if 0 < y < height - 1 else 0):
            u, v = x + RADIUS, y + RADIUS
            a, b, seen = source[0, y, x], target[0, v, u], source[1, y, x] * target[1, v, u]
            gx = (
                seen * quarter * (source[0, y, x + 1] - source[0, y, x - 1] + target[0, v, u + 1] - target[0, v, u - 1])
            )
            gy = (
                seen * quarter * (source[0, y + 1, x] - source[0, y - 1, x] + target[0, v + 1, u] - target[0, v - 1, u])
            )
            error = seen * (a - b)
            lines[_SHIFTS + _XX, x] += gx * gx
            lines[_SHIFTS + _XY, x] += gx * gy
            lines[_SHIFTS + _YY, x] += gy * gy
            lines[_SHIFTS + _XE, x] += gx * error
            lines[_SHIFTS + _YE, x] += gy * error
            lines[_SHIFTS + _EE, x] += error * error
            lines[_SHIFTS + _AA, x] += a * a
            lines[_SHIFTS + _BB, x] += b * b
            lines[_SHIFTS + _SEEN, x] += seen
        for term in range(len(lines) if y % CELL == CELL - 1 else 0):
            for cell in range(width // CELL):
                total = np.float32(0)
                for x in range(CELL):
                    total += lines[term, np.uint64(CELL * cell + x)]
                sums[term, y // CELL, cell] = total * np.float32(1 / CELL**2)
            for x in range(width):
                lines[term, x] = 0
    return sums
