"""Print the registration tables of docs/benchmarks.md."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
from llvmlite import binding
from scipy.linalg import null_space
from scipy.spatial.transform import Rotation

import bitloc
from benchmarks.registrars import METHODS
from benchmarks.sequences import KINDS, PRIOR_ERROR, Pair, axis_error_deg, sequence, split_error, turned
from benchmarks.sites import command
from benchmarks.tables import table
from bitloc.geometry.poses import invert, make_pose, pose_difference
from bitloc.registration.steps import moved, step_between

CHI2_95 = 12.592  # six degrees of freedom


def is_right(pose, truth):
    distance, angle = pose_difference(pose, truth)
    return (distance < 0.5) & (angle < 5)


def real_pairs(data, rng):
    def pair(source, target, truth):
        return Pair(source.points, target.points, truth, moved(truth, rng.normal(0, PRIOR_ERROR)), np.zeros((0, 6)))

    scans = (bitloc.read_scan(data / f"pair/{name}.ply") for name in ("source", "target"))
    found = {"pair": [pair(*scans, np.loadtxt(data / "pair/T_target_source.txt"))]}
    for name in ("kitti/full", "kitti/map", "nclt/query"):
        posed = zip(
            bitloc.open_drive(data / name), bitloc.read_trajectory(data / name / "poses.tum").poses, strict=True
        )
        found[name] = [pair(b, a, invert(T_a) @ T_b) for (a, T_a), (b, T_b) in pairwise(posed)]
    return found


def median_ms(call, repeats):
    call()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return 1e3 * np.median(seconds)


def speed(name, pairs):
    row, pairs = {"Scans": name, "Points": f"{np.mean([len(pair.source) for pair in pairs]):,.0f}"}, pairs[:16]
    for threads in (1, 2):
        mine, theirs = (
            np.mean([median_ms(lambda p=p, m=m, t=threads: m(p.source, p.target, p.guess, t), 5) for p in pairs])
            for m in (METHODS["bitloc"], METHODS["small_gicp GICP"])
        )
        row[f"{threads} thread{'s' * (threads - 1)}: ms, GICP ms, times as fast"] = (
            f"{mine:.1f}, {theirs:.0f}, {theirs / mine:.1f}"
        )
    return row


def real_accuracy(name, pairs):
    fits = [bitloc.register(pair.source, pair.target, pair.guess) for pair in pairs]
    truths, found = np.array([pair.truth for pair in pairs]), np.array([fit.converged for fit in fits])
    theirs = np.array([METHODS["small_gicp GICP"](pair.source, pair.target, pair.guess, 1) for pair in pairs])

    def errors(poses):
        distance, angle = pose_difference(poses[found], truths[found])
        return f"{100 * np.median(distance):.1f} / {100 * distance.max():.1f} cm, {angle.max():.2f}°"

    return {
        "Scans": name, "Pairs": len(pairs), "No pose": (~found).sum(),
        "Called weak": sum(fit.converged and bool(fit.weak) for fit in fits),
        "Error: median / worst": errors(np.array([fit.T_target_source for fit in fits])), "GICP's": errors(theirs),
        "Inside 95%": f"{np.mean([is_covered(fit, pair) for fit, pair in zip(fits, pairs, strict=True)]):.0%}",
    }  # fmt: skip


def is_covered(fit, pair):
    error = step_between(fit.T_target_source, pair.truth)
    return error @ np.linalg.solve(fit.covariance, error) < CHI2_95


def without_guess(name, pairs, rng):
    outcomes, seconds = Counter(), []
    for pair in pairs[:: max(1, len(pairs) // 20)]:
        turn = make_pose(Rotation.from_quat(rng.normal(size=4)).as_matrix(), np.zeros(3))
        source, start = pair.source @ turn[:3, :3].T, time.perf_counter()
        fit = bitloc.register(source, pair.target)
        seconds.append(time.perf_counter() - start)
        right = is_right(fit.T_target_source, pair.truth @ turn.T)
        flagged = fit.ambiguous or fit.weak
        outcomes["No pose" if not fit.converged else "Right" if right else "Flagged" if flagged else "Wrong"] += 1
    counts = {outcome: outcomes[outcome] for outcome in ("Right", "Flagged", "No pose", "Wrong")}
    return {"Scans": name, **counts, "Median ms": f"{1e3 * np.median(seconds):.0f}"}


def diagnosis(kind, pairs):
    rows = []
    for pair in pairs:
        fit = bitloc.register(pair.source, pair.target, pair.guess)
        (seen, slid), basis = (
            split_error(pair, fit.T_target_source),
            null_space(pair.unseen) if len(pair.unseen) else None,
        )
        covariance = fit.covariance if basis is None else basis @ basis.T @ fit.covariance @ basis @ basis.T
        deviations = [np.sqrt(np.linalg.eigvalsh(covariance[at, at])[-1]) for at in (slice(3), slice(3, 6))]
        sizes = [np.linalg.norm(part) for part in (seen[:3], seen[3:], slid[:3])]
        rows.append((axis_error_deg(pair, fit.weak), is_covered(fit, pair), *sizes, *deviations))
    rows = np.array(rows) * (1, 1, 100, 180 / np.pi, 100, 100, 180 / np.pi)
    exact = rows[rows[:, 0] < 5]
    axis, _, cm, deg, slid, deviation_cm, deviation_deg = exact.max(axis=0)
    return {
        "Scene": kind, "Unseen": len(pairs[0].unseen), "Exactly reported": f"{len(exact)} of {len(rows)}",
        "Axis": f"{axis:.1f}°", "Seen error": f"{cm:.1f} cm, {deg:.2f}°", "Slide": f"{slid:.1f} cm",
        "Inside 95%": f"{rows[:, 1].mean():.0%}", "Seen deviation": f"{deviation_cm:.1f} cm, {deviation_deg:.2f}°",
    }  # fmt: skip


def contest(name, folder, cases, per_sequence):
    """`cases` are the saved pairs, without their points."""
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-m", "benchmarks.registrars", name, folder], check=True, env=one_thread)
    with np.load(folder / "answers.npz") as saved:
        poses, seconds, peak_mb = saved["poses"], saved["seconds"], saved["peak_mb"]
    truths = np.array([case.truth for case in cases])
    (distance, angle), right, causes = pose_difference(poses, truths), is_right(poses, truths), Counter()
    for n in np.flatnonzero(~right):
        seen = split_error(cases[n], poses[n])[0] if np.isfinite(poses[n]).all() and distance[n] < 20 else np.ones(6)
        still = np.linalg.norm(poses[n, :3, 3]) < 0.3 * np.linalg.norm(truths[n, :3, 3])
        along_unseen = np.linalg.norm(seen[:3]) < 0.5 and np.linalg.norm(seen[3:]) < np.radians(5)
        causes["fell back to no motion" if still else "slid along an unseen direction" if along_unseen else "lost"] += 1
    return {
        "Method": name, "Pairs right": f"{right.mean():.1%}",
        "Sequences right throughout": f"{right.reshape(-1, per_sequence).all(axis=1).mean():.1%}",
        "RMS error": f"{np.sqrt(np.mean(distance**2)):.2f} m, {np.sqrt(np.mean(angle**2)):.2f}°",
        "Median ms": f"{1e3 * np.median(seconds):.1f}", "Peak MB": f"{peak_mb:.0f}",
        "Failures": ", ".join(f"{count} {cause}" for cause, count in causes.most_common()) or "none",
    }  # fmt: skip


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.registration", description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("BITLOC_DATA"), help="default: $BITLOC_DATA")
    parser.add_argument("--seed", type=int, default=3000, help="of the first sequence of each kind")
    parser.add_argument("--sequences", type=int, default=12, help="of each kind")
    parser.add_argument("--pairs", type=int, default=4, help="in each sequence")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    print(f"Processor: {binding.get_host_cpu_name()}. First seed: {args.seed}.")
    if args.data:
        real = real_pairs(args.data, rng)
        table("Real scans: speed", [speed(*item) for item in real.items()])
        table("Real scans: accuracy", [real_accuracy(*item) for item in real.items()])
        table("No guess, any rotation", [without_guess(*item, rng) for item in real.items()])
        clouds = args.data / "pair/source.ply", args.data / "pair/target.ply"
        print(f"\n`bitloc register` on pair, no guess: {min(command('register', *clouds) for _ in range(3)):.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        folder, cases, rows = Path(scratch), [], []
        for kind in KINDS:
            seeds = range(args.seed, args.seed + args.sequences)
            pairs = [turned(pair, rng) for seed in seeds for pair in sequence(kind, seed, args.pairs)]
            rows.append(diagnosis(kind, pairs))
            for pair in pairs:
                np.savez(folder / f"pair-{len(cases):06d}", source=pair.source, target=pair.target, guess=pair.guess)
                cases.append(Pair(None, None, pair.truth, pair.guess, pair.unseen))
        table("Degenerate scenes: the diagnosis", rows)
        table("Degenerate scenes: beside the peers", [contest(name, folder, cases, args.pairs) for name in METHODS])


if __name__ == "__main__":
    main()
