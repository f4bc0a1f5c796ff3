"""Print the tables of docs/benchmarks.md."""

import argparse
import os
import tempfile
from pathlib import Path

from llvmlite import binding
from threadpoolctl import threadpool_limits

import bitloc
from benchmarks import locating, network
from benchmarks.sites import REAL, SIMULATED, command, place
from benchmarks.tables import table
from bitloc.jit import core_count


def costs(place):
    seconds, km = place.build(), bitloc.Site.load(place.site).check.route_m / 1000
    megabytes = sum(file.stat().st_size for file in place.site.iterdir() if file.suffix != ".html") / 1e6
    with tempfile.TemporaryDirectory() as run:
        localize = command("localize", place.site, place.drives / "query", "-o", run, "--independent")
        evaluate = command("evaluate", run, place.drives / "query/poses.tum")
    return {
        "Site": place.name, "Route km": f"{km:.2f}", "`build` s": f"{seconds:.0f}", "s per km": f"{seconds / km:.0f}",
        "Site MB": f"{megabytes:.1f}", "MB per km": f"{megabytes / km:.1f}", "`localize` s": f"{localize:.1f}",
        "`evaluate` s": f"{evaluate:.1f}",
    }  # fmt: skip


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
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
        table("Commands", [costs(place) for place in places])
        with threadpool_limits(1):
            located, proposed = zip(*map(locating.compare, places), strict=True)
        table("Single scans", located)
        table("The network alone", proposed)
        foreign = []
        for home in places:
            sibling = [place(home.name, args.seed + 1, args.data, cache)] if home.name in SIMULATED else []
            if others := sibling + [other for other in places if other is not home]:
                foreign.append({"Site": home.name, "Accepted": locating.strangers(home, others)})
        if foreign:
            table("Scans from other sites", foreign)
        table("The packed engine", network.compare(places[0]))


main()
