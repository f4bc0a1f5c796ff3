import numpy as np
import pytest

import bitloc
from bitloc import BitlocError, BitlocWarning, Scan, Trajectory
from bitloc.geometry.poses import make_pose, pose_difference, transform
from bitloc.geometry.sweep import Sweep
from bitloc.geometry.voxels import cell_numbers
from bitloc.mapping import slabs
from bitloc.mapping.keyframes import select_keyframes
from bitloc.mapping.skew import settle_skew
from bitloc.mapping.survey import survey
from bitloc.registration.fitting import fit_surfels
from bitloc.simulation import simulate
from tests.sites import Altered, remounted, turned


@pytest.fixture(scope="module")
def street():
    return simulate("town", 4, length=60, spacing=2)


@pytest.mark.parametrize("mount", [(0, 0, 0), (180, 0, 0), (0, 35, 70), (0, 90, 0)])
@pytest.mark.parametrize("frame", [(0, 0, 0), (180, 0, 30), (90, 0, 90), (12, -15, 0)])
def test_the_survey_finds_up_the_mounting_and_the_field_of_view(street, mount, frame):
    findings = survey(select_keyframes(*remounted(street, turned(mount), turned(frame))))
    assert findings.up @ turned(frame)[:3, 2] > 0.998 and np.dot(findings.sensor.up, turned(mount)[:3, 2]) > 0.998
    assert findings.sensor.height == pytest.approx(1.8, abs=0.1) and findings.sensor.azimuth_deg == 360
    assert findings.sensor.elevation_deg == pytest.approx((-25, 15), abs=2)


def test_the_survey_sees_that_a_sensor_is_narrow():
    drive = simulate("courtyard", spacing=5)
    assert survey(select_keyframes(drive, drive.trajectory)).sensor.azimuth_deg == pytest.approx(70, abs=5)


@pytest.mark.parametrize(
    ("kind", "length"), [("town", 60), ("town", 400), ("corridor", 20), ("corridor", 25), ("tunnel", 30)]
)
def test_scans_are_deskewed_once_and_never_twice(kind, length):
    bent, straight = (simulate(kind, length, length=length, skew=skew) for skew in (True, False))
    timed = Altered(straight, lambda s: Scan(s.points, times=Sweep(np.pi, -1, 0, 0.1).times(s.points)))
    assert settle_skew(select_keyframes(bent, bent.trajectory))[5].velocity.any()
    for drive in (timed, straight):
        assert not settle_skew(select_keyframes(drive, straight.trajectory))[5].velocity.any()


@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize(
    ("mount", "seam", "turn"), [((0, 0, 0), 180, -1), ((180, 0, 90), -90, 1), ((0, 0, 37), -143, -1)]
)
def test_the_sweep_is_learned_with_or_without_point_times(mount, seam, turn, has_times):
    drive, trajectory = remounted(simulate("town", 3, length=200), turned(mount), np.eye(4))
    drive = drive if has_times else Altered(drive, lambda scan: Scan(scan.points))
    sweep = settle_skew(select_keyframes(drive, trajectory))[0].sweep
    assert np.cos(sweep.seam - np.radians(seam)) > 0.99 and sweep[1:] == pytest.approx((turn, 0, 0.1), abs=0.005)


def test_a_corridor_mapped_upside_down_in_utm_with_z_down_is_found_to_centimetres():
    mount, frame = turned((180, 0, 0)), turned((180, 0, 40), (500_000, 4_000_000, -300))
    site = bitloc.build(*remounted(simulate("corridor", 8, length=25, spacing=0.4), mount, frame), steps=500)
    scans, truth = remounted(simulate("corridor", 8, day=1, reverse=True, length=25), mount, frame)
    poses = [(site.locate(scans[i]).T_map_sensor, truth.poses[i]) for i in range(len(scans))]
    errors = [pose_difference(pose, true)[0] for pose, true in poses if pose is not None]
    assert len(errors) >= 0.9 * len(scans) and max(errors) < 0.2


