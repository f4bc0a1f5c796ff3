"""Measuring the distance driven from the markings on the walls, wherever geometry leaves it weak.

A map holds no intensity, so this is odometry: it measures each step, as wheels would, and never the position.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from bitloc.geometry.poses import invert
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
_SLACK_M, _SMOOTH_M = 0.15, 0.08


@dataclass(frozen=True, eq=False)
class _Shot:
    scan: Scan
    pose: np.ndarray
    """Of the sensor, at the stamp."""
    motion: np.ndarray

    def unwrapped(self, section: Section, speed: float) -> "_Unwrapped":
        """Straightened for that speed along the tunnel, about the middle of the sweep: about its stamp, an error in the
        speed would shift the whole strip, and come back as a greater error in the next speed."""
        scan = near(self.scan, np.zeros(3))
        phases, twist = Phases.of(scan.times, len(scan)), section.twist
        aside = self.motion - (self.motion[:3] @ twist[:3]) * twist if len(self.motion) else self.motion
        levers = straightened(scan.points, phases.values - (phases.stamp or 0.0), self.pose, aside)
        along, across = section.unrolled(levers + self.pose[:3, 3])
        strip = Strip(scan, along + speed * phases.seconds * phases.values, across)
        return _Unwrapped(replace(self, scan=scan), section, speed, phases, strip)


@dataclass(frozen=True, eq=False)
class _Unwrapped:
    shot: _Shot
    section: Section
    speed: float
    phases: Phases
    strip: Strip

    def at_speed(self, speed: float) -> "_Unwrapped":
        bent = self.phases.stamp is not None and abs(speed - self.speed) * self.phases.seconds > _BENT_M
        return self.shot.unwrapped(self.section, speed) if bent else self


class _Run(NamedTuple):
    """How things stood after the last scan."""

    reference: _Unwrapped
    section: Section
    """Abreast of the sensor."""
    metres: float = 0.0
    """From the reference, between the middles of the sweeps."""
    speed: float | None = None
    """Along the section's axis, if that step was measured."""
    owed: float = 0.0
    """What the filter has yet to take in of the steps measured."""
    unrivalled: bool = False
    """Whether no other shift fitted that step, so that the marks in view are known to be on the walls."""


class Markings:
    """Until a direction is weak, it only keeps hold of the last scan."""

    def __init__(self) -> None:
        _warm_up()
        self._track: Track | None = None
        self._last: _Shot | None = None
        self._run: _Run | None = None

    def follow(self, track: Track, scan: Scan, alignment: Alignment | None) -> int | None:
        """Correct a track that has just taken in this scan's alignment. Returns which of its weak directions was
        measured. Every scan must be shown. Only a track's first has a pose without an alignment."""
        last, run = (self._last, self._run) if track is self._track else (None, None)
        self._track, self._last, self._run, seconds = track, None, None, track.motion.seconds
        if not has_intensity(scan) or (alignment is None and seconds):
            return None
        self._last = shot = _Shot(scan, track.motion.pose, alignment.motion if alignment else np.zeros(0))
        weak = lone_shift(alignment.slides) if alignment and len(alignment.diagnosis.weak_twists) else None
        if alignment is None or weak is None or last is None or seconds <= 0:
            return None

        section = _abreast(shot.pose[:3, 3], alignment.slides[weak], run)
        expected, deviation = track.motion.travel(section.twist[:3])
        current = shot.unwrapped(section, expected / seconds if run is None or run.speed is None else run.speed)
        # A caller that fills one buffer again and again has overwritten the last scan by now.
        if run is None and not np.may_share_memory(last.scan.points, scan.points):
            before = section.slid(section.distance_to(last.pose[:3, 3]))
            run = _Run(last.unwrapped(before, current.speed), before)
        self._run = _Run(current, section)
        if run is None:
            return None
        peaks, found = _measure(current, run, expected, deviation, seconds)
        if found is None:
            # At a crawl, the shift from an older scan will grow until it can be believed.
            if len(peaks.metres) == 1 and peaks.is_still(peaks.metres[0]):
                self._run = _Run(run.reference, section, float(peaks.metres[0]))
            return None

        (metres, deviation), current = found
        step = metres - run.metres
        speed, lead = step / seconds, -(current.phases.stamp or 0.0) * current.phases.seconds
        due = step - lead * (0.0 if run.speed is None else speed - run.speed) + run.owed  # from stamp to stamp
        track.absorb_travel(section.twist, due, deviation * np.sqrt(np.clip(abs(step) / _SPACING_M, 0.01, 1)))
        self._last = replace(shot, pose=track.motion.pose)
        section = section._replace(pose=track.motion.pose @ invert(shot.pose) @ section.pose)
        reference, metres = (current, 0.0) if abs(metres) > _SPACING_M else (run.reference, metres)
        # The first step that is measured also mends the drift before it, which is no excess.
        owed = 0.0 if run.speed is None else due - expected - section.twist[:3] @ (track.motion.pose - shot.pose)[:3, 3]
        self._run = _Run(reference, section, metres, speed, owed, len(peaks.metres) == 1)
        if np.linalg.norm((section.pose - track.motion.pose)[:3, 3]) > _RECENTRE_M:
            self._run = None
        return weak


def _abreast(position: np.ndarray, twist: np.ndarray, run: _Run | None) -> Section:
    """The last section slid along to the sensor, so that a change of lane moves nothing in the strip."""
    twist = twist / np.linalg.norm(twist[:3])
    if run is None:
        return Section.at(position, twist)
    slid = run.section.slid(run.section.distance_to(position))
    return Section.at(slid.pose[:3, 3], twist, slid)


def _measure(
    current: _Unwrapped, run: _Run, expected: float, deviation: float, seconds: float
) -> tuple[shift.Peaks, tuple[shift.Shift, _Unwrapped] | None]:
    """Twice, if the speed proves to be far from that which the sweep was straightened for."""

    def within(deviations: float) -> Callable[[float], bool]:
        return lambda metres: abs(metres - run.metres - expected) < deviations * deviation + _SLACK_M

    for _ in range(2):
        matched = run.speed is not None
        strips = current.strip, (run.reference if matched else run.reference.at_speed(current.speed)).strip
        peaks = shift.peaks(*strips)
        # Where the paint ends, dirt on the window would look like a sudden stop. A real one comes by degrees.
        foreseen = run.unrivalled and bool((abs(peaks.metres - run.metres - expected) < _SMOOTH_M).any())
        if (found := shift.measure(*strips, peaks, within(6), within(3), foreseen)) is None:
            break
        before, current = current, current.at_speed((found.metres - run.metres) / seconds)
        if current is before:
            break
    return peaks, (found, current) if found else None


@cache
def _warm_up() -> None:
    """Run the kernels on a pipe, so that no scan waits for a compiler."""
    along, angle = np.random.default_rng(0).uniform(-3, 3, (2, 6000))
    scan = Scan(np.column_stack([along, np.cos(angle), np.sin(angle)]), 2 + np.sign(np.sin(along**2)))
    strip = _Shot(scan, np.eye(4), np.zeros(0)).unwrapped(Section.at(np.zeros(3), np.eye(6)[0]), 0.0).strip
    network.estimate(strip.image[:16, :16], strip.image[:16, :16], 1)
