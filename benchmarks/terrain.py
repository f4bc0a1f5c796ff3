"""Print the tables of docs/terrain.md."""

import argparse
import time
from collections import Counter
from dataclasses import replace

import numpy as np

import bitloc
from benchmarks.registrars import METHODS
from benchmarks.registration import is_right
from benchmarks.sequences import SENSORS
from benchmarks.tables import table
from bitloc.geometry.poses import invert, levelling_rotation, make_pose, pose_difference, yaw_rotation
from bitloc.simulation import SCENES, SimulatedDrive, SpinningSensor, simulate

# Each kind's scene, and its options given a random generator.
KINDS = {
    "hills": ("hills", lambda rng: {"relief": rng.uniform(0.7, 1.6), "hill_m": rng.uniform(6, 11)}),
    "hummocks": ("hills", lambda rng: {"relief": rng.uniform(0.3, 0.6), "hill_m": rng.uniform(3, 5)}),
    "long swells": ("hills", lambda rng: {"relief": 2.0, "hill_m": 16}),
    "dunes": ("dunes", lambda rng: {"relief": rng.uniform(0.6, 1.3), "crest_m": rng.uniform(22, 45)}),
    "river bed": ("river_bed", lambda rng: {"depth": rng.uniform(2, 4)}),
    "open pit": ("open_pit", lambda rng: {"depth": rng.uniform(10, 18)}),
}
FLAT = ("hills", lambda rng: {"relief": 0.0})
OUTCOMES = ("Right", "No pose", "Flagged", "Rough", "Wrong")


class _Parked(SimulatedDrive):
    pose = np.eye(4)

    def poses_at(self, stamps):
        return np.tile(self.pose, (len(stamps), 1, 1))


def scan_at(scene, sensor, spot, rng):
    """From a vehicle that stands on the slope there, at any heading. Also its pose."""
    east, west, north, south, here = scene.world.ground(spot + np.array([(1, 0), (-1, 0), (0, 1), (0, -1), (0, 0)]))
    up = np.array([west - east, south - north, 2.0])
    up /= np.linalg.norm(up)
    drive = _Parked(scene, sensor, 1e3, False, False, (int(rng.integers(1 << 31)), 0))
    turn = levelling_rotation(up).T @ yaw_rotation(rng.uniform(0, 2 * np.pi))
    drive.pose = make_pose(turn, np.append(spot, here) + scene.route.sensor_height * up)
    return drive[0].points, drive.pose


def pair(kind, seed, unrelated=False):
    """Source, target and truth, 3 to 15 m apart."""
    rng = np.random.default_rng([seed, 8])
    sensor = SpinningSensor(*SENSORS[seed % 3], noise=rng.uniform(0.01, 0.03))
    sensor, (name, options) = replace(sensor, columns=900 if sensor.beams < 64 else 512), kind
    scenes = [SCENES[name](rng, rng, length=100, **options(rng)) for _ in range(1 + unrelated)]
    spot, way = rng.uniform((100, 80), (180, 100)), rng.uniform(0, 2 * np.pi)
    target, T_target = scan_at(scenes[0], sensor, spot, rng)
    source, T_source = scan_at(
        scenes[-1], sensor, spot + rng.uniform(3, 15) * np.array([np.cos(way), np.sin(way)]), rng
    )
    return source, target, invert(T_target) @ T_source


def outcome(pose, truth, flagged=False):
    """Rough is neither right nor over 2 m or 10° off."""
    if pose is None or flagged:
        return "No pose" if pose is None else "Flagged"
    metres, degrees = pose_difference(pose, truth)
    return "Right" if is_right(pose, truth) else "Rough" if metres < 2 and degrees < 10 else "Wrong"


def ours(source, target):
    fit = bitloc.register(source, target)
    return fit.T_target_source if fit.converged else None, bool(fit.weak or fit.ambiguous)


def kiss_matcher(source, target):
    """Then polished by GICP, as its authors advise."""
    import kiss_matcher

    matcher = kiss_matcher.KISSMatcher(kiss_matcher.KISSMatcherConfig(0.5))
    found = matcher.estimate(source.astype(np.float32), target.astype(np.float32))
    start = make_pose(np.array(found.rotation), np.array(found.translation))
    return METHODS["small_gicp GICP"](source, target, start, 1) if found.valid else None, False


def gicp(source, target):
    """A local method, so it is started from no motion."""
    return METHODS["small_gicp GICP"](source, target, np.eye(4), 1), False


