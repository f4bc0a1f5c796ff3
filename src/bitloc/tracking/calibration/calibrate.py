"""Calibrating an IMU from a recorded drive."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bitloc.errors import BitlocError
from bitloc.io.drives import Drive, as_drive
from bitloc.io.imu import settled_imu
from bitloc.io.poses import read_imu_samples
from bitloc.io.stamps import lived_twice
from bitloc.progress import Progress, silent
from bitloc.tracking.calibration import fitting, health
from bitloc.tracking.calibration.gyro import Gyro
from bitloc.tracking.calibration.health import Problem
from bitloc.tracking.calibration.result import ImuCalibration
from bitloc.tracking.calibration.witness import Steps, witness
from bitloc.tracking.settings import Settings

File = str | os.PathLike[str]
_MOST_SCANS = 900
_GOOD_ENOUGH = 0.6  # of the limits: a first pass that is this sure needs no second


class _Outcome(NamedTuple):
    result: ImuCalibration
    improvable: bool
    """Whether the gyro is known well enough to help the scans, and they need it."""


def calibrate(
    drive: Drive | File, imu: File | np.ndarray, progress: Progress = silent,
    on_problem: Callable[[str], None] = lambda problem: None,
) -> ImuCalibration:  # fmt: skip
    """Find the IMU's rotation, time offset and gyro bias from a drive that turns about at least two axes.

    `imu` is a log, a topic of the drive's bag, or (N, 7) samples. `on_problem` hears of each kind of fault as soon as
    it is known. Of a long drive, the part that turns most is used.
    """
    drive = as_drive(drive)
    gyro, said = _gyro_of(drive, imu), set()
    indices = _liveliest(drive.stamps, gyro)

    def tell(problems: list[Problem]) -> None:
        for problem in problems:
            if problem.name not in said:
                said.add(problem.name)
                on_problem(str(problem))

    stamps = drive.stamps[indices]
    tell(health.vibration(stamps[:-1], stamps[1:], gyro))
    result, improvable = _judged(witness(drive, indices, gyro, None, progress), gyro, drive.deskewed, tell)
    if improvable:
        x, y, z = result.gyro_bias
        rough = Settings(
            R_imu_lidar=result.R_imu_lidar, imu_time_offset=result.time_offset_s, initial_gyro_bias=(x, y, z)
        )
        second = _judged(witness(drive, indices, gyro, rough, progress), gyro, drive.deskewed, tell).result
        result = min(result, second, key=_doubt)
    return result


def _doubt(result: ImuCalibration) -> tuple[bool, float]:
    return not result.healthy, np.divide(result.deviations or np.inf, health.LIMITS).max()


def _gyro_of(drive: Drive, imu: File | np.ndarray) -> Gyro:
    if drive.stamps_assumed:
        raise BitlocError("The scans have no stamps to set against the IMU's. Add a times.txt.")
    if len(drive) < 2:
        raise BitlocError(f"One scan shows no motion. {health.HOW_TO_MOVE}, and give that drive.")
    if lived_twice(drive.stamps).any():
        raise BitlocError("The scans' clock jumps back and passes the same times again. Split the recording there.")
    if not isinstance(imu, np.ndarray):
        samples = read_imu_samples(imu, drive, mounted=False)
    elif imu.ndim == 2 and imu.shape[1] == 7 and imu.dtype.kind in "fiu":
        samples = settled_imu("the IMU samples", imu[np.isfinite(imu).all(axis=1)].astype(float))
    else:
        raise BitlocError(f"IMU samples are (N, 7) numbers: stamp, gx, gy, gz, ax, ay, az. These are {imu.shape}.")
    times, first, last = samples[:, 0], drive.stamps.min(), drive.stamps.max()
    during = (times > first - 2 * fitting.REACH_S) & (times < last + 2 * fitting.REACH_S)
    if during.sum() < 10:
        raise BitlocError(
            f"The IMU log ({times[0]:.1f} to {times[-1]:.1f} s) has hardly a sample during the scans ({first:.1f} to "
            f"{last:.1f} s). Record both on the same clock."
        )
    return Gyro(times[during], samples[during, 1:4])


def _liveliest(stamps: np.ndarray, gyro: Gyro) -> range:
    """The run of scans in which the gyro sways most about its second axis, vibration aside."""
    if len(stamps) <= _MOST_SCANS:
        return range(len(stamps))
    start, end = stamps[:-1], stamps[1:]
    rates = gyro.turns(start, end) / (end - start).clip(1e-3)[:, None]
    rates = rates.clip(-1, 1) * (gyro.covers(start, end) & ~gyro.shakes(start, end))[:, None]
    firsts = range(0, len(stamps) - _MOST_SCANS + 1, _MOST_SCANS // 30)
    first = max(firsts, key=lambda n: np.linalg.eigvalsh(np.cov(rates[n : n + _MOST_SCANS].T))[1])
    return range(first, first + _MOST_SCANS)


def _judged(steps: Steps, gyro: Gyro, deskewed: bool, tell: Callable[[list[Problem]], None]) -> _Outcome:
    """Which steps are bad depends on the time offset, so they are sifted once without it and once with."""
    mounting, problems, usable = None, [], steps
    for _ in range(2 if len(steps.start) else 0):
        start, end = (at - (mounting.offset if mounting else 0.0) for at in steps[:2])
        covered, shaken, smeared = (
            gyro.covers(start, end),
            gyro.shakes(start, end),
            health.blurred(steps, gyro, mounting),
        )
        problems = health.vibration(start, end, gyro) + health.blur(steps, smeared, deskewed)
        problems += health.losses(steps, shaken | smeared, covered)
        usable = steps.where(steps.seen & covered & ~shaken & ~(smeared & (steps.timed | bool(mounting))))
        if len(usable.start) < health.LEAST_STEPS:
            break
        fits = fitting.search(usable, gyro)
        mounting = fits[0][1]
    used, timed = float(usable.seconds.sum()), bool(2 * steps.timed.sum() > len(steps.timed))
    spread, axis, improvable = None, None, False
    if mounting is None or len(usable.start) < health.LEAST_STEPS:
        problems.append(Problem("too little data", f"only {used:.1f} s of the drive are usable", health.HOW_TO_MOVE))
    else:
        mounting, weights = fitting.polish(usable, gyro, mounting.offset)
        spread = fitting.deviations(usable, gyro, mounting, weights)
        faults, axis = health.excitation(usable, gyro, mounting)
        faults = faults or health.disagreement(usable, gyro, fits, weights)
        improvable = not faults and (health.SURENESS * np.array(spread) > _GOOD_ENOUGH * health.LIMITS).any()
        problems += faults or health.doubt(spread)
    tell([problem for problem in problems if not (improvable and problem.fatal)])
    result = ImuCalibration(
        not any(problem.fatal for problem in problems), tuple(map(str, problems)),
        *(mounting or fitting.Mounting(np.eye(3), 0.0, np.zeros(3))), spread, axis, used,
        float(steps.seconds.sum()) - used, timed,
    )  # fmt: skip
    return _Outcome(result, bool(improvable))
