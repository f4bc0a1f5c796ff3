from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import bitloc
from bitloc import BitlocError, Localizer, Odometry, Scan, Settings
from bitloc.geometry.poses import invert, make_pose, yaw_rotation
from bitloc.registration.steps import moved
from bitloc.simulation import SpinningSensor, simulate
from bitloc.site import verdict
from bitloc.tracking import sighting, watchdog
from tests.tracks import (
    NOTHING,
    SHORT_SIGHTED,
    assert_honest,
    deviations,
    errors,
    recorded,
    states,
    town_drive,
    town_lap,
    underpass_drive,
)

seeds = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def drive():
    return town_drive()


@pytest.fixture(scope="module")
def lap():
    return town_lap()


@pytest.fixture(scope="module")
def underpass():
    mapping = simulate("underpass", 5, length=120, sensor=SHORT_SIGHTED, spacing=1.5)
    return bitloc.build(mapping, mapping.trajectory, steps=300), *underpass_drive()


def test_from_a_cold_start_at_speed_every_scan_is_tracked(site, lap):
    scans, truths = lap
    localizer = Localizer(site)
    assert localizer.predict(0.0).T_map_sensor is None
    estimates = list(map(localizer.update, scans))
    assert (states(estimates) == "tracking").all() and np.median(errors(estimates, truths)) < 0.02
    assert_honest(estimates, truths)


def test_keyframes_metres_apart_with_or_without_stamps(site, queries):
    scans, truths = zip(*queries, strict=True)
    for given_scans in (scans, [replace(scan, stamp=None) for scan in scans]):
        assert errors(list(map(Localizer(site).update, given_scans)), truths).max() < 0.3


def test_predictions_between_scans_change_nothing_and_end_in_searching(site, drive, lap):
    localizer, scans = Localizer(site), lap[0][:20]
    *_, last = map(localizer.update, scans)
    soon, late, never = (localizer.predict(scans[-1].stamp + seconds) for seconds in (0.07, 0.6, 30))
    assert states([soon, late, never]).tolist() == ["tracking", "coasting", "searching"]
    assert errors([soon], drive.poses_at(np.array([scans[-1].stamp + 0.07])))[0] < 0.05
    assert deviations([last]) < deviations([soon]) < deviations([late])
    assert np.allclose(localizer.predict(scans[-1].stamp).T_map_sensor, last.T_map_sensor)


def test_kidnappings_give_no_wrong_pose_and_other_sites_no_pose(site, lap):
    (scans, truths), localizer, rng = lap, Localizer(site), np.random.default_rng(0)
    for trip in range(15):
        order = rng.integers(len(scans) - 4) + np.arange(4)
        estimates = [localizer.update(replace(scans[n], stamp=0.4 * trip + 0.1 * k)) for k, n in enumerate(order)]
        assert_honest(estimates, truths[order])
        assert (states(estimates)[1:] == "tracking").all()
    foreign = recorded(simulate("town", 99, length=100, spacing=0.8), 50)[0]
    assert (
        states([localizer.update(replace(scan, stamp=6 + 0.1 * k)) for k, scan in enumerate(foreign)]) == "searching"
    ).all()


def test_an_initial_pose_is_checked_and_not_believed(site, lap):
    scans, truths = lap
    assert errors([Localizer(site, truths[150]).update(scans[0])], truths[:1])[0] < 0.1
    foreign = simulate("town", 99, length=100)
    assert all(Localizer(site, truths[n]).update(foreign[n]).T_map_sensor is None for n in range(0, 80, 8))


def test_bad_scans_and_stamps_neither_crash_it_nor_move_it(site, lap):
    (scans, truths), localizer = lap, Localizer(site)
    order = [0, 1, 2, 3, 3, 3, 4, 6, 5, 7, 8, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30]
    fed = [scans[n] for n in order]
    fed[13], fed[14] = Scan(NOTHING, stamp=fed[13].stamp), Scan(fed[14].points[:20], stamp=fed[14].stamp)
    fed[16], fed[17] = replace(fed[16], stamp=fed[15].stamp), replace(fed[17], stamp=float("nan"))
    fed[19:] = [replace(scan, stamp=scan.stamp - 1000) for scan in fed[19:]]
    estimates = list(map(localizer.update, fed))
    assert states(estimates).tolist() == ["tracking"] * 13 + ["coasting"] * 2 + ["tracking"] * 7
    assert errors(estimates, truths[order]).max() < 0.15
    blocked = [localizer.update(NOTHING) for _ in range(40)]
    assert blocked[0].state == "coasting" and blocked[-1].state == "searching"


