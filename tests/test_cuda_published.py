"""The published presets on a GPU or, with none, in the simulator. `test_real_engine.py` has each operation alone."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from bitloc.engine.cpu import CpuEngine
from bitloc.engine.real_operations import BinaryProduct
from bitloc.geometry.range_image import CHANNELS, PoseCode, RangeGrid
from bitloc.learning.paper.export import export
from bitloc.site.diffusion_proposer import DiffusionProposer
from bitloc.site.sensor import View
from tests.gpu_simulator import needs_gpu
from tests.networks import stirred

BINARY = ("reactnet", "binaryvit", "biloc")
NAMES = [*(f"{name}-small" for name in BINARY), *(pytest.param(name, marks=needs_gpu) for name in BINARY)]


def proposer_of(name):
    model = stirred(name, 1)[0]
    grid = RangeGrid(*model.recipe.size.image, 15, -25, (20, 0, 0, 0, 0), (10, 15, 15, 3, 1))
    return DiffusionProposer(grid, PoseCode((0, 0, 0), (50, 50, 1)), export(model), None)


def views_of(*counts):
    rng = np.random.default_rng(0)
    return [View(rng.normal(0, (15, 15, 3), (count, 3)), None, np.eye(3), 1.5) for count in counts]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_every_binary_layer_equals_the_cpus(gpu, name):
    from bitloc.engine.cuda.engine import CudaEngine

    model = proposer_of(name).model
    for graph in (model.encoder, model.denoiser):
        x = np.random.default_rng(0).normal(size=(3 if gpu else 1, graph.columns, graph.channels))
        engine, expected = CudaEngine(graph), CpuEngine(graph).trace(x)
        found, binary = engine.trace(x), [op.target for op in graph.operations if isinstance(op, BinaryProduct)]
        assert binary and all(np.array_equal(found[target], expected[target]) for target in binary)
        assert all(np.allclose(found[target], tensor, rtol=1e-9, atol=1e-9) for target, tensor in expected.items())
        assert engine.run(x[:0]).shape == (0, *graph.result_shape()[1:])


def test_range_images_equal_the_cpus_bit_for_bit(gpu):
    from bitloc.engine.cuda.projection import project_ranges
    from bitloc.engine.cuda.runtime import Stream

    grid, stream = RangeGrid(8, 64, 10, -20, (20, 1, 2, 3, 4), (10, 15, 15, 3, 2)), Stream()
    points = np.float32([view.points for view in views_of(1500, 1500, 1500)])
    points[0, :5] = (0, 0, 1), (0, 0, 0), (-0.5, 0, 0), (3, 0.1, 0.001), (3, 0.1, -0.001)  # the last two tie
    counts, images = np.int32([1500, 0, 40]), stream.empty((3, grid.pixels * CHANNELS + 7), np.float64)
    given = *stream.upload((points, counts)), stream.upload(grid.tables), stream.empty((3, grid.pixels), np.uint64)
    stream.launch(project_ranges, 3, 256, *given, images)
    for image, cloud, count in zip(stream.download(images), points, counts, strict=True):
        assert np.array_equal(image[:-7], grid.project(cloud[:count].T)[0].ravel())


@pytest.mark.parametrize("name", NAMES[2:])
def test_windows_and_batches_get_the_cpus_poses(gpu, name, monkeypatch):
    cpu, (first, second, third, empty) = proposer_of(name), views_of(4096, 900, 300, 0)
    if not gpu:
        cpu = replace(cpu, model=replace(cpu.model, clocks=cpu.model.clocks[:2]))
        monkeypatch.setattr("bitloc.site.cuda_windows._BATCH", 2)
    device, window = replace(cpu, device="cuda"), replace(third, earlier=(first, second))
    assert_same(device.propose(window, 2), cpu.propose(window, 2))
    assert not np.allclose(cpu.propose(window, 2)[0], cpu.propose(third, 2)[0], rtol=0, atol=1e-3)
    batches = [[first, empty, second], []] + [[window, second, replace(first, earlier=(empty, third))] * 12] * gpu
    for views in batches:
        assert_same(device.propose_views(views, 2), cpu.propose_views(views, 2))


@needs_gpu
def test_threads_share_a_published_network():
    cpu, views = proposer_of("biloc-small"), views_of(*range(300, 4000, 200))
    device = replace(cpu, device="cuda")
    with ThreadPoolExecutor(4) as pool:
        for view, found in zip(views, pool.map(lambda view: device.propose(view, 4), views), strict=True):
            assert_same(found, cpu.propose(view, 4))


def test_the_denoiser_is_one_launch_and_the_encoder_few():
    from bitloc.engine.cuda.stages import stages_of

    model = proposer_of("biloc-small").model
    assert len(stages_of(model.denoiser)) == 1 and len(stages_of(model.encoder)) < len(model.encoder.operations) / 4
