"""Made-up runs of any length, for the report's tests and its benchmark."""

import csv

import numpy as np

from bitloc import Estimate, State, Trajectory, WeakDirection
from bitloc.geometry.poses import make_pose, yaw_rotation
from bitloc.report.run_files import COLUMNS, About, row_of

LOST = "another pose fits about as well"


def write_run(folder, states, errors=None, about=None, start=1e9):
    """A scan every 0.1 s and 0.5 m along a spiral, each that many metres off. Returns the true trajectory."""
    count, rng = len(states), np.random.default_rng(0)
    angle = np.sqrt(np.arange(count) / 4 + 9)
    truth = Trajectory(
        start + np.arange(count) / 10,
        make_pose(yaw_rotation(angle), 4 * angle[:, None] * np.column_stack([np.cos(angle), np.sin(angle), 0 * angle])),
    )
    poses = truth.poses.copy()
    poses[:, 0, 3] += rng.normal(0, 0.01, count) + (0 if errors is None else errors)
    sharp, slid = np.diag([4e-4] * 3 + [1e-6] * 3), np.diag([4.0, 4e-4, 4e-4] + [1e-6] * 3)
    free = (WeakDirection("translation", np.eye(3)[0], 0.99), WeakDirection("rotation", np.eye(3)[2], 0.8))
    folder.mkdir(parents=True, exist_ok=True)
    (about or About()).save(folder)
    with (folder / "scans.csv").open("w", newline="") as table:
        rows = csv.writer(table)
        rows.writerow(COLUMNS)
        for index, (state, seconds) in enumerate(zip(map(State, states), rng.lognormal(-6.5, 0.3, count), strict=True)):
            if state is State.SEARCHING:
                estimate = Estimate(state, reason=LOST)
            else:
                estimate = Estimate(
                    state, poses[index], *((slid, free) if state is State.DEGRADED else (sharp, ())), 0.8
                )
            rows.writerow(row_of(index, truth.stamps[index], estimate, seconds, estimate.reason))
    return truth


def long_states(count):
    return np.resize(
        np.repeat(["searching", "tracking", "degraded", "tracking", "coasting"], [9, 700, 200, 400, 5]), count
    )
