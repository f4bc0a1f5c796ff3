"""Training the place network."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from bitloc.learning.layers import hard_sign
from bitloc.learning.network import HEADINGS, FourierCorrelation, PlaceNetwork, as_signs
from bitloc.learning.samples import Sampler
from bitloc.learning.stepping import Adam, Checkpoints, keep, resume
from bitloc.progress import Progress, tracked

BATCH = 64
NEIGHBOURS = 6
_RATE, _TEMPLATE_RATE = 0.01, 0.03
_WARM_UP = 30


class Templates:
    """The places' latent weights, and Adam for the rows that a step touched, with one second moment a row."""

    def __init__(self, weights: Tensor):
        self.weights, self.momentum = weights, torch.zeros_like(weights)
        self.power, self.visits = torch.zeros(2, len(weights), 1, 1, device=weights.device)
        self._correlate = FourierCorrelation(str(weights.device))

    def loss(self, features: Tensor, rows: Tensor, targets: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """For scaled features, whose `targets` are classes among the places `rows`. Also those places' signs."""
        signs = hard_sign(self.weights.index_select(0, rows)).requires_grad_()
        logits = self._correlate(features, signs)
        return -(logits.flatten(1).log_softmax(1).gather(1, targets) * shares).sum() / BATCH, signs

    def step(self, rows: Tensor, gradient: Tensor, rate: float | Tensor) -> None:
        self.visits[rows] += 1
        power = self.power[rows].lerp_(gradient.square().mean((1, 2), keepdim=True), 0.05)
        momentum = self.momentum.index_select(0, rows).lerp_(gradient, 0.1)
        self.power[rows] = power
        self.momentum.index_copy_(0, rows, momentum)
        deviation = (power / (1 - torch.pow(0.95, self.visits[rows]))).sqrt_().add_(1e-9)
        self.weights.index_add_(0, rows, momentum.mul_(-_TEMPLATE_RATE * rate / deviation))


class Learner:
    """A network and its optimizers. Nothing in a step reads a value back, so a GPU can record one and replay it."""

    def __init__(self, places: int, columns: int, seed: int, device: str = "cpu"):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.network = PlaceNetwork(places, columns).to(device)
        self._templates = Templates(self.network.templates)
        self._adam = Adam(self.network.parameters())

    def step(self, signs: Tensor, rows: Tensor, targets: Tensor, shares: Tensor, rate: float | Tensor) -> None:
        """Learn from images as ±1, whose `targets` are classes among the places `rows`. `rate` is from `schedule`."""
        features = self.network.encoder(signs) * self.network.log_temperature.exp()
        loss, templates = self._templates.loss(features, rows, targets, shares)
        *gradients, template_gradient = torch.autograd.grad(loss, [*self._adam.weights, templates])
        self._adam.step(gradients, _RATE * rate)
        with torch.no_grad():
            self._templates.step(rows, template_gradient, rate)

    def state(self) -> dict[str, Tensor]:
        """All that a step changes, as views that can be written to."""
        templates = {name: getattr(self._templates, name) for name in ("momentum", "power", "visits")}
        return self.network.state_dict() | self._adam.state() | templates


def train(
    sampler: Sampler, chances: np.ndarray, places: np.ndarray, spacing: float, steps: int, seed: int,
    progress: Progress, checkpoints: Checkpoints,
) -> PlaceNetwork:  # fmt: skip
    """Teach a network to name the place and heading of views drawn with the given chances.

    Each step weighs only the places near its own views against one another, so its cost does not grow with the site.
    """
    learner = Learner(len(places), sampler.grid.sector[1], seed)
    done = resume(learner.state(), checkpoints)
    for step, images, labels in batches(sampler, chances, places, spacing, range(done, steps), seed, progress):
        learner.step(as_signs(images), *labels, schedule(step, steps))
        if checkpoints.due():
            keep(learner.state(), step + 1, checkpoints)
    return learner.network.eval()


def batches(
    sampler: Sampler,
    chances: np.ndarray,
    places: np.ndarray,
    spacing: float,
    steps: range,
    seed: int,
    progress: Progress,
) -> Iterator[tuple[int, np.ndarray, tuple[Tensor, Tensor, Tensor]]]:
    """Each step's images, and its rows, targets and shares. They do not depend on where `steps` starts."""
    tree = KDTree(places)
    drawn = np.random.default_rng(seed).choice(len(chances), (steps.stop, BATCH), p=chances)
    for step in tracked(steps, len(steps), "Training", progress):
        images, positions, headings = sampler.draw(drawn[step], np.random.default_rng([seed, 2, step]))
        classes, shares = soft_labels(tree, spacing, positions, headings)
        rows = np.unique(classes // HEADINGS)
        yield (
            step,
            images,
            (torch.from_numpy(rows), torch.from_numpy(classes_among(rows, classes)), torch.from_numpy(shares)),
        )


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
