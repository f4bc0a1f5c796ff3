"""Starting the teacher's transformer from DINOv2 ViT-S."""

import math
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from bitloc.errors import BitlocError
from bitloc.learning.paper.blocks import TransformerBlock
from bitloc.learning.paper.leaves import Positions
from bitloc.learning.paper.teacher import StaticPooling

_FILE = "model.safetensors"
_LAYERS = {
    "query": "attention.attention.query", "key": "attention.attention.key", "value": "attention.attention.value",
    "output": "attention.output.dense", "widen": "mlp.fc1", "narrow": "mlp.fc2", "norm1": "norm1", "norm2": "norm2",
}  # fmt: skip


def find_weights(source: str) -> Path:
    """`source` is a safetensors file, its folder, or a model's name on the Hugging Face hub."""
    if Path(source).exists():
        return Path(source) / _FILE if Path(source).is_dir() else Path(source)
    try:
        return Path(hf_hub_download(source, _FILE))
    except Exception as error:  # the hub's client has no one base class for its errors and its HTTP library's
        raise BitlocError(
            f"{source} is not a file, and it could not be fetched as a model's name ({str(error).splitlines()[0]}). "
            f"Give facebook/dinov2-small, or its {_FILE}."
        ) from error


def start_from(encoder: nn.Sequential, path: Path) -> None:
    """The stem stays as it is, since DINOv2's takes colour patches. Positions are resampled to the new grid."""
    try:
        _copy(encoder, load_file(path))
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise BitlocError(
            f"{path} does not hold DINOv2 ViT-S weights that fit this teacher. "
            f"Give the {_FILE} of facebook/dinov2-small, and a preset of full size."
        ) from error


@torch.no_grad()
def _copy(encoder: nn.Sequential, theirs: dict[str, torch.Tensor]) -> None:
    for number, block in enumerate(block for block in encoder if isinstance(block, TransformerBlock)):
        stem, state = f"encoder.layer.{number}", {}
        for ours, name in _LAYERS.items():
            state[f"{ours}.{'gain' if 'norm' in ours else 'weight'}"] = theirs[f"{stem}.{name}.weight"]
            state[f"{ours}.bias"] = theirs[f"{stem}.{name}.bias"]
        block.load_state_dict(state | {f"ending{n}.0.gain": theirs[f"{stem}.layer_scale{n}.lambda1"] for n in (1, 2)})
    pooling, positions = encoder[-1], next(leaf for leaf in encoder.modules() if isinstance(leaf, Positions))
    assert isinstance(pooling, StaticPooling)
    pooling.norm.load_state_dict({"gain": theirs["layernorm.weight"], "bias": theirs["layernorm.bias"]})
    table = theirs["embeddings.position_embeddings"][0]
    square = table[1:].T.unflatten(1, (math.isqrt(len(table) - 1), -1))
    positions.table[0] = table[0] + theirs["embeddings.cls_token"][0, 0]
    positions.table[1:] = functional.interpolate(square[None], pooling.grid, mode="bicubic")[0].flatten(1).T
