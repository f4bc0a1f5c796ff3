import numpy as np
import pytest
import torch

from bitloc.engine.cpu import CpuEngine
from bitloc.engine.forms import supported_forms
from bitloc.engine.graph import unpack_bits
from bitloc.geometry.polar import BANDS, COLUMNS, RINGS, PolarGrid
from bitloc.geometry.poses import invert, make_pose, transform, yaw_rotation
from bitloc.learning import samples
from bitloc.learning.export import export, templates_of
from bitloc.learning.layers import hard_sign
from bitloc.learning.network import HEADINGS, FourierCorrelation, PlaceNetwork, as_signs


def awkward_network(columns):
    """With negative and zero gains, weights of exactly zero, and thresholds that sums land on."""
    torch.manual_seed(0)
    network = PlaceNetwork(70, columns).eval()
    norm = network.encoder[1].norm
    with torch.no_grad():
        norm.weight.normal_()[:6] = 0
        norm.bias.normal_(0, 0.3)[4:20] = 0
        norm.running_mean.normal_(0, 4).round_()
        norm.running_var.uniform_(100, 900)
        network.encoder[0].weight[:, ::7] = 0
        network.templates[:, ::3] = -0.0
    return network


@pytest.mark.parametrize("form", [form.name for form in supported_forms()])
@pytest.mark.parametrize("columns", [COLUMNS, 14])
def test_the_engine_equals_torch_layer_by_layer(form, columns):
    network = awkward_network(columns)
    images = np.random.default_rng(0).integers(0, 2**32, (20, columns, BANDS), dtype=np.uint32)
    tensors = CpuEngine(export(network), form).trace(images)
    with torch.no_grad():
        sums = network.encoder[0](as_signs(images))
        assert np.array_equal(tensors["encoder.0"], sums)
        assert np.array_equal(unpack_bits(tensors["encoder.1"]) * 2.0 - 1, network.encoder[1](sums))
        places = tensors["places"] if columns == COLUMNS else tensors["places"].reshape(20, 70, HEADINGS).swapaxes(1, 2)
        assert np.array_equal(places, network(as_signs(images)))


@pytest.mark.parametrize("columns", [COLUMNS, 14])
def test_training_computes_the_same_sums_as_the_network(columns):
    network, images = awkward_network(columns), hard_sign(torch.randn(3, columns, BANDS * RINGS))
    fast = FourierCorrelation()(network.encoder(images), hard_sign(network.templates))
    assert torch.allclose(fast.transpose(1, 2), network(images), atol=0.01)


@pytest.mark.parametrize("columns", [COLUMNS, 14])
def test_the_templates_come_back_out_of_a_packed_network(columns):
    network = awkward_network(columns)
    assert np.array_equal(templates_of(export(network).operations[-1]), network.templates >= 0)


def test_turning_the_image_turns_the_heading_and_nothing_else():
    network, images = awkward_network(COLUMNS), hard_sign(torch.randn(1, COLUMNS, BANDS * RINGS))
    assert torch.equal(network(images.roll(6, 1)), network(images).roll(3, 1))


def test_a_sample_is_what_would_be_seen_from_its_label():
    rng = np.random.default_rng(0)
    pose = make_pose(yaw_rotation(1.0), np.array([50.0, 20, 2]))
    points = np.column_stack([rng.uniform(-25, 25, (150, 2)), rng.uniform(-1, 5, 150)])
    grid = PolarGrid(tuple(np.linspace(1, 40, RINGS + 1)), tuple(np.arange(BANDS - 1.0)))
    sampler = samples.Sampler(samples.ViewBank.collect([(points, 1.5, pose)]), grid, 3.0, True)
    shares = []
    for image, position, heading in zip(*sampler.draw(np.zeros(40, int), rng), strict=True):
        expected = grid.image(transform(invert(make_pose(yaw_rotation(heading), position)) @ pose, points), 1.5)
        drawn, expected = (unpack_bits(np.bitwise_or.reduce(bands, axis=1)) for bands in (image, expected))
        shares.append((drawn & expected).sum() / drawn.sum())
    assert np.median(shares) > 0.9 and min(shares) < 0.97  # occluders add points of their own


def test_the_image_covers_only_a_narrow_sensors_sector():
    rng = np.random.default_rng(0)
    azimuth = np.radians(rng.uniform(-35, 35, 5000))
    points = np.column_stack([np.cos(azimuth), np.sin(azimuth), rng.random(5000) / 4]) * rng.uniform(2, 30, (5000, 1))
    assert samples.ViewBank.collect([(points, 1.0, np.eye(4))]).fit_grid().sector == (57, 14)
