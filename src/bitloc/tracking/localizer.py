"""Tracking on a site: find the pose, follow it, doubt it, and find it again."""

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import checked_pose, make_pose, yaw_rotation
from bitloc.geometry.scan import Scan, as_scan
from bitloc.registration.refine import Alignment
from bitloc.registration.steps import apart
from bitloc.site import verdict
from bitloc.site.candidates import DISTINCT_M, Candidate
from bitloc.site.challenge import LOOSEST_M
from bitloc.site.diffusion_proposer import RecentViews
from bitloc.site.estimate import Estimate, State
from bitloc.site.finder import Query
from bitloc.site.proposer import Proposer
from bitloc.site.region import EVERYWHERE, Region
from bitloc.site.site import Near, Site
from bitloc.tracking.base import Tracker
from bitloc.tracking.hypotheses import Hypotheses
from bitloc.tracking.motion import POSE, Motion
from bitloc.tracking.reckoning import MIN_POINTS, Reckoner
from bitloc.tracking.settings import Settings
from bitloc.tracking.sighting import Sighting, allows, settle, sight
from bitloc.tracking.track import Frame, Track, at_stamp
from bitloc.tracking.watchdog import Opinion, Watchdog

ADRIFT = "the pose has gone unchecked for too long"
_ROUGH_POSE = np.diag(np.square([2.0, 2.0, 0.5, 0.1, 0.1, 0.3]))
_HINT_SCANS = 2
# Shares of the site's usual fit: to stay on the map, and to get onto it with no global search behind the pose.
_STAY, _JOIN = 0.35, 0.65
_EXTRA_CONFLICT = 0.05
_CLEAR_LEAD = 0.1
_TRUSTED_FALL = 0.14  # of the fit from one scan to the next, while the network agrees with the track
_VICINITY_M = 15.0
_SEARCH_EVERY = 5  # scans, while coasting


