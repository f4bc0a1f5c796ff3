"""What a user may give to build from: map clouds, or drives with their poses or without."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.scan import Scan, as_scan
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.drives import Drive
from bitloc.io.maps import is_map_cloud, open_map
from bitloc.io.poses import drive_poses
from bitloc.io.scans import read_scan
from bitloc.mapping import sensors
from bitloc.mapping.chain import Aids, follow
from bitloc.mapping.from_cloud import from_cloud
from bitloc.mapping.groundwork import Groundwork
from bitloc.mapping.journal import Journal, file_marks
from bitloc.mapping.loops import close_loops
from bitloc.mapping.survey import survey
from bitloc.progress import Progress
from bitloc.site import layout

File = str | os.PathLike[str]
Source = Drive | File
Poses = Trajectory | File


def as_list(given: Any) -> list:
    return list(given) if isinstance(given, list | tuple) else [given]


def is_map(source: Any) -> bool:
    return isinstance(source, np.ndarray | Scan) or _is_map_file(source)


def _is_map_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and is_map_cloud(source)


def of_map(sources: list, given: Any, journal: Journal, progress: Progress) -> tuple[Journal, Groundwork]:
    """Several clouds are tiles of one map."""
    sensor: sensors.Model | Scan | None = None
    if isinstance(given, str | os.PathLike):
        sensor = read_scan(given) if Path(given).suffix or Path(given).is_file() else sensors.named(str(given))
    elif given is not None:
        sensor = as_scan(given)
    if all(isinstance(source, np.ndarray | Scan) for source in sources):
        arrays = [points for source in sources if len(points := as_scan(source).points)]
        chunks, count, marks = iter(arrays), sum(map(len, arrays)), arrays
    elif all(map(_is_map_file, sources)):
        clouds = [open_map(source) for source in sources]
        chunks, count = (chunk for cloud in clouds for chunk in cloud.chunks()), sum(cloud.count for cloud in clouds)
        marks = [np.array(str(file_marks(cloud.files))) for cloud in clouds]
    else:
        raise BitlocError(
            "Give map clouds or drives, not both. Build from the map, then add a drive with `bitloc update`."
        )
    journal = journal.given(*marks, sensor.points if isinstance(sensor, Scan) else sensor)
    return journal, from_cloud(chunks, count, sensor, journal, progress)


def given_poses(drives: Sequence[Drive], poses: Sequence[Poses]) -> list[Trajectory]:
    if len(drives) != len(poses):
        raise BitlocError(f"There are {len(drives)} drives and {len(poses)} sets of poses. Give one for each drive.")
    return [drive_poses(drive, given) for drive, given in zip(drives, poses, strict=True)]


def worked_out(drives: list[Drive], aids: Aids, journal: Journal, progress: Progress) -> Trajectory:
    if len(drives) != 1:
        raise BitlocError("Without poses, build from one drive, then add each of the others with `bitloc update`.")

    def make() -> dict[str, np.ndarray]:
        chain = follow(drives[0], aids, progress)
        chain = close_loops(chain, survey(chain.keyframes).sensor, progress)
        groups = chain.joined()
        return layout.trajectory_arrays(chain.only(groups == np.bincount(groups).argmax(), "the rest")[0])

    files = [
        Path(given)
        for given in (aids.odometry, aids.imu)
        if isinstance(given, str | os.PathLike) and Path(given).is_file()
    ]
    stored = journal.given(aids, file_marks(files)).stage(
        "poses", make, lambda arrays: ({}, arrays), lambda _, arrays: arrays
    )
    return layout.trajectory_of(stored)
