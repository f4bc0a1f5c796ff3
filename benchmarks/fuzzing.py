"""Read damaged copies of every kind of file, and count the outcomes. Any but a result or a BitlocError is a fault."""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import bitloc
from benchmarks.tables import table
from bitloc.simulation import simulate
from tests.fuzz.harness import READ, REFUSED, Fuzzer
from tests.fuzz.specimens import SPECIMENS

_SITES = (("town", "fast", 20), ("hills", "none", None), ("town", "biloc-small", 1))


def site_trials(fuzzer, scratch):
    for scene, preset, steps in _SITES:
        drive, site = scratch / f"{preset} drive", scratch / preset
        simulate(scene, 21, length=45, spacing=1.5).save(drive)
        bitloc.build(drive, drive / "poses.tum", site, preset=preset, steps=steps)
        for family, resealed in (("Sites", False), ("Sites with checksums made good", True)):
            yield family, f"{family}, preset {preset}", partial(fuzzer.site, site, drive, resealed=resealed)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fuzzing", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(SPECIMENS)}, sites; default: all")
    parser.add_argument("--trials", type=int, default=500, help="for each; default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    args = parser.parse_args()
    counts = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch, Fuzzer(Path(scratch)) as fuzzer:
        names = args.names or [*SPECIMENS, "sites"]
        trials = [(SPECIMENS[name].family, name, partial(fuzzer.file, name)) for name in names if name != "sites"]
        trials += site_trials(fuzzer, Path(scratch)) if "sites" in names else []
        for family, name, trial in trials:
            for seed in range(args.seed, args.seed + args.trials):
                if (outcome := trial(seed)) not in (READ, REFUSED):
                    print(f"{name}, seed {seed}: {outcome}", file=sys.stderr)
                counts[family][outcome] += 1
    rows = [
        {"Files": family, "Trials": found.total(), "Read": found.pop(READ, 0), "Refused": found.pop(REFUSED, 0),
         "Faults": found.total()}
        for family, found in counts.items()
    ]  # fmt: skip
    table("Damaged files", rows)
    return any(counts.values())


if __name__ == "__main__":
    sys.exit(main())
