"""How far one strip is shifted from another. Correlation lists the shifts that fit, the prior chooses if there are
several, and the image network measures the one chosen and says whether the walls really show it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from bitloc.registration.filters import block_means
from bitloc.registration.images import network
from bitloc.registration.images.evidence import CELL
from bitloc.registration.markings.strip import COLUMNS, PADDED, PIXEL_M, ROWS, Strip, fading_terms

REACH_M = 8.0
RIVAL = 0.7
"""A peak with this share of the highest one's correlation fits about as well."""
# Energies are sums of squared marks. A hand-sized sign gives about a hundred.
_LEAST_CORRELATION, _PLAIN_CORRELATION, _LEAST_ENERGY = 0.35, 0.6, 60.0
_LEAST_SHARED, _LINE_ROWS = 300.0, 4
_STILL_M, _BROAD = 0.15, 0.8
_SPAN, _LEAST_NOISE = 2, 0.02  # pixels to each side for a slope; log intensity
_TILE, _TILES, _LEAST_CELLS, _WARM = 24, 10, 8, 0.5


class Peaks(NamedTuple):
    metres: np.ndarray
    """From the target's section to the source's."""
    best: float
    """The highest correlation."""
    broad: bool = False
    """Whether that peak is, as for stains with no edges."""

    def is_still(self, metres: float) -> bool:
        """Whether a shift is so near no motion that it could be a pattern of the sensor's own."""
        return abs(metres) < _STILL_M * (1 + self.broad)


class Shift(NamedTuple):
    metres: float
    deviation: float


def peaks(source: Strip, target: Strip) -> Peaks:
    if not (source.is_marked and target.is_marked):
        return Peaks(np.zeros(0), 0.0)
    mine, theirs = source.spectra.conj(), target.spectra
    lags = np.arange(-round(REACH_M / PIXEL_M), round(REACH_M / PIXEL_M))
    products = [np.einsum("ij,ij->j", mine[a], theirs[b]) for a, b in ((0, 0), (1, 2), (2, 1))]
    shared, my_energy, their_energy = fft.irfft(products, PADDED)[:, lags]
    curve = shared / np.sqrt((abs(my_energy) + _LEAST_ENERGY) * (abs(their_energy) + _LEAST_ENERGY))
    high = (curve == maximum_filter1d(curve, 9)) & (curve > RIVAL * curve.max()) & (curve.max() > _LEAST_CORRELATION)
    (at,) = np.nonzero(high[1:-1])
    before, top, after = curve[at], curve[at + 1], curve[at + 2]
    between = (after - before) / (2 * (2 * top - before - after) + 1e-9)
    broad = curve.take(curve.argmax() + np.array([-4, 4]), mode="clip").mean() > _BROAD * curve.max()
    return Peaks((lags[at + 1] + between) * PIXEL_M, float(curve.max()), bool(broad))


def measure(
    source: Strip, target: Strip, found: Peaks, possible: Callable[[float], bool], likely: Callable[[float], bool],
    painted: bool = False,
) -> Shift | None:  # fmt: skip
    """A lone peak need only be `possible`. Of several, just one may be `likely`. `painted` says that the target's marks
    are known to be on the walls."""
    chosen = [metres for metres in found.metres.tolist() if (possible if len(found.metres) == 1 else likely)(metres)]
    if len(chosen) != 1 or (found.is_still(chosen[0]) and not (painted or target.is_surely_painted)):
        return None
    lag = round(chosen[0] / PIXEL_M)
    mine, theirs = np.s_[:, max(-lag, 0) : COLUMNS - max(lag, 0)], np.s_[:, max(lag, 0) : COLUMNS - max(-lag, 0)]
    agreement = source.marks[mine] * target.marks[theirs]
    # An edge that runs along the tunnel can leave a false pattern, but only in a few rows.
    if agreement.sum() - np.convolve(agreement.sum(axis=1), np.ones(_LINE_ROWS)).max() < _LEAST_SHARED:
        return None
    plain = found.best > _PLAIN_CORRELATION and (painted or found.broad or abs(chosen[0]) > 2 * _STILL_M)
    rest = None if found.broad else _by_network(source, target, mine, theirs, agreement)
    rest = rest or (_by_differences(source, target, lag) if plain else None)
    return rest and Shift(lag * PIXEL_M + rest.metres, rest.deviation)


