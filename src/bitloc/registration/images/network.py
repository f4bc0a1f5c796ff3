"""The flow network, run without torch. One set of weights serves every level of a pyramid, so any size of image."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import numpy as safetensors
from scipy.special import expit

from bitloc.registration.filters import enlarged
from bitloc.registration.images.evidence import STEPS, Belief, cells_of, gather, grip, pyramid

WEIGHTS = Path(__file__).with_name("flow.safetensors")
WIDTH, DILATIONS, OUTPUTS = 32, (1, 2), 2 * STEPS + 4
PASSES = 2
MOST_GATE, MOST_LOG_SCALE = 1.5, 4.0
_COARSEST_PIXELS = 16
_SEEING_LEVELS, _FIRM_GRIP, _INFERRED = 2, 0.04, 0.2


class Match(NamedTuple):
    """For each cell of the source."""

    flow: np.ndarray
    """(2, h, w), in pixels."""
    heat: np.ndarray
    """The probability that the flow is right to a pixel, cut to a fifth where nothing nearby shows it."""
    heat_along_x: np.ndarray
    """The same for dx alone."""


def levels_for(shape: tuple[int, ...]) -> int:
    return max(int(np.log2(min(shape) / _COARSEST_PIXELS)), 0) + 1


def estimate(source: np.ndarray, target: np.ndarray, levels: int, finest_passes: int = PASSES) -> Match:
    """From coarse to fine. Each level doubles the reach, which is about four pixels with one."""
    sources, targets = pyramid(source, levels), pyramid(target, levels)
    belief, grips = Belief.guessed(np.zeros((2, *cells_of(sources[-1])), np.float32)), []
    for level in reversed(range(levels)):
        belief = belief if level == levels - 1 else belief.finer(sources[level])
        for n in range(finest_passes if level == 0 < levels - 1 else PASSES):
            belief = improved(belief, *gather(sources[level], targets[level], belief, n == 0))
        if level < _SEEING_LEVELS:
            grips.append(enlarged(grip(sources[level], targets[level], belief), 2**level, *cells_of(sources[0])))
    # The network rightly trusts a smooth flow across a blank patch, but there it has inferred, and not observed.
    along_x, all_round = _INFERRED + (1 - _INFERRED) * (np.max(grips, axis=0) / _FIRM_GRIP).clip(0, 1) ** 2
    return Match(belief.flow, belief.heat.min(axis=0) * all_round, belief.heat[0] * along_x)


def improved(belief: Belief, features: np.ndarray, steps: np.ndarray) -> Belief:
    outputs = forward(features)
    gates = MOST_GATE * expit(outputs[:-4]).reshape(steps.shape)
    log_scale = outputs[-4:-2].clip(-MOST_LOG_SCALE, MOST_LOG_SCALE)
    return Belief(belief.flow + (gates * steps).sum(axis=0), log_scale, expit(outputs[-2:]))


def forward(features: np.ndarray) -> np.ndarray:
    """(OUTPUTS, h, w): a gate for each step and axis, then the log scales and the logits of the heat."""
    weights, (_, height, width) = _weights(), features.shape

    def layer(name: str, inputs: np.ndarray) -> np.ndarray:
        result = weights[f"{name}.weight"] @ inputs.reshape(-1, height * width)
        result += weights[f"{name}.bias"]
        return result.reshape(-1, height, width)

    hidden = np.maximum(layer("reader", features), 0)
    for n, gap in enumerate(DILATIONS):
        padded = np.zeros((WIDTH, height + 2 * gap, width + 2 * gap), np.float32)
        padded[:, gap:-gap, gap:-gap] = hidden
        around = np.lib.stride_tricks.sliding_window_view(padded, (height, width), (1, 2))[:, ::gap, ::gap]
        hidden += np.maximum(layer(f"mixers.{n}", around), 0)
    return layer("writer", np.maximum(layer("judge", hidden), 0))


@cache
def _weights() -> dict[str, np.ndarray]:
    return {name: array.reshape(len(array), -1) for name, array in safetensors.load_file(WEIGHTS).items()}
