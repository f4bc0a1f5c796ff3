"""Print the tracking and odometry tables of docs/benchmarks.md."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from llvmlite import binding
from threadpoolctl import threadpool_limits

import bitloc
from benchmarks.registrars import kiss_odometry
from benchmarks.scan_context import ScanContextGicp
from benchmarks.sequences import PRIOR_ERROR
from benchmarks.sites import REAL, SIMULATED, place
from benchmarks.tables import table
from bitloc.geometry.poses import invert, pose_difference
from bitloc.registration.steps import moved
from bitloc.simulation import SpinningSensor, simulate

TRACKED = ("town", "courtyard", "orchard", "corridor", "terrain")
SCANS = 400
# Goes to and fro along a drive for an hour of 10 Hz scans, and prints its peak memory after a tenth and at the end.
HOUR = """
import itertools, re, sys, bitloc
drive, localizer = bitloc.open_drive(sys.argv[2]), bitloc.Localizer(bitloc.Site.load(sys.argv[1]))
order = itertools.cycle([*range(len(drive)), *range(len(drive) - 2, 0, -1)])
for n in range(1, 36_001):
    scan = drive[next(order)]
    localizer.update(bitloc.Scan(scan.points, times=scan.times, stamp=0.5 * n))
    if n in (3_600, 36_000):
        print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1000)
"""


def second_drive(where, seed, **options):
    """Scans and true poses: a real site's queries, or 10 Hz scans from another day in the other lane."""
    if where.name in REAL:
        drive, truth = where.drive("query")
        return list(drive), truth.poses
    speed = simulate(where.name, seed).scene.route.speed
    drive = simulate(where.name, seed, day=1, reverse=True, spacing=speed / 10, **options)
    return [drive[n] for n in range(min(SCANS, len(drive)))], drive.trajectory.poses[:SCANS]


def timed(call, items):
    results, seconds = [], []
    for item in items:
        start = time.perf_counter()
        results.append(call(item))
        seconds.append(time.perf_counter() - start)
    return results, 1e3 * np.array(seconds)


def judge(estimates, truths):
    """For each estimate: its error, whether it is right, whether it is wrong, and its deviation."""
    rows = []
    for estimate, truth in zip(estimates, truths, strict=True):
        if estimate.T_map_sensor is None:
            rows.append((np.nan, False, False, np.nan))
            continue
        distance, angle = pose_difference(estimate.T_map_sensor, truth)
        deviation = np.sqrt(np.trace(estimate.covariance[:3, :3]))
        claimed = estimate.state == "tracking" or (estimate.state == "degraded" and distance > 3 * deviation)
        rows.append((distance, distance < 0.5 and angle < 5, distance > 2 and claimed, deviation))
    return np.array(rows).T


def cold_start(where, seed, name=None, **options):
    site, (scans, truths) = bitloc.Site.load(where.site), second_drive(where, seed, **options)
    timed(bitloc.Localizer(site).update, scans[:20])
    estimates, ms = timed(bitloc.Localizer(site).update, scans)
    errors, right, wrong, _ = judge(estimates, truths)

    # The peer cannot deskew or find itself, so it gets straight scans, and a guess near the truth for every one.
    mapping = where.drive("map") if where.name in REAL else None
    if mapping is None:
        straight = simulate(where.name, seed, spacing=SIMULATED[where.name][0], skew=False)
        mapping, scans = (straight, straight.trajectory), second_drive(where, seed, skew=False, **options)[0]
    baseline, rng = ScanContextGicp.of(*mapping), np.random.default_rng(0)
    guessed = [(scan.points, moved(T, rng.normal(0, PRIOR_ERROR / 2))) for scan, T in zip(scans, truths, strict=True)]
    poses, peer_ms = timed(lambda given: baseline.track(*given), guessed)
    return {
        "Site": name or where.name, "Scans": len(scans), "Right": f"{right.mean():.1%}", "Wrong": int(wrong.sum()),
        "Median cm": f"{100 * np.nanmedian(errors):.1f}",
        "GICP's": f"{100 * np.median(pose_difference(np.array(poses), truths)[0]):.1f}",
        "ms: median / mean / 99%": f"{np.median(ms):.1f} / {ms.mean():.1f} / {np.percentile(ms, 99):.1f}",
        "GICP mean ms": f"{peer_ms.mean():.1f}", "Times as fast": f"{peer_ms.mean() / ms.mean():.1f}",
    }  # fmt: skip


def kidnappings(where, seed, count=100, stay=12):
    site, (scans, truths), rng = bitloc.Site.load(where.site), second_drive(where, seed), np.random.default_rng(0)
    localizer, clock, at, delays, wrong = bitloc.Localizer(site), 0.0, 0, [], 0
    interval = np.median(np.diff([scan.stamp for scan in scans]))
    for _ in range(count + 1):
        elsewhere = np.flatnonzero(pose_difference(truths[:-stay], truths[at])[0] > 5)
        order = rng.choice(elsewhere) + np.arange(stay)
        estimates = [localizer.update(replace(scans[n], stamp=clock + k * interval)) for k, n in enumerate(order)]
        _, right, mistaken, _ = judge(estimates, truths[order])
        back = [n + 1 for n, estimate in enumerate(estimates) if right[n] and estimate.state == "tracking"]
        clock, at, wrong = clock + stay * interval, order[-1], wrong + int(mistaken.sum())
        delays.append(min(back, default=np.inf))
    return {
        "Site": where.name, "Wrong poses": wrong,
        "Back within 10 scans": f"{np.sum(np.array(delays[1:]) <= 10)} of {count}",
        "Scans until tracking: median / worst": f"{np.median(delays[1:]):.0f} / {max(delays[1:]):.0f}",
    }  # fmt: skip


