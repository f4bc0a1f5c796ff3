import csv
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from scipy.spatial.transform import Rotation
from torch.nn import functional

from bitloc import BitlocError
from bitloc.geometry.poses import make_pose, pose_difference
from bitloc.geometry.range_image import PoseCode, RangeGrid
from bitloc.learning.paper import dinov2, mixers, objective, products, teacher, trainer
from bitloc.learning.paper.information import knowledge_points, position_bits
from bitloc.learning.paper.lessons import Batch, Trial, windows_within
from bitloc.learning.paper.metrics import COLUMNS, MetricsLog
from bitloc.learning.paper.model import PoseDiffusion
from bitloc.learning.paper.recipes import FULL, RECIPES, SMALL
from bitloc.learning.paper.static import StaticCells
from bitloc.mapping import journal
from bitloc.mapping.journal import Journal
from bitloc.progress import silent

seeds = st.integers(0, 2**32 - 1)


@given(seeds)
def test_each_pixel_holds_its_nearest_point(seed):
    rng, grid = np.random.default_rng(seed), RangeGrid(4, 16, 10, -30, (5, 0, 1, -1, 8), (8, 5, 7, 1, 13))
    points, shine = rng.normal(0, (9, 9, 3), (60, 3)), rng.uniform(0, 99, 60).astype(np.float32)
    points[0, :2], points[2] = 0, points[1]
    expected, winners = np.zeros((64, 5)), np.full(64, -1)
    for p in sorted(range(1, 60), key=lambda p: (np.linalg.norm(points[p]), p), reverse=True):
        (x, y, z), r = points[p], np.linalg.norm(points[p])
        row, column = (
            int(np.clip(4 * (10 - np.degrees(np.arcsin(z / r))) / 40, 0, 3)),
            int(16 * (np.pi - np.arctan2(y, x)) / (2 * np.pi)),
        )
        expected[16 * row + column] = (np.array([r, x, y, z, shine[p]]) - grid.mean) / grid.deviation
        winners[16 * row + column] = p
    image, found = grid.project(points.T, shine)
    assert np.array_equal(found, winners) and np.allclose(image, expected, atol=1e-5)


@given(seeds)
def test_poses_survive_their_code_and_keep_their_distances(seed):
    rng = np.random.default_rng(seed)
    turns = Rotation.from_quat(rng.normal(size=(5, 4)))
    poses = make_pose(turns.as_matrix(), rng.normal(500, 80, (5, 3)))
    codes = (code := PoseCode.fitted(poses[:, :3, 3])).encode(poses)
    quaternions = turns.as_quat(canonical=True)
    assert np.allclose(
        codes[:, 3:],
        quaternions[:, :3] * (np.arccos(quaternions[:, 3:]) / np.linalg.norm(quaternions[:, :3], axis=1)[:, None]),
    )
    assert np.allclose(code.decode(codes), poses) and np.allclose(codes[:, :3].std(0), 1)
    metres, degrees = pose_difference(poses[:, None], poses)
    found = objective.pose_distances(torch.tensor(poses[:, :3, 3]), torch.tensor(codes[:, 3:]))
    assert np.allclose(found, metres + np.radians(degrees), atol=1e-6)


@given(seeds)
def test_cells_are_static_by_each_clouds_mean_vote(seed):
    rng = np.random.default_rng(seed)
    clouds = [(rng.uniform(-2, 2, (count, 3)), rng.normal(size=count)) for count in rng.integers(0, 90, 5)]
    asked = rng.uniform(-2, 2, (40, 3))

    def total(point):
        inside = [votes[(np.floor(points) == np.floor(point)).all(axis=1)] for points, votes in clouds]
        return sum(votes.mean() for votes in inside if len(votes))

    assert StaticCells.voted(clouds, 1.0, 0.1).holds(asked).tolist() == [total(point) > 0.1 for point in asked]


def test_windows_stay_within_a_run():
    assert windows_within(np.repeat([0, 1, 2], [6, 4, 5])).tolist() == [[0, 2, 4], [1, 3, 5], [10, 12, 14]]
    assert windows_within(np.zeros(3)).shape == (0, 3)


@given(seeds)
def test_the_auxiliary_terms_follow_their_formulas(seed):
    rng = np.random.default_rng(seed)
    (z, wanted), variance, distances = rng.normal(size=(2, 6, 10)), rng.uniform(0.5, 2), rng.uniform(0, 1, (6, 6))
    gaps, tensors = z - wanted, (torch.tensor(z), torch.tensor(wanted))
    hard, soft = abs(gaps) >= np.sort(abs(gaps))[:, [4]], 1 / (1 + np.exp(-(gaps**2) / variance))
    for form, expected in {
        "code": (1 + 1 / variance) * (hard * gaps**2).sum() / hard.sum() + 1e-3 / 0.6 * np.log(variance),
        "paper": abs(soft * z - wanted).mean(),
        "masked": abs(soft * gaps).mean(),
    }.items():
        assert np.isclose(objective.representation_loss(*tensors, torch.tensor(np.log(variance)), form), expected)

    unlike = 1 - wanted @ z.T / np.outer(np.linalg.norm(wanted, axis=1), np.linalg.norm(z, axis=1))
    for form, costs in {"code": 0.5 * unlike + 0.5 * distances / distances.max(), "paper": unlike * distances}.items():
        plan = np.exp(-costs / 0.05)
        for _ in range(20):
            plan /= 6 * plan.sum(1, keepdims=True)
            plan /= 6 * plan.sum(0)
        expected = (plan * costs).sum() + 0.05 * (plan * np.log(plan)).sum()
        assert np.isclose(objective.structure_loss(*tensors, torch.tensor(distances), form), expected)


