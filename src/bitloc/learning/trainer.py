"""Training the place network."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.optim.adam import adam

from bitloc.learning.layers import hard_sign
from bitloc.learning.network import HEADINGS, FourierCorrelation, PlaceNetwork, as_signs
from bitloc.learning.samples import Sampler
from bitloc.progress import Progress, tracked

BATCH = 64
NEIGHBOURS = 6
_RATE, _TEMPLATE_RATE = 0.01, 0.03
_WARM_UP = 30


class _TemplateAdam:
    """Adam for the rows that a step touched, with one second moment a row."""

    def __init__(self, weights: Tensor):
        self.weights, self.momentum = weights, torch.zeros_like(weights)
        self.power, self.visits = torch.zeros(2, len(weights), 1, 1, device=weights.device)

    def step(self, rows: Tensor, gradient: Tensor, rate: float | Tensor) -> None:
        self.visits[rows] += 1
        power = self.power[rows].lerp_(gradient.square().mean((1, 2), keepdim=True), 0.05)
        momentum = self.momentum.index_select(0, rows).lerp_(gradient, 0.1)
        self.power[rows] = power
        self.momentum.index_copy_(0, rows, momentum)
        deviation = (power / (1 - torch.pow(0.95, self.visits[rows]))).sqrt_().add_(1e-9)
        self.weights.index_add_(0, rows, momentum.mul_(-rate / deviation))


class Learner:
    """A network and its optimizers. Nothing in a step reads a value back, so a GPU can record one and replay it."""

    def __init__(self, places: int, columns: int, seed: int, device: str = "cpu"):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.network = PlaceNetwork(places, columns).to(device)
        self._correlate, self._template_optimizer = FourierCorrelation(device), _TemplateAdam(self.network.templates)
        self._weights: list[Tensor] = list(self.network.parameters())
        self._momenta, self._powers = ([torch.zeros_like(weight) for weight in self._weights] for _ in range(2))
        self._counts = [torch.zeros((), device=device) for _ in self._weights]

    def step(self, signs: Tensor, rows: Tensor, targets: Tensor, shares: Tensor, rate: float | Tensor) -> None:
        """Learn from images as ±1, whose `targets` are classes among the places `rows`. `rate` is from `schedule`."""
        network = self.network
        templates = hard_sign(network.templates.index_select(0, rows)).requires_grad_()
        logits = self._correlate(network.encoder(signs) * network.log_temperature.exp(), templates)
        loss = -(logits.flatten(1).log_softmax(1).gather(1, targets) * shares).sum() / BATCH
        *gradients, template_gradient = torch.autograd.grad(loss, [*self._weights, templates])
        with torch.no_grad():
            # The function rather than the class, which takes a second or more to import torch's compiler.
            adam(
                self._weights, [g.contiguous() for g in gradients], self._momenta, self._powers, [], self._counts,
                fused=signs.is_cuda, capturable=signs.is_cuda, lr=_RATE * rate, beta1=0.9, beta2=0.999, eps=1e-8,
                weight_decay=0, amsgrad=False, maximize=False,
            )  # fmt: skip
            self._template_optimizer.step(rows, template_gradient, _TEMPLATE_RATE * rate)


def train(
    sampler: Sampler, chances: np.ndarray, places: np.ndarray, spacing: float, steps: int, seed: int, progress: Progress
) -> PlaceNetwork:
    """Teach a network to name the place and heading of views drawn with the given chances.

    Each step weighs only the places near its own views against one another, so its cost does not grow with the site.
    """
    learner = Learner(len(places), sampler.grid.sector[1], seed)
    rng, tree = np.random.default_rng(seed), KDTree(places)
    for step, views in enumerate(
        tracked(rng.choice(len(chances), (steps, BATCH), p=chances), steps, "Training", progress)
    ):
        images, positions, headings = sampler.draw(views, rng)
        classes, shares = soft_labels(tree, spacing, positions, headings)
        rows = np.unique(classes // HEADINGS)
        labels = torch.from_numpy(rows), torch.from_numpy(classes_among(rows, classes)), torch.from_numpy(shares)
        learner.step(as_signs(images), *labels, schedule(step, steps))
    return learner.network.eval()


def schedule(step: int, steps: int) -> float:
    """The share of the full learning rates to use."""
    return min(1, (step + 1) / _WARM_UP) * (1 - step / steps)


def soft_labels(
    tree: KDTree, spacing: float, positions: np.ndarray, headings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each view, its classes (place·HEADINGS + heading) and their shares.

    Spreading a label over the neighbours is what lets their weighted mean be finer than the lattice.
    """
    distances, nearest = tree.query(positions, range(1, min(NEIGHBOURS, tree.n) + 1))
    near = np.exp(-2 * (distances**2 - distances[:, :1] ** 2) / spacing**2)
    near /= near.sum(axis=1, keepdims=True)
    below, beyond = np.divmod(-headings[:, None] * HEADINGS / (2 * np.pi), 1)
    classes = np.hstack([nearest * HEADINGS + (below.astype(int) + up) % HEADINGS for up in (0, 1)])
    return classes, np.hstack([near * (1 - beyond), near * beyond]).astype(np.float32)


def classes_among(rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The same classes, with each place numbered by its position in the sorted `rows`."""
    return np.searchsorted(rows, classes // HEADINGS) * HEADINGS + classes % HEADINGS
