"""The registration core: refine a pose along the directions that are seen, and hold the others at the prior."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from bitloc.geometry.small import block_at
from bitloc.jit import kernel
from bitloc.registration.diagnosis import FIRM, SEEN, Diagnosis, diagnose_matches
from bitloc.registration.equations import NORMAL, RESIDUAL, advance, cost, normal_equations, room_for_rows
from bitloc.registration.solver import Report, solve
from bitloc.registration.steps import moved, solved, step_between, travel

MIN_MATCHES = 30
_MAX_ROUNDS, _MAX_HALVINGS = 10, 3
_FROZEN_STEPS = 3  # a step on frozen matches costs a twentieth of matching again
_SETTLED = 0.1  # in kernel widths: a shorter step changes too few matches to be worth new ones
_STIFF = 1e6
_COVARIANCE_INFLATION = 16  # residuals of neighbouring points are far from independent
_COVARIANCE_FLOOR = np.diag([0.01**2] * 3 + [np.radians(0.1) ** 2] * 3)


class Problem(Protocol):
    """Source points against a target. Any prefix of the points is an even sample."""

    @property
    def phases(self) -> np.ndarray: ...

    @property
    def noisiest_tilt(self) -> float:
        """Beyond this, a match's tilt lowers its weight but is not taken for noise."""

    def match(self, pose: np.ndarray, motion: np.ndarray, count: int) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Alignment:
    pose: np.ndarray
    motion: np.ndarray
    """During the sweep; empty if that was not solved for."""
    diagnosis: Diagnosis
    information: np.ndarray
    """The Gauss-Newton matrix of pose and motion."""
    variance: float
    """Of the residuals, weighted."""
    matches: np.ndarray
    costs: list[float]
    """Since the points or the held directions last changed. They never rise."""
    rounds: int
    settled: bool
    solver: Report

    @cached_property
    def _responses(self) -> tuple[np.ndarray, np.ndarray]:
        """The inverse information of what is measured, and the step that follows when a held component is moved."""
        information, held = self.information, np.zeros_like(self.information)
        held[:6, :6], eye = self.diagnosis.held, np.eye(len(information))
        if not held.any():
            return solved(information + 1e-9 * eye, eye), held[:, :6]
        free = eye - held
        measured = free @ solved(free @ information @ free + held + 1e-9 * eye, free)
        return measured, (held - measured @ information @ held)[:, :6]

    @property
    def slides(self) -> np.ndarray:
        """(k, 6) the weak twists, each with the small turn or shift that keeps the clouds together as it goes."""
        return self.diagnosis.weak_twists @ self._responses[1][:6].T

    def covariance(self, prior: np.ndarray | None = None, phase: float = 0.0, doubt: float = 1.0) -> np.ndarray:
        """Of the pose `phase` sweeps after the middle one. Held directions are not measured, so keep `prior`'s."""
        (measured, slide), eye = self._responses, np.eye(len(self.information))
        at_phase = eye[:6] + phase * eye[6:] if len(eye) > 6 else eye
        covariance = (
            doubt * _COVARIANCE_INFLATION * self.variance * at_phase @ measured @ at_phase.T + _COVARIANCE_FLOOR
        )
        if prior is not None:
            covariance += at_phase @ slide @ prior @ slide.T @ at_phase.T
        return (covariance + covariance.T) / 2


