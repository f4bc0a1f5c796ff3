"""Timing a process that is held to so many cores."""

import json
import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

import numpy as np

# Started afresh, so that a child's peak memory does not begin at this process's. It prints that, and the seconds.
_WATCH = """
import os, resource, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
start = time.perf_counter()
subprocess.run(sys.argv[2:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000)
"""


class Timing(NamedTuple):
    seconds: np.ndarray
    peak_mb: float

    def __str__(self):
        """The mean, and the 99th percentile if there were several."""
        mean, tail = 1e3 * self.seconds.mean(), 1e3 * np.percentile(self.seconds, 99)
        return _figure(mean) + (f" / {_figure(tail)}" if len(self.seconds) > 1 else "")


def _figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _run(cores, arguments, environment=None):
    with tempfile.TemporaryFile("w+") as errors:
        watched = [sys.executable, "-c", _WATCH, str(cores), sys.executable, *map(str, arguments)]
        done = subprocess.run(watched, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment, check=False)
        errors.seek(0)
        if done.returncode:
            sys.exit(errors.read())
    *printed, last = done.stdout.splitlines()
    return printed, *map(float, last.split())


def calls(job, folder, cores):
    """Of each of a job's calls."""
    printed, _, peak_mb = _run(cores, ["-m", "benchmarks.features.jobs", job, folder])
    return Timing(np.array(json.loads(printed[-1])), peak_mb)


def process(arguments, cores, **environment):
    """Of `python ARGUMENTS`, from start to end. A quick one is run three times."""
    runs = [_run(cores, arguments, os.environ | environment)[1:]]
    runs += [_run(cores, arguments, os.environ | environment)[1:] for _ in range(2 * (runs[0][0] < 2))]
    return Timing(np.array(runs)[:, 0], np.max(runs, axis=0)[1])
