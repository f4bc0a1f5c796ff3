"""The published presets beside the default: errors at the reduced size; size, speed and exactness at the full one."""

import argparse
import os
import shutil
import tempfile
import timeit
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import bitloc
from benchmarks.distilling import distilled
from benchmarks.sites import Place
from benchmarks.tables import table
from bitloc.engine.diffusion import FRAMES, POSE_SIZE
from bitloc.engine.forms import supported_forms
from bitloc.engine.real_operations import Attend, BinaryProduct, Product, cells
from bitloc.geometry.poses import pose_difference
from bitloc.learning.paper.export import export
from bitloc.learning.paper.leaves import as_stored
from bitloc.learning.paper.metrics import MetricsLog
from bitloc.learning.paper.model import PoseDiffusion
from bitloc.learning.paper.recipes import FULL, RECIPES, SMALL
from bitloc.learning.paper.trainer import Course
from bitloc.progress import silent
from bitloc.research import material, study
from bitloc.research.running import summary
from bitloc.simulation import simulate
from bitloc.site import layout
from bitloc.site.diffusion_proposer import DiffusionProposer

NAMES = ("bhvit", "biloc", "diffloc", "biloc-paper", "reactnet", "binaryvit")
NCLT_REVISITED = np.arange(260, 463)


def stretch(name, args, cache):
    """About 200 m of route, which is what a reduced 1-bit network can learn in minutes; or, with --whole, all of it."""
    folder = cache / f"{name}-{args.seed}-{'whole' if args.whole else 'part'}"
    for day, part in enumerate(("map", "query")):
        if (folder / part).exists():
            continue
        if name == "town":
            length = {} if args.whole else {"length": 200}
            simulate(name, args.seed, day=day, reverse=bool(day), spacing=1.0, **length).save(folder / part)
            continue
        drive, truth = Place(name, args.data / name, folder).drive(part)
        kept = np.arange(len(drive)) if args.whole or day else NCLT_REVISITED
        (folder / part / "scans").mkdir(parents=True)
        for n in kept:
            shutil.copy(drive.files[n], folder / part / "scans")
        np.savetxt(folder / part / "times.txt", drive.stamps[kept], "%.6f")
        bitloc.write_trajectory(folder / part / "poses.tum", bitloc.Trajectory(truth.stamps[kept], truth.poses[kept]))
    return Place(name, folder, folder)


def opened(where, size, journal, steps=None, device="cpu"):
    data = material.of_drives([where.drive("map")], {"query": where.drive("query")}, size, journal, silent)
    course = Course(data.lessons, MetricsLog(where.folder / "study/training.csv"), silent, steps, device)
    return study.Study(data, course, journal, RECIPES["bhvit" if size == FULL else "bhvit-small"])


def default_site(where, seed):
    if not (folder := where.folder / f"site-{seed}").joinpath("site.json").exists():
        bitloc.build(*where.drive("map"), folder, seed=seed)
    return bitloc.Site.load(folder)


def default_errors(where, site, name, seed):
    """Of the default preset's first hypothesis, on the frames that the others are scored on."""
    drive, truth = where.drive("query")
    found = np.array([each[0].T_map_sensor for each in site.propose_batch(drive, 1)])
    metres, degrees = pose_difference(found[4:], truth.poses[4:])
    return {"model": name, "seed": seed, "position_m": metres.mean(), "angle_deg": degrees.mean()}


def accuracy(where, args):
    with study.open_folder(where.folder / "study") as journal:
        work, rows = opened(where, FULL if args.full else SMALL, journal, args.steps, args.device), []
        for name in (name for name in args.presets if name != "fast"):
            recipes = {name: RECIPES[name + "-small" * (not args.full)]}
            rows += work.compare(recipes, 1 if name == "diffloc" else args.seeds)
            print(where.name, summary(rows).splitlines()[-1], flush=True)
    rows += [
        default_errors(where, default_site(where, seed), "fast", seed)
        for seed in range(args.seeds * ("fast" in args.presets))
    ]
    print(f"\n## {where.name}\n\n{summary(rows)}")
    print({name: [round(float(r["position_m"]), 1) for r in rows if r["model"] == name] for name in args.presets})


def guided(where, args):
    """The default preset with and without BiLoc's objective, on the same samples."""
    with study.open_folder(where.folder / "study") as journal:
        work, site, rows = opened(where, SMALL, journal), default_site(where, 0), []
        for seed, teacher in product(range(args.seeds), (None, work.teacher)):
            taught = replace(
                site, finder=replace(site.finder, proposer=distilled(site, work.course.lessons, teacher, seed))
            )
            rows.append(default_errors(where, taught, "fast, guided" if teacher else "fast", seed))
    print(f"\n## {where.name}\n\n{summary(rows)}")


