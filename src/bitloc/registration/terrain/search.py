"""From starts on the plan to one pose that the ground vouches for, or the reason why there is none."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitloc.registration.equations import LEVER, NO_MATCH, RESIDUAL
from bitloc.registration.refine import Alignment, refine
from bitloc.registration.steps import apart, best_distinct, moved, screw_step
from bitloc.registration.terrain.fingerprints import fingerprints, likeliest
from bitloc.registration.terrain.ground import LEAST_RELIEF_M, Ground, unevenness
from bitloc.registration.terrain.matching import ReliefProblem, roughness, screen, surface_deviations
from bitloc.registration.terrain.relief import Relief

PITCH_M = 2.0
"""Between the spots of a sweep."""
DOUBT = 2.0
"""For the covariance: the errors of a fitted surface are shared by many cells."""
_SWEPT, _SCREENED_POINTS, _FINALISTS, _JUDGED_POINTS = 60, 160, 6, 6000
_WIDTHS_M, _COUNTS = (0.25, 0.12), (800, 2400)
_UPRIGHT = 0.8  # the cosine of the most that two clouds can be tilted, each levelled on what it sees
_DISTINCT_M, _DISTINCT_DEG = 1.0, 5.0
_LEAST_SHARED, _LEAST_NOISE_M, _STRAY = 400, 0.025, 3.0  # cells; metres; deviations
_WORST_MISFIT, _CLEAR = 1.5, 6.0
_RIVAL, _SLIDE_M, _SLID = 1.5, 1.5, 1.3  # how much worse another place must fit, and the same pose slid that far
_HOPELESS = 1.2 * _RIVAL  # of a rough pose: refining it would make it no rival

NO_MATCH_FOUND = "no pose lays the one ground on the other"
TOO_EVEN = "the ground that both share is too even to fix a pose"
LOOK_ALIKE = "the ground fits in several places"


@dataclass(frozen=True, eq=False)
class Placing:
    problem: ReliefProblem
    pose: np.ndarray
    motion: np.ndarray
    noise: float
    """Of a point's height, metres."""

    @cached_property
    def shared(self) -> np.ndarray:
        """The matches of the points that have ground under them."""
        matches = self.problem.match(self.pose, self.motion, min(len(self.problem.phases), _JUDGED_POINTS))
        return matches[:, matches[RESIDUAL] < NO_MATCH]

    @cached_property
    def misfit(self) -> float:
        """RMS, in units of what noise and the surface's own error explain. A stray point counts only so much."""
        if self.shared.shape[1] < min(_LEAST_SHARED, len(self.problem.phases) / 2):
            return np.inf
        misses = self.shared[RESIDUAL] / np.hypot(self.noise, surface_deviations(self.shared))
        return float(np.sqrt(np.minimum(misses**2, _STRAY**2).mean()))

    @property
    def fits(self) -> bool:
        return self.misfit < _WORST_MISFIT

    def is_fixed(self, alignment: Alignment) -> bool:
        """Whether the shared ground has shape well above the misses, and resists a slide the way that it is least held.
        Straight ridges pass for uneven, and the errors of their slopes can pass the diagnosis."""
        level = self.shared[LEVER : LEVER + 3].T @ self.problem.T_level_target[:3, :3].T
        least = max(LEAST_RELIEF_M, _CLEAR * 1.48 * float(np.median(abs(self.shared[RESIDUAL]))))
        if unevenness(level) < least or len(alignment.slides):
            return False
        spread = np.linalg.inv(alignment.information)
        values, axes = np.linalg.eigh(spread[:3, :3])
        step = _SLIDE_M * spread[:, :3] @ axes[:, 2] / values[2]
        slid = (
            replace(self, pose=moved(self.pose, screw_step(way[:6])), motion=self.motion + way[6:])
            for way in (step, -step)
        )
        return all(other.misfit > _SLID * self.misfit for other in slid)


def placing(problem: ReliefProblem, pose: np.ndarray) -> Placing:
    noise = max(_LEAST_NOISE_M, 1.5 * roughness(problem.source))
    return Placing(problem, pose, np.zeros(6 * bool(problem.phases.any())), noise)


def sweep(source: Ground, relief: Relief, spots: np.ndarray) -> np.ndarray:
    """Starts that put the source's origin on any of the spots. They need no landmark, only a bounded area."""
    (mine,) = fingerprints(source.relief, np.zeros((1, 2)))
    poses, scores = likeliest(mine, np.zeros(2), fingerprints(relief, spots), spots, 8 * _SWEPT)
    return poses[best_distinct(poses, scores, 1.2 * PITCH_M, 10.0, _SWEPT, 0.0)]


def lattice(centre: np.ndarray, radius: float) -> np.ndarray:
    """(N, 2) spots within a circle."""
    side = np.arange(-(radius // PITCH_M), radius // PITCH_M + 1) * PITCH_M
    spots = np.array(np.meshgrid(side, side)).reshape(2, -1).T
    return centre[:2] + spots[np.hypot(*spots.T) <= radius]


def find(
    problem: ReliefProblem, starts: np.ndarray, allowed: Callable[[np.ndarray], bool]
) -> tuple[Alignment | None, str]:
    """The one pose that the starts lead to, or None and the reason."""
    found = _finalists(problem, starts, allowed)
    if not found or not found[0][0].fits:
        return None, NO_MATCH_FOUND
    best, alignment = found[0]
    if not best.is_fixed(alignment):
        return None, TOO_EVEN
    rivals = (other for other, _ in found if apart(other.pose, best.pose, 2 * _DISTINCT_M, 2 * _DISTINCT_DEG))
    return (None, LOOK_ALIKE) if any(other.misfit < _RIVAL * best.misfit for other in rivals) else (alignment, "")


def _finalists(
    problem: ReliefProblem, starts: np.ndarray, allowed: Callable[[np.ndarray], bool]
) -> list[tuple[Placing, Alignment]]:
    """The few best poses, refined, best first."""
    source = problem.source
    near = np.argsort(np.hypot(*source.points[: 2 * _SCREENED_POINTS, :2].T) > 30, kind="stable")[:_SCREENED_POINTS]
    poses, scores = screen(problem.relief, source.points[near], starts)
    scores[poses[:, 2, 2] < _UPRIGHT] = -1
    poses = problem.T_level_target.T @ poses @ source.T_level_cloud
    blank = placing(problem, np.eye(4))
    found: list[tuple[Placing, Alignment]] = []

    def refined(start: np.ndarray, prior: np.ndarray, motion: np.ndarray, stage: int) -> tuple[Placing, Alignment]:
        alignment = refine(problem, start, prior, [_WIDTHS_M[stage]], [_COUNTS[stage]], motion, 0.1)
        return replace(blank, pose=alignment.pose, motion=alignment.motion), alignment

    for n in best_distinct(poses, scores, 2 * _DISTINCT_M, _DISTINCT_DEG, 8 * _FINALISTS, 0.0):
        if len(found) < _FINALISTS and allowed(poses[n]):
            rough, alignment = refined(poses[n], poses[n], blank.motion, 0)
            hopeless = any(other.fits and rough.misfit > _HOPELESS * other.misfit for other, _ in found)
            found.append((rough, alignment) if hopeless else refined(rough.pose, poses[n], rough.motion, 1))
    return sorted(found, key=lambda pair: pair[0].misfit)
