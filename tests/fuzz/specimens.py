"""Valid files of every kind that bitloc reads, each in a folder of its own, and what a user would do with them."""

import json
import struct
from collections.abc import Callable
from typing import NamedTuple

import laspy
import lzf
import numpy as np
from PIL import Image

import bitloc
from bitloc.cli.commands import _settings
from bitloc.cli.main import _arguments
from bitloc.geometry.poses import make_pose, yaw_rotation
from bitloc.io.clouds import write_cloud
from bitloc.io.images import is_image, read_image
from bitloc.io.imu import read_hints
from bitloc.io.maps import open_map
from bitloc.io.matrices import read_covariance, read_pose
from bitloc.io.poses import drive_poses, read_imu_samples
from bitloc.io.records import MAX_MAP_POINTS
from bitloc.io.scans import open_cloud
from bitloc.report.html import page
from bitloc.report.html.run_page import run_page
from bitloc.report.plan import Plan
from bitloc.report.run_files import Run
from tests.recordings import EPOCH, cloud, imu, livox, odometry, tf, write_bag
from tests.runs import write_run

POINTS = np.random.default_rng(0).uniform(-40, 40, (40, 3)).round(2)
TIMES, SHINE = np.linspace(0, 0.1, 40), np.arange(40)
ROWS = np.column_stack([POINTS, SHINE, TIMES]).astype("<f4")
STAMPS = EPOCH + np.arange(4) / 10
MICROSECONDS = [round(1e6 * stamp) for stamp in STAMPS]
POSES = make_pose(yaw_rotation(np.arange(4) / 20), np.arange(4)[:, None] * (1.0, 0.2, 0))
MATRICES = POSES[:, :3].reshape(-1, 12)
SIXES = np.column_stack([POSES[:, :3, 3], np.zeros((4, 2)), np.arange(4) / 20])
SEVENS = np.column_stack([POSES[:, :3, 3], np.tile((0, 0, 0.6, 0.8), (4, 1))])


class Specimen(NamedTuple):
    family: str
    write: Callable
    read: Callable
    """Both take the folder."""


def _text(*columns, between=" "):
    return "".join(between.join(f"{value:.16g}" for value in row) + "\n" for row in np.column_stack(columns))


def _writer(files):
    """Each is bytes, text, or a function of its path."""

    def write(folder):
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if callable(content):
                content(folder / name)
            else:
                (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)

    return write


def _single(family, read, files):
    return {
        name: Specimen(family, _writer({name: content}), lambda folder, name=name: read(folder / name))
        for name, content in files.items()
    }


def _read_cloud(path):
    assert np.isfinite(bitloc.read_scan(path).points).all()
    _inspect(path)


def _read_in_blocks(path):
    with open_cloud(path, MAX_MAP_POINTS) as stored:
        assert sum(len(next(iter(fields.values()))) for fields in stored.blocks(7)) == stored.points


def _inspect(path):
    json.dumps(bitloc.inspect(path).facts, allow_nan=False)


def _read_drive(path):
    drive = bitloc.open_drive(path)
    assert np.isfinite(drive.stamps).all() and all(np.isfinite(scan.points).all() for scan in drive)
    return drive


def _read_bag(path):
    drive = _read_drive(path)
    drive_poses(drive, "/wheels")
    drive_poses(drive, "odom")
    assert np.isfinite(read_imu_samples("/imu", drive)).all()
    _inspect(path)


def _read_data_set(folder):
    drive_poses(_read_drive(folder), folder)
    _inspect(folder)


def _read_trajectory(path):
    _inspect(path)
    bitloc.evaluate(bitloc.Trajectory(STAMPS, POSES), path)


def _read_config(path):
    _settings(_arguments(["localize", "site", "drive", "-o", "run", "--config", str(path)]))


def _read_run(folder):
    _inspect(folder)
    json.dumps(page._data(run_page(Run(folder), bitloc.Trajectory(STAMPS, POSES))), allow_nan=False)
    bitloc.export_run(folder, folder.parent / "export.mcap")


