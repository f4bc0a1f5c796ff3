"""Teaching some places of a packed network again. The encoder and all other places stay as they are."""

from dataclasses import replace

import numpy as np
import torch

from bitloc.engine.cpu import CpuEngine
from bitloc.engine.graph import BinaryConv, Graph
from bitloc.learning.export import template_operation, templates_of
from bitloc.learning.network import as_signs
from bitloc.learning.samples import Sampler
from bitloc.learning.trainer import Templates, batches, schedule
from bitloc.progress import Progress

_HELD = 0.02  # a latent weight that one step in agreement can turn


def tune(
    graph: Graph, temperature: float, taught: np.ndarray, sampler: Sampler, chances: np.ndarray, places: np.ndarray,
    spacing: float, steps: int, seed: int, progress: Progress,
) -> Graph:  # fmt: skip
    """`taught` says which of `places` may change. Those beyond the graph's own are new."""
    *encoding, last = graph.operations
    assert isinstance(last, BinaryConv)
    encoder, known = CpuEngine(replace(graph, operations=tuple(encoding))), templates_of(last)
    fresh = np.random.default_rng(seed).random((len(places) - len(known), *known.shape[1:])) < 0.5
    templates = Templates(torch.from_numpy(np.vstack([known, fresh])).float().sub_(0.5).mul_(2 * _HELD))
    free = torch.from_numpy(taught)
    for step, images, (rows, *labels) in batches(sampler, chances, places, spacing, range(steps), seed, progress):
        loss, signs = templates.loss(as_signs(encoder.run(images)).mul_(temperature), rows, *labels)
        (gradient,) = torch.autograd.grad(loss, [signs])
        templates.step(rows[free[rows]], gradient[free[rows]], schedule(step, steps))
    return replace(
        graph, operations=(*encoding, template_operation((templates.weights >= 0).numpy(), last.source, last.kernel))
    )