def test_the_self_check_reports_a_good_site_and_the_build_its_progress(site, street):
    assert (
        site.check.grade == "good" and site.check.scans.views >= 20 and site.check.route_m == pytest.approx(295, abs=10)
    )
    reports = {}
    bitloc.build(street, street.trajectory, steps=7, progress=lambda stage, *counts: reports.update({stage: counts}))
    assert reports["Training"] == (7, 7) and all(done == total for done, total in reports.values())


def test_case_5_scans_that_are_said_to_be_deskewed_are_left_alone(street):
    assert not settle_skew(select_keyframes(Altered(street, deskewed=True), street.trajectory))[5].velocity.any()


def test_working_in_slabs_changes_nothing(street, monkeypatch):
    monkeypatch.setattr(slabs, "_POINTS_A_SLAB", 3000)
    points, fresh = (transform(street.trajectory.poses[n], street[n].points) + 200 for n in (3, 9))
    weights, count = np.random.default_rng(0).uniform(1, 3, len(points)), lambda p: cell_numbers(p, 0.3).max() + 1
    for ours, whole in zip(slabs.fit_in_slabs(points, weights, 0.3), fit_surfels(points, weights, 0.3), strict=True):
        assert np.array_equal(ours, whole)
    assert slabs.count_voxels(points, 0.3) == count(points)
    assert slabs.count_holes(points, fresh, 0.3) == count(np.vstack([points, fresh])) - count(points)


def test_the_seed_fixes_the_site(street):
    weights = [
        bitloc.build(street, street.trajectory, steps=5, seed=s).finder.proposer.graph.operations[-1].weights
        for s in (1, 1, 2)
    ]
    assert np.array_equal(weights[0], weights[1]) and not np.array_equal(weights[0], weights[2])


def test_some_empty_scans_do_not_stop_a_build(street):
    drive = Altered(street, lambda scan: Scan(np.empty((0, 3))) if int(scan.stamp * 100) % 3 == 0 else scan)
    assert bitloc.build(drive, street.trajectory, steps=150).locate(street[10]).state == "tracking"


def test_scans_pair_with_poses_by_stamp_or_by_order(street):
    poses = street.trajectory.poses
    dense = np.arange(0, street.stamps[-4] + 0.05, 0.01)
    with pytest.warns(BitlocWarning, match="3 of 2. scans have no pose"):
        keyframes = select_keyframes(street, Trajectory(dense, street.poses_at(dense)))
    assert np.allclose([k.pose for k in keyframes], poses[:-3], atol=0.01)
    later = Trajectory(street.stamps + 1e9, poses)
    assert np.allclose([k.pose for k in select_keyframes(Altered(street, stamps_assumed=True), later)], poses)


def test_mistakes_are_refused_with_their_cause(street):
    stamps, poses = street.stamps, street.trajectory.poses
    in_millimetres = make_pose(poses[:, :3, :3], 1e4 * poses[:, :3, 3])
    for drive, trajectory, options, message in [
        (street, Trajectory(stamps + 1e9, poses), {}, "scans' clock"),
        (Altered(street, stamps_assumed=True), Trajectory(stamps[1:], poses[1:]), {}, "cannot be paired"),
        (street, Trajectory(stamps, poses[[0] * len(poses)]), {}, "different poses"),
        (street, Trajectory(stamps, in_millimetres), {}, "in metres"),
        (Altered(street, lambda scan: Scan(scan.points + 4e6)), street.trajectory, {}, "sensor's own frame"),
        ([street, street], [street.trajectory], {}, "one for each"),
        (street, street.trajectory, {"preset": "slow"}, "no preset"),
        (street, street.trajectory, {"steps": 0}, "at least 1"),
    ]:
        with pytest.raises(BitlocError, match=message):
            bitloc.build(drive, trajectory, **options)
