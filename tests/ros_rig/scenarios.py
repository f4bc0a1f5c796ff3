"""What tests/test_ros.py runs. Messages pass through ROS's own serializers wherever it has their types."""

import sys
from functools import partial
from itertools import cycle

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Odometry
from rclpy.qos import qos_profile_sensor_data
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Imu, PointCloud2
from std_srvs.srv import Trigger

import bitloc
from bitloc.geometry.poses import invert
from bitloc.io.bags.clouds import scan_from_point_cloud
from tests.live import MOUNT, T_MAP_ODOM, Journey, cdr, close, decoded, matrix, stamp_ns
from tests.recordings import cloud, livox, tf
from tests.ros_rig.node import LivoxMessage, TFMessage
from tests.ros_rig.robot import LATCHED, Robot


def status(robot, level, words):
    """Waits for a new one."""
    heard, start = robot.heard["/diagnostics"], len(robot.heard["/diagnostics"])
    return robot.until(
        lambda: next((s for m in heard[start:] for s in m.status if s.level == level and words in s.message), None)
    )


def pose_for(robot, stamp, publish):
    poses = robot.heard["/bitloc/pose"]
    return robot.until(lambda: next((m for m in poses if abs(stamp_ns(m) / 1e9 - stamp) < 1e-6), None), publish)


def links(robot):
    return [link for raw in robot.heard["/tf"] for link in decoded(raw, "tf2_msgs/TFMessage").transforms]


def listening(robot):
    for kind, topic in (
        (PoseWithCovarianceStamped, "/bitloc/pose"), (Odometry, "/bitloc/odometry"), (DiagnosticArray, "/diagnostics"),
    ):  # fmt: skip
        robot.hear(kind, topic)
    robot.hear(TFMessage, "/tf", raw=True)


def with_aids(robot, site, journey):
    fixed = robot.create_publisher(TFMessage, "/tf_static", LATCHED)
    fixed.publish(cdr(tf(0, "base_link", "lidar", MOUNT)))
    kinds = {"/points": PointCloud2, "/imu": Imu, "/odom": Odometry}
    outlets = {topic: robot.create_publisher(kind, topic, qos_profile_sensor_data) for topic, kind in kinds.items()}

    def publish(topic, raw):
        outlets[topic].publish(deserialize_message(raw, kinds[topic]))

    def step(index, scan=None):
        publish("/points", scan or journey.scan(index))  # first, as a scan can overtake its aids
        for raw in journey.imu(index, "base_link"):
            publish("/imu", raw)
        publish("/odom", journey.odometry(index))

    parameters = ("-p", "aid_wait:=5", "-p", "scan_timeout:=2.0", "-p", "coasting_limit:=4")
    with robot.with_node(site, "--imu", "/imu", "--odometry", "/odom", "--ros-args", *parameters):
        status(robot, DiagnosticStatus.STALE, "no scan has come on /points")
        robot.until(lambda: all(outlet.get_subscription_count() for outlet in (*outlets.values(), fixed)))
        assert fixed.wait_for_all_acked()
        robot.hear(PointCloud2, "/bitloc/map", LATCHED)  # late, so it must be latched
        mapped = scan_from_point_cloud(robot.until(lambda: robot.heard["/bitloc/map"])[0])
        assert np.allclose(mapped.points, bitloc.Site.load(site).points(), atol=1e-3)

        for index in range(12):
            message = pose_for(robot, journey.stamps[index], partial(step, index))
            assert message.header.frame_id == "map" and close(matrix(message.pose.pose), journey.bases[index])
        assert 0 < message.pose.covariance[0] < 0.1
        step_again = partial(step, 11)
        heard = robot.heard["/diagnostics"]
        values = robot.until(
            lambda: next((m.status[0].values for m in heard if m.status[0].message.startswith("tracking")), None),
            step_again,
        )
        values = {pair.key: pair.value for pair in values}
        assert values["state"] == "tracking" and float(values["inlier_share"]) > 0.3 and float(values["latency_ms"]) > 0
        assert robot.until(lambda: robot.heard["/bitloc/odometry"], step_again)[0].child_frame_id == "base_link"
        sent = robot.until(lambda: links(robot), step_again)
        assert {(link.header.frame_id, link.child_frame_id) for link in sent} == {("map", "odom")}
        base = journey.bases[11]
        assert close(matrix(sent[-1].transform) @ invert(T_MAP_ODOM) @ base, base, 0.3)
        status(robot, DiagnosticStatus.STALE, "no scan for")

        # With its pose forgotten, a blank scan leaves it searching where it would have coasted.
        client = robot.create_client(Trigger, "/bitloc/relocalize")
        robot.until(client.service_is_ready)
        answer = client.call_async(Trigger.Request())
        assert robot.until(answer.result).success
        blank, heard[:] = cdr(cloud(np.zeros((0, 3)), journey.stamps[12])), []
        robot.until(lambda: any(m.status[0].level == DiagnosticStatus.ERROR for m in heard), partial(step, 12, blank))
        # Not every scan can be found on its own, so each try shows another.
        views = cycle(cdr(cloud(scan.points, journey.stamps[13], times=scan.times)) for scan in journey.scans)
        pose_for(robot, journey.stamps[13], lambda: step(13, next(views)))
        assert not any(abs(stamp_ns(m) / 1e9 - journey.stamps[12]) < 1e-6 for m in robot.heard["/bitloc/pose"])


def livox_and_an_initial_pose(robot, site, journey):
    """On a map-only site, with no odometry, and a simulation's clock that never ticks."""
    scans = robot.create_publisher(LivoxMessage, "/livox/lidar", qos_profile_sensor_data)
    other = robot.create_publisher(PointCloud2, "/rear", qos_profile_sensor_data)
    hints = robot.create_publisher(PoseWithCovarianceStamped, "/initialpose", 1)
    scan, stamp, sensor = journey.scans[0], journey.stamps[0], journey.bases[0] @ MOUNT
    raw = cdr(livox(scan.points, stamp, scan.times, scan.intensity, frame="base_link"))
    hint = PoseWithCovarianceStamped()
    hint.header.frame_id, half = "map", np.arctan2(sensor[1, 0], sensor[0, 0]) / 2
    hint.pose.pose.position.x, hint.pose.pose.position.y = (sensor[:2, 3] + 1).tolist()
    hint.pose.pose.orientation.z, hint.pose.pose.orientation.w = float(np.sin(half)), float(np.cos(half))
    with robot.with_node(
        site,
        "--ros-args",
        "-p",
        "use_sim_time:=true",
        "-p",
        "topic:=lidar",
        "-r",
        "lidar:=/livox/lidar",
        "-p",
        "scan_timeout:=30",
    ):
        heard = robot.heard["/diagnostics"]
        robot.until(
            lambda: any("needs an initial pose" in m.status[0].message for m in heard), lambda: scans.publish(raw)
        )
        assert not robot.heard["/bitloc/pose"] and not robot.heard["/tf"] and not other.get_subscription_count()
        message = pose_for(robot, stamp, lambda: (hints.publish(hint), scans.publish(raw)))
        link = robot.until(lambda: links(robot), lambda: scans.publish(raw))[0]
        assert close(matrix(message.pose.pose), sensor) and close(matrix(link.transform), sensor)
        assert (link.header.frame_id, link.child_frame_id, stamp_ns(link)) == ("map", "base_link", stamp_ns(message))


if __name__ == "__main__":
    robot = Robot()
    listening(robot)
    globals()[sys.argv[1]](robot, sys.argv[2], Journey())
    robot.destroy_node()
    print("The scenario ran to its end.")
