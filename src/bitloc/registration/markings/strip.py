"""A scan's walls, unwrapped into an image in which motion along the tunnel is a pure shift.

Much of what a scan's intensity shows travels with the sensor: the fall with range and incidence, each ring's gain, and
the places where rings cross a line that runs along the tunnel. All of it would vote for no motion, so is taken out.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeGuard

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter

from bitloc.geometry.poses import invert, make_pose, transform
from bitloc.geometry.scan import Scan
from bitloc.geometry.voxels import thin
from bitloc.jit import kernel
from bitloc.registration.diagnosis import are_shifts
from bitloc.registration.filters import filtered, gaussian
from bitloc.registration.pair.repeats import unroll
from bitloc.registration.steps import moved, rotated, screw_step

PIXEL_M, COLUMNS, ROWS, PADDED = 0.05, 480, 240, 768
_CONTRAST = 0.08  # the least change in log intensity that is a marking
_REACH_M, _POINTS = 15.0, 24_000
_FINE = 3  # sectors in a row
_LINE = (0.2, 0.5)  # steps in log intensity, from sector to sector, that may be and surely are a line along the tunnel
_RING_RAD, _TREND = np.radians(0.1), 35
_LEAST_POINTS, _LEAST_MARKED = 500, 40


class Section(NamedTuple):
    """A cut across the tunnel."""

    pose: np.ndarray
    """Its x axis points along the tunnel."""
    spin: np.ndarray
    """In its own axes: the turn for each metre along."""

    @classmethod
    def at(cls, position: np.ndarray, twist: np.ndarray, like: "Section | None" = None) -> "Section":
        """For a twist of unit speed at that position. With `like`, it faces the same way and has the same way up."""
        twist = twist if like is None or twist[:3] @ like.pose[:3, 0] > 0 else -twist
        up = np.eye(3)[abs(twist[:3]).argmin()] if like is None else like.pose[:3, 2]
        left = np.cross(up, twist[:3]) / np.linalg.norm(np.cross(up, twist[:3]))
        axes = np.column_stack([twist[:3], left, np.cross(twist[:3], left)])
        return cls(make_pose(axes, position), twist[3:] @ axes)

    @property
    def twist(self) -> np.ndarray:
        return rotated(self.pose, np.append((1.0, 0, 0), self.spin))

    def unrolled(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return unroll(transform(invert(self.pose), points), np.append((1.0, 0, 0), self.spin))

    def distance_to(self, position: np.ndarray) -> float:
        return float(self.unrolled(position[None])[0][0])

    def slid(self, metres: float) -> "Section":
        return self._replace(pose=moved(self.pose, screw_step(metres * self.twist)))

    def slide(self, metres: float) -> np.ndarray:
        """The transform that moves anything so far along the tunnel."""
        return self.slid(metres).pose @ invert(self.pose)


def lone_shift(slides: np.ndarray) -> int | None:
    """Which of the weak twists runs along the tunnel. On open ground there are two, and no walls to read."""
    (shifts,) = np.nonzero(are_shifts(slides))
    return int(shifts[0]) if len(shifts) == 1 and len(slides) <= 2 else None


def has_intensity(scan: object) -> TypeGuard[Scan]:
    """Many files fill the field with one value."""
    if not isinstance(scan, Scan) or scan.intensity is None or len(scan) < _LEAST_POINTS:
        return False
    return bool((scan.intensity[::37] != scan.intensity[0]).any())


def near(scan: Scan, centre: np.ndarray) -> Scan:
    """The returns within reach of a strip there, and no more of them than it has use for."""
    assert scan.intensity is not None
    offsets = scan.points - centre
    kept = np.flatnonzero((np.einsum("ij,ij->i", offsets, offsets) < _REACH_M**2) & np.isfinite(scan.intensity))
    if len(kept) > _POINTS:
        kept = kept[np.sort(thin(offsets.take(kept, axis=0), PIXEL_M, 0.0, np.inf, 3 * _POINTS)[:_POINTS])]
    times = None if scan.times is None else scan.times[kept]
    return Scan.of_valid(scan.points.take(kept, axis=0), scan.intensity[kept], times, scan.stamp)


class Returns(NamedTuple):
    """Those on the walls."""

    indices: np.ndarray
    rows: np.ndarray
    shade: np.ndarray
    """Log intensity, less all that is not paint."""
    noise: np.ndarray


@dataclass(frozen=True, eq=False)
class Strip:
    scan: Scan
    """In the sensor's frame, where its rings are level."""
    along: np.ndarray
    across: np.ndarray
    """Each point's distance from the section along the tunnel, and (N, 3) its place in that section."""

    @cached_property
    def radii(self) -> np.ndarray:
        return np.sqrt(np.square(self.across[:, 1]) + np.square(self.across[:, 2])) + 1e-3

    @cached_property
    def returns(self) -> Returns:
        assert self.scan.intensity is not None
        y, z, radii = self.across[:, 1], self.across[:, 2], self.radii
        sectors = ((np.arctan2(z, y) + np.pi) * (ROWS * _FINE / 6.2832)).astype(np.intp)
        kept = np.flatnonzero(abs(self.along) < (COLUMNS / 2 - 1) * PIXEL_M)
        kept = kept[_on_walls(sectors[kept], radii[kept], self.along[kept])]
        if len(kept) < _LEAST_POINTS:
            return Returns(kept[:0], kept[:0], np.zeros(0), np.zeros(0))
        sectors, brightness = sectors[kept], self.scan.intensity[kept].astype(float)
        brightness -= min(brightness.min(), 0.0)
        logs = np.log(brightness / (brightness.mean() + 1e-30) + 0.1)
        slant, rings = abs(self.along[kept]) / radii[kept], self._rings[kept]
        shade, rows, by_row = logs.copy(), sectors // _FINE, np.zeros(ROWS)
        terms = np.array([term - _means(rows, term)[rows] for term in fading_terms(self.along[kept], radii[kept])])
        fading = np.linalg.pinv(terms @ terms.T, hermitian=True)
        for _ in range(2):
            by_row += (means := _means(rows, shade, ROWS))
            shade -= means[rows]
            shade -= fading @ (terms @ shade) @ terms
            shade -= _means(rings, shade, doubt=8)[rings]
        # The sweep's roll and the axis are known to a degree or less, so a line strays, and the more the further off.
        clear = _from_lines(sectors, shade + by_row[rows])[sectors] > 3 + slant
        # Dim returns are noisier. Steps from one to the next show by how much, and edges are too rare to matter.
        levels = (4 * (logs - shade + 3).clip(0)).astype(np.intp)
        noise = 1.33 * np.exp(_means(levels, np.log(abs(np.diff(shade, prepend=0)) + 0.002)))[levels]
        return Returns(kept[clear], rows[clear], shade[clear], noise[clear])

    @cached_property
    def _rings(self) -> np.ndarray:
        x, y, z = self.scan.points.T
        return (np.arctan2(z, np.sqrt(x * x + y * y)) / _RING_RAD + 900.37).astype(np.intp)

    @cached_property
    def _planes(self) -> np.ndarray:
        """The weight of the returns around each pixel, then their mean shade and noise. The wide blur fills the gaps
        between rings, and is drowned out wherever there is a return."""
        planes = self._binned(self.returns.shade, self.returns.noise)
        planes = filtered(planes, gaussian(0.6), gaussian(0.7)) + filtered(planes, 0.1 * gaussian(1.4), gaussian(2.0))
        planes[1:] /= planes[0] + np.float32(1e-6)
        return planes

    @cached_property
    def known(self) -> np.ndarray:
        return self._planes[0] > 0.003

    @property
    def shade(self) -> np.ndarray:
        return self._planes[1]

    @cached_property
    def image(self) -> np.ndarray:
        """(ROWS, COLUMNS): the shade less its trend, and zero where it is not `known`."""
        return _less_trend(self.shade, self.known)

    @cached_property
    def marks(self) -> np.ndarray:
        """The image in units of the least that counts as a marking there, with all less than that faded out, so that
        one small sign is not lost on a large blank wall."""
        weight, _, noise = self._planes
        marks = self.image / np.maximum(_CONTRAST, 2.5 * noise / np.sqrt(1 + 4 * weight))
        strength = np.square(np.square(marks))
        return marks.clip(-3, 3) * strength / (1 + strength)

    @property
    def trust(self) -> np.ndarray:
        """The inverse of each pixel's variance."""
        weight, _, noise = self._planes
        return self.known * weight / (np.square(noise) + weight * np.float32(_CONTRAST / 4) ** 2 + np.float32(1e-6))

    @cached_property
    def is_marked(self) -> bool:
        return int(np.count_nonzero(abs(self.marks) > 1)) >= _LEAST_MARKED

    @cached_property
    def spectra(self) -> np.ndarray:
        """Along each row: of the marks, of their squares, and of where the image is known."""
        return fft.rfft(np.array([self.marks, np.square(self.marks), self.known], np.float32), PADDED)

    @cached_property
    def is_surely_painted(self) -> bool:
        """Whether one scan alone shows that its marks are on the walls, as it must if it seems not to have moved.

        Range and incidence act alike ahead and behind. Noise and ring gains do not carry over from one ring to the
        next. Dirt on the window dims a whole column of rays. What is left after those three is paint.
        """
        kept, _, shade, noise = self.returns
        if np.count_nonzero(np.bincount(self._rings)) > 0.6 * np.ptp(self._rings):  # its rings could not be told apart
            return False
        x, y, _ = self.scan.points[kept].T
        columns = (np.degrees(np.arctan2(y, x)) + 180).astype(np.intp)
        planes = self._binned(shade - _means(columns, shade)[columns], noise)
        weight, *sums = filtered(planes, np.ones(1, np.float32), gaussian(2.0))
        (image, spread), known = sums / (weight + np.float32(1e-6)), weight > 0.05
        image = _less_trend(image, known)
        odd = np.where(known & known[:, ::-1], image - image[:, ::-1], 0)
        marked = np.sign(odd) * (abs(odd) > 2 * np.maximum(_CONTRAST, spread))
        votes = marked[2:] * marked[:-2]
        return bool(votes.sum() > max(4 * _LEAST_MARKED, 0.5 * abs(votes).sum()))

    def _binned(self, *values: np.ndarray) -> np.ndarray:
        columns = self.along[self.returns.indices] / PIXEL_M + (COLUMNS - 1) / 2
        return _splat(self.returns.rows, columns, np.array(values))


