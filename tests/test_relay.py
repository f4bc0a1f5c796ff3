"""What the node does with its messages, without ROS."""

import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bitloc import BitlocError, Estimate, Settings, State
from bitloc.geometry.poses import invert, make_pose, yaw_rotation
from bitloc.geometry.trajectory import twists_between
from bitloc.io.bags import outgoing
from bitloc.io.bags.clouds import scan_from_point_cloud
from bitloc.ros.aids import matrix_of, values_of
from bitloc.ros.health import ERROR, OK, STALE, WARN, Health
from bitloc.ros.parameters import Parameters
from bitloc.ros.relay import Relay
from bitloc.simulation import simulate
from tests.live import MOUNT, T_MAP_ODOM, Journey, cdr, close, decoded, matrix, stamp_ns
from tests.recordings import cloud, imu, odometry, tf

KINDS = {"pose": outgoing.POSE, "odometry": outgoing.ODOMETRY, "tf": outgoing.TF}
FOOT = make_pose(np.eye(3), (0.0, 0.0, 0.3))


@pytest.fixture(scope="module")
def journey():
    return Journey()


class Rig:
    def __init__(self, site, settings=None, mounted=True, **parameters):
        self.out, self.said, self.now = defaultdict(list), [], 0.0
        self.health = Health(1.0, self.said.append, lambda: self.now)
        self.relay = Relay(site, Parameters(**parameters), settings or Settings(), self.health, self._publish)
        self.take = self.relay.take
        if mounted:
            self.take("tf_static", cdr(tf(0, "base_link", "lidar", MOUNT)))

    def _publish(self, outlet, raw):
        message = decoded(raw, KINDS[outlet])
        self.out[outlet].append(message.transforms[0] if outlet == "tf" else message)

    def link(self):
        (names,) = {(link.header.frame_id, link.child_frame_id) for link in self.out["tf"]}
        return *names, matrix(self.out["tf"][-1].transform)


def test_the_pose_its_covariance_and_its_twist_are_those_of_the_base(site, journey):
    rig = Rig(site)
    for index in range(12):
        rig.take("scan", journey.scan(index))
    pose, moving = rig.out["pose"][-1], rig.out["odometry"][-1]
    assert len(rig.out["pose"]) == 12 and close(matrix(pose.pose.pose), journey.bases[11]) and not rig.said
    assert (
        stamp_ns(pose) == stamp_ns(rig.out["tf"][-1]) == stamp_ns(decoded(journey.scan(11), "sensor_msgs/PointCloud2"))
    )
    assert rig.link()[:2] == ("map", "base_link") and close(rig.link()[2], journey.bases[11])

    at_sensor = rig.relay.localizer.predict(journey.stamps[11]).covariance
    draws = np.random.default_rng(0).multivariate_normal(np.zeros(6), at_sensor, 200_000)
    draws[:, :3] += np.cross(draws[:, 3:], (journey.bases[11] - journey.bases[11] @ MOUNT)[:3, 3])
    assert np.allclose(pose.pose.covariance.reshape(6, 6)[:3, 3:], np.cov(draws.T)[:3, 3:], atol=3e-7)
    assert not np.allclose(at_sensor[:3, 3:], np.cov(draws.T)[:3, 3:], atol=3e-7)

    linear = moving.twist.twist.linear
    true = twists_between(journey.bases[10:11], journey.bases[12:13])[0, 3:] / np.ptp(journey.stamps[10:13])
    assert moving.child_frame_id == "base_link" and np.allclose([linear.x, linear.y, linear.z], true, atol=0.5)


@pytest.mark.parametrize("source", ["odometry", "tf"])
def test_odometry_of_any_fixed_frame_gives_map_to_odom_stamped_ahead(site, journey, source):
    rig = Rig(site, odometry="/odom" * (source == "odometry"))
    rig.take("tf_static", cdr(tf(0, "base_footprint", "base_link", FOOT)))

    def wheels(index):
        pose, stamp = invert(T_MAP_ODOM) @ journey.bases[index] @ invert(FOOT), journey.stamps[index]
        return cdr(
            odometry(stamp, pose, "base_footprint")
            if source == "odometry"
            else tf(stamp, "odom", "base_footprint", pose)
        )

    rig.take(source, wheels(0))
    for index in (1, 3, 5):  # each lies between two samples
        rig.take("scan", journey.scan(index))
        assert rig.relay.is_waiting
        rig.take(source, wheels(index + 1))
    parent, child, T_map_odom = rig.link()
    assert (parent, child) == ("map", "odom") and len(rig.out["tf"]) == 3 and rig.health.status()[0] == OK
    assert close(T_map_odom @ invert(T_MAP_ODOM) @ journey.bases[5], journey.bases[5])
    assert stamp_ns(rig.out["tf"][-1]) - stamp_ns(rig.out["pose"][-1]) == 300_000_000


