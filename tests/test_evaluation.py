import json

import numpy as np
import pytest

from bitloc import BitlocError, Trajectory, evaluate
from bitloc.geometry.poses import make_pose, yaw_rotation


def line(stamps, sideways=0.0, yaw_deg=0.0):
    stamps = np.asarray(stamps, float)
    positions = np.column_stack([stamps, sideways + 0 * stamps, 0 * stamps])
    return Trajectory(stamps, make_pose(yaw_rotation(np.radians(yaw_deg) + 0 * stamps), positions))


def run_folder(folder, rows, stamps_assumed=False):
    (folder / "scans.csv").write_text("index,stamp,state,x,y,z,qx,qy,qz,qw\n" + "".join(f"{row}\n" for row in rows))
    (folder / "run.json").write_text(json.dumps({"format": "bitloc-run", "stamps_assumed": stamps_assumed}))
    return folder


def test_errors_and_shares():
    result = evaluate(
        line([1.05, 2, 3, 4, 99], np.array([0.1, 0.2, 1, 3, 0]), np.array([0, 6, 0, 0, 0])), line(np.arange(0, 5, 0.1))
    )
    assert (result.scans, result.unpaired, result.right, result.wrong, result.right_share) == (4, 1, 1, 1, 0.25)
    assert (result.position_m.mean, result.position_m.median, result.position_m.worst) == pytest.approx((1.075, 0.6, 3))
    assert result.angle_deg.worst == pytest.approx(6)


def test_a_scan_without_a_pose_is_not_right(tmp_path):
    result = evaluate(run_folder(tmp_path, ["0,1,tracking,1,0,0,0,0,0,1", "1,2,searching,,,,,,,"]), line([1, 2]))
    assert (result.scans, result.localized, result.right_share, result.wrong) == (2, 1, 0.5, 0)
    nothing = evaluate(run_folder(tmp_path, ["0,1,searching,,,,,,,"]), line([1, 2]))
    assert nothing.right_share == 0 and nothing.position_m is None and "No pose 1" in str(nothing)


@pytest.mark.parametrize("stamps", [1e9 + np.arange(9), np.arange(9) + 0.4])
def test_clocks_that_do_not_match_are_refused(stamps):
    with pytest.raises(BitlocError, match="clocks do not match"):
        evaluate(line(stamps), line(np.arange(9)))


def test_assumed_stamps_are_never_interpolated(tmp_path):
    run = run_folder(tmp_path, [f"{n},{n / 10},searching,,,,,,," for n in range(9)], stamps_assumed=True)
    assert evaluate(run, line(np.arange(9) / 10)).scans == 9
    with pytest.raises(BitlocError, match=r"times\.txt"):
        evaluate(run, line(np.arange(9) / 5))
