"""From one starting pose to a checked fit: planes first, then outlines for whatever the planes leave weak."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from bitloc.geometry.poses import invert, transform
from bitloc.registration.diagnosis import FIRM, SEEN, SLENDER, are_shifts
from bitloc.registration.equations import DISTANCE, NO_MATCH, RESIDUAL
from bitloc.registration.pair import repeats
from bitloc.registration.pair.cloud import Cloud, PlaneProblem
from bitloc.registration.pair.outlines import Outline, OutlinedProblem, find_outlines
from bitloc.registration.pair.patches import is_leafy
from bitloc.registration.pair.prior import Prior
from bitloc.registration.pair.sight import seen_empty
from bitloc.registration.refine import MIN_MATCHES, Alignment, agreement, refine
from bitloc.registration.steps import apart, moved, screw_step

_ROUGH_POINTS, _FINE_POINTS = 400, 1800
_WITNESSES = 600
_DENSE_M = 0.2

# A fit this good is believed without the cost of tracing rays.
_PLAIN_AGREEMENT, _PLAIN_OVERLAP = 0.8, 0.65
_CHANCE_AGREEMENT, _SOUND_AGREEMENT = 0.25, 0.55
_LEAST_SHARED, _EXCUSED = 0.22, 0.125  # points in conflict are excused in proportion to those that are shared
# Any two scans share a floor. A direction is weak only if little else could have matched, a passing car aside.
_LEAST_SHARED_WHEN_WEAK, _EXCUSED_WHEN_WEAK = 0.5, 0.04
_INTERLOCK, _EXCUSED_AMONG_LEAVES = 0.11, 0.09  # shares of the points. Wrong poses lose up to 0.07 in a slide
_LEAST_INTERLOCKED = 300
_NEAR_GUESS_M, _NEAR_GUESS_DEG = 1.0, 10.0

NO_OVERLAP = "the clouds do not overlap"
UNSETTLED = "the search did not settle"
DISAGREE = "the clouds disagree at the best pose found"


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
    marked: float | None = None
    """The deviation, in metres, to which markings have measured the one weak shift."""

    @property
    def pose(self) -> np.ndarray:
        return self.alignment.pose

    @cached_property
    def matches(self) -> np.ndarray:
        """With rough patches too, even if the pose does not rest on them."""
        matches, planes = self.alignment.matches, self.pair.planes
        if self.alignment.diagnosis.ratios.min() >= FIRM and not self.outlines:
            return matches
        return np.hstack([planes.match(self.pose, np.zeros(0), len(planes.points)), matches[:, len(planes.points) :]])

    @cached_property
    def inliers(self) -> np.ndarray:
        return abs(self.matches[RESIDUAL]) < self.pair.tolerance

    @cached_property
    def residuals(self) -> np.ndarray:
        """Of the sampled points that lie on a surface, outlines aside."""
        sampled = len(self.pair.planes.points)
        return self.matches[RESIDUAL, :sampled][self.inliers[:sampled]]

    @property
    def overlap(self) -> float:
        return len(self.residuals) / max(min(len(self.inliers), len(self.pair.planes.points)), 1)

    def covariance(self, prior: np.ndarray) -> np.ndarray:
        """Points that miss their surfaces have no weight in the solve, but are still a reason for doubt."""
        measured = self.alignment.covariance(prior, doubt=max(1.0, _SOUND_AGREEMENT / self.agreement) ** 4)
        return sum((line.uncertainty(self.pose) for line in self.outlines), measured)

    @cached_property
    def agreement(self) -> float:
        return agreement(self.matches, self.alignment.diagnosis, self.pair.tolerance)

    @cached_property
    def conflict(self) -> float:
        return self.pair.conflict(self.pose, _WITNESSES)

    @cached_property
    def dispute(self) -> float:
        """For ranking. The few points of an outline would be lost among the walls', so they count apart."""
        lines, clouds = [*self.outlines, *self.unmatched], (self.pair.source, self.pair.target)
        return self.conflict + 0.05 * max((line.dispute(*clouds, self.pose) for line in lines), default=0.0)

    @cached_property
    def objection(self) -> str:
        """Why the pose is not to be believed, or ""."""
        least_ratio = self.alignment.diagnosis.ratios.min()
        if len(self.residuals) < MIN_MATCHES or not self.agreement:
            return NO_OVERLAP
        if not self.alignment.settled:
            return UNSETTLED
        plain = self.agreement > _PLAIN_AGREEMENT and least_ratio > FIRM
        if plain and self.overlap > _PLAIN_OVERLAP:
            return ""
        shared, weak = self.overlap / self.pair.fullest_overlap, least_ratio < SEEN
        excused = _EXCUSED_WHEN_WEAK if weak else _EXCUSED * (max(shared, 0.25) if plain else shared)
        if shared < (_LEAST_SHARED_WHEN_WEAK if weak else _LEAST_SHARED / 4 if plain else _LEAST_SHARED):
            objection = NO_OVERLAP
        else:
            objection = DISAGREE if self.agreement < _CHANCE_AGREEMENT or self.conflict > excused else ""
        return "" if objection and not weak and self._interlocks() else objection

    def _interlocks(self) -> bool:
        """Leaves make poor planes and let rays through, but a right pose lays them among the other cloud's leaves, and
        any slide takes them off. This bears out a guess; a search would meet such a fit by chance in rows of trees."""
        pair, target = self.pair, self.pair.target
        if pair.guess is None or apart(self.pose, pair.guess, _NEAR_GUESS_M, _NEAR_GUESS_DEG):
            return False
        if not is_leafy(self.matches) or self.conflict > _EXCUSED_AMONG_LEAVES:
            return False
        tree, reach = KDTree(target.centroids, balanced_tree=False), 1.2 * max(target.spacing, _DENSE_M)

        def accompanied(points: np.ndarray) -> np.ndarray:
            return tree.query(points, distance_upper_bound=reach)[0] < reach

        # Those that have company with no motion at all may only show the sensor's pattern.
        points = transform(self.pose, pair.planes.points[~accompanied(pair.planes.points)])
        if len(points) < _LEAST_INTERLOCKED:
            return False
        axes, needed = self.alignment.diagnosis.twists[:3, :3], accompanied(points).mean() - _INTERLOCK
        return all(accompanied(points + slide).mean() < needed for slide in 2.5 * reach * np.vstack([axes, -axes]))


