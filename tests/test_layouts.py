"""Data sets' own folders. `test_case_NN` names follow the list of inputs in docs/recordings.md."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

from bitloc import BitlocError, BitlocWarning, Trajectory, evaluate, open_drive, read_scan, read_trajectory
from bitloc.geometry.poses import invert, make_pose, yaw_rotation
from bitloc.io.poses import drive_poses

pytestmark = pytest.mark.filterwarnings("error::bitloc.BitlocWarning")

POINTS, SHINE = np.random.default_rng(0).uniform(-40, 40, (300, 3)).round(2), np.arange(300) % 200
MICROSECONDS = 1_547_000_000_000_000 + 100_000 * np.arange(4)
SIXES = np.array([(2.0 * n, 0.1 * n, 0, 0.02, -0.03, 0.1 * n) for n in range(4)])
T_CAMERA_LIDAR = make_pose(np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]]), (0, -0.08, -0.27))


def posed(x, y, z, roll, pitch, yaw):
    turns = (
        Rotation.from_rotvec(angle * axis).as_matrix()
        for angle, axis in zip((roll, pitch, yaw), np.eye(3), strict=True)
    )
    return make_pose(np.linalg.multi_dot([*turns][::-1]), (x, y, z))


POSES = np.array([posed(*six) for six in SIXES])


def fill(folder, names, values):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        values.tofile(folder / name)
    return folder


def rows(*more, points=POINTS):
    return np.column_stack([points, SHINE[: len(points)], *more]).astype("<f4")


def has_our_scans(drive, stamps=MICROSECONDS / 1e6):
    same = all(np.allclose(scan.points, POINTS, atol=1e-4) and (scan.intensity == SHINE).all() for scan in drive)
    return same and np.allclose(drive.stamps, stamps, rtol=0, atol=1e-6)


@pytest.fixture
def kitti(tmp_path):
    sequence = fill(tmp_path / "sequences/07/velodyne", [f"{n:06d}.bin" for n in range(4)], rows()).parent
    np.savetxt(sequence / "times.txt", np.arange(4) * 0.104, "%e")
    (sequence / "calib.txt").write_text(f"P0: {'0 ' * 12}\nTr: {' '.join(map(str, T_CAMERA_LIDAR[:3].ravel()))}\n")
    (tmp_path / "poses").mkdir()
    np.savetxt(tmp_path / "poses/07.txt", (T_CAMERA_LIDAR @ POSES @ invert(T_CAMERA_LIDAR))[:, :3].reshape(-1, 12))
    return sequence, tmp_path / "poses/07.txt"


def test_case_05_kitti_odometry_is_known_to_be_deskewed(kitti, tmp_path):
    for path in (kitti[0], kitti[0] / "velodyne"):
        assert open_drive(path).deskewed and has_our_scans(open_drive(path), np.arange(4) * 0.104)
    assert not open_drive(fill(tmp_path / "mine/velodyne", ["0.bin"], rows())).deskewed
    with pytest.raises(BitlocError, match=r"such as .*sequences/07"):
        open_drive(tmp_path)


def test_case_23_kitti_camera_poses_are_brought_to_the_lidar(kitti, tmp_path):
    sequence, poses = kitti
    drive, truth = open_drive(sequence), Trajectory(np.arange(4) * 0.104, POSES)
    for trajectory in (read_trajectory(poses), drive_poses(drive, poses), drive_poses(drive, sequence)):
        assert np.allclose(trajectory.poses, POSES) and np.allclose(trajectory.stamps, truth.stamps)
    assert evaluate(truth, poses).right == evaluate(truth, sequence).right == 4
    moved = poses.rename(tmp_path / "elsewhere.txt")
    assert np.allclose(drive_poses(drive, moved).poses, POSES)
    (sequence / "calib.txt").unlink()
    with pytest.raises(BitlocError, match=r"elsewhere\.txt.*camera.*no calib\.txt"):
        drive_poses(drive, moved)


def test_case_23_a_lidars_own_poses_in_kitti_format_are_left_as_they_are(kitti, tmp_path):
    for file in (tmp_path / "mine.txt", kitti[1]):
        np.savetxt(file, POSES[:, :3].reshape(-1, 12))
    assert np.allclose(read_trajectory(tmp_path / "mine.txt").poses, POSES)
    with pytest.warns(BitlocWarning, match="LiDAR's own"):
        assert np.allclose(read_trajectory(kitti[1]).poses, POSES)


def test_case_23_real_kitti_poses_drive_forwards_on_level_ground(data):
    poses = read_trajectory(data / "formats/poses/kitti_00/poses.txt").poses
    travel = (invert(poses[:-1]) @ poses[1:])[:, :3, 3].sum(axis=0)
    assert travel[0] > 0.98 * np.linalg.norm(travel) and (poses[:, 2, 2] > 0.98).all()


def test_case_27_poses_without_stamps_need_one_for_each_scan(kitti, tmp_path):
    np.savetxt(file := tmp_path / "short.txt", np.loadtxt(kitti[1])[:3])
    with pytest.raises(BitlocError, match=r"short\.txt has 3 poses without stamps for 4 scans"):
        drive_poses(open_drive(kitti[0]), file)
    np.savetxt(file, POSES[:, :3].reshape(-1, 12))
    assert evaluate(Trajectory(MICROSECONDS / 1e6, POSES), file).right == 4
    with pytest.raises(BitlocError, match="3 scans and the reference 4 poses"):
        evaluate(Trajectory(np.arange(3), POSES[:3]), file)


def test_kitti_raw_drives_are_stamped_by_their_dates(tmp_path):
    home = fill(tmp_path / "velodyne_points/data", [f"{n:010d}.bin" for n in range(2)], rows()).parent
    (home / "timestamps.txt").write_text("2011-09-26 13:02:25.951199337\n2011-09-26 13:02:26.054281661\n")
    assert has_our_scans(open_drive(tmp_path), [1317042145.951199, 1317042146.054282])


def test_nclt(tmp_path):
    packed = np.column_stack([np.rint((POINTS + 100) / 0.005), SHINE + 256 * 31]).astype("<u2")
    session = fill(tmp_path / "2012-01-08/velodyne_sync", [f"{t}.bin" for t in MICROSECONDS], packed).parent
    lines = [f"{stamp}, {', '.join(map(str, six))}" for stamp, six in zip(MICROSECONDS, SIXES, strict=True)]
    gap = f"{MICROSECONDS[0] + 5}{', nan' * 6}"
    (session / "groundtruth_2012-01-08.csv").write_text("\n".join([gap, lines[0], gap, *lines[1:]]))
    assert has_our_scans(drive := open_drive(session)) and np.allclose(drive_poses(drive, session).poses, POSES)
    assert np.allclose(read_scan(drive.files[0]).points, POINTS)


def test_oxford(tmp_path):
    fill(tmp_path / "velodyne_left", [f"{t}.bin" for t in MICROSECONDS], np.ascontiguousarray(rows().T))
    (tmp_path / "gps").mkdir()
    header = "timestamp,ins_status,latitude,longitude,altitude,northing,easting,down,utm_zone,velocity_north,"
    lines = [header + "velocity_east,velocity_down,roll,pitch,yaw"] + [
        f"{stamp},INS_SOLUTION_GOOD,51.7,-1.2,112,{x + 5735000},{y + 620000},{z},30U,1,2,0,{roll},{pitch},{yaw}"
        for stamp, (x, y, z, roll, pitch, yaw) in zip(MICROSECONDS, SIXES, strict=True)
    ]
    (tmp_path / "gps/ins.csv").write_text("\n".join(lines))
    ins, left = (
        posed(-1.7132, 0.1181, 1.1948, -0.0125, 0.04, 0.005),
        posed(-0.60072, -0.34077, -0.26837, -0.0053948, -0.041998, -3.1337),
    )
    expected = posed(5735000, 620000, 0, 0, 0, 0) @ POSES @ invert(ins) @ left
    assert has_our_scans(drive := open_drive(tmp_path))
    assert np.allclose(drive_poses(drive, tmp_path / "gps/ins.csv").poses, expected, rtol=0, atol=1e-6)


def test_oxford_raw_images(tmp_path):
    ranges = np.full((40, 32), 5000, "<u2")
    ranges[:, 0], azimuths, times = 400, np.arange(40, dtype="<u2") * 900, MICROSECONDS[0] + 1250 * np.arange(40)
    columns = [np.full((40, 32), 7, "u1"), ranges, azimuths[:, None], times.astype("<i8")[:, None]]
    (tmp_path / "velodyne_left").mkdir()
    file = tmp_path / f"velodyne_left/{MICROSECONDS[0]}.png"
    Image.fromarray(np.hstack([part.view("u1") for part in columns]).T.copy()).save(file)
    (scan,) = open_drive(tmp_path)
    level = scan.points.reshape(40, 31, 3)[:, 7]  # the first beam is too near, and the ninth is level
    assert np.allclose(level[[0, 10]], [(0, -10, -0.090805), (10, 0, -0.090805)], atol=0.002)
    assert np.allclose(scan.times[::31], 0.00125 * np.arange(40), atol=1e-6) and (scan.intensity == 7).all()
    file.write_bytes(file.read_bytes()[:-60])
    with pytest.raises(BitlocError, match=file.name):
        read_scan(file)


def test_mulran(tmp_path):
    fill(tmp_path / "sensor_data/Ouster", [f"{t}000.bin" for t in MICROSECONDS], rows())
    lines = (f"{t}000,{','.join(map(str, pose[:3].ravel()))}\n" for t, pose in zip(MICROSECONDS, POSES, strict=True))
    (tmp_path / "global_pose.csv").write_text("".join(lines))
    mount = posed(1.7042, -0.021, 1.8047, *np.radians([0.0001, 0.0003, 179.6654]))
    assert has_our_scans(drive := open_drive(tmp_path)) and np.allclose(
        drive_poses(drive, tmp_path).poses, POSES @ mount
    )


def test_nuscenes(tmp_path):
    mount, stamps = make_pose(yaw_rotation(-1.5), (0.9, 0, 1.8)), [*MICROSECONDS.tolist(), 1_547_000_099_000_000]
    files = [
        f"{'sweeps' if n % 2 else 'samples'}/LIDAR_TOP/n015-2018+0800__LIDAR_TOP__{t}.pcd.bin"
        for n, t in enumerate(stamps)
    ]
    for file in files:
        fill((tmp_path / file).parent, [(tmp_path / file).name], rows(SHINE % 32))
    assert len(open_drive(tmp_path)) == 5

    def placed(token, pose):
        rotation = np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1).tolist()
        return {"token": token, "rotation": rotation, "translation": pose[:3, 3].tolist()}

    tables = {
        "scene": [{"token": token, "name": f"scene-000{token}"} for token in "01"],
        "sample": [{"token": token, "scene_token": token} for token in "01"],
        "ego_pose": [placed(str(n), POSES[n % 4]) for n in range(5)],
        "calibrated_sensor": [placed("top", mount)],
        "sample_data": [
            {
                "filename": file,
                "timestamp": stamps[n],
                "sample_token": str(n // 4),
                "ego_pose_token": str(n),
                "calibrated_sensor_token": "top",
            }
            for n, file in enumerate(files)
        ],
    }
    (tmp_path / "v1.0-mini").mkdir()
    for name, table in tables.items():
        (tmp_path / f"v1.0-mini/{name}.json").write_text(json.dumps(table))
    with pytest.raises(BitlocError, match=r"--topic: scene-0000 \(4 scans\), scene-0001"):
        open_drive(tmp_path)
    assert has_our_scans(drive := open_drive(tmp_path, "scene-0000"))
    assert np.allclose(drive_poses(drive, tmp_path).poses, POSES @ mount)
    assert evaluate(Trajectory(drive.stamps, POSES @ mount), tmp_path).right == 4


@given(st.integers(8, 300), st.sampled_from(["none", "ring", "zeros", "lag"]))
def test_case_19_four_floats_or_five_whatever_the_size(tmp_path, count, fifth):
    more = {"none": [], "ring": [SHINE % 32], "zeros": [0 * SHINE], "lag": [SHINE / 1000]}[fifth]
    rows(*more)[:count].tofile(tmp_path / "a.bin")
    assert np.allclose(read_scan(tmp_path / "a.bin").points, POINTS[:count], atol=1e-4)


@pytest.mark.parametrize("miss", [0, np.nan, np.inf])
def test_case_08_invalid_points_in_a_bin_file_go_with_their_intensities(tmp_path, miss):
    table = np.tile(rows(), (30, 1))
    table[8000, :3] = miss
    table.tofile(tmp_path / "a.bin")
    scan = read_scan(tmp_path / "a.bin")
    assert np.array_equal(np.column_stack([scan.points, scan.intensity]), np.delete(table, 8000, axis=0))


def test_case_19_a_folder_has_one_width_and_says_when_it_is_unsure(tmp_path):
    alike = np.random.default_rng(0).uniform(1, 2, (300, 5)).astype("<f4")
    with pytest.raises(BitlocError, match=r"unsure.*whether a point is 4 floats.* or 5"):
        open_drive(fill(tmp_path / "unsure", ["0.bin", "1.bin"], alike))
    assert [len(scan) for scan in open_drive(fill(tmp_path / "unsure", ["2.bin"], rows(SHINE % 32)))] == [300] * 3
    with pytest.raises(BitlocError, match="4 floats"):
        read_scan(fill(tmp_path, ["xyz.bin"], POINTS[:296].astype("<f4")) / "xyz.bin")


@pytest.mark.parametrize(("more", "size", "expected"), [([], 4020, "4,032"), ([SHINE % 32], 4016, "4,020")])
def test_case_20_a_bin_file_cut_to_the_other_width_is_still_cut(tmp_path, more, size, expected):
    (tmp_path / "a.bin").write_bytes(rows(*more).tobytes()[:size])
    with pytest.raises(BitlocError, match=rf"a\.bin: it is cut short.*{expected}, found {size:,}"):
        read_scan(tmp_path / "a.bin")
