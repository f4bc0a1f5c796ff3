"""Following recorded drives, and inspecting them. `test_case_NN` names follow docs/recordings.md."""

import csv
import json
import shlex
import warnings

import numpy as np
import pytest

import bitloc
from bitloc import BitlocError, BitlocWarning, Scan, Settings, Trajectory
from bitloc.cli.main import main
from bitloc.geometry.poses import invert, make_pose, pose_difference, yaw_rotation
from bitloc.io.clouds import write_cloud
from bitloc.io.poses import drive_poses
from bitloc.report.feeds import Feed
from bitloc.report.gyro_check import checked_imu
from bitloc.report.runs import EMPTY
from bitloc.simulation import SpinningSensor, simulate
from tests.recordings import EPOCH, cloud, imu, livox, odometry, tf, write_bag

MOUNT = make_pose(yaw_rotation(0.7) @ np.diag([1.0, -1, -1]), (0.5, 0, 1.2))


class Recorded:
    """Two seconds of a sensor in the hand, which never stops turning."""

    def __init__(self, sensor):
        drive = simulate("courtyard", 3, spacing=0.14, sensor=sensor)
        self.stamps, self.scans = EPOCH + drive.stamps[:20], [drive[index] for index in range(20)]
        self.poses = invert(drive.trajectory.poses[0]) @ drive.trajectory.poses[:20]
        drive.stamps = drive.stamps[:20]
        self.imu = drive.imu(rate=100) + np.eye(7)[0] * EPOCH

    def clouds(self, indices=range(20), timed=True, stamps=None):
        stamps = self.stamps if stamps is None else stamps
        scans = ((self.scans[index], stamps[index]) for index in indices)
        return [("/points", cloud(s.points, stamp, "ouster", s.times if timed else None)) for s, stamp in scans]

    def imu_records(self, turn=None):
        turned = self.imu[:, 1:].reshape(-1, 2, 3) @ (np.eye(3) if turn is None else turn).T
        return [("/imu", imu(stamp, *sample)) for stamp, sample in zip(self.imu[:, 0], turned, strict=True)]

    def error(self, run):
        return bitloc.evaluate(run, Trajectory(self.stamps, self.poses)).position_m.worst


@pytest.fixture(scope="module")
def walk():
    return Recorded(SpinningSensor(16, 450, 25, -25))


