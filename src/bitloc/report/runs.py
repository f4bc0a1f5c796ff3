"""Following a whole drive, and saving the run."""

import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.scan import Scan
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.bags.drive import BagDrive
from bitloc.io.drives import Drive, as_drive
from bitloc.io.recording import Recording
from bitloc.progress import Progress, silent, tracked
from bitloc.report.plan import Plan, Sketch
from bitloc.report.reports import add_run_report
from bitloc.report.run_files import About
from bitloc.report.run_writer import new_run

if TYPE_CHECKING:
    from bitloc.site.estimate import Estimate
    from bitloc.site.site import Site
    from bitloc.tracking.settings import Settings

File = str | os.PathLike[str]
_STAGES = {"tracking": "Tracking", "independent": "Localizing", "odometry": "Following"}
UNREADABLE = "the scan could not be read"
EMPTY, _FEW_POINTS = "the scan is empty or nearly so", 60
_UNTIMED = (
    "The scans have no usable point times, so the motion during each sweep is not corrected. "
    "Record the driver's time field or, if they are deskewed already, give --deskewed."
)


def localize(
    site: "Site", drive: Drive | File, output: File, progress: Progress = silent, *, independent: bool = False,
    initial_pose: np.ndarray | None = None, odometry: Trajectory | File | None = None, imu: File | None = None,
    gnss: File | None = None, settings: "Settings | None" = None, reference: Trajectory | None = None,
) -> Counter[str]:  # fmt: skip
    """Track a drive on a site or, with `independent`, find each scan on its own. The run is written as it goes.

    Returns how many scans had each state with a pose, and how many had each reason for none. A `reference` serves only
    to put the errors in the report.
    """
    from bitloc.report.feeds import Feed
    from bitloc.tracking.localizer import Localizer

    drive = as_drive(drive)
    if site.finder.needs_hint and initial_pose is None and gnss is None:
        raise BitlocError(
            "This is a map-only site. Give --initial-pose or --gnss and track, or build it with another preset."
        )
    if settings and settings.states_mounting:
        site = site.mounted(settings.T_base_sensor)
    elif site.sensor.height_spread and isinstance(drive, Recording) and (mounting := drive.mounting()) is not None:
        site = site.mounted(mounting)  # a site that has seen its sensor knows better than TF
    if not independent:
        feed = Feed(Localizer(site, initial_pose, settings), drive, odometry, imu, gnss)
        return _write_run(drive, Path(output), feed, "tracking", site, progress, reference)
    if any(given is not None for given in (initial_pose, odometry, imu, gnss)):
        raise BitlocError("Independent scans use no initial pose, odometry, IMU or GNSS. Leave out one or the other.")
    return _write_run(drive, Path(output), lambda _, scan: site.locate(scan), "independent", site, progress, reference)


def run_odometry(
    drive: Drive | File, output: File, progress: Progress = silent, *, odometry: Trajectory | File | None = None,
    imu: File | None = None, settings: "Settings | None" = None,
) -> Counter[str]:  # fmt: skip
    """As `localize`, with no site: poses are in the frame of the first scan."""
    from bitloc.report.feeds import Feed
    from bitloc.tracking.odometry import Odometry

    drive = as_drive(drive)
    return _write_run(drive, Path(output), Feed(Odometry(settings), drive, odometry, imu), "odometry", None, progress)


def _write_run(
    drive: Drive, folder: Path, estimator: Callable[[int, Scan], "Estimate"], mode: str, site: "Site | None",
    progress: Progress, reference: Trajectory | None = None,
) -> Counter[str]:  # fmt: skip
    sketch, outcomes = Sketch(len(drive)), Counter[str]()
    with new_run(folder, _about(drive, mode)) as run:
        run.set_plan(None if site is None else Plan.of_site(site))
        scans = tracked(_scans(drive), len(drive), _STAGES[mode], progress)
        for index, (stamp, scan, fault) in enumerate(scans):
            start = time.perf_counter()
            estimate = estimator(index, scan)
            seconds = time.perf_counter() - start
            pose, reason = estimate.T_map_sensor, fault or estimate.reason or EMPTY * (len(scan) < _FEW_POINTS)
            run.add(index, stamp, estimate, seconds, reason)
            if pose is not None and site is None:
                sketch.add(index, scan.points, pose)
            outcomes[reason if pose is None else estimate.state.value] += 1
        run.set_plan(sketch.plan())
    add_run_report(folder, reference)
    return outcomes


def _scans(drive: Drive) -> Iterator[tuple[float, Scan, str]]:
    """Each stamp and scan. One that cannot be read is empty, and comes with that reason."""
    unreadable, empty, settled = 0, 0, drive.deskewed
    for index, stamp in enumerate(drive.stamps.tolist()):
        try:
            scan, fault = drive[index], ""
        except BitlocError as error:
            warnings.warn(str(error), BitlocWarning, stacklevel=2)
            scan, fault, unreadable = Scan(np.empty((0, 3)), stamp=stamp), UNREADABLE, unreadable + 1
        if len(scan) < _FEW_POINTS:
            empty += 1
        elif scan.times is None and not settled:
            settled = True
            warnings.warn(_UNTIMED, BitlocWarning, stacklevel=2)
        yield stamp, scan, fault
    if unreadable == len(drive):
        raise BitlocError("None of the scans could be read.")
    if empty == len(drive):
        raise BitlocError(
            f"All {empty} scans are empty or nearly so. Check the topic, and that the sensor was running."
        )


def _about(drive: Drive, mode: str) -> About:
    about = About(drive.stamps_assumed, mode, str(drive.path) if isinstance(drive, Recording) else "", scans=len(drive))
    if isinstance(drive, BagDrive):
        with suppress(BitlocError):  # its first message may be damaged
            return replace(about, topic=drive.topic.name, frame=drive.frame)
    return about
