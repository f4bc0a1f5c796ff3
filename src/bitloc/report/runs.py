"""A run's folder: `poses.tum`, `scans.csv`, and `run.json`, which marks the folder as ours."""

import csv
import json
import os
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.poses import make_pose
from bitloc.io.drives import Drive, as_drive
from bitloc.io.tables import read_text
from bitloc.io.trajectories import pose_cells, tum_line
from bitloc.progress import Progress, silent, tracked

if TYPE_CHECKING:  # evaluating a run needs no kernels
    from bitloc.site.site import Site

_POSE_COLUMNS = ("x", "y", "z", "qx", "qy", "qz", "qw")
COLUMNS = ("index", "stamp", "state", *_POSE_COLUMNS, "fit", "rival_fit", "milliseconds", "reason")
_FORMAT = "bitloc-run"
UNREADABLE = "the scan could not be read"


def localize(
    site: "Site", drive: Drive | str | os.PathLike[str], output: str | os.PathLike[str], progress: Progress = silent
) -> Counter[str]:
    """Locate each scan on its own and write the run as it goes.

    Returns how many scans were "tracking", and how many had each reason for no pose.
    """
    drive, folder = as_drive(drive), Path(output)
    check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps({"format": _FORMAT, "stamps_assumed": drive.stamps_assumed}))
    outcomes: Counter[str] = Counter()
    with (folder / "poses.tum").open("w", 1) as poses, (folder / "scans.csv").open("w", 1, newline="") as table:
        rows = csv.writer(table, lineterminator="\n")
        rows.writerow(COLUMNS)
        for index, stamp in enumerate(tracked(drive.stamps.tolist(), len(drive), "Localizing", progress)):
            try:
                scan, reason = drive[index], ""
            except BitlocError as error:
                warnings.warn(str(error), BitlocWarning, stacklevel=2)
                scan, reason = None, UNREADABLE
            start = time.perf_counter()
            estimate = site.locate(np.empty((0, 3)) if scan is None else scan)
            evidence = f"{estimate.fit:.3f}", f"{estimate.rival_fit:.3f}", f"{1e3 * (time.perf_counter() - start):.2f}"
            pose, reason = estimate.T_map_sensor, reason or estimate.reason
            rows.writerow(
                [
                    index,
                    f"{stamp:.6f}",
                    estimate.state,
                    *([""] * 7 if pose is None else pose_cells(pose)),
                    *evidence,
                    reason,
                ]
            )
            if pose is not None:
                poses.write(tum_line(stamp, pose))
            outcomes[reason or estimate.state.value] += 1
    if outcomes[UNREADABLE] == len(drive):
        raise BitlocError("None of the scans could be read.")
    return outcomes


def check_destination(folder: Path) -> None:
    marker = folder / "run.json"
    if (
        folder.exists()
        and not (marker.is_file() and _FORMAT.encode() in marker.read_bytes())
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise BitlocError(
            f"{folder} is not an empty folder or a bitloc run, so it was left alone. Give -o a new folder."
        )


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
