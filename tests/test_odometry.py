from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import bitloc
from bitloc import Odometry, Scan
from bitloc.geometry.poses import invert, pose_difference
from bitloc.simulation import simulate
from tests.tracks import NOTHING, assert_honest, deviations, errors, recorded, states, town_lap, underpass_drive


@pytest.mark.parametrize("name", ["nclt", "kitti"])
def test_odometry_on_real_drives(data, name):
    drive, truth = bitloc.open_drive(data / name / "query"), bitloc.read_trajectory(data / name / "query/poses.tum")
    odometry = np.array([estimate.T_map_sensor for estimate in map(Odometry().update, drive)])
    steps = pose_difference(invert(odometry[:-30]) @ odometry[30:], invert(truth.poses[:-30]) @ truth.poses[30:])[0]
    assert np.median(steps / pose_difference(truth.poses[:-30], truth.poses[30:])[0]) < 0.01


def test_odometry_from_a_start_at_speed_drifts_little_and_says_how_much():
    scans, truths = town_lap()
    tracker, truths = Odometry(), invert(truths[0]) @ truths
    assert tracker.update(NOTHING).state == "searching"
    estimates = list(map(tracker.update, scans))
    assert np.array_equal(estimates[0].T_map_sensor, np.eye(4)) and (states(estimates) == "tracking").all()
    assert errors(estimates, truths).max() < 0.003 * 128 and deviations(estimates)[-1] > 5 * deviations(estimates)[1]
    assert_honest(estimates, truths)


def test_odometry_rides_the_wheels_through_a_tunnel_and_keeps_what_that_cost():
    later, scans, truths = underpass_drive()
    estimates, truths = list(map(Odometry().update, scans, later.odometry(0.02).poses)), invert(truths[0]) @ truths
    inside = np.flatnonzero(states(estimates) == "degraded")
    assert len(inside) > 60 and errors(estimates, truths)[-1] < 1.5
    assert deviations(estimates)[-1] > deviations(estimates)[inside[-1]] * 0.9
    assert_honest(estimates, truths)


def test_odometry_survives_blocked_scans_and_a_cut():
    scans, truths = town_lap()
    fed = [*scans[:10], *(Scan(NOTHING, stamp=scan.stamp) for scan in scans[10:14]), *scans[14:25]]
    estimates = list(map((tracker := Odometry()).update, fed))
    assert (states(estimates)[10:14] == "coasting").all() and errors(estimates, invert(truths[0]) @ truths[:25])[
        -1
    ] < 0.1
    elsewhere = recorded(simulate("orchard", 1, spacing=0.15), 10)[0]
    after = [tracker.update(replace(scan, stamp=None)) for scan in elsewhere]
    assert after[0].state == "coasting" and "tracking" in states(after)[3:]
    assert all(np.isfinite(a.T_map_sensor - b.T_map_sensor).all() for a, b in pairwise(after))


@pytest.mark.parametrize(("kind", "seed"), [("orchard", 3), ("courtyard", 2), ("car_park", 1)])
def test_odometry_does_not_take_another_places_ground_for_its_own(kind, seed):
    tracker, street = Odometry(), simulate("town", 20 + seed, length=60, spacing=1.5)
    for index in range(25):
        tracker.update(street[index])
    assert tracker.update(replace(simulate(kind, seed, spacing=0.15)[0], stamp=None)).state == "coasting"


def test_odometry_holds_its_heading_through_a_sharp_turn_among_leaves():
    drive = simulate("orchard", 5, spacing=0.15, rows=4, row_length=30)
    tracker, truths = Odometry(), drive.trajectory.poses[200:290]
    last = [tracker.update(drive[index]) for index in range(200, 290)][-1]
    distance, angle = pose_difference(last.T_map_sensor, invert(truths[0]) @ truths[-1])
    assert distance < 0.8 and angle < 4


def test_odometry_starts_with_scans_metres_apart(data):
    drive, truths = bitloc.open_drive(data / "kitti/map"), bitloc.read_trajectory(data / "kitti/map/poses.tum").poses
    assert (
        errors(list(map(Odometry().update, (drive[n] for n in range(8)))), invert(truths[0]) @ truths[:8]).max() < 0.3
    )
