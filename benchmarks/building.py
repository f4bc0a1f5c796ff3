"""Sites from each kind of source, and updates.

python -m benchmarks.building [bare slam utm update] [--seed N]
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import bitloc
from benchmarks.sites import command, place
from benchmarks.tables import table
from bitloc.geometry.poses import make_pose, pose_difference, transform
from bitloc.io.clouds import write_cloud
from bitloc.mapping.keyframes import select_keyframes
from bitloc.mapping.skew import settle_skew
from bitloc.simulation import simulate

UTM = make_pose(np.eye(3), np.array([500_000, 4_000_000, 0]))


def saved(folder, *arguments, **options):
    if not (folder / "poses.tum").exists():
        shutil.rmtree(folder, ignore_errors=True)
        simulate(*arguments, **options).save(folder)
    return folder


def errors(step, drive, frame=None):
    """Metres for each scan; infinite without a pose. One that is over 5° off is never within half a metre."""
    found = []
    for scan, truth in zip(bitloc.open_drive(drive), bitloc.read_trajectory(drive / "poses.tum").poses, strict=True):
        pose = step(scan).T_map_sensor
        distance, angle = (
            (np.inf, 0) if pose is None else pose_difference(pose, truth if frame is None else frame @ truth)
        )
        found.append(max(distance, 0.5) if angle > 5 else distance)
    return np.array(found)


def outcome(found):
    return f"{np.mean(found < 0.5):.1%} / {np.sum(np.isfinite(found) & (found > 2))}"


def bare(args):
    rows = []
    for name in ("nclt", "kitti", "town", "corridor"):
        where = place(name, args.seed, args.data, args.cache)
        cloud, site, query = where.folder / "merged.pcd", where.folder / "bare", where.drives / "query"
        keyframes = settle_skew(select_keyframes(*where.drive("map")))
        write_cloud(cloud, bitloc.Scan(np.vstack([transform(k.pose, k.straighten(k.raw()).points) for k in keyframes])))
        row = {"Map": name, "Build, s": f"{command('build', cloud, '-o', site):.0f}"}
        found = errors(bitloc.Site.load(site).locate, query)
        row |= {"Single scans, right / wrong": outcome(found), "Median, cm": f"{100 * np.median(found):.1f}"}
        start = where.drive("query")[1].poses[0] @ make_pose(Rotation.from_rotvec([0, 0, 0.2]).as_matrix(), (1, 0.5, 0))
        for source, arguments in (
            ("cloud", [cloud]),
            ("drive", [where.drives / "map", "--poses", where.drives / "map/poses.tum"]),
        ):
            seconds = command("build", *arguments, "-o", site, "--preset", "none")
            tracked = errors(bitloc.Localizer(bitloc.Site.load(site), start).update, query)
            row[f"`none` from the {source}: s; tracked"] = f"{seconds:.1f}; {outcome(tracked)}"
        rows.append(row)
    table("From a bare map", rows)


def slam(args):
    drives = {
        f"1 km loop, seed {seed}": saved(args.cache / f"loop-{seed}", "town", seed, loop=True)
        for seed in range(args.seed, args.seed + 3)
    }
    drives["Courtyard, 70° sensor"] = saved(args.cache / f"walk-{args.seed}", "courtyard", args.seed, spacing=0.12)
    drives["Car park"] = saved(args.cache / f"decks-{args.seed}", "car_park", args.seed, spacing=0.3)
    drives["Orchard"] = saved(
        args.cache / f"rows-{args.seed}", "orchard", args.seed, spacing=0.15, rows=4, row_length=30
    )
    drives |= {"KITTI": args.data / "kitti/map", "NCLT": args.data / "nclt/map"}
    rows = []
    for name, drive in drives.items():
        seconds = command("build", drive, "-o", args.cache / "slam", "--preset", "none")
        ours, reference = bitloc.Site.load(args.cache / "slam").trajectory, bitloc.read_trajectory(drive / "poses.tum")
        a, b = (
            poses[:, :3, 3] - poses[:, :3, 3].mean(axis=0) for poses in (ours.poses, reference.at(ours.stamps, 1)[0])
        )
        rms = np.sqrt(np.mean(np.sum((Rotation.align_vectors(b, a)[0].apply(a) - b) ** 2, axis=1)))
        rows.append(
            {
                "Drive": name,
                "Scans used": f"{len(ours)} of {len(reference)}",
                "RMS, m": f"{rms:.3f}",
                "Seconds": f"{seconds:.0f}",
            }
        )
    table("Without poses, as a map-only site", rows)


def utm(args):
    where, moved = place("town", args.seed, args.data, args.cache), args.cache / "utm.tum"
    where.build()
    trajectory = where.drive("map")[1]
    bitloc.write_trajectory(moved, bitloc.Trajectory(trajectory.stamps, UTM @ trajectory.poses))
    command("build", where.drives / "map", "--poses", moved, "-o", args.cache / "utm")
    here = errors(bitloc.Site.load(where.site).locate, where.drives / "query")
    there = errors(bitloc.Site.load(args.cache / "utm").locate, where.drives / "query", UTM)
    both = np.isfinite(here + there)
    table(
        "In UTM",
        [
            {
                "At the origin": outcome(here),
                "Shifted": outcome(there),
                "Greatest change of an error, mm": f"{1e3 * abs(here[both] - there[both]).max():.2f}",
            }
        ],
    )


def update(args):
    rows = []
    for seed in range(args.seed, args.seed + 2):
        where, site = place("town", seed, args.data, args.cache), args.cache / "updated"
        drive = saved(where.folder / "rebuilt", "town", seed, day=2, rebuilt=1 / 3)
        query = saved(where.folder / "after", "town", seed, day=3, rebuilt=1 / 3, reverse=True, spacing=4)
        build_s = where.build()
        shutil.rmtree(site, ignore_errors=True)
        shutil.copytree(where.site, site)
        seconds = command("update", site, drive)
        before, after = (outcome(errors(bitloc.Site.load(each).locate, query)) for each in (where.site, site))
        rows.append(
            {
                "Seed": seed,
                "Before, right / wrong": before,
                "After": after,
                "Build, s": f"{build_s:.1f}",
                "Update, s": f"{seconds:.1f}",
                "Share": f"{seconds / build_s:.2f}",
            }
        )
    table("After a third of a town is rebuilt", rows)


def main():
    parts = {part.__name__: part for part in (bare, slam, utm, update)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--seed", type=int, default=404)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("BITLOC_DATA"), required="BITLOC_DATA" not in os.environ
    )
    parser.add_argument("--cache", type=Path, help="keep drives and sites here, and reuse them")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.cache = args.cache or Path(scratch)
        bitloc.run_demo(Path(scratch) / "warm-up", length=60, steps=1)  # so that no timing includes compiling
        bitloc.update(Path(scratch) / "warm-up/site", Path(scratch) / "warm-up/map")
        for name in args.parts:
            parts[name](args)


if __name__ == "__main__":
    main()
