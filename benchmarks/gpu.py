"""Print the tables of docs/gpu.md: the GPU beside the CPU and beside torch, on a simulated town."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

import numpy as np

import bitloc
from benchmarks.sites import place
from benchmarks.tables import table
from bitloc.engine.cpu import CpuEngine
from bitloc.engine.devices import DEVICES, require_device
from bitloc.engine.diffusion import FRAMES, ddim, denoiser_input, fixed_noise, sampling_times
from bitloc.engine.graph import INPUT, unpack_bits
from bitloc.geometry.range_image import PoseCode, RangeGrid
from bitloc.jit import core_count
from bitloc.report.evaluation import right_and_wrong
from bitloc.site.diffusion_proposer import DiffusionProposer

_BATCH = 1024
# A process of its own, so that imports and the GPU's start-up count. It prints when each stage first reports.
_BUILD = """
import json, sys, time
import bitloc
drive, site, device, seed = sys.argv[1:]
starts = {}
bitloc.build(drive, drive + "/poses.tum", site, device=device, seed=int(seed),
             progress=lambda stage, done, total: starts.setdefault(stage, time.time()))
print(json.dumps(starts))
"""


def build(town, device, seed):
    """Seconds for each stage, up to the start of the next, and how well the site finds the second drive."""
    path, start = town.folder / f"site-{device}", time.time()
    arguments = [sys.executable, "-c", _BUILD, *map(str, (town.drives / "map", path, device, seed))]
    starts = {"Starting": start} | json.loads(subprocess.run(arguments, check=True, stdout=subprocess.PIPE).stdout)
    seconds, site = np.diff([*starts.values(), time.time()]), bitloc.Site.load(path, device)
    run = {"Device": device, "Seed": seed}
    times = {stage: f"{spent:.1f}" for stage, spent in zip(starts, seconds, strict=True)}
    times |= {"Total": f"{seconds.sum():.1f}", "s per km": f"{1000 * seconds.sum() / site.check.route_m:.1f}"}
    return run | times, run | accuracy(site, *town.drive("query"))


def accuracy(site, drive, reference):
    scans, truths = list(drive), reference.poses
    errors = [
        [np.linalg.norm(h.T_map_sensor[:3, 3] - truth[:3, 3]) for h in found]
        for found, truth in zip(site.propose_batch(scans, 5), truths, strict=True)
    ]
    poses = [site.locate(scan).T_map_sensor for scan in scans]
    verdicts = [right_and_wrong(pose, truth) for pose, truth in zip(poses, truths, strict=True) if pose is not None]
    right, wrong = np.sum(verdicts, axis=0)
    return {
        "Network: median m": f"{np.median([e[0] for e in errors]):.2f}",
        "Best within 5 m": f"{np.mean([e[0] < 5 for e in errors]):.1%}",
        "One of five": f"{np.mean([min(e) < 5 for e in errors]):.1%}",
        "`locate` right": f"{right} of {len(scans)}",
        "Wrong": wrong,
        "Rendered views right": f"{site.check.rendered.right} of {site.check.rendered.views}",
    }


def seconds(function, inputs):
    """Of each call but the first, which warms up."""
    return np.array([timeit.timeit(lambda value=value: function(value), number=1) for value in inputs])[1:]


def proposing(path, scans):
    """By the host's clock, from arrays in the host's memory to eight poses there."""
    sites = [bitloc.Site.load(path, device) for device in DEVICES]
    views, grid = [sites[0].sensor.view(scan) for scan in scans], sites[0].finder.proposer.grid
    many = [views[n % len(views)] for n in range(4 * _BATCH)]
    images = np.array([grid.image(view.points, view.height) for view in many])
    single, batched = [], []
    for device, site in zip(DEVICES, sites, strict=True):
        proposer, repeats = site.finder.proposer, 3 if device == "cpu" else 21
        row = {"Device": device}
        # Each is levelled just before its turn, as in `propose`, which is what decides whether it is in the cache.
        fresh = map(site.sensor.view, scans * 4)
        for name, function, inputs in (
            ("Levelled scan to poses", lambda view, p=proposer: p.propose(view, 8), fresh),
            ("The same, levelled long before", lambda view, p=proposer: p.propose(view, 8), views * 4),
            ("`propose`", site.propose, scans * 2),
            ("`locate`", site.locate, scans),
        ):
            row[name] = "{:.3f} / {:.3f}".format(*np.percentile(1000 * seconds(function, inputs), (50, 99)))
        single.append(row)
        row = {"Device": device}
        for name, function, batch, calls in (
            ("Range images", proposer.propose_images, images, repeats),
            ("Levelled scans", proposer.propose_views, many, repeats),
            ("`propose_batch`", site.propose_batch, scans * 2, 3),
        ):
            row[name] = f"{len(batch) / np.median(seconds(lambda b, f=function: f(b, 8), [batch] * calls)):,.0f}"
        batched.append(row)
    table("One scan, ms: median / 99%", single)
    table("Batches, a second", batched)
    return sites[0].finder.proposer.graph, images


def network(graph, images):
    """Images to sums, both on the device, as one CUDA graph and the wait for it. Both must equal the CPU's."""
    from bitloc.engine.cuda.engine import CudaEngine

    engine = CudaEngine(graph)
    for batch in (1, _BATCH):
        tensors, steps = engine.plan(batch, engine.stream)
        engine.stream.copy(tensors[INPUT], images[:batch])
        ours = engine.stream.record(steps)
        theirs, their_sums = torch_graph(graph, images[:batch])
        our_us, their_us = (1e6 * np.median(timeit.repeat(f, number=1, repeat=300)) for f in (ours, theirs))
        expected = CpuEngine(graph).run(images[:batch])
        assert np.array_equal(engine.stream.download(tensors[graph.operations[-1].target]), expected)
        assert np.array_equal(their_sums.cpu(), expected)
        yield {
            "Batch": batch, "Engine µs": f"{our_us:.0f}", "torch float16 µs": f"{their_us:.0f}",
            "Times as fast": f"{their_us / our_us:.1f}",
        }  # fmt: skip


