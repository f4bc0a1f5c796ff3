"""Finding one scan in a site: propose, search, register, then put the best to the test. All in the local frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitloc.geometry.poses import levelling_rotation, make_pose, yaw_of, yaw_rotation
from bitloc.geometry.scan import Scan
from bitloc.geometry.voxels import thin
from bitloc.registration.correlation import HEADINGS, WINDOW, search
from bitloc.registration.steps import best_distinct
from bitloc.registration.surface_map import SurfaceMap
from bitloc.registration.terrain.ground import Ground
from bitloc.site import verdict
from bitloc.site.calibration import Calibration
from bitloc.site.candidates import Candidate, Matcher, by_fit
from bitloc.site.challenge import challenge
from bitloc.site.diffusion_proposer import DiffusionProposer, RecentViews
from bitloc.site.drops import without_drops
from bitloc.site.estimate import Estimate, State
from bitloc.site.places import Places
from bitloc.site.proposer import Proposer
from bitloc.site.region import EVERYWHERE, Region
from bitloc.site.sample import Sample
from bitloc.site.sensor import SensorProfile, View
from bitloc.site.terrain import Terrain

Finding = tuple[Estimate, list[Candidate]]
"""With every candidate that was tried, best first."""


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
_EXHAUSTIVE = Effort(160, 160, 240, 60, 16, 3)
_UNBEATABLE = 0.98  # a fit that no other could lead by enough
WIDEST_SEARCH_M = 60.0
"""How far around a position a site with no network is searched at most."""


@dataclass(frozen=True, eq=False)
class Finder:
    sensor: SensorProfile
    surfaces: SurfaceMap
    places: Places
    proposer: Proposer | DiffusionProposer | None
    """None in a map-only site, which tries every place of a region instead."""
    calibration: Calibration
    terrain: Terrain | None = None
    """Only on open ground that rolls."""

    @property
    def needs_hint(self) -> bool:
        """Whether it has neither a network nor a terrain to find a scan by."""
        return self.proposer is None and self.terrain is None

    def locate(self, scan: Scan, region: Region = EVERYWHERE) -> Estimate:
        return self.query(scan, region).locate(rain=True)[0]

    def query(self, scan: Scan, region: Region = EVERYWHERE, recent: RecentViews | None = None) -> "Query":
        view = self.sensor.view(scan)
        view = recent.window(view) if recent and isinstance(self.proposer, DiffusionProposer) else view
        return Query(self, scan, view, self.matcher(view), region)

    def matcher(self, view: View) -> Matcher:
        return Matcher(
            self.surfaces, self.calibration.tolerance, Sample(view, self.sensor.scale, self.calibration.bare)
        )

    def proposals(self, view: View, count: int, region: Region = EVERYWHERE) -> np.ndarray:
        """T_local_level, best first."""
        places = self.places
        allowed = None if region is EVERYWHERE else region.holds(places.positions, 2 * places.spacing)
        if isinstance(self.proposer, Proposer):
            return view.lifted(self.proposer.propose(view, count, allowed)[0])
        field, numbers = self.surfaces.field, np.arange(len(places.positions))[allowed].ravel()
        if self.proposer:
            numbers = self.proposer.likely_places(view, numbers, count)
        # A window forgives a shift on the plan, but not one in height.
        flattened = places.positions[numbers] * (1, 1, WINDOW / 2)
        numbers = numbers[thin(flattened, field.step * WINDOW / 2, 0.0, np.inf, len(numbers))]
        turns = np.array([levelling_rotation(up).T for up in places.ups[numbers]]).reshape(-1, 3, 3)
        starts = view.lifted(make_pose(turns, places.positions[numbers]))
        poses, quality = search(field, Sample(view, self.sensor.scale).structure, starts, HEADINGS // 2, 2)
        return poses[best_distinct(poses, quality, 2 * field.step, 10.0, count, 0.0)]


@dataclass(frozen=True, eq=False)
class Query:
    """One scan, made ready to be looked for."""

    finder: Finder
    scan: Scan
    view: View
    matcher: Matcher
    region: Region

    def locate(self, known: Sequence[Candidate] = (), rain: bool = False) -> Finding:
        """A quick search settles a scan that fits far better than anything else could, or slides and still fits
        wholly. The rest get a thorough one, after being dried if there may be `rain`."""
        estimate, found = self._by_structure(QUICK, self.region.keep(list(known)))
        if estimate.T_map_sensor is not None or (estimate.weak and estimate.rival_fit > _UNBEATABLE):
            return estimate, found
        if rain and (dry := without_drops(self.scan)) is not self.scan:
            return self.finder.query(dry, self.region).locate()
        return self._thoroughly(found)

    def _thoroughly(self, found: list[Candidate]) -> Finding:
        """On bare ground its shape alone decides. Things that stand on it are tried first, and its shape second."""
        finder, ground, (estimate, found) = self.finder, self._ground, self._by_structure(THOROUGH, found)
        if estimate.T_map_sensor is not None and self.matcher.sample.is_narrow(finder.sensor):
            estimate, found = self._by_structure(_EXHAUSTIVE, found)  # the network ranks such a view's twins poorly
        if estimate.T_map_sensor is not None or not (ground and finder.terrain):
            return estimate, found
        by_ground, best = finder.terrain.locate(ground, self.matcher, finder.places.positions, self.region)
        if best is None:
            return by_ground if ground.bare else estimate, found
        return self._of_sensor(by_ground), [best, *found]

    def is_outdone(self, chosen: Candidate) -> bool:
        """Whether a place fits clearly better than the one that a hint chose. A hint may choose between look-alikes,
        but not overrule the scan. It is checked only if a look-alike could fit as well as that place does."""
        finder, calibration, sample = self.finder, self.finder.calibration, self.matcher.sample
        impostor = calibration.impostor_fit(chosen.pose, finder.sensor.all_round)
        if chosen.fit >= impostor + verdict.CLEAR_OF_IMPOSTORS * calibration.gap(impostor):
            return False
        around = Region(chosen.pose[:3, 3], np.eye(3)[:2], WIDEST_SEARCH_M, trusted=False)
        return any(
            other.differs_from(chosen.pose) and verdict.lead_by_structure(sample, other, chosen) > verdict.CLEAR_LEAD
            for other in replace(self, region=EVERYWHERE if finder.proposer else around)._searched(THOROUGH, [])
        )

    @cached_property
    def _ground(self) -> Ground | None:
        return Ground.of(self.matcher.sample.points) if self.finder.terrain else None

    @cached_property
    def _correlated(self) -> np.ndarray:
        """With no network, a few hypotheses cost as much as many."""
        return self.finder.proposals(self.view, THOROUGH.hypotheses, self.region)

    def _by_structure(self, effort: Effort, found: list[Candidate]) -> Finding:
        matcher, region, finder = self.matcher, self.region, self.finder
        if self._ground and self._ground.bare:
            return Estimate(State.SEARCHING), []
        if len(matcher.sample.scored) < verdict.MIN_POINTS:
            return Estimate(State.SEARCHING, reason=verdict.TOO_LITTLE), found
        if finder.proposer is None and region is EVERYWHERE:
            return Estimate(State.SEARCHING, reason=verdict.NO_NETWORK), found
        found = self._searched(effort, found)
        estimate, best = challenge(matcher, found, finder.calibration, region, finder.sensor, effort is not QUICK)
        if estimate.T_map_sensor is None or best is None:
            return estimate, by_fit(found)
        if region is not EVERYWHERE and region.trusted and self.is_outdone(best):
            return Estimate(State.SEARCHING, fit=best.fit, reason=verdict.AGAINST_HINT), by_fit(found)
        return self._of_sensor(estimate), [best, *by_fit(found)]

    def _searched(self, effort: Effort, known: list[Candidate]) -> list[Candidate]:
        """The known candidates, and those that so much effort finds."""
        matcher, region, finder, count = self.matcher, self.region, self.finder, effort.hypotheses
        hypotheses = finder.proposals(self.view, count, region) if finder.proposer else self._correlated[:count]
        if effort is THOROUGH:
            hypotheses = np.vstack([hypotheses, self._levelled_otherwise(hypotheses)])
        seeds = matcher.seeds(hypotheses, effort.at_any_heading, effort.seeds)
        found = known + region.keep(matcher.register(matcher.approach(seeds, effort.approached), effort.scored))
        for candidate in by_fit(found)[: effort.persisted]:
            found += region.keep(matcher.persist(candidate.pose))
        if effort is not QUICK and found and len(storeys := self._on_other_storeys(by_fit(found)[0].pose)):
            found += region.keep(matcher.register(matcher.approach(storeys, len(storeys)), len(storeys)))
        return found

    def _on_other_storeys(self, pose: np.ndarray) -> np.ndarray:
        """A glimpse can have a twin there, though whole scans have none."""
        return self.view.lifted(self.finder.places.on_other_storeys(self.view.lifted(pose, -1)))

    def _of_sensor(self, estimate: Estimate) -> Estimate:
        """From one of the levelled view."""
        return replace(estimate, T_map_sensor=estimate.T_map_sensor @ self.view.T_level_sensor)

    def _levelled_otherwise(self, hypotheses: np.ndarray) -> np.ndarray:
        """Hypotheses in case the scan levelled itself on the wrong plane: as mapping scans there did, or not at all."""
        best, sensor, calibration = hypotheses[: QUICK.hypotheses], self.finder.sensor, self.finder.calibration
        as_mapped = best.copy()
        for pose in as_mapped:
            mapped = calibration.poses[calibration.nearest(pose, sensor.all_round, 1)[0]]
            pose[:3, :3], pose[2, 3] = yaw_rotation(yaw_of(pose) - yaw_of(mapped)) @ mapped[:3, :3], mapped[2, 3]
        mounted = sensor.view(self.scan, level=False)
        upright = np.vstack([best, self.finder.proposals(mounted, QUICK.hypotheses, self.region)])
        upright[:, :3, :3] = yaw_rotation(yaw_of(upright)) @ mounted.R_level_sensor @ self.view.R_level_sensor.T
        return np.vstack([as_mapped, upright])
