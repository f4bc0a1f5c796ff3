"""From drives, or from a map cloud, to a site."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bitloc.engine.devices import DEVICES, require_device
from bitloc.errors import BitlocError
from bitloc.geometry.scan import Scan
from bitloc.io.drives import as_drive
from bitloc.learning.paper import team
from bitloc.learning.paper.metrics import MetricsLog
from bitloc.learning.paper.recipes import RECIPES
from bitloc.mapping.calibrate import find_look_alikes, spread_out, spread_over
from bitloc.mapping.chain import Aids
from bitloc.mapping.from_drives import checked_keyframes, from_drives
from bitloc.mapping.groundwork import Groundwork
from bitloc.mapping.journal import Journal, drive_marks, open_journal
from bitloc.mapping.keyframes import Keyframe, keyframes_of
from bitloc.mapping.self_check import self_check
from bitloc.mapping.skew import settle_skew
from bitloc.mapping.sources import File, Poses, Source, as_list, given_poses, is_map, of_map, worked_out
from bitloc.progress import Progress, silent
from bitloc.report.reports import add_site_report
from bitloc.site import layout, storage
from bitloc.site.diffusion_proposer import DiffusionProposer
from bitloc.site.finder import Finder
from bitloc.site.proposer import Proposer
from bitloc.site.site import Site
from bitloc.site.terrain import Terrain
from bitloc.tracking.settings import Settings

if TYPE_CHECKING:
    from bitloc.mapping.published import Plan
    from bitloc.mapping.teaching import Syllabus

PRESETS = ("fast", "none", *RECIPES)
TRAINING_LOG = "training.csv"


def build(
    source: Source | list[Source] | Scan | np.ndarray, poses: Poses | list[Poses] | None = None,
    output: File | None = None, *, preset: str = "fast", sensor: Scan | np.ndarray | File | None = None,
    odometry: Poses | None = None, imu: File | None = None, settings: Settings | None = None, steps: int | None = None,
    seed: int = 0, device: str = "cpu", progress: Progress = silent, teacher: File | None = None,
    save_teacher: File | None = None, teacher_weights: File | None = None, labels: File | list[File] | None = None,
) -> Site:  # fmt: skip
    """Make a site, and save it to `output` if given. A build that was cut short goes on from what it left there.

    The source is drives with their T_map_sensor `poses`; or one drive without, which `odometry` and `imu` may aid; or
    a map cloud, for which `sensor` may be a model's name or a sample scan. With the device "cuda", views are rendered
    and the network is trained on the GPU, and the site returned uses it.

    The last four are for the published presets: a `teacher` that an earlier build saved, or else DINOv2's weights and
    folders of static labels for the one that is trained.
    """
    check_training(steps, seed)
    if preset not in PRESETS:
        raise BitlocError(f"There is no preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
    if preset not in RECIPES or device not in DEVICES:
        require_device(device)
    if preset != "none":
        require_training(device)
    plan = _plan(preset, device, teacher, save_teacher, teacher_weights, labels)
    # A published network is trained on the device. All else of its site is made on the CPU.
    asked, device = device, "cpu" if plan else device
    folder = None if output is None or (plan and team.rank()) else Path(output)
    sources, aids, trajectory = as_list(source), Aids(odometry, imu, settings), None
    bare = poses is None and any(map(is_map, sources))
    if not sources:
        raise BitlocError("Give at least one drive or map cloud to build from.")
    if sensor is not None and not bare:
        raise BitlocError("A drive shows its own sensor. Give a sensor only with a map cloud.")
    if (odometry is not None or imu is not None) and (bare or poses is not None):
        raise BitlocError("Odometry and an IMU only serve to work out a drive's poses. Leave them out.")

    with open_journal(folder) as journal, ThreadPoolExecutor(1) as meanwhile:
        gpu = meanwhile.submit(_get_gpu_ready, device == "cuda" and preset != "none")
        journal = journal.given(preset == "none")
        drives, keyframes = [] if bare else [as_drive(each) for each in sources], list[Keyframe]()
        labelled = plan.labels_of(drives) if plan else {}
        if bare:
            journal, groundwork = of_map(sources, sensor, journal, progress)
        else:
            journal = journal.given(*(mark for drive in drives for mark in drive_marks(drive)))
            if poses is None:
                trajectory = worked_out(drives, aids, journal, progress)
                keyframes = settle_skew(keyframes_of(drives[0], trajectory))
            else:
                keyframes = checked_keyframes(drives, given_poses(drives, as_list(poses)))
            journal = journal.given(np.array([[*k.pose.flat, *k.velocity, k.index] for k in keyframes]))
            groundwork = from_drives(keyframes, preset == "none", journal, progress)
        gpu.result()
        journal = journal.given(steps, seed, device)
        published, log = None, MetricsLog(folder and folder / storage.WORK / TRAINING_LOG)
        syllabus = cache(partial(_syllabus, groundwork, steps, seed, device, progress))
        if plan:
            published = plan.teach(
                groundwork, syllabus, keyframes, labelled, steps, seed, asked, journal, log, progress
            )
        proposer = None if preset == "none" else _network(groundwork, syllabus, steps, seed, device, journal, progress)
        syllabus.cache_clear()
        site = replace(_finished(groundwork, proposer, published, seed, journal, progress), trajectory=trajectory)
        if folder:
            site.save(folder)
            log.move_to(folder / TRAINING_LOG)
            add_site_report(site, folder)
    return site.on(asked)


def require_training(device: str = "cpu") -> None:
    """Call it before torch is first imported."""
    # Torch's threads wait for each other by spinning. If another program holds a core, that makes training twenty times
    # as slow. OpenMP reads this once, as it loads.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    if find_spec("torch") is None:
        raise BitlocError(
            "Training a site's network needs PyTorch. In bitloc's source folder, run: pip install '.[train]'. "
            "A map-only site, made with --preset none, needs none."
        )
    if device == "cuda" and version("torch").endswith("+cpu"):  # said now, rather than once the map is made
        raise BitlocError("This PyTorch is built for the CPU only. Install a CUDA build, or use the device 'cpu'.")


def check_training(steps: int | None, seed: int) -> None:
    if steps is not None and steps < 1:
        raise BitlocError(f"The number of steps must be at least 1, not {steps}.")
    if not 0 <= seed < 1 << 63:
        raise BitlocError(f"The seed must be from 0 to 2**63 - 1, not {seed}.")


def _plan(
    preset: str, device: str, teacher: File | None, save: File | None, weights: File | None, labels: Any
) -> "Plan | None":
    if preset not in RECIPES:
        if teacher or save or weights or labels:
            raise BitlocError(f"The preset {preset} learns from no teacher. Leave the teacher's options out.")
        return None
    from bitloc.mapping.published import Plan

    given, destination = (Path(path) if path else None for path in (teacher, save))
    folders = [Path(folder) for folder in as_list(labels or [])]
    return Plan.checked(preset, RECIPES[preset], device, given, destination, os.fspath(weights or ""), folders)


def _get_gpu_ready(needed: bool) -> None:
    if needed:
        from bitloc.learning.cuda_trainer import get_ready

        get_ready()


def _network(
    groundwork: Groundwork, syllabus: "Callable[[], Syllabus]", steps: int | None, seed: int, device: str,
    journal: Journal, progress: Progress,
) -> Proposer:  # fmt: skip
    def make() -> Proposer:
        from bitloc.mapping.teaching import teach  # only now is torch worth its seconds and its memory

        return teach(groundwork.renderer, syllabus(), steps, seed, device, journal, progress)

    places = groundwork.renderer.places
    return journal.stage("network", make, layout.network_parts, partial(layout.proposer_of, places=places))


def _syllabus(groundwork: Groundwork, steps: int | None, seed: int, device: str, progress: Progress) -> "Syllabus":
    from bitloc.mapping.teaching import syllabus_for

    return syllabus_for(groundwork.renderer, groundwork.recorded, steps, seed, device, progress)


def _finished(
    groundwork: Groundwork, proposer: Proposer | None, published: DiffusionProposer | None, seed: int,
    journal: Journal, progress: Progress,
) -> Site:  # fmt: skip
    """Look-alikes are always found with the default network. One that missed them would let wrong poses through."""
    renderer = groundwork.renderer
    finder = Finder(renderer.survey.sensor, groundwork.surfaces, renderer.places, proposer, groundwork.calibration)
    calibration = journal.stage(
        "look-alikes",
        lambda: find_look_alikes(
            finder, spread_out(groundwork.recorded, finder) or spread_over(renderer, finder), progress
        ),
        lambda calibration: ({}, layout.calibration_arrays(calibration)),
        lambda _, arrays: layout.calibration_of(arrays),
    )
    finder = replace(
        finder, calibration=calibration, proposer=published or proposer, terrain=Terrain.of(groundwork.surfaces)
    )
    check = self_check(finder, groundwork, np.arange(len(finder.places.positions)), seed, progress)
    return Site(finder, groundwork.T_map_local, check)