@pytest.mark.parametrize("stated", [False, True])
def test_wheels_and_gyro_carry_the_pose_through_blank_scans(site, journey, stated):
    settings = Settings(T_base_sensor=MOUNT, R_imu_lidar=MOUNT[:3, :3]) if stated else None
    rig, given = Rig(site, settings, not stated, imu="/imu", odometry="/odom"), []
    add_imu = rig.relay.localizer.add_imu
    rig.relay.localizer.add_imu = lambda *sample: (given.append(np.hstack(sample)), add_imu(*sample))
    for index in range(10):
        for raw in journey.imu(index, "base_link"):
            rig.take("imu", raw)
        rig.take("odometry", journey.odometry(index))
        rig.take("scan", journey.scan(index) if index < 3 else cdr(cloud(np.zeros((0, 3)), journey.stamps[index])))
    assert rig.health.status()[:2] == (WARN, "coasting") and close(
        matrix(rig.out["pose"][-1].pose.pose), journey.bases[9], 0.3
    )
    sample = journey.samples[abs(journey.samples[:, 0] - given[-1][0]).argmin(), 1:].reshape(2, 3)
    assert np.allclose(given[-1][1:].reshape(2, 3), sample @ MOUNT[:3, :3].T if stated else sample)


def test_only_the_newest_scan_is_taken_and_a_silent_aid_holds_up_only_one(site, journey):
    rig = Rig(site, odometry="/odom")
    for index in range(3):
        rig.take("scan", journey.scan(index))
    assert not rig.out
    rig.relay.flush()
    rig.take("scan", journey.scan(3))
    assert [stamp_ns(pose) / 1e9 for pose in rig.out["pose"]] == pytest.approx(journey.stamps[2:4], abs=1e-6)
    assert not rig.out["tf"] and rig.health.status()[0] == WARN and "No odometry" in rig.said[0] and len(rig.said) == 1


def test_tf_never_gives_a_frame_two_parents(site, journey):
    rig = Rig(site)
    rig.take("tf_static", cdr(tf(0, "base_footprint", "base_link", FOOT)))
    rig.take("scan", journey.scan(0))
    assert rig.link()[:2] == ("map", "base_footprint") and close(rig.link()[2] @ FOOT, journey.bases[0])
    rig.take("tf", cdr(tf(journey.stamps[1], "wheels", "base_footprint", np.eye(4))))
    rig.take("scan", journey.scan(1))
    assert len(rig.out["tf"]) == 1 and len(rig.out["pose"]) == 2 and "hangs from wheels" in rig.health.status()[1]


def test_an_unknown_mounting_is_named_and_not_guessed(site, journey):
    rig = Rig(site, mounted=False, imu="/imu")
    for raw in journey.imu(0, "imu"):
        rig.take("imu", raw)
    rig.take("scan", journey.scan(0))
    level, message, _ = rig.health.status()
    assert level == WARN and "joins base_link to the scans' frame lidar" in message and "IMU is left out" in message
    assert rig.link()[:2] == ("map", "lidar") and rig.out["odometry"][0].child_frame_id == "lidar"


def test_an_initial_pose_takes_its_height_from_a_map_in_utm(site, journey):
    far = make_pose(yaw_rotation(0.0), (5e5, 5.4e6, 400.0))
    bare = replace(site, finder=replace(site.finder, proposer=None), T_map_local=far @ site.T_map_local)
    rig, base = Rig(bare), far @ journey.bases[1]
    rig.take("scan", journey.scan(0))
    assert not rig.out and rig.health.status()[0] == ERROR
    rough = make_pose(yaw_rotation(np.arctan2(base[1, 0], base[0, 0]) + 0.1), (*base[:2, 3] + 1, 0))
    rig.take("initialpose", outgoing.pose(0, "odom", outgoing.placing(rough), np.zeros(36)))
    assert "Give it in map" in rig.said[0]
    rig.take("initialpose", outgoing.pose(0, "map", outgoing.placing(rough), np.zeros(36)))
    rig.take("scan", journey.scan(1))
    assert close(matrix(rig.out["pose"][0].pose.pose), base)

    points = bare.points()
    shown, link = outgoing.map_cloud(0, "map", points, len(points))
    shown, link = decoded(shown, "sensor_msgs/PointCloud2"), decoded(link, outgoing.TF).transforms[0]
    assert shown.header.frame_id == link.child_frame_id
    assert np.allclose(scan_from_point_cloud(shown).points + matrix(link.transform)[:3, 3], points, atol=1e-3, rtol=0)