@given(seeds)
def test_any_stamps_leave_both_trackers_right_or_without_a_claim(site, lap, seed):
    rng, (scans, truths) = np.random.default_rng(seed), lap
    stamps = np.cumsum(rng.choice([0.1, 0.1, 0.1, 0.0, -0.1, 1e-9, 3.0, -50.0, 1e9], 6))
    for tracker, expected in ((Localizer(site), truths[:6]), (Odometry(), invert(truths[0]) @ truths[:6])):
        estimates = [tracker.update(replace(scan, stamp=stamp)) for scan, stamp in zip(scans, stamps, strict=False)]
        assert (errors(estimates, expected)[states(estimates) == "tracking"] < 2).all()
        assert all(e.covariance is None or np.linalg.eigvalsh(e.covariance).min() > -1e-6 for e in estimates)


def test_a_long_standstill_does_not_drift_and_shows_the_gyros_bias(site):
    still, rng, bias = (
        simulate("town", 21, day=2, length=300, skew=False),
        np.random.default_rng(0),
        np.radians([0.8, -0.3, 0.5]),
    )
    points = still[40].points
    for tracker, truth in ((Localizer(site), still.trajectory.poses[40]), (Odometry(), np.eye(4))):
        for stamp in np.arange(0, 1.5, 0.01):
            tracker.add_imu(stamp, rng.normal(bias, 0.003), (0, 0, 9.81))
        assert np.allclose(tracker.gyro_bias, bias, atol=1e-3)
        estimates = []
        for stamp in np.arange(1.5, 16, 0.1):
            for moment in np.arange(stamp - 0.09, stamp + 0.001, 0.01):
                tracker.add_imu(moment, rng.normal(bias, 0.003), (0, 0, 9.81))
            estimates.append(tracker.update(Scan(points + rng.normal(0, 0.01, points.shape), stamp=stamp)))
        assert errors(estimates, [truth] * len(estimates)).max() < 0.03
        assert np.allclose(tracker.gyro_bias, bias, atol=np.radians(0.02))


def test_the_gyros_bias_is_learned_on_curves_whatever_the_mounting(site, drive):
    mount, bias = Rotation.from_rotvec([2.0, 0.5, 1.0]).as_matrix(), np.radians([0.3, -0.5, 0.8])
    localizer, samples = Localizer(site, settings=Settings(R_imu_lidar=mount)), drive.imu(bias)
    for stamp, *sample in samples:
        localizer.add_imu(stamp, mount @ sample[:3], mount @ sample[3:])
    assert errors(list(map(localizer.update, drive)), drive.trajectory.poses)[4:].max() < 0.1
    assert np.allclose(localizer.gyro_bias, mount @ bias, atol=np.radians(0.02))


@pytest.mark.parametrize("wheels", [True, False])
def test_a_tunnel_is_degraded_and_honest_and_the_pose_snaps_back(underpass, wheels):
    site, later, scans, truths = underpass
    mount = make_pose(yaw_rotation(2.0), np.array([1.0, 0.3, 1.5]))
    odometry = later.odometry(0.02).poses @ invert(mount) if wheels else [None] * len(scans)
    estimates = list(map(Localizer(site, settings=Settings(T_base_sensor=mount)).update, scans, odometry))
    inside, beyond = np.flatnonzero(abs(truths[:, 0, 3] - 220) < 25), truths[:, 0, 3] < 140
    assert (states(estimates)[inside] == "degraded").all() and (np.diff(deviations(estimates)[inside]) > 0).all()
    assert all(len(estimates[n].weak) == 1 and abs(estimates[n].weak[0].axis[0]) > 0.99 for n in inside)
    assert (states(estimates)[beyond] == "tracking").all() and errors(estimates, truths)[beyond].max() < 0.1
    assert_honest(estimates[5:], truths[5:])
    assert not wheels or deviations(estimates)[5:].max() < 1


def test_in_a_tunnel_only_an_initial_pose_starts_it_and_an_unlearned_scale_is_allowed_for(underpass):
    site, later, scans, truths = underpass
    first, odometry = int(np.argmax(truths[:, 0, 3] < 245)), later.odometry(0.02).poses
    assert (states(list(map(Localizer(site).update, scans[first : first + 15]))) == "searching").all()
    rough = moved(truths[first], np.array([1.5, 1.0, -1.8, 0, 0, 0.2]))
    estimates = list(map(Localizer(site, rough).update, scans[first:], odometry[first:]))
    assert (
        states(estimates)[[0, -1]].tolist() == ["degraded", "tracking"] and errors(estimates, truths[first:])[-1] < 0.1
    )
    assert_honest(estimates, truths[first:])


