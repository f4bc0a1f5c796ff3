"""Print the speed tables of docs/benchmarks.md."""

import argparse
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding

import bitloc
from benchmarks import network, ros
from benchmarks.features import measure
from benchmarks.features.inputs import SIZES, prepare
from benchmarks.tables import table
from bitloc.simulation import simulate
from tests import ros_rig

CORES = (1, 2)
_FIRST_POSE = """
import sys, bitloc
localizer = bitloc.Localizer(bitloc.Site.load(sys.argv[1]))
assert localizer.update(bitloc.read_scan(sys.argv[2])).T_map_sensor is not None
"""


class Feature(NamedTuple):
    job: str
    given: str
    """Which of the input's descriptions fits."""
    peer: str = ""
    peer_job: str = ""
    command: str = ""
    """With @ for the inputs' folder."""
    peer_command: str = ""
    """The job whose whole process stands beside it, if that is another."""


FEATURES = {
    "`build`": Feature("build", "site", command="build @/map --poses @/map/poses.tum -o @/site"),
    "`update`": Feature("update", "site", command="update @/updated @/rebuilt"),
    "Reading `.bin`": Feature("read_bins", "scans", "KISS-ICP", "kiss_read_bins"),
    "Reading a bag": Feature("read_bag", "scans", "KISS-ICP", "kiss_read_bag"),
    "`inspect`": Feature("inspect", "scans", "floor: the bytes", "bag_bytes", "inspect @/ros1.bag"),
    "`register`": Feature(
        "register", "scans", "small_gicp", "gicp_register",
        "register @/bins/000001.bin @/bins/000000.bin --guess @/guess.txt", "gicp_register_files",
    ),
    "`propose`": Feature("propose", "both", "Scan Context", "context_propose"),
    "`locate`": Feature(
        "locate", "both", "Scan Context + small_gicp", "context_locate",
        "localize @/site @/spread -o @/out --independent",
    ),
    "Tracking": Feature("track", "both", "small_gicp", "gicp_track", "localize @/site @/drive -o @/out"),
    "Odometry": Feature("odometry", "scans", "KISS-ICP", "kiss_odometry", "odometry @/drive -o @/out"),
    "`calibrate`": Feature(
        "calibrate", "rig", "floor: KISS-ICP's odometry", "kiss_waved", "calibrate @/waved --imu @/imu.csv --json"
    ),
    "Images": Feature("register_images", "images", "OpenCV DIS", "dis", "register @/source.png @/target.png"),
    "`evaluate`": Feature("evaluate", "poses", "evo", "evo", "evaluate @/run/poses.tum @/truth.tum"),
    "Report": Feature("report", "poses", "floor: `loadtxt`", "report_floor", "report @/run --reference @/truth.tum"),
}  # fmt: skip


def row(name, given, ours, peer="", theirs=None):
    """`ours` and `theirs` time a run on so many cores."""
    mine, others = [ours(cores) for cores in CORES], [theirs(cores) for cores in CORES if theirs]
    ratios = (other.seconds.mean() / own.seconds.mean() for own, other in zip(mine, others, strict=False))
    return {
        "Feature": name, "Input": given, "1 core, ms": mine[0], "2 cores, ms": mine[1],
        "Peak MB": f"{max(each.peak_mb for each in mine):,.0f}", "Peer": peer,
        "Its ms": "; ".join(str(each).split(" /")[0] for each in others),
        "Its MB": f"{max(each.peak_mb for each in others):,.0f}" if others else "",
        "Times as fast": "; ".join(f"{ratio:.2g}" if ratio < 10 else f"{ratio:.0f}" for ratio in ratios),
    }  # fmt: skip


def in_python(name, feature, folder, words):
    theirs = partial(measure.calls, feature.peer_job, folder) if feature.peer else None
    return row(name, words[feature.given], partial(measure.calls, feature.job, folder), feature.peer, theirs)


