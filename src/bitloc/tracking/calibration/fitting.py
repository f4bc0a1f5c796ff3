"""Fitting the gyro's rates to the LiDAR's: gyro(t − offset) = R · lidar(t) + bias."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.spatial.transform import Rotation

from bitloc.tracking.calibration.gyro import Gyro
from bitloc.tracking.calibration.witness import Steps

REACH_S = 1.0
_GRID_S, _BLOCKS = 0.02, 8
_OUTLIER, _LEAST_MISFIT = 4.0, 0.003  # in median misfits; rad/s


class Mounting(NamedTuple):
    rotation: np.ndarray
    offset: float
    bias: np.ndarray

    def misfits(self, steps: Steps, gyro: Gyro) -> np.ndarray:
        """rad/s, for each step."""
        return np.linalg.norm(gyro_rates(steps, gyro, self.offset) - steps.rates @ self.rotation.T - self.bias, axis=1)


def gyro_rates(steps: Steps, gyro: Gyro, offset: float) -> np.ndarray:
    return gyro.turns(steps.start - offset, steps.end - offset) / steps.seconds[:, None]


def search(steps: Steps, gyro: Gyro) -> list[tuple[float, Mounting]]:
    """Each offset that fits better than those beside it, with its median misfit, best first."""
    offsets = np.arange(-REACH_S, REACH_S + _GRID_S / 2, _GRID_S)
    found = [_robust(steps, gyro, offset, 2)[0] for offset in offsets]
    costs = np.array([np.inf, *(np.median(each.misfits(steps, gyro)) for each in found), np.inf])
    dips = np.flatnonzero((costs[1:-1] <= costs[:-2]) & (costs[1:-1] <= costs[2:]))
    polished = [polish(steps, gyro, offsets[n])[0] for n in dips[np.argsort(costs[dips + 1])][:4]]
    return sorted(((float(np.median(each.misfits(steps, gyro))), each) for each in polished), key=lambda pair: pair[0])


def polish(steps: Steps, gyro: Gyro, offset: float) -> tuple[Mounting, np.ndarray]:
    """The best fit near an offset, and the weight that each step had in it."""
    for _ in range(2):
        weights = _robust(steps, gyro, offset, 4)[1]
        mounting = _best_near(steps, gyro, offset, weights)
        offset = mounting.offset
    return mounting, weights


def deviations(steps: Steps, gyro: Gyro, mounting: Mounting, weights: np.ndarray) -> tuple[float, float, float]:
    """By leaving out each stretch of the drive in turn. Odometry's errors last for many scans, which a formula for
    independent ones would miss."""
    blocks, changes = np.arange(len(weights)) * _BLOCKS // len(weights), []
    for block in range(_BLOCKS):
        other = _best_near(steps, gyro, mounting.offset, weights * (blocks != block) + 1e-12)
        turn = Rotation.from_matrix(other.rotation @ mounting.rotation.T).as_rotvec()
        changes.append([*turn, other.offset, *other.bias])
    turn, late, bias = (np.sqrt(part.sum()) for part in np.split((_BLOCKS - 1) * np.var(changes, axis=0), [3, 4]))
    return float(turn), float(late), float(bias)


def _best_near(steps: Steps, gyro: Gyro, offset: float, weights: np.ndarray) -> Mounting:
    def cost(trial: float) -> float:
        return float(weights @ _aligned(steps, gyro, trial, weights)[1] ** 2)

    bounds = (offset - 1.5 * _GRID_S, offset + 1.5 * _GRID_S)
    return _aligned(steps, gyro, float(minimize_scalar(cost, bounds=bounds, options={"xatol": 2e-5}).x), weights)[0]


def _robust(steps: Steps, gyro: Gyro, offset: float, rounds: int) -> tuple[Mounting, np.ndarray]:
    covered = gyro.covers(steps.start - offset, steps.end - offset) + 1e-12
    weights = covered
    for _ in range(rounds):
        mounting, misfits = _aligned(steps, gyro, offset, weights)
        # Equal up to the limit: a pose's error enters two steps with opposite signs, and must be left to cancel.
        weights = covered * np.minimum(_OUTLIER * max(np.median(misfits), _LEAST_MISFIT) / (misfits + 1e-12), 1) ** 4
    return mounting, weights


def _aligned(steps: Steps, gyro: Gyro, offset: float, weights: np.ndarray) -> tuple[Mounting, np.ndarray]:
    """Kabsch's rotation between the rates about their means, with each step's misfit."""
    theirs, mine, shares = gyro_rates(steps, gyro, offset), steps.rates, weights / weights.sum()
    left, _, right = np.linalg.svd((theirs - shares @ theirs).T * shares @ (mine - shares @ mine))
    rotation = left * (1, 1, np.linalg.det(left @ right)) @ right
    apart = theirs - mine @ rotation.T
    return Mounting(rotation, offset, shares @ apart), np.linalg.norm(apart - shares @ apart, axis=1)
