"""The paper's Oxford and NCLT protocols: whole scans with intensity, fixed image statistics, and its augmentation."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.engine.diffusion import FRAMES
from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert, make_pose, transform
from bitloc.geometry.range_image import PoseCode, RangeGrid
from bitloc.geometry.voxels import thin
from bitloc.io.drives import open_drive
from bitloc.io.labels import Labels
from bitloc.io.poses import drive_poses
from bitloc.jit import thread_map
from bitloc.learning.paper.lessons import VALIDATION_EVERY, Batch, Trial, batch_of, windows_within
from bitloc.learning.paper.static import StaticCells

_LONGEST_POSE_GAP_S = 0.5
_VALIDATION_RUN, _MOST_VALIDATION_RUNS = 10, 48  # frames
_SHIFTS = np.array([(-5, -3, -1), (5, 3, 0)])
_TURNS_DEG = np.array([5, 5, 45])
_STATIC_VOXEL_M, _STATIC_EVERY_M = 1.0, 5.0
_FLIP = np.diag([1.0, -1.0, -1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Protocol:
    name: str
    train: tuple[str, ...]
    test: tuple[str, ...]
    R_up_sensor: np.ndarray
    elevations: tuple[float, float]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    batch: int
    sampling_steps: int

    def missing(self, root: Path) -> list[str]:
        return [name for name in self.train + self.test if not (root / name).is_dir()]


def _oxford(*times: str) -> tuple[str, ...]:
    return tuple(f"2019-01-{time}-radar-oxford-10k" for time in times)


PROTOCOLS = {
    "oxford": Protocol(
        "Oxford", _oxford("11-14-02-26", "14-12-05-52", "14-14-48-55", "18-15-20-12"),
        _oxford("15-13-06-37", "17-13-26-39", "17-14-03-00", "18-14-14-42"),
        np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]]), (10.0, -30.0), (5.05, 0.14, -0.77, -0.51, 8.43),
        (7.94, 5.12, 7.74, 1.04, 13.72), 40, 10,
    ),
    # The authors mirror NCLT's z. This turns it instead, which also reverses y and so its mean.
    "nclt": Protocol(
        "NCLT", ("2012-01-22", "2012-02-02", "2012-02-18", "2012-05-11"),
        ("2012-02-12", "2012-02-19", "2012-03-31", "2012-05-26"), _FLIP[:3, :3], (30.0, -10.0),
        (7.60, 0.55, 0.02, 1.33, 11.24), (5.38, 6.22, 6.43, 1.49, 23.35), 50, 15,
    ),
}  # fmt: skip


class Sequence:
    """One drive's scans that have a pose, with z up in both the scan and the world."""

    def __init__(self, folder: Path, protocol: Protocol):
        self.drive, self._turn = open_drive(folder), protocol.R_up_sensor
        poses, known = drive_poses(self.drive, folder).at(self.drive.stamps, _LONGEST_POSE_GAP_S)
        self.numbers, self.runs = np.flatnonzero(known), np.cumsum(~known)[known]
        self.poses = _FLIP @ poses[known] @ make_pose(self._turn.T, np.zeros(3))
        self.labels = Labels(folder / "labels", self.drive) if (folder / "labels").is_dir() else None
        if not len(windows_within(self.runs)):
            raise BitlocError(f"{folder} has no five scans in a row with poses. Check that its ground truth is whole.")

    def frame(self, n: int) -> tuple[np.ndarray, np.ndarray | None]:
        """(3, N) points, and their intensities."""
        scan = self.drive[self.numbers[n]]
        return self._turn @ scan.points.T, scan.intensity

    def trial(self, grid: RangeGrid) -> Trial:
        return Trial(lambda n: grid.project(*self.frame(n))[0], self.poses, windows_within(self.runs))


