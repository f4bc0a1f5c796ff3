import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import bitloc
from bitloc import BitlocError
from bitloc.mapping import journal
from bitloc.simulation import SpinningSensor, simulate
from tests.sites import contents

STEPS = 12


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drive")
    simulate("town", 35, length=25, sensor=SpinningSensor(32, 500)).save(folder)
    return folder


@pytest.fixture(scope="module")
def whole(drive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    bitloc.build(drive, output=folder, steps=STEPS)
    return folder


def built(drive, folder, stop_at=None, **options):
    """Each stage's total."""
    totals = {}

    def progress(stage, done, total):
        totals[stage] = total
        if (stage, done) == stop_at:
            raise KeyboardInterrupt

    bitloc.build(drive, output=folder, steps=STEPS, progress=progress, **options)
    return totals


def test_a_build_goes_on_from_each_interruption_to_the_very_same_site(drive, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "CHECKPOINT_EVERY_S", 0.0)
    for stop_at in (("Fusing scans", 3), ("Training", 5)):
        with pytest.raises(KeyboardInterrupt):
            built(drive, tmp_path, stop_at)
    with pytest.raises(BitlocError, match="again to finish it"):
        bitloc.Site.load(tmp_path)
    totals = built(drive, tmp_path)
    assert totals["Training"] == STEPS - 5 and not {"Following the drive", "Fusing scans"} & set(totals)
    assert contents(tmp_path) == contents(whole)


@pytest.mark.skipif(os.name != "posix", reason="kills itself with a POSIX signal")
def test_a_killed_build_resumes_and_does_a_damaged_stage_again(drive, whole, tmp_path):
    program = f"""
import os, signal, bitloc
kill = lambda stage, *_: stage == "Self-check" and os.kill(os.getpid(), signal.SIGKILL)
bitloc.build({str(drive)!r}, output={str(tmp_path)!r}, steps={STEPS}, progress=kill)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -signal.SIGKILL
    (stored,) = tmp_path.glob(".bitloc-work/look-alikes/*.safetensors")
    stored.write_bytes(stored.read_bytes()[:-1])
    assert set(built(drive, tmp_path)) == {"Surveying the sensor", "Finding look-alikes", "Self-check"}
    # Not byte for byte: a process that compiles its kernels and one that finds them cached can differ in the last bits.
    ours, theirs = bitloc.Site.load(tmp_path), bitloc.Site.load(whole)
    assert np.allclose(ours.trajectory.poses, theirs.trajectory.poses, rtol=0, atol=0.02)
    assert len(ours.points()) == pytest.approx(len(theirs.points()), rel=0.02)
    assert len(ours.finder.calibration.poses) == pytest.approx(len(theirs.finder.calibration.poses), abs=1)


def test_only_the_stages_that_an_option_leaves_alone_are_reused(drive, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        built(drive, tmp_path, ("Self-check", 0))
    with pytest.raises(KeyboardInterrupt):
        built(drive, tmp_path, ("Training", 0), seed=1)
    assert "Fusing scans" in built(drive, tmp_path, poses=drive / "poses.tum", preset="none")