def _pcd(encoding, body):
    header = "VERSION 0.7\nFIELDS x y z intensity time\nSIZE 4 4 4 4 4\nTYPE F F F F F\nCOUNT 1 1 1 1 1\nWIDTH 40\n"
    return f"{header}HEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 40\nDATA {encoding}\n".encode() + body


def _packed():
    packed = lzf.compress(ROWS.T.tobytes(), 2 * ROWS.nbytes)
    return struct.pack("<II", len(packed), ROWS.nbytes) + packed


def _ply(encoding, body):
    fields = "".join(f"property float {name}\n" for name in ("x", "y", "z", "intensity", "time"))
    camera = "element camera 1\nproperty int id\n"
    return f"ply\nformat {encoding} 1.0\n{camera}element vertex 40\n{fields}end_header\n".encode() + body


def _cloud(path):
    write_cloud(path, bitloc.Scan(POINTS, SHINE))


def _las_14(path):
    points = laspy.create(point_format=6, file_version="1.4")
    points.add_extra_dim(laspy.ExtraBytesParams("ring", "u2"))
    points.x, points.y, points.z, points.gps_time = *POINTS.T, TIMES
    points.write(path)


def _image(rows, columns):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (rows, columns), np.uint8)).save


def _bag(path):
    records = [("/tf_static", tf(0, "base_link", child, POSES[1])) for child in ("lidar", "imu")]
    for stamp, pose in zip(STAMPS, POSES, strict=True):
        scan = livox(POINTS, stamp, TIMES, SHINE) if "livox" in path.name else cloud(POINTS, stamp, times=TIMES, rows=2)
        records += [("/points", scan), ("/imu", imu(stamp)), ("/wheels", odometry(stamp, pose))]
        records += [("/tf", tf(stamp, "odom", "base_link", pose))]
    write_bag(path, records, chunk=4000)


def _run(folder):
    write_run(folder, ["searching", "tracking", "degraded", "coasting"], start=EPOCH)
    Plan.of_points([(POINTS, SHINE > 9)], np.eye(3)[2], 10.0).save(folder)


def _scans(pattern, names=MICROSECONDS, rows=ROWS[:, :4]):
    return {pattern.format(name): rows.tobytes() for name in names}


def _nuscenes():
    scans = _scans("samples/LIDAR_TOP/log__LIDAR_TOP__{}.pcd.bin", rows=ROWS)
    placed = [{"token": "a", "rotation": [1, 0, 0, 0], "translation": [1.5, 2, 3]}]
    tokens = dict.fromkeys(("sample_token", "ego_pose_token", "calibrated_sensor_token"), "a")
    tables = {
        "scene": [{"token": "a", "name": "scene-1"}],
        "sample": [{"token": "a", "scene_token": "a"}],
        "sample_data": [{"filename": f, "timestamp": t, **tokens} for f, t in zip(scans, MICROSECONDS, strict=True)],
        "ego_pose": placed,
        "calibrated_sensor": placed,
    }
    return scans | {f"v1.0-mini/{name}.json": json.dumps(rows) for name, rows in tables.items()}


_TUM = "# stamp x y z qx qy qz qw\n" + _text(STAMPS, SEVENS)
_DATA_SETS = {
    "folder": _scans("scans/{}.bin", range(4)) | {"times.txt": _text(STAMPS), "poses.tum": _TUM},
    "KITTI": _scans("velodyne/{}.bin", range(4))
    | {"times.txt": _text(STAMPS), "calib.txt": "Tr: 0 -1 0 0 0 0 -1 0 1 0 0 0.3\n", "poses.txt": _text(MATRICES)},
    "KITTI raw": _scans("velodyne_points/data/{}.bin", range(2))
    | {"velodyne_points/timestamps.txt": "2023-11-14 22:13:20.0\n2023-11-14 22:13:20.1\n", "poses.tum": _TUM},
    "NCLT": _scans("velodyne_sync/{}.bin") | {"groundtruth.csv": _text(MICROSECONDS, SIXES, between=",")},
    "MulRan": _scans("Ouster/{}000.bin") | {"global_pose.csv": _text(1e9 * STAMPS, MATRICES, between=",")},
    "Oxford": _scans("velodyne_left/{}.bin", rows=ROWS[:, :4].T)
    | {
        "gps/ins.csv": "timestamp,northing,easting,down,roll,pitch,yaw,utm_zone,velocity_north\n"
        + _text(MICROSECONDS, SIXES, SIXES[:, :2], between=",")
    },
    "nuScenes": _nuscenes(),
}
_TILES = {"pointcloud_map_metadata.yaml": "x_resolution: 20\na.pcd: [0, 0]\nb.pcd: [20, 0]\n", "a.pcd": _cloud}
_CONFIG = (
    'topic = "/points"\nimu = "imu.csv"\nseed = 3\n[localize]\ninitial-pose = [1, 2.5, 0, 90]\ndeskewed = true\n'
    "[settings]\ncoasting_limit = 5\ngyro_noise = 0.1\nR_imu_lidar = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]\n"
)
_IMU = "stamp,gx,gy,gz,ax,ay,az\n" + _text(STAMPS, SIXES + np.eye(6)[5] * 9.8, between=",")

