"""Poses and IMU samples from bags. `test_case_NN` names follow the list of inputs in docs/recordings.md."""

import numpy as np
import pytest

from bitloc import BitlocError, BitlocWarning, Trajectory, evaluate, open_drive
from bitloc.geometry.poses import invert, make_pose, yaw_rotation
from bitloc.io.poses import drive_poses, read_imu_samples, read_poses
from tests.recordings import POINTS, STAMPS, cloud, imu, odometry, pose_stamped, tf, write_bag

pytestmark = pytest.mark.filterwarnings("error::bitloc.BitlocWarning")

BASE = make_pose(yaw_rotation(np.arange(12) / 20), np.arange(12)[:, None] * (1.0, 0.2, 0))
UPSIDE_DOWN = make_pose(yaw_rotation(0.5) @ np.diag([1.0, -1, -1]), (0.3, 0, 1.5))
T_MAP_ODOM, T_BASE_IMU = make_pose(yaw_rotation(1.0), (5e5, 4e6, 0)), make_pose(yaw_rotation(np.pi / 2), (0, 0.1, 0))


@pytest.fixture(scope="module", params=["robot.bag", "robot.mcap"])
def robot(request, tmp_path_factory):
    half = make_pose(np.eye(3), (0.3, 0, 1))
    links = [
        ("base_link", "mast", half),
        ("/mast", "/lidar", invert(half) @ UPSIDE_DOWN),
        ("base_link", "imu", T_BASE_IMU),
    ]
    listed = [("/tf_static", tf(0, *link)) for link in links]
    for stamp, pose in zip(STAMPS, BASE, strict=True):
        listed += [("/tf", tf(stamp, "odom", "base_link", pose)), ("/tf", tf(stamp, "map", "odom", T_MAP_ODOM))]
        listed += [("/wheels", odometry(stamp, pose)), ("/pose", pose_stamped(stamp, T_MAP_ODOM @ pose))]
        listed += [("/imu", imu(stamp, (0.1, 0, 0.5), (0, 0, 1))), ("/points", cloud(POINTS, stamp))]
    return open_drive(write_bag(tmp_path_factory.mktemp("robot") / request.param, listed))


def test_case_31_poses_from_topics_and_tf_are_brought_to_an_upside_down_lidar(robot):
    def same(trajectory, poses):
        return np.allclose(trajectory.poses, poses, 0, 1e-6) and np.allclose(trajectory.stamps, STAMPS, 0, 1e-6)

    assert all(same(drive_poses(robot, name), BASE @ UPSIDE_DOWN) for name in ("/wheels", "wheels", "odom"))
    assert all(same(drive_poses(robot, n), T_MAP_ODOM @ BASE @ UPSIDE_DOWN) for n in ("map", "/tf", "/pose@base_link"))
    with pytest.warns(BitlocWarning, match="taken as those of base_link.*/pose@lidar"):
        assert same(drive_poses(robot, "/pose"), T_MAP_ODOM @ BASE @ UPSIDE_DOWN)
    assert same(drive_poses(robot, "/pose@lidar"), T_MAP_ODOM @ BASE)
    assert all(same(read_poses(name, robot, mounted=False), BASE) for name in ("/wheels", "odom"))
    assert evaluate(Trajectory(STAMPS, BASE @ UPSIDE_DOWN), f"{robot.path}:/wheels").right == 12


def test_case_30_an_imu_topic_in_g_is_rescaled_and_turned_to_the_lidar(robot):
    with pytest.warns(BitlocWarning, match="taken as g"):
        samples, unturned = read_imu_samples("/imu", robot), read_imu_samples("/imu", robot, mounted=False)
    turn = (invert(UPSIDE_DOWN) @ T_BASE_IMU)[:3, :3]
    assert np.allclose(samples[:, 1:], [*turn @ (0.1, 0, 0.5), 0, 0, -9.80665]) and unturned[0, 3] == 0.5


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("/nope", "Give one of /pose, /wheels, map, odom"),
        ("base_link", "no motion between base_link and the scans' frame lidar. Give one of the frames"),
        ("/pose@bsae", "joins bsae to the scans' frame lidar"),
        ("typo.tum", "Cannot read typo.tum"),
    ],
)
def test_a_pose_source_that_is_not_there_lists_those_that_are(robot, given, words):
    with pytest.raises(BitlocError, match=words):
        drive_poses(robot, given)


def test_real_tf_agrees_with_the_topics_that_it_came_from(data):
    bag = data / "formats/bags/nav2_poses_only.mcap"
    wheels, by_tf = evaluate(f"{bag}:/odom", f"{bag}:odom"), evaluate(f"{bag}:/amcl_pose", f"{bag}:map")
    assert wheels.position_m.median < 0.01 and by_tf.position_m.median < 0.1 and by_tf.scans > 100
