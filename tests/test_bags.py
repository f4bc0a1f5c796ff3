"""Bags. `test_case_NN` names follow the list of inputs in docs/recordings.md."""

import gc
import json
import shutil
import sqlite3
import struct
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from bitloc import BitlocError, BitlocWarning, Trajectory, evaluate, open_drive
from bitloc.geometry.poses import invert, make_pose, yaw_rotation
from bitloc.io.bags.clouds import scan_from_point_cloud
from bitloc.io.poses import drive_poses, read_imu_samples, read_poses
from bitloc.io.stamps import usable_stamps
from tests.recordings import EPOCH, VENDORS, cloud, imu, livox, odometry, pose_stamped, tf, types, write_bag

pytestmark = pytest.mark.filterwarnings("error::bitloc.BitlocWarning")

POINTS = np.random.default_rng(0).uniform(-40, 40, (200, 3)).astype("f4").astype(float)
TIMES, SHINE = np.linspace(0, 0.1, 200), np.arange(200)
STAMPS = EPOCH + np.arange(12) / 10
FORMATS = [
    "a.bag", "lz4.bag", "bz2.bag", "sqlite3", "sqlite3_file", "sqlite3_message", "sqlite3_big", "mcap", "mcap_file",
    "mcap_message", "a.mcap", "lz4.mcap", "zstd.mcap", "zstd_ros1.mcap", "unchunked.mcap", "zstd_unindexed.mcap",
]  # fmt: skip


def records(stamps=STAMPS, first=0):
    """A scan's first point tells which scan it is."""
    for number, stamp in enumerate(stamps, first):
        yield "/imu", imu(stamp)
        yield "/points", cloud(np.vstack([(number, 1, 1), POINTS[1:]]), stamp, "velodyne", TIMES, SHINE)


def numbers(drive):
    return [int(scan.points[0, 0]) for scan in drive]


def through_bag(tmp_path, message, name="a.mcap"):
    (scan,) = open_drive(write_bag(tmp_path / name, [("/points", message)]))
    return scan


def decoded(message):
    return scan_from_point_cloud(message(types(False)))


def is_clean(scan, times=TIMES, kept=slice(None)):
    return np.array_equal(scan.points, POINTS[kept]) and np.allclose(scan.times, times[kept], rtol=0, atol=1e-5)


@pytest.mark.parametrize("vendor", [vendor for vendor in VENDORS if vendor not in ("bare", "reordered")])
def test_case_01_every_vendors_point_times_are_the_same_seconds(tmp_path, vendor):
    scan = through_bag(tmp_path, cloud(POINTS, EPOCH + 0.25, vendor, TIMES, SHINE))
    assert is_clean(scan) and scan.stamp == EPOCH + 0.25 and scan.intensity.tolist() == SHINE.tolist()


@pytest.mark.parametrize("vendor", ["velodyne", "robosense"])
@pytest.mark.parametrize("times", [TIMES - 0.1, TIMES / 4])
def test_case_01_a_stamp_at_the_end_and_a_partial_sweep_keep_real_seconds(vendor, times):
    assert is_clean(decoded(cloud(POINTS, EPOCH, vendor, times)), times)


@pytest.mark.parametrize("name", ["a.bag", "sqlite3", "big.mcap"])
@pytest.mark.parametrize("frame", ["", "livox", "livox_frame"])
def test_case_01_livox_custom_messages(tmp_path, name, frame):
    scan = through_bag(tmp_path, livox(POINTS, EPOCH, TIMES, SHINE, frame, EPOCH - 0.0625), name)
    assert is_clean(scan, TIMES - 0.0625) and scan.intensity.tolist() == SHINE.tolist()


def test_case_02_point_times_that_say_nothing_are_left_out():
    rounded = cloud(POINTS, EPOCH, "velodyne", EPOCH + 63.95 + TIMES)  # float32 steps by 128 s there
    for message in (cloud(POINTS, EPOCH, "bare"), cloud(POINTS, EPOCH, "ouster", 0 * TIMES), rounded):
        assert (scan := decoded(message)).times is None and np.array_equal(scan.points, POINTS)


