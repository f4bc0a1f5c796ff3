"""Look for wrong poses: single scans and kidnappings in every kind of simulated site, under bad conditions."""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import bitloc
from benchmarks.tables import table
from bitloc.geometry.poses import pose_difference
from bitloc.jit import core_count
from bitloc.report.evaluation import WRONG_M, right_and_wrong
from bitloc.simulation import NarrowSensor, SimulatedDrive, SpinningSensor, nuisances, simulate

KINDS = {
    "car_park": (1.5, {"floors": 2}),
    "courtyard": (0.8, {}),
    "town": (1.5, {"length": 200}),
    "underpass": (1.5, {"length": 50}),
    "warehouse": (0.7, {"aisles": 3, "bays": 8}),
    "orchard": (0.8, {"rows": 3, "row_length": 25}),
    "terrain": (1.5, {"length": 80}),
    "hills": (1.5, {"length": 50}),
    "dunes": (1.5, {"length": 50}),
    "river_bed": (1.5, {"length": 50}),
    "open_pit": (1.5, {"length": 50}),
    "corridor": (0.4, {"length": 40}),
    "tunnel": (1.0, {"length": 50, "lamp_spacing": 12}),
    "gallery": (0.8, {"length": 40, "bend_radius": 60, "post_spacing": 5}),
    "apron": (1.0, {"length": 40, "rail": True, "post_spacing": 4}),
    "hall": (0.6, {"length": 30}),
    "pipe": (0.4, {"length": 20}),
}
"""Metres between mapping scans, and the scene's options. The slowest come first, so that the cores finish together."""
REPEATING = ("tunnel", "gallery", "apron", "hall", "pipe")
"""Every place in these has an exact twin. A tracker could not notice being carried there, so gets no initial pose."""
ONE_DESIGN, ENLARGED = ("car_park", "underpass"), 1.15
"""Every seed of these has the very same ramp or tunnel, which nothing could tell apart, so others are made larger."""
STEPS = 200

SENSORS = {
    "16 beams": SpinningSensor(16, 900, 15, -15),
    "64 beams": SpinningSensor(64, 512, 2, -25),
    "128 beams": SpinningSensor(128, 384, 45, -45, max_range=50),
    "70° field": NarrowSensor(),
}
OWN, HEIGHT = "the mapping sensor", "another height"
RIGS = (OWN, "16 beams", HEIGHT, "64 beams", OWN, "128 beams", "70° field")
SPOILS = {
    "clear": (),
    "rain": (nuisances.rain,),
    "crowd": (nuisances.crowd,),
    "lorry": (nuisances.lorry,),
    "screen": (nuisances.screen,),
    "crowd and rain": (nuisances.crowd, nuisances.rain),
    "lorry and rain": (nuisances.lorry, nuisances.rain),
    "lorry and screen": (nuisances.lorry, nuisances.screen),
}
HOME, SIBLING, STRANGER = "the site", "another site of its kind", "a site of another kind"
ORIGINS = (HOME, SIBLING, HOME, STRANGER, HOME)
MIXED = "another sensor or height, and spoilt"
CONDITIONS = (*SPOILS, *SENSORS, HEIGHT, MIXED, SIBLING, STRANGER)
BEFORE, AFTER = 4, 10
"""Scans on either side of a kidnapping."""


@dataclass(frozen=True)
class Trial:
    """A number fixes where its scans are from and what takes them, so that any one can be run again."""

    kind: str
    seed: int
    number: int

    @property
    def origin(self):
        return ORIGINS[self.number % len(ORIGINS)]

    @property
    def rig(self):
        return RIGS[self.number % len(RIGS)]

    def rng(self, purpose):
        return np.random.default_rng([self.seed, list(KINDS).index(self.kind), self.number, purpose])

    def drive(self, origin):
        """At 10 Hz on another day, either way along the route."""
        rng, kind, seed = self.rng(0), self.kind, self.seed
        reverse, lift = bool(rng.integers(2)), rng.choice([rng.uniform(0.5, 0.8), rng.uniform(1.25, 1.6)])
        if origin == SIBLING:
            seed += int(rng.integers(1, 4))
        elif origin == STRANGER:  # another seed too, or a street would be the same street
            kind, seed = str(rng.choice([other for other in KINDS if other != kind])), seed + 1
        scene, sensor = later_scene(kind, seed), SENSORS.get(self.rig, later_scene(self.kind, self.seed).sensor)
        if self.rig == HEIGHT:
            scene = replace(scene, route=replace(scene.route, sensor_height=lift * scene.route.sensor_height))
        return SimulatedDrive(scene, sensor, scene.route.speed * sensor.period, reverse, True, (seed, 1))

    def spoilt(self, drive, echoes, spoil):
        rng = self.rng(10 + list(SPOILS).index(spoil))
        if self.origin == SIBLING and self.kind in ONE_DESIGN:
            echoes = replace(echoes, ranges=ENLARGED * echoes.ranges)
        for nuisance in SPOILS[spoil]:
            echoes = nuisance(echoes, drive.scene.route.sensor_height, rng)
        return echoes.scan()

    def single_scans(self):
        """One sweep, spoilt in each way: (how, scan, true pose or None)."""
        drive = self.drive(self.origin)
        index = self.rng(1).integers(len(drive))
        echoes, truth = drive.echoes(index), drive.trajectory.poses[index] if self.origin == HOME else None
        return [(spoil, self.spoilt(drive, echoes, spoil), truth) for spoil in SPOILS]

    def kidnapping(self, spoil):
        """(scan, true pose or None): clear ones, then spoilt ones from over 5 m away, with no gap in the stamps."""
        rng, here, there = self.rng(2), self.drive(HOME), self.drive(self.origin)
        last = rng.integers(BEFORE, len(here))
        away = 5 + AFTER * here.sensor.period * here.scene.route.speed
        far = pose_difference(there.trajectory.poses[:-AFTER], here.trajectory.poses[last])[0] > away
        first = rng.choice(np.flatnonzero(far | (self.origin != HOME)))
        legs = [(here[n], here.trajectory.poses[n]) for n in range(last - BEFORE, last)]
        for n in range(first, first + AFTER):
            truth = there.trajectory.poses[n] if self.origin == HOME else None
            legs.append((self.spoilt(there, there.echoes(n), spoil), truth))
        return [(replace(scan, stamp=0.1 * n), truth) for n, (scan, truth) in enumerate(legs)]

    def condition(self, spoil):
        if self.origin != HOME:
            return self.origin
        return spoil if self.rig == OWN else self.rig if spoil == "clear" else MIXED


