"""Views rendered from the map, as the sensor would see it from places where it never was."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import levelling_rotation, make_pose, yaw_rotation
from bitloc.geometry.scan import Scan
from bitloc.mapping.keyframes import route_points
from bitloc.mapping.survey import Survey
from bitloc.registration.rays import render
from bitloc.registration.surfels import SurfelGrid
from bitloc.site.places import Places

_RANGE_NOISE = 0.03
_CLEARANCE_M = 0.3


class Renderer:
    def __init__(self, grid: SurfelGrid, places: Places, survey: Survey, T_local_sensor: np.ndarray):
        self.grid, self.places, self.survey = grid, places, survey
        self._ups_driven = T_local_sensor[:, 2, :3]  # in the sensor's axes
        route = route_points(T_local_sensor[:, :3, 3], places.spacing / 2)[0]
        self._anchors = route[KDTree(route).query(places.positions)[1]]

    def pose(self, place: int, rng: np.random.Generator) -> np.ndarray:
        """Somewhere in the place, at any heading, tilted as at some moment of the drive and a little more."""
        spacing = self.places.spacing
        tilt = Rotation.from_rotvec(rng.normal(0, (0.035, 0.035, 0))).as_matrix()
        rotation = yaw_rotation(rng.uniform(0, 2 * np.pi)) @ tilt @ levelling_rotation(rng.choice(self._ups_driven))
        offset = rng.uniform(-1, 1, 3) * (spacing / 2, spacing / 2, min(0.2, self.survey.sensor.height / 5))
        # A place can straddle a wall. The sensor stays on the side that the route is on.
        anchor = self._anchors[place]
        away = self.places.positions[place] + offset - anchor
        distance = float(np.linalg.norm(away))
        blocked_at = render(
            self.grid, anchor, away[None] / distance, np.array([0.2]), np.array([distance + _CLEARANCE_M])
        )[0]
        return make_pose(rotation, anchor + away * np.clip((blocked_at - _CLEARANCE_M) / distance, 0, 1))

    def scan(self, T_local_sensor: np.ndarray, rng: np.random.Generator) -> Scan:
        sensor, pool = self.survey.sensor, self.survey.directions
        count = 5000 if sensor.all_round else 2500
        first = rng.integers(len(pool) - count)
        rays = pool[first : first + count]
        rays = rays[np.argsort(np.arctan2(rays[:, 1], rays[:, 0]))]  # neighbours walk the same bricks
        origin, turned = T_local_sensor[:3, 3].copy(), rays @ T_local_sensor[:3, :3].T
        ranges = render(self.grid, origin, turned, rng.random(count), np.full(count, sensor.max_range))
        with np.errstate(invalid="ignore"):
            return Scan(rays * (ranges + rng.normal(0, _RANGE_NOISE, count))[:, None])