@pytest.mark.parametrize("vendor", ["velodyne", "ouster", "hesai"])
@pytest.mark.parametrize("strays", [1, 14])
def test_case_03_points_with_stray_times_are_dropped(vendor, strays):
    stray = (SHINE >= 50) & (50 + strays > SHINE)
    scan = decoded(cloud(POINTS, EPOCH, vendor, np.where(stray, 3.6, TIMES), SHINE))
    assert is_clean(scan, kept=~stray) and scan.intensity.tolist() == SHINE[~stray].tolist()


@pytest.mark.parametrize("clock", [1234.5, EPOCH - 37, EPOCH + 0.75])
def test_case_04_a_point_clock_far_from_the_header_is_anchored_to_it(tmp_path, clock):
    assert all(is_clean(decoded(cloud(POINTS, EPOCH, vendor, TIMES, clock=clock))) for vendor in ("hesai", "livox"))
    assert is_clean(through_bag(tmp_path, livox(POINTS, EPOCH, TIMES, SHINE, timebase=clock)))


def test_case_04_a_simulated_clock_near_zero_is_still_absolute():
    assert is_clean(decoded(cloud(POINTS, 0.5, "hesai", TIMES)))


def test_case_05_the_switch_drops_point_times(tmp_path):
    path = write_bag(tmp_path / "a.bag", records())
    raw, straight = open_drive(path), open_drive(path, deskewed=True)
    assert straight.deskewed and straight[3].times is None and not raw.deskewed and raw[3].times is not None
    assert np.array_equal(raw[3].points, straight[3].points) and straight[3].stamp == raw[3].stamp


@given(st.sampled_from([1, 4, 8]), st.integers(0, 17))
def test_case_06_padded_points_and_rows(rows, padding):
    assert is_clean(decoded(cloud(POINTS, EPOCH, "ouster", TIMES, rows=rows, padding=padding)))


def test_case_06_a_dense_organized_cloud_of_any_width_keeps_its_times():
    for width in (1250, 1024, 514):
        times = np.tile(np.linspace(0, 0.1, width), 128)
        assert np.allclose(decoded(cloud(np.ones((len(times), 3)), EPOCH, "ouster", times, rows=128)).times, times)


def test_case_07_big_endian_float64_and_reordered_fields():
    for vendor, order in (("reordered", "<"), ("reordered", ">"), ("ouster", ">")):
        assert is_clean(decoded(cloud(POINTS, EPOCH, vendor, TIMES, order=order)))
    assert decoded(cloud(POINTS, EPOCH, "reordered", TIMES)).intensity is None


@given(st.integers(0, 2**32 - 1), st.sampled_from([np.nan, np.inf, -np.inf, 0.0]))
def test_case_08_invalid_points_go_with_their_times_though_the_cloud_claims_to_be_dense(seed, miss):
    kept = np.random.default_rng(seed).random(200) < 0.5
    points, times = np.where(kept[:, None], POINTS, miss), np.where(kept, TIMES, -EPOCH)
    scan = decoded(cloud(points, EPOCH, "hesai", times, SHINE, rows=4))
    assert is_clean(scan, kept=kept) and scan.intensity.tolist() == SHINE[kept].tolist()


def test_a_cloud_that_claims_more_than_it_holds_is_refused():
    message = cloud(POINTS, EPOCH)(types(False))
    for width, words in ((201, "cut short"), (2**31, "limit")):
        message.width = width
        with pytest.raises(BitlocError, match=words):
            scan_from_point_cloud(message)


def test_case_10_several_lidar_topics_none_or_a_mistyped_one(tmp_path):
    two = write_bag(tmp_path / "two.mcap", [*records(), ("/rear", livox(POINTS, EPOCH, TIMES, SHINE))])
    listing = r"--topic:\n  /points  sensor_msgs/PointCloud2  12 messages\n  /rear  livox_ros_driver2/CustomMsg  1 "
    for topic, cause in ((None, "has 2 LiDAR topics"), ("/pionts", "no LiDAR topic /pionts"), ("/imu", "topic /imu")):
        with pytest.raises(BitlocError, match=rf"two\.mcap.*{cause}.*{listing}"):
            open_drive(two, topic)
    assert len(open_drive(two, "points")) == 12 and len(open_drive(two, "/rear")) == 1
    with pytest.raises(BitlocError, match=r"no LiDAR topic.*\n  /imu  sensor_msgs/Imu  1 messages"):
        open_drive(write_bag(tmp_path / "none.bag", [("/imu", imu(EPOCH))]))


