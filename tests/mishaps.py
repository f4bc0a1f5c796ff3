"""Commands that are killed, or run out of disk. Each must leave its output as it was or complete, and run again.

`python -m tests.mishaps killed|starved FOLDER TRIALS` prints how often each output was left in each state. It forks,
so that a trial costs no imports. `starved` mounts a small disk, so needs `unshare --mount`.
"""

import io
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from random import Random
from unittest.mock import patch

import bitloc
from bitloc.cli.main import main
from bitloc.geometry.poses import yaw_of
from bitloc.report.run_files import Run
from bitloc.simulation import SpinningSensor, simulate
from bitloc.site import storage


# The self-check writes nothing, and would take nine tenths of the time. It keeps one view.
@patch("bitloc.mapping.self_check.thread_map", lambda trial, views: [trial(views[0])])
def command(*arguments):
    """Its exit status, and what it wrote to standard error."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as said:
        return main(list(map(str, arguments))), said.getvalue()


class Job:
    """A command less its output, and the folder that it finds there, if any."""

    def __init__(self, scratch, before, *arguments):
        self.before, self.arguments = before, arguments
        self.old = before and self.result(before)
        self.run(self.reset(scratch))
        self.new = self.result(scratch)
        assert self.new != self.old

    def reset(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        return shutil.copytree(self.before, folder) if self.before else folder

    def run(self, folder):
        start = time.monotonic()
        status, said = command(*self.arguments_for(folder))
        self.seconds = time.monotonic() - start
        assert status == 0, said

    def arguments_for(self, folder):
        name, *rest = self.arguments
        return (name, folder, *rest) if name == "update" else (name, *rest, "-o", folder)

    def result(self, folder):
        if self.arguments[0] != "localize":
            return storage.read(folder)[0]
        return Run(folder).stamps.tolist(), (folder / "poses.tum").read_text()

    def survived(self, folder):
        """What the mishap left. The command is then run again."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                left = self.result(folder)
            except bitloc.BitlocError:
                left = None
        if self.before is None and any("unfinished" in str(warning.message) for warning in caught):
            assert self.new[1].startswith(left[1]) and left[1][-1:] in "\n"
            state = "a first run's start"
        else:
            assert left in (self.old, self.new), f"{self.arguments[0]} left neither the old output nor the new"
            state = "new" if left == self.new else "as it was"
        self.run(folder)
        assert (self.arguments[0] == "update" and state == "new") or self.result(folder) == self.new
        assert not {entry.name for entry in folder.glob(".*")} - {".bitloc.lock"}
        return state


def jobs(folder):
    first, second, site, run = (folder / name for name in ("first", "second", "site", "run"))
    for day, drive in enumerate((first, second)):
        simulate("town", 35, day=day, length=20, spacing=3.0 - day / 2, sensor=SpinningSensor(16, 400)).save(drive)
    start = bitloc.read_trajectory(second / "poses.tum").poses[0]
    hint = "--initial-pose", *start[:3, 3], math.degrees(yaw_of(start))
    assert command("build", first, "--poses", first, "--preset", "none", "-o", site)[0] == 0
    assert command("localize", site, first, *hint, "-o", run)[0] == 0
    build, localize = ("build", second, "--poses", second, "--preset", "none"), ("localize", site, second, *hint)
    listed = {
        "first build": (None, *build), "build": (site, *build), "update": (site, "update", second, "--poses", second),
        "first localize": (None, *localize), "localize": (run, *localize),
    }  # fmt: skip
    return {name: Job(folder / "scratch", *given) for name, given in listed.items()}


def killed(job, folder, rng):
    """By SIGKILL or SIGTERM, at any time that the command would have been running."""
    output, number = job.reset(folder / "output"), rng.choice((signal.SIGKILL, signal.SIGTERM))
    if not (child := os.fork()):
        try:
            os._exit(command(*job.arguments_for(output))[0])
        finally:
            os._exit(1)
    time.sleep(rng.uniform(0, 1.2 * job.seconds))
    os.kill(child, number)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -number, 128 + number)
    return job.survived(output)


def starved(job, folder, rng):
    """With anything from no room to 3 MB, which is enough."""
    if not (disk := folder / "disk").exists():
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", disk], check=True)
    output, room = job.reset(disk / "output"), 4096 * (int(750 ** rng.random()) - 1)
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - room))
    status, said = command(*job.arguments_for(output))
    (disk / "ballast").unlink()
    state, last = job.survived(output), said.rstrip().rpartition("\n")[2]
    assert (status, state) == (0, "new") or (status == 1 and str(output) in last and "No space left" in last), said
    return state


if __name__ == "__main__":
    mishap, folder, trials = {"killed": killed, "starved": starved}[sys.argv[1]], Path(sys.argv[2]), int(sys.argv[3])
    rng = Random(0)
    counts = {name: Counter(mishap(job, folder, rng) for _ in range(trials)) for name, job in jobs(folder).items()}
    print(json.dumps(counts))