class ScanLessons:
    """Scans are read as they are drawn. Short runs of each drive are kept for validation, and no window enters one."""

    def __init__(self, sequences: list[Sequence], grid: RangeGrid):
        self.grid, self._sequences = grid, sequences
        self._frames = [(sequence, n) for sequence in sequences for n in range(len(sequence.poses))]
        self._poses = np.vstack([sequence.poses for sequence in sequences])
        blocks = np.arange(len(self._frames)) // _VALIDATION_RUN
        every = max(VALIDATION_EVERY, blocks[-1] // _MOST_VALIDATION_RUNS)
        held = blocks % every == min(every // 2, blocks[-1] // 3)
        marks = np.hstack([np.full(len(each.runs), n) + len(sequences) * each.runs for n, each in enumerate(sequences)])
        runs, kept = np.cumsum(np.diff(2 * marks + held, prepend=-1) != 0), np.flatnonzero(held)
        windows = windows_within(runs)
        self._windows = windows[~held[windows[:, 0]]]
        self.windows, self.code = len(self._windows), PoseCode.fitted(self._poses[:, :3, 3])
        self.validation = Trial(
            lambda n: grid.project(*self._frame(kept[n]))[0], self._poses[kept], windows_within(runs[kept])
        )
        if not (self.windows and len(self.validation.windows)):
            raise BitlocError(f"{len(self._frames)} scans are too few to train and validate on. Give the whole drives.")

    def draw(self, count: int, rng: np.random.Generator, labelled: bool = False) -> Batch:
        """Each frame's points become A·(p + d). Its pose follows, to (R·Aᵀ, t − R·d)."""
        frames, size = rng.choice(self._windows, count).ravel(), (count * FRAMES, 3)
        shifts = rng.uniform(_SHIFTS[0], _SHIFTS[1], size) * (rng.random(size) < 0.5)
        turns = Rotation.from_euler(
            "xyz", rng.uniform(-_TURNS_DEG, _TURNS_DEG, size) * (rng.random(size) < 0.5), True
        ).as_matrix()
        persistent = self._persistent if labelled else None

        def varied(n: int) -> tuple[np.ndarray, np.ndarray]:
            (points, intensity), (sequence, number) = self._frame(frames[n]), self._frames[frames[n]]
            image, winners = self.grid.project(turns[n] @ (points + shifts[n, :, None]), intensity)
            static = np.zeros(len(winners) * labelled, bool)
            if labelled and sequence.labels:
                static[winners >= 0] = sequence.labels.static(sequence.numbers[number], points.shape[1])[
                    winners[winners >= 0]
                ]
            elif persistent:
                static[winners >= 0] = persistent.holds(self._placed(frames[n], points.T[winners[winners >= 0]]))
            return image, static

        poses = self._poses[frames] @ invert(make_pose(turns, (turns @ shifts[..., None])[..., 0]))
        return batch_of(
            list(thread_map(varied, range(len(frames)))), self.code.encode(poses).reshape(count, FRAMES, -1)
        )

    @cached_property
    def _persistent(self) -> StaticCells | None:
        """What most of the drives saw."""
        if all(sequence.labels for sequence in self._sequences):
            return None

        def seen() -> Iterator[tuple[np.ndarray, float]]:
            first = 0
            for sequence in self._sequences:
                along = np.cumsum(np.linalg.norm(np.diff(sequence.poses[:, :3, 3], axis=0), axis=1))
                chosen = first + np.unique(along // _STATIC_EVERY_M, return_index=True)[1]
                yield np.vstack(list(thread_map(self._voxels, chosen))), 1.0
                first += len(sequence.poses)

        return StaticCells.voted(seen(), _STATIC_VOXEL_M, len(self._sequences) / 2)

    def _voxels(self, frame: int) -> np.ndarray:
        points = self._placed(frame, self._frame(frame)[0].T)
        return points[thin(points, _STATIC_VOXEL_M, 0.0, np.inf, len(points))]

    def _placed(self, frame: int, points: np.ndarray) -> np.ndarray:
        """About the site's centre, since Oxford's coordinates are UTM."""
        return transform(self._poses[frame], points) - self.code.centre

    def _frame(self, frame: int) -> tuple[np.ndarray, np.ndarray | None]:
        sequence, n = self._frames[frame]
        return sequence.frame(n)