@pytest.mark.parametrize("name", ["sqlite3", "mcap", "sqlite3_file", "sqlite3_message"])
def test_case_11_a_ros2_bag_without_metadata(tmp_path, name):
    (write_bag(tmp_path / name, records()) / "metadata.yaml").unlink()
    (file,) = (tmp_path / name).iterdir()
    assert numbers(open_drive(tmp_path / name)) == numbers(open_drive(file)) == list(range(12))


def test_case_12_a_bag_without_type_definitions(tmp_path):
    path = write_bag(tmp_path / "sqlite3", [*records(), ("/livox", livox(POINTS, EPOCH, TIMES, SHINE))])
    with closing(sqlite3.connect(path / "sqlite3.db3")) as database:
        database.executescript("DROP TABLE message_definitions; DROP TABLE metadata; DROP TABLE schema")
    assert numbers(open_drive(path, "/points")) == list(range(12)) and is_clean(open_drive(path, "/livox")[0])


@pytest.mark.parametrize("name", FORMATS)
def test_case_13_every_container_and_compression_gives_the_same_scans_in_any_order(tmp_path, name):
    drive = open_drive(write_bag(tmp_path / name, records(), chunk=12_000))
    assert numbers(drive) == list(range(12)) and np.allclose(drive.stamps, STAMPS, rtol=0, atol=1e-6)
    assert np.array_equal(drive[-1].points[1:], POINTS[1:]) and drive.path == tmp_path / name
    order = np.random.default_rng(0).integers(0, 12, 60).tolist()
    with ThreadPoolExecutor(3) as pool:
        assert numbers(pool.map(drive.__getitem__, order)) == order
    with pytest.raises(IndexError):
        drive[12]


@pytest.mark.parametrize("suffix", ["lz4.bag", "zstd.mcap", "db3"])
def test_case_13_a_split_bag_is_in_order_of_time_and_not_of_names(tmp_path, suffix):
    (tmp_path / "bag").mkdir()
    for name, first in (("z", 0), ("a", 4), ("m", 8)):
        part = write_bag(tmp_path / f"{name}_{suffix}", records(STAMPS[first : first + 4], first), EPOCH + first)
        (next(part.glob("*.db3")) if part.is_dir() else part).rename(tmp_path / f"bag/{name}.{suffix}")
    assert numbers(open_drive(tmp_path / "bag")) == list(range(12))


def test_a_missing_part_of_a_split_bag_is_named(tmp_path):
    metadata = write_bag(tmp_path / "sqlite3", records()) / "metadata.yaml"
    metadata.write_text(metadata.read_text().replace("- sqlite3.db3", "- sqlite3.db3\n  - sqlite3_1.db3"))
    with pytest.warns(BitlocWarning, match=r"lacks sqlite3_1\.db3"):
        assert len(open_drive(tmp_path / "sqlite3")) == 12


@pytest.mark.parametrize("chunk", [12_000, None])
@pytest.mark.parametrize("name", ["a.bag", "lz4.bag", "a.mcap", "zstd.mcap", "unchunked.mcap", "sqlite3"])
def test_case_14_a_bag_that_is_cut_short_gives_its_intact_part(tmp_path, name, chunk):
    noise = np.random.default_rng(1).uniform(-40, 40, (40, 400, 3))
    noise[:, 0, 0] = np.arange(40)
    path = write_bag(tmp_path / name, [("/p", cloud(p, EPOCH + n)) for n, p in enumerate(noise)], chunk=chunk)
    file = path / "sqlite3.db3" if path.is_dir() else path
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    with pytest.warns(BitlocWarning, match=r"cut short.*(rosbag reindex|mcap recover|\.recover)"):
        drive = open_drive(path)
    assert 10 < len(drive) < 30
    assert all(np.allclose(scan.points, points) for scan, points in zip(drive, noise, strict=False))


