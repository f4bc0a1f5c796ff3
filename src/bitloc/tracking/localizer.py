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
from bitloc.site.drops import without_drops
from bitloc.site.estimate import Estimate, State
from bitloc.site.finder import WIDEST_SEARCH_M, Query
from bitloc.site.proposer import Proposer
from bitloc.site.region import EVERYWHERE, Region
from bitloc.site.site import Near, Site
from bitloc.tracking.base import Tracker
from bitloc.tracking.habit import Habit
from bitloc.tracking.hypotheses import Hypotheses
from bitloc.tracking.motion import POSE, Motion
from bitloc.tracking.reckoning import MIN_POINTS, Reckoner
from bitloc.tracking.settings import Settings
from bitloc.tracking.sighting import Sighting, allows, glance, settle, sight
from bitloc.tracking.track import Frame, Track, at_stamp
from bitloc.tracking.watchdog import Opinion, Watchdog

ADRIFT = "the pose has gone unchecked for too long"
_ROUGH_POSE = np.diag(np.square([2.0, 2.0, 0.5, 0.1, 0.1, 0.3]))
_HINT_SCANS = 2
# Shares of the site's usual fit: to stay on the map, and to get onto it with no global search behind the pose.
_STAY, _JOIN = 0.35, 0.65
_EXTRA_CONFLICT = 0.05
_HINT_SLACK = 0.02  # how much better than at the initial pose a scan may fit elsewhere
_VICINITY_M = 15.0
_OTHER_PLACE_M, _OTHER_PLACE_DEG = 1.5, 15.0
_KEYFRAMES_A_SCALE = 7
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
        self._habit, self._coasted, self._wary = Habit(self._calibration), 0, True
        self._keyframe_spacing = site.sensor.scale / _KEYFRAMES_A_SCALE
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
        scan = self._dried(scan)
        interval, query = self._senses.advance(scan.stamp, odometry), self._finder.query(scan, region, self._recent)
        frame = Frame(query.matcher.sample.points, query.matcher.sample.phases, query.view.T_level_sensor)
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

    def _dried(self, scan: Scan) -> Scan:
        """Rain is looked for after a scan that needed a search, and then for as long as it lasts."""
        dry = without_drops(scan) if self._wary else scan
        self._wary = dry is not scan
        return dry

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
        return Region(self._last_known, np.eye(3)[:2], min(_VICINITY_M + self._unseen, WIDEST_SEARCH_M), False)

    def _follow(self, track: Track, query: Query, frame: Frame) -> Estimate | None:
        """None if the track is lost."""
        if len(frame.points) < MIN_POINTS:
            return track.estimate(State.COASTING)
        sighting = glance(query.matcher, frame, track)
        opinion = self._opinion(track, query, sighting)
        usual = self._habit.least_fit(track.motion.pose, opinion is Opinion.AGREES)
        least = self._calibration.usual_fit * (_JOIN if self._coasted else _STAY)
        sighting = sight(sighting, frame, track, max(usual, least), self._calibration)
        plausible = sighting.fit >= least
        if self._coasted:
            plausible = plausible and _within_reach(track, frame, sighting.alignment.pose)
            if not plausible and self._coasted % _SEARCH_EVERY:
                return self._coast(track, query, frame)
        elif (
            plausible and sighting.fit >= usual and not (opinion is Opinion.OBJECTS or self._habit.broken_by(sighting))
        ):
            return self._accept(track, frame, sighting)
        return self._doubt(track, query, frame, sighting, plausible, usual)

    def _opinion(self, track: Track, query: Query, sighting: Sighting) -> Opinion:
        if self._watchdog is None:
            return Opinion.UNSURE
        if not self._coasted and self._habit.kept_by(sighting) and self._watchdog.rests():
            return Opinion.AGREES
        return self._watchdog.check(query, track.motion.pose[:3, 3])

    def _doubt(
        self, track: Track, query: Query, frame: Frame, sighting: Sighting, plausible: bool, usual: float
    ) -> Estimate | None:
        """Run the global search, with the tracked pose as a rival. None if the track is lost."""
        self._wary, (estimate, found) = True, query.locate([sighting.candidate])
        if estimate.T_map_sensor is not None:
            return self._found(query, frame, found[0], track)
        if sighting.fit < usual and (nearby := self._nearby(query, frame, track, found)) and nearby.fit >= usual:
            sighting, plausible = nearby, True
        if not plausible:
            return self._coast(track, query, frame)
        rival = _rival_fit(found, sighting)
        # Somewhere along a tunnel always fits as well or better, so only a pose that is fixed can be beaten.
        if rival > sighting.fit + verdict.CLEAR_LEAD and not sighting.weak():
            return None
        # After an abrupt change the track is no evidence: the sensor may have been carried off as well as blocked.
        # Nor is a lead on bare ground, which fits much of any other.
        leads = verdict.leads_widely(sighting.candidate.fit, rival) and not self._calibration.bare
        telling = leads and sighting.candidate.counted >= verdict.MIN_POINTS
        unproven = self._habit.broken_by(sighting, bool(self._coasted)) and not telling
        if unproven or query.matcher.conflict(sighting.candidate) >= self._most_conflict:
            return self._coast(track, query, frame)
        return self._accept(track, frame, sighting)

    def _nearby(self, query: Query, frame: Frame, track: Track, found: list[Candidate]) -> Sighting | None:
        """A sharp turn can throw the prediction off. The search then finds the pose but, among look-alikes, cannot
        choose it. The track still can, by its position. A twin on another storey serves as a start on this one."""
        expected = track.expected(frame)[0]
        reach = 3 * track.deviation + DISTINCT_M
        near = [c for c in found if np.linalg.norm((c.pose - expected)[:2, 3]) < reach]
        if not near or any(_elsewhere(c, near[0].pose) and c.fit > near[0].fit - verdict.CLEAR_LEAD for c in near):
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
        track.remember(frame, sighting.alignment.motion, self._keyframe_spacing)
        self._habit.learn(sighting, afresh=bool(self._coasted) or track is not self._track)
        self._track, self._reckoner, self._coasted, self._hint, self._hypotheses.carried = track, None, 0, None, []
        weak, self._aligned = sighting.weak(), sighting.alignment
        return track.estimate(State.DEGRADED if weak else State.TRACKING, weak, sighting.fit)

    def _coast(self, track: Track, query: Query, frame: Frame) -> Estimate | None:
        """Off the map, the last scans still show whether the sensor is where it was."""
        if self._reckoner is None:
            self._reckoner = Reckoner(track, usual_agreement=0.65)
        self._coasted += 1
        if alignment := self._reckoner.follow(frame):
            self._reckoner.extend(frame, alignment, self._keyframe_spacing)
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
        if track and _within_reach(track, frame, candidate.pose):
            return self._accept(track, frame, sighting)
        self._lose()
        return self._accept(self._born(frame, sighting), frame, sighting, True)

    def _start_at_hint(self, query: Query, frame: Frame, found: list[Candidate]) -> Estimate | None:
        """Where the site cannot tell, the initial pose may choose, if the scan fits there as well as anywhere."""
        if self._hint is None or self._hint_tries >= _HINT_SCANS:
            return None
        self._hint_tries += 1
        places, rotation = self._finder.places.positions, frame.T_frame_sensor[:3, :3]
        # Only its place on the plan and its heading are used: tools that set a pose by mouse give nothing else.
        height = places[np.square((places - self._hint[:3, 3]) * (3, 3, 1)).sum(axis=1).argmin(), 2]
        heading = np.arctan2(self._hint[1, 0], self._hint[0, 0]) - np.arctan2(rotation[1, 0], rotation[0, 0])
        pose = make_pose(yaw_rotation(heading) @ rotation, np.append(self._hint[:2, 3], height + query.view.lift))
        track = Track(self._motion(pose, _ROUGH_POSE * self._hint_tries))
        best = max((candidate.fit for candidate in found), default=0.0)
        sighting = sight(glance(query.matcher, frame, track), frame, track, best, self._calibration)
        usual, needed = self._calibration.usual_fit, _rival_fit(found, sighting) - _HINT_SLACK
        # Along a tunnel the best of many places beats the true one, by where the map happens to be densest.
        in_tunnel = bool(sighting.weak()) and sighting.fit >= usual - verdict.CLEAR_LEAD
        if (
            sighting.fit < _JOIN * usual
            or not allows(track.covariance, track.expected(frame)[0], sighting.alignment.pose)
            or query.matcher.conflict(sighting.candidate) > self._most_conflict
            or (not in_tunnel and (sighting.fit < needed or query.is_outdone(sighting.candidate)))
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
        self._track, self._reckoner, self._coasted, self._wary = None, None, 0, True
        self._estimate = Estimate(State.SEARCHING, reason=self._estimate.reason or verdict.NO_MATCH)
        if self._watchdog:
            self._watchdog.reset()

    def _is_adrift(self, estimate: Estimate) -> bool:
        coasting = estimate.state is State.COASTING and estimate.covariance is not None
        return coasting and np.trace(estimate.covariance[:3, :3]) > self.settings.coasting_limit**2  # type: ignore[index]

    def _published(self, estimate: Estimate) -> Estimate:
        return Estimate(State.SEARCHING, reason=ADRIFT) if self._is_adrift(estimate) else self.site.to_map(estimate)


def _within_reach(track: Track, frame: Frame, pose: np.ndarray) -> bool:
    """Allowing for a track that is twice as far off as it believes."""
    return allows(4 * track.covariance, track.expected(frame)[0], pose)


def _rival_fit(found: list[Candidate], sighting: Sighting) -> float:
    return max((other.fit for other in found if _elsewhere(other, sighting.alignment.pose)), default=0.0)


def _elsewhere(rival: Candidate, pose: np.ndarray) -> bool:
    """The same spot on another storey does not count: parked cars decide which of those fits best."""
    flattened = rival.pose.copy()
    flattened[2, 3] = pose[2, 3]
    return apart(flattened, pose, _OTHER_PLACE_M, _OTHER_PLACE_DEG)