def test_signs_pass_back_the_slope_of_their_relaxed_form():
    x, sign = torch.linspace(-2, 2, 81, dtype=torch.float64).add(0.013).requires_grad_(), products.Sign()
    for reach, slope in ((None, (2 - 2 * x.abs()).clamp(min=0)), (torch.tensor(0.5), 2.0 * (x.abs() <= 0.5))):
        for sign.relaxed in (True, False):
            assert torch.allclose(torch.autograd.grad(sign(x, reach).sum(), x)[0], slope.double())
        assert torch.equal(sign(x, reach), x.sign()) and sign(torch.tensor([0.0, -0.0]), reach).tolist() == [1, 1]


def test_neighbours_are_the_six_spatial_averages():
    x, gains = torch.randn(2, 4, 6, 8), torch.randn(6, 8)
    down, along = (mixers.Neighbours((4, 6), 8, axis, True) for axis in (0, 1))
    down.gains.data, along.gains.data = gains[[0, 1, 4, 5], None], gains[[2, 3, 4, 5], None]
    means = [sum(x.roll(n, axis) for n in range(-far, far + 1)) / (2 * far + 1) for axis in (1, 2) for far in (1, 2)]
    ways = ((-1, 1), (1, 1), (-1, 2), (1, 2))
    rolls = [
        torch.cat([q.roll(far * way, axis) for q, (way, axis) in zip(x.chunk(4, 3), ways, strict=True)], 3)
        for far in (1, 2)
    ]
    expected = sum(gain * part for gain, part in zip(gains, means + rolls, strict=True))
    assert torch.allclose(down(x.flatten(1, 2)) + along(x.flatten(1, 2)), expected.flatten(1, 2), atol=1e-5)


def test_the_diagnostics_find_information_where_it_was_put():
    torch.manual_seed(0)
    first_cells = torch.zeros(8 * 32, 1).index_fill(0, torch.arange(20), 1)
    assert 19 <= knowledge_points(lambda x: x * first_cells, torch.randn(4, 8 * 32, 5), (8, 32), 100) <= 21
    rng = np.random.default_rng(0)
    positions, noise = rng.normal(size=(2, 4000, 2))
    for features, bits in ((positions + noise / np.sqrt(3), 2), (noise, 0)):
        assert position_bits(features[::2], positions[::2], features[1::2], positions[1::2]) == pytest.approx(
            bits, abs=0.15
        )


class Striped:
    """Lessons whose images show the position outright."""

    grid, code, windows = None, PoseCode((0, 0, 0), (100, 100, 1)), 1000

    def __init__(self):
        images, codes, _ = self.draw(20, np.random.default_rng(9))
        alone = np.arange(20)[:, None].repeat(3, 1)
        self.validation = Trial(lambda n: images[n, 0], self.code.decode(codes[:, 0]), alone)

    def draw(self, count, rng, labelled=False):
        codes = (rng.normal(size=(count, 1, 6)) * (1, 1, 0, 0, 0, 0)).repeat(3, 1).astype(np.float32)
        images = np.zeros((count, 3, 32, 5), np.float32) + codes[:, :, None, :5] + np.float32(0.5)
        return Batch(images, codes, np.ones((count, 3, 32), np.float32))


TINY = replace(
    SMALL,
    image=(4, 8),
    patch=(2, 2),
    stem_stride=(1, 1),
    stem_pool=(2, 2),
    stem_widths=(8, 8),
    widths=(32, 32),
    hidden=(32, 32),
)


def trained(name, steps, folder=None, teacher=None, stop_at=None, seed=0, **options):
    def progress(stage, done, total):
        if done == stop_at:
            raise KeyboardInterrupt

    log, recipe = MetricsLog(folder and folder / "log.csv"), replace(RECIPES[name], size=TINY)
    course = trainer.Course(Striped(), log, progress if stop_at else silent, steps)
    model = trainer.train(name, recipe, course, seed, Journal(folder), teacher, **options)
    return model, dict(zip(COLUMNS, log.histories[name].T, strict=True))