def test_case_14_an_active_bag_and_one_with_nothing_whole(tmp_path):
    content = bytearray(write_bag(tmp_path / "a.bag", records()).read_bytes())
    # The recorder fills in the index's position and the open chunk's two sizes only when it closes them.
    index, size = content.index(b"index_pos=") + 10, content.index(b"size=") + 5
    start = 4109 + 4 + struct.unpack_from("<I", content, 4109)[0]
    end = start + 4 + struct.unpack_from("<I", content, start)[0]
    content[index : index + 8], content[size : size + 4], content[start : start + 4] = bytes(8), bytes(4), bytes(4)
    (tmp_path / "a.bag.active").write_bytes(content[: end - 100])
    with pytest.warns(BitlocWarning, match="rosbag reindex"):
        assert numbers(open_drive(tmp_path / "a.bag.active")) == list(range(11))
    for name, words in (("b.bag", "rosbag reindex"), ("b.mcap", "mcap recover")):
        (tmp_path / name).write_bytes(write_bag(tmp_path / name, records()).read_bytes()[:90])
        with pytest.raises(BitlocError, match=f"{name} is cut short.*{words}"):
            open_drive(tmp_path / name)


@pytest.mark.parametrize("name", ["sqlite3", "mcap"])
def test_case_14_an_empty_last_part_costs_only_itself(tmp_path, name):
    (write_bag(tmp_path / name, records()) / f"last.{name.replace('sqlite3', 'db3')}").touch()
    with pytest.warns(BitlocWarning, match=r"is left out.*last\."):
        assert numbers(open_drive(tmp_path / name)) == list(range(12))


def test_case_14_messages_that_are_still_in_sqlites_log_are_read(tmp_path):
    path = write_bag(tmp_path / "sqlite3", records())
    with closing(sqlite3.connect(path / "sqlite3.db3")) as recorder:
        recorder.executescript(
            "CREATE TABLE later AS SELECT * FROM messages WHERE id > 8; DELETE FROM messages WHERE id > 8; "
            "PRAGMA journal_mode = WAL; INSERT INTO messages SELECT * FROM later"
        )
        left = shutil.copytree(path, tmp_path / "left")
    assert numbers(open_drive(left)) == list(range(12))


def test_case_15_header_stamps_count_unless_they_are_zero(tmp_path):
    assert open_drive(write_bag(tmp_path / "late.bag", records(), start=EPOCH + 900)).stamps[0] == EPOCH
    with pytest.warns(BitlocWarning, match=r"headers of /points in .*zero\.bag have no stamps"):
        drive = open_drive(write_bag(tmp_path / "zero.bag", records(0 * STAMPS), start=EPOCH - 0.05, step=0.05))
    assert np.allclose([scan.stamp for scan in drive], STAMPS, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("seconds", "kept", "words"),
    [
        ([0, 0.1, 0.1, 0.2, 0.15, 0.3], [0, 1, 3, 5], "Skipped 2 of the 6"),
        ([0, 0.1, 900, 0.2, 0.3, -900, 0.4, 0.5], [0, 1, 3, 4, 6, 7], "Skipped 2 of the 8"),
        ([900, 0, 0.1, 0.2], [1, 2, 3], "Skipped 1 of the 4"),
        ([50, 50.1, 50.2, 0, 0.1, 0.2, 0.3], [0, 1, 2, 3, 4, 5, 6], r"jumps back by 50\.2 s at scan 3"),
    ],
)
def test_case_16_duplicate_and_backward_stamps(tmp_path, seconds, kept, words):
    with pytest.warns(BitlocWarning, match=words):
        assert numbers(open_drive(write_bag(tmp_path / "a.mcap", records(EPOCH + np.array(seconds))))) == kept


