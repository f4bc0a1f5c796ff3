"""Measuring the distance driven from the markings on the walls, wherever geometry leaves it weak.

A map holds no intensity, so this is odometry: it measures each step, as wheels would, and never the position.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from bitloc.geometry.scan import Scan
from bitloc.geometry.sweep import Phases
from bitloc.registration.equations import straightened
from bitloc.registration.images import network
from bitloc.registration.markings import shift
from bitloc.registration.markings.strip import Section, Strip, has_intensity, lone_shift, near
from bitloc.registration.refine import Alignment
from bitloc.tracking.track import Track

_SPACING_M = 0.4  # between references. At a crawl, steps measured scan to scan would add up their errors
_RECENTRE_M = 0.7
_BENT_M = 0.15  # in one sweep: a strip that was straightened for a speed this far off is made again
_SLACK_M = 0.15


@dataclass(frozen=True, eq=False)
class _Shot:
    scan: Scan
    pose: np.ndarray
    """Of the sensor, at the stamp."""
    motion: np.ndarray

    def unwrapped(self, section: Section, speed: float) -> "_Reference":
        """Straightened as if the sensor moved along the tunnel at that speed."""
        scan = near(self.scan, np.zeros(3))
        phases, motion = Phases.of(scan.times, len(scan)), np.zeros(0)
        if phases.stamp is not None:
            motion = self.motion if len(self.motion) else np.zeros(6)
            motion = motion + (speed * phases.seconds - motion[:3] @ section.twist[:3]) * section.twist
        levers = straightened(scan.points, phases.values - (phases.stamp or 0.0), self.pose, motion)
        strip = Strip(scan, *section.unrolled(levers + self.pose[:3, 3]))
        return _Reference(replace(self, scan=scan), section, speed, strip)


@dataclass(frozen=True, eq=False)
class _Reference:
    shot: _Shot
    section: Section
    speed: float
    strip: Strip

    def at_speed(self, speed: float) -> "_Reference":
        bent = self.shot.scan.times is not None and abs(speed - self.speed) * 0.1 > _BENT_M
        return self.shot.unwrapped(self.section, speed) if bent else self


class Markings:
    """Until a direction is weak, it only keeps hold of the last scan."""

    def __init__(self) -> None:
        _warm_up()
        self._track: Track | None = None
        self._last: _Shot | None = None
        self._reference: _Reference | None = None
        self._section: Section | None = None
        self._travelled, self._painted = 0.0, False

    def follow(self, track: Track, scan: Scan, alignment: Alignment | None) -> int | None:
        """Correct a track that has just taken in this scan's alignment. Returns which of its weak directions was
        measured. Every scan must be shown. Only a track's first has a pose without an alignment."""
        last, self._last = self._last if track is self._track else None, None
        reference, self._reference, self._track = self._reference if last else None, None, track
        if not has_intensity(scan) or (alignment is None and track.motion.seconds):
            return None
        self._last = shot = _Shot(scan, track.motion.pose, alignment.motion if alignment else np.zeros(0))
        weak = lone_shift(alignment.slides) if alignment and len(alignment.diagnosis.weak_twists) else None
        if alignment is None or weak is None or last is None or track.motion.seconds <= 0:
            return None
        section, step = self._abreast(shot.pose[:3, 3], alignment.slides[weak], reference is not None, last)
        expected, deviation = track.motion.travel(section.twist[:3])
        speed = expected / track.motion.seconds
        if reference is None:
            # A caller that fills one buffer again and again has overwritten the last scan by now.
            stale = np.may_share_memory(last.scan.points, scan.points)
            reference = None if stale else last.unwrapped(section.slid(-step), speed)
            self._travelled, self._painted = 0.0, False
        current = shot.unwrapped(section, speed)
        found = reference and self._measure(current, reference, expected, deviation, track.motion.seconds)
        if reference is None or found is None:
            self._reference, self._section, self._travelled, self._painted = current, section, 0.0, False
            return None

        measured, current = found
        share = min(max(abs(measured.metres - self._travelled) / _SPACING_M, 0.01), 1.0)
        before = track.motion.pose
        track.absorb_travel(section.twist, measured.metres - self._travelled, measured.deviation * share**0.5)
        self._last = replace(shot, pose=track.motion.pose)
        self._section = section._replace(pose=track.motion.pose @ np.linalg.inv(before) @ section.pose)
        self._travelled, self._painted = self._travelled + track.motion.travel(section.twist[:3])[0], True
        self._reference = reference
        if abs(measured.metres) > _SPACING_M:
            self._reference, self._travelled = current, 0.0
            if np.linalg.norm((self._section.pose - track.motion.pose)[:3, 3]) > _RECENTRE_M:
                self._reference = None
        return weak

    def _abreast(self, position: np.ndarray, twist: np.ndarray, continued: bool, last: _Shot) -> tuple[Section, float]:
        """The section at the sensor, and how far that is from the last scan's. It is the last one slid along, so that
        a change of lane moves nothing in the strip."""
        twist = twist / np.linalg.norm(twist[:3])
        if continued and self._section:
            step = self._section.distance_to(position)
            slid = self._section.slid(step)
            return Section.at(slid.pose[:3, 3], twist, slid), step
        section = Section.at(position, twist)
        return section, -section.distance_to(last.pose[:3, 3])

    def _measure(
        self, current: _Reference, reference: _Reference, expected: float, deviation: float, seconds: float
    ) -> tuple[shift.Shift, _Reference] | None:
        """Again if the speed proves to be far from that which the sweeps were straightened for."""

        def within(deviations: float, metres: float) -> bool:
            return abs(metres - self._travelled - expected) < deviations * deviation + _SLACK_M

        for _ in range(2):
            # A reference that was never matched was straightened for a speed that nothing had measured.
            strips = current.strip, (reference if self._painted else reference.at_speed(current.speed)).strip
            found = shift.measure(
                *strips, shift.peaks(*strips), lambda m: within(6, m), lambda m: within(3, m), self._painted
            )
            if found is None:
                return None
            straighter = current.at_speed((found.metres - self._travelled) / seconds)
            if straighter is current:
                break
            current = straighter
        return found and (found, current)


@cache
def _warm_up() -> None:
    """Run the kernels on a pipe, so that no scan waits for a compiler."""
    along, angle = np.random.default_rng(0).uniform(-3, 3, (2, 6000))
    scan = Scan(np.column_stack([along, np.cos(angle), np.sin(angle)]), 2 + np.sign(np.sin(along**2)))
    strip = _Shot(scan, np.eye(4), np.zeros(0)).unwrapped(Section.at(np.zeros(3), np.eye(6)[0]), 0.0).strip
    network.estimate(strip.image[:16, :16], strip.image[:16, :16], 1)