class Pair:
    """Two clouds. Poses take the source's local frame to the target's."""

    def __init__(self, source: Cloud, target: Cloud, guess: np.ndarray | None):
        self.source, self.target, self.guess = source, target, guess
        self.planes = PlaneProblem(source.sample if guess is None else source.sample_within(target, guess), target)
        self.widths = tuple(max(width, 7 * target.noise) for width in (1.0, 0.5, 0.25, 0.1))
        self.tolerance = max(0.1, 3.5 * target.noise)

    @cached_property
    def fullest_overlap(self) -> float:
        """That of the target with itself. Where its rings lie far apart, no plane can be fitted."""
        return max(float(np.mean(self.target.own_matches(_ROUGH_POINTS)[DISTANCE] < NO_MATCH)), 0.1)

    def conflict(self, pose: np.ndarray, witnesses: int) -> float:
        """The share of both clouds' points that lie where the other saw empty space."""
        mine, theirs = self.planes.points[:witnesses], self.target.sample[:witnesses]
        refuted = seen_empty(self.target.sight, transform(pose, mine)).sum()
        refuted += seen_empty(self.source.sight, transform(invert(pose), theirs)).sum()
        return float(refuted / max(len(mine) + len(theirs), 1))

    def rough(self, start: np.ndarray) -> Alignment:
        return refine(
            PlaneProblem(self.planes.points[:_ROUGH_POINTS], self.target),
            start,
            start,
            self.widths[:3],
            [_ROUGH_POINTS] * 3,
        )

    def fit(self, start: np.ndarray, prior: np.ndarray) -> Fit:
        """The nearest fit to `start`, with weak directions held at `prior`."""
        counts = [_ROUGH_POINTS] * 3 + [_FINE_POINTS]
        alignment = refine(self.planes, start, prior, self.widths, counts)
        if alignment.diagnosis.ratios.min() >= FIRM:
            return Fit(self, alignment)
        # The normals of corners and foliage lean with the scan's pattern, which bends a weak axis and blurs a thin
        # thing. So flat patches alone say which directions need outlines, and are preferred if they then see as much.
        weak = len(alignment.slides)
        barely = not weak and self._barely_sees(Fit(self, alignment))
        if not (weak or barely) and is_leafy(alignment.matches):  # its outlines would be those same leaves
            return Fit(self, alignment)
        planes, flat, outlines = self._by_flat_patches(alignment.pose, prior, barely)
        if weak:
            fit = self._outlined(planes, flat, alignment.pose, prior, outlines)
        if not (weak and fit.alignment.settled and len(fit.alignment.slides) <= weak):
            fit = self._outlined(self.planes, alignment, alignment.pose, prior, outlines)
        if not self._barely_sees(fit):
            return fit
        if not barely:
            planes, flat, outlines = self._by_flat_patches(fit.pose, prior, True)
        cautious = self._outlined(planes, flat, fit.pose, prior, outlines)
        return cautious if cautious.alignment.settled else fit

    def _barely_sees(self, fit: Fit) -> bool:
        """Two rings, one on the ground and one on a rail, make planes that travel with the sensor and just pass the
        test. In a dense scan, a translation that is barely seen must therefore also have something standing out."""
        diagnosis = fit.alignment.diagnosis
        axes = diagnosis.twists[:3, :3][(diagnosis.ratios[:3] >= SEEN) & (diagnosis.ratios[:3] < FIRM)]
        bare = [axis for axis in axes if all(abs(axis @ line.twist[:3]) < 0.7 for line in fit.outlines)]
        return bool(bare) and self.source.spacing < _DENSE_M

    def _by_flat_patches(
        self, start: np.ndarray, prior: np.ndarray, cautious: bool
    ) -> tuple[PlaneProblem, Alignment, list[Outline]]:
        """With the outlines along whatever those leave weak."""
        planes = self.planes.without_rough(caution=FIRM / SEEN if cautious else 1.0)
        flat = refine(planes, start, prior, self.widths[2:], [len(planes.points)] * 2)
        return planes, flat, find_outlines(self.source, self.target, start, flat.slides)

    def along_posts(self, fit: Fit, prior: Prior, usual_period: Callable[[], float | None]) -> Fit:
        """Look along the least constrained translation for other shifts, and take the allowed one nearest the prior."""
        outlines = [*fit.outlines, *fit.unmatched] or self._slender_outline(fit.alignment)
        line = max((o for o in outlines if are_shifts(o.twist[None])[0]), key=_length, default=None)
        if line is None:
            return fit
        target = repeats.unroll(line.target, line.twist)
        period = repeats.period(target[0]) or usual_period()
        if not prior.is_wide:
            return replace(fit, period=period)
        shifts = repeats.shifts(repeats.unroll(transform(fit.pose, line.source), line.twist), target, period)
        slid = (moved(np.eye(4), screw_step(shift * line.twist)) @ fit.pose for shift in shifts)
        landed = [Fit(self, self.rough(pose)) for pose in slid if prior.allows(pose)]
        poses = [other.pose for other in landed if other.overlap > 0.3 * fit.overlap]
        disputes = [line.dispute(self.source, self.target, pose) for pose in poses]
        poses = [pose for pose, dispute in zip(poses, disputes, strict=True) if dispute < min(*disputes, 0.25) + 0.15]
        poses.sort(key=lambda pose: float(np.linalg.norm(pose[:3, 3] - prior.pose[:3, 3])))
        for pose in poses[:3]:
            chosen = self._outlined(self.planes, fit.alignment, pose, prior.pose, outlines)
            if line in chosen.outlines:
                return replace(
                    chosen, repeats=[p @ invert(pose) @ chosen.pose for p in poses if p is not pose], period=period
                )
        return replace(fit, period=period)

    def _slender_outline(self, alignment: Alignment) -> list[Outline]:
        ratios = alignment.diagnosis.ratios[:3]
        if not SEEN <= ratios.min() < SLENDER * ratios.sum():
            return []
        # The step that the other directions give way to, so that it follows a curved tunnel.
        twist = np.linalg.solve(alignment.information, alignment.diagnosis.twists[ratios.argmin()])
        return find_outlines(self.source, self.target, alignment.pose, twist[None] / np.linalg.norm(twist[:3]))

    def _outlined(
        self, planes: PlaneProblem, without: Alignment, start: np.ndarray, prior: np.ndarray, found: list[Outline]
    ) -> Fit:
        """Refine with the outlines, leaving out any that then fail to agree."""
        used = found
        while used:
            problem = OutlinedProblem(planes, used)
            alignment = refine(problem, start, prior, self.widths[1:], [len(problem.phases)] * 3)
            confirmed = [outline for outline in used if outline.confirms(alignment.pose)]
            if len(confirmed) == len(used):
                return Fit(self, alignment, used, [outline for outline in found if outline not in used])
            used = confirmed
        return Fit(self, without, [], found)


def _length(outline: Outline) -> float:
    return float(np.std(outline.target @ outline.twist[:3]))
