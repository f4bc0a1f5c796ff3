"""Running the kernels that finding a scan needs, so that the first real one is as quick as the rest."""

import numpy as np

from bitloc.geometry.scan import Scan
from bitloc.registration.rays import render
from bitloc.registration.terrain.ground import made_up_scan
from bitloc.site.finder import Finder
from bitloc.site.region import Region

_RAYS = 1000


def warm_up(finder: Finder) -> None:
    """With a view of the map itself, which is found; with noise, which is not; and on open ground with hills."""
    sensor, pose, rng = finder.sensor, finder.calibration.poses[0], np.random.default_rng(0)
    here, rays = Region(pose[:3, 3].copy(), np.eye(3), 1.0), rng.normal(0, (1, 1, 0.3), (_RAYS, 3))
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    ranges = render(
        finder.surfaces.fine.grid, pose[:3, 3].copy(), rays, rng.random(_RAYS), np.full(_RAYS, sensor.max_range)
    )
    met = np.isfinite(ranges)
    clouds = [(rays[met] * ranges[met, None]) @ pose[:3, :3], rng.normal(0, sensor.scale / 2, (300, 3))]
    for cloud in clouds + ([made_up_scan()] if finder.terrain else []):
        finder.locate(Scan(cloud @ sensor.R_mount_sensor), here)
