"""From rough poses to a few registered, scored candidates. Each round uses more points on fewer poses."""

from dataclasses import dataclass

import numpy as np

from bitloc.jit import kernel
from bitloc.registration.correlation import HEADINGS, search
from bitloc.registration.equations import DISTANCE, NORMAL, RESIDUAL, TILT, straightened
from bitloc.registration.icp import FLAT_TILT, SurfelProblem, align, match
from bitloc.registration.rays import render
from bitloc.registration.refine import Alignment, refine
from bitloc.registration.steps import apart, best_distinct
from bitloc.registration.surface_map import SurfaceMap
from bitloc.site.sample import Sample

DISTINCT_M, DISTINCT_DEG = 1.0, 8.0
"""Poses further apart than either are different answers."""
FINAL_POINTS = 900
_TRACKED = 2000  # at most, when a direction looks weak
_CONFLICT_RAYS = 400
_COARSE_WIDTHS = np.array([0.7, 0.7, 0.5, 0.4, 0.3, 0.25])  # in coarse voxels
_FINE_WIDTHS = np.array([4.0, 3.0, 3.0, 2.0, 2.0, 1.5, 1.5])  # in tolerances
_FINAL_WIDTHS = np.array([1.5, 1.5, 1.0, 1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Candidate:
    pose: np.ndarray
    """T_local_level at mid-sweep."""
    motion: np.ndarray
    """During the sweep; empty for a scan without times."""
    on_map: np.ndarray
    """For each scored point, whether it lies on a mapped surface."""
    counts: np.ndarray
    """For each, whether it counts in the fit. Those on a mapped floor or ceiling do not."""
    fit: float
    """The weighted share of the points that count which lie on the map."""

    @property
    def counted(self) -> int:
        return int(np.count_nonzero(self.counts))

    def differs_from(self, pose: np.ndarray) -> bool:
        return apart(self.pose, pose, DISTINCT_M, DISTINCT_DEG)


def by_fit(candidates: list[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: -candidate.fit)


@dataclass(frozen=True, eq=False)
class Matcher:
    """One scan against one map."""

    surfaces: SurfaceMap
    tolerance: float
    sample: Sample

    def seeds(self, hypotheses: np.ndarray, all_round: int, keep: int) -> np.ndarray:
        """The best poses around the hypotheses: at any heading for the first `all_round`, else near their own."""
        field, points = self.surfaces.field, self.sample.structure
        wide, near = (
            search(field, points, hypotheses[:all_round], HEADINGS // 2, 3),
            search(field, points, hypotheses[all_round:], 5, 2),
        )
        poses, quality = np.concatenate([wide[0], near[0]]), np.concatenate([wide[1], near[1]])
        return poses[best_distinct(poses, quality, 1.2 * field.step, 6.0, keep, 0.5)]

    def approach(self, seeds: np.ndarray, keep: int) -> np.ndarray:
        """Pull seeds onto the coarse map, and keep the best."""
        grid, sample, poses = self.surfaces.coarse.grid, self.sample, seeds.copy()
        widths, still = _COARSE_WIDTHS * grid.voxel, np.zeros((len(poses), 0))
        fits = align(grid, sample.points[:160], sample.phases.values, poses, still, widths, 0.08 * grid.voxel)
        return poses[best_distinct(poses, fits, 0.4 * grid.voxel, 2.0, keep, 0.6)]

    def register(
        self, poses: np.ndarray, keep: int, motion: np.ndarray | None = None, fit_to_match: float = 0.0
    ) -> list[Candidate]:
        """Align poses to the fine map and score the best. Those that could matter get the final polish."""
        grid, sample, poses = self.surfaces.fine.grid, self.sample, poses.copy()
        motions = np.zeros((len(poses), 6 * sample.moving)) + (0 if motion is None else motion)
        fits = align(
            grid, sample.points[:320], sample.phases.values, poses, motions, _FINE_WIDTHS * self.tolerance, 0.02
        )
        candidates = []
        for n in best_distinct(poses, fits, DISTINCT_M / 2, DISTINCT_DEG / 2, keep, 0.0):
            pose, moved = poses[n : n + 1], motions[n : n + 1]
            promising = fits[n] >= 0.75 * fits.max()
            rough = None if promising and not fit_to_match else self.score(pose[0], moved[0])
            if rough and not (promising and rough.fit > 0.7 * fit_to_match):
                candidates.append(rough)
                continue
            align(
                grid,
                sample.points[:FINAL_POINTS],
                sample.phases.values,
                pose,
                moved,
                _FINAL_WIDTHS * self.tolerance,
                0.004,
            )
            candidates.append(self.score(pose[0], moved[0]))
        return candidates

    def persist(self, pose: np.ndarray) -> list[Candidate]:
        """Register one pose at length, for a sweep bent by a sharp turn or a pose that slides in slowly."""
        grid, sample, poses = self.surfaces.coarse.grid, self.sample, pose[None].copy()
        widths, motions = np.repeat(_COARSE_WIDTHS, 3) * grid.voxel, np.zeros((1, 6 * sample.moving))
        align(grid, sample.points[:480], sample.phases.values, poses, motions, widths, 0.01 * grid.voxel)
        return self.register(poses, 1, motions[0])

    def refine(self, candidate: Candidate) -> Alignment:
        """The final pose, with its diagnosis."""
        problem = SurfelProblem(self.surfaces.fine.grid, self.sample.points, self.sample.phases.values)
        return refine(problem, candidate.pose, candidate.pose, [self.tolerance], [FINAL_POINTS], candidate.motion)

    def pull(self, pose: np.ndarray, motion: np.ndarray) -> np.ndarray:
        """A predicted pose, pulled onto the coarse map."""
        grid, sample, poses = self.surfaces.coarse.grid, self.sample, pose[None].copy()
        points = sample.points[:160]
        if len(motion):
            points = straightened(points, sample.phases.values, pose, motion) @ pose[:3, :3]
        align(
            grid, points, sample.phases.values, poses, np.zeros((1, 0)), _COARSE_WIDTHS * grid.voxel, 0.06 * grid.voxel
        )
        return poses[0]

    def refine_from(self, start: np.ndarray, prior: np.ndarray, motion: np.ndarray) -> Alignment:
        """From a pose within a voxel or so, with weak directions held at `prior`."""
        sample, widths = self.sample, [4 * self.tolerance, 1.3 * self.tolerance]
        problem = SurfelProblem(self.surfaces.fine.grid, sample.points[:_TRACKED], sample.phases.values[:_TRACKED])
        return refine(problem, start, prior, widths, [256, 640], motion)

    def matches(self, pose: np.ndarray, motion: np.ndarray) -> np.ndarray:
        """Of the scored points."""
        return match(self.surfaces.fine.grid, self.sample.scored, self.sample.scored_phases, pose, motion)

    def score(self, pose: np.ndarray, motion: np.ndarray) -> Candidate:
        sample, voxel = self.sample, self.surfaces.fine.voxel
        tally = _tally(self.matches(pose, motion), sample.scored_upright, sample.weights, self.tolerance, voxel)
        return Candidate(pose, motion, *tally)

    def rough_fit(self, matches: np.ndarray) -> tuple[float, int]:
        """A candidate's `fit` and `counted`, from matches of the first points that are already at hand."""
        sample = self.sample
        count = sample.scored_at.searchsorted(matches.shape[1])
        scored = matches.take(sample.scored_at[:count], axis=1)
        tally = _tally(scored, sample.scored_upright[:count], sample.weights, self.tolerance, self.surfaces.fine.voxel)
        return tally[2], int(np.count_nonzero(tally[1]))

    def conflict(self, candidate: Candidate) -> float:
        """The share of the scan's rays that would have had to pass through something solid in the map."""
        grid, count = self.surfaces.fine.grid, min(_CONFLICT_RAYS, len(candidate.on_map))
        misfits = np.flatnonzero(~candidate.on_map[:count])
        points, phases = self.sample.scored[misfits], self.sample.scored_phases[misfits]
        levers = straightened(points, phases, candidate.pose, candidate.motion)
        ranges = np.sqrt(np.einsum("ij,ij->i", levers, levers))
        ends = ranges - 2 * grid.voxel - 0.4
        stopped = render(grid, candidate.pose[:3, 3].copy(), levers / ranges[:, None], np.full(len(ends), 0.02), ends)
        return np.count_nonzero(stopped < ends) / max(count, 1)


@kernel
def _tally(
    matches: np.ndarray, upright: np.ndarray, weights: np.ndarray, tolerance: float, voxel: float
) -> tuple[np.ndarray, np.ndarray, float]:
    on_map, counts = np.empty(len(upright), np.bool_), np.empty(len(upright), np.bool_)
    hits, total = 0.0, 1e-9
    for p in range(len(upright)):
        flat = matches[TILT, p] < FLAT_TILT
        # A plane fitted through foliage says little, so there a point must also be near the surfel itself.
        on_map[p] = abs(matches[RESIDUAL, p]) < tolerance and matches[DISTANCE, p] < voxel * (1.3 if flat else 0.7)
        counts[p] = upright[p] or not (on_map[p] and abs(matches[NORMAL + 2, p]) > 0.85)
        if counts[p]:
            hits, total = hits + on_map[p] * weights[p], total + weights[p]
    return on_map, counts, hits / total