def fading_terms(along: np.ndarray, radii: np.ndarray) -> list[np.ndarray]:
    """Of log intensity, with range and incidence. They are few and smooth: a freer curve would take in more paint."""
    grazing = np.log1p(np.square(along / radii)) / 2
    far = grazing + np.log(radii)
    knots = np.quantile(far[::16], (0.2, 0.45, 0.7, 0.9))
    return [grazing, grazing * grazing, *(np.maximum(far, knot) for knot in knots)]


@kernel
def _splat(rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The weights, then each value's sums, with every return shared between the two columns beside it."""
    planes = np.zeros((1 + len(values), ROWS, COLUMNS), np.float32)
    for p in range(len(rows)):
        left = int(columns[p])
        for c in range(len(planes)):
            value = values[c - 1, p] if c else 1.0
            planes[c, rows[p], left] += value * (left + 1 - columns[p])
            planes[c, rows[p], left + 1] += value * (columns[p] - left)
    return planes


def _means(groups: np.ndarray, values: np.ndarray, count: int = 0, doubt: float = 1e-9) -> np.ndarray:
    """As if each group also held `doubt` zeros."""
    return np.bincount(groups, values, count) / (np.bincount(groups, minlength=count) + doubt)


def _on_walls(sectors: np.ndarray, radii: np.ndarray, along: np.ndarray) -> np.ndarray:
    """The wall is the furthest surface in each sector. Whatever stands before it may be moving, and where it touches
    the floor it cannot be told from that, so its surroundings go too."""
    beyond = radii >= 0.99 * _means(sectors, radii)[sectors]
    wall = _means(sectors[beyond], radii[beyond], ROWS * _FINE)[sectors]
    gap, shape = (wall - radii) / (0.1 + 0.06 * wall), (ROWS // 3, COLUMNS // 12)
    blocks = sectors // (3 * _FINE) * shape[1] + (along / (12 * PIXEL_M) + shape[1] / 2).astype(np.intp)
    before = np.bincount(blocks[gap > 1.5], minlength=shape[0] * shape[1]).reshape(shape) >= 4
    return (abs(gap) < 1) & ~maximum_filter(before, 3).ravel()[blocks]


def _from_lines(sectors: np.ndarray, shade: np.ndarray) -> np.ndarray:
    """How many sectors each is from a corner, a cable or a painted line, which rings would sample into a pattern."""
    counts, every = np.bincount(sectors), np.arange(ROWS * _FINE)
    seen, ranked = np.flatnonzero(counts), np.sort(100 * sectors + shade.clip(-40, 40))
    # A line covers most of its sector's length. A row of signs, which would raise the mean as much, does not.
    profiles = ranked[(np.cumsum(counts) - np.outer((0.35, 0.65), counts)).astype(np.intp)[:, seen]] - 100 * seen
    steps = abs(np.roll(profiles, 1, 1) - np.roll(profiles, -1, 1)).max(axis=0)
    # Where the walls are covered in markings, the profile is rough too, and no one line could outvote them.
    lines = seen[steps > np.clip(5 * np.median(steps), *_LINE)]
    return abs((every[:, None] - lines + len(every) // 2) % len(every) - len(every) // 2).min(
        axis=1, initial=len(every)
    )


@kernel
def _less_trend(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each known pixel less the mean of those within `_TREND` of it along its row."""
    result = np.zeros((ROWS, COLUMNS), np.float32)
    for row in range(ROWS):
        total = count = 0.0
        for column in range(-_TREND, COLUMNS):
            if column + _TREND < COLUMNS and known[row, column + _TREND]:
                total, count = total + image[row, column + _TREND], count + 1
            if column > _TREND and known[row, column - _TREND - 1]:
                total, count = total - image[row, column - _TREND - 1], count - 1
            if column >= 0 and known[row, column]:
                result[row, column] = image[row, column] - total / count
    return result
