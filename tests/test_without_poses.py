from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import bitloc
from bitloc import BitlocError, BitlocWarning, Scan, Trajectory
from bitloc.geometry.poses import invert, make_pose, pose_difference
from bitloc.mapping.chain import Aids, Chain, follow
from bitloc.mapping.keyframes import poses_of, select_keyframes
from bitloc.mapping.loops import close_loops
from bitloc.mapping.pose_graph import Edge, linearize, optimize
from bitloc.mapping.survey import survey
from bitloc.progress import silent
from bitloc.simulation import SpinningSensor, simulate
from tests.sites import Altered, Listed, turned

seeds = st.integers(0, 2**32 - 1)
NOISE = np.diag(np.square([0.02] * 3 + [0.005] * 3))


def random_poses(rng, count, metres=10.0, radians=1.0):
    return make_pose(
        Rotation.from_rotvec(rng.normal(0, radians, (count, 3))).as_matrix(), rng.normal(0, metres, (count, 3))
    )


def drift(trajectory, drive):
    """The worst distance from the truth, once the first poses coincide."""
    truths = drive.poses_at(trajectory.stamps % 1000)
    return pose_difference(truths[0] @ invert(trajectory.poses[0]) @ trajectory.poses, truths)[0].max()


@given(seeds)
def test_the_slopes_of_an_edge_equal_numerical_ones(seed):
    poses = random_poses(np.random.default_rng(seed), 2)
    measured = invert(poses[:1]) @ poses[1:]
    slopes = linearize(poses[:1], poses[1:], measured)[1][0]
    for end in range(2):
        for axis, step in enumerate(1e-6 * np.eye(6)):
            moved = poses.copy()
            moved[end] = make_pose(
                Rotation.from_rotvec(step[3:]).as_matrix() @ poses[end, :3, :3], poses[end, :3, 3] + step[:3]
            )
            assert np.allclose(linearize(moved[:1], moved[1:], measured)[0][0] / 1e-6, slopes[end, :, axis], atol=1e-3)


@given(seeds)
def test_a_ring_is_shut_and_a_false_closure_is_found_out(seed):
    rng, truth = (
        np.random.default_rng(seed),
        np.array([turned((0, 0, 6 * n)) @ turned((0, 0, 0), (30, 0, 0)) for n in range(66)]),
    )
    steps = invert(truth[:-1]) @ truth[1:] @ random_poses(rng, 65, 0.02, 0.005)
    start = [truth[0]]
    for step in steps:
        start.append(start[-1] @ step)
    edges = [Edge(n, n + 1, step, NOISE) for n, step in enumerate(steps)]
    edges += [Edge(n, n + 60, np.eye(4), NOISE, True) for n in range(6)]
    edges += [Edge(3, 62, turned((0, 0, 0), (2, 0, 0)), NOISE, True)]
    poses, borne_out = optimize(np.array(start), edges)
    assert borne_out[:-1].all() and not borne_out[-1] and np.array_equal(poses[0], truth[0])
    assert pose_difference(poses[:6], poses[60:])[0].max() < 0.06


@pytest.fixture(scope="module")
def lap():
    drive = simulate("town", 33, length=290, loop=True, spacing=1.2, sensor=SpinningSensor(32, 600))
    return drive, Listed(list(drive))


def test_closing_a_loop_takes_out_metres_of_drift(lap):
    drive, scans = lap
    chain = follow(scans, Aids(None, None, None), silent)
    steps = [step._replace(T_first_second=step.T_first_second @ turned((0, 0, 0.017))) for step in chain.steps]
    poses = [np.eye(4)]
    for step in steps:
        poses.append(poses[-1] @ step.T_first_second)
    bent = replace(chain.moved_to(np.array(poses)), steps=steps)
    closed = close_loops(bent, survey(bent.keyframes).sensor, silent)
    assert drift(chain.trajectory, drive) < 0.5 and drift(bent.trajectory, drive) > 3
    assert len(closed.closures) > 8 and drift(closed.trajectory, drive) < 0.6


