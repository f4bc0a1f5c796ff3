"""Running the kernels that finding a scan needs, so that the first real one is as quick as the rest."""

import numpy as np

from bitloc.geometry.scan import Scan
from bitloc.registration.rays import render
from bitloc.registration.terrain.ground import made_up_scan
from bitloc.site.finder import Finder
from bitloc.site.region import Region


def warm_up(finder: Finder) -> None:
    """With a view of the map itself, which is found; with noise, which is not; and on open ground with hills."""
    (seen, pose), sensor = view_of_map(finder, 1000), finder.sensor
    others = [np.random.default_rng(0).normal(0, sensor.scale / 2, (300, 3))]
    others += [made_up_scan()] if finder.terrain else []
    for cloud in (seen, *(other @ sensor.R_mount_sensor for other in others)):
        finder.locate(Scan(cloud), Region(pose[:3, 3].copy(), np.eye(3), 1.0))


def view_of_map(finder: Finder, count: int) -> tuple[np.ndarray, np.ndarray]:
    """What so many rays meet from a mapped pose, in the sensor's frame, and that T_local_sensor."""
    sensor, pose, rng = finder.sensor, finder.calibration.poses[0].copy(), np.random.default_rng(0)
    pose[:3, :3], rays = pose[:3, :3] @ sensor.R_mount_sensor, rng.normal(0, (1, 1, 0.3), (count, 3))
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    reach = np.full(count, sensor.max_range)
    ranges = render(finder.surfaces.fine.grid, pose[:3, 3].copy(), rays, rng.random(count), reach)
    met = np.isfinite(ranges)
    return (rays[met] * ranges[met, None]) @ pose[:3, :3], pose
