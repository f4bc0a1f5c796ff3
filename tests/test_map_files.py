"""Map clouds. `test_case_NN` names follow the list of inputs in docs/recordings.md."""

import struct
import tracemalloc

import laspy
import lzf
import numpy as np
import pytest

from bitloc import BitlocError, BitlocWarning, Scan, read_scan
from bitloc.io import maps
from bitloc.io.clouds import write_cloud
from bitloc.io.maps import is_map_cloud, open_map

POINTS = np.random.default_rng(0).uniform(-40, 40, (3000, 3))
UTM = np.array([500_000.0, 4_000_000.0, 100.0])


def whole(path):
    return np.vstack(list(open_map(path).chunks()))


def header(count, encoding="binary"):
    return f"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS {count}\nDATA {encoding}\n".encode()


def tiles(folder):
    folder.mkdir(parents=True)
    cells = np.floor(POINTS[:, :2] / 40).astype(int) * 40
    for x, y in np.unique(cells, axis=0):
        write_cloud(folder / f"{x}_{y}.pcd", Scan(POINTS[(cells == (x, y)).all(axis=1)]))
    return "x_resolution: 40\ny_resolution: 40\n" + "".join(f"{f.name}: [0, 0]\n" for f in folder.iterdir())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".pcd", ".ply", ".las", ".laz"])
def test_case_28_utm_coordinates_lose_nothing(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(maps, "_CHUNK", 700)
    write_cloud(path := tmp_path / f"map{suffix}", Scan(POINTS + UTM, np.arange(3000)))
    assert is_map_cloud(path) and open_map(path).count == 3000
    assert [len(chunk) for chunk in open_map(path).chunks()] == [700, 700, 700, 700, 200]
    assert abs(whole(path) - UTM - POINTS).max() < 0.0006 and read_scan(path).intensity.tolist() == list(range(3000))


@pytest.mark.parametrize("encoding", ["binary", "ascii"])
def test_case_28_utm_coordinates_in_float32_get_a_warning(tmp_path, encoding):
    rounded = (POINTS + UTM).astype("<f4")
    text = "".join(f"{x:.3f} {y:.3f} {z:.3f}\n" for x, y, z in rounded).encode()
    (tmp_path / "map.pcd").write_bytes(header(3000, encoding) + (text if encoding == "ascii" else rounded.tobytes()))
    with pytest.warns(BitlocWarning, match=r"map\.pcd.*float32.*0\.25 m"):
        assert len(whole(tmp_path / "map.pcd")) == 3000


def compressed(path, points):
    packed = lzf.compress(raw := points.T.astype("<f4").tobytes(), 2 * len(raw))
    path.write_bytes(header(len(points), "binary_compressed") + struct.pack("<II", len(packed), len(raw)) + packed)
    return path


@pytest.mark.parametrize("chunk", [1, 13, 2999])
def test_a_compressed_map_gives_in_chunks_what_the_library_gives_whole(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(maps, "_CHUNK", chunk)
    points = np.column_stack([POINTS[:, 0], np.resize(POINTS[:2000, 1], 3000), np.sort(POINTS[:, 2].round(-1))])
    assert np.array_equal(whole(compressed(tmp_path / "map.pcd", points)), read_scan(tmp_path / "map.pcd").points)


def test_case_29_a_compressed_map_is_not_unpacked_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(maps, "_CHUNK", 20_000)
    cloud = open_map(compressed(tmp_path / "map.pcd", np.tile(POINTS[:500].astype("f4"), (8000, 1))))
    next(cloud.chunks())  # which loads the kernels
    tracemalloc.start()
    count, peak = sum(map(len, cloud.chunks())), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4_000_000 and peak < 0.3 * 12 * count


def test_case_29_memory_follows_the_chunk_and_not_the_file(tmp_path):
    with (tmp_path / "map.pcd").open("wb") as file:
        file.write(header(500_000_000) + POINTS.astype("<f4").tobytes())
        file.truncate(6_000_000_100)  # a sparse file: it takes no room
    whole_map = open_map(tmp_path / "map.pcd")
    next(whole_map.chunks())
    tracemalloc.start()
    first, peak = next(whole_map.chunks()), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert whole_map.count == 500_000_000 and np.allclose(first, POINTS, atol=1e-5) and peak < 150e6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (header(10**10), "limit is 4,000,000,000"),
        (header(10**9), "cut short: expected 12,000,000,000"),
        (header(10**9, "ascii") + b"1 2 3\n", "cut short"),
        (header(3 * 10**8, "binary_compressed") + struct.pack("<II", 1, 36 * 10**8) + b"a", "do not unpack to"),
    ],
)
def test_a_header_that_claims_too_much_is_refused_on_opening(tmp_path, content, message):
    (tmp_path / "map.pcd").write_bytes(content)
    with pytest.raises(BitlocError, match=rf"map\.pcd.*{message}"):
        open_map(tmp_path / "map.pcd")