def same(first, second):
    return all(
        torch.equal(a, b) for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


@pytest.fixture(scope="module")
def taught():
    return trained("diffloc-small", 300)


def test_a_teacher_and_its_student_learn_and_the_objective_stops_at_two_fifths(taught):
    (model, history), chance = taught, 170
    assert history["validation_m"].min() < chance / 2 and history["static"][-1] < history["static"][0] / 2
    history = trained("biloc-small", 300, teacher=model)[1]
    assert history["validation_m"].min() < chance / 1.5
    assert (
        (history["representation"] != 0).tolist() == (history["structure"] != 0).tolist() == [True, True, False, False]
    )
    rates = [trainer.schedule(step, 200) for step in range(200)]
    assert rates[0] == 0.2 and rates[4] == 1 and rates[199] < 1e-3 and (np.diff(rates[5:]) < 0).all()


def test_training_goes_on_from_an_interruption_to_the_very_same_model_and_log(taught, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "CHECKPOINT_EVERY_S", 0.0)
    state, whole = torch.get_rng_state(), trained("biloc-small", 9, tmp_path / "whole", taught[0])[0]
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(KeyboardInterrupt):
        trained("biloc-small", 9, tmp_path / "cut", taught[0], stop_at=3)
    assert same(whole, trained("biloc-small", 9, tmp_path / "cut", taught[0], stop_at=7)[0])
    assert same(whole, trained("biloc-small", 9, tmp_path / "cut", taught[0], stop_at=1)[0])
    rows = [list(csv.reader((tmp_path / name / "log.csv").read_text().splitlines())) for name in ("whole", "cut")]
    assert rows[0] == rows[1] and len(rows[0]) == 5
    assert not same(whole, trained("biloc-small", 9, teacher=taught[0], seed=1)[0])


def test_measuring_the_mismatch_leaves_training_as_it_was(taught):
    model, history = trained("biloc-small", 2, teacher=taught[0], diagnose=True)
    assert same(model, trained("biloc-small", 2, teacher=taught[0])[0])
    assert (history["mismatch_base"] > 0.01).all() and (abs(history["cosine"]) <= 1).all()
    assert (history["mismatch"] != history["mismatch_base"]).all()


def test_mixed_precision_gives_every_weight_a_gradient(taught):
    batch = [torch.from_numpy(part) for part in Striped().draw(4, np.random.default_rng(0))]
    for name in ("diffloc-small", "biloc-small", "binaryvit-small"):
        loss = objective.Objective(PoseDiffusion(replace(RECIPES[name], size=TINY)), taught[0], Striped())
        with torch.autocast("cpu", torch.bfloat16):
            terms = loss(*batch, True)
        terms.sum().backward()
        assert all(weight.grad.isfinite().all() for weight in loss.parameters() if weight.requires_grad)


def one_of_two(folder):
    """Run by torchrun. Only the first process has a checkpoint to go on from."""
    from bitloc.learning.paper import team

    mine = None if team.rank() else Path(folder)
    model = trained("biloc-small", 6, mine, trained("diffloc-small", 2)[0])[0]
    save_file({k: v.clone() for k, v in model.state_dict().items()}, f"{folder}/{team.rank()}.safetensors")


def test_two_processes_go_on_from_one_checkpoint_and_end_with_one_model(taught, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "CHECKPOINT_EVERY_S", 0.0)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with pytest.raises(KeyboardInterrupt):
        trained("biloc-small", 6, tmp_path, taught[0], stop_at=2)
    begun = (tmp_path / "log.csv").read_text()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    code = f"from tests.test_published_training import one_of_two; one_of_two({str(tmp_path)!r})"
    done = subprocess.run(
        [*torchrun, *loopback, "--no-python", sys.executable, "-c", code],
        capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[1], check=False,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    first, second = (load_file(tmp_path / f"{rank}.safetensors") for rank in (0, 1))
    assert all(torch.equal(first[name], second[name]) for name in first)
    log = (tmp_path / "log.csv").read_text()
    assert log.startswith(begun) and len(log.splitlines()) == 5 > len(begun.splitlines())


def test_the_teacher_starts_from_dinov2(tmp_path):
    try:
        path = dinov2.find_weights("facebook/dinov2-small")
    except BitlocError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    encoder, theirs = teacher.diffloc(FULL).eval(), load_file(path)
    dinov2.start_from(encoder, dinov2.find_weights(str(path.parent)))

    def layer(name, x):
        weight, bias = (theirs[f"encoder.layer.11.{name}.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, (384,), weight, bias, 1e-6) if "norm" in name else x @ weight.T + bias

    x = torch.randn(1, 9, 384)
    heads = (
        layer(f"attention.attention.{name}", layer("norm1", x)).view(9, 6, 64).transpose(0, 1)
        for name in ("query", "key", "value")
    )
    context = functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)
    y = x + theirs["encoder.layer.11.layer_scale1.lambda1"] * layer("attention.output.dense", context)
    y += theirs["encoder.layer.11.layer_scale2.lambda1"] * layer(
        "mlp.fc2", functional.gelu(layer("mlp.fc1", layer("norm2", y)))
    )
    assert torch.allclose(encoder[-2](x), y, atol=1e-3) and torch.equal(
        encoder[-1].norm.gain, theirs["layernorm.weight"]
    )

    save_file({"other": x}, tmp_path / "model.safetensors")
    with pytest.raises(BitlocError, match="does not hold DINOv2"):
        dinov2.start_from(encoder, tmp_path / "model.safetensors")
