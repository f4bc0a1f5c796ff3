"""What a site knows of the sensor that mapped it, and how that turns a raw scan into a levelled view."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bitloc.geometry.planes import find_up
from bitloc.geometry.poses import levelling_rotation, make_pose
from bitloc.geometry.scan import Scan
from bitloc.geometry.sweep import Sweep
from bitloc.geometry.voxels import thin

VIEW_POINTS = 4096
_LOOK_AT = 24_000  # a denser scan adds next to nothing to a view


@dataclass(frozen=True, eq=False)
class View:
    """An even sample of a scan, turned so that z is up. Any prefix of it is an even sample too."""

    points: np.ndarray
    times: np.ndarray | None
    R_level_sensor: np.ndarray
    height: float
    """Of the sensor above the ground in view, or the usual one."""
    lift: float = 0.0
    """How far above the site's places the sensor is, where the site serves any height."""
    earlier: tuple["View", ...] = ()
    """The other frames of its window, for a network that takes one."""
    notes: dict[str, np.ndarray] = field(default_factory=dict)
    """What such a network has worked out for it already."""

    @property
    def T_level_sensor(self) -> np.ndarray:
        return make_pose(self.R_level_sensor, np.zeros(3))

    def lifted(self, poses: np.ndarray, way: int = 1) -> np.ndarray:
        """Poses of the site's places as poses of this view or, the other `way`, the reverse."""
        return poses @ make_pose(np.eye(3), np.array([0, 0, way * self.lift])) if self.lift else poses


@dataclass(frozen=True)
class SensorProfile:
    up: tuple[float, float, float]
    """The usual up direction, in the sensor's axes."""
    height: float
    """The usual height above the ground."""
    max_tilt_deg: float
    """How far from `up` the ground is looked for."""
    azimuth_deg: float
    """The horizontal field of view."""
    elevation_deg: tuple[float, float]
    min_range: float
    max_range: float
    scale: float
    """The typical range of a return. Every length that should follow the size of the surroundings comes from it."""
    sweep: tuple[float, float, float, float] | None
    """The fields of a `Sweep`, when the mapping scans were bent by motion and it tells their times."""
    height_spread: float = 0.0
    """How far either side of `height` the sensor may be, when the site was not told."""

    def __str__(self) -> str:
        lean = math.degrees(math.acos(max(-1.0, min(1.0, self.up[2]))))
        mounting = "upright" if lean < 5 else "upside down" if lean > 175 else f"{lean:.0f} deg from upright"
        low, high = self.elevation_deg
        spread = self.height_spread
        heights = f"{self.height - spread:.1f} to {self.height + spread:.1f}" if spread else f"{self.height:.2f}"
        return (
            f"Sensor: {self.azimuth_deg:.0f} deg wide, {low:+.0f} to {high:+.0f} deg high, "
            f"used from {self.min_range:.1f} to {self.max_range:.0f} m; "
            f"mounted {mounting}, {heights} m above the ground."
        )

    @property
    def all_round(self) -> bool:
        return self.azimuth_deg >= 240

    @property
    def spacing(self) -> float:
        """Between the points of a view."""
        return self.scale / 36

    @cached_property
    def R_mount_sensor(self) -> np.ndarray:
        return levelling_rotation(np.array(self.up))

    def view(self, scan: Scan, level: bool = True) -> View:
        """Thin a scan and level it on the ground that it sees or, without `level`, only undo the mounting."""
        kept = thin(scan.points, self.spacing, self.min_range, self.max_range, _LOOK_AT)[:VIEW_POINTS]
        points, rotation, height = scan.points.take(kept, axis=0), self.R_mount_sensor, None
        if level:
            up, height = find_up(points @ rotation.T, math.radians(self.max_tilt_deg), ground_band(self.scale))
            rotation = levelling_rotation(up) @ rotation
        times = None if scan.times is None else scan.times[kept]
        if times is None and self.sweep:
            times = Sweep(*self.sweep).times(points)
        height = self.height if height is None else height
        lift = min(max(height - self.height, -self.height_spread), self.height_spread)
        return View(points @ rotation.T, times, rotation, height, lift)


def ground_band(scale: float) -> float:
    """How far ground may stray from its plane."""
    return 0.05 + scale / 100
