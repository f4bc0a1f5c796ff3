"""A map made in a moment from a few views, in which scans are found by trying every spot and heading."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitloc.geometry.poses import invert, levelling_rotation, make_pose
from bitloc.mapping.surfaces import MARGIN_M, PosedView, fit_map
from bitloc.registration.correlation import WINDOW
from bitloc.registration.steps import apart
from bitloc.registration.surface_map import SurfaceMap
from bitloc.site.candidates import Matcher, by_fit
from bitloc.site.finder import THOROUGH
from bitloc.site.sample import Sample
from bitloc.site.sensor import SensorProfile, View
from bitloc.site.verdict import MIN_POINTS

REACH = 2.0
"""Of the sensor's scale: scans from further apart share too little."""
ELSEWHERE_M, ELSEWHERE_DEG = 2.0, 10.0
_STOREY_M = 2.0


class Sighting(NamedTuple):
    pose: np.ndarray
    lead: float
    """Of its fit over the best that is elsewhere."""


@dataclass(frozen=True, eq=False)
class RoughMap:
    """Poses that go in and come out are T_map_sensor."""

    surfaces: SurfaceMap
    spots: np.ndarray
    """T_local_level, so spaced that their search windows cover all that is within reach."""
    T_local_map: np.ndarray
    scale: float

    @classmethod
    def of(cls, views: list[View], poses: np.ndarray, sensor: SensorProfile) -> "RoughMap | None":
        """None if the views show next to nothing."""
        if max(len(view.points) for view in views) < MIN_POINTS:
            return None
        levels = poses @ invert(np.array([view.T_level_sensor for view in views]))
        up = levels[:, :3, 2].sum(axis=0)
        turn = levelling_rotation(up / np.linalg.norm(up))
        T_local_map = make_pose(turn, sensor.max_range + MARGIN_M - (levels[:, :3, 3] @ turn.T).min(axis=0))
        posed = list(map(PosedView, views, levels := T_local_map @ levels))
        points = np.vstack([each.local_points() for each in posed])
        surfaces = fit_map(points, np.ones(len(points)), 1.5 * sensor.spacing, posed, sensor.scale)
        spots = _spots_around(levels, REACH * sensor.scale, WINDOW * surfaces.search_step)
        return cls(surfaces, spots, T_local_map, sensor.scale)

    def find(self, view: View) -> Sighting:
        """Foliage correlates with anything, so poses are compared only once they are registered."""
        matcher = Matcher(self.surfaces, self.surfaces.fine.voxel / 4, Sample(view, self.scale))
        if len(matcher.sample.scored) < MIN_POINTS:
            return Sighting(np.eye(4), 0.0)
        seeds = matcher.seeds(self.spots, len(self.spots), THOROUGH.seeds)
        best, *others = by_fit(matcher.register(matcher.approach(seeds, THOROUGH.approached), THOROUGH.scored))
        rivals = [other.fit for other in others if apart(other.pose, best.pose, ELSEWHERE_M, ELSEWHERE_DEG)]
        return Sighting(invert(self.T_local_map) @ best.pose @ view.T_level_sensor, best.fit - max(rivals, default=0))


def _spots_around(poses: np.ndarray, reach: float, pitch: float) -> np.ndarray:
    """A lattice within reach of levelled poses, on each storey. A spot has the height and tilt of the nearest."""
    steps = np.arange(-math.ceil(reach / pitch), math.ceil(reach / pitch) + 1)
    around = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
    nodes = pitch * (np.rint(poses[:, None, :2, 3] / pitch) + around)
    distances = np.linalg.norm(nodes - poses[:, None, :2, 3], axis=2)
    order = np.argsort(distances, axis=None, kind="stable")[: (distances <= max(reach, pitch)).sum()]
    spots = poses[order // len(around)]
    spots[:, :2, 3] = nodes.reshape(-1, 2)[order]
    return spots[np.unique(np.rint(spots[:, :3, 3] / (pitch, pitch, _STOREY_M)), axis=0, return_index=True)[1]]
