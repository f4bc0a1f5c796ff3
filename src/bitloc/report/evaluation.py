"""Comparing a run or a trajectory with a reference."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import pose_difference
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.poses import Given, read_poses
from bitloc.report.run_files import Run

RIGHT_M, RIGHT_DEG, WRONG_M = 0.5, 5.0, 2.0
_MAX_GAP_S = 0.25  # over a longer one, an interpolated reference is no longer good to centimetres


@dataclass(frozen=True)
class Spread:
    mean: float
    median: float
    p95: float
    worst: float

    @classmethod
    def of(cls, errors: np.ndarray) -> "Spread | None":
        return cls(float(errors.mean()), *np.percentile(errors, [50, 95, 100]).tolist()) if len(errors) else None


@dataclass(frozen=True)
class Evaluation:
    scans: int
    """Those that the reference covers, with or without a pose."""
    unpaired: int
    localized: int
    right: int
    wrong: int
    right_share: float
    position_m: Spread | None
    angle_deg: Spread | None

    def __str__(self) -> str:
        lines = [
            f"Right   {self.right} of {self.scans} scans ({self.right_share:.1%}), "
            f"within {RIGHT_M} m and {RIGHT_DEG:.0f} deg",
            f"Wrong   {self.wrong}, more than {WRONG_M:.0f} m off",
            f"No pose {self.scans - self.localized}",
        ]
        if self.unpaired:
            lines.append(f"Left out: {self.unpaired} scans at times that the reference does not cover")
        if self.position_m and self.angle_deg:
            lines.append(f"{'Error':14}{'mean':>9}{'median':>9}{'95%':>9}{'worst':>9}")
            for name, spread in (("position (m)", self.position_m), ("angle (deg)", self.angle_deg)):
                lines.append(f"{name:14}" + "".join(f"{value:9.3f}" for value in vars(spread).values()))
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Comparison:
    """For each scan, the reference's pose and the errors in metres and degrees; NaN where there is none."""

    true: np.ndarray
    distance: np.ndarray
    angle: np.ndarray

    def summary(self) -> Evaluation:
        scans, found = int(np.isfinite(self.true[:, 0, 0]).sum()), np.isfinite(self.distance)
        errors = self.distance[found], self.angle[found]
        right, wrong = (int(flags.sum()) for flags in _judged(*errors))
        spreads = map(Spread.of, errors)
        return Evaluation(scans, len(found) - scans, int(found.sum()), right, wrong, right / scans, *spreads)


def right_and_wrong(estimated: np.ndarray, true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _judged(*pose_difference(estimated, true))


def _judged(distance: np.ndarray, angle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (distance <= RIGHT_M) & (angle <= RIGHT_DEG), distance > WRONG_M


def evaluate(run: Given, reference: Given, topic: str | None = None) -> Evaluation:
    """Pair by stamp and measure, without aligning the two. In a run, a scan with no pose counts as not right.

    Poses with no stamps pair by order. `topic` chooses the LiDAR if the reference is a bag with several.
    """
    if not isinstance(run, Trajectory) and Path(run).is_dir():
        return compare(Run(Path(run)), reference, topic).summary()
    return compare(read_poses(run, topic=topic), reference, topic).summary()


def compare(run: Run | Trajectory, reference: Given, topic: str | None = None) -> Comparison:
    stamps, stamps_assumed = run.stamps, isinstance(run, Run) and run.about.stamps_assumed
    by_order = isinstance(run, Trajectory) and run.stamps_assumed
    reference = read_poses(reference, topic=topic)
    if by_order or reference.stamps_assumed:
        if len(stamps) != len(reference):
            raise BitlocError(
                f"The run has {len(stamps)} scans and the reference {len(reference)} poses, and one has no stamps, so "
                "they cannot be paired. Put its times.txt beside it, or give one pose a scan."
            )
        stamps = reference.stamps
    true, paired = reference.at(stamps, 0.0 if stamps_assumed else _MAX_GAP_S)
    overlapping = (stamps >= reference.stamps[0]) & (stamps <= reference.stamps[-1])
    if not paired.any() or paired.sum() <= overlapping.sum() / 2 or (stamps_assumed and not paired.all()):
        remedy = (
            "The scans had no stamps: put a times.txt beside them and localize again"
            if stamps_assumed
            else "Give the reference of this drive, on the same clock"
        )
        raise BitlocError(
            f"The clocks do not match: {paired.sum()} of {len(stamps)} stamps pair up. "
            f"The run goes from {stamps.min():.3f} to {stamps.max():.3f} s, "
            f"the reference from {reference.stamps[0]:.3f} to {reference.stamps[-1]:.3f} s. {remedy}."
        )
    true[~paired] = np.nan
    return Comparison(true, *pose_difference(run.poses, true))