@cache
def later_scene(kind, seed):
    return simulate(kind, seed, day=1, **KINDS[kind][1]).scene


def site_of(kind, seed, cache):
    folder = cache / f"stress-{kind}-{seed}"
    if not (folder / "site.json").exists():
        mapping = simulate(kind, seed, spacing=KINDS[kind][0], **KINDS[kind][1])
        bitloc.build(mapping, mapping.trajectory, folder, steps=STEPS)
    return bitloc.Site.load(folder)


def outcome(estimate, truth):
    """Any claim about a scan from another site is wrong. Coasting claims nothing."""
    if estimate.state not in ("tracking", "degraded"):
        return "No pose"
    if truth is None:
        return "Wrong"
    if right_and_wrong(estimate.T_map_sensor, truth)[0]:
        return "Right"
    admitted = 3 * np.sqrt(np.trace(estimate.covariance[:3, :3])) if estimate.state == "degraded" else 0
    return "Wrong" if pose_difference(estimate.T_map_sensor, truth)[0] > max(WRONG_M, admitted) else "Near"


def run(seed, cache, kind, scans, kidnappings):
    """For the single scans, and for the kidnappings: (kind, condition, outcome) of each."""
    site, located, carried = site_of(kind, seed, cache), [], []

    def noted(trial, spoil, result, what):
        if result == "Wrong":
            print(f"Wrong {what}: {trial}, from {trial.origin}, {trial.rig}, {spoil}", file=sys.stderr, flush=True)
        return kind, trial.condition(spoil), result

    for number in range(-(-scans // len(SPOILS))):
        trial = Trial(kind, seed, number)
        for spoil, scan, truth in trial.single_scans()[: scans - len(located)]:
            located.append(noted(trial, spoil, outcome(site.locate(scan), truth), "scan"))
    for number in kidnappings:
        trial, spoil = Trial(kind, seed, number), list(SPOILS)[number % len(SPOILS)]
        legs = trial.kidnapping(spoil)
        localizer = bitloc.Localizer(site, None if kind in REPEATING else legs[0][1])
        results = [outcome(localizer.update(scan), truth) for scan, truth in legs]
        carried.append(noted(trial, spoil, "Wrong" if "Wrong" in results else results[-1], "kidnapping"))
    return located, carried


def tables(title, results):
    for column, (heading, names) in enumerate((("Site", KINDS), ("Condition", CONDITIONS))):
        groups = defaultdict(list)
        for result in results:
            groups[result[column]].append(result[2])
        rows = [(name, groups[name]) for name in names if name in groups] + [("all", [r[2] for r in results])]
        table(
            f"{title}, by {heading.lower()}",
            [
                {heading: name, title: len(group), **{w: group.count(w) for w in ("Right", "Near", "No pose", "Wrong")}}
                for name, group in rows
            ],
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(KINDS)}; default: all")
    parser.add_argument("--seed", type=int, default=20_000, help="of the simulated sites")
    parser.add_argument("--cache", type=Path, help="keep sites here, and reuse them; default: a temporary folder")
    parser.add_argument("--scans", type=int, default=20_000)
    parser.add_argument("--kidnappings", type=int, default=200)
    args = parser.parse_args()
    kinds = args.kinds or list(KINDS)
    if unknown := set(kinds) - set(KINDS):
        parser.error(f"cannot run {', '.join(unknown)}: choose from {', '.join(KINDS)}")
    scans = map(len, np.array_split(range(args.scans), len(kinds)))
    kidnappings = [part.tolist() for part in np.array_split(range(args.kidnappings), len(kinds))]

    print(f"Simulation seed: {args.seed}.")
    os.environ.update(dict.fromkeys(("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"))
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(core_count(), get_context("spawn")) as pool:
        parts = list(pool.map(partial(run, args.seed, args.cache or Path(scratch)), kinds, scans, kidnappings))
    for title, results in zip(("Scans", "Kidnappings"), zip(*parts, strict=True), strict=True):
        if results := [result for part in results for result in part]:
            tables(title, results)


if __name__ == "__main__":
    main()