def test_a_drive_without_poses_gives_a_site_and_its_trajectory(lap, tmp_path):
    drive, scans = lap
    bitloc.build(Listed(scans.scans[:60]), output=tmp_path / "site", preset="none")
    site = bitloc.Site.load(tmp_path / "site")
    site.export(tmp_path / "poses.tum")
    trajectory = bitloc.read_trajectory(tmp_path / "poses.tum")
    assert len(trajectory) == 60 and drift(trajectory, drive) < 0.2 and site.check.grade == "good"
    assert (
        pose_difference(site.locate(scans[30], (trajectory.poses[30, :2, 3], 10)).T_map_sensor, trajectory.poses[30])[0]
        < 0.1
    )


def spliced(scans, first, second):
    return Listed(scans.scans[first] + [replace(scan, stamp=scan.stamp + 1000) for scan in scans.scans[second]])


def test_parts_of_a_broken_drive_are_joined_where_they_meet(lap):
    drive, scans = lap
    trajectory = bitloc.build(spliced(scans, slice(40, 85), slice(10, 60)), preset="none").trajectory
    assert len(trajectory) > 85 and drift(trajectory, drive) < 0.3


def test_a_part_that_cannot_be_joined_is_left_out_and_named(lap):
    drive, scans = lap
    with pytest.warns(BitlocWarning, match="breaks off at scan 2"):
        trajectory = bitloc.build(spliced(scans, slice(20), slice(130, 170)), preset="none").trajectory
    assert trajectory.stamps.min() > 1000 and drift(trajectory, drive) < 0.3


def broken(drive, first, second):
    """Two stretches with exact odometry, and the second far from where it belongs. Also the true poses."""
    keyframes = select_keyframes(drive, drive.trajectory)
    stretches = keyframes[first], keyframes[second]
    parts, truth = np.repeat([0, 1], list(map(len, stretches))), poses_of([*stretches[0], *stretches[1]])
    poses = np.where(parts[:, None, None], turned((0, 0, 110), (500, 0, 0)) @ truth, truth)
    keyframes = [replace(k.still(), pose=pose) for k, pose in zip([*stretches[0], *stretches[1]], poses, strict=True)]
    steps = [
        Edge(n, n + 1, step, NOISE if parts[n] == parts[n + 1] else 1e4 * np.eye(6))
        for n, step in enumerate(invert(poses[:-1]) @ poses[1:])
    ]
    return Chain(Trajectory(drive.stamps[[k.index for k in keyframes]], poses), keyframes, parts, steps), truth


def test_parts_whose_routes_never_touch_are_joined_by_what_both_saw():
    drive = simulate("town", 33, length=290, loop=True, spacing=1.2, sensor=SpinningSensor(32, 600), skew=False)
    lap = 100 + np.linalg.norm(drive.trajectory.poses[100:, :3, 3] - drive.trajectory.poses[0, :3, 3], axis=1).argmin()
    chain, truth = broken(drive, slice(40), slice(lap - 40, lap - 10))
    joined = close_loops(chain, survey(chain.keyframes[:40:4]).sensor, silent)
    assert pose_difference(truth[0], truth[-1])[0] > 10 and pose_difference(joined.poses, truth)[0].max() < 0.3


def test_one_deck_of_a_car_park_is_not_joined_to_another():
    drive = simulate("car_park", 21020, spacing=2, sensor=SpinningSensor(32, 600), skew=False)
    poses = drive.trajectory.poses
    above = np.linalg.norm(poses[:, :3, 3] - poses[15, :3, 3] - (0, 0, 3), axis=1).argmin()
    chain, _ = broken(drive, slice(15, 35), slice(above, above + 15))
    assert not close_loops(chain, survey(chain.keyframes[:20]).sensor, silent).closures


def test_a_tunnel_takes_its_length_from_the_wheels_and_says_so():
    drive = simulate("underpass", 2, length=120, spacing=1.5, sensor=SpinningSensor(32, 600))
    with pytest.warns(BitlocWarning, match="distance driven open"):
        assert drift(follow(drive, Aids(drive.odometry(0.0), None, None), silent).trajectory, drive) < 1.5


def test_drives_that_cannot_be_followed_are_refused(lap):
    _, scans = lap
    with pytest.raises(BitlocError, match="could be followed"):
        bitloc.build(Altered(scans, lambda scan: Scan(scan.points[:20], stamp=scan.stamp)), preset="none")
    with pytest.raises(BitlocError, match="bitloc update"):
        bitloc.build([scans, scans], preset="none")
    with pytest.raises(BitlocError, match="different poses"):
        bitloc.build(Listed([replace(scans[0], stamp=0.1 * n) for n in range(8)]), preset="none")
