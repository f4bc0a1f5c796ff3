"""Print the tables of docs/images.md."""

import argparse
import time
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from scipy.stats import rankdata
from skimage import color, data

import bitloc
from benchmarks.registrars import METHODS
from benchmarks.registration import median_ms
from benchmarks.tables import table
from bitloc.geometry.poses import invert
from bitloc.geometry.trajectory import Trajectory
from bitloc.registration.images.fallback import by_sift, flow_through
from bitloc.simulation import SCENES, Paint, SimulatedDrive, SpinningSensor, pictures

PHOTOGRAPHS = (
    "astronaut", "brick", "camera", "chelsea", "clock", "coffee", "coins", "grass", "gravel", "immunohistochemistry",
    "moon", "page", "rocket", "text",
)  # fmt: skip
# The shift, strain and ripple of the flow, then the change of lighting and the noise.
WARPS = {
    "homography": (20, 0.1, 0, 0.0, 0.0),
    "homography, lighting, noise": (20, 0.1, 0, 0.2, 0.01),
    "ripples, lighting, noise": (20, 0.1, 4, 0.2, 0.01),
    "turns to 40°, lighting, noise": (40, 0.7, 0, 0.2, 0.01),
}
BORES = (("tunnel", {}), ("gallery", {}), ("gallery", {"bend_radius": 80.0}), ("pipe", {}))
SENSORS = (SpinningSensor(16, 1800, 15, -15), SpinningSensor(), SpinningSensor(64, 1024, 22.5, -22.5))
WALLS = {
    "patches on a fifth": Paint(),
    "patches on 3%": Paint(0.03),
    "stains with no edges": Paint(0.0, stains=0.3),
    "blank": Paint(0.0),
    "blank, dirty window": Paint(0.0, dirt=0.5),
}


def photograph_pairs(warp, seed):
    *motion, lighting, noise = warp
    for number, name in enumerate(PHOTOGRAPHS):
        image, rng = getattr(data, name)(), np.random.default_rng([seed, number])
        image = color.rgb2gray(image) if image.ndim == 3 else image / 255
        source, target, flow = pictures.views(image, pictures.random_flow(rng, image.shape, *motion, 80), order=3)
        yield *(pictures.exposed(rng, view, lighting, noise) for view in (source, target)), flow


def dis(source, target):
    frames = (np.round(255 * image).astype(np.uint8) for image in (source, target))
    return cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(*frames, None).transpose(2, 0, 1)


def sift(source, target):
    homography, still = by_sift(cv2, source, target), np.zeros((2, *source.shape), np.float32)
    return still if homography is None else flow_through(homography, still)


def auc(heat, bad):
    """The chance that a bad pixel is colder than a good one."""
    count = bad.sum()
    return (rankdata(-heat)[bad].sum() - count * (count + 1) / 2) / (count * (len(bad) - count)) if count else np.nan


def photographs(name, seed):
    """Over the pixels that stay in the picture."""
    rows = []
    for source, target, truth in photograph_pairs(WARPS[name], seed):
        fit, places = bitloc.register_images(source, target), np.indices(source.shape) + truth[::-1]
        inside = ((places >= 0) & (places <= np.reshape(source.shape, (2, 1, 1)) - 1)).all(axis=0)
        flows = fit.flow.transpose(2, 0, 1), dis(source, target), sift(source, target)
        rows.append(np.array([*(np.hypot(*(flow - truth)) for flow in flows), fit.observability])[:, inside][:, ::3])
    (mine, *theirs, heat), bad = np.hstack(rows), np.hstack(rows)[0] > 1
    each = [auc(row[3], row[0] > 1) for row in rows if np.mean(row[0] > 1) > 0.01]
    return {
        "Warp": name, "Median error": f"{np.median(mine):.3f}",
        "Worst photograph's": f"{max(np.median(row[0]) for row in rows):.2f}",
        "Over 1 pixel": f"{bad.mean():.1%}", "AUC": f"{auc(heat, bad):.3f}" if bad.any() else "",
        "Worst photograph's AUC": f"{min(each):.2f}" if each else "",
        **{peer: f"{np.median(e):.3f}, {np.mean(e > 1):.1%}" for peer, e in zip(("DIS", "SIFT"), theirs, strict=True)},
    }  # fmt: skip


class Surging(SimulatedDrive):
    """Its speed swings between a standstill and twice the route's, so that no motion model could carry it."""

    def poses_at(self, stamps):
        return super().poses_at(stamps + 1.5 * np.sin(stamps / 1.5))


