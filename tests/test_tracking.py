import csv
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import bitloc
from bitloc import BitlocError, BitlocWarning, Localizer, Odometry, Scan, Settings
from bitloc.cli.main import main
from bitloc.geometry.poses import invert, make_pose, pose_difference, yaw_rotation
from bitloc.io.imu import read_imu
from bitloc.registration.steps import moved, screw_step, step_between
from bitloc.simulation import SpinningSensor, simulate
from bitloc.site import verdict
from bitloc.tracking import sighting, watchdog
from bitloc.tracking.motion import Motion
from bitloc.tracking.sensing import Interval, Senses

seeds = st.integers(0, 2**32 - 1)
NOTHING = np.empty((0, 3))


def recorded(drive, count=None):
    return [drive[n] for n in range(min(count or len(drive), len(drive)))], drive.trajectory.poses[:count]


def errors(estimates, truths):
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


@pytest.fixture(scope="module")
def drive():
    """At 10 Hz through the site of the `site` fixture, on another day."""
    return simulate("town", 21, day=2, reverse=True, length=300, spacing=0.8)


@pytest.fixture(scope="module")
def lap(drive):
    scans, truths = recorded(drive, 164)
    return scans[4:], truths[4:]


@pytest.fixture(scope="module")
def underpass():
    sensor = SpinningSensor(max_range=30)
    mapping = simulate("underpass", 5, length=120, sensor=sensor, spacing=1.5)
    later = simulate("underpass", 5, day=1, reverse=True, length=120, sensor=sensor, spacing=0.8)
    return bitloc.build(mapping, mapping.trajectory, steps=300), later, *recorded(later)


@given(seeds)
def test_the_filter_spreads_its_covariance_as_sampled_motions_do(seed):
    rng = np.random.default_rng(seed)
    start, twist = (
        make_pose(Rotation.from_quat(rng.normal(size=4)).as_matrix(), rng.normal(size=3)),
        rng.normal(0, [5] * 3 + [0.3] * 3),
    )
    motion = Motion(start, np.diag([1e-4] * 6), Settings(acceleration=0.1, angular_acceleration=0.05), np.zeros(3))
    motion.set_twist(twist, np.full(6, 1e-6))
    motion.predict(Interval(0.4, 0.0, None, None))
    twists = rng.normal(twist, np.repeat([0.1, 0.05], 3) * np.sqrt(0.4), (1500, 6))
    ends = [moved(start, rng.normal(0, 0.01, 6)) @ moved(np.eye(4), screw_step(0.4 * sample)) for sample in twists]
    steps, whiten = (
        np.array([step_between(motion.pose, end) for end in ends]),
        np.linalg.inv(np.linalg.cholesky(motion.covariance[:6, :6])),
    )
    assert np.allclose(np.cov(whiten @ steps.T), np.eye(6), atol=0.2) and abs(whiten @ steps.mean(axis=0)).max() < 0.15


def test_the_mean_rate_gives_the_true_turn_about_a_moving_axis_and_needs_cover():
    senses, stamps = Senses(Settings(R_imu_lidar=yaw_rotation(1.0), imu_time_offset=5.0)), np.arange(0, 0.3, 0.002)
    rates, turn = 1.5 * np.column_stack([np.cos(9 * stamps), np.sin(9 * stamps), 0 * stamps]), Rotation.identity()
    for stamp, rate in zip(stamps, rates, strict=True):
        senses.add_imu(stamp - 5, yaw_rotation(1.0) @ rate, (0, 0, 9.8))
    for rate in (rates[:100] + rates[1:101]) / 2:
        turn = turn * Rotation.from_rotvec(rate * 0.002)
    senses.advance(0.0, None)
    assert np.allclose(senses.advance(0.2, None).gyro * 0.2, turn.as_rotvec(), atol=1e-3)
    assert senses.advance(0.6, None).gyro is None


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


@pytest.mark.parametrize("name", ["nclt", "kitti"])
def test_odometry_on_real_drives(data, name):
    drive, truth = bitloc.open_drive(data / name / "query"), bitloc.read_trajectory(data / name / "query/poses.tum")
    odometry = np.array([estimate.T_map_sensor for estimate in map(Odometry().update, drive)])
    steps = pose_difference(invert(odometry[:-30]) @ odometry[30:], invert(truth.poses[:-30]) @ truth.poses[30:])[0]
    assert np.median(steps / pose_difference(truth.poses[:-30], truth.poses[30:])[0]) < 0.01


def test_odometry_from_a_start_at_speed_drifts_little_and_says_how_much(lap):
    scans, truths = lap
    tracker, truths = Odometry(), invert(truths[0]) @ truths
    assert tracker.update(NOTHING).state == "searching"
    estimates = list(map(tracker.update, scans))
    assert np.array_equal(estimates[0].T_map_sensor, np.eye(4)) and (states(estimates) == "tracking").all()
    assert errors(estimates, truths).max() < 0.003 * 128 and deviations(estimates)[-1] > 5 * deviations(estimates)[1]
    assert_honest(estimates, truths)


def test_odometry_rides_the_wheels_through_a_tunnel_and_keeps_what_that_cost(underpass):
    _, later, scans, truths = underpass
    estimates, truths = list(map(Odometry().update, scans, later.odometry(0.02).poses)), invert(truths[0]) @ truths
    inside = np.flatnonzero(states(estimates) == "degraded")
    assert len(inside) > 60 and errors(estimates, truths)[-1] < 1.5
    assert deviations(estimates)[-1] > deviations(estimates)[inside[-1]] * 0.9
    assert_honest(estimates, truths)


