"""Folding a new drive into a site."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import maximum_filter1d, median_filter
from scipy.spatial import KDTree

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert, make_pose, transform
from bitloc.io.drives import as_drive
from bitloc.io.poses import drive_poses
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.mapping.build import File, Poses, Source, check_training, require_training
from bitloc.mapping.calibrate import find_look_alikes, spread_out
from bitloc.mapping.chain import Aids, follow
from bitloc.mapping.changes import revise
from bitloc.mapping.from_drives import checked_keyframes
from bitloc.mapping.groundwork import Groundwork
from bitloc.mapping.keyframes import MAX_EXTENT_M, Keyframe, hold_out, poses_of, route_points, spaced
from bitloc.mapping.loops import close_loops
from bitloc.mapping.placing import place
from bitloc.mapping.self_check import self_check
from bitloc.mapping.standing import find_places
from bitloc.mapping.surfaces import MARGIN_M, Fusion, PosedView
from bitloc.mapping.survey import Survey, survey
from bitloc.mapping.views import Renderer
from bitloc.progress import Progress, silent
from bitloc.registration.surface_map import Layer
from bitloc.site import storage
from bitloc.site.calibration import TABLES, Calibration
from bitloc.site.finder import Finder
from bitloc.site.places import Places
from bitloc.site.site import Site
from bitloc.site.verdict import MIN_POINTS
from bitloc.tracking.settings import Settings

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


def update(
    site: File, drive: Source, poses: Poses | None = None, *, initial_pose: np.ndarray | None = None,
    odometry: Poses | None = None, imu: File | None = None, settings: Settings | None = None, steps: int | None = None,
    seed: int = 0, progress: Progress = silent,
) -> Update:  # fmt: skip
    """Bring the site in that folder up to date with a drive. It stays whole and readable until the new one replaces it.

    The drive is localized, unless its T_map_sensor `poses` are given. `initial_pose` is as a `Localizer` takes it.
    """
    check_training(steps, seed)
    if poses is not None and any(given is not None for given in (initial_pose, odometry, imu)):
        raise BitlocError("With poses, an initial pose, odometry and an IMU serve no purpose. Leave them out.")
    folder, drive = Path(site), as_drive(drive)
    storage.require_site(folder)
    with storage.reserved(folder):
        old = Site.load(folder)
        if old.finder.proposer:
            require_training()
        if poses is None:
            chain = follow(drive, Aids(odometry, imu, settings), progress)
            findings = survey(chain.keyframes)
            chain = close_loops(chain, findings.sensor, progress)
            keyframes = place(_for_sensor(old, findings), chain, initial_pose, progress)
        else:
            keyframes = checked_keyframes([drive], [drive_poses(drive, poses)])
            findings = survey(keyframes)
        result = _fold_in(old, keyframes, findings, steps, seed, progress)
        result.site.save(folder)
    return result


def _for_sensor(site: Site, findings: Survey) -> Site:
    if findings.sensor.all_round != site.sensor.all_round:
        raise BitlocError(
            f"The site is for a sensor {site.sensor.azimuth_deg:.0f} deg wide, and the drive's is "
            f"{findings.sensor.azimuth_deg:.0f} deg. Update it with the same kind, or build a new site."
        )
    return site.upright_at(np.array(findings.sensor.up))


def _fold_in(
    old: Site, keyframes: list[Keyframe], findings: Survey, steps: int | None, seed: int, progress: Progress
) -> Update:
    before = _for_sensor(old, findings).finder
    sensor = replace(before.sensor, max_range=min(before.sensor.max_range, findings.sensor.max_range))
    driven = old.to_local(poses_of(keyframes))
    fine, T_new_old = _with_room(before.surfaces.fine, driven[:, :3, 3], sensor.max_range)
    T_map_local, driven = old.T_map_local @ invert(T_new_old), T_new_old @ driven
    kept, held_out = hold_out(keyframes, _HELD_OUT)
    kept, fusion = spaced(kept, sensor.scale / 12), Fusion(sensor, T_map_local, 0.0)
    # A few of the scans show where the site has changed, and only there are all of them needed.
    changed = _changed(before, list(thread_map(fusion.view, kept[::_SPARSE], FEW_THREADS)), invert(T_new_old))
    changed = maximum_filter1d(changed.repeat(_SPARSE)[: len(kept)], _SPARSE)
    changed_share, used = float(changed.mean()), changed | (np.arange(len(kept)) % _SPARSE == 0)
    kept, changed = [kept[n] for n in np.flatnonzero(used)], changed[used]

    revision = revise(fine, before.calibration.tolerance, fusion, kept, findings.directions, progress)
    views = [fusion.view(keyframe) for keyframe in kept]
    levels = np.array([posed.T_local_level for posed in views])
    found = find_places(
        np.array([posed.view.lifted(posed.T_local_level, -1) for posed in views]),
        _lowered(driven, views),
        revision.surfaces.fine.grid,
        sensor,
    )
    places = _joined(replace(before.places, positions=transform(T_new_old, before.places.positions)), found)
    taught = _near(places.positions, levels[changed, :3, 3], 4 * places.spacing)
    taught[len(before.places.positions) :] = True

    renderer = Renderer(revision.surfaces.fine.grid, places, replace(findings, sensor=sensor), driven, from_route=False)
    proposer = before.proposer and replace(before.proposer, places=places)
    if proposer and taught.any():
        from bitloc.mapping.teaching import teach_again

        proposer = teach_again(proposer, renderer, taught, views, steps, seed, progress)
    finder = Finder(sensor, revision.surfaces, places, proposer, _moved(before.calibration, T_new_old))
    if changed.any():
        fresh = find_look_alikes(finder, spread_out([views[n] for n in np.flatnonzero(changed)], finder), progress)
        finder = replace(finder, calibration=_overlaid(finder.calibration, fresh, 2 * places.spacing))

    new_places = len(places.positions) - len(before.places.positions)
    route_m = (
        old.check.route_m * len(places.positions) / len(before.places.positions)
        or route_points(driven[:, :3, 3], np.inf)[1]
    )
    groundwork = Groundwork(
        T_map_local, finder.surfaces, finder.surfaces, renderer, finder.calibration, views, held_out, route_m
    )
    check = self_check(finder, groundwork, np.flatnonzero(taught | ~taught.any()), seed, progress)
    route = transform(T_map_local, driven[:, :3, 3])
    unvisited = [spot for spot in old.check.weak_spots if not _near(np.array([spot.position]), route, spot.radius)[0]]
    check = replace(check, weak_spots=(*check.weak_spots, *unvisited))
    site = replace(old, finder=replace(finder, sensor=old.sensor), T_map_local=T_map_local, check=check)
    return Update(site, revision.added, revision.dropped, changed_share, new_places)


def _lowered(driven: np.ndarray, views: list[PosedView]) -> np.ndarray:
    """The driven positions, at the height of the site's places."""
    return driven[:, :3, 3] - (0, 0, np.median([posed.view.lift for posed in views]))


def _with_room(layer: Layer, positions: np.ndarray, reach: float) -> tuple[Layer, np.ndarray]:
    """The layer in a frame in which all that can be seen from the positions is positive too, and T_new_old."""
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
    """On the same storey."""
    return KDTree(others * (1, 1, 3)).query(positions * (1, 1, 3), distance_upper_bound=radius)[0] < np.inf


def _joined(old: Places, found: Places) -> Places:
    """The old places keep their numbers, since the network knows them by those."""
    new = KDTree(old.positions).query(found.positions)[0] > 0.9 * old.spacing
    return Places(np.vstack([old.positions, found.positions[new]]), np.vstack([old.ups, found.ups[new]]), old.spacing)


def _moved(calibration: Calibration, T_new_old: np.ndarray) -> Calibration:
    return replace(calibration, poses=T_new_old @ calibration.poses, impostors=T_new_old @ calibration.impostors)


def _overlaid(old: Calibration, fresh: Calibration, radius: float) -> Calibration:
    kept = ~_near(old.poses[:, :3, 3], fresh.poses[:, :3, 3], radius)
    tables: dict[str, Any] = {name: np.concatenate([getattr(old, name)[kept], getattr(fresh, name)]) for name in TABLES}
    return replace(old, **tables)