def test_off_the_map_it_coasts_and_then_rejoins():
    sensor = SpinningSensor(max_range=35)
    whole, later = (simulate("town", 8, day=day, length=330, spacing=1.2 - 0.4 * day, sensor=sensor) for day in (0, 1))
    kept = abs(whole.stamps * 8 - 165) > 75
    site = bitloc.build(whole, bitloc.Trajectory(whole.stamps[kept], whole.trajectory.poses[kept]), steps=300)
    estimates, truths = list(map(Localizer(site).update, later)), later.trajectory.poses
    away = np.flatnonzero(abs(later.stamps * 8 - 165) < 30)
    assert (states(estimates)[away] == "coasting").all() and np.diff(deviations(estimates)[away[::12]]).min() > 0
    assert (states(estimates)[later.stamps * 8 > 255] == "tracking").all() and errors(estimates, truths)[5:].max() < 0.5
    assert_honest(estimates, truths)


def test_motion_settles_what_single_scans_may_not(site, lap, monkeypatch):
    monkeypatch.setattr(verdict.Case, "objection", lambda *_: verdict.AMBIGUOUS)
    scans, truths = lap
    for first in (60, 100):
        estimates = list(map(Localizer(site).update, scans[first : first + 30]))
        assert states(estimates)[[0, 5, -1]].tolist() == ["searching", "searching", "tracking"]
        assert_honest(estimates, truths[first : first + 30])
    foreign = recorded(simulate("town", 99, length=100, spacing=0.8), 40)[0]
    assert (states(list(map(Localizer(site).update, foreign))) == "searching").all()


def test_look_alike_decks_are_never_confused_and_a_hint_chooses_between_them():
    mapping, later = (
        simulate("car_park", 6, day=day, reverse=bool(day), floors=2, spacing=1 - 0.4 * day) for day in (0, 1)
    )
    site, (scans, truths) = bitloc.build(mapping, mapping.trajectory, steps=300), recorded(later, 200)
    assert_honest(list(map(Localizer(site).update, scans[:120])), truths[:120])
    estimates = list(map(Localizer(site, moved(truths[0], np.array([0.8, -0.6, 0, 0, 0, 0.1]))).update, scans))
    assert errors(estimates, truths)[3:].max() < 0.3


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda site: Localizer("site"), "Site.load"),
        (lambda site: Localizer(site, np.eye(3)), "initial pose"),
        (lambda site: Odometry().update(NOTHING, np.zeros((4, 4))), "odometry"),
        (lambda site: Odometry({}), "Settings"),
        (lambda site: Odometry().add_imu(0, (1, 2), (1, 2, 3)), "three"),
        (lambda site: Settings(gyro_noise=0), "gyro_noise"),
        (lambda site: Localizer(site).update(NOTHING, near=3), "near"),
        (lambda site: Odometry().predict(np.nan), "nan"),
    ],
)
def test_mistakes_are_named(site, call, words):
    with pytest.raises(BitlocError, match=words):
        call(site)


def test_the_watchdog_of_a_large_site_judges_by_a_share_of_the_places(site, queries, monkeypatch):
    monkeypatch.setattr(watchdog, "_GROUPS_A_SCAN", 7)
    dog, positions = watchdog.Watchdog(site.finder.proposer), [site.to_local(truth)[:3, 3] for _, truth in queries]
    here = [
        dog.check(site.finder.query(scan), position) for (scan, _), position in zip(queries, positions, strict=True)
    ]
    assert np.mean([opinion is watchdog.Opinion.AGREES for opinion in here]) > 0.9
    assert watchdog.Opinion.OBJECTS in [
        dog.check(site.finder.query(queries[n][0]), positions[n + 25]) for n in range(20)
    ]


@pytest.mark.parametrize("count", range(24, 28))
def test_the_watchdog_rests_only_while_the_fit_holds(site, lap, monkeypatch, count):
    scans, localizer, asked, check = lap[0], Localizer(site), [], watchdog.Watchdog.check
    monkeypatch.setattr(watchdog.Watchdog, "check", lambda *given: asked.append(given[1].scan.stamp) or check(*given))
    for scan in scans[:count]:
        localizer.update(scan)
    assert 6 <= len(asked) <= 14
    last = scans[count]
    localizer.update(replace(last, points=last.points + np.random.default_rng(0).normal(0, 0.1, last.points.shape)))
    assert asked[-1] == last.stamp


@pytest.mark.parametrize("metres", [0.4, 2.0])
def test_a_false_motion_within_one_sweep_hardly_moves_the_pose(site, lap, monkeypatch, metres):
    (scans, truths), localizer, settle = lap, Localizer(site), sighting.settle

    def fooled(*arguments):
        found = settle(*arguments)
        return replace(found, alignment=replace(found.alignment, motion=found.alignment.motion + metres * np.eye(6)[0]))

    for scan in scans[:10]:
        localizer.update(scan)
    monkeypatch.setattr(sighting, "settle", fooled)
    estimates = [localizer.update(scans[10])]
    assert errors(estimates, truths[10:11]) < min(0.2, 3 * deviations(estimates)[0])
