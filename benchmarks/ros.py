"""What the ROS 2 node adds to a scan of 120,000 points, and how many it drops at 20 Hz.

Run it as `python -m benchmarks.ros`, with ROS 2 sourced or BITLOC_ROS_PYTHON set. The robot and the node are two
processes on loopback. The robot drives to and fro, with a 200 Hz IMU and 50 Hz odometry.
"""

import argparse
import json
import os
import struct
import sys
import tempfile
import time
from pathlib import Path
from resource import RUSAGE_SELF, getrusage

import numpy as np

import bitloc
from benchmarks.tables import table
from bitloc.simulation import SpinningSensor, simulate
from tests import ros_rig
from tests.live import cdr, stamp_ns
from tests.recordings import EPOCH, cloud, imu, odometry

POINTS, RATE_HZ, SCANS, WARM_UP = 120_000, 20, 40, 20
PROFILE = Path(bitloc.__file__).with_name("ros") / "share/large_scans.xml"


def prepare(folder, count=POINTS):
    mapping = simulate("town", 3, length=150, spacing=1.5)
    if not (folder / "site").exists():
        bitloc.build(mapping, mapping.trajectory, folder / "site", steps=300)
    sensor = SpinningSensor(128, max(count // 100, 200))
    drive = simulate("town", 3, day=1, length=150, spacing=0.1, sensor=sensor, skew=False)
    chosen = range(600, 600 + SCANS)
    clouds = [drive[index].points for index in chosen]
    even = [points[np.linspace(0, len(points) - 1, count).astype(int)] for points in clouds]
    np.savez(folder / "drive.npz", points=np.array(even, np.float32), poses=drive.trajectory.poses[chosen])


def as_node(folder, *arguments):
    """`bitloc ros`, with a stopwatch around each callback, taking the message included, and around the localizer."""
    from rclpy.executors import SingleThreadedExecutor

    from tests.ros_rig.node import main, node

    inside, rows, update = [], [], bitloc.Localizer.update

    def clocks():
        return np.array([time.perf_counter(), time.thread_time()])

    def timed_update(*given):
        start = clocks()
        estimate = update(*given)
        inside.append(clocks() - start)
        return estimate

    class Timed(SingleThreadedExecutor):
        def spin(self):
            bitloc.Localizer.update, taking = timed_update, 0.0
            while True:
                handler, entity, _ = self.wait_for_ready_callbacks()
                start = clocks()
                handler()
                handler.result()
                if inside or getattr(entity, "topic_name", "") == "/points":  # a scan may wait for its aids
                    taking += clocks() - start
                if inside:
                    rows.append(
                        (*taking - inside[0], inside.pop()[0], time.process_time(), getrusage(RUSAGE_SELF).ru_maxrss)
                    )
                    taking = 0.0

    node.SingleThreadedExecutor = Timed
    status = main(["ros", f"{folder}/site", *arguments])
    np.save(f"{folder}/node.npy", rows)
    sys.exit(status)


def as_robot(folder, seconds, vendor, reliable):
    from geometry_msgs.msg import PoseWithCovarianceStamped
    from nav_msgs.msg import Odometry
    from rclpy.qos import qos_profile_sensor_data
    from sensor_msgs.msg import Imu, PointCloud2

    from tests.ros_rig.robot import Robot

    robot, drive, sent, arrived = Robot(), dict(np.load(f"{folder}/drive.npz")), {}, {}
    times, shine = np.linspace(0, 1 / RATE_HZ, drive["points"].shape[1]), np.ones(drive["points"].shape[1])
    scans = [cdr(cloud(points, 0, vendor, times, shine)) for points in drive["points"]]
    lidar = robot.create_publisher(PointCloud2, "/points", 5 if reliable == "true" else qos_profile_sensor_data)
    gyro, wheels = robot.create_publisher(Imu, "/imu", 100), robot.create_publisher(Odometry, "/odom", 100)
    robot.create_subscription(
        PoseWithCovarianceStamped, "/bitloc/pose", lambda m: arrived.setdefault(stamp_ns(m), time.perf_counter()), 100
    )
    robot.create_subscription(Odometry, "/bitloc/odometry", lambda _: None, 10, raw=True)
    options = (
        "--imu",
        "/imu",
        "--odometry",
        "/odom",
        "--ros-args",
        "-p",
        "base_frame:=lidar",
        "-p",
        f"reliable:={reliable}",
    )
    with robot.with_node("as_node", folder, *options, module="benchmarks.ros"):
        robot.until(lidar.get_subscription_count)
        start = time.perf_counter()
        for tick in range(10 * (WARM_UP + round(float(seconds) * RATE_HZ))):
            while (early := start + tick / (10 * RATE_HZ) - time.perf_counter()) > 0:
                robot.spin(early)
            stamp, place = EPOCH + tick / (10 * RATE_HZ), abs((tick / 10 + SCANS - 1) % (2 * SCANS - 2) - SCANS + 1)
            gyro.publish(cdr(imu(stamp, frame="lidar")))
            if tick % 4 == 0:
                pose = drive["poses"][round(place)].copy()
                pose[:3, 3] = [np.interp(place, range(SCANS), axis) for axis in drive["poses"][:, :3, 3].T]
                wheels.publish(cdr(odometry(stamp, pose, "lidar")))
            if tick % 10 == 0 and tick:  # a sweep is sent when it is over, and stamped with its start
                number, before = tick // 10 - 1, round(abs((tick / 10 + SCANS - 2) % (2 * SCANS - 2) - SCANS + 1))
                ns = round(EPOCH) * 10**9 + number * 10**9 // RATE_HZ
                raw = b"".join(
                    (scans[before][:4], struct.pack("<II", *divmod(ns, 10**9)), memoryview(scans[before])[12:])
                )
                if number >= WARM_UP:
                    sent[ns] = time.perf_counter()
                lidar.publish(raw)
        end = time.perf_counter() + 1
        while time.perf_counter() < end:
            robot.spin(0.05)
    trips = [arrived[ns] - then for ns, then in sent.items() if ns in arrived]
    Path(folder, "robot.json").write_text(json.dumps({"sent": len(sent), "trips": trips, "bytes": len(raw)}))


def measure(folder, seconds, vendor, transport):
    udp, loopback = "<type>UDPv4</type>", "<interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList>"
    (folder / PROFILE.name).write_text(PROFILE.read_text().replace(udp, udp + loopback))
    environment = (
        {"FASTRTPS_DEFAULT_PROFILES_FILE": str(folder / PROFILE.name)} if transport == "large_scans.xml" else {}
    )
    arguments = folder, seconds, vendor, str(transport == "reliable").lower()
    result = ros_rig.run("benchmarks.ros", "as_robot", *arguments, logs=folder, timeout=seconds + 600, **environment)
    if result.returncode:
        sys.exit(result.stdout)
    robot, node = json.loads((folder / "robot.json").read_text()), np.load(folder / "node.npy").reshape(-1, 5)[WARM_UP:]

    def milliseconds(values):
        return " / ".join(f"{1e3 * value:.2f}" for value in np.percentile(values, [50, 99])) if len(values) else "-"

    return {
        "Scans": f"{vendor}, {robot['bytes'] / 1e6:.1f} MB",
        "Transport": transport,
        "No pose": f"{robot['sent'] - len(robot['trips'])} of {robot['sent']}",
        "Node adds": milliseconds(node[:, 0]),
        "Of that, on the CPU": milliseconds(node[:, 1]),
        "Localizer": milliseconds(node[:, 2]),
        "Publish to pose": milliseconds(robot["trips"]),
        "Process CPU a scan": milliseconds(np.diff(node[:, 3])),
        "Peak MB": f"{node[:, 4].max() / 1000:.0f}",
    }


def by_size(folder, counts, core_counts, seconds=10.0):
    """The robot shares the node's cores."""
    allowed = os.sched_getaffinity(0)
    folder.mkdir(exist_ok=True)
    for count in counts:
        prepare(folder, count)
        for cores in core_counts:
            os.sched_setaffinity(0, sorted(allowed)[:cores])
            found = measure(folder, seconds, "velodyne", PROFILE.name)
            os.sched_setaffinity(0, allowed)
            wanted = ("No pose", "Node adds", "Localizer", "Publish to pose", "Peak MB")
            yield {"Points": f"{count:,}", "Cores": cores} | {name: found[name] for name in wanted}


def main():
    transports = ("large_scans.xml", "default", "reliable")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300.0, help="for each row")
    parser.add_argument("--vendors", nargs="+", default=["velodyne"], choices=("velodyne", "ouster", "hesai"))
    parser.add_argument("--transports", nargs="+", default=transports[:1], choices=transports)
    parser.add_argument("--folder", type=Path, help="keeps the site and the scans for another run")
    args = parser.parse_args()
    if not ros_rig.has_ros():
        sys.exit("This needs ROS 2: source its setup.bash, or set BITLOC_ROS_PYTHON.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch)).resolve()
        if not (folder / "drive.npz").exists():
            prepare(folder)
        rows = [measure(folder, args.seconds, vendor, way) for vendor in args.vendors for way in args.transports]
    table("The ROS 2 node (ms: median / 99th percentile)", rows)


if __name__ == "__main__":
    role = {"as_node": as_node, "as_robot": as_robot}.get("".join(sys.argv[1:2]))
    role(*sys.argv[2:]) if role else main()
