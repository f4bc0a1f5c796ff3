"""What a study trains on and tests on: one of the paper's data sets, or a user's drives."""

from collections.abc import Sequence as Several
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert
from bitloc.geometry.range_image import RangeGrid
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.drives import Drive
from bitloc.learning.paper.lessons import Lessons, Trial, windows_within
from bitloc.learning.paper.recipes import FULL, Recipe, Size
from bitloc.mapping.from_drives import checked_keyframes, from_drives
from bitloc.mapping.groundwork import Groundwork
from bitloc.mapping.journal import Journal, drive_marks, file_marks
from bitloc.mapping.keyframes import poses_of, select_keyframes
from bitloc.mapping.published import persistent_cells, view_lessons
from bitloc.mapping.teaching import syllabus_for
from bitloc.progress import Progress
from bitloc.research.protocols import Protocol, ScanLessons, Sequence

Posed = tuple[Drive, Trajectory]


@dataclass(frozen=True, eq=False)
class Material:
    lessons: Lessons
    tests: dict[str, Trial]
    marks: list
    """What changes when the training data does."""
    protocol: Protocol | None = None

    def adapted(self, recipe: Recipe) -> Recipe:
        if self.protocol is None or recipe.size != FULL:
            return recipe
        return replace(recipe, batch=self.protocol.batch, sampling_steps=self.protocol.sampling_steps)


def of_protocol(protocol: Protocol, root: Path, size: Size) -> Material:
    if missing := protocol.missing(root):
        raise BitlocError(
            f"{root} lacks the {protocol.name} drives {', '.join(missing)}. Give the folder that holds them."
        )
    grid = RangeGrid(*size.image, *protocol.elevations, protocol.mean, protocol.deviation)
    train = [Sequence(root / name, protocol) for name in protocol.train]
    tests = {name: Sequence(root / name, protocol).trial(grid) for name in protocol.test}
    marks = [
        m
        for each in train
        for m in (each.poses, *drive_marks(each.drive), each.labels and file_marks(each.labels.files))
    ]
    return Material(ScanLessons(train, grid), tests, marks, protocol)


def of_drives(
    train: Several[Posed], tests: dict[str, Posed], size: Size, journal: Journal, progress: Progress
) -> Material:
    """As `build` would learn from them."""
    keyframes = checked_keyframes(*zip(*train, strict=True))
    marks = [poses_of(keyframes), *(mark for drive, _ in train for mark in drive_marks(drive))]
    groundwork = from_drives(keyframes, False, journal.given(*marks), progress)
    syllabus = syllabus_for(groundwork.renderer, groundwork.recorded, None, 0, "cpu", progress)
    lessons = view_lessons(syllabus, size, persistent_cells(groundwork))
    return Material(
        lessons, {name: _trial(name, posed, groundwork, lessons.grid) for name, posed in tests.items()}, marks
    )


def _trial(name: str, posed: Posed, groundwork: Groundwork, grid: RangeGrid) -> Trial:
    keyframes, sensor = select_keyframes(*posed), groundwork.renderer.survey.sensor
    views = [sensor.view(keyframe.raw()) for keyframe in keyframes]
    poses = (
        invert(groundwork.T_map_local) @ poses_of(keyframes) @ invert(np.array([view.T_level_sensor for view in views]))
    )
    if not len(windows := windows_within(np.zeros(len(views)))):
        raise BitlocError(f"The test drive {name} has {len(views)} scans from different poses. A window needs five.")
    return Trial(lambda n: grid.project(views[n].points.T)[0], poses, windows)