def as_command(name, feature, folder, words):
    def ours(cores):
        if feature.job == "update":
            shutil.copytree(folder / "site", folder / "updated", dirs_exist_ok=True)
        return measure.process(["-m", "bitloc", *(w.replace("@", str(folder)) for w in feature.command.split())], cores)

    job = ["-m", "benchmarks.features.jobs", feature.peer_command or feature.peer_job, folder, "once"]
    return row(name, words[feature.given], ours, feature.peer, partial(measure.process, job) if feature.peer else None)


def first_pose(folder, words):
    def start(cores, **environment):
        return measure.process(
            ["-c", _FIRST_POSE, folder / "site", folder / "spread/scans/000005.pcd"], cores, **environment
        )

    def first_time(cores):
        with tempfile.TemporaryDirectory() as empty:
            return start(cores, NUMBA_CACHE_DIR=empty)

    return [row("First pose", words["both"], start), row("The same, with nothing compiled", words["both"], first_time)]


def warm_up(folder):
    """So that no timing includes compiling."""
    bitloc.run_demo(folder, length=60, steps=1)
    bitloc.update(folder / "site", folder / "map", steps=1)


def scaling(cache, seed, km):
    """One kind of scan, on routes of two lengths, on two cores."""
    for metres in (100 * km, 1000 * km):
        folder, town = cache / f"{metres}m-{seed}", {"kind": "town", "seed": seed, "length": metres}
        if not folder.exists():
            simulate(**town).save(folder / "map")
            simulate(**town, day=1, reverse=True, spacing=4).save(folder / "drive")
            os.symlink("drive", folder / "spread")
        timings = {job: measure.calls(job, folder, 2) for job in ("build", "locate", "track")}
        yield {"Route, km": f"{metres / 1000:g}"} | {
            column: value
            for job, timing in timings.items()
            for column, value in ((f"{job}, ms", timing), (f"{job}, MB", f"{timing.peak_mb:,.0f}"))
        }


def main():
    parts = ("python", "commands", "ros", "network", "scaling")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--only", nargs="+", help="jobs, such as track; default: all")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--km", type=int, default=10, help="of the longest route; default: %(default)s")
    parser.add_argument("--seed", type=int, default=30_000)
    parser.add_argument("--cache", type=Path, help="keep the inputs here, and reuse them; about 12 GB")
    args = parser.parse_args()
    print(f"Processor: {binding.get_host_cpu_name()}. Seed: {args.seed}.")
    with tempfile.TemporaryDirectory() as scratch:
        cache, chosen = (
            args.cache or Path(scratch),
            {n: f for n, f in FEATURES.items() if f.job in (args.only or [f.job])},
        )
        if not args.only:
            warm_up(Path(scratch) / "warm-up")
        inputs = {}
        for size in args.sizes:
            (folder := cache / f"{size}-{args.seed}").mkdir(parents=True, exist_ok=True)
            inputs[folder] = prepare(folder, SIZES[size], args.seed)
            if not (folder / "site").exists():
                bitloc.build(folder / "map", folder / "map/poses.tum", folder / "site")
        if "python" in args.parts:
            # A large build takes the same minutes through either interface, so it is timed as a command alone.
            cases = [(n, f, *each) for n, f in chosen.items() for each in list(inputs.items())[: None if f.peer else 1]]
            table("In Python", [in_python(*case) for case in cases])
        if "commands" in args.parts:
            rows = [as_command(n, f, *each) for n, f in chosen.items() if f.command for each in inputs.items()]
            table("Commands", rows + ([] if args.only else first_pose(*list(inputs.items())[-1])))
        if "ros" in args.parts and ros_rig.has_ros():
            table("The ROS 2 node", list(ros.by_size(cache / "ros", (3000, 260_000), CORES)))
        elif "ros" in args.parts:
            print("\nThe node is left out: source ROS 2's setup.bash, or set BITLOC_ROS_PYTHON.")
        if "network" in args.parts:
            table("The packed network", network.compare(list(inputs)[-1] / "site"))
        if "scaling" in args.parts:
            table("Ten times the route", list(scaling(cache, args.seed, args.km)))


main()
