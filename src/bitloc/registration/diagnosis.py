"""Which directions a set of matches cannot see.

Noisy normals always offer some information, so no eigenvalue is ever zero, and a long room has a poor ratio of
eigenvalues while being well constrained. Each direction's information is therefore held against what the noise of
the normals would give alone. Translations are tested first, then rotations with the seen translations free to follow.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bitloc.geometry import small
from bitloc.geometry.planes import scatter
from bitloc.geometry.small import IDENTITY, ZERO, Matrix, Vector, block_at, product, summed, times, transposed
from bitloc.jit import inline, kernel
from bitloc.registration.equations import LEVER, PATCH, PATCHES, TILT
from bitloc.registration.solver import NOTHING_HELD

SEEN = 8.0
"""The least ratio of information to noise at which a direction counts as seen. Pure noise gives about 1."""
FIRM = 2.5 * SEEN
"""Below this a direction may rest on foliage and edges alone, and deserves a closer look."""
SLENDER = 0.04
"""A translation with a smaller share of the information rests on a few things, which may repeat."""
LEAST_TILT = 0.01**2
_TRIMMED = 5  # a plane fitted across two surfaces faces nowhere real, so no direction may rest on this few
FAR_AXIS_M = 8.0  # a turn about an axis further off, as along a curved tunnel, is held by its path, not its angle
_STRAIGHT_M = 100.0  # a curve of a larger radius is reported by its direction, which is known far better than its axis


@dataclass(frozen=True, eq=False)
class WeakDirection:
    kind: str
    """"translation" or "rotation"."""
    axis: np.ndarray
    """A unit vector in the target's or the map's frame."""
    strength: float
    """From 0 (seen) to 1 (unseen)."""
    point: np.ndarray | None = None
    """Of a rotation: the point of its axis nearest the sensor."""
    pitch: float = 0.0
    """Of a rotation: the metres along its axis that go with a radian, as on a spiral ramp."""
    repeats: bool = False
    """Whether it is seen, but only up to repeated structure."""

    def in_frame(self, T_new_old: np.ndarray) -> "WeakDirection":
        axis = T_new_old[:3, :3] @ self.axis
        point = None if self.point is None else T_new_old[:3, :3] @ self.point + T_new_old[:3, 3]
        return replace(self, axis=axis * np.sign(axis[abs(axis).argmax()]), point=point)


class Diagnosis(NamedTuple):
    twists: np.ndarray
    """(6, 6): three unit translations, then three unit rotations, each with the translation that it brings."""
    ratios: np.ndarray
    """Each twist's information over that of noise."""
    held: np.ndarray
    """(6, 6): projects a step onto the components that stay at the prior."""

    @property
    def weak_twists(self) -> np.ndarray:
        return self.twists[self.ratios < SEEN]

    def weak(self, position: np.ndarray) -> tuple[WeakDirection, ...]:
        """For a sensor at `position`."""
        found = []
        for n in np.flatnonzero(self.ratios < SEEN):
            shift, turn, strength = (
                self.twists[n, :3],
                self.twists[n, 3:],
                float(1 / (1 + (self.ratios[n] / SEEN) ** 2)),
            )
            if n < 3 or shift @ shift > _STRAIGHT_M**2:
                found.append(WeakDirection("translation", shift / np.linalg.norm(shift), strength))
            else:
                point = position + np.cross(turn, shift)
                found.append(WeakDirection("rotation", turn, strength, point, float(turn @ shift)))
        return tuple(found)


@kernel
def diagnose_matches(matches: np.ndarray, rows: np.ndarray, system: np.ndarray, most_tilt: float) -> tuple:
    """The fields of a `Diagnosis`, from what `normal_equations` left. No normal is noisier than `most_tilt`."""
    twists, ratios, held = np.zeros((6, 6)), np.empty(6), np.zeros((6, 6))
    noise, centre, spread = _noise(matches, rows, most_tilt)
    tt, tr, rr = block_at(system, 0, 0), block_at(system, 0, 3), block_at(system, 3, 3)
    values, axes = small.eigen(tt)
    for n in range(3):
        small.put_row(twists, n, 0, axes[n])
        ratios[n] = max(values[n], 0.0) / noise * _untrimmed_share(matches, rows, twists[n])

    # The translation that best makes up for each rotation, among those that are seen.
    give = (
        -1 / values[0] if ratios[0] >= SEEN else 0.0,
        -1 / values[1] if ratios[1] >= SEEN else 0.0,
        -1 / values[2] if ratios[2] >= SEEN else 0.0,
    )
    follow = product(small.from_eigen(give, axes), tr)
    schur = summed(rr, product(transposed(tr), follow), 1.0)
    # Noise resists a twist by the mean squared speed of the points: that of their centre, and that about it.
    x, y, z = centre
    at_centre = summed(follow, ((0.0, z, -y), (-z, 0.0, x), (y, -x, 0.0)), 1.0)
    inertia = summed(product(transposed(at_centre), at_centre), spread, -1.0)
    values, axes = small.eigen(summed(inertia, IDENTITY, spread[0][0] + spread[1][1] + spread[2][2] + 1e-4))
    whiten = small.from_eigen((values[0] ** -0.5, values[1] ** -0.5, values[2] ** -0.5), axes)
    values, axes = small.eigen(product(whiten, product(schur, whiten)))
    for n in range(3):
        _put_rotation(twists, 3 + n, times(whiten, axes[n]), follow)
        ratios[3 + n] = max(values[n], 0.0) / noise * _untrimmed_share(matches, rows, twists[3 + n])

    held_t = held_r = reported = NOTHING_HELD
    for n in range(6):
        if ratios[n] < SEEN:
            if n >= 3:
                reported, turn = _widened(reported, small.row_at(twists, n, 3))
                _put_rotation(twists, n, turn, follow)
            shift = small.row_at(twists, n, 0)
            if n < 3 or small.dot(shift, shift) > FAR_AXIS_M**2:
                held_t = _widened(held_t, shift)[0]
            else:
                held_r = _widened(held_r, small.row_at(twists, n, 3))[0]
    for n in range(3):
        small.put_row(held, n, 0, held_t[n])
        small.put_row(held, 3 + n, 3, held_r[n])
    return twists, ratios, held


