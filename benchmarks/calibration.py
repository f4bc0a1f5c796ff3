"""Print the tables of docs/calibration.md."""

import argparse
import time
from collections import Counter
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

import bitloc
from benchmarks.tables import table
from bitloc.simulation import SCENES, NarrowSensor, SpinningSensor
from bitloc.simulation.rigs import WavedRig, Waving

PLACES = (("hall", {"length": 25}), ("town", {"length": 60}), ("car_park", {"floors": 1}), ("courtyard", {}))
SENSORS = (SpinningSensor(16, 900, 15, -15), SpinningSensor(32, 512, 15, -25), SpinningSensor(64, 256, 22.5, -22.5))
LIMITS = np.array([0.5, 5.0, 0.1])
# Each fault's change to the motion, whether the scans have point times, and the words that must be among the problems.
FAULTS = {
    "vibration for 4 s": ({"vibration": (5, 9)}, True, "vibration"),
    "vibration throughout": ({"vibration": (-1, 1e3)}, True, "vibration"),
    "jerked for 3 s": ({"jerking": (6, 9)}, True, "motion blur"),
    "bent scans with no point times": ({"hertz": 0.7, "swing_deg": (20, 20, 40)}, False, "motion blur"),
    "turns about one axis": ({"swing_deg": (0, 0, 40)}, True, "one axis only, the LiDAR's z"),
    "hardly turns": ({"swing_deg": (0.5, 0.5, 0.5)}, True, "too little excitation"),
    "no fault: straight scans with no point times": ({"skew": False}, False, ""),
}


class Cast:
    """A drive with its scans at hand, so that casting them is not timed."""

    stamps_assumed = deskewed = False

    def __init__(self, rig, timed=True):
        self.stamps, self._scans = rig.stamps, [scan if timed else replace(scan, times=None) for scan in rig]

    def __len__(self):
        return len(self._scans)

    def __getitem__(self, index):
        return self._scans[index]


def rig(seed, seconds, skew=True, sensor=None, **changes):
    rng, (place, options) = np.random.default_rng([seed, 7]), PLACES[seed % len(PLACES)]
    narrow = place == "courtyard" and seed % 8 == 7
    sensor = sensor or (NarrowSensor(points=12_000) if narrow else SENSORS[seed % len(SENSORS)])
    waving = Waving(
        seconds, tuple(rng.uniform((10, 10, 15), (25, 25, 45))), rng.uniform(0.3, 0.6), rng.uniform(0.2, 0.9)
    )
    sensor = replace(sensor, noise=rng.uniform(0.01, 0.03))
    return WavedRig(SCENES[place](rng, rng, **options), sensor, replace(waving, **changes), seed, skew)


def errors(found, truth):
    """Degrees, milliseconds and degrees a second."""
    turn = Rotation.from_matrix(found.R_imu_lidar @ truth.R_imu_lidar.T).magnitude()
    late, bias = abs(found.time_offset_s - truth.time_offset), np.linalg.norm(found.gyro_bias - truth.gyro_bias)
    return np.array([np.degrees(turn), 1e3 * late, np.degrees(bias)])


def trials(name, seeds, seconds, changes, timed, words):
    counts, healthy = Counter(), []
    for seed in seeds:
        truth = rig(seed, seconds, **changes)
        found = bitloc.calibrate(Cast(truth, timed), truth.imu_log())
        good = (errors(found, truth) < LIMITS).all()
        counts[
            "Healthy and within limits"
            if found.healthy and good
            else "Healthy but not"
            if found.healthy
            else "Unhealthy"
        ] += 1
        counts["Named"] += any(words in problem for problem in found.problems)
        healthy += [errors(found, truth)] * found.healthy
    worst = "{:.2f}°, {:.1f} ms, {:.3f}°/s".format(*np.max(healthy, axis=0)) if healthy else ""
    columns = ("Healthy and within limits", "Healthy but not", "Unhealthy", "Named")
    return {
        "Drive": name,
        "Drives": len(seeds),
        **{column: counts[column] for column in columns},
        "Worst healthy": worst,
    }


def timing(seed, seconds):
    truth = rig(seed, seconds)
    drive, log = Cast(truth), truth.imu_log()
    bitloc.calibrate(drive, log)
    start = time.perf_counter()
    bitloc.calibrate(drive, log)
    taken = time.perf_counter() - start
    return {
        "Scans": len(drive),
        "Drive s": seconds,
        "Calibrating s": f"{taken:.2f}",
        "Times real time": f"{seconds / taken:.0f}",
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--seed", type=int, default=5000, help="of the first drive")
    parser.add_argument("--drives", type=int, default=50, help="well excited")
    parser.add_argument("--faulty", type=int, default=4, help="drives with each fault")
    parser.add_argument("--seconds", type=float, default=20.0, help="of each drive")
    parser.add_argument("--timing", action="store_true", help="print only the speed")
    args = parser.parse_args()
    if args.timing:
        return table("Speed", [timing(args.seed + n, args.seconds) for n in range(3)])
    rows = [trials("well excited", range(args.seed, args.seed + args.drives), args.seconds, {}, True, "")]
    for n, (name, fault) in enumerate(FAULTS.items(), 1):
        first = args.seed + 100 * n + n
        rows.append(trials(name, range(first, first + args.faulty), args.seconds, *fault))
    return table("Calibration", rows)


if __name__ == "__main__":
    main()
