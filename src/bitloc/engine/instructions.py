"""What the CPU's and the GPU's interpreters share: the form of an instruction, and the arithmetic on one value.

Real values are float64. A window of the published networks takes millions of signs, so in float32 the order of a sum
decides one of them in most windows, and moves the pose by metres.
"""

import math
from typing import NamedTuple

import numpy as np

from bitloc.engine.real_operations import Attend, BinaryProduct, Blend, Product, Tokenwise
from bitloc.jit import inline

CODES = (Tokenwise, BinaryProduct, Product, Blend, Attend)
TOKENWISE, BINARY_PRODUCT, PRODUCT, BLEND, ATTEND = range(len(CODES))
STEPS = ("affine", "normalize", "add", "leak", "sign", "place", "times", "gelu", "sigmoid")
AFFINE, NORMALIZE, ADD, LEAK, SIGN, PLACE, TIMES, GELU, SIGMOID = range(len(STEPS))


class Instruction(NamedTuple):
    code: int
    source: int
    target: int
    """Starts in the arena, for a batch of one."""
    tokens_in: int
    width_in: int
    tokens: int
    width: int
    table: int
    taps: int
    """The table holds so many input tokens for each output, or so many steps. For attention, it counts the levels."""
    groups: int = 0
    weights: int = 0
    constants: int = 0
    corrections: int = 0
    padded: int = 0


@inline
def instruction_at(instructions: np.ndarray, n: int) -> Instruction:
    r = instructions[n]
    return Instruction(r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7], r[8], r[9], r[10], r[11], r[12], r[13])


@inline
def bent(code: int, x: float, constants: np.ndarray, c: int, width: int) -> float:
    """After a step that needs nothing but the value in channel `c` and its constants."""
    if code == AFFINE:
        return x * constants[np.uint64(c)] + constants[np.uint64(width + c)]
    if code == LEAK:
        leaked = x * constants[np.uint64(c)]
        return x if x >= 0 else leaked
    if code == SIGN:
        return 1.0 if x >= 0 else -1.0
    if code == GELU:
        return x * (0.5 + 0.5 * math.erf(x * math.sqrt(0.5)))
    return 1 / (1 + math.exp(-x))


@inline
def pooled(other: np.ndarray, size: int, c: int, width: int) -> float:
    """Channel `c` of `size` values that are averaged down to `width`."""
    first, end, total = c * size // width, ((c + 1) * size + width - 1) // width, 0.0
    for n in range(first, end):
        total += other[n]
    return total / (end - first)


@inline
def attention(of_top: float, total: float, levels: np.ndarray, stepped: int) -> float:
    """A key's weight, from its probability as a share of the greatest, and the total of those."""
    share = of_top / total
    if not stepped:
        return share
    m0, m1, m2 = int(share > levels[0] / 2), int(of_top > 0.7), int(of_top > 0.9)
    return levels[0] * (m0 - m1 + levels[1] * (m1 - m2) + levels[2] * m2)
