"""Giving a map one of the published networks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert, transform
from bitloc.geometry.range_image import RangeGrid
from bitloc.io.drives import Drive
from bitloc.io.labels import Labels
from bitloc.learning.paper import teacher_file, team
from bitloc.learning.paper.export import export
from bitloc.learning.paper.lessons import ViewLessons
from bitloc.learning.paper.metrics import MetricsLog
from bitloc.learning.paper.recipes import FULL, Recipe, Size
from bitloc.learning.paper.static import StaticCells
from bitloc.learning.paper.teacher_file import Teacher
from bitloc.learning.paper.trainer import Course, device_of, train
from bitloc.mapping.groundwork import Groundwork
from bitloc.mapping.journal import Journal, file_marks
from bitloc.mapping.keyframes import Keyframe
from bitloc.mapping.teaching import Syllabus
from bitloc.progress import Progress, tracked
from bitloc.registration.surfels import traits
from bitloc.site.diffusion_proposer import DiffusionProposer

_SOLID = 0.5  # the least opacity of what counts as static
_STATIC_VOXELS = 2.0  # of the map's


@dataclass(frozen=True, eq=False)
class Plan:
    """A preset and the user's choices for its teacher, checked before any long work."""

    name: str
    recipe: Recipe
    teacher: Teacher | None
    save_teacher: Path | None
    dinov2: Path | None
    labels: Sequence[Path]
    marks: list

    @classmethod
    def checked(
        cls, name: str, recipe: Recipe, device: str, teacher: Path | None, save_teacher: Path | None,
        teacher_weights: str, labels: Sequence[Path],
    ) -> "Plan":  # fmt: skip
        trains_one = save_teacher or teacher_weights or labels
        if (teacher and not recipe.auxiliary) or (trains_one and recipe.binary and not recipe.auxiliary):
            raise BitlocError(f"The preset {name} learns from no teacher. Leave the teacher's options out.")
        if teacher and trains_one:
            raise BitlocError("A teacher that is given is not trained again. Leave out the options for training one.")
        if save_teacher:
            teacher_file.check_destination(save_teacher)
        dinov2 = starting_weights(teacher_weights, recipe, device)
        given = Teacher.load(teacher, recipe) if teacher else None
        return cls(name, recipe, given, save_teacher, dinov2, labels, file_marks(filter(None, (teacher, dinov2))))

    def labels_of(self, drives: Sequence[Drive]) -> dict[int, Labels]:
        """By each drive's `id`."""
        if self.labels and len(self.labels) != len(drives):
            raise BitlocError(
                f"There are {len(drives)} drives and {len(self.labels)} folders of labels. Give one each."
            )
        return {id(drive): Labels(folder, drive) for drive, folder in zip(drives, self.labels, strict=False)}

    def teach(
        self, groundwork: Groundwork, syllabus: Callable[[], Syllabus], keyframes: list[Keyframe],
        labels: dict[int, Labels], steps: int | None, seed: int, device: str, journal: Journal, log: MetricsLog,
        progress: Progress,
    ) -> DiffusionProposer:  # fmt: skip
        """The syllabus is asked for only once the teacher is known to be this site's."""
        recipe, teacher, places = self.recipe, self.teacher, groundwork.renderer.places
        bounds = places.bounds(groundwork.T_map_local)
        if teacher:
            teacher.require_site(bounds)
        static = labelled_cells(groundwork, keyframes, labels, progress) if labels else persistent_cells(groundwork)
        lessons = view_lessons(syllabus(), recipe.size, static, teacher.grid if teacher else None)
        course = Course(lessons, log, progress, steps, device)
        journal = journal.given(self.marks, [file_marks(each.files) for each in labels.values()])

        if teacher is None and (recipe.auxiliary or not recipe.binary):
            own = course.fitted(recipe.teacher(self.dinov2 is not None))
            teacher = Teacher(
                train("the teacher", own, course, seed, journal.within(own), dinov2=self.dinov2), lessons.grid, bounds
            )
            if self.save_teacher and team.rank() == 0:
                teacher.save(self.save_teacher)
        model = teacher.model if teacher else None
        if recipe.binary or model is None:
            recipe = course.fitted(recipe)
            model = train(self.name, recipe, course, seed, journal.within(recipe), model)
        return DiffusionProposer(lessons.grid, lessons.code, export(model), places)


def starting_weights(name: str, recipe: Recipe, device: str) -> Path | None:
    """DINOv2's file, if one is named. The device is checked first, since finding the file may mean fetching it."""
    if name and recipe.size != FULL:
        raise BitlocError("DINOv2's weights fit only the full-size teacher. Use a preset without -small.")
    device_of(device)
    if not name:
        return None
    from bitloc.learning.paper.dinov2 import find_weights

    return find_weights(name)


def view_lessons(syllabus: Syllabus, size: Size, static: StaticCells, grid: RangeGrid | None = None) -> ViewLessons:
    bank = syllabus.sampler.bank
    some = range(0, len(bank), len(bank) // 100 + 1)
    grid = grid or RangeGrid.fitted(*size.image, np.hstack([bank.cloud(n) for n in some]))
    return ViewLessons(syllabus.sampler, syllabus.chances, grid, static, syllabus.lifts)


def persistent_cells(groundwork: Groundwork) -> StaticCells:
    """Where the map has a surface that stopped most of the rays that came to it: no passer-by, and no foliage."""
    fine = groundwork.surfaces.fine
    votes = ((points, traits(surfels)[2] - _SOLID) for points, surfels in fine.parts())
    return StaticCells.voted(votes, _STATIC_VOXELS * fine.voxel)


def labelled_cells(
    groundwork: Groundwork, keyframes: list[Keyframe], labels: dict[int, Labels], progress: Progress
) -> StaticCells:
    """The labels are painted onto the map, so that rendered views have them too."""
    T_local_map = invert(groundwork.T_map_local)

    def votes() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for keyframe in tracked(keyframes, len(keyframes), "Reading labels", progress):
            scan = keyframe.straighten(keyframe.raw())
            static = labels[id(keyframe.drive)].static(keyframe.index, len(scan))
            yield transform(T_local_map @ keyframe.pose, scan.points), static - 0.5

    return StaticCells.voted(votes(), _STATIC_VOXELS * groundwork.surfaces.fine.voxel)
