"""Describing a trajectory, an IMU log or a run."""

from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.io.imu import is_imu_log, read_imu
from bitloc.io.tables import read_table
from bitloc.io.trajectories import read_described
from bitloc.report.findings import Inspection, command, rounded, timing
from bitloc.report.run_files import Run

_FASTEST = 70.0  # m/s


def describe_table(path: Path) -> Inspection:
    with path.open("rb") as stream:
        if bytes(2) in stream.read(4096):
            raise BitlocError(f"{path} is not a scan, a bag or a text table. Unpack or convert it first.")
    if path.suffix.lower() != ".json" and is_imu_log(read_table(path)):
        return _describe_imu(path)
    trajectory, form = read_described(path)
    positions = trajectory.poses[:, :3, 3]
    steps, size = np.linalg.norm(np.diff(positions, axis=0), axis=1), np.ptp(positions, axis=0)
    found = Inspection("trajectory", str(path), {"poses": len(trajectory), "read_as": form})
    found.facts.update(length_m=rounded(steps.sum()), size_m=rounded(size), first_m=rounded(positions[0], 3))
    if trajectory.stamps_assumed:
        found.problems.append("It has no stamps, so pairs with scans by order, and needs one pose for each.")
    else:
        facts, problems = timing(trajectory.stamps, "poses")
        speeds = steps / np.diff(trajectory.stamps)
        found.facts.update(facts, top_speed_mps=rounded(speeds.max(initial=0)))
        found.problems.extend(problems)
        if (leaps := np.flatnonzero((speeds > _FASTEST) & (steps > 1))).size:
            found.problems.append(
                f"It moves faster than {_FASTEST:.0f} m/s {len(leaps)} times, first at "
                f"{trajectory.stamps[leaps[0]]:.3f} s. Check that positions are metres, in one frame."
            )
    if len(trajectory) > 1 and size[:2].max() < 0.05:
        found.problems.append("It hardly moves. Check that positions are metres, and not latitude and longitude.")
    found.next.extend([command("build", "DRIVE", "--poses", path, "-o", "site"), command("evaluate", "RUN", path)])
    return found


def _describe_imu(path: Path) -> Inspection:
    samples = read_imu(path)
    facts, problems = timing(samples[:, 0], "samples")
    facts = {"samples": len(samples), **facts, "median_acceleration": rounded(np.median(samples[:, 4:], axis=0))}
    return Inspection("IMU log", str(path), facts, problems, [command("odometry", "DRIVE", "--imu", path, "-o", "run")])


def describe_run(path: Path) -> Inspection:
    poses = Run(path).poses
    found = int(np.isfinite(poses[:, 0, 0]).sum())
    problems = [f"{len(poses) - found} scans have no pose; scans.csv says why."] if found < len(poses) else []
    facts = {"scans": len(poses), "with_a_pose": found}
    return Inspection(
        "run",
        str(path),
        facts,
        problems,
        [command("evaluate", path, "REFERENCE"), command("report", path, "--reference", "REFERENCE")],
    )
