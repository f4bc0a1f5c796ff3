"""Training the place network."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from bitloc.learning.layers import hard_sign
from bitloc.learning.network import HEADINGS, FourierCorrelation, PlaceNetwork, as_signs
from bitloc.learning.samples import Sampler
from bitloc.progress import Progress, tracked

BATCH = 64
_NEIGHBOURS = 6
_RATE, _TEMPLATE_RATE = 0.01, 0.03
_WARM_UP = 30


class _TemplateAdam:
    """Adam for the rows that a step touched, with one second moment a row."""

    def __init__(self, weights: Tensor):
        self.weights, self.momentum = weights, torch.zeros_like(weights)
        self.power, self.visits = torch.zeros(2, len(weights), 1, 1)

    def step(self, rows: Tensor, gradient: Tensor, rate: float) -> None:
        self.visits[rows] += 1
        power = self.power[rows].lerp_(gradient.square().mean((1, 2), keepdim=True), 0.05)
        momentum = self.momentum.index_select(0, rows).lerp_(gradient, 0.1)
        self.power[rows] = power
        self.momentum.index_copy_(0, rows, momentum)
        deviation = (power / (1 - 0.95 ** self.visits[rows])).sqrt_().add_(1e-9)
        self.weights.index_add_(0, rows, momentum.mul_(-rate / deviation))


def train(
    sampler: Sampler, chances: np.ndarray, places: np.ndarray, spacing: float, steps: int, seed: int, progress: Progress
) -> PlaceNetwork:
    """Teach a network to name the place and heading of views drawn with the given chances.

    Each step weighs only the places near its own views against one another, so its cost does not grow with the site.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = PlaceNetwork(len(places), sampler.grid.sector[1])
    rng, tree, correlate = np.random.default_rng(seed), KDTree(places), FourierCorrelation()
    optimizer, template_optimizer = torch.optim.Adam(network.parameters(), _RATE), _TemplateAdam(network.templates)
    for step, views in enumerate(
        tracked(rng.choice(len(chances), (steps, BATCH), p=chances), steps, "Training", progress)
    ):
        images, positions, headings = sampler.draw(views, rng)
        rows, targets, shares = _soft_labels(tree, spacing, positions, headings)
        templates = hard_sign(network.templates.index_select(0, rows)).requires_grad_()
        logits = correlate(network.encoder(as_signs(images)) * network.log_temperature.exp(), templates)
        loss = -(logits.flatten(1).log_softmax(1).gather(1, targets) * shares).sum() / BATCH

        optimizer.zero_grad()
        loss.backward()
        schedule = min(1, (step + 1) / _WARM_UP) * (1 - step / steps)
        optimizer.param_groups[0]["lr"] = _RATE * schedule
        optimizer.step()
        assert templates.grad is not None
        template_optimizer.step(rows, templates.grad, _TEMPLATE_RATE * schedule)
    return network.eval()


def _soft_labels(
    tree: KDTree, spacing: float, positions: np.ndarray, headings: np.ndarray
) -> tuple[Tensor, Tensor, Tensor]:
    """The batch's places, and for each view its (place, heading) classes among them with their shares.

    Spreading a label over the neighbours is what lets their weighted mean be finer than the lattice.
    """
    distances, nearest = tree.query(positions, range(1, min(_NEIGHBOURS, tree.n) + 1))
    near = np.exp(-2 * (distances**2 - distances[:, :1] ** 2) / spacing**2)
    near /= near.sum(axis=1, keepdims=True)
    rows, local = np.unique(nearest, return_inverse=True)
    below, beyond = np.divmod(-headings[:, None] * HEADINGS / (2 * np.pi), 1)
    targets = np.hstack(
        [local.reshape(nearest.shape) * HEADINGS + (below.astype(int) + up) % HEADINGS for up in (0, 1)]
    )
    shares = np.hstack([near * (1 - beyond), near * beyond])
    return torch.from_numpy(rows), torch.from_numpy(targets), torch.from_numpy(shares).float()
