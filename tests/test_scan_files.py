import json
import struct

import laspy
import lzf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitloc import BitlocError, BitlocWarning, Scan, open_drive, read_scan
from bitloc.io.pcd import write_pcd
from bitloc.io.poses import drive_poses

POINTS = np.random.default_rng(0).uniform(-40, 40, (60, 3)).round(2)
INTENSITY = np.arange(60)
RECORDS = np.rec.fromarrays([INTENSITY, *POINTS.T], "u2,f8,f8,f8", names="intensity,x,y,z")
ROWS = "".join(f"{i} {x} {y} {z}\n" for i, x, y, z in RECORDS.tolist()).encode()


def pcd(encoding, body, count=60, extra=""):
    header = "# .PCD\nFIELDS intensity x y z\nSIZE 2 8 8 8\nTYPE u f f f\nWIDTH 0\nHEIGHT 0\n"
    header += f"{extra}POINTS {count}\nDATA {encoding}\n"
    return header.encode() + body


def compressed():
    raw = b"".join(RECORDS[name].tobytes() for name in RECORDS.dtype.names)
    packed = lzf.compress(raw, 2 * len(raw))
    return struct.pack("<II", len(packed), len(raw)) + packed


def ply(encoding, body):
    fields = "property ushort scalar_Intensity\nproperty double x\nproperty double y\nproperty double z\n"
    faces = "element face 0\nproperty list uchar int vertex_indices\n"
    return f"ply\nformat {encoding} 1.0\ncomment a\nelement vertex 60\n{fields}{faces}end_header\n".encode() + body


FILES = {
    "ascii.pcd": pcd("ascii", ROWS),
    "windows.PCD": b"\xef\xbb\xbf" + pcd("ascii", ROWS).replace(b"\n", b"\r\n"),
    "binary.pcd": pcd("binary", RECORDS.tobytes()),
    "compressed.pcd": pcd("binary_compressed", compressed()),
    "ascii.ply": ply("ascii", ROWS),
    "little.ply": ply("binary_little_endian", RECORDS.tobytes()),
    "big.ply": ply("binary_big_endian", RECORDS.astype(RECORDS.dtype.newbyteorder()).tobytes()),
    "kitti.bin": np.column_stack([POINTS, INTENSITY]).astype("<f4").tobytes(),
    "nuscenes.bin": np.column_stack([POINTS, INTENSITY, INTENSITY % 32]).astype("<f4").tobytes(),
}


def saved(folder, name, content):
    (folder / name).write_bytes(content)
    return folder / name


@pytest.mark.parametrize("name", FILES)
def test_every_encoding_gives_the_same_scan(tmp_path, name):
    scan = read_scan(saved(tmp_path, name, FILES[name]))
    assert np.allclose(scan.points, POINTS, atol=1e-5) and scan.intensity.tolist() == INTENSITY.tolist()


@pytest.mark.parametrize("name", ["utm.las", "utm.laz"])
def test_las_keeps_large_coordinates_and_notices_a_cut(tmp_path, name):
    cloud = laspy.create()
    cloud.header.offsets, cloud.header.scales = np.array([5e5, 4e6, 0]), np.full(3, 0.001)
    cloud.x, cloud.y, cloud.z = (POINTS + cloud.header.offsets).T
    cloud.write(tmp_path / name)
    assert abs(read_scan(tmp_path / name).points - cloud.header.offsets - POINTS).max() < 1e-6
    with pytest.raises(BitlocError, match="cut short"):
        read_scan(saved(tmp_path, name, (tmp_path / name).read_bytes()[:-68]))


@pytest.mark.parametrize("name", FILES)
def test_case_20_a_cut_file_is_named(tmp_path, name):
    with pytest.raises(BitlocError, match=f"{name}.*cut short"):
        read_scan(saved(tmp_path, name, FILES[name][:-78]))


@given(
    st.sampled_from(sorted(FILES)),
    st.lists(st.tuples(st.integers(0, 260), st.binary(max_size=3)), min_size=1, max_size=3),
)
def test_damage_gives_a_valid_scan_or_our_own_error(tmp_path, name, changes):
    content = bytearray(FILES[name])
    for at, replacement in changes:
        content[at : at + 1] = replacement
    try:
        assert np.isfinite(read_scan(saved(tmp_path, name, content)).points).all()
    except BitlocError as error:
        assert name in str(error)


def test_case_20_a_pcd_cut_between_two_points_gives_both_sizes(tmp_path):
    with pytest.raises(BitlocError, match=r"a\.pcd.*expected 1,560 bytes of points, found 1,534"):
        read_scan(saved(tmp_path, "a.pcd", FILES["binary.pcd"][:-26]))


@pytest.mark.parametrize("encoding", ["binary", "binary_compressed", "binary_compressed without padding"])
def test_case_21_padding_lower_case_types_doubles_and_a_count_of_zero(tmp_path, encoding):
    padded = np.zeros(60, [("x", "f8"), ("_", "u1", 3), ("y", "f8"), ("z", "f8"), ("end", "u1")])
    padded["x"], padded["y"], padded["z"] = POINTS.T
    body = padded.tobytes()
    if encoding != "binary":
        raw = b"".join(padded[name].tobytes() for name in ("xyz" if " " in encoding else padded.dtype.names))
        body = struct.pack("<II", len(packed := lzf.compress(raw, 2 * len(raw))), len(raw)) + packed
    header = "FIELDS x _ y z _\nSIZE 8 1 8 8 1\nTYPE f u f f u\nCOUNT 0 3 1 1 1\nWIDTH 30\nHEIGHT 2\n"
    path = saved(tmp_path, "a.pcd", f"{header}DATA {encoding.split()[0]}\n".encode() + body)
    assert np.array_equal(read_scan(path).points, POINTS)