def tunnel_drive(seed, paint, count):
    rng, (name, options) = np.random.default_rng([seed, 12]), BORES[seed % len(BORES)]
    scene, speed = SCENES[name](rng, rng, length=count, **options), 1.0 if name == "pipe" else rng.uniform(3, 5)
    scene = replace(scene, route=replace(scene.route, speed=speed))
    drive = Surging(scene, SENSORS[seed % len(SENSORS)], speed / 10, False, True, (seed, 0))
    drive.paint = paint
    return [drive[n] for n in range(count)], Trajectory(drive.stamps[:count], drive.trajectory.poses[:count])


def followed(scans):
    odometry = bitloc.Odometry()
    return [odometry.update(scan) for scan in scans]


def tunnels(name, seeds, count):
    measured, misses, drifts, peer_misses = [], [], [], []
    for seed in seeds:
        scans, truth = tunnel_drive(seed, WALLS[name], count)
        estimates, steps = followed(scans), invert(truth.poses[:-1]) @ truth.poses[1:]
        poses, driven = (
            np.array([each.T_map_sensor for each in estimates]),
            np.linalg.norm(steps[:, :3, 3], axis=1).sum(),
        )
        seen = np.array(
            [all(way.kind == "rotation" and abs(way.axis[2]) < 0.5 for way in each.weak) for each in estimates[1:]]
        )
        seen &= [each.state != "coasting" for each in estimates[1:]]
        measured += list(seen)
        seen[1:] &= seen[:-1]  # the first step after a gap also mends the drift in it
        misses += list(abs((invert(poses[:-1]) @ poses[1:] - steps)[seen, 0, 3]))
        drifts.append(abs(invert(truth.poses[-1]) @ truth.poses[0] @ poses[-1])[0, 3] / driven)
        for n in range(5, count - 1, 20):  # the peer is given the last true step as its guess
            pose = METHODS["small_gicp GICP"](scans[n + 1].points, scans[n].points, steps[n - 1], 1)
            peer_misses.append(abs(pose - steps[n])[0, 3])
    some = (
        f"{100 * np.median(misses):.1f} / {100 * np.percentile(misses, 99):.1f} / {100 * max(misses):.1f} cm"
        if misses
        else ""
    )
    return {
        "Walls": name, "Steps": len(measured), "Measured": f"{np.mean(measured):.1%}",
        "Error: median / 99% / worst": some,
        "Drift along it: median / worst": f"{np.median(drifts):.2%} / {max(drifts):.2%}" if misses else "",
        "GICP's median error": f"{100 * np.median(peer_misses):.0f} cm",
    }  # fmt: skip


def timing(seed):
    calls, rows = {"`register_images`": bitloc.register_images, "DIS": dis, "SIFT and RANSAC": sift}, []
    # The first has black areas, which set off the fallback. The second does not.
    for photograph, (*images, _) in zip(PHOTOGRAPHS[:2], photograph_pairs(WARPS["homography"], seed), strict=False):
        rows += [(f"{name}, {photograph}, 512×512", median_ms(partial(run, *images), 5)) for name, run in calls.items()]
    for drive in (4 * seed + n for n in (0, 4, 8)):
        scans = tunnel_drive(drive, Paint(), 50)[0]
        for label, shown in (("markings", scans), ("no intensity", [replace(scan, intensity=None) for scan in scans])):
            followed(shown[:3])
            start = time.perf_counter()
            followed(shown)
            beams = SENSORS[drive % len(SENSORS)].beams
            rows.append(
                (f"`Odometry.update`, {beams} beams, {label}", 1e3 * (time.perf_counter() - start) / len(scans))
            )
    return [{"Call": name, "ms": f"{ms:.1f}"} for name, ms in rows]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("--seed", type=int, default=7000, help="of the warps, and of the first tunnel")
    parser.add_argument("--tunnels", type=int, default=8, help="with each kind of wall; 0 for none")
    parser.add_argument("--scans", type=int, default=120, help="in each tunnel")
    parser.add_argument("--no-photographs", action="store_true")
    parser.add_argument("--timing", action="store_true", help="print only the speed")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    if args.timing:
        return table("Speed", timing(args.seed))
    if not args.no_photographs:
        table("Warped photographs", [photographs(name, args.seed) for name in WARPS])
    if seeds := range(args.seed, args.seed + args.tunnels):
        table("Tunnels", [tunnels(name, seeds, args.scans) for name in WALLS])
    return None


if __name__ == "__main__":
    main()