class Localizer(Tracker):
    def __init__(self, site: Site, initial_pose: np.ndarray | None = None, settings: Settings | None = None):
        """`initial_pose` is T_map_sensor, good to a few metres and 30°. It is checked, and dropped if it is wrong."""
        if not isinstance(site, Site):
            raise BitlocError(f"A Localizer needs a Site, not a {type(site).__name__}. Use bitloc.Site.load(path).")
        super().__init__(settings)
        site = site.mounted(self.settings.T_base_sensor)
        self.site, self._finder, self._calibration = site, site.finder, site.finder.calibration
        self._hypotheses = Hypotheses(self._calibration, site.sensor.scale, site.sensor.all_round)
        self._watchdog = Watchdog(site.finder.proposer) if isinstance(site.finder.proposer, Proposer) else None
        self._recent = RecentViews()
        self._usual_fit, self._coasted = 0.0, 0
        self._most_conflict = self._calibration.usual_conflict + _EXTRA_CONFLICT
        self._learned: Motion | None = None
        self._reckoner: Reckoner | None = None
        self._aligned: Alignment | None = None
        self.reset(initial_pose)

    def reset(self, initial_pose: np.ndarray | None = None) -> None:
        """Forget where the sensor is. What was learned about the gyro and the odometry stays."""
        self._hint = (
            None if initial_pose is None else self.site.to_local(checked_pose(initial_pose, "The initial pose"))
        )
        self._hint_tries, self._hypotheses.carried = 0, []
        self._lose()
        self._last_known, self._unseen = None if self._hint is None else self._hint[:3, 3], 0

    def update(self, scan: Scan | np.ndarray, odometry: np.ndarray | None = None, near: Near | None = None) -> Estimate:
        """`odometry` is T_odom_sensor at the scan's stamp. `near`, as in `Site.locate`, narrows any search."""
        scan, region = as_scan(scan), self._vicinity() if near is None else self.site.region(near)
        interval, query = self._senses.advance(scan.stamp, odometry), self._finder.query(scan, region, self._recent)
        frame = Frame(query.matcher.sample.points, query.matcher.sample.phases, query.view.R_level_sensor)
        for track in [self._track] if self._track else [hypothesis.track for hypothesis in self._hypotheses.carried]:
            track.predict(interval)
        estimate = self._follow(self._track, query, frame) if self._track else None
        if estimate is None or self._is_adrift(estimate):
            self._lose()
            estimate = self._search(query, frame)
        estimate = self._with_markings(estimate, scan)
        self._estimate, self._unseen = estimate, self._unseen + 1
        if estimate.T_map_sensor is not None:
            self._last_known, self._unseen = estimate.T_map_sensor[:3, 3], 0
        return self._published(estimate)

    def _with_markings(self, estimate: Estimate, scan: Scan) -> Estimate:
        """They measure the steps along a tunnel. The direction stays weak while the place along it is vague."""
        track, alignment, self._aligned = self._track, self._aligned, None
        if track is None or (measured := self._markings.follow(track, scan, alignment)) is None:
            return estimate
        weak = tuple(way for n, way in enumerate(estimate.weak) if n != measured or track.deviation > LOOSEST_M)
        state = State.TRACKING if estimate.state is State.DEGRADED and not weak else estimate.state
        return track.estimate(state, weak, estimate.fit)

    def _vicinity(self) -> Region:
        """With no network, searches keep to where the sensor was last, more loosely the longer ago that was."""
        if self._finder.proposer or self._last_known is None:
            return EVERYWHERE
        return Region(self._last_known, np.eye(3)[:2], min(_VICINITY_M + self._unseen, 4 * _VICINITY_M), False)

    def _follow(self, track: Track, query: Query, frame: Frame) -> Estimate | None:
        """None if the track is lost."""
        if len(frame.points) < MIN_POINTS:
            return track.estimate(State.COASTING)
        calibration, matcher = self._calibration, query.matcher
        opinion = self._watchdog.check(query, track.motion.pose[:3, 3]) if self._watchdog else Opinion.UNSURE
        usual = self._usual_fit - (_TRUSTED_FALL if opinion is Opinion.AGREES else self._margin(track.motion.pose))
        least = calibration.usual_fit * (_JOIN if self._coasted else _STAY)
        sighting = sight(matcher, frame, track, max(usual, least), calibration)
        believed = sighting.fit >= least
        if self._coasted:
            believed = believed and allows(4 * track.covariance, track.expected(frame)[0], sighting.alignment.pose)
            doubted = believed or self._coasted % _SEARCH_EVERY == 0
        else:
            doubted = not believed or sighting.fit < usual or opinion is Opinion.OBJECTS
        if doubted:
            estimate, found = query.locate([sighting.candidate])
            if estimate.T_map_sensor is not None:
                return self._found(query, frame, found[0], track)
            if sighting.fit < usual and (nearby := self._nearby(query, frame, track, found)) and nearby.fit >= usual:
                sighting, believed = nearby, True
            # Somewhere along a tunnel always fits as well or better, so only a pose that is fixed can be beaten.
            beaten = (
                found and found[0].fit > sighting.fit + _CLEAR_LEAD and _elsewhere(found[0], sighting.alignment.pose)
            )
            if believed and beaten and not sighting.weak():
                return None
            believed = believed and matcher.conflict(sighting.candidate) < self._most_conflict
        return self._accept(track, frame, sighting) if believed else self._coast(track, query, frame)

    def _nearby(self, query: Query, frame: Frame, track: Track, found: list[Candidate]) -> Sighting | None:
        """A sharp turn can throw the prediction off. The search then finds the pose but, among look-alikes, cannot
        choose it. The track still can, by its position. A twin on another storey serves as a start on this one."""
        expected = track.expected(frame)[0]
        reach = 3 * track.deviation + DISTINCT_M
        near = [c for c in found if np.linalg.norm((c.pose - expected)[:2, 3]) < reach]
        if not near or any(_elsewhere(c, near[0].pose) and c.fit > near[0].fit - _CLEAR_LEAD for c in near):
            return None
        start = near[0].pose.copy()
        if abs(start[2, 3] - expected[2, 3]) > DISTINCT_M:
            start[2, 3] = expected[2, 3]
        return settle(query.matcher, query.matcher.pull(start, near[0].motion), expected, near[0].motion)

    def _accept(self, track: Track, frame: Frame, sighting: Sighting, absorbed: bool = False) -> Estimate:
        if not absorbed:
            track.motion.covariance[POSE, POSE] += track.drift
            track.drift = np.zeros((6, 6))
            track.absorb(frame, sighting.alignment, sighting.blind)
        track.remember(frame, sighting.alignment.motion, self.site.sensor.scale / 7)
        fresh = self._coasted or track is not self._track
        self._usual_fit += (sighting.fit - self._usual_fit) * (1.0 if fresh else 0.3)
        self._track, self._reckoner, self._coasted, self._hint, self._hypotheses.carried = track, None, 0, None, []
        weak, self._aligned = sighting.weak(), sighting.alignment
        return track.estimate(State.DEGRADED if weak else State.TRACKING, weak, sighting.fit)

    def _coast(self, track: Track, query: Query, frame: Frame) -> Estimate | None:
        """Off the map, the last scans still show whether the sensor is where it was."""
        if self._reckoner is None:
            self._reckoner = Reckoner(track, usual_agreement=0.65)
        self._coasted += 1
        if alignment := self._reckoner.follow(frame):
            self._reckoner.extend(frame, alignment, self.site.sensor.scale / 7)
            self._aligned = alignment
            return track.estimate(State.COASTING, alignment.diagnosis.weak(alignment.pose[:3, 3]))
        # A blocked scan sees less than the map. One that sees through it was taken somewhere else.
        conflict = query.matcher.conflict(query.matcher.score(*track.expected(frame)))
        return None if conflict > self._most_conflict else track.estimate(State.COASTING)

    def _search(self, query: Query, frame: Frame) -> Estimate:
        estimate, found = query.locate()
        if estimate.T_map_sensor is not None:
            return self._found(query, frame, found[0], None)
        if len(frame.points) < MIN_POINTS:
            return estimate
        if (started := self._start_at_hint(query, frame, found)) is not None:
            return started
        winner = self._hypotheses.update(query.matcher, frame, found, lambda sighting: self._born(frame, sighting))
        return self._accept(winner.track, frame, winner.sighting, True) if winner else estimate

    def _found(self, query: Query, frame: Frame, candidate: Candidate, track: Track | None) -> Estimate:
        """Go on from a pose that the global search has verified."""
        sighting = settle(query.matcher, candidate.pose, candidate.pose, candidate.motion)
        if track and allows(4 * track.covariance, track.expected(frame)[0], candidate.pose):
            return self._accept(track, frame, sighting)
        self._lose()
        return self._accept(self._born(frame, sighting), frame, sighting, True)

    def _start_at_hint(self, query: Query, frame: Frame, found: list[Candidate]) -> Estimate | None:
        """Where the site cannot tell, the initial pose may choose, if the scan fits there as well as anywhere."""
        if self._hint is None or self._hint_tries >= _HINT_SCANS:
            return None
        self._hint_tries += 1
        places, rotation = self._finder.places.positions, frame.R_frame_sensor
        # Only its place on the plan and its heading are used: tools that set a pose by mouse give nothing else.
        height = places[np.square((places - self._hint[:3, 3]) * (3, 3, 1)).sum(axis=1).argmin(), 2]
        heading = np.arctan2(self._hint[1, 0], self._hint[0, 0]) - np.arctan2(rotation[1, 0], rotation[0, 0])
        pose = make_pose(yaw_rotation(heading) @ rotation, np.append(self._hint[:2, 3], height + query.view.lift))
        track = Track(self._motion(pose, _ROUGH_POSE * self._hint_tries))
        best = max((candidate.fit for candidate in found), default=0.0)
        sighting = sight(query.matcher, frame, track, best, self._calibration)
        rival = max((c.fit for c in found if _elsewhere(c, sighting.alignment.pose)), default=0.0)
        calibration = self._calibration
        if (
            sighting.fit < max(_JOIN * calibration.usual_fit, rival - 0.02)
            or not allows(track.covariance, track.expected(frame)[0], sighting.alignment.pose)
            or query.matcher.conflict(sighting.candidate) > self._most_conflict
        ):
            return None
        return self._accept(track, frame, sighting)

    def _born(self, frame: Frame, sighting: Sighting) -> Track:
        alignment = sighting.alignment
        covariance = alignment.covariance(_ROUGH_POSE, frame.phases.stamp or 0.0)
        track = Track(self._motion(at_stamp(frame, alignment.pose, alignment.motion), covariance))
        track.held = alignment.diagnosis.held
        track.note_sweep(frame, alignment.motion, first=not track.held.any())
        return track

    def _motion(self, pose: np.ndarray, covariance: np.ndarray) -> Motion:
        motion = Motion(pose, covariance, self.settings, self._senses.resting_bias())
        if self._learned:
            motion.inherit(self._learned)
        return motion

    def _lose(self) -> None:
        self._learned = self._track.motion if self._track else self._learned
        self._track, self._reckoner, self._coasted = None, None, 0
        self._estimate = Estimate(State.SEARCHING, reason=self._estimate.reason or verdict.NO_MATCH)
        if self._watchdog:
            self._watchdog.reset()

    def _margin(self, pose: np.ndarray) -> float:
        """The fall in fit that could mean another place: less where the build found close look-alikes."""
        calibration = self._calibration
        impostor = calibration.impostor_fits[calibration.nearest(pose, True)].max()
        return min(max(0.4 * (calibration.usual_fit - impostor), 0.04), _TRUSTED_FALL)

    def _is_adrift(self, estimate: Estimate) -> bool:
        coasting = estimate.state is State.COASTING and estimate.covariance is not None
        return coasting and np.trace(estimate.covariance[:3, :3]) > self.settings.coasting_limit**2  # type: ignore[index]

    def _published(self, estimate: Estimate) -> Estimate:
        return Estimate(State.SEARCHING, reason=ADRIFT) if self._is_adrift(estimate) else self.site.to_map(estimate)


def _elsewhere(rival: Candidate, pose: np.ndarray) -> bool:
    """The same spot on another storey does not count: parked cars decide which of those fits best."""
    flattened = rival.pose.copy()
    flattened[2, 3] = pose[2, 3]
    return apart(flattened, pose, 1.5, 15.0)
