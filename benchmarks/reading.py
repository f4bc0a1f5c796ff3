"""Time reading whole drives, opening included, beside KISS-ICP's loaders and beside the bytes alone.

Run it as `python -m benchmarks.reading`. Files are in the page cache, and each reader has run once before.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import lz4.frame
import numpy as np
import zstandard
from kiss_icp.datasets.generic import GenericDataset
from kiss_icp.datasets.rosbag import RosbagDataset
from llvmlite import binding

import bitloc
from benchmarks.tables import table
from bitloc.io.bags.mcap import McapFile
from bitloc.io.bags.ros1 import Ros1File
from bitloc.io.clouds import write_cloud
from bitloc.simulation import SpinningSensor, simulate
from tests.recordings import EPOCH, cloud, imu, write_bag

SENSORS = {"small": (SpinningSensor(16, 900), 600), "large": (SpinningSensor(128, 1024), 100)}
BAGS = {
    "ROS 1": "ros1.bag",
    "ROS 1, lz4": "lz4.bag",
    "ROS 2, sqlite3": "sqlite3",
    "MCAP": "plain.mcap",
    "MCAP, zstd": "zstd.mcap",
}
FOLDERS = {"`.bin` folder": ".bin", "PCD folder": ".pcd", "PLY folder": ".ply"}


def write(name, scans, count, folder):
    """Bags have Ouster's 48-byte points and a 100 Hz IMU; folders have x, y, z, intensity and, but for .bin, time."""
    if name in BAGS:
        records = []
        for index in range(count):
            scan, stamp = scans[index % len(scans)], EPOCH + index / 10
            records += [("/imu", imu(stamp + tick / 100)) for tick in range(10)]
            records.append(("/points", cloud(scan.points, stamp, "ouster", scan.times, scan.intensity)))
        return write_bag(folder / BAGS[name], records)
    for index in range(count):
        scan, file = scans[index % len(scans)], folder / f"{index:06d}{FOLDERS[name]}"
        if file.suffix == ".bin":
            np.column_stack([scan.points, scan.intensity]).astype("<f4").tofile(file)
        else:
            write_cloud(file, scan)
    return folder


def ours(path):
    drive = bitloc.open_drive(path)
    return sum(len(drive[index]) for index in range(len(drive)))


def through(loader):
    def read(path):
        with contextlib.redirect_stdout(io.StringIO()):
            drive = loader(path, None)
            return sum(len(drive[index][0]) for index in range(len(drive)))

    return read


def bytes_reader(path):
    """Reading every byte a megabyte at a time or, of a compressed bag, reading and unpacking each chunk."""
    if path.stem not in ("lz4", "zstd"):
        buffer = bytearray(1 << 20)

        def read(path):
            for file in sorted(path.iterdir()) if path.is_dir() else [path]:
                with open(file, "rb", buffering=0) as stream:
                    while stream.readinto(buffer):
                        pass

        return read
    chunks = (Ros1File if path.suffix == ".bag" else McapFile)(path).chunks
    unpack = lz4.frame.decompress if path.stem == "lz4" else zstandard.ZstdDecompressor().decompress

    def read_and_unpack(path):
        with open(path, "rb") as stream:
            for chunk in chunks:
                stream.seek(chunk.start)
                unpack(stream.read(chunk.packed))

    return read_and_unpack


def compare(name, path, count, repeats):
    readers = [ours, through(GenericDataset if name in FOLDERS else RosbagDataset), bytes_reader(path)]
    points = [reader(path) for reader in readers]
    assert points[0] == points[1], "the readers disagree"
    best = np.full(len(readers), np.inf)
    for _ in range(repeats):
        for at, reader in enumerate(readers):
            start = time.process_time()
            reader(path)
            best[at] = min(best[at], 1e3 * (time.process_time() - start) / count)
    mine, theirs, raw = best
    return {
        "Drive": name, "Points a scan": f"{points[0] // count:,}", "bitloc ms": f"{mine:.3f}",
        "KISS-ICP ms": f"{theirs:.3f}", "Bytes ms": f"{raw:.3f}", "Times as fast as KISS-ICP": f"{theirs / mine:.1f}",
        "Times the bytes": f"{mine / raw:.1f}",
        "Target": "met" if theirs >= 2 * mine or mine <= 1.5 * raw else "missed",
    }  # fmt: skip


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reading", description=__doc__)
    parser.add_argument("only", nargs="*", help="words in the names of the drives to time; default: all")
    parser.add_argument("--repeats", type=int, default=5, help="the fastest counts; default: %(default)s")
    args = parser.parse_args()
    print(f"Processor: {binding.get_host_cpu_name()}. Processor time for each scan.")
    rows = []
    for sensor, count in SENSORS.values():
        drive = simulate("town", 202, length=100, spacing=10, sensor=sensor)
        scans = [drive[index] for index in range(8)]
        for name in (*BAGS, *FOLDERS):
            if not args.only or any(word in name for word in args.only):
                with tempfile.TemporaryDirectory() as folder:
                    rows.append(compare(name, write(name, scans, count, Path(folder)), count, args.repeats))
    table("Reading", rows)


if __name__ == "__main__":
    main()
