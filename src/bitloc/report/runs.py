"""Following a whole drive, and saving the run."""

import csv
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.scan import Scan
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.bags.drive import BagDrive
from bitloc.io.drafts import is_marked
from bitloc.io.drives import Drive, as_drive
from bitloc.io.recording import Recording
from bitloc.io.trajectories import tum_line
from bitloc.progress import Progress, silent, tracked
from bitloc.report import plan
from bitloc.report.html import page
from bitloc.report.reports import add_run_report
from bitloc.report.run_files import COLUMNS, FORMAT, MARKER, TABLE, About, row_of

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
    gnss: File | None = None, settings: "Settings | None" = None,
) -> Counter[str]:  # fmt: skip
    """Track a drive on a site or, with `independent`, find each scan on its own. The run is written as it goes.

    Returns how many scans had each state with a pose, and how many had each reason for none.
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
        return _write_run(drive, Path(output), feed, "tracking", site, progress)
    if any(given is not None for given in (initial_pose, odometry, imu, gnss)):
        raise BitlocError("Independent scans use no initial pose, odometry, IMU or GNSS. Leave out one or the other.")
    return _write_run(drive, Path(output), lambda _, scan: site.locate(scan), "independent", site, progress)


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
    progress: Progress,
) -> Counter[str]:  # fmt: skip
    _begin(drive, folder, mode)
    if site is not None:
        plan.Plan.of_site(site).save(folder)
    stage, sketch = _STAGES[mode], plan.Sketch(len(drive))
    outcomes: Counter[str] = Counter()
    unreadable, empty, settled = 0, 0, drive.deskewed
    with (folder / "poses.tum").open("w", 1) as poses, (folder / TABLE).open("w", 1, newline="") as table:
        rows = csv.writer(table, lineterminator="\n")
        rows.writerow(COLUMNS)
        for index, stamp in enumerate(tracked(drive.stamps.tolist(), len(drive), stage, progress)):
            try:
                scan, reason = drive[index], ""
            except BitlocError as error:
                warnings.warn(str(error), BitlocWarning, stacklevel=2)
                scan, reason = Scan(np.empty((0, 3)), stamp=stamp), UNREADABLE
            if len(scan) < _FEW_POINTS:
                empty += 1
            elif scan.times is None and not settled:
                settled = True
                warnings.warn(_UNTIMED, BitlocWarning, stacklevel=2)
            start = time.perf_counter()
            estimate = estimator(index, scan)
            seconds = time.perf_counter() - start
            pose, reason = estimate.T_map_sensor, reason or estimate.reason or EMPTY * (len(scan) < _FEW_POINTS)
            rows.writerow(row_of(index, stamp, estimate, seconds, reason))
            if pose is not None:
                poses.write(tum_line(stamp, pose))
                if site is None:
                    sketch.add(index, scan.points, pose)
            outcomes[reason if pose is None else estimate.state.value] += 1
            unreadable += reason == UNREADABLE
    if unreadable == len(drive):
        raise BitlocError("None of the scans could be read.")
    if empty == len(drive):
        raise BitlocError(
            f"All {empty} scans are empty or nearly so. Check the topic, and that the sensor was running."
        )
    if sketched := sketch.plan():
        sketched.save(folder)
    add_run_report(folder)
    return outcomes


def _begin(drive: Drive, folder: Path, mode: str) -> None:
    """Claim the folder, and clear what would pass for this run's if it were cut short."""
    marker = folder / MARKER
    check_free(folder, marker.is_file() and FORMAT.encode() in marker.read_bytes(), "a bitloc run")
    folder.mkdir(parents=True, exist_ok=True)
    about = About(drive.stamps_assumed, mode, str(drive.path) if isinstance(drive, Recording) else "")
    if isinstance(drive, BagDrive):
        with suppress(BitlocError):  # its first message may be damaged
            about = replace(about, topic=drive.topic.name, frame=drive.frame)
    about.save(folder)
    for name, mark in ((page.FILE, page.MARK), (plan.FILE, plan.MARK)):
        if is_marked(folder / name, mark):
            (folder / name).unlink()


def check_free(folder: Path, is_ours: bool, kind: str) -> None:
    if folder.exists() and not is_ours and (folder.is_file() or any(folder.iterdir())):
        raise BitlocError(f"{folder} is not an empty folder or {kind}, so it was left alone. Give -o a new folder.")
