import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from bitloc import BitlocError
from bitloc.engine.cpu import CpuEngine
from bitloc.engine.diffusion import SIGNAL, DiffusionModel, ddim, sampling_times
from bitloc.engine.forms import supported_forms
from bitloc.engine.graph import INPUT, Graph, pack_bits
from bitloc.engine.real_operations import Attend, Axis, BinaryProduct, Blend, Product, Tokenwise
from bitloc.geometry.range_image import PoseCode, RangeGrid
from bitloc.learning.paper.export import Translation, export
from bitloc.learning.paper.leaves import as_stored
from bitloc.learning.paper.model import PoseDiffusion, denoiser_inputs
from bitloc.learning.paper.products import BinaryLayer
from bitloc.learning.paper.recipes import RECIPES
from bitloc.site import layout
from bitloc.site.diffusion_proposer import DiffusionProposer
from tests.networks import stirred

FORMS = [form.name for form in supported_forms()]
seeds = st.integers(0, 2**32 - 1)


@st.composite
def windows(draw):
    def axis():
        size, kernel, dilation = draw(st.integers(1, 6)), draw(st.integers(1, 3)), draw(st.integers(1, 5))
        before = draw(st.integers(0, dilation * (kernel - 1)))
        after = dilation * (kernel - 1) - before
        return Axis(size, kernel, draw(st.integers(1, 2)), dilation, before, after, draw(st.booleans()))

    return axis(), axis()


def under(x, window):
    """(B, output tokens, taps, channels), by padding and slicing."""
    grid = x.reshape(len(x), window[0].size, window[1].size, -1)
    for n, axis in enumerate(window, 1):
        widths = [(axis.before, axis.after) if m == n else (0, 0) for m in range(4)]
        grid = np.pad(grid, widths, "wrap" if axis.wrap else "constant")
    down, along = window
    taps = [
        grid[:, i * down.dilation :: down.stride, j * along.dilation :: along.stride][:, : down.count, : along.count]
        for i in range(down.kernel)
        for j in range(along.kernel)
    ]
    return np.stack(taps, 3).reshape(len(x), down.count * along.count, len(taps), -1)


@pytest.fixture(params=[*FORMS, "cuda"])
def run(request):
    """Operations on each back end."""
    if request.param != "cuda":
        return lambda x, *operations: CpuEngine(Graph(*x.shape[1:], operations, "reals"), request.param).run(x)
    request.getfixturevalue("gpu")
    from bitloc.engine.cuda.engine import CudaEngine

    return lambda x, *operations: CudaEngine(Graph(*x.shape[1:], operations, "reals")).run(x)


def reals(rng, window, channels):
    return rng.normal(size=(rng.integers(1, 4), window[0].size * window[1].size, channels))


@given(windows(), st.integers(1, 4), st.integers(1, 5), st.integers(1, 70), seeds)
def test_binary_products_count_what_is_under_the_window(run, window, groups, sixteens, outputs, seed):
    rng = np.random.default_rng(seed)
    x, offsets = reals(rng, window, 16 * sixteens * groups).round(), rng.integers(-1, 2, 16 * sixteens * groups) * -1.0
    patches = under(np.where(x + offsets >= 0, 1, -1), window)  # many sums are 0 or −0
    weights = rng.choice([-1, 1], (groups, outputs, patches.shape[2], 16 * sixteens))
    expected = np.einsum("btkgc,gokc->btgo", patches.reshape(*patches.shape[:3], groups, -1), weights)
    bits = (weights > 0).reshape(groups * outputs, -1)
    operation = BinaryProduct(
        INPUT, "y", window, groups, offsets, pack_bits(np.pad(bits, ((0, 0), (0, -bits.shape[1] % 32))))
    )
    assert np.array_equal(run(x, operation), expected.reshape(*expected.shape[:2], -1))