def test_a_header_that_claims_too_much_is_refused(tmp_path):
    with pytest.raises(BitlocError, match="limit"):
        read_scan(saved(tmp_path, "a.pcd", pcd("binary", b"", 10**12)))
    with pytest.raises(BitlocError, match="unpack"):
        read_scan(saved(tmp_path, "a.pcd", pcd("binary_compressed", struct.pack("<II", 1, 26 * 10**8) + b"a", 10**8)))


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_an_empty_cloud_is_an_empty_scan(tmp_path, encoding):
    assert len(read_scan(saved(tmp_path, "a.pcd", pcd(encoding, b"", 0)))) == 0


def test_case_22_a_viewpoint_is_reported_and_not_applied(tmp_path):
    with pytest.warns(BitlocWarning, match="VIEWPOINT"):
        scan = read_scan(saved(tmp_path, "a.pcd", pcd("ascii", ROWS, extra="VIEWPOINT 5 0 0 1 0 0 0\n")))
    assert np.allclose(scan.points, POINTS)


@pytest.mark.parametrize(
    ("field", "origin", "per_second", "first"),
    [
        ("time", -0.1, 1, -0.1),
        ("t", 0, 1e9, 0),
        ("timestamp", 1.7e9 - 0.1, 1, -0.1),
        ("timestamp", 1.7e9, 1e9, 0),
        ("t", 4321, 1, 0),
    ],
)
def test_case_01_point_times_become_seconds_after_the_stamp(tmp_path, field, origin, per_second, first):
    times = np.linspace(0, 0.1, 60)
    raw = (origin + np.append(times[:-1], 3.6)) * per_second  # the last one is a stray
    header = f"FIELDS x y z {field}\nSIZE 8 8 8 8\nTYPE F F F F\nPOINTS 60\nDATA binary\n".encode()
    scan = read_scan(saved(tmp_path, "a.pcd", header + np.column_stack([POINTS, raw]).tobytes()), stamp=1.7e9)
    assert np.allclose(scan.times, first + times[:-1], atol=1e-6) and np.allclose(scan.points, POINTS[:-1])


def make_folder(folder, names):
    folder.mkdir()
    for number, name in enumerate(names, 1):
        write_pcd(folder / name, Scan(np.full((1, 3), number)))
    return folder


@pytest.mark.parametrize(
    ("names", "stamps"),
    [
        (["2.pcd", "10.pcd", "100.pcd"], None),
        (["scan_000009.pcd", "scan_000010.pcd", "scan_000011.pcd"], None),
        (["9.25.pcd", "9.5.pcd", "10.05.pcd"], [9.25, 9.5, 10.05]),
        ([f"135784724{n}000000.pcd" for n in (1, 2, 3)], [1357847241, 1357847242, 1357847243]),
    ],
)
def test_case_18_a_folder_is_in_numeric_order_without_strays(tmp_path, names, stamps):
    folder = make_folder(tmp_path / "scans", [*names, "map.pcd", "map_v2.pcd", "._2.pcd", "notes1.txt"])
    drive = open_drive(folder)
    assert [scan.points[0, 0] for scan in drive] == [1, 2, 3]
    assert drive.stamps_assumed == (stamps is None) and drive.stamps.tolist() == pytest.approx(
        stamps or [0, 0.1, 0.2], abs=1e-6
    )


def test_case_16_a_folder_skips_a_repeated_stamp_and_its_pose(tmp_path):
    folder = make_folder(tmp_path / "scans", ["1.pcd", "2.pcd", "3.pcd"])
    (tmp_path / "times.txt").write_text("5.5\n5.5\n7.25\n")
    (tmp_path / "poses.txt").write_text("".join(f"{x} 0 0 0 0 0 1\n" for x in (1, 2, 3)))
    with pytest.warns(BitlocWarning, match="Skipped 1 of the 3"):
        drive = open_drive(folder)
    assert [scan.points[0, 0] for scan in drive] == drive_poses(drive, tmp_path).poses[:, 0, 3].tolist() == [1, 3]


def test_times_beside_a_folder_are_used_and_must_match(tmp_path, monkeypatch):
    folder = make_folder(tmp_path / "scans", ["1.pcd", "2.pcd"])
    (tmp_path / "times.txt").write_text("5.5\n7.25\n")
    monkeypatch.chdir(folder)
    assert [scan.stamp for scan in open_drive(".")] == open_drive(tmp_path).stamps.tolist() == [5.5, 7.25]
    (tmp_path / "times.txt").write_text("5.5\n")
    with pytest.raises(BitlocError, match="1 stamps for the 2 scans"):
        open_drive(folder)


@pytest.mark.filterwarnings("ignore:.*VIEWPOINT")
def test_real_files_read_as_other_readers_read_them(data):
    expected = {
        name: facts
        for name, facts in json.loads((data / "formats/expected.json").read_text()).items()
        if "count" in facts
    }
    assert len(expected) >= 17
    for name, facts in expected.items():
        points = read_scan(data / "formats" / name).points
        assert len(points) == facts["count"], name
        assert np.allclose([points.min(0), points.max(0)], [facts["min"], facts["max"]], rtol=0, atol=1e-5), name
