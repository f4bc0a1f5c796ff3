"""Finding one scan in a site: propose, search, register, then put the best to the test. All in the local frame."""

from dataclasses import dataclass, replace

import numpy as np

from bitloc.geometry.poses import yaw_of, yaw_rotation
from bitloc.geometry.scan import Scan
from bitloc.registration.surface_map import SurfaceMap
from bitloc.site import verdict
from bitloc.site.calibration import Calibration
from bitloc.site.candidates import Candidate, Matcher, by_fit
from bitloc.site.challenge import challenge
from bitloc.site.estimate import Estimate, State
from bitloc.site.proposer import Proposer
from bitloc.site.region import EVERYWHERE, Region
from bitloc.site.sample import Sample
from bitloc.site.sensor import SensorProfile, View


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
class Finder:
    sensor: SensorProfile
    surfaces: SurfaceMap
    proposer: Proposer
    calibration: Calibration

    def locate(self, scan: Scan, region: Region = EVERYWHERE) -> Estimate:
        """A quick search settles a scan that fits far better than anything else could. The rest get a thorough one."""
        view = self.sensor.view(scan)
        matcher, places = self.matcher(view), self.proposer.places
        if len(matcher.sample.scored) < verdict.MIN_POINTS:
            return Estimate(State.SEARCHING, reason=verdict.TOO_LITTLE)
        allowed = None if region is EVERYWHERE else region.holds(places.positions, 2 * places.spacing)
        found: list[Candidate] = []
        for effort in (QUICK, THOROUGH):
            hypotheses = self.proposer.propose(view, effort.hypotheses, allowed)[0]
            if effort is THOROUGH:
                hypotheses = np.vstack([hypotheses, self._levelled_otherwise(scan, view, hypotheses, allowed)])
            seeds = matcher.seeds(hypotheses, effort.at_any_heading, effort.seeds)
            found += region.keep(matcher.register(matcher.approach(seeds, effort.approached), effort.scored))
            for candidate in by_fit(found)[: effort.persisted]:
                found += region.keep(matcher.persist(candidate.pose))
            estimate = challenge(matcher, found, self.calibration, region, self.sensor, effort is THOROUGH)
            if estimate.T_map_sensor is not None:
                return replace(estimate, T_map_sensor=estimate.T_map_sensor @ view.T_level_sensor)
        return estimate

    def matcher(self, view: View) -> Matcher:
        return Matcher(self.surfaces, self.calibration.tolerance, Sample(view, self.sensor.scale))

    def _levelled_otherwise(
        self, scan: Scan, view: View, hypotheses: np.ndarray, allowed: np.ndarray | None
    ) -> np.ndarray:
        """Hypotheses in case the scan levelled itself on the wrong plane: as mapping scans there did, or not at all."""
        best = hypotheses[: QUICK.hypotheses]
        as_mapped = best.copy()
        for pose in as_mapped:
            mapped = self.calibration.poses[self.calibration.nearest(pose, self.sensor.all_round, 1)[0]]
            pose[:3, :3], pose[2, 3] = yaw_rotation(yaw_of(pose) - yaw_of(mapped)) @ mapped[:3, :3], mapped[2, 3]
        mounted = self.sensor.view(scan, level=False)
        upright = np.vstack([best, self.proposer.propose(mounted, QUICK.hypotheses, allowed)[0]])
        upright[:, :3, :3] = yaw_rotation(yaw_of(upright)) @ mounted.R_level_sensor @ view.R_level_sensor.T
        return np.vstack([as_mapped, upright])
