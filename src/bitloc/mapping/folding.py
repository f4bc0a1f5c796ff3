"""Making a new site from an old one and keyframes that are posed in it."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from scipy.ndimage import maximum_filter1d, median_filter
from scipy.spatial import KDTree

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert, make_pose, transform
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.mapping.calibrate import find_look_alikes, spread_out
from bitloc.mapping.changes import revise
from bitloc.mapping.groundwork import Groundwork
from bitloc.mapping.keyframes import MAX_EXTENT_M, Keyframe, hold_out, poses_of, route_points, spaced
from bitloc.mapping.self_check import self_check
from bitloc.mapping.standing import find_places
from bitloc.mapping.surfaces import MARGIN_M, Fusion, PosedView
from bitloc.mapping.survey import Survey
from bitloc.mapping.views import Renderer
from bitloc.progress import Progress
from bitloc.registration.surface_map import Layer
from bitloc.registration.surfels import SurfelGrid
from bitloc.site.calibration import TABLES, Calibration
from bitloc.site.check import SelfCheck
from bitloc.site.finder import Finder
from bitloc.site.places import Places
from bitloc.site.proposer import Proposer
from bitloc.site.sensor import SensorProfile
from bitloc.site.site import Site
from bitloc.site.terrain import Terrain
from bitloc.site.verdict import MIN_POINTS

_STILL_FITS = 0.7  # of the site's usual fit
_HELD_OUT, _SPARSE = 40, 3


@dataclass(frozen=True, eq=False)
class Update:
    site: Site
    added: int
    dropped: int
    """Surfels."""
    changed_share: float
    """Of the drive's scans, which the old site did not serve well."""
    new_places: int

    def __str__(self) -> str:
        return (
            f"The site had changed, or was unmapped, along {self.changed_share:.0%} of the drive. Added "
            f"{self.added:,} surfels and {self.new_places:,} places, and dropped {self.dropped:,} surfels."
        )


def fold_in(
    old: Site, before: Finder, keyframes: list[Keyframe], findings: Survey, steps: int | None, seed: int,
    progress: Progress,
) -> Update:  # fmt: skip
    """`before` is the old site's finder, for the sensor as the drive had it mounted."""
    sensor = replace(before.sensor, max_range=min(before.sensor.max_range, findings.sensor.max_range))
    driven = old.to_local(poses_of(keyframes))
    fine, T_new_old = _with_room(before, driven[:, :3, 3])
    T_map_local, driven = old.T_map_local @ invert(T_new_old), T_new_old @ driven
    (kept, held_out), fusion = hold_out(keyframes, _HELD_OUT), Fusion(sensor, T_map_local, 0.0)
    kept, changed, changed_share = _worth_using(kept, before, fusion, invert(T_new_old))

    revision = revise(fine, before.calibration.tolerance, fusion, kept, findings.directions, progress)
    surfaces, views, known = revision.surfaces, list(map(fusion.view, kept)), len(before.places.positions)
    places = replace(before.places, positions=transform(T_new_old, before.places.positions))
    places = _with_new_places(places, views, driven[:, :3, 3], surfaces.fine.grid, sensor)
    changed_views = [posed for posed in compress(views, changed) if len(posed.view.points) >= MIN_POINTS]
    spots = np.array([posed.T_local_level[:3, 3] for posed in changed_views]).reshape(-1, 3)
    taught = _near(places.positions, spots, 4 * places.spacing) | (np.arange(len(places.positions)) >= known)

    renderer = Renderer(surfaces.fine.grid, places, replace(findings, sensor=sensor), driven, from_route=False)
    proposer = replace(before.proposer, places=places) if isinstance(before.proposer, Proposer) else None
    if proposer and taught.any():
        from bitloc.mapping.teaching import teach_again

        proposer = teach_again(proposer, renderer, taught, views, steps, seed, progress)
    finder = Finder(sensor, surfaces, places, proposer, _moved(before.calibration, T_new_old), Terrain.of(surfaces))
    if changed_views:
        fresh = find_look_alikes(finder, spread_out(changed_views, finder), progress)
        finder = replace(finder, calibration=_overlaid(finder.calibration, fresh, 2 * places.spacing))

    route_m = old.check.route_m * len(places.positions) / known or route_points(driven[:, :3, 3], np.inf)[1]
    groundwork = Groundwork(T_map_local, surfaces, surfaces, renderer, finder.calibration, views, held_out, route_m)
    tried = np.flatnonzero(taught | _near(places.positions, driven[:, :3, 3], 4 * places.spacing) * ~taught.any())
    check = _with_unvisited(self_check(finder, groundwork, tried, seed, progress), old.check, poses_of(keyframes))
    site = replace(old, finder=replace(finder, sensor=old.sensor), T_map_local=T_map_local, check=check)
    return Update(site, revision.added, revision.dropped, changed_share, len(places.positions) - known)


