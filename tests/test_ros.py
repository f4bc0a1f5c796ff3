"""The node on a real rclpy, with a second process as the robot. tests/test_relay.py has what needs no ROS."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import yaml

from bitloc.cli.main import _parser, main
from tests import ros_rig
from tests.tools import lacking


@pytest.fixture
def ros(tmp_path):
    if not ros_rig.has_ros():
        lacking("needs ROS 2: source its setup.bash, or set BITLOC_ROS_PYTHON to a Python that has rclpy and bitloc")
    return lambda module, *arguments: ros_rig.run(f"tests.ros_rig.{module}", *arguments, logs=tmp_path, timeout=900)


def check(result):
    assert result.returncode == 0 and "ran to its end" in result.stdout, result.stdout
    assert "Traceback" not in result.stdout, result.stdout
    assert "Compiling" not in result.stdout.partition("Ready.")[2], result.stdout


def test_a_drive_with_wheels_and_an_imu(ros, town):
    check(ros("scenarios", "with_aids", town / "site"))


def test_livox_scans_and_an_initial_pose(ros, site, tmp_path):
    replace(site, finder=replace(site.finder, proposer=None)).save(tmp_path / "site")
    check(ros("scenarios", "livox_and_an_initial_pose", tmp_path / "site"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--ros-args -p aid_wait:=soon", "aid_wait must be a number of seconds"),
        ("--ros-args --nonsense", "ROS refused"),
        ("--imu imu.csv", "is not a topic's name"),
        ("--calibration nowhere.json", "nowhere.json"),
    ],
)
def test_a_wrong_parameter_is_explained(ros, town, arguments, words):
    result = ros("node", town / "site", *arguments.split())
    assert result.returncode == 1 and words in result.stdout and "Traceback" not in result.stdout, result.stdout


def test_without_ros_one_line_says_how_to_get_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "rclpy", None)
    assert main(["ros", "site"]) == 1
    said = capsys.readouterr().err
    assert said.count("\n") == 1 and "setup.bash" in said


def test_the_launch_file_gives_a_command_that_parses_and_a_view_of_the_nodes_topics(monkeypatch, capsys):
    assert main(["ros", "--share"]) == 0
    share, launch = Path(capsys.readouterr().out.strip()), MagicMock(Node=dict)
    for name in ("launch", "launch.actions", "launch_ros.actions"):
        monkeypatch.setitem(sys.modules, name, launch)
    file = runpy.run_path(str(share / "bitloc.launch.py"))
    given = {name: default for name, (default, _) in file["ARGUMENTS"].items()}
    node, rviz = file["nodes"](
        MagicMock(launch_configurations=given | {"site": "my site", "imu": "/imu", "rviz": "True"})
    )
    args = _parser().parse_args(node["arguments"])
    assert (args.command, args.site, args.imu, args.topic) == ("ros", "my site", "/imu", None)
    view = yaml.safe_load(Path(rviz["arguments"][1]).read_text())["Visualization Manager"]
    topics = {each["Topic"]["Value"]: each["Topic"] for each in view["Displays"] + view["Tools"] if "Topic" in each}
    assert {"/bitloc/pose", "/initialpose"} < set(topics)
    assert topics["/bitloc/map"]["Durability Policy"] == "Transient Local"
