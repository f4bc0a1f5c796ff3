"""From a trained network to the engine's graph."""

import numpy as np
import torch

from bitloc.engine import graph
from bitloc.engine.graph import INPUT, Graph, pack_bits, unpack_bits
from bitloc.geometry.polar import BANDS, RINGS
from bitloc.learning.layers import BinaryConv, NormSign
from bitloc.learning.network import HEADINGS, PlaceNetwork


@torch.no_grad()
def export(network: PlaceNetwork) -> Graph:
    """A graph whose tensor "encoder.i" equals the output of that module, and whose result equals the network's."""
    operations: list[graph.Operation] = []
    source, columns, length = INPUT, network.columns, 0
    for index, layer in enumerate(network.eval().encoder):
        target = f"encoder.{index}"
        if isinstance(layer, BinaryConv):
            weights = pack_bits((layer.weight >= 0).numpy())
            operations.append(graph.BinaryConv(source, target, layer.kernel, layer.stride, weights))
            columns, length = columns // layer.stride, layer.weight.shape[1]
        elif isinstance(layer, NormSign):
            operations.append(graph.Threshold(source, target, *_fold(layer, length)))
        source = target

    operations.append(template_operation((network.templates >= 0).numpy(), source, columns))
    return Graph(network.columns, BANDS * RINGS, tuple(operations))


def template_operation(templates: np.ndarray, source: str, columns: int) -> graph.BinaryConv:
    """For (places, HEADINGS, channels) booleans, and features that have so many columns."""
    packed = pack_bits(templates)
    if columns == HEADINGS:
        return graph.BinaryConv(source, "places", columns, 1, packed.reshape(len(packed), -1))
    # A bit cannot say "not in view". So each heading of each place gets the part of the template that is.
    in_view = (np.arange(columns) - np.arange(HEADINGS)[:, None]) % HEADINGS
    return graph.BinaryConv(source, "places", columns, columns, packed[:, in_view].reshape(len(packed) * HEADINGS, -1))


def templates_of(operation: graph.BinaryConv) -> np.ndarray:
    """The reverse of `template_operation`."""
    words = operation.weights.reshape(len(operation.weights), operation.kernel, -1)
    if operation.kernel != HEADINGS:
        words = words[:, 0].reshape(-1, HEADINGS, words.shape[2])[:, -np.arange(HEADINGS)]
    return unpack_bits(words).astype(bool)


def _fold(layer: NormSign, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Thresholds and flips, found by asking the layer about every sum that a dot product of `length` can reach."""
    reachable = torch.arange(-length, length + 1, 2.0)
    positive = (layer(reachable[None, :, None].repeat(1, 1, layer.norm.num_features))[0] > 0).numpy()
    flips = positive[0]  # a negative gain starts positive; a zero gain never changes
    return (2 * (positive == flips).sum(axis=0) - length).astype(np.int32), pack_bits(flips)
