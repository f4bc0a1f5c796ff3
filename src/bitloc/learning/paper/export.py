"""From a published network to the engine's graphs. torch.fx follows the blocks, so that each is written only once."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from bitloc.engine import real_operations as real
from bitloc.engine.diffusion import FRAMES, DiffusionModel
from bitloc.engine.graph import INPUT, Graph, pack_bits
from bitloc.geometry.range_image import CHANNELS
from bitloc.learning.paper import leaves, mixers, products
from bitloc.learning.paper.model import PoseDiffusion, denoiser_inputs

Step = tuple[str, Tensor | None]


def export(model: PoseDiffusion) -> DiffusionModel:
    stored, size = leaves.as_stored(model, model.recipe.binary), model.recipe.size
    encoder = Translation(stored.encoder, size.image[0] * size.image[1], CHANNELS).graph
    denoiser = Translation(stored.denoiser, FRAMES, denoiser_inputs(size)).graph
    return DiffusionModel(encoder, denoiser, stored.clocks().to(stored.clock.storage).numpy(), model.recipe.velocity)


class _Tracer(fx.Tracer):
    def __init__(self) -> None:
        super().__init__(autowrap_functions=(leaves.plus,))

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, leaves.Leaf | nn.GELU | nn.Sigmoid)


class Translation:
    def __init__(self, network: nn.Module, tokens: int, channels: int):
        """Of a part of a model that is `as_stored`."""
        self._storage = next(leaf.storage for leaf in network.modules() if isinstance(leaf, leaves.Leaf))
        self._operations: list[Any] = []
        self._shapes: dict[str, real.Shape] = {INPUT: ("reals", tokens, channels)}
        self._names: dict[Any, str] = {}
        self._shared: set[str] = set()
        """Tensors that several operations read, so that no further step may be joined to them."""
        self.sums: dict[str, str] = {}
        """The tensor that holds each binary layer's whole numbers."""
        for node in _Tracer().trace(network).nodes:
            given = [self._names[argument] for argument in node.args]
            if node.op == "call_module":
                name = self._leaf(network.get_submodule(node.target), node.target, *given)
            elif node.op == "call_function":
                name = self._tokenwise(
                    given[0], [({leaves.plus: "add", operator.mul: "times"}[node.target], None)], given[1]
                )
            else:
                name = INPUT
            self._names[node] = name
            self._shared |= {name} if len(node.users) > 1 else set()
        self.graph = Graph(tokens, channels, tuple(self._operations), "reals")

    def _leaf(self, leaf: nn.Module, path: str, x: str, *others: str) -> str:
        if isinstance(leaf, products.BinaryLayer):
            _, signs, scales = leaf.factors(torch.zeros(0, 0, self._shapes[x][2]))
            bits = pack_bits(np.pad((signs > 0).numpy(), ((0, 0), (0, -signs.shape[1] % 32))))
            self.sums[path] = x = self._add(
                real.BinaryProduct, x, leaf.window, leaf.groups, self._array(leaf.sign.offsets), bits
            )
            return self._tokenwise(x, [("scale", scales[:, 0]), ("shift", leaf.bias)])
        if isinstance(leaf, products.Dense):
            if self._storage is not torch.float16:
                return self._tokenwise(
                    self._add(real.Product, x, leaf.window, self._array(leaf.weight)), [("shift", leaf.bias)]
                )
            codes, scales = leaf.quantized()
            x = self._add(real.Product, x, leaf.window, codes.to(torch.int8).numpy())
            return self._tokenwise(x, [("scale", scales), ("shift", leaf.bias)])
        if isinstance(leaf, mixers.Pool | mixers.Neighbours):
            taps = leaf.weights() if isinstance(leaf, mixers.Neighbours) else torch.zeros(0, self._shapes[x][2])
            return self._add(real.Blend, x, leaf.window, self._array(taps))
        if isinstance(leaf, mixers.Attention):
            return self._add(real.Attend, x, others, leaf.heads, self._array(leaf.levels()))
        return self._tokenwise(x, _steps(leaf), epsilon=getattr(leaf, "epsilon", 0.0))

    def _tokenwise(self, x: str, steps: list[Step], *others: str, epsilon: float = 0.0) -> str:
        steps = [(name, values) for name, values in steps if values is not None or name not in real.WITH_CONSTANTS]
        if not steps:
            return x
        width, names = self._shapes[x][2], " ".join(name for name, _ in steps)
        rows = [
            values.expand(*values.shape[:-1], width).reshape(-1, width) for _, values in steps if values is not None
        ]
        constants = self._array(torch.cat([torch.zeros(0, width), *rows]))
        last = self._operations[-1] if self._operations else None
        if not (isinstance(last, real.Tokenwise) and last.target == x and x not in self._shared):
            return self._add(real.Tokenwise, x, others, names, epsilon, constants)
        self._operations[-1] = replace(
            last, others=last.others + others, steps=f"{last.steps} {names}", epsilon=max(last.epsilon, epsilon),
            constants=np.vstack([last.constants, constants]),
        )  # fmt: skip
        return x

    def _add(self, kind: Any, source: str, *fields: Any) -> str:
        operation = kind(source, str(len(self._operations)), *fields)
        others = (self._shapes[name] for name in getattr(operation, "others", ()))
        self._shapes[operation.target] = operation.output_shape(*self._shapes[source], *others)
        self._operations.append(operation)
        return operation.target

    def _array(self, values: Tensor | None) -> np.ndarray:
        return (torch.zeros(0) if values is None else values).to(self._storage).numpy()


def _steps(leaf: nn.Module) -> list[Step]:
    match leaf:
        case leaves.Affine():
            return [("scale", leaf.gain), ("shift", leaf.bias)]
        case leaves.LayerNorm():
            return [("normalize", None), ("scale", leaf.gain), ("shift", leaf.bias)]
        case leaves.BatchNorm():
            return list(zip(("scale", "shift"), leaf.folded(), strict=True))
        case leaves.RPReLU():
            return [("leak", leaf.slope), ("shift", leaf.lift)]
        case leaves.LeakyReLU():
            return [("leak", torch.tensor([leaf.slope], dtype=torch.float64))]
        case products.Sign():
            return [("shift", leaf.offsets), ("sign", None)]
        case leaves.Positions():
            return [("place", leaf.table)]
        case leaves.Drop():
            return []
    return [({nn.GELU: "gelu", nn.Sigmoid: "sigmoid"}[type(leaf)], None)]
