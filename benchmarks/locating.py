"""Single scans with no prior: bitloc beside the baseline, the network alone, and scans from elsewhere."""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from llvmlite import binding
from threadpoolctl import threadpool_limits

import bitloc
from benchmarks.scan_context import ScanContextGicp
from benchmarks.sites import REAL, SIMULATED, place
from benchmarks.tables import table
from bitloc.engine.graph import BinaryConv, pack_bits, unpack_bits
from bitloc.jit import core_count
from bitloc.report.evaluation import right_and_wrong


def shuffled(site, seed=0):
    """The same site with each layer's weights in a random order."""
    rng, proposer = np.random.default_rng(seed), site.finder.proposer

    def shuffle(weights):
        bits = unpack_bits(weights)
        return pack_bits(rng.permutation(bits.ravel()).reshape(bits.shape))

    operations = [
        replace(op, weights=shuffle(op.weights)) if isinstance(op, BinaryConv) else op
        for op in proposer.graph.operations
    ]
    proposer = replace(proposer, graph=replace(proposer.graph, operations=tuple(operations)))
    return replace(site, finder=replace(site.finder, proposer=proposer))


def trial(locate, scans, truths):
    """The share right, the number wrong and each call's milliseconds."""
    locate(scans[0])
    right = wrong = 0
    times = []
    for scan, truth in zip(scans, truths, strict=True):
        start = time.perf_counter()
        pose = locate(scan)
        times.append(1e3 * (time.perf_counter() - start))
        if pose is not None:
            is_right, is_wrong = right_and_wrong(pose, truth)
            right, wrong = right + is_right, wrong + is_wrong
    return right / len(scans), int(wrong), np.array(times)


def compare(place):
    """A row of the table of single scans, and one of the table of the network alone."""
    site, baseline = bitloc.Site.load(place.site), ScanContextGicp.of(*place.drive("map"))
    drive, reference = place.drive("query")
    scans, scrambled = list(drive), shuffled(site)
    right, wrong, ours = trial(lambda scan: site.locate(scan).T_map_sensor, scans, reference.poses)
    # The baseline cannot correct a sweep, so it is judged at mid-sweep, where a rigid fit lands.
    middles = [scan.stamp + (0 if scan.times is None else scan.times.mean()) for scan in scans]
    their_right, their_wrong, theirs = trial(
        lambda scan: baseline.locate(scan.points), scans, reference.at(np.array(middles), np.inf)[0]
    )
    chance, chance_wrong, _ = trial(lambda scan: scrambled.locate(scan).T_map_sensor, scans, reference.poses)
    located = {
        "Site": place.name,
        "Scans": len(scans),
        "Right": f"{right:.1%}",
        "Wrong": wrong,
        "ms: median / mean / 99%": f"{np.median(ours):.1f} / {ours.mean():.1f} / {np.percentile(ours, 99):.1f}",
        "Baseline right": f"{their_right:.1%}",
        "Baseline wrong": their_wrong,
        "Baseline ms: median / mean": f"{np.median(theirs):.0f} / {theirs.mean():.0f}",
        "Times as fast (means)": f"{theirs.mean() / ours.mean():.0f}",
    }

    def summary(propose):
        errors = np.array(
            [
                np.linalg.norm(propose(scan)[:5, :3, 3] - truth[:3, 3], axis=1)
                for scan, truth in zip(scans, reference.poses, strict=True)
            ]
        )
        return f"{np.median(errors[:, 0]):.2f} m, {(errors.min(axis=1) < 5).mean():.1%}"

    proposed = {
        "Site": place.name,
        "Network": summary(lambda scan: np.array([h.T_map_sensor for h in site.propose(scan)])),
        "Scan Context": summary(lambda scan: baseline.propose(scan.points)),
        "Shuffled network": summary(lambda scan: np.array([h.T_map_sensor for h in scrambled.propose(scan)])),
        "`locate` with it: right, wrong": f"{chance:.1%}, {chance_wrong}",
    }
    return located, proposed


def strangers(place, others, count=500):
    """How many scans from other sites get a pose. `others[0]`, the most alike, gives up to half of them."""
    site = bitloc.Site.load(place.site)
    drives = [other.drive("query")[0] for other in others]
    first = [(drives[0], index) for index in range(min(len(drives[0]), count // 2))]
    rest = [(drive, index) for drive in drives[1:] for index in range(len(drive))]
    picked = first + [rest[n] for n in np.random.default_rng(0).permutation(len(rest))[: count - len(first)]]
    return f"{sum(site.locate(drive[index]).T_map_sensor is not None for drive, index in picked)} of {len(picked)}"


def costs(place):
    seconds, km = place.build(), bitloc.Site.load(place.site).check.route_m / 1000
    megabytes = sum(file.stat().st_size for file in place.site.iterdir() if file.suffix != ".html") / 1e6
    return {
        "Site": place.name, "Route km": f"{km:.2f}", "`build` s": f"{seconds:.0f}", "s per km": f"{seconds / km:.0f}",
        "Site MB": f"{megabytes:.1f}", "MB per km": f"{megabytes / km:.1f}",
    }  # fmt: skip


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.locating", description=__doc__)
    parser.add_argument("sites", nargs="*", help=f"any of {', '.join([*REAL, *SIMULATED])}; default: all")
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("BITLOC_DATA"), help="holds nclt/ and kitti/; default: $BITLOC_DATA"
    )
    parser.add_argument("--seed", type=int, default=202, help="of the simulated sites")
    parser.add_argument(
        "--cache", type=Path, help="keep drives and sites here, and reuse them; default: a temporary folder"
    )
    args = parser.parse_args()
    available = [*(REAL if args.data else ()), *SIMULATED]
    if unknown := set(args.sites) - set(available):
        parser.error(f"cannot run {', '.join(unknown)}: choose from {', '.join(available)}; real sites need --data")

    with tempfile.TemporaryDirectory() as scratch:
        cache = args.cache or Path(scratch)
        places = [place(name, args.seed, args.data, cache) for name in args.sites or available]
        print(f"Processor: {binding.get_host_cpu_name()}, {core_count()} cores. Simulation seed: {args.seed}.")
        bitloc.run_demo(Path(scratch) / "warm-up", length=60, steps=1)  # so that no timing includes compiling
        table("Sites", [costs(place) for place in places])
        with threadpool_limits(1):
            located, proposed = zip(*map(compare, places), strict=True)
        table("Single scans", located)
        table("The network alone", proposed)
        foreign = []
        for home in places:
            sibling = [place(home.name, args.seed + 1, args.data, cache)] if home.name in SIMULATED else []
            if others := sibling + [other for other in places if other is not home]:
                foreign.append({"Site": home.name, "Accepted": strangers(home, others)})
        if foreign:
            table("Scans from other sites", foreign)


if __name__ == "__main__":
    main()
