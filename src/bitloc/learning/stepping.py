"""What every training run needs: an optimizer, and a way to stop and go on."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw


class Adam:
    """torch's function rather than its class, which takes a second or more to import torch's compiler."""

    def __init__(self, weights: Iterable[Tensor], decay: float = 0.0):
        self.weights, self._decay = [weight for weight in weights if weight.requires_grad], decay
        self._momenta, self._powers = ([torch.zeros_like(weight) for weight in self.weights] for _ in range(2))
        self._counts = [torch.zeros((), device=weight.device) for weight in self.weights]

    @torch.no_grad()
    def step(self, gradients: Iterable[Tensor], rate: float | Tensor) -> None:
        adamw(
            self.weights, [g.contiguous() for g in gradients], self._momenta, self._powers, [], self._counts,
            fused=True, capturable=self.weights[0].is_cuda, lr=rate, beta1=0.9, beta2=0.999, eps=1e-8,
            weight_decay=self._decay, amsgrad=False, maximize=False,
        )  # fmt: skip

    def state(self) -> dict[str, Tensor]:
        return {f"adam.{n}": tensor for n, tensor in enumerate([*self._momenta, *self._powers, *self._counts])}


class Checkpoints(Protocol):
    def last(self) -> dict[str, np.ndarray] | None: ...

    def due(self) -> bool: ...

    def keep(self, arrays: dict[str, np.ndarray]) -> None: ...


def resume(state: dict[str, Tensor], checkpoints: Checkpoints) -> int:
    """Overwrite the tensors with the last checkpoint's, if there is one, and return the steps that it had taken."""
    kept = checkpoints.last() or {"steps": np.array([0])}
    for name in kept.keys() & state.keys():
        state[name].copy_(torch.from_numpy(kept[name]).view(state[name].shape))
    return int(kept["steps"][0])


def keep(state: dict[str, Tensor], steps: int, checkpoints: Checkpoints) -> None:
    checkpoints.keep({"steps": np.array([steps])} | {name: tensor.cpu().numpy() for name, tensor in state.items()})