@pytest.mark.parametrize("claim", ["points", "records", "chunks"])
def test_a_laz_file_that_claims_too_much_is_refused_on_opening(tmp_path, claim):
    write_cloud(tmp_path / "map.laz", Scan(POINTS))
    content = bytearray((tmp_path / "map.laz").read_bytes())
    (table,) = struct.unpack_from("<q", content, struct.unpack_from("<I", content, 96)[0])
    struct.pack_into("<I", content, {"points": 107, "records": 100, "chunks": table + 4}[claim], 3 * 10**9)
    (tmp_path / "map.laz").write_bytes(content)
    with pytest.raises(BitlocError, match="cut short"):
        open_map(tmp_path / "map.laz")


@pytest.mark.parametrize("point_format", range(6, 11))
def test_a_layer_of_a_laz_chunk_that_claims_too_much_is_refused_on_opening(tmp_path, point_format):
    cloud = laspy.create(point_format=point_format)
    cloud.add_extra_dim(laspy.ExtraBytesParams("ring", "u2"))
    cloud.x, cloud.y, cloud.z = np.tile(POINTS, (17, 1)).T  # two chunks
    cloud.write(path := tmp_path / "map.laz")
    assert len(whole(path)) == 51_000
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, struct.unpack_from("<I", content, 96)[0] + 12 + cloud.point_format.size, 10**9)
    path.write_bytes(content)
    with pytest.raises(BitlocError, match="cut short"):
        open_map(path)


@pytest.mark.parametrize("home", ["pointcloud_map", "pointcloud_map.pcd", "."])
def test_an_autoware_map_is_read_from_either_of_its_folders(tmp_path, home):
    listing = tiles(tmp_path / "map" / home)
    (tmp_path / "map/pointcloud_map_metadata.yaml").write_text(listing)
    write_cloud(tmp_path / "map" / home / "merged.pcd", Scan(POINTS))
    for given in (tmp_path / "map", tmp_path / "map" / home):
        assert is_map_cloud(given) and np.allclose(np.sort(whole(given), 0), np.sort(POINTS, 0), atol=1e-5)
    (tmp_path / "map" / home / "0_0.pcd").unlink()
    with pytest.warns(BitlocWarning, match="lacks 1 of the tiles"):
        open_map(tmp_path / "map")


def test_tiles_are_told_from_scans(tmp_path):
    tiles(tmp_path / "tiles")
    (tmp_path / "drive/scans").mkdir(parents=True)
    for number in range(4):
        write_cloud(tmp_path / f"drive/scans/{number}.pcd", Scan(POINTS + number))
    write_cloud(tmp_path / "drive/map.pcd", Scan(POINTS))
    assert is_map_cloud(tmp_path / "tiles") and open_map(tmp_path / "tiles").count == 3000
    assert not any(is_map_cloud(tmp_path / name) for name in ("drive", "drive/scans", "run.mcap"))
    write_cloud(tmp_path / "drive/pointcloud_map.pcd", Scan(POINTS))
    assert open_map(tmp_path / "drive").files == (tmp_path / "drive/pointcloud_map.pcd",)
