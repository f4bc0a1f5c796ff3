import pkgutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bitloc
from bitloc import BitlocError
from bitloc.engine import devices
from bitloc.engine.cpu import CpuEngine
from bitloc.engine.graph import INPUT, BinaryConv, Graph, Threshold, unpack_bits
from bitloc.geometry.polar import BANDS, COLUMNS, RINGS, PolarGrid
from bitloc.geometry.poses import pose_difference
from bitloc.learning.samples import Sampler, ViewBank
from bitloc.mapping.survey import Survey
from bitloc.mapping.views import Renderer
from bitloc.registration.surfels import with_opacities
from bitloc.simulation import NarrowSensor, simulate
from bitloc.site.places import Places
from bitloc.site.proposer import Proposer
from bitloc.site.sensor import View
from tests.gpu_simulator import needs_gpu

SECTORS = [(0, COLUMNS), (57, 14)]


def words(rng, *shape):
    return rng.integers(0, 2**32, shape, dtype=np.uint32)


def grid_for(sector):
    return PolarGrid(tuple(np.linspace(1, 40, RINGS + 1)), tuple(np.arange(BANDS - 1.0)), sector)


def random_proposer(rng, sector, count):
    columns = sector[1] // 2
    outputs, stride = (count, 1) if sector[1] == COLUMNS else (32 * count, columns)
    operations = (
        BinaryConv(INPUT, "a", 4, 2, words(rng, 64, 4 * BANDS)),
        Threshold("a", "b", rng.integers(-8, 8, 64, dtype=np.int32), words(rng, 2)),
        BinaryConv("b", "places", columns, stride, words(rng, outputs, 2 * columns)),
    )
    places = Places(rng.uniform(0, 60, (count, 3)) * (1, 1, 0), np.tile([0.0, 0.6, 0.8], (count, 1)), 2.0)
    return Proposer(grid_for(sector), Graph(sector[1], 32 * BANDS, operations), 0.05, places)


def random_view(rng, count):
    return View(rng.normal(0, (15, 15, 3), (count, 3)), None, np.eye(3), rng.uniform(1, 2))


def decoded_plainly(proposer, view, count, allowed=None):
    """What the CPU proposes if equal places are taken in their order, as the GPU takes them."""
    sums, places = proposer.sums(view), proposer.places
    pool = np.argsort(-sums.max(axis=0), kind="stable")
    pool = (pool if allowed is None else pool[allowed[pool]])[: places.pool_size(count)]
    poses, scores = places.gather(sums, pool, pool, proposer.temperature, count)
    order = np.argsort(-scores, kind="stable")
    return poses[order], scores[order]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("capability", [(8, 7), (9, 0)])
def test_every_kernel_compiles_without_a_gpu(capability):
    pytest.importorskip("numba_cuda", reason="needs the cuda extra, though no GPU")
    from cuda.core import Program, ProgramOptions

    from bitloc.engine.cuda.runtime import Kernel
    from tests.gpu_simulator.device import ptx_of

    modules = [module.name for module in pkgutil.walk_packages(bitloc.__path__, "bitloc.") if "cuda" in module.name]
    kernels = {value for name in modules for value in vars(import_module(name)).values() if isinstance(value, Kernel)}
    code = {k.function.__name__: ptx_of(k, capability) for k in kernels}
    assert {"project", "select", "draw", "render", "project_ranges", "feed"} < set(code)
    options = ProgramOptions(arch="sm_{}{}".format(*capability), max_register_count=64)
    for ptx in code.values():
        assert f".target {options.arch}" in ptx
        assert Program(ptx, "ptx", options).compile("cubin").code.startswith(b"\x7fELF")
    for name in ("convolve", "convolve_and_threshold", "run_stage"):
        assert "b1.b1.s32.and.popc" in code[name]
        assert ".local" not in code[name]  # the tile stays in registers