def _by_differences(source: Strip, target: Strip, lag: int) -> Shift | None:
    """The fallback, one shift by least squares: each strip's returns against the other's image."""
    (ahead, firmness), (behind, more) = _pull(source, target, lag), _pull(target, source, -lag)
    firmness += more
    return Shift((ahead - behind) / firmness * PIXEL_M, PIXEL_M) if abs(ahead - behind) < 6 * firmness else None


def _pull(strip: Strip, other: Strip, lag: int) -> tuple[float, float]:
    """The gradient and the curvature of the squared differences, with respect to a further shift.

    The fading that was fitted to each strip took in some of its stains, and what that left behind travels with the
    sensor. So whatever a change of either fading could explain has no say.
    """
    kept, rows, shade, noise = (part[::2] for part in strip.returns)
    along = strip.along[kept]
    columns = (along / PIXEL_M + (COLUMNS - 1) / 2 + lag).clip(_SPAN, COLUMNS - _SPAN - 2)
    cells, beyond = rows * COLUMNS + columns.astype(np.intp), columns % 1

    def at(image: np.ndarray, offset: int = 0) -> np.ndarray:
        return image.take(cells + offset) * (1 - beyond) + image.take(cells + offset + 1) * beyond

    weights = at(minimum_filter1d(other.trust, 2 * _SPAN + 3, mode="constant")) * (beyond > 0)
    weights /= 1 + weights * (noise**2 + _LEAST_NOISE**2)
    slopes, radii = (at(other.shade, _SPAN) - at(other.shade, -_SPAN)) / (2 * _SPAN), strip.radii[kept]
    terms = np.array([slopes, *fading_terms(along, radii), *fading_terms(along + lag * PIXEL_M, radii)])
    terms -= np.array([np.bincount(rows, weights * term) / (np.bincount(rows, weights) + 1e-9) for term in terms])[
        :, rows
    ]
    products = (terms * weights) @ terms.T
    telling = weights * (terms[0] - np.linalg.pinv(products[1:, 1:], hermitian=True) @ products[1:, 0] @ terms[1:])
    return float(telling @ (shade - at(other.shade))), float(telling @ slopes)


def _by_network(source: Strip, target: Strip, mine: tuple, theirs: tuple, agreement: np.ndarray) -> Shift | None:
    """What is left of the shift between two parts that are laid on each other: a mean about the heat's median."""
    energy = block_means(abs(agreement)[None], _TILE)[0]  # it is shown the tiles that have most to say
    rows, columns = np.unravel_index(np.argsort(-energy, axis=None)[:_TILES], energy.shape)
    moving, fixed = (np.where(strip.known, strip.image, np.nan) for strip in (source, target))
    match = network.estimate(_tiles(moving[mine], rows, columns), _tiles(fixed[theirs], rows, columns), 1)
    marked = block_means(np.nan_to_num(abs(_tiles(source.marks[mine], rows, columns)))[None], CELL)[0] > 0.25
    warm = (match.heat_along_x > _WARM) & marked
    if warm.sum() < _LEAST_CELLS:
        return None
    signs = np.repeat(np.resize((1, -1), len(rows)), len(warm) // len(rows))[:, None]
    flow, heat = (signs * match.flow[0])[warm], match.heat_along_x[warm]
    order = np.argsort(flow)
    misses = abs(flow - flow[order][np.searchsorted(np.cumsum(heat[order]), heat.sum() / 2)])
    middle = np.average(flow, weights=heat / (1 + (misses / 1.5) ** 4))
    deviation = max(1.48 * np.median(misses) / np.sqrt(warm.sum() / 9), 0.5)  # neighbouring cells share their pixels
    return Shift(float(middle) * PIXEL_M, float(deviation) * PIXEL_M) if abs(middle) < 3 else None


def _tiles(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """One above the other, each with its neighbours' margins along the tunnel, and a blank band below it. Every
    other one is mirrored, so that any lean that the network has to one side cancels, and does not add up to drift."""
    padded = np.full((ROWS + _TILE, COLUMNS + 3 * _TILE), np.nan, np.float32)
    padded[:ROWS, _TILE // 2 : _TILE // 2 + image.shape[1]] = image
    stack = np.full((len(rows), _TILE + CELL, 2 * _TILE), np.nan, np.float32)
    for tile, top, left in zip(stack, _TILE * rows, _TILE * columns, strict=True):
        tile[:_TILE] = padded[top : top + _TILE, left : left + 2 * _TILE]
    stack[1::2] = stack[1::2, :, ::-1]
    return stack.reshape(-1, 2 * _TILE)