@given(windows(), st.integers(1, 9), st.integers(1, 40), seeds)
def test_real_products_and_blends(run, window, channels, outputs, seed):
    rng = np.random.default_rng(seed)
    patches = under(x := reals(rng, window, channels), window)
    weights = rng.integers(-127, 128, (outputs, *patches.shape[2:]), np.int8)
    product = Product(INPUT, "y", window, weights.reshape(outputs, -1))
    assert np.allclose(run(x, product), np.einsum("btkc,okc->bto", patches, weights))
    assert np.allclose(run(x, Blend(INPUT, "y", window, weights[0])), (patches * weights[0]).sum(2))
    assert np.allclose(run(x, Blend(INPUT, "y", window, weights[0, :0])), patches.mean(2))


@given(st.integers(1, 4), st.integers(1, 9), st.booleans(), seeds)
def test_attention(run, heads, tokens, stepped, seed):
    rng, (a, a2, a3) = np.random.default_rng(seed), (0.11, 1.3, 1.9)
    x, gains = rng.normal(size=(2, tokens, 8 * heads)), rng.normal(size=(2, 1, 8 * heads))
    q, k, v = (part.reshape(2, tokens, heads, 8) for part in (x, x * gains[0], x * gains[1]))
    shares = special.softmax(np.einsum("bihc,bjhc->bhij", q, k) / np.sqrt(8), 3)
    if stepped:
        m1, m2 = (1.0 * (shares > least * shares.max(3, keepdims=True)) for least in (0.7, 0.9))
        shares = a * (np.round(shares / a).clip(0, 1) - m1 + a2 * (m1 - m2) + a3 * m2)
    scaled = (Tokenwise(INPUT, name, (), "scale", 0.0, gain) for name, gain in zip("kv", gains, strict=True))
    found = run(x, *scaled, Attend(INPUT, "y", ("k", "v"), heads, np.array([a, a2, a3][: 3 * stepped])))
    assert np.allclose(found, np.einsum("bhij,bjhc->bihc", shares, v).reshape(x.shape))


STEPS = st.sampled_from(["scale", "shift", "leak", "place", "normalize", "sign", "gelu", "sigmoid", "add", "times"])


