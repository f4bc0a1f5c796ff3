"""Training the image network on generated pictures. The weights that ship come from

python -m bitloc.learning.flow flow.safetensors
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from bitloc.progress import Progress, silent, tracked
from bitloc.registration.filters import block_means
from bitloc.registration.images import network
from bitloc.registration.images.evidence import CELL, FEATURES, Belief, gather, pyramid
from bitloc.simulation import pictures
from bitloc.simulation.pictures import Views, swell
from bitloc.simulation.scene import Rng

_STEPS, _BATCH, _PICTURES, _PICTURE_SIDE = 6000, 3, 500, 256


class FlowNetwork(nn.Module):
    """The twin of `network.forward`."""

    def __init__(self) -> None:
        super().__init__()
        width = network.WIDTH
        self.reader, self.judge = nn.Conv2d(FEATURES, width, 1), nn.Conv2d(width, width, 1)
        self.mixers = nn.ModuleList(nn.Conv2d(width, width, 3, 1, gap, gap) for gap in network.DILATIONS)
        self.writer = nn.Conv2d(width, network.OUTPUTS, 1)
        nn.init.constant_(self.writer.bias, -1.0)  # type: ignore[arg-type]

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        hidden = self.reader(features).relu()
        for mixer in self.mixers:
            hidden = hidden + mixer(hidden).relu()
        return self.writer(self.judge(hidden).relu())


def train(steps: int = _STEPS, seed: int = 0, progress: Progress = silent) -> FlowNetwork:
    torch.manual_seed(seed)
    rng, model = np.random.default_rng(seed), FlowNetwork()
    bank = [pictures.picture(rng, _PICTURE_SIDE) for _ in range(min(_PICTURES, 4 * steps))]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps + 1, pct_start=0.1)
    for _ in tracked(range(steps), steps, "Training", progress):
        optimizer.zero_grad()
        torch.stack(list(_losses(model, rng, bank))).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return model


def _losses(model: FlowNetwork, rng: Rng, bank: list[np.ndarray]) -> Iterator[torch.Tensor]:
    """One for each pass over a batch. Each starts from the network's own last belief, as it will in use."""
    guided = rng.random() < 0.25  # from a guess, as after the fallback or along a tunnel
    side = 64 if guided else int(rng.choice([64, 128, 192], p=(0.25, 0.65, 0.1)))
    levels = int(rng.integers(1, 3)) if guided else network.levels_for((side, side))
    batch = [_example(rng, bank, side) for _ in range(_BATCH * (2 if side == 64 else 1))]
    sources, targets = ([pyramid(each[n], levels) for each in batch] for n in (0, 1))
    beliefs: list[Belief] = []
    for level in reversed(range(levels)):
        truth = np.array([block_means(each.flow, CELL << level) / 2**level for each in batch])
        beliefs = [belief.finer(sources[0][level]) for belief in beliefs] or [
            Belief.guessed(_near(rng, flow) if guided else 0 * flow) for flow in truth
        ]
        for n in range(network.PASSES):
            shown = [gather(a[level], b[level], c, n == 0) for a, b, c in zip(sources, targets, beliefs, strict=True)]
            features, steps = (torch.from_numpy(np.array(part)) for part in zip(*shown, strict=True))
            outputs = model(features)
            gates = network.MOST_GATE * outputs[:, :-4].sigmoid().reshape(steps.shape)
            flow = torch.from_numpy(np.array([belief.flow for belief in beliefs])) + (gates * steps).sum(1)
            log_scale, logits = outputs[:, -4:-2], outputs[:, -2:]
            error = (flow - torch.from_numpy(truth)).abs()
            made = error.detach()
            laplace = made.clamp(0.01, 30) * (-log_scale.clamp(min=-5)).exp() + log_scale
            heat = functional.binary_cross_entropy_with_logits(logits, (made < 1).float())
            yield (error + 0.1).log().mean() + 0.15 * laplace.mean() + heat
            parts = flow, log_scale.clamp(-network.MOST_LOG_SCALE, network.MOST_LOG_SCALE), logits.sigmoid()
            beliefs = [Belief(*each) for each in zip(*(part.detach().numpy() for part in parts), strict=True)]


def _near(rng: Rng, flow: np.ndarray) -> np.ndarray:
    """A guess that is usually good to a pixel or two, and sometimes plain wrong."""
    return (flow + rng.normal(0, rng.choice([0.3, 1.5, 8], p=(0.4, 0.4, 0.2)), (2, 1, 1))).astype(np.float32)


def _example(rng: Rng, bank: list[np.ndarray], side: int) -> Views:
    def layer(shift: float) -> Views:
        pitch = side * rng.uniform(0.12, 0.6)
        ripple = 0.1 * pitch * rng.random() ** 1.5 * (rng.random() < 0.8)
        flow = pictures.random_flow(rng, (side, side), shift, 0.3 * rng.random() ** 2, ripple, pitch)
        top, left = rng.integers(0, _PICTURE_SIDE - side, 2).tolist()
        return pictures.views(np.rot90(bank[rng.integers(len(bank))], int(rng.integers(4))), flow, (top, left))

    def patches(share: float) -> np.ndarray:
        return swell(rng, (side, side), side * rng.uniform(0.1, 0.4)) > 2 - 4 * share

    source, target, flow = layer(0.22 * side * rng.random())
    if rng.random() < 0.25:  # something in front, which moves on its own or is in one view only
        front, cover = layer(0.06 * side), patches(0.3)
        target = np.where(cover, front.target, target)
        if rng.random() < 0.6:
            cover = pictures.views(cover.astype(np.float32), front.flow).source > 0.5
            source, flow = np.where(cover, front.source, source), np.where(cover, front.flow, flow)
    if rng.random() < 0.04:
        target = layer(0).target
    lighting, noise, holes = 0.6 * rng.random() ** 2, 0.06 * rng.random() ** 3, rng.random() < 0.2
    source, target = (pictures.exposed(rng, image, lighting, noise) for image in (source, target))
    for image in (source, target) if holes else ():
        image[patches(rng.uniform(0.2, 0.5)) | (rng.random(image.shape) < 0.3 * rng.random())] = np.nan
    return Views(source, target, flow.astype(np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bitloc.learning.flow", description="Train the image network.")
    parser.add_argument("output", type=Path, help="a new .safetensors file")
    parser.add_argument("--steps", type=int, default=_STEPS, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.output.exists() or not args.output.parent.is_dir() or args.steps < 1 or args.seed < 0:
        parser.error("give a new file in an existing folder, at least one step, and a seed of 0 or more")
    torch.set_num_threads(1)  # the order of sums, and so the result, would follow the number of cores
    save_file(train(args.steps, args.seed).state_dict(), args.output)


if __name__ == "__main__":
    main()
