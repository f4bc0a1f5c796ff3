"""The inputs, small and large, made once and kept in a cache folder."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

import bitloc
from benchmarks.calibration import rig
from benchmarks.images import WARPS
from benchmarks.scan_context import ScanContextGicp
from benchmarks.sequences import PRIOR_ERROR
from bitloc.geometry.poses import invert
from bitloc.io.clouds import write_cloud
from bitloc.registration.steps import moved
from bitloc.simulation import SpinningSensor, pictures, simulate
from tests.recordings import EPOCH, cloud, write_bag
from tests.runs import long_states, write_run


@dataclass(frozen=True)
class Size:
    metres: int
    sensor: SpinningSensor
    scans: int
    poses: int
    pixels: int


SIZES = {
    "small": Size(100, SpinningSensor(16, 220), 100, 100, 256),
    "large": Size(1000, SpinningSensor(128, 2300), 50, 100_000, 1024),
}


def save_drive(folder, scans, truth=None):
    (folder / "scans").mkdir(parents=True)
    for n, scan in enumerate(scans):
        write_cloud(folder / f"scans/{n:06d}.pcd", scan)
    np.savetxt(folder / "times.txt", [scan.stamp for scan in scans], "%.6f")
    if truth is not None:
        bitloc.write_trajectory(folder / "poses.tum", bitloc.Trajectory(np.array([s.stamp for s in scans]), truth))


def prepare(folder: Path, size: Size, seed: int):
    """What each job reads. Returns a few words on each input."""
    words = folder / "points.txt"
    if not words.exists():
        words.write_text(f"{round(_drives(folder, size, seed), -2):,}")
        _others(folder, size, seed)
    route = f"{size.metres / 1000:g} km" if size.metres >= 1000 else f"{size.metres} m"
    points = f"{words.read_text()} points"
    return {
        "scans": points, "site": route, "both": f"{points}, {route}", "poses": f"{size.poses:,} poses",
        "images": f"{size.pixels}×{size.pixels}", "rig": f"{size.sensor.beams} beams, 10 s",
    }  # fmt: skip


def _drives(folder, size, seed):
    rng, town = np.random.default_rng(seed), {"kind": "town", "seed": seed, "length": size.metres}
    simulate(**town).save(folder / "map")
    simulate(**town, day=2, rebuilt=1 / 3).save(folder / "rebuilt")
    # The peers cannot deskew, so they get straight scans, and a guess near the truth wherever they need one.
    straight = simulate(**town, skew=False)
    ScanContextGicp.of(straight, straight.trajectory).save(folder / "baseline.npz")
    for name, spacing in (("drive", 0.8), ("spread", size.metres / size.scans)):
        for kind, skew in ((name, True), (f"straight-{name}", False)):
            drive = simulate(**town, day=1, reverse=True, spacing=spacing, sensor=size.sensor, skew=skew)
            scans = [drive[n] for n in range(min(size.scans, len(drive)))]
            save_drive(folder / kind, scans, drive.trajectory.poses[: len(scans)])
    drive, truth = bitloc.open_drive(folder / "drive"), bitloc.read_trajectory(folder / "drive/poses.tum").poses
    np.savez(
        folder / "guesses.npz",
        on_map=[moved(pose, rng.normal(0, PRIOR_ERROR / 2)) for pose in truth],
        steps=[moved(step, rng.normal(0, PRIOR_ERROR)) for step in invert(truth[:-1]) @ truth[1:]],
    )
    np.savetxt(folder / "guess.txt", np.load(folder / "guesses.npz")["steps"][0])
    (folder / "bins").mkdir()
    for n, scan in enumerate(drive):
        np.column_stack([scan.points, scan.intensity]).astype("<f4").tofile(folder / f"bins/{n:06d}.bin")
    messages = [("/points", cloud(s.points, EPOCH + s.stamp, "ouster", s.times, s.intensity)) for s in drive]
    write_bag(folder / "ros1.bag", messages)
    return int(np.mean([len(scan) for scan in drive]))


def _others(folder, size, seed):
    truth = write_run(folder / "run", long_states(size.poses))
    bitloc.write_trajectory(folder / "truth.tum", truth)
    rows = np.genfromtxt(folder / "run/scans.csv", delimiter=",", skip_header=1, usecols=(1, *range(3, 10)))
    np.savetxt(folder / "run/poses.tum", rows[np.isfinite(rows).all(axis=1)], "%.6f")

    from skimage import color, data, transform

    rng, (*motion, lighting, noise) = np.random.default_rng(seed), WARPS["homography, lighting, noise"]
    photograph = transform.resize(color.rgb2gray(data.immunohistochemistry()), (size.pixels, size.pixels))
    views = pictures.views(photograph, pictures.random_flow(rng, photograph.shape, *motion, 80), order=3)[:2]
    for name, view in zip(("source", "target"), views, strict=True):
        grey = np.round(255 * pictures.exposed(rng, view, lighting, noise)).clip(0, 255)
        Image.fromarray(grey.astype(np.uint8)).save(folder / f"{name}.png")

    waved = rig(4 * seed + 1, 10.0, sensor=replace(size.sensor, up_deg=22.5, down_deg=-22.5))
    save_drive(folder / "waved", list(waved))
    np.savetxt(folder / "imu.csv", waved.imu_log(), "%.6f", ",", header="stamp,gx,gy,gz,ax,ay,az", comments="")