def test_bad_messages_are_reported_and_the_robot_goes_on(site, journey):
    rig = Rig(site)
    rig.take("scan", journey.scan(0))
    for source in ("scan", "imu", "odometry", "tf", "tf_static", "initialpose"):
        for raw in (b"", journey.scan(1)[:9], journey.scan(1)[:999]):
            rig.take(source, raw)
    rig.take("initialpose", outgoing.pose(0, "map", [0.0] * 7, np.zeros(36)))
    rig.take("scan", journey.scan(2))
    assert close(matrix(rig.out["pose"][-1].pose.pose), journey.bases[2]) and len(rig.said) == 6
    assert rig.health.status()[0] == WARN and "quaternion" in rig.health.status()[1]
    rig.now += 2
    assert rig.health.status()[0] == STALE and "no scan for 2.0 s" in rig.health.status()[1]
    rig.now += 9
    rig.take("scan", journey.scan(3))
    assert rig.health.status()[:2] == (OK, "tracking")


def test_an_imu_in_degrees_is_left_out(site, journey):
    rig = Rig(site, imu="/imu")
    for tick in range(20):
        rig.take("imu", cdr(imu(journey.stamps[0] + (tick - 18) / 100, (0, 0, 25), frame="lidar")))
    rig.take("scan", journey.scan(0))
    assert "too high for rad/s" in rig.health.status()[1] and rig.out["pose"]


@pytest.mark.parametrize(("steps", "level"), [((0.09, 0.1, 0.11), OK), ((0.1, 0.3, 0.1, 0.2), WARN)])
def test_scans_that_never_arrive_are_noticed(steps, level):
    health = Health(1.0, lambda _: None, lambda: 0.0)
    for stamp in np.cumsum(steps * 9):
        health.scan_done(stamp, Estimate(State.TRACKING), 0.004)
    assert health.status()[0] == level and ("large_scans.xml" in health.status()[1]) == (level == WARN)


def test_quaternions_agree_with_scipys():
    for quaternion in (*np.random.default_rng(0).normal(size=(200, 4)), *np.eye(4), *-np.eye(4), (0.6, 0.8, 0, 1e-9)):
        pose = make_pose(Rotation.from_quat(quaternion).as_matrix(), (5e5, 2.0, 3.0))
        assert np.allclose(matrix_of([5e5, 2.0, 3.0, *quaternion]), pose, rtol=0, atol=1e-9)
        assert np.allclose(Rotation.from_quat(values_of(pose)[3:]).as_matrix(), pose[:3, :3], atol=1e-9)


@pytest.mark.parametrize("wrong", [{"imu": 3}, {"aid_wait": -1}, {"initial_pose": [1, 2]}, {"odom_frame": "/map"}])
def test_parameters_are_checked(wrong):
    with pytest.raises(BitlocError, match=next(iter(wrong))):
        Parameters(**wrong)


def rehearsed_then_driven(folder):
    import bitloc
    from bitloc import jit
    from bitloc.ros.rehearsal import rehearse
    from tests.recordings import VENDORS

    def loaded():
        return {
            (each.__name__, signature)
            for each in jit._kernels
            for signature in each.signatures
            if "simulation" not in each.__module__
        }

    site, journey = bitloc.Site.load(folder), Journey()
    rehearse(site)
    rig, ready = Rig(site, odometry="/odom"), loaded()
    for index, vendor in enumerate(sorted(set(VENDORS) - {"reordered"})):
        rig.take("odometry", journey.odometry(index))
        rig.take(
            "scan",
            journey.scan(index, vendor)
            if vendor != "bare"
            else cdr(cloud(journey.scans[index].points, journey.stamps[index], vendor)),
        )
    assert len(rig.out["pose"]) == 8
    for index, scan in enumerate(simulate("orchard", spacing=1.0)[n] for n in range(8)):  # carried off the map
        rig.take("scan", cdr(cloud(scan.points, journey.stamps[8 + index], times=scan.times)))
        rig.relay.flush()
    assert rig.health.status()[0] == ERROR and loaded() == ready, loaded() - ready


def test_no_kernel_is_left_to_compile_once_scans_come(town):
    code = f"from tests.test_relay import *; rehearsed_then_driven({str(town / 'site')!r})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)
