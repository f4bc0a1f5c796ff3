import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bitloc import BitlocError, read_trajectory, write_trajectory

CLEAN = "1700000000.5 500000.125 4000000.25 -3.5 0 0 0.6 0.8\n1700000001.5 500001.125 4000000.25 -3.5 0 0.6 0 0.8\n"
WXYZ = CLEAN.replace("0 0 0.6 0.8", "0.8 0 0 0.6").replace("0 0.6 0 0.8", "0.8 0 0.6 0")
SAME = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", " \r\n\r\n"),
    "comments": "# drive 3\n# timestamp tx ty tz qx qy qz qw\n" + CLEAN,
    "csv": "Drive of 2 January\nstamp,x,y,z,qx,qy,qz,qw\n" + CLEAN.replace(" ", ","),
    "tabs": CLEAN.replace(" ", "\t"),
    "decimal commas": CLEAN.replace(".", ",").replace(" ", ";"),
    "index": "".join(f"{n} {line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "nanoseconds": CLEAN.replace("0.5 5", "0500000000 5").replace("1.5 5", "1500000000 5"),
    "wxyz": "t x y z qw qx qy qz\n" + WXYZ,
    "wxyz with an unnamed index": ",t,x,y,z,qw,qx,qy,qz\n"
    + "".join(f"{n} {x}\n" for n, x in enumerate(WXYZ.splitlines())),
    "a column of notes": "stamp x y z qx qy qz qw note\n" + CLEAN.replace("\n", " checked\n"),
    "euroc": "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []\n" + WXYZ,
    "shuffled and repeated": CLEAN.splitlines()[1] + "\n" + CLEAN,
}


@pytest.mark.parametrize("form", SAME)
def test_pose_files_read_the_same_however_they_were_saved(tmp_path, form):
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
        (CLEAN.replace("1700000000.5", "#N/A"), "line 1: '#N/A'"),
        (CLEAN + "1 2 3\n", "line 3: found 3 columns"),
        (CLEAN.replace("-3.5", "nan"), "line 1: 'nan'"),
        (CLEAN.replace("0.6 0 0.8", "0 0 0"), "line 2: the quaternion"),
        ("1 2 3 4 5 6 7 8 9 10 11\n", "found 11 columns"),
        (CLEAN.replace("1700000001.5", "1700000000.5"), "line 2: the same stamp as line 1"),
    ],
)
def test_a_bad_pose_file_says_where_and_why(tmp_path, text, message):
    (tmp_path / "poses.txt").write_text(text)
    with pytest.raises(BitlocError, match=message):
        read_trajectory(tmp_path / "poses.txt")


def test_writing_keeps_every_digit_that_matters(tmp_path):
    (tmp_path / "a.tum").write_text(CLEAN)
    first = read_trajectory(tmp_path / "a.tum")
    write_trajectory(tmp_path / "b.tum", first)
    second = read_trajectory(tmp_path / "b.tum")
    assert np.array_equal(first.stamps, second.stamps) and np.allclose(first.poses, second.poses, rtol=0, atol=1e-8)