def follow(folder, records, **aids):
    """The rows of the run, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bitloc.run_odometry(write_bag(folder / "drive.mcap", records), folder / "run", **aids)
    rows = list(csv.DictReader((folder / "run/scans.csv").read_text().splitlines()))
    return rows, [str(warning.message) for warning in caught if warning.category is BitlocWarning]


def test_case_02_and_case_05_missing_point_times_are_mentioned_once_unless_deskewed(walk, tmp_path, capsys):
    rows, said = follow(tmp_path, walk.clouds(range(5), timed=False))
    assert len(said) == 1 and "no usable point times" in said[0] and all(row["x"] for row in rows)
    assert main(["odometry", str(tmp_path / "drive.mcap"), "--deskewed", "-o", str(tmp_path / "run")]) == 0
    assert "Warning" not in capsys.readouterr().err


def test_case_09_empty_and_tiny_scans_are_coasted_over_and_flagged(walk, tmp_path):
    records = walk.clouds()
    records[8:10] = [("/points", cloud(np.ones((count, 3)), walk.stamps[8 + count])) for count in (0, 1)]
    rows, said = follow(tmp_path, records)
    assert [(row["state"], row["reason"]) for row in rows[8:10]] == [("coasting", EMPTY)] * 2 and not said
    assert rows[-1]["state"] != "coasting" and walk.error(tmp_path / "run") < 0.3
    with pytest.raises(BitlocError, match="All 2 scans are empty"):
        follow(tmp_path, records[8:10])


def test_case_16_tracking_goes_on_after_the_clock_jumps_back(walk, tmp_path):
    rows, said = follow(tmp_path, walk.clouds(stamps=walk.stamps - 60 * (np.arange(20) >= 10)))
    last = np.array([float(rows[-1][axis]) for axis in "xyz"])
    assert len(rows) == 20 and "jumps back" in said[0] and np.linalg.norm(last - walk.poses[-1, :3, 3]) < 0.3


def test_case_16_times_that_pass_twice_are_paired_with_nothing(walk, tmp_path):
    stamps = np.append(walk.stamps[:16], walk.stamps[:4] + 0.01)
    rows, said = follow(tmp_path, walk.clouds(stamps=stamps) + walk.imu_records(), imu="/imu")
    assert len(rows) == 20 and any("7 scans get no odometry, IMU or GNSS" in words for words in said)
    with pytest.warns(BitlocWarning), pytest.raises(BitlocError, match="Split the recording"):
        drive_poses(bitloc.open_drive(tmp_path / "drive.mcap"), Trajectory(walk.stamps, walk.poses))


def test_case_17_the_prediction_spans_dropped_scans(walk, tmp_path):
    blank = ("/points", cloud(np.zeros((0, 3)), walk.stamps[13]))  # so that its pose is the prediction alone
    rows, _ = follow(tmp_path, [*walk.clouds(range(9)), blank, *walk.clouds(range(14, 20))])
    before, predicted = (np.array([float(rows[at][axis]) for axis in "xyz"]) for at in (8, 9))
    assert np.linalg.norm(predicted - before) == pytest.approx(pose_difference(*walk.poses[[8, 13]])[0], rel=0.35)
    assert walk.error(tmp_path / "run") < 0.4


def test_case_27_aids_are_interpolated_or_their_clock_is_named(walk, tmp_path):
    drive = bitloc.open_drive(write_bag(tmp_path / "drive.mcap", walk.clouds()))
    line = make_pose(np.tile(np.eye(3), (3, 1, 1)), np.outer([0, 1.2, 2.4], (1, 0, 0)))
    feed = Feed(bitloc.Odometry(), drive, Trajectory(walk.stamps[0] + line[:, 0, 3], line), None)
    assert np.allclose(feed._poses[:, 0, 3], walk.stamps - walk.stamps[0], atol=1e-5)
    with pytest.raises(BitlocError, match=r"odometry \(0\.0 to 2\.0 s\) and the scans \(17.*same clock"):
        bitloc.run_odometry(drive, tmp_path / "run", odometry=Trajectory(np.arange(3), line))


@pytest.mark.parametrize(
    ("turn", "words"),
    [(np.eye(3), None), (MOUNT[:3, :3], "contradict the scans"), (-np.eye(3), "contradict the scans")],
)
def test_case_30_rates_that_contradict_the_scans_are_named_and_left_out(walk, tmp_path, turn, words):
    _, said = follow(
        tmp_path,
        [("/tf_static", tf(0, "imu", "lidar", np.eye(4))), *walk.clouds(), *walk.imu_records(turn)],
        imu="/imu",
    )
    assert (len(said) == 1 and words in said[0]) if words else not said
    assert walk.error(tmp_path / "run") < 0.15


def test_case_30_slow_turns_in_degrees_are_found_out_by_the_scans(walk, tmp_path, monkeypatch):
    monkeypatch.setattr("bitloc.io.imu.FASTEST_TURN", np.inf)
    np.savetxt(tmp_path / "imu.csv", walk.imu * np.repeat([1, 180 / np.pi, 1], [1, 3, 3]), delimiter=",")
    _, said = follow(tmp_path, walk.clouds(), imu=tmp_path / "imu.csv")
    assert len(said) == 1 and "match the scans as deg/s" in said[0] and walk.error(tmp_path / "run") < 0.15


def test_case_30_a_tunnel_still_shows_that_a_gyro_turns_too_fast():
    drive = simulate("tunnel", 5, length=30, spacing=1.0, sensor=SpinningSensor(16, 450))
    samples = drive.imu(gyro_bias=(0.01, -0.02, 0.01))
    assert checked_imu(samples, "imu.csv", drive, Settings()) is samples
    with pytest.warns(BitlocWarning, match="contradict the scans"):
        assert not len(checked_imu(samples + np.eye(7)[3], "imu.csv", drive, Settings()))


def test_case_31_a_bags_mountings_are_used_unless_others_are_given(walk, tmp_path):
    records = [
        ("/tf_static", tf(0, "base_link", child, pose)) for child, pose in (("lidar", MOUNT), ("imu", np.eye(4)))
    ]
    records += [("/odom", odometry(*row)) for row in zip(walk.stamps, walk.poses @ invert(MOUNT), strict=True)]
    records += walk.clouds(range(6)) + walk.imu_records(MOUNT[:3, :3])
    records += [("/points", cloud(np.zeros((0, 3)), stamp)) for stamp in walk.stamps[6:]]  # only the aids go on
    for settings in (None, Settings(T_base_sensor=MOUNT, R_imu_lidar=MOUNT[:3, :3])):
        assert not follow(tmp_path, records, imu="/imu", odometry="/odom", settings=settings)[1]
        assert walk.error(tmp_path / "run") < 0.15
    follow(tmp_path, records, odometry="/odom", settings=Settings(T_base_sensor=np.eye(4)))
    assert walk.error(tmp_path / "run") > 0.5


def test_case_32_a_narrow_livox_is_read_and_its_field_is_reported(tmp_path):
    scan = simulate("courtyard", 3)[0]
    message = livox(scan.points[::10], EPOCH, scan.times[::10], scan.intensity[::10])
    found = bitloc.inspect(write_bag(tmp_path / "livox.bag", [("/livox/lidar", message)]))
    assert 60 < found.facts["field_of_view_deg"] < 80 and found.facts["point_times"]
    assert len(found.problems) == 1 and "field of view is only" in found.problems[0]


def inspected(capsys, *arguments):
    assert main(["inspect", *map(str, arguments)]) == 0
    words = capsys.readouterr().out
    assert main(["inspect", *map(str, arguments), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert all(line in words for line in found["next"] + found["problems"]) and found["kind"] in words
    return found


def test_inspect_suggests_commands_that_run(walk, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [*walk.clouds([*range(5), *range(10, 15)]), *walk.imu_records(), ("/rear", walk.clouds()[0][1])]
    records += [("/tf", tf(stamp, "map", "lidar", pose)) for stamp, pose in zip(walk.stamps, walk.poses, strict=True)]
    first = inspected(capsys, write_bag(tmp_path / "Monday's drive.mcap", records))
    assert first["facts"]["topics"][1] == {"topic": "/points", "type": "sensor_msgs/PointCloud2", "messages": 10}
    found = inspected(capsys, *shlex.split(first["next"][0])[2:])
    assert found["facts"]["scans"] == 10 and found["facts"]["rate_hz"] == pytest.approx(10, rel=0.2)
    assert "1 gaps in time" in str(found["problems"]) and "No fixed TF joins imu to lidar" in str(found["problems"])
    assert found["next"][0].endswith("--topic /points --poses map -o site") and "--imu /imu" in found["next"][-1]
    assert main(shlex.split(found["next"][-1])[1:]) == 0 and "Found 10 of 10" in capsys.readouterr().out
    assert inspected(capsys, "run")["facts"] == {"scans": 10, "with_a_pose": 10}
    assert main(["evaluate", "run", "Monday's drive.mcap:map", "--topic", "/points"]) == 0
    assert "10 of 10" in capsys.readouterr().out


def test_inspect_tells_scans_maps_folders_and_tables_apart(walk, tmp_path, capsys):
    (tmp_path / "drive").mkdir()
    for number, scan in enumerate(walk.scans[:3]):
        write_cloud(tmp_path / f"drive/{number}.pcd", scan)
    (tmp_path / "drive/3.pcd").write_bytes((tmp_path / "drive/2.pcd").read_bytes()[:999])
    write_cloud(tmp_path / "map.laz", Scan(walk.scans[0].points + np.array([5e5, 4e6, 0])))
    bitloc.write_trajectory(
        tmp_path / "drive/poses.tum",
        Trajectory(walk.stamps, walk.poses * np.where(np.eye(4)[3], [[999]] * 3 + [[1]], 1)),
    )
    np.savetxt(tmp_path / "imu.csv", walk.imu, delimiter=",", header="stamp,gx,gy,gz,ax,ay,az")
    scan, whole, drive, poses, log = (
        inspected(capsys, tmp_path / name) for name in ("drive/0.pcd", "map.laz", "drive", "drive/poses.tum", "imu.csv")
    )
    assert scan["kind"] == "scan" and scan["facts"]["points"] == len(walk.scans[0]) and not scan["problems"]
    assert (
        whole["kind"] == "map cloud" and whole["facts"]["lowest_m"][1] > 3.9e6 and "--preset none" in whole["next"][1]
    )
    assert all(words in str(drive["problems"]) for words in ("no stamps", "3.pcd: it is cut short", "number 20"))
    assert "--poses" not in drive["next"][0] and "faster than" in poses["problems"][0]
    assert "x y z w, as in TUM format" in poses["facts"]["read_as"] and log["facts"]["rate_hz"] == 100
    for name in ("nothing", "drive/3.pcd"):
        assert main(["inspect", str(tmp_path / name)]) == 1 and name in capsys.readouterr().err
