"""Views rendered from the map, as the sensor would see it from places where it never was."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import levelling_rotation, make_pose, yaw_rotation
from bitloc.geometry.scan import Scan
from bitloc.mapping.keyframes import route_points
from bitloc.mapping.surfaces import PosedView
from bitloc.mapping.survey import Survey
from bitloc.registration.rays import clearances, render
from bitloc.registration.surfels import SurfelGrid
from bitloc.site.places import Places

RANGE_NOISE = 0.03
_CLEARANCE_M = 0.3


class Renderer:
    def __init__(
        self,
        grid: SurfelGrid,
        places: Places,
        survey: Survey,
        T_local_sensor: np.ndarray | None = None,
        from_route: bool = True,
    ):
        """With the poses of a drive or, for a bare map, none. `from_route` says that all places were seen from it."""
        self.grid, self.places, self.survey = grid, places, survey
        self._tilts_driven, self._anchors = survey.sensor.R_mount_sensor[None], places.positions
        if T_local_sensor is not None:
            self._tilts_driven = np.array([levelling_rotation(up) for up in T_local_sensor[:, 2, :3]])
        if T_local_sensor is not None and from_route:
            route = route_points(T_local_sensor[:, :3, 3], places.spacing / 2)[0]
            self._anchors = route[KDTree(route).query(places.positions)[1]]

    @property
    def rays(self) -> int:
        """In a view."""
        return 5000 if self.survey.sensor.all_round else 2500

    def pose(self, place: int, rng: np.random.Generator) -> np.ndarray:
        return self.poses(np.array([place]), rng)[0]

    def poses(self, places: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Somewhere in each place, at any heading, tilted as at some moment of the drive and a little more."""
        count, spacing = len(places), self.places.spacing
        tilts = Rotation.from_rotvec(rng.normal(0, (0.035, 0.035, 0), (count, 3))).as_matrix()
        rotations = yaw_rotation(rng.uniform(0, 2 * np.pi, count)) @ tilts @ rng.choice(self._tilts_driven, count)
        rise = self.survey.sensor.height_spread or min(0.2, self.survey.sensor.height / 5)
        offsets = rng.uniform(-1, 1, (count, 3)) * (spacing / 2, spacing / 2, rise)
        # A place can straddle a wall. The sensor stays on the side that the route is on.
        anchors = self._anchors[places]
        away = self.places.positions[places] + offsets - anchors
        distances = np.linalg.norm(away, axis=1)
        blocked_at = clearances(self.grid, anchors, away / distances[:, None], distances + _CLEARANCE_M)
        return make_pose(rotations, anchors + away * np.clip((blocked_at - _CLEARANCE_M) / distances, 0, 1)[:, None])

    def view(self, place: int, rng: np.random.Generator) -> PosedView:
        """Levelled by the code that real scans go through, so that the network learns its mistakes too."""
        pose = self.pose(place, rng)
        return PosedView.of(self.scan(pose, rng), self.survey.sensor, pose)

    def scan(self, T_local_sensor: np.ndarray, rng: np.random.Generator) -> Scan:
        sensor, pool, count = self.survey.sensor, self.survey.directions, self.rays
        first = rng.integers(len(pool) - count)
        rays = pool[first : first + count]
        rays = rays[np.argsort(np.arctan2(rays[:, 1], rays[:, 0]))]  # neighbours walk the same bricks
        origin, turned = T_local_sensor[:3, 3].copy(), rays @ T_local_sensor[:3, :3].T
        ranges = render(self.grid, origin, turned, rng.random(count), np.full(count, sensor.max_range))
        with np.errstate(invalid="ignore"):
            return Scan(rays * (ranges + rng.normal(0, RANGE_NOISE, count))[:, None])
