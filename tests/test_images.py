import json
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from scipy.ndimage import correlate1d, map_coordinates
from scipy.stats import mannwhitneyu
from skimage import data

import bitloc
from bitloc import BitlocError, BitlocWarning
from bitloc.cli.main import main
from bitloc.io.images import is_image
from bitloc.learning import flow as training
from bitloc.registration import filters
from bitloc.registration.images import evidence, network
from bitloc.simulation import pictures

seeds = st.integers(0, 2**32 - 1)
CAMERA = data.camera()[40:296, 130:386] / 255


def planes(rng, count, *shape):
    return rng.normal(size=(count, *(shape or rng.integers(2, 20, 2)))).astype(np.float32)


def misses(fit, views):
    """At the pixels that stay in the picture, with their heat."""
    places = np.indices(views.source.shape) + views.flow[::-1]
    inside = ((places >= 0) & (places <= np.reshape(views.target.shape, (2, 1, 1)) - 1)).all(axis=0)
    return np.hypot(*(fit.flow.transpose(2, 0, 1) - views.flow))[inside], fit.observability[inside]


@given(seeds)
def test_the_filters_match_scipy(seed):
    rng = np.random.default_rng(seed)
    stack, down, across = planes(rng, 2), filters.gaussian(rng.uniform(0.3, 4)), filters.gaussian(1.0, 1)
    expected = correlate1d(correlate1d(stack, down, 1, mode="constant"), across, 2, mode="constant")
    np.testing.assert_allclose(filters.filtered(stack, down, across), expected, atol=1e-5)

    flow, last = 2 * planes(rng, 2, *stack.shape[1:]), np.reshape(stack.shape[1:], (2, 1, 1)) - 1
    places, result = np.indices(stack.shape[1:]) + flow[::-1], filters.warped(stack, flow, 1)[0, 1:-1, 1:-1]
    inside = ((places >= 0) & (places <= last)).all(axis=0)
    np.testing.assert_allclose(result[inside], map_coordinates(stack[0], places, order=1)[inside], atol=1e-4)
    assert not result[((places < -0.6) | (places > last + 0.6)).any(axis=0)].any()

    ramp = np.tensordot(rng.normal(size=(2, 2)), np.indices((12, 20)), 1).astype(np.float32)
    np.testing.assert_allclose(filters.enlarged(filters.block_means(ramp, 4), 4, 12, 20), ramp, atol=1e-4)


@given(seeds)
def test_cell_sums_match_numpy(seed):
    rng = np.random.default_rng(seed)
    source, target = planes(rng, 2, 12, 16), planes(rng, 2, 18, 22)
    (a, mine), (b, theirs) = source, target[:, 3:-3, 3:-3]
    seen = mine * theirs
    gy, gx = seen * np.array(np.gradient((a + b) / 2))
    error = seen * (a - b)
    terms = np.array([gx * gx, gx * gy, gy * gy, gx * error, gy * error, error**2, a * a, b * b, seen])
    products = [a * target[0, y : y + 12, x : x + 16] for y in range(7) for x in range(7)]
    expected = np.vstack([products, np.pad(terms[:, 1:-1, 1:-1], ((0, 0), (1, 1), (1, 1)))])
    np.testing.assert_allclose(
        evidence.cell_sums(source, target), expected.reshape(-1, 3, 4, 4, 4).mean((2, 4)), atol=1e-3
    )


def test_the_shipped_weights_run_as_they_do_in_torch_and_training_learns():
    model, features = training.FlowNetwork(), planes(np.random.default_rng(0), evidence.FEATURES, 7, 9)
    model.load_state_dict(load_file(network.WEIGHTS))
    expected = model(torch.from_numpy(features[None]))[0].detach()
    np.testing.assert_allclose(network.forward(features), expected, atol=1e-2, rtol=1e-3)
    assert network.WEIGHTS.stat().st_size < 1e6

    def loss(model):
        rng = np.random.default_rng(5)
        bank = [pictures.picture(rng, 256) for _ in range(3)]
        return np.mean([each.item() for _ in range(4) for each in training._losses(model, rng, bank)])

    assert loss(model) < loss(training.train(12)) < loss(training.train(1))


@pytest.mark.parametrize("seed", range(3))
def test_a_warped_photograph_is_registered_and_the_heat_ranks_the_errors(seed):
    rng = np.random.default_rng(seed)
    views = pictures.views(CAMERA, pictures.random_flow(rng, CAMERA.shape, 12, 0.08, 3, 50), order=3)
    source, target = (pictures.exposed(rng, image, 0.2, 0.01) for image in views[:2])
    errors, heat = misses(bitloc.register_images(source, target), views)
    assert np.median(errors) < 0.4
    good, bad = heat[errors <= 1], heat[errors > 1]
    assert mannwhitneyu(good, bad).statistic > 0.9 * len(good) * len(bad)


def test_a_turn_beyond_the_network_falls_back_and_without_opencv_says_how_to_get_it(monkeypatch):
    y, x = np.indices(CAMERA.shape)
    views = pictures.Views(CAMERA, np.rot90(CAMERA), np.array([y - x, 255 - x - y]))
    fit = bitloc.register_images(*views[:2])
    assert np.median(misses(fit, views)[0]) < 0.2 and np.mean(fit.regions == "fallback") > 0.7
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.warns(BitlocWarning, match=r"pip install '\.\[images\]'"):
        fit = bitloc.register_images(*views[:2])
    assert fit.homography is None and np.mean(fit.regions == "unobservable") > 0.85


