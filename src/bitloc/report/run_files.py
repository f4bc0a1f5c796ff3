"""The tables of a run's folder: `scans.csv`, and `run.json`, which marks the folder as ours."""

import csv
import json
import warnings
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.poses import make_pose
from bitloc.io.drafts import drafted, settle
from bitloc.io.tables import LARGEST_NUMBER, read_text
from bitloc.io.trajectories import pose_cells

if TYPE_CHECKING:  # reading a run needs no kernels
    from bitloc.site.estimate import Estimate

MARKER, TABLE, POSES, FORMAT = "run.json", "scans.csv", "poses.tum", "bitloc-run"
STATES = ("tracking", "degraded", "coasting", "searching")
_POSE_COLUMNS = ("x", "y", "z", "qx", "qy", "qz", "qw")
COLUMNS = (
    "index", "stamp", "state", *_POSE_COLUMNS, "fit", "rival_fit", "milliseconds", "reason", "deviation", "weak",
    "weak_directions", "covariance",
)  # fmt: skip
_UPPER = np.triu_indices(6)
_TRIANGLE = " ".join(["%.6g"] * 21)


@dataclass(frozen=True)
class About:
    """What `run.json` says."""

    stamps_assumed: bool = False
    mode: str = "tracking"
    """Or "independent", or "odometry"."""
    drive: str = ""
    topic: str = ""
    frame: str = ""
    """Of the scans, if they came from a bag."""
    scans: int = 0
    """In the drive. A run that was cut short has fewer rows."""

    def save(self, folder: Path) -> None:
        with drafted(folder / MARKER) as draft:
            draft.write_text(json.dumps({"format": FORMAT, **asdict(self)}))

    @classmethod
    def load(cls, folder: Path) -> "About":
        said, usual = json.loads(read_text(folder / MARKER)) if (folder / MARKER).is_file() else {}, asdict(cls())
        if wrong := [name for name in usual if name in said and type(said[name]) is not type(usual[name])]:
            raise ValueError(f"{wrong[0]} in {MARKER}")
        return cls(**{name: said.get(name, value) for name, value in usual.items()})


def row_of(index: int, stamp: float, estimate: "Estimate", seconds: float, reason: str) -> list[Any]:
    pose, covariance = estimate.T_map_sensor, estimate.covariance
    weak = ("{} {:.3f} {:.3f} {:.3f} {:.2f}".format(each.kind, *each.axis, each.strength) for each in estimate.weak)
    return [
        index, f"{stamp:.6f}", estimate.state, *([""] * 7 if pose is None else pose_cells(pose)),
        f"{estimate.fit:.3f}", f"{estimate.rival_fit:.3f}", f"{1e3 * seconds:.2f}", reason,
        "" if covariance is None else f"{np.sqrt(np.trace(covariance[:3, :3])):.3f}",
        len(estimate.weak), " / ".join(weak),
        "" if covariance is None else _TRIANGLE % tuple(covariance[_UPPER].tolist()),
    ]  # fmt: skip


class Run:
    """A run as it was saved, with a row for every scan. A number that a scan lacks is NaN."""

    def __init__(self, folder: Path):
        self.folder = folder
        settle(folder)
        if not (folder / TABLE).is_file():
            raise BitlocError(
                f"{folder} is not a run: it has no {TABLE}. "
                "Give the folder that `bitloc localize` wrote, or a TUM file."
            )
        try:
            header, *rows = filter(None, csv.reader(read_text(folder / TABLE).splitlines()))
            if not rows:
                raise BitlocError(f"The run {folder} holds no scans. Localize again.")
            self._count, self._cells = len(rows), dict(zip(header, zip(*rows, strict=True), strict=True))
            if missing := {"stamp", "state", *_POSE_COLUMNS}.difference(header):
                raise self._damaged(f"it has no column {min(missing)}")
            self.stamps = np.asarray_chkfinite(self.numbers("stamp"))
            self.states = np.array([STATES.index(state) for state in self._cells["state"]], np.uint8)
            self.poses, self.about = self._poses(), About.load(folder)
        except BitlocError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, csv.Error) as error:
            raise self._damaged(error) from error
        self.found = np.isfinite(self.poses[:, 0, 0])
        if len(self) < self.about.scans:
            message = f"The run {folder} is unfinished: it has {len(self)} of its drive's {self.about.scans} scans."
            warnings.warn(message, BitlocWarning, stacklevel=2)

    def __len__(self) -> int:
        return self._count

    def words(self, column: str) -> tuple[str, ...]:
        return self._cells.get(column, ("",) * len(self))

    def numbers(self, column: str, width: int = 1) -> np.ndarray:
        """(N,), or (N, width) for cells that hold several."""
        cells, values = self.words(column), np.full((len(self), width), np.nan)
        try:
            filled = np.fromiter(map(bool, cells), bool)
            values[filled] = np.array(" ".join(cells).split(), np.float64).reshape(filled.sum(), width)
        except ValueError as error:
            raise self._damaged(f"in the column {column}") from error
        values[abs(values) >= LARGEST_NUMBER] = np.nan
        return values if width > 1 else values[:, 0]

    @cached_property
    def covariances(self) -> np.ndarray:
        """(N, 6, 6)."""
        full = np.empty((len(self), 6, 6))
        full[:, _UPPER[0], _UPPER[1]] = full[:, _UPPER[1], _UPPER[0]] = self.numbers("covariance", 21)
        return full

    @cached_property
    def weak(self) -> list[tuple[int, str, tuple[float, ...]]]:
        """For each weak direction: its scan, kind and axis."""
        cells = enumerate(self.words("weak_directions"))
        listed = ((scan, each.split()) for scan, cell in cells if cell for each in cell.split("/"))
        try:
            return [(scan, kind, (float(x), float(y), float(z))) for scan, (kind, x, y, z, _) in listed]
        except ValueError as error:
            raise self._damaged("in the column weak_directions") from error

    def _poses(self) -> np.ndarray:
        values = np.column_stack([self.numbers(name) for name in _POSE_COLUMNS])
        found, poses = np.isfinite(values).all(axis=1), np.full((len(values), 4, 4), np.nan)
        if found.any():
            poses[found] = make_pose(Rotation.from_quat(values[found, 3:]).as_matrix(), values[found, :3])
        return poses

    def _damaged(self, cause: object) -> BitlocError:
        return BitlocError(
            f"The run {self.folder} is not as bitloc wrote it ({cause}). Localize again, or give its poses.tum."
        )