def tunnel(seed, max_range):
    sensor = SpinningSensor(max_range=max_range)
    mapping = simulate("underpass", seed, sensor=sensor)
    drive = simulate("underpass", seed, day=1, reverse=True, spacing=0.8, sensor=sensor)
    site, truths, rows = bitloc.build(mapping, mapping.trajectory, steps=400), drive.trajectory.poses, []
    for odometry in (drive.odometry(0.02).poses, [None] * len(drive)):
        localizer = bitloc.Localizer(site)
        estimates = [localizer.update(scan, pose) for scan, pose in zip(drive, odometry, strict=True)]
        (errors, _, wrong, deviations), states = judge(estimates, truths), np.array([str(e.state) for e in estimates])
        inside, beyond = abs(truths[:, 0, 3] - 260) < 100, truths[:, 0, 3] < 140
        rows.append({
            "Range m": max_range, "Wheels": "none" if odometry[0] is None else "2% long",
            "Degraded inside": f"{np.mean(states[inside] == 'degraded'):.0%}",
            "Searching": np.sum(states == "searching"),
            "Worst error": f"{np.nanmax(errors):.2f} m",
            "Worst in deviations": f"{np.nanmax(errors / deviations):.1f}",
            "From 20 m past the exit": f"{100 * errors[beyond].max():.1f} cm", "Wrong": int(wrong.sum()),
        })  # fmt: skip
    return rows


def drift(poses, truths):
    """The mean error over all stretches of 100 m, and that at the end, as shares of the distance."""
    along = np.append(0, np.cumsum(pose_difference(truths[:-1], truths[1:])[0]))
    ends = np.searchsorted(along, along + 100)
    starts, ends = np.append(np.flatnonzero(ends < len(along)), 0), np.append(ends[ends < len(along)], len(along) - 1)
    errors = pose_difference(invert(poses[starts]) @ poses[ends], invert(truths[starts]) @ truths[ends])[0]
    shares = errors / (along[ends] - along[starts])
    return f"{shares[:-1].mean():.2%} / {shares[-1]:.2%}"


def odometry(name, scans, truths):
    kiss = kiss_odometry(scans[0].times is not None, 1)
    timed(bitloc.Odometry().update, scans[:5])
    (estimates, ms), (poses, peer_ms) = timed(bitloc.Odometry().update, scans), timed(kiss, scans)
    return {
        "Drive": name, "Drift: over 100 m / at the end": drift(np.array([e.T_map_sensor for e in estimates]), truths),
        "KISS-ICP's": drift(np.array(poses), truths), "Mean ms": f"{ms.mean():.1f}",
        "KISS-ICP ms": f"{peer_ms.mean():.1f}",
        "Times as fast": f"{peer_ms.mean() / ms.mean():.1f}",
    }  # fmt: skip


def odometry_drives(data, seed):
    for name, parts, count in (("kitti", ("map", "query"), None), ("nclt", ("map",), 463)) if data else ():
        drives = [
            (bitloc.open_drive(data / name / p), bitloc.read_trajectory(data / name / p / "poses.tum")) for p in parts
        ]
        posed = sorted(
            (item for drive, truth in drives for item in zip(drive, truth.poses, strict=True)),
            key=lambda item: item[0].stamp,
        )
        yield name, [scan for scan, _ in posed[:count]], np.array([pose for _, pose in posed[:count]])
    for kind, spacing, options in (("town", 0.8, {"length": 400}), ("terrain", 0.4, {"length": 200})):
        drive = simulate(kind, seed, spacing=spacing, **options)
        yield kind, list(drive), drive.trajectory.poses


def costs(where):
    hour = subprocess.run(
        [sys.executable, "-c", HOUR, where.site, where.drives / "query"], capture_output=True, check=True
    )
    return {"Site": where.name, "Peak MB: after 6 minutes / an hour of scans": " / ".join(hour.stdout.decode().split())}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tracking", description=__doc__)
    parser.add_argument("parts", nargs="*", help="any of start, kidnap, tunnel, odometry, costs; default: all")
    parser.add_argument("--data", type=Path, default=os.environ.get("BITLOC_DATA"), help="default: $BITLOC_DATA")
    parser.add_argument("--seed", type=int, default=303, help="of the simulated sites")
    parser.add_argument("--cache", type=Path, help="keep drives and sites here, and reuse them")
    args = parser.parse_args()
    parts = args.parts or ["start", "kidnap", "tunnel", "odometry", "costs"]
    print(f"Processor: {binding.get_host_cpu_name()}. Simulation seed: {args.seed}.")
    with tempfile.TemporaryDirectory() as scratch:
        names = [*(REAL if args.data else ()), *TRACKED] if {"start", "kidnap", "costs"} & set(parts) else []
        places = {name: place(name, args.seed, args.data, args.cache or Path(scratch)) for name in names}
        for where in places.values():
            where.build()
        if "tunnel" in parts:
            table("A 200 m tunnel", [row for reach in (80.0, 30.0) for row in tunnel(args.seed, reach)])
        with threadpool_limits(1):
            if "start" in parts:
                dense = cold_start(places["town"], args.seed, "town, 120,000 points", sensor=SpinningSensor(64, 2048))
                table("From a cold start", [*(cold_start(where, args.seed) for where in places.values()), dense])
            if "kidnap" in parts:
                table("Kidnappings", [kidnappings(where, args.seed) for where in places.values()])
            if "odometry" in parts:
                table("Odometry", [odometry(*drive) for drive in odometry_drives(args.data, args.seed)])
        if "costs" in parts:
            table("Memory", [costs(places["town"])])


if __name__ == "__main__":
    main()