def test_a_flow_that_one_homography_explains_spares_sift(monkeypatch):
    patched = data.gravel()[:256, :256] / 255
    patched[64:192, 64:192] = 0.5
    monkeypatch.delattr("cv2.SIFT")
    fit = bitloc.register_images(patched, np.roll(patched, (2, 3), (0, 1)))
    assert fit.homography[:2] @ (128, 128, 1) / (fit.homography[2] @ (128, 128, 1)) == pytest.approx(
        (131, 130), abs=0.1
    )


def test_what_cannot_be_seen_is_cold():
    rng, patched = np.random.default_rng(0), data.gravel()[:256, :256] / 255
    patched[64:192, 64:192] = 0.5
    fit = bitloc.register_images(patched, np.roll(patched, (2, 3), (0, 1)))
    assert fit.observability[104:152, 104:152].max() < 0.3 and fit.observability[8:48, 8:-8].mean() > 0.9
    assert (fit.regions[3:5, 3:5] == "unobservable").all() and (fit.regions[0] == "network").all()
    stripes = np.tile(np.sin(np.arange(128) / 3), (128, 1))
    for pair in (
        np.ones((2, 50, 70)), np.full((2, 40, 40), np.nan), rng.random((2, 96, 96)), (stripes, np.roll(stripes, 2, 1)),
        (CAMERA, data.gravel()),
    ):  # fmt: skip
        fit = bitloc.register_images(*pair)
        assert np.isfinite(fit.flow).all() and fit.observability.mean() < 0.25 and np.mean(fit.method > 0) < 0.1


@given(seeds)
def test_any_size_and_unit_gives_the_same_shift(seed):
    rng, grass = np.random.default_rng(seed), data.grass()
    (height, width), (dx, dy), (more, wider) = rng.integers(30, 90, 2), rng.integers(-3, 4, 2), rng.integers(0, 9, 2)
    source, target = grass[9:, 9:][:height, :width], grass[9 - dy :, 9 - dx :][: height + more, : width + wider]
    fit = bitloc.register_images(source, target * 10 ** rng.uniform(-30, 30))
    assert fit.flow.shape == (height, width, 2)
    np.testing.assert_allclose(np.median(fit.flow, axis=(0, 1)), (dx, dy), atol=0.15)


@pytest.mark.parametrize(
    ("image", "words"),
    [(np.zeros(50), "shape"), (np.zeros((3, 40, 40)), "channels"), (np.zeros((4, 90)), "at least"),
     ("a.png", "real numbers"), (np.broadcast_to(0.0, (9000, 9000)), "Shrink")],
)  # fmt: skip
def test_what_is_no_image_is_named(image, words):
    with pytest.raises(BitlocError, match=words):
        bitloc.register_images(image, CAMERA)


@pytest.mark.parametrize("name", ["L.png", "RGB.JPG", "RGBA.png", "LA.png", "P.gif", "I;16.png", "F.tif", "turned.jpg"])
def test_the_command_reads_images_as_people_save_them(tmp_path, capsys, name):
    grey, mode, exif = (255 * CAMERA[60:188, 60:188]).astype(np.uint8), name.split(".")[0], Image.Exif()
    Image.fromarray(np.roll(grey, (-2, 3), (0, 1))).save(tmp_path / "target.png")
    if mode == "turned":
        exif[0x112] = 6
        Image.fromarray(np.rot90(grey)).save(tmp_path / name, exif=exif)
    else:
        deep = Image.fromarray(grey.astype(np.uint16) * 200)
        (deep if mode == "I;16" else Image.fromarray(grey).convert(mode)).save(tmp_path / name)
    assert main(["register", str(tmp_path / name), str(tmp_path / "target.png"), "--json"]) == 0
    np.testing.assert_allclose(json.loads(capsys.readouterr().out)["median_flow"], (3, -2), atol=0.1)


def test_the_command_writes_only_over_its_own_result_and_names_mistakes(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(data.gravel()[:64, :96]).save("a.png")
    Image.new("L", (64, 64)).save("blank.png")
    Image.new("1", (5000, 5000)).save("huge.png")
    Image.new("L", (1085, 106)).save("oxford.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:900])
    np.savez("mine.npz", notes=[1])
    for _ in range(2):
        assert main(["register", "a.png", "a.png", "-o", "out.npz"]) == 0
    assert np.load("out.npz")["flow"].shape == (64, 96, 2) and "100% network" in capsys.readouterr().out
    for arguments, words in {
        "a.png a.png -o mine.npz": "left alone", "a.png b.pcd": "two images", "a.png": "TARGET",
        "a.png a.png --guess g.txt": "for clouds", "cut.png a.png": "Cannot read", "blank.png blank.png": "No flow",
        "a.png huge.png": "Shrink",
    }.items():  # fmt: skip
        assert main(["register", *arguments.split()]) == 1 and words in capsys.readouterr().err
    assert list(np.load("mine.npz")) == ["notes"] and not is_image(tmp_path / "oxford.png")