def test_odometry_survives_blocked_scans_and_a_cut(lap):
    scans, truths = lap
    fed = [*scans[:10], *(Scan(NOTHING, stamp=scan.stamp) for scan in scans[10:14]), *scans[14:25]]
    estimates = list(map((tracker := Odometry()).update, fed))
    assert (states(estimates)[10:14] == "coasting").all() and errors(estimates, invert(truths[0]) @ truths[:25])[
        -1
    ] < 0.1
    elsewhere = recorded(simulate("orchard", 1, spacing=0.15), 10)[0]
    after = [tracker.update(replace(scan, stamp=None)) for scan in elsewhere]
    assert after[0].state == "coasting" and "tracking" in states(after)[3:]
    assert all(np.isfinite(a.T_map_sensor - b.T_map_sensor).all() for a, b in pairwise(after))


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


@pytest.mark.parametrize(
    "text",
    [
        "stamp,gx,gy,gz,ax,ay,az\n1.5,0.1,0.2,0.3,0,0,9.8", "1.5 0.1 0.2 0.3 0 0 9.8",
        "\ufefftime;ax;ay;az;gx;gy;gz;temp\r\n1,5;0;0;9,8;0,1;0,2;0,3;21\r\n",
    ],
)  # fmt: skip
def test_an_imu_log_reads_as_people_save_it(tmp_path, text):
    (tmp_path / "imu.csv").write_bytes(text.encode())
    assert read_imu(tmp_path / "imu.csv").tolist() == [[1.5, 0.1, 0.2, 0.3, 0, 0, 9.8]]


def test_imu_logs_in_degrees_swapped_or_from_euroc(tmp_path, data):
    (log := tmp_path / "imu.csv").write_text("stamp,gx [deg/s],gy [deg/s],gz [deg/s],ax,ay,az\n1,0,0,9,0,0,1")
    with pytest.warns(BitlocWarning, match="deg/s"):
        assert read_imu(log)[0, 3] == pytest.approx(np.radians(9))
    log.write_text("1 0 0 9.8 0 0 0.1")
    with pytest.raises(BitlocError, match="before the rates"):
        read_imu(log)
    euroc = read_imu(data / "formats/imu/euroc_imu0.csv")
    assert len(euroc) == 1000 and euroc[0, [0, 3, 4]] == pytest.approx((1403715273.262, 0.0775, 9.087), abs=1e-3)


def test_the_commands_take_every_aid_and_an_interrupted_run_keeps_its_poses(town, tmp_path, capsys):
    short = simulate("town", 21, day=2, length=300, spacing=4)
    short.save(tmp_path / "drive")
    bitloc.write_trajectory(tmp_path / "wheels.tum", short.odometry())
    np.savetxt(tmp_path / "imu.csv", short.imu(), delimiter=",", header="stamp,gx,gy,gz,ax,ay,az", comments="")
    np.savetxt(
        tmp_path / "gnss.csv",
        np.column_stack([short.stamps, short.trajectory.poses[:, :2, 3] + 5, 0 * short.stamps + 15]),
    )
    aids = [str(tmp_path / "drive"), "--odometry", str(tmp_path / "wheels.tum"), "--imu", str(tmp_path / "imu.csv")]
    hints = ["--gnss", str(tmp_path / "gnss.csv"), "--initial-pose", "70", "70", "0", "0"]
    assert main(["localize", str(town / "site"), *aids, *hints, "-o", str(tmp_path / "run")]) == 0
    assert bitloc.evaluate(tmp_path / "run", tmp_path / "drive/poses.tum").right_share == 1
    assert main(["odometry", *aids, "-o", str(tmp_path / "free")]) == 0
    end, truths = bitloc.read_trajectory(tmp_path / "free/poses.tum").poses[-1], short.trajectory.poses
    assert pose_difference(end, invert(truths[0]) @ truths[-1])[0] < 1.5

    bitloc.write_trajectory(tmp_path / "wheels.tum", bitloc.Trajectory(short.stamps + 1e9, truths))
    capsys.readouterr()
    assert main(["odometry", *aids, "-o", str(tmp_path / "free")]) == 1 and "same clock" in capsys.readouterr().err

    def interrupt(stage, done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bitloc.run_odometry(tmp_path / "drive", tmp_path / "cut", interrupt)
    assert (
        len(list(csv.DictReader((tmp_path / "cut/scans.csv").open())))
        == len(bitloc.read_trajectory(tmp_path / "cut/poses.tum"))
        == 5
    )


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


def test_an_impossible_motion_within_one_sweep_does_not_move_the_pose(site, lap, monkeypatch):
    (scans, truths), localizer, settle = lap, Localizer(site), sighting.settle

    def fooled(*arguments):
        found = settle(*arguments)
        return replace(found, alignment=replace(found.alignment, motion=found.alignment.motion + 2 * np.eye(6)[0]))

    for scan in scans[:10]:
        localizer.update(scan)
    monkeypatch.setattr(sighting, "settle", fooled)
    assert pose_difference(localizer.update(scans[10]).T_map_sensor, truths[10])[0] < 0.2
