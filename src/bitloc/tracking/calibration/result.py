"""What a calibration answers with, and its file."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError
from bitloc.geometry.poses import checked_pose, make_pose
from bitloc.io.drafts import drafted
from bitloc.io.faults import reading
from bitloc.io.tables import read_text

_FORMAT, _VERSION, _MAX_BYTES = "bitloc-calibration", 1, 1_000_000


@dataclass(frozen=True, eq=False)
class ImuCalibration:
    """Unless it is `healthy`, the numbers are only the best that could be made of the drive."""

    healthy: bool
    problems: tuple[str, ...]
    """Each is a fault's name, a colon, what was found and what to do. A healthy result may have skipped some."""
    R_imu_lidar: np.ndarray
    time_offset_s: float
    """Add it to IMU stamps to get LiDAR time."""
    gyro_bias: np.ndarray
    """rad/s, in the IMU's axes."""
    deviations: tuple[float, float, float] | None = None
    """Of those three, in rad, s and rad/s; None if nothing could be fitted."""
    undetermined_axis: np.ndarray | None = None
    """In the LiDAR's axes: the only one that the drive turned about, which leaves the rotation about it open."""
    used_s: float = 0.0
    skipped_s: float = 0.0
    timed: bool = True
    """Whether the scans had point times. If not, the offset is to the middle of a sweep that was not deskewed."""

    def __str__(self) -> str:
        verdict = "Healthy" if self.healthy else "Not healthy"
        lines = [f"{verdict}: used {self.used_s:.1f} s of the drive and skipped {self.skipped_s:.1f} s."]
        lines += [f"  {problem[0].upper()}{problem[1:]}" for problem in self.problems]
        if not (self.healthy and self.deviations):
            return "\n".join(lines)
        turn, late, bias = self.deviations
        angle = np.degrees(Rotation.from_matrix(self.R_imu_lidar).magnitude())
        lines.append(f"R_imu_lidar, a turn of {angle:.2f} deg (deviation {np.degrees(turn):.2f}):")
        lines += ["  " + " ".join(f"{value + 0.0:10.6f}" for value in row.round(6)) for row in self.R_imu_lidar]
        lines.append(f"Add {1e3 * self.time_offset_s:.1f} ms to IMU stamps (deviation {1e3 * late:.1f}).")
        if not self.timed:
            lines.append("  The scans have no point times, so their stamps are taken to be when they were measured.")
        rates = " ".join(f"{value:.3f}" for value in np.degrees(self.gyro_bias))
        return "\n".join([*lines, f"Gyro bias: {rates} deg/s (deviation {np.degrees(bias):.3f})."])

    def to_json(self) -> dict[str, Any]:
        fields = {name: np.asarray(value).tolist() for name, value in asdict(self).items()}
        return {"format": _FORMAT, "version": _VERSION, **fields}

    def save(self, path: str | os.PathLike[str]) -> None:
        """To a new file, or over an earlier calibration."""
        read_mounting(self)
        check_destination(Path(path))
        with drafted(Path(path)) as draft:
            draft.write_text(json.dumps(self.to_json(), indent=1) + "\n", "utf-8")


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise BitlocError(f"Cannot write {path}: its folder does not exist.")
    if path.exists() and _stored(path).get("format") != _FORMAT:
        raise BitlocError(f"{path} is not a calibration, so it was left alone. Give -o another name.")


def read_mounting(source: ImuCalibration | Path) -> tuple[np.ndarray, float, tuple[float, float, float]]:
    """The rotation, the time offset and the bias, if they are healthy."""
    stored, name = (_stored(source), str(source)) if isinstance(source, Path) else (source.to_json(), "The calibration")
    try:
        newer, healthy = stored.get("version", _VERSION) > _VERSION, stored.get("healthy", True) is True
        pose = make_pose(np.array(stored["R_imu_lidar"], float).reshape(3, 3), np.zeros(3))
        offset, x, y, z = np.asarray_chkfinite([stored["time_offset_s"], *stored["gyro_bias"]], float).tolist()
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise BitlocError(
            f"{name} is not a calibration: JSON with the numbers R_imu_lidar, time_offset_s and gyro_bias. "
            "Make one with `bitloc calibrate -o FILE`."
        ) from error
    if newer:
        raise BitlocError(f"{name} is from a newer bitloc. Upgrade bitloc.")
    if not healthy:
        raise BitlocError(f"{name} is not healthy. Mend the problems that it names, and calibrate again.")
    return checked_pose(pose, f"{name}'s R_imu_lidar")[:3, :3], offset, (x, y, z)


def _stored(path: Path) -> dict[str, Any]:
    """Empty for a file of another kind."""
    with reading(path):
        if path.is_dir() or path.stat().st_size > _MAX_BYTES:
            return {}
        try:
            stored = json.loads(read_text(path))
        except (ValueError, RecursionError):
            return {}
    return stored if isinstance(stored, dict) else {}