def _worth_using(
    keyframes: list[Keyframe], finder: Finder, fusion: Fusion, T_old_new: np.ndarray
) -> tuple[list[Keyframe], np.ndarray, float]:
    """A few scans show where the site has changed, and only there are the others needed. Also which of those returned
    are where it has, and the share of the drive that is."""
    keyframes = spaced(keyframes, finder.sensor.scale / 12)
    changed = _changed(finder, list(thread_map(fusion.view, keyframes[::_SPARSE], FEW_THREADS)), T_old_new)
    changed = maximum_filter1d(changed.repeat(_SPARSE)[: len(keyframes)], _SPARSE)
    used = changed | (np.arange(len(keyframes)) % _SPARSE == 0)
    return list(compress(keyframes, used)), changed[used], float(changed.mean())


def _with_unvisited(check: SelfCheck, old: SelfCheck, T_map_sensor: np.ndarray) -> SelfCheck:
    distances = _distances(np.reshape([spot.position for spot in old.weak_spots], (-1, 3)), T_map_sensor[:, :3, 3])
    unvisited = [spot for spot, distance in zip(old.weak_spots, distances, strict=True) if distance >= spot.radius]
    return replace(check, weak_spots=(*check.weak_spots, *unvisited))


def _with_room(finder: Finder, positions: np.ndarray) -> tuple[Layer, np.ndarray]:
    """The fine map in a frame in which all that can be seen from the positions is positive too, and T_new_old."""
    layer, reach = finder.surfaces.fine, finder.sensor.max_range
    span = np.maximum(positions.max(axis=0), layer.extent) - positions.min(axis=0).clip(max=0)
    if span.max() > MAX_EXTENT_M:
        raise BitlocError(
            f"With this drive the site would span {span.max() / 1000:,.0f} km, and the limit is "
            f"{MAX_EXTENT_M / 1000:.0f} km. Check that its poses are in the site's frame."
        )
    pages = np.ceil((reach + MARGIN_M / 2 - positions.min(axis=0)).clip(0) / (32 * layer.voxel)).astype(np.int32)
    moved = replace(layer, tiles=layer.tiles._replace(corners=layer.tiles.corners + pages))
    return moved, make_pose(np.eye(3), pages * 32 * layer.voxel)


def _changed(finder: Finder, views: list[PosedView], T_old_new: np.ndarray) -> np.ndarray:
    """Which views the old map fits badly or the old network misses, as most of their neighbours do."""

    def judged(posed: PosedView) -> tuple[bool, bool]:
        if len(posed.view.points) < MIN_POINTS:
            return False, False
        pose = T_old_new @ posed.T_local_level
        fits = finder.matcher(posed.view).score(pose, np.zeros(0)).fit > _STILL_FITS * finder.calibration.usual_fit
        proposed = finder.proposals(posed.view, 2) if finder.proposer else pose[None]
        on_route = finder.places.tree.query(pose[:3, 3])[0] < 2 * finder.places.spacing
        return fits, on_route and np.linalg.norm((proposed - pose)[:, :3, 3], axis=1).min() < 2 * finder.places.spacing

    fits, found = np.array(list(thread_map(judged, views, FEW_THREADS)), bool).reshape(-1, 2).T
    if fits.sum() < min(3, len(views)) or not len(views):
        raise BitlocError(
            "The drive's scans fit the map nowhere, so the site is unchanged. Check that their poses are in its frame."
        )
    return median_filter(~(fits & found), 3)


def _near(positions: np.ndarray, others: np.ndarray, radius: float) -> np.ndarray:
    return _distances(positions, others, radius) < np.inf


def _distances(positions: np.ndarray, others: np.ndarray, most: float = np.inf) -> np.ndarray:
    """To the nearest of the others, or infinite beyond `most`. Another storey is far away."""
    return KDTree(others * (1, 1, 3)).query(positions * (1, 1, 3), distance_upper_bound=most)[0]


def _with_new_places(
    old: Places, views: list[PosedView], driven: np.ndarray, grid: SurfelGrid, sensor: SensorProfile
) -> Places:
    """The old places keep their numbers, since the network knows them by those."""
    lift = np.median([posed.view.lift for posed in views])
    found = find_places(np.array([posed.T_local_level for posed in views]), driven - (0, 0, lift), grid, sensor)
    new = KDTree(old.positions).query(found.positions)[0] > 0.9 * old.spacing
    return Places(np.vstack([old.positions, found.positions[new]]), np.vstack([old.ups, found.ups[new]]), old.spacing)


def _moved(calibration: Calibration, T_new_old: np.ndarray) -> Calibration:
    return replace(calibration, poses=T_new_old @ calibration.poses, impostors=T_new_old @ calibration.impostors)


def _overlaid(old: Calibration, fresh: Calibration, radius: float) -> Calibration:
    kept = ~_near(old.poses[:, :3, 3], fresh.poses[:, :3, 3], radius)
    tables: dict[str, Any] = {name: np.concatenate([getattr(old, name)[kept], getattr(fresh, name)]) for name in TABLES}
    return replace(old, **tables)
