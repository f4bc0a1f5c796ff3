"""From one starting pose to a checked fit: planes first, then outlines for whatever the planes leave weak."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bitloc.geometry.poses import invert, transform
from bitloc.registration.diagnosis import SEEN, are_shifts
from bitloc.registration.equations import DISTANCE, NO_MATCH, NORMAL, RESIDUAL
from bitloc.registration.pair import repeats
from bitloc.registration.pair.cloud import Cloud, PlaneProblem
from bitloc.registration.pair.outlines import Outline, OutlinedProblem, find_outlines
from bitloc.registration.pair.sight import seen_empty
from bitloc.registration.refine import MIN_MATCHES, Alignment, refine
from bitloc.registration.steps import moved, screw_step, twist_in_frame

_ROUGH_POINTS = 400
_WITNESSES = 600
_SLENDER = 0.04  # a direction with less of the information rests on a few things, which may repeat


@dataclass(frozen=True, eq=False)
class Fit:
    pair: "Pair"
    alignment: Alignment
    outlines: list[Outline] = field(default_factory=list)
    """Those that the pose rests on."""
    unmatched: list[Outline] = field(default_factory=list)
    """Those that the two clouds do not share at this pose."""
    repeats: list[np.ndarray] = field(default_factory=list)
    """Other poses, slid along a row of posts, that the clouds and the prior both allow."""
    period: float | None = None

    @property
    def pose(self) -> np.ndarray:
        return self.alignment.pose

    @cached_property
    def inliers(self) -> np.ndarray:
        return abs(self.alignment.matches[RESIDUAL]) < self.pair.widths[-1]

    @cached_property
    def matched(self) -> int:
        return int(np.count_nonzero(self.alignment.matches[DISTANCE] < NO_MATCH))

    @cached_property
    def agreement(self) -> float:
        """Along the seen direction where it is lowest, the share of the points near a surface that lie on it.

        Ground agrees at any wrong pose along it. The surfaces that face the error do not.
        """
        normals = self.alignment.matches[NORMAL : NORMAL + 3]
        diagnosis = self.alignment.diagnosis
        seen = diagnosis.twists[:3, :3][diagnosis.ratios[:3] >= SEEN]
        if not len(seen):
            return 0.0
        on, near = seen @ ((normals * self.inliers) @ normals.T) @ seen.T, seen @ (normals @ normals.T) @ seen.T
        return float(np.linalg.eigvals(np.linalg.solve(near, on)).real.min())

    @cached_property
    def conflict(self) -> float:
        """The share of both clouds' points that lie where the other saw empty space."""
        source, target = self.pair.source, self.pair.target
        mine, theirs = self.pair.planes.points[:_WITNESSES], target.sample[:_WITNESSES]
        refuted = seen_empty(target.sight, transform(self.pose, mine)).sum()
        refuted += seen_empty(source.sight, transform(invert(self.pose), theirs)).sum()
        return float(refuted / max(len(mine) + len(theirs), 1))


class Pair:
    """Two clouds. Poses take the source's local frame to the target's."""

    def __init__(self, source: Cloud, target: Cloud, points: np.ndarray):
        self.source, self.target, self.planes = source, target, PlaneProblem(points, target)
        self.widths = tuple(max(width, 3.5 * target.noise) for width in (1.0, 0.5, 0.25, 0.1))

    def rough(self, start: np.ndarray) -> Alignment:
        return refine(self.planes, start, start, self.widths[:3], [_ROUGH_POINTS] * 3)

    def fit(self, start: np.ndarray, prior: np.ndarray) -> Fit:
        """The nearest fit to `start`, with weak directions held at `prior`."""
        counts = [_ROUGH_POINTS] * 3 + [len(self.planes.points)]
        alignment = refine(self.planes, start, prior, self.widths, counts)
        if alignment.diagnosis.ratios.min() >= SEEN:
            return Fit(self, alignment)
        outlines = find_outlines(self.source, self.target, alignment.pose, alignment.slides)
        return self._outlined(alignment, alignment.pose, prior, outlines)

    def along_posts(
        self, fit: Fit, prior: np.ndarray, allowed: Callable[[np.ndarray], bool], usual_period: Callable[[], float | None]
    ) -> Fit:
        """Look along the least constrained translation for other shifts. Of those allowed, take that nearest `prior`."""
        outlines = [*fit.outlines, *fit.unmatched] or self._slender_outline(fit.alignment)
        line = max((o for o in outlines if are_shifts(o.twist[None])[0]), key=_length, default=None)
        if line is None:
            return fit
        target = repeats.unroll(line.target, line.twist)
        period = repeats.period(target[0]) or usual_period()
        shifts = repeats.shifts(repeats.unroll(transform(fit.pose, line.source), line.twist), target, period)
        at_sensor = twist_in_frame(line.twist, moved(np.eye(4), np.append(-fit.pose[:3, 3], np.zeros(3))))
        poses = [pose for shift in shifts if allowed(pose := moved(fit.pose, screw_step(shift * at_sensor)))]
        disputes = [line.dispute(self.source, self.target, pose) for pose in poses]
        poses = [pose for pose, dispute in zip(poses, disputes, strict=True) if dispute < min(*disputes, 0.25) + 0.15]
        poses.sort(key=lambda pose: float(np.linalg.norm(pose[:3, 3] - prior[:3, 3])))
        for pose in poses[:3]:
            chosen = self._outlined(fit.alignment, pose, prior, outlines)
            if line in chosen.outlines:
                return replace(chosen, repeats=[p @ invert(pose) @ chosen.pose for p in poses if p is not pose], period=period)
        return replace(fit, period=period)

    def _slender_outline(self, alignment: Alignment) -> list[Outline]:
        ratios = alignment.diagnosis.ratios[:3]
        if not SEEN <= ratios.min() < _SLENDER * ratios.sum():
            return []
        # The step that the other directions give way to, so that it follows a curved tunnel.
        twist = np.linalg.solve(alignment.information, alignment.diagnosis.twists[ratios.argmin()])
        return find_outlines(self.source, self.target, alignment.pose, twist[None] / np.linalg.norm(twist[:3]))

    def _outlined(self, without: Alignment, start: np.ndarray, prior: np.ndarray, found: list[Outline]) -> Fit:
        """Refine with the outlines, leaving out any that then fail to agree."""
        used = found
        while used:
            problem = OutlinedProblem(self.planes, used)
            alignment = refine(problem, start, prior, self.widths[1:], [len(problem.phases)] * 3)
            confirmed = [outline for outline in used if outline.confirms(alignment.pose)]
            if len(confirmed) == len(used):
                return Fit(self, alignment, used, [outline for outline in found if outline not in used])
            used = confirmed
        return Fit(self, without, [], found)


def _length(outline: Outline) -> float:
    return float(np.std(outline.target @ outline.twist[:3]))
