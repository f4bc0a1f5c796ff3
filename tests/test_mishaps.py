"""No site or run is lost when its command is killed, or its disk fills."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import bitloc
from bitloc import BitlocError, BitlocWarning
from bitloc.io.clouds import write_cloud
from bitloc.report.run_files import About, Run
from bitloc.report.run_writer import new_run
from tests import mishaps

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, signals and mounts as Linux does")

_WRITES = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate")
_watchers = []
sys.addaudithook(lambda event, arguments: _watchers and event in _WRITES and _watchers[0](event, arguments))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return mishaps.jobs(tmp_path_factory.mktemp("jobs"))


def every_stage(job, output):
    """A copy of the output from before each change to it, which is what a kill at that moment leaves."""
    copies = {}

    def copy(event, arguments):
        if output.exists() and (event != "open" or arguments[1] not in ("r", None)):
            _watchers.clear()
            sizes = frozenset((path, path.is_file() and path.stat().st_size) for path in output.rglob("*"))
            if sizes not in copies:
                copies[sizes] = shutil.copytree(output, output.with_name(f"stage {len(copies)}"))
            _watchers.append(copy)

    job.reset(output)
    _watchers.append(copy)
    try:
        job.run(output)
    finally:
        _watchers.clear()
    return list(copies.values())


@pytest.mark.parametrize("name", ["build", "update", "first localize", "localize"])
def test_a_kill_before_any_change_to_the_output_leaves_the_old_one_or_the_new(jobs, tmp_path, name):
    states = [jobs[name].survived(stage) for stage in every_stage(jobs[name], tmp_path / "output")]
    assert states[0] == "as it was" and states[-1] == "new" and "as it was" not in states[states.index("new") :]


def tried(mishap, folder, trials, *before):
    done = subprocess.run(
        [*before, sys.executable, "-m", "tests.mishaps", mishap, folder, str(trials)],
        capture_output=True, text=True, check=False, cwd=Path(__file__).parents[1],
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_signal_at_any_moment(tmp_path):
    assert [sum(states.values()) for states in tried("killed", tmp_path, 2).values()] == [2] * 5


def test_a_full_disk(tmp_path):
    private = ["unshare", "--mount", "--map-root-user"]
    probe = [*private, "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip("needs `unshare --mount`, to mount a small disk of its own")
    assert any(states.get("as it was") for states in tried("starved", tmp_path, 3, *private).values())


def test_an_interrupted_run_is_kept_and_says_so_unless_it_was_to_replace_one(jobs, tmp_path):
    def interrupt(stage, done, total):
        if done == 3:
            raise KeyboardInterrupt

    job = jobs["localize"]
    for output in (tmp_path / "first", job.reset(tmp_path / "again")):
        with pytest.raises(KeyboardInterrupt):
            bitloc.run_odometry(job.arguments[2], output, interrupt)
    with pytest.warns(BitlocWarning, match="unfinished: it has 3 of"):
        assert len(Run(tmp_path / "first")) == 3
    assert job.result(output) == job.old and (output / "report.html").exists()


@contextmanager
def files_limited():
    """Writing stops at 2,000 bytes a file, as it would on a full disk."""
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_first_run_that_runs_out_of_room_within_a_line_keeps_whole_lines(tmp_path):
    estimate, about = bitloc.Estimate(bitloc.State.TRACKING, np.eye(4), np.eye(6)), About(scans=99)
    with pytest.raises(BitlocError, match="Cannot write the run"), files_limited(), new_run(tmp_path, about) as run:
        for index in range(99):
            run.add(index, index / 10, estimate, 0.0, "")
    with pytest.warns(BitlocWarning, match="unfinished"):
        assert 5 < len(Run(tmp_path)) <= len(bitloc.read_trajectory(tmp_path / "poses.tum"))


@pytest.mark.parametrize("suffix", [".pcd", ".laz"])
def test_a_cloud_that_runs_out_of_room_leaves_the_earlier_one(tmp_path, suffix):
    write_cloud(path := tmp_path / f"map{suffix}", bitloc.Scan(np.eye(3)))
    with pytest.raises(BitlocError, match="Cannot write"), files_limited():
        write_cloud(path, bitloc.Scan(np.random.default_rng(0).normal(0, 9, (20_000, 3))))
    assert list(tmp_path.iterdir()) == [path] and len(bitloc.read_scan(path)) == 3


def test_a_drive_that_cannot_be_read_costs_no_earlier_run(jobs, tmp_path):
    job = jobs["localize"]
    (tmp_path / "0.pcd").write_text("damaged")
    with pytest.warns(BitlocWarning), pytest.raises(BitlocError, match="None of the scans"):
        bitloc.run_odometry(tmp_path / "0.pcd", job.reset(tmp_path / "run"))
    assert job.result(tmp_path / "run") == job.old