def torch_graph(graph, images):
    """The same network in float16, with its weights and images made ±1 and its norm folded beforehand."""
    import torch

    from bitloc.learning.layers import hard_sign
    from bitloc.learning.network import as_signs

    first, threshold, last = graph.operations
    x, first_weights, last_weights = (as_signs(bits).cuda().half() for bits in (images, first.weights, last.weights))
    offsets = torch.tensor(threshold.thresholds - 0.5).cuda().half()
    signs = torch.tensor(1 - 2.0 * unpack_bits(threshold.flips)).cuda().half()

    def convolve(x, weights, operation):
        ring = torch.cat([x, x[:, : operation.kernel - operation.stride]], 1)
        return ring.unfold(1, operation.kernel, operation.stride).transpose(2, 3).flatten(2).contiguous() @ weights.T

    def forward():
        return convolve(hard_sign((convolve(x, first_weights, first) - offsets) * signs), last_weights, last)

    return recorded(forward)


def recorded(forward):
    """A function that replays it as a CUDA graph and waits, and the tensor that holds its result."""
    import torch

    forward()
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        result = forward()

    def replay(keep_alive=forward):
        recording.replay()
        torch.cuda.synchronize()

    return replay, result


def published(scans, sensor):
    """Full size and untrained, since speed does not depend on the weights. Ours starts from levelled points in the
    host's memory and ends with a pose there. torch's images are on the device already, and its poses stay there."""
    import torch

    from bitloc.learning.paper.export import export
    from bitloc.learning.paper.model import PoseDiffusion
    from bitloc.learning.paper.recipes import FULL, RECIPES

    views = [sensor.view(scan) for scan in scans]
    windows = [replace(views[n], earlier=(views[n - 4], views[n - 2])) for n in range(4, len(views))]
    grid, teacher = RangeGrid.fitted(*FULL.image, views[0].points.T), PoseDiffusion(RECIPES["diffloc"]).eval().cuda()
    images = torch.tensor(np.array([[grid.project(view.points.T)[0] for view in views[:FRAMES]]])).cuda().half()
    noise, times = torch.tensor(fixed_noise(1)).cuda().half(), sampling_times(teacher.recipe.sampling_steps)
    clocks = teacher.clocks().detach().half()
    teacher.half()

    @torch.no_grad()
    def forward():
        features = teacher.features(images)
        return ddim(
            lambda x, n: teacher.denoiser(denoiser_input(torch, x, clocks[None, None, n], features)), noise, times
        )

    theirs = 1e3 * np.median(timeit.repeat(recorded(forward)[0], number=1, repeat=300))
    for name in ("biloc", "binaryvit", "reactnet"):
        cpu = DiffusionProposer(grid, PoseCode((0, 0, 0), (1, 1, 1)), export(PoseDiffusion(RECIPES[name]).eval()), None)
        gpu = replace(cpu, device="cuda")
        assert np.allclose(gpu.propose(windows[0], 1)[0], cpu.propose(windows[0], 1)[0], atol=1e-6)
        ours = 1e3 * seconds(lambda window, gpu=gpu: gpu.propose(window, 1), windows)
        batch = np.median(seconds(lambda batch, gpu=gpu: gpu.propose_views(batch, 1), [windows] * 4))
        yield {
            "Preset": name, "ms a window: median / 99%": "{:.2f} / {:.2f}".format(*np.percentile(ours, (50, 99))),
            "diffloc float16 ms": f"{theirs:.2f}", "Times as fast": f"{theirs / np.median(ours):.1f}",
            "Windows a second in batches": f"{len(windows) / batch:,.0f}",
        }  # fmt: skip


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--seed", type=int, default=4711, help="of the simulated town")
    parser.add_argument("--cpu-builds", type=int, default=1, help="each with another seed for training")
    parser.add_argument("--gpu-builds", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="keep the drives here, and reuse them; default: a temporary folder")
    args = parser.parse_args()
    try:
        require_device("cuda")
    except bitloc.BitlocError as error:
        parser.error(str(error))
    if args.gpu_builds < 1:
        parser.error("the timings need a site: ask for at least one GPU build")

    import torch

    from bitloc.simulation import simulate

    with tempfile.TemporaryDirectory() as scratch:
        town, short = place("town", args.seed, None, args.cache or Path(scratch)), simulate("town", length=60)
        for device in DEVICES:  # so that no timing includes compiling
            bitloc.build(short, short.trajectory, steps=1, device=device)
        builds = [("cpu", seed) for seed in range(args.cpu_builds)] + [
            ("cuda", seed) for seed in range(args.gpu_builds)
        ]
        times, accuracies = zip(*(build(town, *each) for each in builds), strict=True)
        site = bitloc.Site.load(town.folder / "site-cuda")
        print(
            f"{torch.cuda.get_device_name()}, {core_count()} cores. Town {args.seed}: {site.check.route_m:.0f} m, "
            f"{len(site.finder.proposer.places.positions)} places."
        )
        table("Building, seconds", times)
        table("The sites built", accuracies)
        scans = list(town.drive("query")[0])
        graph, images = proposing(town.folder / "site-cuda", scans)
        table("The network alone", list(network(graph, images)))
        table("The published presets", list(published(scans, site.sensor)))


if __name__ == "__main__":
    main()
