"""Bags as containers. `test_case_NN` names follow the list of inputs in docs/recordings.md."""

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
from hypothesis import given
from hypothesis import strategies as st

from bitloc import BitlocError, BitlocWarning, open_drive
from bitloc.io.bags import chunked
from bitloc.io.bags.storage import unpack
from bitloc.io.stamps import usable_stamps
from tests.recordings import (
    EPOCH,
    POINTS,
    SHINE,
    STAMPS,
    TIMES,
    cloud,
    imu,
    livox,
    write_bag,
)

pytestmark = pytest.mark.filterwarnings("error::bitloc.BitlocWarning")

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


def test_case_05_the_switch_drops_point_times(tmp_path):
    path = write_bag(tmp_path / "a.bag", records())
    raw, straight = open_drive(path), open_drive(path, deskewed=True)
    assert straight.deskewed and straight[3].times is None and not raw.deskewed and raw[3].times is not None
    assert np.array_equal(raw[3].points, straight[3].points) and straight[3].stamp == raw[3].stamp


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
    assert numbers(open_drive(path, "/points")) == list(range(12))
    assert np.array_equal(open_drive(path, "/livox")[0].points, POINTS)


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


@pytest.mark.parametrize("name", ["a.mcap", "lz4.mcap", "zstd.mcap", "lz4_unindexed.mcap"])
def test_a_changed_point_fails_its_chunks_checksum_and_costs_no_other_chunk(tmp_path, name):
    noise = np.random.default_rng(1).integers(0x3000_0000, 0x5000_0000, (6, 3000, 3), "u4").view("f4")
    path = write_bag(tmp_path / name, [("/p", cloud(p, EPOCH + n, "bare")) for n, p in enumerate(noise)], chunk=9000)
    content = bytearray(path.read_bytes())
    content[len(content) * 5 // 12] ^= 1
    path.write_bytes(content)
    if "unindexed" in name:
        with pytest.warns(BitlocWarning, match="damaged"):
            scans = list(open_drive(path))
    else:
        drive = open_drive(path)
        with pytest.raises(BitlocError, match=r"message 2 .*damaged"):
            drive[2]
        scans = [drive[index] for index in (0, 1, 3, 4, 5)]
    assert np.array_equal([scan.points for scan in scans], np.delete(noise, 2, axis=0))


@pytest.mark.parametrize("name", ["zstd.mcap", "zstd_unindexed.mcap", "lz4.bag"])
def test_small_scans_are_unpacked_once_while_there_is_room_to_keep_them(tmp_path, monkeypatch, name):
    path, sizes = write_bag(tmp_path / name, records(EPOCH + np.arange(96)), chunk=58_000), []

    def counted(*arguments):
        sizes.append(len(content := unpack(*arguments)))
        return content

    def passes():
        sizes.clear()
        drive = open_drive(path)
        assert numbers(drive) == list(range(96))
        return sum(sizes) / sum(chunk.size for chunk in drive.bag._storages[0].chunks)

    monkeypatch.setattr(chunked, "unpack", counted)
    assert 1 <= passes() < 1.05
    monkeypatch.setattr(chunked, "_EARLY_BYTES", 0)
    assert passes() > 1.8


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