@inline
def _put_rotation(twists: np.ndarray, n: int, turn: Vector, follow: Matrix) -> None:
    small.put_row(twists, n, 0, times(follow, small.unit(turn)))
    small.put_row(twists, n, 3, small.unit(turn))


@inline
def _widened(projector: Matrix, direction: Vector) -> tuple[Matrix, Vector]:
    """A projector onto one more direction, and the part of that direction which is new to it."""
    new = small.plus(small.unit(direction), times(projector, small.unit(direction)), -1.0)
    new = small.unit(new) if small.dot(new, new) > 1e-12 else ZERO
    return summed(
        projector, (small.scaled(new, new[0]), small.scaled(new, new[1]), small.scaled(new, new[2])), 1.0
    ), new


@kernel
def _noise(matches: np.ndarray, rows: np.ndarray, most_tilt: float) -> tuple[float, Vector, Matrix]:
    """The information that noise gives any translation, and the mean and covariance of the levers that it acts at."""
    total, x, y, z, xx, xy, xz, yy, yz, zz = 1e-12, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    for p in range(matches.shape[1]):
        weight = (rows[0, p] ** 2 + rows[1, p] ** 2 + rows[2, p] ** 2) * (min(matches[TILT, p], most_tilt) + LEAST_TILT)
        u, v, w = matches[LEVER, p], matches[LEVER + 1, p], matches[LEVER + 2, p]
        total, x, y, z = total + weight, x + weight * u, y + weight * v, z + weight * w
        xx, xy, xz = xx + weight * u * u, xy + weight * u * v, xz + weight * u * w
        yy, yz, zz = yy + weight * v * v, yz + weight * v * w, zz + weight * w * w
    centre, spread = scatter((total, x, y, z, xx, xy, xz, yy, yz, zz))
    return total, centre, spread


@kernel
def _untrimmed_share(matches: np.ndarray, rows: np.ndarray, twist: np.ndarray) -> float:
    """The share of the information along a twist that is left without the few patches that give the most."""
    f32, count = np.float32, matches.shape[1]
    terms, by_patch, total = np.zeros(count, f32), np.zeros(PATCHES, f32), f32(1e-30)
    for i in range(6):
        for p in range(count):
            terms[p] += rows[i, p] * f32(twist[i])
    for p in range(count):
        by_patch[np.uint32(np.int32(matches[PATCH, p]))] += terms[p] * terms[p]
    for patch in range(PATCHES):
        total += by_patch[patch]
    largest = np.zeros(_TRIMMED, f32)
    for term in by_patch:
        if term > largest[-1]:
            for rank in range(_TRIMMED):
                largest[rank], term = max(largest[rank], term), min(largest[rank], term)
    left = total
    for term in largest:
        left -= term
    return max(float(left / total), 0.0)


def are_shifts(twists: np.ndarray) -> np.ndarray:
    """Which twists move the sensor along a straight or gently curved path, rather than turning it."""
    return np.linalg.norm(twists[:, :3], axis=1) > FAR_AXIS_M * np.linalg.norm(twists[:, 3:], axis=1)


def schur_complements(information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The information on translation with rotation free, and the reverse. They are for reports, and flag nothing."""
    tt, tr, rr = information[:3, :3], information[:3, 3:], information[3:, 3:]
    inverse_t, inverse_r = (np.linalg.pinv(block, 1e-6, hermitian=True) for block in (tt, rr))
    return tt - tr @ inverse_r @ tr.T, rr - tr.T @ inverse_t @ tr