PEERS = {"KISS-Matcher": kiss_matcher, "small_gicp": gicp}


def pairs(name, cases, peers):
    counts, errors = {method: Counter() for method in ("bitloc", *peers)}, [0.0]
    for source, target, truth in cases:
        for method, run in {"bitloc": ours, **peers}.items():
            pose, flagged = run(source, target)
            counts[method][result := outcome(pose, truth, flagged)] += 1
            errors += [pose_difference(pose, truth)[0]] if method == "bitloc" and result == "Right" else []
    row = {"Ground": name, "Pairs": counts["bitloc"].total(), **{key: counts["bitloc"][key] for key in OUTCOMES}}
    row["Median error"] = f"{100 * np.median(errors[1:] or errors):.0f} cm"
    return row | {f"{peer}: right, wrong": f"{counts[peer]['Right']}, {counts[peer]['Wrong']}" for peer in peers}


def built_site(kind, seed, length):
    """With no network, so that nothing but the ground can place a scan. Also the drive of another day."""
    name, options = kind[0], kind[1](np.random.default_rng([seed, 9])) | {"length": length}
    sensor = SpinningSensor(columns=600)
    drive = simulate(name, seed, spacing=3.0, sensor=sensor, **options)
    site = bitloc.build(drive, drive.trajectory, preset="none")
    return site, simulate(name, seed, day=1, reverse=True, spacing=length / 16, sensor=sensor, **options)


def located(name, seed, length):
    site, drive = built_site(KINDS[name], seed, length)
    rng, counts = np.random.default_rng([seed, 10]), Counter()
    beside = [
        scan_at(drive.scene, drive.sensor, T[:2, 3] + rng.uniform(-10, 10, 2), rng) for T in drive.trajectory.poses
    ]
    for scan, truth in [*zip(drive, drive.trajectory.poses, strict=True), *beside]:
        counts[outcome(site.locate(scan).T_map_sensor, truth)] += 1
    strangers = [site.locate(pair(KINDS[name], seed + n)[0]).T_map_sensor is not None for n in range(1, 9)]
    row = {"Site": name, "Scans": counts.total(), **{key: counts[key] for key in OUTCOMES if key != "Flagged"}}
    return row | {"Strangers accepted": f"{sum(strangers)} of {len(strangers)}"}


def timing(seed, peers):
    def median_ms(run, cases):
        run(*cases[0])
        stamps = [time.perf_counter()] + [(run(*case), time.perf_counter())[1] for case in cases]
        return f"{1e3 * np.median(np.diff(stamps)):.0f}"

    cases = [pair(KINDS["hills"], seed + n)[:2] for n in range(12)]
    site, drive = built_site(KINDS["hills"], seed, 150)
    rows = [{"Call": name, "Median ms": median_ms(run, cases)} for name, run in {"`register`": ours, **peers}.items()]
    return [*rows, {"Call": "`Site.locate`", "Median ms": median_ms(site.locate, [(scan,) for scan in drive])}]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.terrain", description=__doc__)
    parser.add_argument("--seed", type=int, default=6000, help="of the first pair of each kind")
    parser.add_argument("--pairs", type=int, default=40, help="of each kind; 0 for none")
    parser.add_argument("--length", type=float, default=200.0, help="of each site's route, metres; 0 for no sites")
    parser.add_argument("--no-peers", action="store_true", help="leave out KISS-Matcher and small_gicp")
    parser.add_argument("--timing", action="store_true", help="print only the speed")
    args = parser.parse_args()
    peers, seeds = {} if args.no_peers else PEERS, range(args.seed, args.seed + args.pairs)
    if args.timing:
        return table("Speed", timing(args.seed, peers))
    if seeds:
        rows = [pairs(name, (pair(kind, n) for n in seeds), peers) for name, kind in KINDS.items()]
        table("Two scans, no guess", rows)
        kinds, twice = list(KINDS.values()), range(args.seed, args.seed + 2 * args.pairs)
        hopeless = {
            "flat": (pair(FLAT, n) for n in seeds[: len(seeds) // 4 + 1]),
            "two different places": (pair(kinds[n % len(kinds)], n, True) for n in twice),
        }
        table("Pairs that have no answer", [pairs(name, cases, {}) for name, cases in hopeless.items()])
    if args.length:
        table("One scan in a site", [located(name, args.seed + n, args.length) for n, name in enumerate(KINDS)])
    return None


if __name__ == "__main__":
    main()
