"""Posts along a weak direction: their period, and every shift that lays one cloud's on the other's."""

import math

import numpy as np
from scipy.ndimage import gaussian_filter1d, maximum_filter1d
from scipy.spatial import KDTree

from bitloc.geometry.small import cross, dot, plus, put_row, row_at, scaled, unit
from bitloc.jit import kernel
from bitloc.registration.steps import turned

REACH_M = 20.0
_BIN_M, _BLUR_BINS = 0.05, 3
_GAP_M = 0.5
_SAME_PLACE_M = 0.3  # across the twist
_MAX_SHIFTS = 13


@kernel
def unroll(points: np.ndarray, twist: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far along a twist of unit speed each point lies, and where it is once slid back to the origin's section."""
    along, sections = np.zeros(len(points)), np.empty((len(points), 3))
    shift, spin = (twist[0], twist[1], twist[2]), (twist[3], twist[4], twist[5])
    ahead, rate = unit(shift), math.sqrt(dot(spin, spin))
    for p in range(len(points)):
        section = row_at(points, p, 0)
        for _ in range(4):
            amount = dot(section, ahead) / max(dot(plus(shift, cross(spin, section), 1.0), ahead), 0.5)
            half, halfway = amount * rate / 2 + 1e-12, scaled(spin, -amount / 2)
            section = turned(plus(turned(section, halfway), shift, -amount * math.sin(half) / half), halfway)
            along[p] += amount
            if abs(dot(section, ahead)) < 1e-3:
                break
        put_row(sections, p, 0, section)
    return along, sections


def period(along: np.ndarray) -> float | None:
    """The spacing of at least three posts, from the first strong peak of their autocorrelation."""
    along = np.sort(along[abs(along) < REACH_M])
    groups = np.split(along, np.flatnonzero(np.diff(along) > _GAP_M) + 1)
    posts = np.array([np.median(group) for group in groups if len(group) > 1])
    if len(posts) < 3:
        return None
    profile = gaussian_filter1d(_histogram(posts), _BLUR_BINS)
    echo = np.correlate(profile, profile, "full")[len(profile) - 1 :]
    peaks = [at for at in _peaks(echo) if at * _BIN_M > _GAP_M and echo[at] > 0.5 * echo[0]]
    if not peaks:
        return None
    gaps = (posts[:, None] - posts).ravel()
    multiples = np.round(gaps / (peaks[0] * _BIN_M))
    fits = (abs(gaps - multiples * peaks[0] * _BIN_M) < 0.3) & (multiples > 0)
    # Posts ahead show one face and posts behind the other, so a gap across the sensor is short by their depth.
    one_side = fits & (np.outer(posts, posts).ravel() > 0)
    fits = one_side if one_side.any() else fits
    return float(np.median(gaps[fits] / multiples[fits])) if fits.any() else None


def shifts(
    source: tuple[np.ndarray, np.ndarray], target: tuple[np.ndarray, np.ndarray], spacing: float | None
) -> np.ndarray:
    """Slides that bring unrolled source points onto target ones: the best, then its repeats or its close rivals."""
    pairs = KDTree(source[1]).sparse_distance_matrix(KDTree(target[1]), _SAME_PLACE_M, output_type="ndarray")
    # A point has one vote to share, so that the post nearest the sensor, with its many points, does not decide alone.
    bins = np.round((target[0][pairs["j"]] - source[0][pairs["i"]]) / (4 * _BIN_M))
    _, group, sizes = np.unique(bins * len(source[0]) + pairs["i"], return_inverse=True, return_counts=True)
    votes = _histogram(target[0][pairs["j"]] - source[0][pairs["i"]], 1 / sizes[group])
    votes = gaussian_filter1d(votes, _BLUR_BINS)
    if not votes.any():
        return np.zeros(0)
    peaks = sorted((at for at in _peaks(votes) if votes[at] >= 0.4 * votes.max()), key=lambda at: -votes[at])
    found = (np.array(peaks[:_MAX_SHIFTS]) + 0.5) * _BIN_M - REACH_M
    if spacing:
        repeats = found[0] + spacing * (np.arange(_MAX_SHIFTS) - _MAX_SHIFTS // 2 - round(found[0] / spacing))
        repeats = repeats[abs(repeats) < max(REACH_M, 1.5 * spacing)]
        found = np.append(found, repeats[abs(repeats[:, None] - found).min(axis=1) > _GAP_M])
    return found


def _histogram(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    return np.histogram(values, round(2 * REACH_M / _BIN_M), (-REACH_M, REACH_M), weights=weights)[0].astype(float)


def _peaks(values: np.ndarray) -> np.ndarray:
    return np.flatnonzero((values == maximum_filter1d(values, 2 * round(_GAP_M / _BIN_M) + 1)) & (values > 0))
