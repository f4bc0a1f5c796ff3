"""A run's folder: `poses.tum`, `scans.csv`, and `run.json`, which marks the folder as ours."""

import csv
import json
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.poses import make_pose
from bitloc.geometry.scan import Scan
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.drives import Drive, as_drive
from bitloc.io.recording import Recording
from bitloc.io.tables import read_text
from bitloc.io.trajectories import pose_cells, tum_line
from bitloc.progress import Progress, silent, tracked

if TYPE_CHECKING:  # evaluating a run needs no kernels
    from bitloc.site.estimate import Estimate
    from bitloc.site.site import Site
    from bitloc.tracking.settings import Settings

File = str | os.PathLike[str]
_POSE_COLUMNS = ("x", "y", "z", "qx", "qy", "qz", "qw")
COLUMNS = ("index", "stamp", "state", *_POSE_COLUMNS, "fit", "rival_fit", "milliseconds", "reason", "deviation", "weak")
_FORMAT = "bitloc-run"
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
    if site.finder.proposer is None and initial_pose is None and gnss is None:
        raise BitlocError(
            "This is a map-only site. Give --initial-pose or --gnss and track, or build it with another preset."
        )
    if settings and settings.states_mounting:
        site = site.mounted(settings.T_base_sensor)
    elif site.sensor.height_spread and isinstance(drive, Recording) and (mounting := drive.mounting()) is not None:
        site = site.mounted(mounting)  # a site that has seen its sensor knows better than TF
    if not independent:
        feed = Feed(Localizer(site, initial_pose, settings), drive, odometry, imu, gnss)
        return _write_run(drive, Path(output), feed, "Tracking", progress)
    if any(given is not None for given in (initial_pose, odometry, imu, gnss)):
        raise BitlocError("Independent scans use no initial pose, odometry, IMU or GNSS. Leave out one or the other.")
    return _write_run(drive, Path(output), lambda _, scan: site.locate(scan), "Localizing", progress)


def run_odometry(
    drive: Drive | File, output: File, progress: Progress = silent, *, odometry: Trajectory | File | None = None,
    imu: File | None = None, settings: "Settings | None" = None,
) -> Counter[str]:  # fmt: skip
    """As `localize`, with no site: poses are in the frame of the first scan."""
    from bitloc.report.feeds import Feed
    from bitloc.tracking.odometry import Odometry

    drive = as_drive(drive)
    return _write_run(drive, Path(output), Feed(Odometry(settings), drive, odometry, imu), "Following", progress)


def _write_run(
    drive: Drive, folder: Path, estimator: Callable[[int, Scan], "Estimate"], stage: str, progress: Progress
) -> Counter[str]:
    marker = folder / "run.json"
    check_free(folder, marker.is_file() and _FORMAT.encode() in marker.read_bytes(), "a bitloc run")
    folder.mkdir(parents=True, exist_ok=True)
    marker.write_text(json.dumps({"format": _FORMAT, "stamps_assumed": drive.stamps_assumed}))
    outcomes: Counter[str] = Counter()
    unreadable, empty, settled = 0, 0, drive.deskewed
    with (folder / "poses.tum").open("w", 1) as poses, (folder / "scans.csv").open("w", 1, newline="") as table:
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
            evidence = f"{estimate.fit:.3f}", f"{estimate.rival_fit:.3f}", f"{1e3 * (time.perf_counter() - start):.2f}"
            pose, reason = estimate.T_map_sensor, reason or estimate.reason or EMPTY * (len(scan) < _FEW_POINTS)
            rows.writerow(
                [
                    index,
                    f"{stamp:.6f}",
                    estimate.state,
                    *([""] * 7 if pose is None else pose_cells(pose)),
                    *evidence,
                    reason,
                    "" if estimate.covariance is None else f"{np.sqrt(np.trace(estimate.covariance[:3, :3])):.3f}",
                    len(estimate.weak),
                ]
            )
            if pose is not None:
                poses.write(tum_line(stamp, pose))
            outcomes[reason if pose is None else estimate.state.value] += 1
            unreadable += reason == UNREADABLE
    if unreadable == len(drive):
        raise BitlocError("None of the scans could be read.")
    if empty == len(drive):
        raise BitlocError(
            f"All {empty} scans are empty or nearly so. Check the topic, and that the sensor was running."
        )
    return outcomes


def check_free(folder: Path, is_ours: bool, kind: str) -> None:
    if folder.exists() and not is_ours and (folder.is_file() or any(folder.iterdir())):
        raise BitlocError(f"{folder} is not an empty folder or {kind}, so it was left alone. Give -o a new folder.")


def read_run(folder: Path) -> tuple[np.ndarray, np.ndarray, bool]:
    """Every scan's stamp and pose (NaN where it has none), and whether the stamps were only assumed."""
    table, marker = folder / "scans.csv", folder / "run.json"
    if not table.is_file():
        raise BitlocError(
            f"{folder} is not a run: it has no scans.csv. Give the folder that `bitloc localize` wrote, or a TUM file."
        )
    try:
        rows = csv.DictReader(read_text(table).splitlines())
        values = np.array(
            [[float(row["stamp"]), *(float(row[name] or "nan") for name in _POSE_COLUMNS)] for row in rows]
        ).reshape(-1, 8)
        found = np.isfinite(values).all(axis=1)
        poses = np.full((len(values), 4, 4), np.nan)
        if found.any():
            poses[found] = make_pose(Rotation.from_quat(values[found, 4:]).as_matrix(), values[found, 1:4])
        stamps_assumed = marker.is_file() and bool(json.loads(read_text(marker))["stamps_assumed"])
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise BitlocError(
            f"The run {folder} is not as bitloc wrote it ({error}). Localize again, or give its poses.tum."
        ) from error
    if not len(values):
        raise BitlocError(f"The run {folder} holds no scans. Localize again.")
    return values[:, 0], poses, stamps_assumed