SPECIMENS = {
    **_single("PCD", _read_cloud, {
        "ascii.pcd": _pcd("ascii", _text(ROWS).encode()), "binary.pcd": _pcd("binary", ROWS.tobytes()),
        "packed.pcd": _pcd("binary_compressed", _packed()),
    }),
    **_single("PCD", _read_in_blocks, {"packed map.pcd": _pcd("binary_compressed", _packed())}),
    **_single("PLY", _read_cloud, {
        "ascii.ply": _ply("ascii", b"1\n" + _text(ROWS).encode()),
        "binary.ply": _ply("binary_little_endian", bytes(4) + ROWS.tobytes()),
    }),
    **_single("LAS, LAZ", _read_cloud, {"1.2.las": _cloud, "1.2.laz": _cloud, "1.4.las": _las_14, "1.4.laz": _las_14}),
    **_single("Raw scans", _read_cloud, {
        "fours.bin": ROWS[:, :4].tobytes(), "fives.bin": ROWS.tobytes(), "oxford.png": _image(106, 4),
    }),
    **_single("ROS 1 bags", _read_bag, dict.fromkeys(("a.bag", "lz4.bag", "bz2.bag", "livox.bag"), _bag)),
    **_single("MCAP", _read_bag, dict.fromkeys(
        ("a.mcap", "zstd.mcap", "lz4_unindexed.mcap", "unchunked.mcap", "unchunked_livox.mcap", "mcap_file"), _bag
    )),
    **_single("sqlite3 bags", _read_bag, dict.fromkeys(("sqlite3", "sqlite3_message"), _bag)),
    **_single("Trajectories", _read_trajectory, {
        "poses.tum": _TUM, "matrices.txt": _text(MATRICES),
        "angles.csv": "time,x,y,z,roll,pitch,yaw\n" + _text(STAMPS, SIXES, between=","),
    }),
    **_single("IMU logs, hints", _inspect, {"imu.csv": _IMU}),
    **_single("IMU logs, hints", read_hints, {"gnss.csv": "stamp,x,y,radius\n" + _text(STAMPS, SIXES[:, :3] + 1)}),
    **_single("Matrices", read_pose, {
        "pose.txt": _text(POSES[1]), "pose.json": json.dumps({"T_target_source": POSES[1].tolist()}),
    }),
    **_single("Matrices", read_covariance, {"covariance.txt": _text(np.eye(6))}),
    **_single("Images", lambda path: is_image(path) and read_image(path), {
        f"image.{suffix}": _image(32, 32) for suffix in ("png", "jpg", "tif", "bmp", "webp", "gif", "pgm")
    }),
    **{name: Specimen("Data sets", _writer(files), _read_data_set) for name, files in _DATA_SETS.items()},
    "Autoware": Specimen("Data sets", _writer(_TILES), lambda folder: list(open_map(folder).chunks())),
    **_single("Settings", _read_config, {"robot.toml": _CONFIG}),
    **_single("Settings", bitloc.Settings().calibrated, {"imu.json": json.dumps({
        "healthy": True, "problems": [], "R_imu_lidar": np.eye(3).tolist(), "time_offset_s": 0.01,
        "gyro_bias": [0, 0, 0.01],
    })}),
    "run": Specimen("Runs", _run, _read_run),
}  # fmt: skip
