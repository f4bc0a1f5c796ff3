"""Runs, as other tools read them."""

import json
import os
import subprocess
import zipfile

import numpy as np
import pytest
import yaml
from mcap.reader import make_reader
from rosbags.highlevel import AnyReader

import bitloc
from bitloc.cli.main import main
from bitloc.io.bags.clouds import scan_from_point_cloud
from bitloc.report.run_files import Run
from tests.live import matrix
from tests.runs import write_run
from tests.tools import program


@pytest.fixture(scope="module")
def run(town, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "run"
    assert (
        main(
            ["localize", str(town / "site"), str(town / "query"), "-o", str(folder), "--mcap", str(folder / "run.mcap")]
        )
        == 0
    )
    return folder


def test_evo_measures_the_errors_that_evaluate_does(town, run, tmp_path):
    command = [
        program("evo_ape"),
        "tum",
        town / "query/poses.tum",
        run / "poses.tum",
        "--save_results",
        tmp_path / "ape.zip",
    ]
    subprocess.run(command, check=True, env=os.environ | {"HOME": str(tmp_path), "MPLBACKEND": "Agg"})
    theirs = json.loads(zipfile.ZipFile(tmp_path / "ape.zip").read("stats.json"))
    ours = bitloc.evaluate(run, town / "query/poses.tum").position_m
    assert (theirs["mean"], theirs["median"], theirs["max"]) == pytest.approx(
        (ours.mean, ours.median, ours.worst), abs=1e-5
    )


def test_the_mcap_holds_the_map_the_poses_and_tf_by_its_own_definitions(site, run):
    saved, heard = Run(run), {}
    with AnyReader([run / "run.mcap"]) as reader:
        for connection, _, raw in reader.messages():
            heard.setdefault(connection.topic, []).append(reader.deserialize(raw, connection.msgtype))
    assert np.allclose(scan_from_point_cloud(heard["/bitloc/map"][0]).points, site.points(), atol=1e-3)
    assert [state.data for state in heard["/bitloc/state"]] == list(saved.words("state"))
    assert np.allclose([matrix(each.pose) for each in heard["/bitloc/path"][0].poses], saved.poses[saved.found])
    covariances = np.array([each.pose.covariance.reshape(6, 6) for each in heard["/bitloc/pose"]])
    deviations = np.sqrt(np.einsum("nii->n", covariances[:, :3, :3]))
    assert np.allclose(deviations, saved.numbers("deviation")[saved.found], atol=1e-3)
    for source in ("/bitloc/pose", "map@lidar"):
        assert bitloc.evaluate(run, f"{run / 'run.mcap'}:{source}").position_m.worst < 1e-5
    with (run / "run.mcap").open("rb") as stream:
        channels = make_reader(stream).get_summary().channels.values()
    offered = {each.topic: yaml.safe_load(each.metadata["offered_qos_profiles"])[0] for each in channels}
    assert (offered["/bitloc/map"]["durability"], offered["/tf"]["durability"]) == (1, 2)


def test_an_export_replaces_only_an_export(town, tmp_path, capsys):
    write_run(tmp_path / "run", ["searching", "searching"])
    (tmp_path / "drive.mcap").write_text("a recording")
    for _ in range(2):
        assert main(["export", str(tmp_path / "run"), "-o", str(tmp_path / "run.mcap")]) == 0
    assert "no map" in capsys.readouterr().out
    for arguments in (
        ["export", tmp_path / "run", "-o", tmp_path / "drive.mcap"],
        ["localize", town / "site", town / "query", "-o", tmp_path / "new", "--mcap", tmp_path / "drive.mcap"],
    ):
        assert main(list(map(str, arguments))) == 1 and "left alone" in capsys.readouterr().err
    assert (tmp_path / "drive.mcap").read_text() == "a recording" and not (tmp_path / "new").exists()
