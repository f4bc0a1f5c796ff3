"""The shape of a site's ground, and finding a scan by it where nothing stands on it."""

from dataclasses import dataclass, replace

import numpy as np

from bitloc.registration.equations import RESIDUAL
from bitloc.registration.steps import moved
from bitloc.registration.surface_map import SurfaceMap
from bitloc.registration.terrain import search
from bitloc.registration.terrain.fingerprints import OFFSETS
from bitloc.registration.terrain.ground import LEAST_RELIEF_M, OPEN, Ground, unevenness
from bitloc.registration.terrain.landmarks import KINDS, Landmarks
from bitloc.registration.terrain.matching import ReliefProblem
from bitloc.registration.terrain.relief import DEVIATION, UNKNOWN, Cells, Relief
from bitloc.site.candidates import Candidate, Matcher
from bitloc.site.challenge import LOOSEST_M
from bitloc.site.estimate import Estimate, State
from bitloc.site.region import Region
from bitloc.site.storage import Arrays

_MOST_SPOTS, _BESIDE_ROUTE_M = 6000, 12.0
_MOST_CONFLICT = 0.08


@dataclass(frozen=True, eq=False)
class Terrain:
    relief: Relief
    dictionary: Landmarks

    @classmethod
    def of(cls, surfaces: SurfaceMap) -> "Terrain | None":
        """None unless the site is open ground that rolls."""
        rough = surfaces.coarse.points()
        corners = rough[:, :2].min(axis=0), rough[:, :2].max(axis=0)
        cells = Cells.of(rough, *corners)
        if cells.share < OPEN or unevenness(rough[cells.firsts]) < LEAST_RELIEF_M:
            return None
        relief = Cells.of(surfaces.fine.points(), *corners).relief()
        return cls(relief, Landmarks.of(relief))

    def __str__(self) -> str:
        counts = np.bincount(self.dictionary.kinds, minlength=len(KINDS))
        return ", ".join(f"{count} {kind}s" for count, kind in zip(counts, KINDS, strict=True))

    def locate(
        self, ground: Ground, matcher: Matcher, places: np.ndarray, region: Region
    ) -> tuple[Estimate, Candidate | None]:
        """An estimate of T_local_level, for the ground of the matcher's sample. The dictionary is asked first. If that
        settles nothing, the route's surroundings are swept."""
        phases = matcher.sample.phases
        problem = ReliefProblem(ground, self.relief, phases.values[ground.indices])

        def allowed(pose: np.ndarray) -> bool:
            return bool(region.allows(pose[:3, 3]))

        starts = self.dictionary.starts(ground.landmarks)
        alignment, reason = search.find(problem, starts, allowed)
        if reason == search.NO_MATCH_FOUND and len(spots := _spots(places, region)):
            starts = np.vstack([starts, search.sweep(ground, self.relief, spots)])
            alignment, reason = search.find(problem, starts, allowed)
        refusal = Estimate(State.SEARCHING, reason=reason)
        if alignment is None:
            return refusal, None
        candidate, phase = matcher.score(alignment.pose, alignment.motion), phases.stamp or 0.0
        covariance = alignment.covariance(phase=phase, doubt=search.DOUBT)
        if np.trace(covariance[:3, :3]) > LOOSEST_M**2:
            return replace(refusal, reason=search.TOO_EVEN), None
        if matcher.conflict(candidate) > _MOST_CONFLICT:
            return replace(refusal, reason=search.NO_MATCH_FOUND), None
        pose = moved(alignment.pose, phase * alignment.motion) if len(alignment.motion) else alignment.pose
        fit = float(np.mean(abs(alignment.matches[RESIDUAL]) < matcher.tolerance))
        return Estimate(State.TRACKING, pose, covariance, fit=fit), candidate


def _spots(places: np.ndarray, region: Region) -> np.ndarray:
    """Around the places in the region; or only those, or none, if that would be too many to try."""
    held = places[region.holds(places, _BESIDE_ROUTE_M), :2]
    if len(held) > _MOST_SPOTS:
        return held[:0]
    around = np.round((held[:, None] + search.lattice(np.zeros(2), _BESIDE_ROUTE_M)) / search.PITCH_M).reshape(-1, 2)
    spots = search.PITCH_M * np.unique(around.view(complex)).view(float).reshape(-1, 2)
    return spots if len(spots) <= _MOST_SPOTS else held


def terrain_arrays(terrain: Terrain) -> Arrays:
    """Only the nodes that are known: a route covers little of its bounding box."""
    nodes, *grid = terrain.relief
    known = nodes[..., DEVIATION] < UNKNOWN
    return {"known": known, "nodes": nodes[known], "grid": np.array(grid), **terrain.dictionary._asdict()}


def terrain_of(arrays: Arrays) -> Terrain:
    (rows, columns), (x, y, cell) = arrays["known"].shape, arrays["grid"].tolist()
    dictionary, nodes = (
        Landmarks(*(arrays[name] for name in Landmarks._fields)),
        np.zeros((rows, columns, 4), np.float32),
    )
    if [field.shape for field in dictionary] != [
        (len(dictionary.kinds), *row) for row in ((2,), (), (2,), (len(OFFSETS),))
    ]:
        raise ValueError("its terrain does not add up")
    nodes[..., DEVIATION] = UNKNOWN
    nodes[arrays["known"]] = arrays["nodes"]
    return Terrain(Relief(nodes, x, y, cell), dictionary)