def refine(
    problem: Problem, pose: np.ndarray, prior: np.ndarray, widths: Sequence[float], counts: Sequence[int],
    motion: np.ndarray | None = None, settled_at: float = _SETTLED,
) -> Alignment:  # fmt: skip
    """Iterate at each of the falling kernel `widths`, on that many points. Given the expected `motion` in
    the sweep, solve for that too.

    A few points can miss the little that constrains a direction, so all are used as soon as one looks weak.
    """
    motion, phases = np.zeros(0) if motion is None else motion, problem.phases
    expected = motion
    count, rounds, settled = -1, 0, False
    costs: list[float] = []
    for width, wanted in zip(widths, counts, strict=True):
        doubtful = FIRM if wanted == counts[-1] else SEEN
        for _ in range(_MAX_ROUNDS):
            if count < min(wanted, len(phases)):
                count, costs = min(wanted, len(phases)), []
                matches = problem.match(pose, motion, count)
            level, found = cost(matches, width)
            costs.append(level)
            offset = step_between(prior, pose)
            step, frozen, information, variance, solver, *fields = _descend(
                matches, phases, width, motion - expected, offset, problem.noisiest_tilt
            )
            diagnosis, rounds, settled = Diagnosis(*fields), rounds + 1, False
            if count < len(phases) and (found < MIN_MATCHES or diagnosis.ratios.min() < doubtful):
                wanted = len(phases)
                continue
            if found < MIN_MATCHES:
                return Alignment(prior, motion, diagnosis, information, variance, matches, costs, rounds, False, solver)
            if settled := travel(step) < settled_at * width:
                break
            returning = travel(diagnosis.held @ offset) > 0.01  # that it had slid is no reason to stay
            for halvings in range(_MAX_HALVINGS + 1):
                trial = moved(pose, step / 2**halvings), motion + step[6:] / 2**halvings
                rematched = problem.match(*trial, count)
                if returning or cost(rematched, width)[0] <= level:
                    (pose, motion), matches, costs = trial, rematched, [] if returning else costs
                    break
            else:
                settled = True
                break
    # Matches that come and go make the cost rough, which stalls the search short of the minimum. Frozen ones do not.
    level = cost(frozen, width)[0]
    if settled and (level <= costs[-1] or travel(diagnosis.held @ offset) > 1e-4):
        pose, motion, matches = moved(pose, step), motion + step[6:], frozen
        costs = [*costs, level] if level <= costs[-1] else [level]
    return Alignment(pose, motion, diagnosis, information, variance, matches, costs, rounds, settled, solver)


def agreement(matches: np.ndarray, diagnosis: Diagnosis, tolerance: float) -> float:
    """Along the seen direction where it is lowest, the share of the points near a surface that lie on it.

    Ground agrees at any wrong pose along it. The surfaces that face the error do not.
    """
    facing = diagnosis.twists[:3, :3][diagnosis.ratios[:3] >= SEEN] @ matches[NORMAL : NORMAL + 3]
    if not len(facing):
        return 0.0
    on, near = (facing * (abs(matches[RESIDUAL]) < tolerance)) @ facing.T, facing @ facing.T
    return float(np.linalg.eigvals(np.linalg.solve(near + 1e-9 * np.eye(len(near)), on)).real.min())


@kernel
def _descend(
    matches: np.ndarray, phases: np.ndarray, width: float, motion: np.ndarray, offset: np.ndarray, most_tilt: float
) -> tuple:
    """Diagnose the matches, then take a few reweighted steps on a frozen copy of them."""
    size, frozen = 6 + len(motion), matches.copy()
    rows, system = room_for_rows(matches.shape[1]), np.empty((size, size + 1))
    step, total, offset, motion = np.empty(size), np.zeros(size), offset.copy(), motion.copy()
    normal_equations(frozen, phases, width, motion, rows, system)
    twists, ratios, held = diagnose_matches(frozen, rows, system, most_tilt)
    information, squares = np.empty((size, size)), np.float32(0)
    for n in range(_FROZEN_STEPS):
        if n:
            normal_equations(frozen, phases, width, motion, rows, system)
        for i in range(36 if size > 6 else 0):  # what a pose cannot see, the motion in its sweep cannot either
            system[6 + i // 6, 6 + i % 6] += _STIFF * held[i // 6, i % 6]
            system[6 + i // 6, size] += _STIFF * held[i // 6, i % 6] * motion[i % 6]
        for i in range(size * size):
            information[i // size, i % size] = system[i // size, i % size]
        report = solve(system, block_at(held, 0, 0), block_at(held, 3, 3), offset, step)
        advance(frozen, phases, step)
        for i in range(size):
            total[i] += step[i]
            (offset if i < 6 else motion)[i % 6] += step[i]
    for p in range(rows.shape[1]):
        squares += rows[size, p] * rows[size, p]
    variance = squares / max(information[0, 0] + information[1, 1] + information[2, 2], 1e-6)
    return total, frozen, information, variance, report, twists, ratios, held
