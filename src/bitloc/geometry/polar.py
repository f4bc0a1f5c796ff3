"""The network's input: a cylindrical range image whose pixels hold one bit for each ring of range."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitloc.jit import inline, kernel

COLUMNS = 64
BANDS = 8
RINGS = 32
_STEPS = 1024


@dataclass(frozen=True)
class PolarGrid:
    """Columns divide the azimuth, bands the height above the ground, and rings the horizontal range."""

    ring_edges: tuple[float, ...]
    """RINGS + 1 rising ranges in metres; points outside them are left out."""
    band_edges: tuple[float, ...]
    """BANDS - 1 rising heights in metres; the outer bands are open."""
    sector: tuple[int, int] = (0, COLUMNS)
    """The first column that the sensor sees, and how many."""

    @cached_property
    def columns(self) -> np.ndarray:
        return (self.sector[0] + np.arange(self.sector[1])) % COLUMNS

    @cached_property
    def tables(self) -> tuple[np.ndarray, float, np.ndarray, float, float]:
        """Look-up tables for `project`: each range step's ring bits, and each height step's band."""
        ring_step = self.ring_edges[-1] / (_STEPS - 1)
        ring = np.searchsorted(self.ring_edges, (np.arange(_STEPS) + 0.5) * ring_step) - 1
        # A point sets its ring's bit and the next, so that a small move changes the image only in part.
        bits = np.where((ring >= 0) & (ring < RINGS), 3 << ring.clip(0, RINGS - 1), 0).astype(np.uint32)
        band_step = (self.band_edges[-1] - self.band_edges[0]) / (_STEPS - 2)
        floor = self.band_edges[0] - band_step
        band = np.searchsorted(self.band_edges, floor + (np.arange(_STEPS) + 0.5) * band_step).astype(np.uint8)
        return bits, 1 / ring_step, band, floor, 1 / band_step

    def image(self, points: np.ndarray, height: float) -> np.ndarray:
        """(columns, BANDS) uint32 for levelled points seen from `height` above the ground."""
        image = np.zeros((COLUMNS, BANDS), np.uint32)
        x, y, z = np.ascontiguousarray(points.T, np.float32)
        project(x, y, z, height, self.tables, image)
        return image.take(self.columns, axis=0)


@inline
def _column(x: np.float32, y: np.float32) -> np.float32:
    """The azimuth in columns, by a polynomial arctangent (good to 0.04°) that vectorizes."""
    ratio = min(abs(x), abs(y)) / max(abs(x), abs(y), np.float32(1e-9))
    square = ratio * ratio
    angle = ratio * (np.float32(0.995354) + square * (np.float32(-0.288679) + square * np.float32(0.079331)))
    angle = np.float32(math.pi / 2) - angle if abs(y) > abs(x) else angle
    angle = np.float32(math.pi) - angle if x < 0 else angle
    angle = np.float32(2 * math.pi) - angle if y < 0 else angle
    return angle * np.float32(COLUMNS / (2 * math.pi))


@inline
def pixel_code(
    x: np.float32, y: np.float32, z: np.float32, lift: float, per_range: float, per_height: float
) -> np.int32:
    """A point's column, height step and range step, ten bits each. `lift` is the sensor's height above the floor."""
    last = np.float32(_STEPS - 1)
    reach = min(np.float32(math.sqrt(x * x + y * y)) * np.float32(per_range), last)
    level = min(max((z + np.float32(lift)) * np.float32(per_height), np.float32(0)), last)
    return (np.int32(_column(x, y)) & (COLUMNS - 1)) << 20 | np.int32(level) << 10 | np.int32(reach)


@inline
def pixel_of(code: np.int32, ring_bits: np.ndarray, bands: np.ndarray) -> tuple[np.uint32, np.uint8, np.uint32]:
    """The column, the band and the bits to set there."""
    return np.uint32(code >> 20), bands[code >> 10 & 1023], ring_bits[code & 1023]


@kernel
def project(x: np.ndarray, y: np.ndarray, z: np.ndarray, height: float, tables: tuple, image: np.ndarray) -> None:
    """Set each point's bits in the image. The coordinates are float32."""
    ring_bits, per_range, bands, floor, per_height = tables
    codes = np.empty(len(x), np.int32)
    for i in range(len(x)):  # arithmetic first, so that this loop runs in vectors
        codes[i] = pixel_code(x[i], y[i], z[i], height - floor, per_range, per_height)
    for code in codes:
        column, band, bits = pixel_of(code, ring_bits, bands)
        image[column, band] |= bits
