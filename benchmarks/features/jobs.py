"""What is timed. A job reads its inputs, and gives a function and the items to call it on.

    python -m benchmarks.features.jobs NAME FOLDER [once]

runs one in a process of its own, with only the imports that it needs, and prints the seconds of each call. With `once`
nothing is warmed up, so that the whole process stands for a peer's command.
"""

import contextlib
import io
import json
import os
import shutil
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np

import bitloc

THREADS = len(os.sched_getaffinity(0))
REPEATS = 5


class Lazy:
    """Scans that are read just before their turn, off the clock, as a robot gets them."""

    def __init__(self, folder, take=lambda drive, n: drive[n], skipped=0):
        self._drive, self._take, self._skipped = bitloc.open_drive(folder), take, skipped

    def __iter__(self):
        return (self._take(self._drive, n) for n in range(len(self._drive) - self._skipped))


def _reading(drive):
    return drive.__getitem__, range(len(drive))


def read_bins(folder):
    return _reading(bitloc.open_drive(folder / "bins"))


def kiss_read_bins(folder):
    from kiss_icp.datasets.generic import GenericDataset

    return _reading(GenericDataset(folder / "bins", None))


def read_bag(folder):
    return _reading(bitloc.open_drive(folder / "ros1.bag"))


def kiss_read_bag(folder):
    from kiss_icp.datasets.rosbag import RosbagDataset

    return _reading(RosbagDataset(folder / "ros1.bag", None))


def inspect(folder):
    return bitloc.inspect, [folder / "ros1.bag"] * REPEATS


def bag_bytes(folder):
    return Path.read_bytes, [folder / "ros1.bag"] * REPEATS


def _pairs(folder):
    guesses = np.load(folder / "guesses.npz")["steps"]
    return Lazy(folder / "straight-drive", lambda drive, n: (drive[n + 1].points, drive[n].points, guesses[n]), 1)


def _registering(name, pairs):
    from benchmarks.registrars import METHODS

    return lambda pair: METHODS[name](*pair, THREADS), pairs


def register(folder):
    return _registering("bitloc", _pairs(folder))


def gicp_register(folder):
    return _registering("small_gicp GICP", _pairs(folder))


def gicp_register_files(folder):
    source, target = (np.fromfile(folder / f"bins/{n:06d}.bin", "<f4").reshape(-1, 4)[:, :3] for n in (1, 0))
    return _registering("small_gicp GICP", [(source, target, np.loadtxt(folder / "guess.txt"))])


def _site(folder):
    return bitloc.Site.load(folder / "site", threads=THREADS)


def _baseline(folder):
    from benchmarks.scan_context import ScanContextGicp

    return ScanContextGicp.load(folder / "baseline.npz", THREADS)


def propose(folder):
    return _site(folder).propose, Lazy(folder / "spread")


def context_propose(folder):
    return _baseline(folder).propose, Lazy(folder / "straight-spread", lambda drive, n: drive[n].points)


def locate(folder):
    return _site(folder).locate, Lazy(folder / "spread")


def context_locate(folder):
    return _baseline(folder).locate, Lazy(folder / "straight-spread", lambda drive, n: drive[n].points)


def track(folder):
    return bitloc.Localizer(_site(folder)).update, Lazy(folder / "drive")


def gicp_track(folder):
    baseline, guesses = _baseline(folder), np.load(folder / "guesses.npz")["on_map"]
    scans = Lazy(folder / "straight-drive", lambda drive, n: (drive[n].points, guesses[n]))
    return lambda given: baseline.track(*given), scans


def odometry(folder):
    return bitloc.Odometry().update, Lazy(folder / "drive")


def kiss_odometry(folder, drive="drive"):
    from benchmarks.registrars import kiss_odometry

    return kiss_odometry(True, THREADS), Lazy(folder / drive)


def build(folder):
    return lambda drive: bitloc.build(drive, drive / "poses.tum", folder / "site"), [folder / "map"]


def update(folder):
    shutil.copytree(folder / "site", folder / "updated", dirs_exist_ok=True)
    return lambda drive: bitloc.update(folder / "updated", drive), [folder / "rebuilt"]


def calibrate(folder):
    return lambda drive: bitloc.calibrate(drive, folder / "imu.csv"), [folder / "waved"] * 2


def kiss_waved(folder):
    def whole_drive(_):
        step, scans = kiss_odometry(folder, "waved")
        return [step(scan) for scan in scans]

    return whole_drive, [None]


def _images(folder):
    from PIL import Image

    return [[np.array(Image.open(folder / f"{name}.png")) for name in ("source", "target")]] * REPEATS


def register_images(folder):
    return lambda pair: bitloc.register_images(*pair), _images(folder)


def dis(folder):
    import cv2

    cv2.setNumThreads(THREADS)
    return lambda pair: cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(*pair, None), _images(folder)


def evaluate(folder):
    return lambda run: bitloc.evaluate(run, folder / "truth.tum"), [folder / "run/poses.tum"] * REPEATS


def evo(folder):
    from evo.core import metrics, sync
    from evo.tools.file_interface import read_tum_trajectory_file

    def errors(run):
        both = sync.associate_trajectories(*map(read_tum_trajectory_file, (folder / "truth.tum", run)))
        for relation in (metrics.PoseRelation.translation_part, metrics.PoseRelation.rotation_angle_deg):
            (ape := metrics.APE(relation)).process_data(both)
            ape.get_all_statistics()

    return errors, [folder / "run/poses.tum"] * (REPEATS if (folder / "truth.tum").stat().st_size < 1e6 else 1)


def report(folder):
    return lambda run: bitloc.write_report(run, folder / "truth.tum"), [folder / "run"] * REPEATS


def report_floor(folder):
    """Parsing the numbers of the run and of the reference."""

    def parse(run):
        return np.loadtxt(run / "poses.tum"), np.loadtxt(folder / "truth.tum")

    return parse, [folder / "run"] * REPEATS


def main(name, folder, once=False):
    job, seconds = globals()[name], []
    with contextlib.redirect_stdout(io.StringIO()):
        if not once and name not in ("build", "update", "kiss_waved"):
            call, items = job(Path(folder))
            for item in islice(items, None if "read" in name else 1):  # files must be in the page cache
                call(item)
            del call
        call, items = job(Path(folder))
        for item in items:
            start = time.perf_counter()
            call(item)
            seconds.append(time.perf_counter() - start)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
