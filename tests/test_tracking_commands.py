import csv

import numpy as np
import pytest

import bitloc
from bitloc.cli.main import main
from bitloc.geometry.poses import invert, pose_difference
from bitloc.simulation import simulate


def test_the_commands_take_every_aid_and_an_interrupted_run_keeps_its_poses(town, tmp_path, capsys):
    short = simulate("town", 21, day=2, length=300, spacing=4)
    short.save(tmp_path / "drive")
    bitloc.write_trajectory(tmp_path / "wheels.tum", short.odometry())
    np.savetxt(tmp_path / "imu.csv", short.imu(), delimiter=",", header="stamp,gx,gy,gz,ax,ay,az", comments="")
    np.savetxt(
        tmp_path / "gnss.csv",
        np.column_stack([short.stamps, short.trajectory.poses[:, :2, 3] + 5, 0 * short.stamps + 15]),
    )
    aids = [str(tmp_path / "drive"), "--odometry", str(tmp_path / "wheels.tum"), "--imu", str(tmp_path / "imu.csv")]
    hints = ["--gnss", str(tmp_path / "gnss.csv"), "--initial-pose", "70", "70", "0", "0"]
    assert main(["localize", str(town / "site"), *aids, *hints, "-o", str(tmp_path / "run")]) == 0
    assert bitloc.evaluate(tmp_path / "run", tmp_path / "drive/poses.tum").right_share == 1
    assert main(["odometry", *aids, "-o", str(tmp_path / "free")]) == 0
    end, truths = bitloc.read_trajectory(tmp_path / "free/poses.tum").poses[-1], short.trajectory.poses
    assert pose_difference(end, invert(truths[0]) @ truths[-1])[0] < 1.5

    bitloc.write_trajectory(tmp_path / "wheels.tum", bitloc.Trajectory(short.stamps + 1e9, truths))
    capsys.readouterr()
    assert main(["odometry", *aids, "-o", str(tmp_path / "free")]) == 1 and "same clock" in capsys.readouterr().err

    def interrupt(stage, done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bitloc.run_odometry(tmp_path / "drive", tmp_path / "cut", interrupt)
    assert (
        len(list(csv.DictReader((tmp_path / "cut/scans.csv").open())))
        == len(bitloc.read_trajectory(tmp_path / "cut/poses.tum"))
        == 5
    )
