"""Finding one scan in a site: propose, search, register, challenge, judge. Everything here is in the local frame."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import make_pose, yaw_of, yaw_rotation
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

_TURN_COST_M = 6.0
_LOOSEST_M = 0.7  # of the position's deviation: three times this would be a wrong pose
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
    persisted: int


QUICK, THOROUGH = Effort(8, 2, 10, 4, 3, 0), Effort(32, 12, 48, 14, 6, 3)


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
        """A quick search settles a scan that fits far better than anything else could. The rest get a thorough one."""
        view = self.sensor.view(scan)
        matcher, places = self.matcher(view), self.proposer.places
        if len(matcher.sample.scored) < verdict.MIN_POINTS:
            return Estimate(State.SEARCHING, reason=verdict.TOO_LITTLE)
        allowed = None if region is None else region.holds(places.positions, 2 * places.spacing)
        found: list[Candidate] = []
        for effort in (QUICK, THOROUGH):
            hypotheses = self.proposer.propose(view, effort.hypotheses, allowed)[0]
            if effort is THOROUGH:
                hypotheses = np.vstack([hypotheses, self._levelled_otherwise(scan, view, hypotheses, allowed)])
            seeds = matcher.seeds(hypotheses, effort.at_any_heading, effort.seeds)
            found += matcher.register(matcher.approach(seeds, effort.approached), effort.scored)
            for candidate in sorted(found, key=_fit, reverse=True)[: effort.persisted]:
                found += matcher.persist(candidate.pose)
            if not (found := _inside(region, found)):
                estimate = Estimate(State.SEARCHING, reason=verdict.NO_MATCH)
            elif (estimate := self._judge(view, matcher, found, region, effort is THOROUGH)).state is State.TRACKING:
                break
        return estimate

    def matcher(self, view: View) -> Matcher:
        return Matcher(self.surfaces, self.calibration.tolerance, Sample(view, self.sensor.scale))

    @property
    def _turn_cost(self) -> float:
        return 0.0 if self.sensor.all_round else _TURN_COST_M

    def _levelled_otherwise(
        self, scan: Scan, view: View, hypotheses: np.ndarray, allowed: np.ndarray | None
    ) -> np.ndarray:
        """Hypotheses in case the scan levelled itself on the wrong plane: as mapping scans there did, or not at all."""
        as_mapped = hypotheses[: QUICK.hypotheses].copy()
        for pose in as_mapped:
            mapped = self.calibration.poses[self.calibration.nearest(pose, self._turn_cost, 1)[0]]
            pose[:3, :3], pose[2, 3] = yaw_rotation(yaw_of(pose) - yaw_of(mapped)) @ mapped[:3, :3], mapped[2, 3]
        mounted = self.sensor.view(scan, level=False)
        upright = np.vstack(
            [hypotheses[: QUICK.hypotheses], self.proposer.propose(mounted, QUICK.hypotheses, allowed)[0]]
        )
        upright[:, :3, :3] = yaw_rotation(yaw_of(upright)) @ mounted.R_level_sensor @ view.R_level_sensor.T
        return np.vstack([as_mapped, upright])

    def _judge(
        self, view: View, matcher: Matcher, found: list[Candidate], region: Region | None, thorough: bool
    ) -> Estimate:
        """Challenge the best with rivals that the network need not have offered. One that wins is challenged in turn."""
        for _ in range(3 if thorough else 1):
            best = max(found, key=_fit)
            information, variance = matcher.information(best)
            slides, direction = _slides(best.pose, information[:6, :6], self.sensor.scale)
            slid = _inside(region, matcher.register(slides, 2, best.motion, best.fit))
            neighbours = self.calibration.nearest(best.pose, self._turn_cost)
            twins, twin_fits = self.calibration.twins(neighbours, best.pose), self.calibration.impostor_fits[neighbours]
            if region is not None:
                inside = region.holds(twins[:, :3, 3], DISTINCT_M)
                twins, twin_fits = twins[inside], twin_fits[inside]
            found += slid
            if len(twins := twins[twin_fits > 0.6 * best.fit]):
                found += _inside(
                    region, matcher.register(np.vstack([twins, matcher.approach(twins, 2)]), 3, None, best.fit)
                )
            rivals = [candidate for candidate in found if candidate.differs_from(best.pose)]
            if all(rival.fit <= best.fit for rival in rivals):
                break

        conflicts = matcher.conflict(best), matcher.conflict(max(rivals, key=_fit)) if thorough and rivals else 0.0
        case = verdict.Case(
            best,
            rivals,
            matcher.sample.weights,
            *conflicts,
            twin_fits.max(initial=0),
            self.calibration.footprints[neighbours].min(),
        )
        if reason := case.objection(self.calibration, thorough):
            free = [c.fit / best.fit for c in slid if reason == verdict.AMBIGUOUS and c in rivals and not case.beats(c)]
            weak = (WeakDirection(*direction, min(1.0, max(free))),) if free else ()
            return Estimate(
                State.SEARCHING, None, None, weak, best.fit, case.rival_fit, verdict.UNCONSTRAINED if weak else reason
            )
        pose, covariance = _at_stamp(best, information, variance, matcher.sample.stamp_phase)
        if np.trace(covariance[:3, :3]) > _LOOSEST_M**2:
            return Estimate(State.SEARCHING, fit=best.fit, rival_fit=case.rival_fit, reason=verdict.UNCONSTRAINED)
        return Estimate(
            State.TRACKING, pose @ make_pose(view.R_level_sensor, np.zeros(3)), covariance, (), best.fit, case.rival_fit
        )


def _fit(candidate: Candidate) -> float:
    return candidate.fit


def _inside(region: Region | None, candidates: list[Candidate]) -> list[Candidate]:
    return [c for c in candidates if region is None or region.holds(c.pose[:3, 3], DISTINCT_M)]


def _slides(pose: np.ndarray, information: np.ndarray, lever: float) -> tuple[np.ndarray, tuple[str, np.ndarray]]:
    """The pose moved both ways along its least constrained direction, just far enough to be another answer."""
    units = np.array([1, 1, 1, 1 / lever, 1 / lever, 1 / lever])
    step = np.linalg.eigh(information * units * units[:, None])[1][:, 0] * units
    shift, turn = np.linalg.norm(step[:3]), np.linalg.norm(step[3:])
    steps = np.array([step, -step]) / max(shift / _SLIDE_M, turn / np.radians(12))
    slides = make_pose(Rotation.from_rotvec(steps[:, 3:]).as_matrix() @ pose[:3, :3], pose[:3, 3] + steps[:, :3])
    return slides, ("translation", step[:3] / shift) if shift > turn * lever else ("rotation", step[3:] / turn)


def _at_stamp(
    best: Candidate, information: np.ndarray, variance: float, phase: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """The pose and its covariance at the scan's stamp."""
    pose, to_stamp, prior = best.pose, np.eye(6), np.full(6, 1e-6)
    if phase is not None:
        step = phase * best.motion
        pose = make_pose(Rotation.from_rotvec(step[3:]).as_matrix() @ pose[:3, :3], pose[:3, 3] + step[:3])
        to_stamp, prior = np.hstack([to_stamp, phase * to_stamp]), np.append(prior, np.repeat(MOTION_PRIOR, 3))
    covariance = to_stamp @ np.linalg.solve(information + np.diag(prior), to_stamp.T)
    return pose, _COVARIANCE_INFLATION * variance * covariance + _COVARIANCE_FLOOR