@given(st.lists(STEPS, max_size=7), st.sampled_from([1, 3, 6, 12, 24, 48, 128]), seeds)
def test_tokenwise_steps(run, steps, other_width, seed):
    rng = np.random.default_rng(seed)
    y = x = rng.normal(size=(2, 5, 6))
    weights, rows = rng.normal(size=(other_width, 6)).astype(np.float32), [np.zeros((0, 6))]
    other = x @ weights.T
    other = (
        np.tile(other, 6 // other_width)
        if other_width <= 6
        else torch.adaptive_avg_pool1d(torch.tensor(other), 6).numpy()
    )
    for step in steps:
        row = rng.normal(size=(5 if step == "place" else 1, 6))
        rows += [row] * (step in ("scale", "shift", "leak", "place"))
        y = {
            "scale": y * row, "shift": y + row, "place": y + row, "leak": np.where(y >= 0, y, y * row),
            "normalize": (y - y.mean(2, keepdims=True)) / np.sqrt(y.var(2, keepdims=True) + 0.01),
            "sign": np.where(y >= 0, 1.0, -1.0), "gelu": y * (1 + special.erf(y / np.sqrt(2))) / 2,
            "sigmoid": special.expit(y), "add": y + other, "times": y * other,
        }[step]  # fmt: skip
    others = ("other",) * sum(step in ("add", "times") for step in steps)
    operation = Tokenwise(INPUT, "y", others, " ".join(steps), 0.01, np.vstack(rows))
    assert np.allclose(run(x, Product(INPUT, "other", (), weights), operation), y)


@pytest.mark.parametrize(
    "operation",
    [
        Product(INPUT, "y", (), np.zeros((4, 15), np.int8)),
        Product(INPUT, "y", (Axis(2), Axis(4)), np.zeros((4, 16), np.int8)),
        Blend(INPUT, "y", (Axis(2), Axis(3, stride=0)), np.zeros((0, 16))),
        Blend(INPUT, "y", (Axis(2), Axis(3, after=10**12)), np.zeros((0, 16))),
        BinaryProduct(INPUT, "y", (), 2, np.zeros(16), np.zeros((4, 1), np.uint32)),
        Attend(INPUT, "y", (INPUT, "missing"), 2, np.zeros(0)),
        Attend(INPUT, "y", (INPUT, INPUT), 3, np.zeros(0)),
        Tokenwise(INPUT, "y", (), "scale shift", 0.0, np.zeros((1, 16))),
        Tokenwise(INPUT, "y", (), "add", 0.0, np.zeros((0, 16))),
    ],
)
def test_a_graph_that_does_not_add_up_cannot_exist(operation):
    with pytest.raises(BitlocError):
        Graph(6, 16, (operation,), "reals")


def test_the_sampler_takes_the_published_steps_and_finds_the_pose_that_a_perfect_denoiser_knows():
    assert sampling_times(10) == [99, 89, 79, 69, 59, 49, 39, 29, 19] and len(sampling_times(15)) == 14
    pose, noise = np.random.default_rng(0).normal(size=(2, 4, 3, 6))
    signals = SIGNAL[sampling_times(10)]
    found = ddim(lambda x, n: (x - np.sqrt(signals[n]) * pose) / np.sqrt(1 - signals[n]), noise, sampling_times(10))
    assert np.allclose(found, pose)


@pytest.mark.parametrize("name", ["diffloc-small", "reactnet-small", "binaryvit-small", "bhvit-small", "biloc"])
def test_packed_and_torch_agree_in_every_binary_layer_and_in_the_pose(name):
    model, images = stirred(name, 8 if "small" in name else 1)
    stored, size = as_stored(model, model.recipe.binary), model.recipe.size
    for part, x in ((stored.encoder, images[0]), (stored.denoiser, torch.randn(2, 3, denoiser_inputs(size)).double())):
        translation, sums = Translation(part, *x.shape[1:]), {}
        hooks = [
            layer.register_forward_hook(
                lambda layer, given, _, path=path, sums=sums: sums.update({path: layer.sums(*given)})
            )
            for path, layer in part.named_modules()
            if isinstance(layer, BinaryLayer)
        ]
        part(x)
        tensors = CpuEngine(translation.graph).trace(x.numpy())
        assert sums.keys() == translation.sums.keys() and bool(sums) == model.recipe.binary
        assert all(np.array_equal(tensors[translation.sums[path]], sums[path]) for path in sums)
        for hook in hooks:
            hook.remove()

    description, arrays = export(model).to_parts()
    packed, noise = (
        DiffusionModel.from_parts(json.loads(json.dumps(description)), arrays),
        torch.randn(len(images), 3, 6).double(),
    )
    features = np.array([[packed.encode(image) for image in window] for window in images.numpy()])
    poses = packed.sample(features, noise.numpy())
    assert np.allclose(poses, stored.sample(stored.features(images), noise), rtol=0, atol=1e-6)
    assert np.array_equal(packed.sample(features[:1], noise[:1].numpy()), poses[:1])
    with pytest.raises(BitlocError, match="does not fit"):
        replace(packed, clocks=packed.clocks[:, 1:])

    if name == "biloc":
        layers = [layer for layer in model.modules() if isinstance(layer, BinaryLayer)]
        assert len(layers) == 157 and round(sum(layer.weight.numel() for layer in layers), -5) == 37_500_000
        proposer = DiffusionProposer(RangeGrid(32, 512, 10, -30), PoseCode((0, 0, 0), (1, 1, 1)), packed, None)
        assert layout.diffusion_parts(proposer)[1]["zstd"].nbytes < 7e6


def test_the_teacher_has_the_published_size():
    teacher = PoseDiffusion(RECIPES["diffloc"])
    assert sum(weight.numel() for weight in teacher.parameters()) == pytest.approx(39.96e6, rel=0.01)
