"""Drives for the trackers, and what their estimates are judged by."""

from functools import cache

import numpy as np

from bitloc.geometry.poses import pose_difference
from bitloc.simulation import SpinningSensor, simulate

NOTHING = np.empty((0, 3))
SHORT_SIGHTED = SpinningSensor(max_range=30)


def recorded(drive, count=None):
    return [drive[n] for n in range(min(count or len(drive), len(drive)))], drive.trajectory.poses[:count]


def errors(estimates, truths):
    """Infinite where there is no pose."""
    return np.array(
        [
            np.inf if e.T_map_sensor is None else pose_difference(e.T_map_sensor, T)[0]
            for e, T in zip(estimates, truths, strict=True)
        ]
    )


def deviations(estimates):
    return np.array([np.inf if e.covariance is None else np.sqrt(np.trace(e.covariance[:3, :3])) for e in estimates])


def states(estimates):
    return np.array([str(estimate.state) for estimate in estimates])


def assert_honest(estimates, truths):
    """No pose is further off than it admits."""
    assert (errors(estimates, truths) <= np.maximum(3 * deviations(estimates), 0.3)).all()


@cache
def town_drive():
    """At 10 Hz through the site of the `site` fixture, on another day."""
    return simulate("town", 21, day=2, reverse=True, length=300, spacing=0.8)


@cache
def town_lap():
    scans, truths = recorded(town_drive(), 164)
    return scans[4:], truths[4:]


@cache
def underpass_drive():
    """With its scans and their poses."""
    later = simulate("underpass", 5, day=1, reverse=True, length=120, sensor=SHORT_SIGHTED, spacing=0.8)
    return later, *recorded(later)
