"""Where a site will leave a scan ambiguous or degenerate, foreseen from the map alone."""

from dataclasses import dataclass, replace

import numpy as np

from bitloc.geometry.poses import transform
from bitloc.geometry.scan import Scan
from bitloc.jit import thread_map
from bitloc.registration.diagnosis import WeakDirection
from bitloc.registration.rays import render
from bitloc.site.finder import Finder
from bitloc.site.site import Site
from bitloc.tracking.sighting import settle

CLOSE_TWIN = 0.6
"""A look-alike that reaches this share of the usual fit is one that `site.verdict` takes care over as a twin."""
_MOST_VIEWS, _RAYS, _RANGE_NOISE = 1500, 5000, 0.02


@dataclass(frozen=True, eq=False)
class Outlook:
    """At views spread over the site, in the order of mapping. Everything is in the map's frame."""

    positions: np.ndarray
    twins: np.ndarray
    """(N, 3) where each view fitted best, other than in its own place."""
    twin_fits: np.ndarray
    """As shares of the fit that a true pose usually has."""
    ambiguous: np.ndarray
    weak: list[tuple[WeakDirection, ...]]


def outlook(site: Site) -> Outlook:
    """The look-alikes are those that the build found. The weak directions are of views rendered from the map."""
    calibration, T_map_local = site.finder.calibration, site.T_map_local
    chosen = slice(None, None, len(calibration.poses) // _MOST_VIEWS + 1)
    poses, fits = calibration.poses[chosen], calibration.impostor_fits[chosen]
    weak = thread_map(lambda number: _weak_at(site.finder, poses[number], number), range(len(poses)))
    return Outlook(
        transform(T_map_local, poses[:, :3, 3]),
        transform(T_map_local, calibration.impostors[chosen, :3, 3]),
        fits / max(calibration.usual_fit, 1e-3),
        fits > CLOSE_TWIN * calibration.usual_fit,
        [tuple(direction.in_frame(T_map_local) for direction in each) for each in weak],
    )


def _weak_at(finder: Finder, T_local_level: np.ndarray, seed: int) -> tuple[WeakDirection, ...]:
    """A narrow sensor is taken to look along its own x axis."""
    sensor, rng = finder.sensor, np.random.default_rng(seed)
    azimuth = np.radians(sensor.azimuth_deg) * np.linspace(-0.5, 0.5, _RAYS)
    elevation = np.radians(rng.uniform(*sensor.elevation_deg, _RAYS))
    rays = np.column_stack(
        [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)]
    )
    turned = rays @ T_local_level[:3, :3].T
    origin, reach = T_local_level[:3, 3].copy(), np.full(_RAYS, sensor.max_range)
    ranges = render(finder.surfaces.fine.grid, origin, turned, rng.random(_RAYS), reach)
    with np.errstate(invalid="ignore"):
        scan = Scan(rays @ sensor.R_mount_sensor * (ranges + rng.normal(0, _RANGE_NOISE, _RAYS))[:, None])
    view = replace(sensor, sweep=None).view(scan, level=False)
    return settle(finder.matcher(view), T_local_level, T_local_level, np.zeros(0)).weak()
