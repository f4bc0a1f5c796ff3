"""The paper's second diagnostic: how much of the input, and of the position, each block of an encoder still holds."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from bitloc.learning.paper.lessons import Lessons
from bitloc.learning.paper.model import PoseDiffusion
from bitloc.learning.stepping import Adam

CELLS = (8, 32)
_SCANS, _STEPS, _RATE = 16, 100, 0.05
_NOISE_REWARD, _FIRST_NOISE, _MARGIN = 0.1, 0.1, 0.25
_FITTED_WINDOWS, _AT_ONCE, _RIDGE = 512, 16, 1e-2


def information_by_depth(model: PoseDiffusion, lessons: Lessons, steps: int | None = None) -> dict[str, list[float]]:
    """For each block. `steps` caps the effort."""
    encoder, size, trial = deepcopy(model.encoder).eval().requires_grad_(False), model.recipe.size, lessons.validation
    held = torch.from_numpy(np.array([trial.image(n) for n in range(len(trial.poses))])).to(model.signal)
    scans, steps = held[:: max(1, len(held) // _SCANS)][:_SCANS], min(_STEPS, steps or _STEPS)
    with torch.random.fork_rng([held.device] if held.is_cuda else []):
        torch.manual_seed(0)
        points = [knowledge_points(encoder[: depth + 1], scans, size.image, steps) for depth in range(len(encoder))]

    fitted, positions = [], []
    for number in range(min(_FITTED_WINDOWS // _AT_ONCE, steps)):
        batch = lessons.draw(_AT_ONCE, np.random.default_rng([6, number]))
        fitted.append(_mean_tokens(encoder, torch.from_numpy(batch.images).to(held).flatten(0, 1)))
        positions.append(batch.codes[..., :2].reshape(-1, 2))
    tried, truth = (
        [_mean_tokens(encoder, part) for part in held.split(_AT_ONCE)],
        lessons.code.encode(trial.poses)[:, :2],
    )
    bits = [
        position_bits(np.vstack([f[n] for f in fitted]), np.vstack(positions), np.vstack([t[n] for t in tried]), truth)
        for n in range(len(encoder))
    ]
    return {"knowledge_points": points, "position_bits": bits}


def knowledge_points(layers: nn.Module, scans: Tensor, image: tuple[int, int], steps: int) -> float:
    """The mean number of input cells that bear clearly less noise than the others before the output changes."""
    clean, noise = layers(scans), torch.full((len(scans), 1, *CELLS), np.log(_FIRST_NOISE), device=scans.device)
    adam = Adam([noise.requires_grad_()])
    for _ in range(steps):
        deviations = nn.functional.interpolate(noise.exp(), image).flatten(1)[..., None]
        change = (layers(scans + deviations * torch.randn_like(scans)) - clean).square().mean() / clean.var()
        adam.step(torch.autograd.grad(change - _NOISE_REWARD * noise.mean(), [noise]), _RATE)
    return (noise < noise.mean((2, 3), keepdim=True) - _MARGIN).sum().item() / len(scans)


def position_bits(features: np.ndarray, positions: np.ndarray, held_features: np.ndarray, held: np.ndarray) -> float:
    """½·log₂(det Σ_position / det Σ_residual) on held-out frames, for a ridge regression fitted to the others."""
    mean, deviation = features.mean(axis=0), features.std(axis=0) + 1e-6
    x, centre = (features - mean) / deviation, positions.mean(axis=0)
    weights = np.linalg.solve(x.T @ x + _RIDGE * len(x) * np.eye(x.shape[1]), x.T @ (positions - centre))
    residuals = held - centre - (held_features - mean) / deviation @ weights
    before, after = (np.linalg.slogdet(e.T @ e / len(e) + 1e-9 * np.eye(2))[1] for e in (held - centre, residuals))
    return float((before - after) / (2 * np.log(2)))


@torch.no_grad()
def _mean_tokens(encoder: nn.Sequential, x: Tensor) -> list[np.ndarray]:
    return [(x := block(x)).mean(1).double().cpu().numpy() for block in encoder]
