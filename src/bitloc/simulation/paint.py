"""Markings on a world's surfaces, and the flaws of a sensor's intensity that could be mistaken for them."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

_TABLE = 4099


@dataclass(frozen=True)
class Paint:
    cover: float = 0.2
    """The share of all surfaces under patches, lighter or darker, that never repeat."""
    size: float = 0.7
    """Of a patch, metres."""
    stains: float = 0.0
    """The deviation of a smooth change of shade, over one to four metres."""
    stripe_spacing: float | None = None
    """Of bright bands across x."""
    lines: bool = False
    """Bright lines along x, which show nothing of motion along it."""
    ring_gain: float = 0.15
    falloff: float = 1.0
    """The power of the range by which returns fade."""
    speckle: float = 0.04
    dirt: float = 0.0
    """How much smears on the sensor's window dim the rays behind them."""

    def gains(self, places: np.ndarray, rays: np.ndarray, seed: int, rng: np.random.Generator) -> np.ndarray:
        """For returns at those places in the world, given as points in the sensor's frame too."""
        fixed = np.random.default_rng([seed, 11])
        gain = np.exp(rng.normal(0, self.speckle, len(places)))
        for scale in (0.7, 1.6):  # two askew grids of blocks, so that no pitch stands out
            axes = Rotation.from_quat(fixed.normal(size=4)).as_matrix() / (scale * self.size)
            shades = np.where(fixed.random(_TABLE) < self.cover / 2, fixed.choice([0.35, 0.55, 1.7, 2.4], _TABLE), 1.0)
            gain *= shades[np.floor(places @ axes).astype(np.int64) @ (73856093, 19349663, 83492791) % _TABLE]
        if self.stains:
            waves = np.random.default_rng([seed, 13]).normal(0, 2.0, (3, 16))
            gain *= np.exp(self.stains * np.sin(places @ waves + waves[0] * 50).sum(axis=1) / 8**0.5)
        if self.stripe_spacing:
            gain *= np.where(places[:, 0] % self.stripe_spacing < 0.3, 2.2, 1.0)
        if self.lines:
            gain *= np.where((places[:, 1] + 0.8 * places[:, 2]) % 1.7 < 0.15, 2.5, 1.0)
        ranges = np.linalg.norm(rays, axis=1)
        rings = np.round(np.degrees(np.arcsin(rays[:, 2] / ranges)) * 20 + 0.123).astype(int)
        smears = np.sin(np.arctan2(rays[:, 1], rays[:, 0]) * 7 + fixed.uniform(0, 6)) > 0.8
        gain *= np.exp(fixed.normal(0, self.ring_gain, _TABLE)[rings]) * (1 - self.dirt * smears)
        return gain * (3 / np.maximum(ranges, 3)) ** self.falloff
