import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bitloc import BitlocError, BitlocWarning, read_trajectory, write_trajectory
from bitloc.io.imu import read_hints, read_imu
from bitloc.io.tables import read_stamps

CLEAN = "1700000000.5 500000.125 4000000.25 -3.5 0 0 0.6 0.8\n1700000001.5 500001.125 4000000.25 -3.5 0 0.6 0 0.8\n"
WXYZ = CLEAN.replace("0 0 0.6 0.8", "0.8 0 0 0.6").replace("0 0.6 0 0.8", "0.8 0 0.6 0")
ROS_NAMES = [f"position.{axis}" for axis in "xyz"] + [f"orientation.{axis}" for axis in "xyzw"]
SAME = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", " \r\n\r\n"),
    "comments": "# drive 3\n# timestamp tx ty tz qx qy qz qw\n" + CLEAN,
    "csv": "Drive of 2 January\nstamp,x,y,z,qx,qy,qz,qw\n" + CLEAN.replace(" ", ","),
    "another word for the stamp": "clock x y z qx qy qz qw\n" + CLEAN,
    "tabs": CLEAN.replace(" ", "\t"),
    "decimal commas": CLEAN.replace(".", ",").replace(" ", ";"),
    "quoted decimal commas": re.sub(r"\S+\.\d+", r'"\g<0>"', CLEAN).replace(" ", ",").replace(".", ","),
    "quoted thousands": CLEAN.replace(" ", ",").replace("4000000.25", '"4,000,000.25"'),
    "index": "".join(f"{n} {line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "nanoseconds": CLEAN.replace("0.5 5", "0500000000 5").replace("1.5 5", "1500000000 5"),
    "wxyz": "t x y z qw qx qy qz\n" + WXYZ,
    "wxyz with an unnamed index": ",t,x,y,z,qw,qx,qy,qz\n"
    + "".join(f"{n} {x}\n" for n, x in enumerate(WXYZ.splitlines())),
    "a column of notes": "stamp x y z qx qy qz qw note\n" + CLEAN.replace("\n", " checked\n"),
    "euroc": "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []\n" + WXYZ,
    "rostopic": "%time,field.header.stamp,"
    + ",".join(f"field.pose.{name}" for name in ROS_NAMES)
    + "\n"
    + "".join(f"1800000000000000000 {line}\n" for line in CLEAN.splitlines()),
    "seconds and nanoseconds": "sec,nsec,x,y,z,qx,qy,qz,qw\n" + CLEAN.replace(".5 5", " 500000000 5"),
    "angles": "time,x,y,z,roll (deg),pitch (deg),yaw (deg)\n"
    + CLEAN.replace("0 0 0.6 0.8", "0 0 73.73979529").replace("0 0.6 0 0.8", "0 73.73979529 0"),
    "matrices": "1700000000.5 0.28 -0.96 0 500000.125 0.96 0.28 0 4000000.25 0 0 1 -3.5\n"
    "1700000001.5 0.28 0 0.96 500001.125 0 1 0 4000000.25 -0.96 0 0.28 -3.5\n",
    "shuffled and repeated": CLEAN.splitlines()[1] + "\n" + CLEAN,
}


@pytest.mark.filterwarnings("ignore:.*w x y z")
@pytest.mark.parametrize("form", SAME)
def test_case_24_pose_files_read_the_same_however_they_were_saved(tmp_path, form):
    (tmp_path / "poses.txt").write_bytes(SAME[form].encode())
    trajectory = read_trajectory(tmp_path / "poses.txt")
    assert np.allclose(trajectory.stamps, [1700000000.5, 1700000001.5], rtol=0, atol=1e-6)
    assert trajectory.poses[:, :3, 3].tolist() == [[500000.125, 4000000.25, -3.5], [500001.125, 4000000.25, -3.5]]
    assert np.allclose(
        trajectory.poses[:, :3, :3], Rotation.from_quat([[0, 0, 0.6, 0.8], [0, 0.6, 0, 0.8]]).as_matrix()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no poses"),
        (CLEAN.replace(" -3.5", ""), "line 1: found 7 columns"),
        (CLEAN.replace("1700000000.5", "#N/A"), "line 1: '#N/A'"),
        (CLEAN + "1 2 3\n", "line 3: found 3 columns"),
        (CLEAN.replace("-3.5", "nan"), "line 1: 'nan'"),
        (CLEAN.replace("0.6 0 0.8", "0 0 0"), "line 2: the quaternion"),
        ("1 2 3 4 5 6 7 8 9 10 11\n", "found 11 columns"),
        (CLEAN.replace("1700000001.5", "1700000000.5"), "line 2: the same stamp as line 1"),
    ],
)
def test_case_24_and_case_26_a_bad_pose_file_says_where_and_why(tmp_path, text, message):
    (tmp_path / "poses.txt").write_text(text)
    with pytest.raises(BitlocError, match=message):
        read_trajectory(tmp_path / "poses.txt")


