"""Finding one scan in a site: propose, search, register, challenge, judge. Everything here is in the local frame."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import make_pose
from bitloc.geometry.scan import Scan
from bitloc.registration.icp import MOTION_PRIOR
from bitloc.registration.surface_map import SurfaceMap
from bitloc.site import verdict
from bitloc.site.calibration import Calibration
from bitloc.site.candidates import DISTINCT_M, Candidate, Matcher
from bitloc.site.estimate import Estimate, State, WeakDirection
from bitloc.site.proposer import Proposer
from bitloc.site.sample import Sample
from bitloc.site.sensor import SensorProfile, View

_SLIDE_M = 1.5 * DISTINCT_M
_COVARIANCE_FLOOR = np.diag([0.01**2] * 3 + [np.radians(0.1) ** 2] * 3)
_COVARIANCE_INFLATION = 25  # residuals of neighbouring points are far from independent


@dataclass(frozen=True)
class Effort:
    """How many poses each round takes."""

    hypotheses: int
    at_any_heading: int
    seeds: int
    approached: int
    scored: int


QUICK, THOROUGH = Effort(8, 2, 10, 4, 3), Effort(32, 12, 48, 14, 6)


@dataclass(frozen=True, eq=False)
class Region:
    """Where the caller knows the sensor to be."""

    centre: np.ndarray
    axes: np.ndarray
    """(2 or 3, 3) the directions in which distance counts."""
    radius: float

    def holds(self, positions: np.ndarray, margin: float = 0.0) -> np.ndarray:
        return np.linalg.norm((positions - self.centre) @ self.axes.T, axis=-1) <= self.radius + margin


@dataclass(frozen=True, eq=False)
class Finder:
    sensor: SensorProfile
    surfaces: SurfaceMap
    proposer: Proposer
    calibration: Calibration

    def locate(self, scan: Scan, region: Region | None = None) -> Estimate:
        """A quick search settles most scans. The rest get a thorough one, and last another way of levelling."""
        view = self.sensor.view(scan)
        matcher = self.matcher(view)
        if len(matcher.sample.scored) < verdict.MIN_POINTS:
            return Estimate(State.SEARCHING, reason=verdict.TOO_LITTLE)
        allowed = None if region is None else region.holds(self.proposer.places.positions, 2 * self.proposer.places.spacing)
        candidates: list[Candidate] = []
        for effort in (QUICK, THOROUGH):
            candidates += self.candidates(matcher, self.proposer.propose(view, effort.hypotheses, allowed)[0], effort)
            estimate = self._judge(view, matcher, candidates, region, effort is THOROUGH)
            if estimate.state is State.TRACKING:
                break
        return estimate

    def matcher(self, view: View) -> Matcher:
        return Matcher(self.surfaces, self.calibration.tolerance, Sample(view, self.sensor.scale))

    def candidates(self, matcher: Matcher, hypotheses: np.ndarray, effort: Effort) -> list[Candidate]:
        seeds = matcher.seeds(hypotheses, effort.at_any_heading, effort.seeds)
        return matcher.register(matcher.approach(seeds, effort.approached), effort.scored)

    def _judge(self, view: View, matcher: Matcher, found: list[Candidate], region: Region | None, thorough: bool) -> Estimate:
        def plausible(candidates: list[Candidate]) -> list[Candidate]:
            return [c for c in candidates if region is None or region.holds(c.pose[:3, 3], DISTINCT_M)]

        if not (found := plausible(found)):
            return Estimate(State.SEARCHING, reason=verdict.NO_MATCH)
        best = max(found, key=lambda candidate: candidate.fit)
        twins, twin_fits = self.calibration.look_alikes(best.pose, 0.0 if self.sensor.all_round else 6.0)
        if region is not None:
            inside = region.holds(twins[:, :3, 3], DISTINCT_M)
            twins, twin_fits = twins[inside], twin_fits[inside]

        # Rivals that the network need not have offered: this pose slid the way it is least held, and known twins.
        information, variance = matcher.information(best)
        slides, direction = _slides(best.pose, information[:6, :6], self.sensor.scale)
        slid = plausible(matcher.register(slides, 2, best.motion, best.fit))
        twins = twins[twin_fits > 0.7 * best.fit]
        challengers = plausible(matcher.register(matcher.approach(twins, 3), 3, None, best.fit)) if len(twins) else []
        rivals = [c for c in found + slid + challengers if c.differs_from(best.pose)]

        rival_fit = max((rival.fit for rival in rivals), default=0.0)
        DEBUG.append((thorough, best, rivals, twin_fits, best.pose @ make_pose(view.R_level_sensor, np.zeros(3)), found))
        reason = verdict.objection(best, rivals, float(twin_fits.max(initial=0)), self.calibration.usual_fit, thorough)
        if reason:
            free = [c.fit / best.fit for c in slid if c in rivals and not verdict.beats(best, c)] if reason == verdict.AMBIGUOUS else []
            weak = (WeakDirection(*direction, min(1.0, max(free))),) if free else ()
            return Estimate(State.SEARCHING, None, None, weak, best.fit, rival_fit, verdict.UNCONSTRAINED if weak else reason)
        pose, covariance = _at_stamp(best, information, variance, matcher.sample.stamp_phase)
        return Estimate(State.TRACKING, pose @ make_pose(view.R_level_sensor, np.zeros(3)), covariance, (), best.fit, rival_fit)


DEBUG = __import__("collections").deque(maxlen=4)


def _slides(pose: np.ndarray, information: np.ndarray, lever: float) -> tuple[np.ndarray, tuple[str, np.ndarray]]:
    """The pose moved both ways along its least constrained direction, just far enough to be another answer."""
    units = np.array([1, 1, 1, 1 / lever, 1 / lever, 1 / lever])
    step = np.linalg.eigh(information * units * units[:, None])[1][:, 0] * units
    shift, turn = np.linalg.norm(step[:3]), np.linalg.norm(step[3:])
    steps = np.array([step, -step]) / max(shift / _SLIDE_M, turn / np.radians(12))
    slides = make_pose(Rotation.from_rotvec(steps[:, 3:]).as_matrix() @ pose[:3, :3], pose[:3, 3] + steps[:, :3])
    return slides, ("translation", step[:3] / shift) if shift > turn * lever else ("rotation", step[3:] / turn)


def _at_stamp(best: Candidate, information: np.ndarray, variance: float, phase: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The pose and its covariance at the scan's stamp."""
    pose, to_stamp, prior = best.pose, np.eye(6), np.full(6, 1e-6)
    if phase is not None:
        step = phase * best.motion
        pose = make_pose(Rotation.from_rotvec(step[3:]).as_matrix() @ pose[:3, :3], pose[:3, 3] + step[:3])
        to_stamp, prior = np.hstack([to_stamp, phase * to_stamp]), np.append(prior, np.repeat(MOTION_PRIOR, 3))
    covariance = to_stamp @ np.linalg.solve(information + np.diag(prior), to_stamp.T)
    return pose, _COVARIANCE_INFLATION * variance * covariance + _COVARIANCE_FLOOR