@pytest.mark.parametrize(
    ("capability", "installed", "remedy"),
    [(None, True, "nvidia-smi"), ((7, 5), True, "needs 8.0"), ((8, 7), False, r"pip install '\.\[cuda\]'")],
)
def test_what_is_missing_is_said_in_one_line_before_any_work(capability, installed, remedy, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_capability", lambda: capability)
    monkeypatch.setattr(devices, "find_spec", lambda name: installed or None)
    for ask in (bitloc.Site.load, lambda path, device: bitloc.build(path, path, device=device)):
        with pytest.raises(BitlocError, match=remedy) as raised:
            ask(tmp_path / "absent", device="cuda")
        assert "\n" not in str(raised.value)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_batch_proposes_what_single_scans_do(town, queries, device):
    site = bitloc.Site.load(town / "site", device)
    scans = [scan for scan, _ in queries[:12]] + [np.zeros((0, 3)), queries[0][0].points]
    for count in (3, 100):
        batch = site.propose_batch(iter(scans), count)
        assert len(batch[0]) >= 3 and not batch[12]
        for found, expected in zip(batch, (site.propose(scan, count) for scan in scans), strict=True):
            assert len(found) == len(expected)
            assert np.allclose([h.T_map_sensor for h in found], [h.T_map_sensor for h in expected])
            assert np.allclose([h.score for h in found], [h.score for h in expected], atol=0)
    assert site.propose_batch([]) == []
    with pytest.raises(BitlocError, match="at least one"):
        site.propose_batch(scans, 0)


@given(
    seed=st.integers(0, 2**32 - 1),
    batch=st.integers(0, 40),
    rows=st.integers(1, 40),
    stride=st.integers(1, 3),
    width=st.integers(1, 9),
    outputs=st.integers(1, 150),
)
def test_any_graph_equals_the_cpus_exactly(gpu, seed, batch, rows, stride, width, outputs):
    from bitloc.engine.cuda.engine import CudaEngine

    rng = np.random.default_rng(seed)
    first, last, middle = int(rng.integers(1, rows * stride + 1)), int(rng.integers(1, rows + 1)), 1 + outputs % 3
    operations = (
        BinaryConv(INPUT, "a", first, stride, words(rng, 32 * middle, first * width)),
        Threshold("a", "b", rng.integers(-8, 8, 32 * middle, dtype=np.int32), words(rng, middle)),
        BinaryConv("b", "c", last, 1, words(rng, outputs, last * middle)),
    )
    graph, images = Graph(rows * stride, 32 * width, operations), words(rng, batch, rows * stride, width)
    engine, expected = CudaEngine(graph), CpuEngine(graph).trace(images)
    assert np.array_equal(engine.run(images), expected["c"])
    traced = engine.trace(images)
    assert all(np.array_equal(traced[name], tensor) for name, tensor in expected.items())


@pytest.mark.parametrize("sector", SECTORS)
@pytest.mark.parametrize("places", [5, 70, pytest.param(700, marks=needs_gpu), pytest.param(2500, marks=needs_gpu)])
def test_proposals_equal_the_cpus(gpu, sector, places, monkeypatch):
    rng, counts, batch = np.random.default_rng(0), (1, 8, 60), 1040
    if not gpu:
        counts, batch = (8,), 6
        monkeypatch.setattr("bitloc.site.cuda_proposals._BATCHES", (2, 4))
    cpu = random_proposer(rng, sector, places)
    device, views = replace(cpu, device="cuda"), [random_view(rng, count) for count in (4096, 0, 1, 300, 2000)]
    for count in counts:
        for allowed in (None, rng.random(places) < 0.5, np.arange(places) < 3, np.zeros(places, bool)):
            for view in views if gpu or allowed is None else views[:1]:
                assert_same(device.propose(view, count, allowed), decoded_plainly(cpu, view, count, allowed))

    # More than one recording holds, and then a remainder that takes the smaller one.
    picks = rng.integers(len(views), size=batch)
    images = np.array([cpu.grid.image(view.points, view.height) for view in views])
    expected = [decoded_plainly(cpu, view, 8) for view in views]
    for results in (device.propose_images(images[picks], 8), device.propose_views([views[n] for n in picks], 8)):
        for n, poses, scores in zip(picks, *results, strict=True):
            found = len(expected[n][1])
            assert_same((poses[:found], scores[:found]), expected[n])
            assert np.isnan(poses[found:]).all() and np.isnan(scores[found:]).all()


@needs_gpu
def test_threads_share_a_site_on_the_gpu(town, queries):
    site = bitloc.Site.load(town / "site", device="cuda")
    with ThreadPoolExecutor(4) as pool:
        estimates = list(pool.map(site.locate, (scan for scan, _ in queries)))
    errors = [
        pose_difference(e.T_map_sensor, truth)[0]
        for e, (_, truth) in zip(estimates, queries, strict=True)
        if e.T_map_sensor is not None
    ]
    assert len(errors) >= 0.95 * len(queries) and max(errors) < 0.5


@pytest.mark.parametrize("sector", SECTORS)
def test_samples_are_drawn_as_on_the_cpu(gpu, sector):
    from bitloc.engine.cuda.runtime import Stream
    from bitloc.learning.cuda_samples import CudaSampler

    rng, stream = np.random.default_rng(0), Stream()
    bank = ViewBank.collect((random_view(rng, count).points, 1.5, np.eye(4)) for count in (50, 900, 4096))
    sampler, views = (
        Sampler(bank, grid_for(sector), 1.0, sector[1] == COLUMNS),
        rng.integers(3, size=300 if gpu else 12),
    )
    expected = sampler.draw(views, np.random.default_rng(1))[0]
    images = stream.upload(words(rng, *expected.shape))
    CudaSampler(sampler).draw(sampler.vary(views, np.random.default_rng(1))[0], images)
    # A point on the edge of a pixel can be rounded to either side.
    assert unpack_bits(stream.download(images) ^ expected).sum() < 1e-3 * unpack_bits(expected).sum()


def test_views_are_rendered_as_on_the_cpu(gpu, site):
    from bitloc.mapping.cuda_views import render_scans

    rng, places = np.random.default_rng(0), site.finder.proposer.places
    directions = rng.normal(0, (1, 1, 0.2), (5001, 3))  # one more than a view has, so all views cast the same rays
    survey = Survey(site.sensor, np.eye(3)[2], directions / np.linalg.norm(directions, axis=1, keepdims=True))
    grid = site.finder.surfaces.fine.grid
    opaque = grid._replace(surfels=with_opacities(grid.surfels, 1.0))
    renderer = Renderer(opaque, places, survey, site.finder.calibration.poses)
    poses = renderer.poses(rng.integers(len(places.positions), size=260 if gpu else 1), rng)
    for pose, points in list(zip(poses, render_scans(renderer, poses, rng), strict=True))[::37]:
        ours, theirs = (np.sort(np.linalg.norm(p, axis=1)) for p in (points, renderer.scan(pose, rng).points))
        ours = ours[ours < 1.5 * site.sensor.max_range]
        assert len(ours) == len(theirs) > 1000 and np.median(abs(ours - theirs)) < 0.02


@needs_gpu
@pytest.mark.parametrize("sensor", [None, NarrowSensor()], ids=["spinning", "narrow"])
def test_a_site_built_on_the_gpu_serves_the_cpu(sensor, tmp_path):
    drive, later = (simulate("town", 22, day=day, length=150, spacing=1 + 3 * day, sensor=sensor) for day in (0, 1))
    built = bitloc.build(drive, drive.trajectory, tmp_path / "site", device="cuda")
    assert built.finder.proposer.device == "cuda" and built.check.grade == "good"
    best = np.array([found[0].T_map_sensor for found in bitloc.Site.load(tmp_path / "site").propose_batch(later)])
    distances, angles = pose_difference(best, later.trajectory.poses)
    assert np.median(distances) < 1.2 and np.median(angles) < 5


@needs_gpu
def test_the_seed_fixes_the_site_on_the_gpu():
    drive = simulate("town", 22, length=40, spacing=2)
    sites = [bitloc.build(drive, drive.trajectory, steps=150, seed=seed, device="cuda") for seed in (1, 1, 2)]
    weights = [site.finder.proposer.graph.operations[-1].weights for site in sites]
    assert np.array_equal(weights[0], weights[1]) and not np.array_equal(weights[0], weights[2])
