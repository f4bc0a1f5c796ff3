"""Each trial runs in a child process, under caps on its processor time and its memory. It needs Linux."""

import multiprocessing
import resource
import shutil
import signal
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path
from random import Random

import bitloc
from tests.fuzz.mutations import mutated
from tests.fuzz.sites import read_site, reseal
from tests.fuzz.specimens import SPECIMENS

READ, REFUSED = "read", "refused"
"""Any other outcome describes a fault."""
_MOST_SECONDS = 30  # a field of another type compiles a kernel anew
_MOST_BYTES = 1 << 30


class Fuzzer:
    """A trial's damage follows from its name and seed alone."""

    def __init__(self, scratch):
        self._scratch, self._child = scratch, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._child:
            self._child.shutdown()

    def file(self, name, seed):
        return self._outcome(_try_file, self._scratch / name, name, seed)

    def site(self, source, drive, seed, resealed):
        """Load it, and locate the first scan of a simulated drive through it."""
        return self._outcome(_try_site, self._scratch / "damaged site", source, drive, seed, resealed)

    def _outcome(self, *call):
        self._child = self._child or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._child.submit(*call).result()
        except BrokenProcessPool:
            self._child = None
            return "it crashed, or ran out of time"


def _try_file(folder, name, seed):
    rng = Random(f"{name} {seed}")
    file = rng.choice(_specimen_files(folder, name))
    whole = file.read_bytes()
    file.write_bytes(mutated(whole, rng))
    outcome = _capped(SPECIMENS[name].read, folder)
    file.write_bytes(whole)
    return outcome


@cache
def _specimen_files(folder, name):
    """Reading it whole first shows that it is valid, and compiles its kernels."""
    warnings.simplefilter("ignore")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    SPECIMENS[name].write(folder)
    SPECIMENS[name].read(folder)
    return sorted(filter(Path.is_file, folder.rglob("*")))


def _try_site(folder, source, drive, seed, resealed):
    rng, query = Random(seed), _query(source, drive)
    shutil.rmtree(folder, ignore_errors=True)
    if resealed:
        reseal(source, folder, rng)
    else:
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns(".*", "*.html", "*.csv"))
        file = rng.choice(sorted(folder.iterdir()))
        file.write_bytes(mutated(file.read_bytes(), rng))
    return _capped(read_site, folder, *query)


@cache
def _query(source, drive):
    warnings.simplefilter("ignore")
    query = bitloc.open_drive(drive)[0], bitloc.read_trajectory(drive / "poses.tum").poses[0, :3, 3]
    read_site(source, *query)
    return query


def _capped(read, *arguments):
    usual = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + _MOST_BYTES, usual[1]))
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)  # its signal ends the process, even inside a kernel
    try:
        read(*arguments)
    except bitloc.BitlocError:
        return REFUSED
    except BaseException as error:  # which a panic in a Rust library is
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if frame.filename.startswith(bitloc.__path__[0])] or frames
        return f"{type(error).__name__} at {Path(ours[-1].filename).name}:{ours[-1].lineno}: {str(error)[:100]}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, usual)
    return READ