def test_case_28_writing_keeps_every_digit_that_matters(tmp_path):
    (tmp_path / "a.tum").write_text(CLEAN)
    first = read_trajectory(tmp_path / "a.tum")
    write_trajectory(tmp_path / "b.tum", first)
    second = read_trajectory(tmp_path / "b.tum")
    assert np.array_equal(first.stamps, second.stamps) and np.allclose(first.poses, second.poses, rtol=0, atol=1e-8)


@pytest.mark.parametrize("form", ["wxyz", "euroc"])
def test_case_25_an_order_other_than_tums_is_reported(tmp_path, form):
    (tmp_path / "poses.csv").write_text(SAME[form])
    with pytest.warns(BitlocWarning, match="quaternions in the order w x y z, as its header says"):
        assert read_trajectory(tmp_path / "poses.csv").poses[0, 2, 2] == pytest.approx(1)


def test_case_26_a_rounded_quaternion_is_normalized(tmp_path):
    (tmp_path / "poses.txt").write_text("0.5 1 2 3 0 0 0.71 0.71\n")
    assert np.allclose(read_trajectory(tmp_path / "poses.txt").poses[0, :3, :3], [[0, -1, 0], [1, 0, 0], [0, 0, 1]])


def test_angles_beyond_a_turn_are_taken_as_degrees(tmp_path):
    (tmp_path / "poses.csv").write_text("t,x,y,z,roll,pitch,yaw\n0.5,1,2,3,0,0,90\n")
    with pytest.warns(BitlocWarning, match="taken as degrees"):
        assert read_trajectory(tmp_path / "poses.csv").poses[0, 1, 0] == pytest.approx(1)


@pytest.mark.parametrize("text", ["\ufeff5.5\r\n7.25\r\n", "stamp\n5,5\n7,25\n", ",stamp\n0,5.5\n1,7.25\n"])
def test_case_24_stamps_read_the_same_however_they_were_saved(tmp_path, text):
    (tmp_path / "times.txt").write_bytes(text.encode())
    assert read_stamps(tmp_path / "times.txt").tolist() == [5.5, 7.25]


def test_hints_in_latitude_and_longitude_are_refused(tmp_path):
    (tmp_path / "gnss.csv").write_text("stamp,latitude,longitude,radius\n0.5,51.7,-1.2,5\n")
    with pytest.raises(BitlocError, match="latitudes and longitudes"):
        read_hints(tmp_path / "gnss.csv")


def test_case_30_only_the_unit_of_the_angles_or_rates_themselves_counts(tmp_path):
    (tmp_path / "poses.csv").write_text("t,x,y,z,roll,pitch,yaw,latitude (deg)\n0.5,1,2,3,0,0,1.5,51\n")
    assert read_trajectory(tmp_path / "poses.csv").poses[0, 1, 0] == pytest.approx(np.sin(1.5))
    (tmp_path / "imu.csv").write_text("t,gx,gy,gz,ax,ay,az,temperature (°C)\n0.5,0,0,2,0,0,9.8,21\n", "utf-8")
    assert read_imu(tmp_path / "imu.csv")[0, 3] == 2
    (tmp_path / "imu.csv").write_text("t,gx,gy,gz [deg/s],ax,ay,az\n0.5,0,0,2,0,0,9.8\n")
    with pytest.warns(BitlocWarning, match="deg/s"):
        assert read_imu(tmp_path / "imu.csv")[0, 3] == pytest.approx(np.radians(2))
