"""From drives with poses to a site."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bitloc.engine.devices import require_device
from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.drives import Drive, as_drive
from bitloc.io.trajectories import as_trajectory
from bitloc.jit import thread_map
from bitloc.mapping.calibrate import find_look_alikes, measure_fit
from bitloc.mapping.keyframes import Keyframe, check_extent, route_points, select_keyframes
from bitloc.mapping.pipeline import pipelined
from bitloc.mapping.self_check import Trial, summarize, try_scan
from bitloc.mapping.skew import settle_skew
from bitloc.mapping.standing import find_places
from bitloc.mapping.surfaces import Fusion, PosedView, local_frame
from bitloc.mapping.survey import survey
from bitloc.mapping.views import Renderer
from bitloc.progress import Progress, silent, tracked
from bitloc.registration.surface_map import SurfaceMap
from bitloc.site import storage
from bitloc.site.finder import Finder
from bitloc.site.site import Site

PRESETS = ("fast",)
_MIN_KEYFRAMES = 4

Source = Drive | str | os.PathLike[str]
Poses = Trajectory | str | os.PathLike[str]


def build(
    source: Source | list[Source], poses: Poses | list[Poses], output: str | os.PathLike[str] | None = None, *,
    preset: str = "fast", steps: int | None = None, seed: int = 0, device: str = "cpu", progress: Progress = silent,
) -> Site:  # fmt: skip
    """Make a site from a drive and its T_map_sensor poses, or from lists of both, and save it to `output` if given.

    With the device "cuda", views are rendered and the network is trained on the GPU, and the site returned uses it.
    """
    _check_request(output, preset, steps, seed, device)
    progress("Surveying the sensor", 0, 1)
    keyframes = _keyframes(_as_list(source), _as_list(poses))
    findings = survey(keyframes)
    progress("Surveying the sensor", 1, 1)
    sensor, T_map_local = findings.sensor, local_frame(keyframes, findings)
    driven = invert(T_map_local) @ np.array([keyframe.pose for keyframe in keyframes])
    route_m = route_points(driven[:, :3, 3], np.inf)[1]

    # Some scans stay out of a trial map and out of training, so that the site can be tried on them.
    every = int(np.clip(len(keyframes) // 25, 4, 10))
    held_out, kept = keyframes[every // 2 :: every], [k for i, k in enumerate(keyframes) if i % every != every // 2]
    trial_map, full_map, views, unseen = _fuse(Fusion(sensor, T_map_local, route_m), kept, held_out, device, progress)

    from bitloc.mapping.teaching import teach  # only now is torch worth its seconds and its memory

    levels = np.array([posed.T_local_level for posed in views])
    places = find_places(levels, driven[:, :3, 3], full_map.fine.grid, sensor)
    renderer = Renderer(trial_map.fine.grid, places, findings, driven)
    proposer = teach(renderer, views, steps, seed, progress, device)

    finder = Finder(sensor, full_map, proposer, measure_fit(trial_map, sensor, unseen))
    finder = replace(finder, calibration=find_look_alikes(finder, views, progress))
    trials = _trials(replace(finder, surfaces=trial_map), held_out, invert(T_map_local), renderer, seed, progress)
    site = Site(finder, T_map_local, summarize(*trials, route_m, T_map_local, 5 * places.spacing))
    if output is not None:
        site.save(output)
    return site.on(device)


def require_training(device: str = "cpu") -> None:
    if find_spec("torch") is None:
        raise BitlocError("Building a site needs PyTorch. In bitloc's source folder, run: pip install '.[train]'")
    if device == "cuda" and version("torch").endswith("+cpu"):  # said now, rather than once the map is made
        raise BitlocError("This PyTorch is built for the CPU only. Install a CUDA build, or use the device 'cpu'.")


def _check_request(
    output: str | os.PathLike[str] | None, preset: str, steps: int | None, seed: int, device: str
) -> None:
    if preset not in PRESETS:
        raise BitlocError(f"There is no preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
    if steps is not None and steps < 1:
        raise BitlocError(f"The number of steps must be at least 1, not {steps}.")
    if not 0 <= seed < 1 << 63:
        raise BitlocError(f"The seed must be from 0 to 2**63 - 1, not {seed}.")
    if output is not None:
        storage.check_destination(Path(output))
    require_device(device)
    require_training(device)


def _as_list(given: Any) -> list:
    return list(given) if isinstance(given, list | tuple) else [given]


def _keyframes(sources: Sequence[Source], poses: Sequence[Poses]) -> list[Keyframe]:
    if len(sources) != len(poses):
        raise BitlocError(
            f"There are {len(sources)} drives and {len(poses)} pose files. Give --poses one TUM file for each drive."
        )
    keyframes = []
    for source, given in zip(sources, poses, strict=True):
        chosen = select_keyframes(as_drive(source), as_trajectory(given))
        check_extent(chosen)
        keyframes += settle_skew(chosen)
    if len(keyframes) < _MIN_KEYFRAMES:
        raise BitlocError(
            f"A site needs scans from at least {_MIN_KEYFRAMES} different poses, and these have {len(keyframes)}. "
            "Give a longer drive."
        )
    check_extent(keyframes)
    return keyframes


def _fuse(
    fusion: Fusion, kept: list[Keyframe], held_out: list[Keyframe], device: str, progress: Progress
) -> tuple[SurfaceMap, SurfaceMap, list[PosedView], list[PosedView]]:
    """The maps without and with the held-out keyframes, and the views of the kept and the held-out ones."""
    prepared = (thread_map if device == "cpu" else pipelined)(fusion.prepare, kept)
    for points, view in tracked(prepared, len(kept), "Fusing scans", progress):
        fusion.add(points, view)
    progress("Fitting surfaces", 0, 2)
    views = list(fusion.views)
    if not views:
        raise BitlocError("The scans hold too few points to make a map of.")
    probes = [fusion.prepare(keyframe)[1] for keyframe in held_out[:: len(held_out) // 12 + 1]]
    if device == "cpu":
        voxel = fusion.finest_voxel(probes)
        trial_map = fusion.surface_map(voxel)
        progress("Fitting surfaces", 1, 2)
        full = _with(fusion, held_out)
        full_map = full.surface_map(voxel)
    else:
        # Once training takes seconds, this is the longest stage. A map uses one core, so both are fitted at once.
        with ThreadPoolExecutor(2) as pool:
            ready, adding = pool.submit(_get_gpu_ready), pool.submit(lambda: _with(deepcopy(fusion), held_out))
            voxel, full = fusion.finest_voxel(probes), adding.result()
            fitting = pool.submit(full.surface_map, voxel)
            trial_map, full_map = fusion.surface_map(voxel), fitting.result()
            ready.result()
    progress("Fitting surfaces", 2, 2)
    return trial_map, full_map, views, full.views[len(views) :] or views


def _with(fusion: Fusion, keyframes: list[Keyframe]) -> Fusion:
    for points, view in thread_map(fusion.prepare, keyframes):
        fusion.add(points, view)
    return fusion


def _get_gpu_ready() -> None:
    from bitloc.learning.cuda_trainer import get_ready

    get_ready()


def _trials(
    finder: Finder, held_out: list[Keyframe], T_local_map: np.ndarray, renderer: Renderer, seed: int, progress: Progress
) -> tuple[list[Trial], list[Trial]]:
    places = len(renderer.places.positions)
    renders = max(60, places // 10)

    def trial(index: int) -> Trial:
        if index < len(held_out):
            return try_scan(finder, held_out[index].raw(), T_local_map @ held_out[index].pose)
        rng = np.random.default_rng([seed, 1, index])
        pose = renderer.pose(int(rng.integers(places)), rng)
        return try_scan(finder, renderer.scan(pose, rng), pose)

    total = len(held_out) + renders
    trials = list(tracked(thread_map(trial, range(total)), total, "Self-check", progress))
    return trials[: len(held_out)], trials[len(held_out) :]