@given(st.lists(st.integers(0, 60), min_size=1, max_size=30, unique=True))
def test_case_16_kept_stamps_rise_but_for_jumps(tenths):
    warnings.simplefilter("ignore")
    steps = np.diff(np.array(tenths)[kept := usable_stamps(np.array(tenths) / 10, "a drive")])
    assert len(kept) and ((steps > 0) | (steps <= -10)).all()


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bags")
    paths = [
        write_bag(folder / n, records(STAMPS[:3]), chunk=5000) for n in ("a.bag", "lz4.bag", "a.mcap", "zstd.mcap")
    ]
    return [(p.name, p.read_bytes()) for p in [*paths, write_bag(folder / "sqlite3", records()) / "sqlite3.db3"]]


@settings(max_examples=150)
@given(st.integers(0, 4), st.integers(0, 2**32 - 1))
def test_damage_gives_valid_scans_or_our_own_error(tmp_path, contents, which, seed):
    warnings.simplefilter("ignore")
    rng, (name, content) = np.random.default_rng(seed), contents[which]
    damaged = np.frombuffer(content, np.uint8).copy()
    damaged[rng.integers(0, len(damaged), 40)] = rng.integers(0, 256, 40)
    damaged.tofile(tmp_path / name)
    try:
        assert all(np.isfinite(scan.points).all() for scan in open_drive(tmp_path / name))
    except BitlocError as error:
        assert name in str(error)


def test_a_chunk_or_a_file_that_claims_to_unpack_past_the_limit_is_refused(tmp_path):
    for name, mark, offset, form in (("lz4.bag", b"size=", 5, "<I"), ("zstd.mcap", b"\4\0\0\0zstd", -12, "<Q")):
        content = bytearray(write_bag(tmp_path / name, records()).read_bytes())
        struct.pack_into(form, content, content.index(mark) + offset, 4 * 10**9)
        (tmp_path / name).write_bytes(content)
        with pytest.raises(BitlocError, match=f"{name}.*limit is 2,147"):
            open_drive(tmp_path / name)
    (tmp_path / "a.db3.zstd").write_bytes(zstandard.FRAME_HEADER + b"\xc0\x50" + struct.pack("<Q", 10**13) + bytes(30))
    with pytest.raises(BitlocError, match="more than the limit"):
        open_drive(tmp_path / "a.db3.zstd")


def test_an_unpacked_copy_lasts_only_as_long_as_its_drive(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    drive = open_drive(write_bag(tmp_path / "sqlite3_file", records()))
    assert len(drive[0]) == 200 and any(scratch.iterdir())
    del drive
    gc.collect()
    assert not any(scratch.iterdir())


def test_a_bag_is_streamed(tmp_path):
    path = write_bag(
        tmp_path / "lz4.bag", [("/p", cloud(np.tile(POINTS, (50, 1)), s, "ouster")) for s in EPOCH + SHINE[:90]]
    )
    open_drive(path)[0]  # which loads the libraries
    tracemalloc.start()
    count, peak = sum(map(len, open_drive(path))), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 900_000 and peak < 0.4 * 48 * count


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


def test_real_bags_read_as_other_readers_read_them(data):
    expected = json.loads((data / "formats/expected.json").read_text())
    bags = {name: facts["clouds"] for name, facts in expected.items() if "clouds" in facts}
    assert len(bags) == 7
    for name, clouds in bags.items():
        if not clouds:
            with pytest.raises(BitlocError, match="raw packets" if "packets" in name else "no LiDAR topic"):
                open_drive(data / "formats" / name)
            continue
        drive = open_drive(data / "formats" / name)
        for scan, facts in zip(drive, clouds, strict=True):
            assert len(scan) == facts["count"] and drive.topic.name == facts["topic"], name
            assert abs(scan.stamp - facts["stamp_ns"] / 1e9) < 1e-6 and 0.09 < np.ptp(scan.times) < 0.11, name
            assert np.allclose([scan.points.min(0), scan.points.max(0)], [facts["min"], facts["max"]], 0, 1e-5), name


def test_real_tf_agrees_with_the_topics_that_it_came_from(data):
    bag = data / "formats/bags/nav2_poses_only.mcap"
    wheels, by_tf = evaluate(f"{bag}:/odom", f"{bag}:odom"), evaluate(f"{bag}:/amcl_pose", f"{bag}:map")
    assert wheels.position_m.median < 0.01 and by_tf.position_m.median < 0.1 and by_tf.scans > 100
