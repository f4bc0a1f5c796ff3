"""The groundwork for a site, from drives whose poses are known."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.drives import Drive
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.mapping.calibrate import measure_fit
from bitloc.mapping.groundwork import Groundwork
from bitloc.mapping.journal import Journal
from bitloc.mapping.keyframes import Keyframe, check_extent, hold_out, poses_of, route_points, select_keyframes
from bitloc.mapping.overlay import check_between_drives, check_overlay
from bitloc.mapping.skew import settle_skew
from bitloc.mapping.standing import find_places
from bitloc.mapping.surfaces import Fusion, PosedView, fit_map, local_frame
from bitloc.mapping.survey import check_scans, survey
from bitloc.mapping.views import Renderer
from bitloc.progress import Progress, tracked
from bitloc.registration.surface_map import SurfaceMap
from bitloc.site.layout import surface_arrays, surfaces_of
from bitloc.site.verdict import MIN_POINTS

_MIN_KEYFRAMES = 4
_MAP_ONLY_HELD_OUT = 24


def from_drives(keyframes: list[Keyframe], map_only: bool, journal: Journal, progress: Progress) -> Groundwork:
    if len(keyframes) < _MIN_KEYFRAMES:
        raise BitlocError(
            f"A site needs scans from at least {_MIN_KEYFRAMES} different poses, and these have {len(keyframes)}. "
            "Give a longer drive."
        )
    progress("Surveying the sensor", 0, 1)
    findings = survey(keyframes)
    progress("Surveying the sensor", 1, 1)
    sensor, T_map_local = findings.sensor, local_frame(keyframes, findings)
    driven = invert(T_map_local) @ poses_of(keyframes)
    route_m = route_points(driven[:, :3, 3], np.inf)[1]

    # Some scans stay out of a trial map and out of training, so that the site can be tried on them. A map-only site
    # holds out so few that its trial map can serve.
    kept, held_out = hold_out(keyframes, _MAP_ONLY_HELD_OUT if map_only else None)
    fusion = Fusion(sensor, T_map_local, route_m)
    trial, full = journal.stage(
        "maps", partial(_fuse, fusion, kept, held_out, map_only, progress), _store_maps, _restore_maps
    )
    views, unseen = (_views(fusion, part) for part in (kept, held_out))
    levels = np.array([posed.T_local_level for posed in views])
    renderer = Renderer(
        trial.fine.grid, find_places(levels, driven[:, :3, 3], full.fine.grid, sensor), findings, driven
    )
    calibration = measure_fit(trial, sensor, unseen or views)
    return Groundwork(T_map_local, full, trial, renderer, calibration, views, held_out, route_m)


def checked_keyframes(drives: Sequence[Drive], trajectories: Sequence[Trajectory]) -> list[Keyframe]:
    """Of all drives, once their poses have been shown to make their scans overlay."""
    by_drive = []
    for drive, trajectory in zip(drives, trajectories, strict=True):
        chosen = select_keyframes(drive, trajectory)
        check_extent(chosen)
        check_scans(chosen)
        by_drive.append(settle_skew(chosen))
    keyframes = [keyframe for part in by_drive for keyframe in part]
    check_extent(keyframes)
    for number, part in enumerate(by_drive, 1):
        check_overlay(part, f" of drive {number}" if len(by_drive) > 1 else "")
    check_between_drives(by_drive)
    return keyframes


def _fuse(
    fusion: Fusion, kept: list[Keyframe], held_out: list[Keyframe], map_only: bool, progress: Progress
) -> tuple[SurfaceMap, SurfaceMap]:
    """The maps without and with the held-out keyframes."""
    for points in tracked(thread_map(fusion.prepare, kept, FEW_THREADS), len(kept), "Fusing scans", progress):
        fusion.means.add(points)
    progress("Fitting surfaces", 0, 1)
    views = _views(fusion, kept)
    if not views:
        raise BitlocError("The scans hold too few points to make a map of.")
    voxel = fusion.finest_voxel(_views(fusion, held_out[:: len(held_out) // 12 + 1]))
    trial = full = fit_map(
        *(fusion.take_means() if map_only else fusion.means.means()), voxel, views, fusion.sensor.scale
    )
    if not map_only:
        for points in thread_map(fusion.prepare, held_out, FEW_THREADS):
            fusion.means.add(points)
        full = fit_map(*fusion.take_means(), voxel, views + _views(fusion, held_out), fusion.sensor.scale)
    progress("Fitting surfaces", 1, 1)
    return trial, full


def _views(fusion: Fusion, keyframes: list[Keyframe]) -> list[PosedView]:
    return [posed for posed in thread_map(fusion.view, keyframes, FEW_THREADS) if len(posed.view.points) >= MIN_POINTS]


def _store_maps(maps: tuple[SurfaceMap, SurfaceMap]) -> tuple[dict, dict[str, np.ndarray]]:
    return {}, {f"{n}{name}": array for n, each in enumerate(maps) for name, array in surface_arrays(each).items()}


def _restore_maps(_: dict, arrays: dict[str, np.ndarray]) -> tuple[SurfaceMap, SurfaceMap]:
    trial, full = (surfaces_of({name[1:]: array for name, array in arrays.items() if name[0] == n}) for n in "01")
    return trial, full
