"""What can be wrong with a calibration drive, and what to do about it."""

from typing import NamedTuple

import numpy as np

from bitloc.tracking.calibration.fitting import REACH_S, Mounting, gyro_rates
from bitloc.tracking.calibration.gyro import Gyro
from bitloc.tracking.calibration.witness import Steps

LIMITS = np.array([np.radians(0.5), 0.005, np.radians(0.1)])
"""A healthy rotation, offset and bias are good to these, at `SURENESS` deviations."""
SURENESS = 2.5
LEAST_STEPS = 30
_LEAST_SWAY, _LEAST_ACCELERATION = 0.05, 0.1  # rad/s and rad/s², RMS
_SMEAR_M = 0.5  # of the median return, in one sweep
_SHARP = 0.008  # rad/s: scans that follow the gyro this closely are not bent
_LEAST_NAMED_S = 0.45
HOW_TO_MOVE = "Roll, pitch and turn the rig to and fro by about 20 deg, a swing every two seconds, for half a minute"


class Problem(NamedTuple):
    name: str
    finding: str
    advice: str
    fatal: bool = True

    def __str__(self) -> str:
        return f"{self.name}: {self.finding}. {self.advice}."


def vibration(start: np.ndarray, end: np.ndarray, gyro: Gyro) -> list[Problem]:
    shaken = gyro.shakes(start, end)
    worst = np.interp(start[shaken], gyro.times, gyro.shaking).max(initial=0)
    finding = f"the gyro shakes by up to {worst:.2f} rad/s"
    return _skipped("vibration", finding, "Damp or stiffen the mount, or switch off what shakes it", start, end, shaken)


def blurred(steps: Steps, gyro: Gyro, mounting: Mounting | None) -> np.ndarray:
    """Point times undo a steady motion, but not a very quick or sudden one. Without them, any motion bends a sweep,
    unless the scans show that they were straightened already."""
    offset, sweep = mounting.offset if mounting else 0.0, np.minimum(steps.seconds, 0.1)
    turn, violent = np.linalg.norm(gyro_rates(steps, gyro, offset), axis=1) * sweep, gyro.jerks(steps.end - offset)
    smeared = ~steps.timed & (turn * steps.range + steps.metres / steps.seconds * sweep > _SMEAR_M)
    if mounting and (smeared & steps.seen).any():
        smeared &= np.median(mounting.misfits(steps, gyro)[smeared & steps.seen]) > _SHARP
    return np.convolve(violent | smeared, np.ones(3))[1:-1] > 0


def blur(steps: Steps, smeared: np.ndarray, deskewed: bool) -> list[Problem]:
    finding, advice = "the rig moves too far within a sweep", "Move more slowly and smoothly"
    found = _skipped("motion blur", finding, advice, steps.start, steps.end, smeared)
    if not found or deskewed or steps.timed.mean() > 0.5:
        return found
    # A sweep that is bent took time, and nothing says where in it the stamp lies.
    return [found[0]._replace(advice=f"{advice}, and record the driver's point times", fatal=True)]


def losses(steps: Steps, excused: np.ndarray, covered: np.ndarray) -> list[Problem]:
    """Of the steps that no other fault has taken."""
    kinds = (
        ("IMU gaps", "the IMU has no samples", "Record both sensors throughout, with no drops", ~covered),
        ("lost scans", "scans cannot be registered", "Keep the view clear, and move smoothly", ~steps.followed),
        ("weak geometry", "the surroundings do not fix every rotation", "Calibrate in a room or among buildings",
         steps.followed & ~steps.seen),
    )  # fmt: skip
    found = []
    for name, finding, advice, where in kinds:
        if (where & ~excused).mean() > 0.1:
            found += _skipped(name, finding, advice, steps.start, steps.end, where & ~excused)
    return found


