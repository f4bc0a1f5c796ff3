"""The drives that the benchmarks use, and their sites, made once and kept in a cache folder."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import bitloc
from bitloc.simulation import simulate

REAL = ("nclt", "kitti")
SIMULATED = {
    "town": (1.0, 4.0),
    "courtyard": (0.5, 1.0),
    "orchard": (0.5, 1.5),
    "corridor": (0.3, 0.5),
    "terrain": (1.0, 3.0),
    "car_park": (0.7, 2.0),
    "tunnel": (1.0, 3.0),
}
"""Metres between the scans of the mapping drive, and of the second drive: on another day, the opposite way."""


@dataclass(frozen=True)
class Place:
    name: str
    drives: Path
    folder: Path

    def drive(self, part):
        return bitloc.open_drive(self.drives / part), bitloc.read_trajectory(self.drives / part / "poses.tum")

    def build(self):
        """Seconds that `bitloc build` took, from starting the process, on all cores."""
        record = self.folder / "build.json"
        if not record.exists():
            record.write_text(
                json.dumps(
                    command("build", self.drives / "map", "--poses", self.drives / "map/poses.tum", "-o", self.site)
                )
            )
        return json.loads(record.read_text())

    @property
    def site(self):
        return self.folder / "site"


def place(name, seed, data, cache):
    folder = cache / (name if name in REAL else f"{name}-{seed}")
    folder.mkdir(parents=True, exist_ok=True)
    if name in REAL:
        return Place(name, data / name, folder)
    for day, (part, spacing) in enumerate(zip(("map", "query"), SIMULATED[name], strict=True)):
        if not (folder / part).exists():
            simulate(name, seed, day=day, reverse=bool(day), spacing=spacing).save(folder / part)
    return Place(name, folder, folder)


def command(*arguments):
    """Run a bitloc command and return its seconds."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "bitloc", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start