def operations(graph):
    """Binary and real multiply-adds."""
    shapes, counts = graph.shapes(), np.zeros(2)
    for op in graph.operations:
        (_, given, inputs), (_, tokens, outputs) = shapes[op.source], shapes[op.target]
        if isinstance(op, BinaryProduct | Product):
            taps = cells(op.window, given).shape[1]
            counts[int(isinstance(op, Product))] += tokens * outputs * taps * inputs / getattr(op, "groups", 1)
        elif isinstance(op, Attend):
            counts[1] += 2 * tokens * outputs * shapes[op.others[0]][1]
    return counts


def milliseconds(function, repeat):
    function()
    return 1e3 * np.median(timeit.repeat(function, number=1, repeat=repeat))


@torch.inference_mode()
def cost(model, lessons, images, noise):
    packed, repeat = export(model), 30 if model.recipe.binary or model.recipe.size != FULL else 2
    counts = FRAMES * operations(packed.encoder) + len(packed.clocks) * operations(packed.denoiser)
    size = layout.diffusion_parts(DiffusionProposer(lessons.grid, lessons.code, packed, None))[1]["zstd"].size
    row = {"MB": f"{size / 1e6:.2f}", "Binary MMAC": f"{counts[0] / 1e6:.0f}", "Real MMAC": f"{counts[1] / 1e6:.0f}"}
    for form in supported_forms():
        engine = replace(packed, form=form.name)
        took = milliseconds(lambda e=engine: e.sample(np.array([[e.encode(i) for i in images]]), noise), repeat)
        row[f"{form.name} ms"] = f"{took:.1f}"
    x, z = torch.from_numpy(images)[None], torch.from_numpy(noise).float()
    return row | {"torch ms": f"{milliseconds(lambda: model.sample(model.features(x), z), min(repeat, 5)):.0f}"}


@torch.inference_mode()
def agreement(model, trial, code):
    """The share of windows whose packed pose is within 1 cm of torch's."""
    packed, stored = export(model), as_stored(model, model.recipe.binary)
    images = np.array([trial.image(n) for n in range(len(trial.poses))])
    noise = np.random.default_rng(0).standard_normal((*trial.windows.shape, POSE_SIZE))
    ours = code.decode(packed.sample(np.array([packed.encode(image) for image in images])[trial.windows], noise))
    row = {"Windows": len(noise)}
    for dtype in (torch.float64, torch.float32):
        features = torch.cat(
            [stored.to(dtype).encoder(part.to(dtype))[:, 0] for part in torch.from_numpy(images).split(4)]
        )
        theirs = stored.sample(features[trial.windows], torch.from_numpy(noise).to(dtype))
        gaps = pose_difference(ours, code.decode(theirs.double().numpy()))[0].max(axis=1)
        row |= {f"Within 1 cm of {dtype}": f"{np.mean(gaps < 0.01):.1%}", f"Worst, m ({dtype})": f"{gaps.max():.1g}"}
    return row


def runtime(where):
    """Speed does not depend on training, so only the models whose exactness is checked get a few steps of it."""
    torch.set_num_threads(1)
    costs, agreements = [], []
    for size, suffix in ((FULL, ""), (SMALL, "-small")):
        with tempfile.TemporaryDirectory() as scratch, study.open_folder(where.folder / "study") as journal:
            work = opened(where, size, journal, 4 if size == FULL else None)
            work = replace(work, course=replace(work.course, log=MetricsLog(Path(scratch) / "log")))
            lessons, trial = work.course.lessons, work.material.tests["query"]
            recipe = work.base if size == FULL else RECIPES["biloc-small"]
            trained = work.model("biloc", recipe, 0)
        agreements.append({"Preset": "biloc" + suffix} | agreement(trained, trial, lessons.code))
        images = np.array([trial.image(n) for n in trial.windows[0]])
        noise = np.random.default_rng(0).standard_normal((1, FRAMES, POSE_SIZE))
        for name in ("diffloc", "reactnet", "binaryvit", "biloc"):
            model = trained if name == "biloc" else PoseDiffusion(RECIPES[name + suffix]).eval()
            costs.append({"Preset": name + suffix} | cost(model, lessons, images, noise))
    table("A window of three frames, one sample, one thread", costs)
    table("Packed and torch", agreements)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("accuracy", "guided", "runtime"))
    parser.add_argument("--sites", nargs="+", choices=("nclt", "town"), default=["nclt", "town"])
    parser.add_argument("--presets", nargs="+", default=[*NAMES, "fast"])
    parser.add_argument("--seed", type=int, default=505, help="of the simulated town")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--full", action="store_true", help="train at full size")
    parser.add_argument("--whole", action="store_true", help="on 1 km of route")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--data", type=Path, default=os.environ.get("BITLOC_DATA"))
    parser.add_argument("--cache", type=Path, help="keep drives and models here, and reuse them")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        places = [stretch(name, args, args.cache or Path(scratch)) for name in args.sites]
        if args.part == "runtime":
            with threadpool_limits(1):
                runtime(places[0])
        else:
            for where in places:
                (accuracy if args.part == "accuracy" else guided)(where, args)


if __name__ == "__main__":
    main()