def excitation(steps: Steps, gyro: Gyro, mounting: Mounting) -> tuple[list[Problem], np.ndarray | None]:
    """Also the only axis of turning, if there is just one. Noise is not motion, so the calmer sensor counts."""
    theirs = gyro_rates(steps, gyro, mounting.offset)
    values, axes = np.linalg.eigh(np.cov(steps.rates.T))
    _, second, first = np.sqrt(abs(np.minimum(values, np.linalg.eigvalsh(np.cov(theirs.T)))))
    mean, name = steps.rates.mean(axis=0), "too little excitation"
    if max(first, np.linalg.norm(mean)) < _LEAST_SWAY:
        return [Problem(name, "the rig hardly turns", HOW_TO_MOVE)], None
    if second < _LEAST_SWAY:
        axis = axes[:, 2] if first >= _LEAST_SWAY else mean / np.linalg.norm(mean)
        main = int(abs(axis).argmax())
        axis, others = axis * np.sign(axis[main]), " and ".join("xyz".replace("xyz"[main], ""))
        words = " ".join(f"{value + 0.0:.2f}" for value in axis.round(2))
        finding = (
            f"the rig turns about one axis only, the LiDAR's {'xyz'[main]} ({words}), so the rotation about it is open"
        )
        advice = f"Also tilt it to and fro about {others} by about 20 deg; take a vehicle over ramps, or use your hands"
        return [Problem(name, finding, advice)], axis
    change = np.diff(theirs, axis=0) / np.diff(steps.start)[:, None].clip(1e-3)
    if np.sqrt(np.square(change).sum(axis=1).mean()) < _LEAST_ACCELERATION:
        return [Problem(name, "the rate of turn changes too slowly to show the time offset", HOW_TO_MOVE)], None
    return [], None


def disagreement(steps: Steps, gyro: Gyro, fits: list[tuple[float, Mounting]], weights: np.ndarray) -> list[Problem]:
    """Whether the two sensors moved as one rigid body, on one steady clock."""
    (misfit, mounting), *rivals = fits
    mine, theirs = (
        rates - weights @ rates / weights.sum() for rates in (steps.rates, gyro_rates(steps, gyro, mounting.offset))
    )
    linear = np.linalg.lstsq(mine * weights[:, None], theirs * weights[:, None], rcond=None)[0]
    size, left = (np.median(np.linalg.norm(part, axis=1)) for part in (theirs, theirs - mine @ linear))
    scale = np.sqrt(weights @ np.square(theirs).sum(axis=1) / (weights @ np.square(mine).sum(axis=1)))
    if left > 0.3 * size or abs(mounting.offset) > REACH_S:
        finding = f"the gyro does not turn as the scans do, at any time offset up to {REACH_S:.0f} s"
        advice = "Check that both are from this drive, on one clock, and fixed to one rigid frame"
    elif abs(scale - 1) > 0.05:
        finding, advice = f"the gyro turns {scale:.2f} times as fast as the scans", "Give its rates in rad/s"
    elif np.linalg.det(linear) < 0 and misfit > 2 * left:
        finding, advice = "the gyro's axes are left-handed", "Mend the sign or the order of its columns"
    elif any(cost < 1.5 * misfit and abs(other.offset - mounting.offset) > 0.05 for cost, other in rivals):
        return [Problem("too little excitation", "the motion repeats, so several time offsets fit", "Vary the rhythm")]
    else:
        return []
    return [Problem("disagreement", finding, advice)]


def doubt(deviations: tuple[float, float, float]) -> list[Problem]:
    turn, late, bias = bounds = SURENESS * np.array(deviations)
    if (bounds < LIMITS).all():
        return []
    finding = (
        f"the result is good only to {np.degrees(turn):.2f} deg, {1e3 * late:.1f} ms and {np.degrees(bias):.2f} deg/s"
    )
    return [Problem("too uncertain", finding, f"{HOW_TO_MOVE} or longer, in a room or among buildings")]


def _skipped(
    name: str, finding: str, advice: str, start: np.ndarray, end: np.ndarray, where: np.ndarray
) -> list[Problem]:
    if (seconds := (end - start)[where].sum()) < _LEAST_NAMED_S:
        return []
    span = f"{start[where].min() - start[0]:.1f} and {end[where].max() - start[0]:.1f} s"
    return [Problem(name, f"{finding} for {seconds:.1f} s between {span}, which were skipped", advice, False)]
