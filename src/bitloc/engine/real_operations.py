"""Operations on real tensors, which the published networks have between their binary layers.

A real tensor is (batch, tokens, channels) float64. Tokens that lie on a grid are numbered row by row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitloc.errors import BitlocError

Shape = tuple[str, int, int]
WITH_CONSTANTS, WITH_TENSOR = ("scale", "shift", "leak"), ("add", "times")
ALONE = ("normalize", "sign", "gelu", "sigmoid")
_MOST_TAPS = 1 << 24


class Axis(NamedTuple):
    """How a window moves along one axis of a grid."""

    size: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    """Padding, with zeros or by wrapping round. A negative amount crops."""
    wrap: bool = False
    repeat: int = 1
    """How many outputs each position of the window gives."""

    @property
    def count(self) -> int:  # type: ignore[override]
        reach = self.dilation * (self.kernel - 1) + 1
        return ((self.size + self.before + self.after - reach) // self.stride + 1) * self.repeat

    def taps(self) -> np.ndarray:
        """(count, kernel) positions, with −1 for a zero."""
        starts = np.arange(self.count) // self.repeat * self.stride - self.before
        at = starts[:, None] + self.dilation * np.arange(self.kernel)
        return at % self.size if self.wrap else np.where((at >= 0) & (at < self.size), at, -1)


Window = tuple[Axis, ...]
"""Down the rows and along the columns; or empty, for each token on its own."""


def cells(window: Window, tokens: int) -> np.ndarray:
    """(output tokens, taps): the input token under each tap, or −1."""
    down, along = (Axis(*axis) for axis in window or (Axis(1), Axis(tokens)))
    sound = all(min(*axis[:4], axis.repeat) > 0 and axis.count > 0 for axis in (down, along))
    if (
        not sound
        or down.size * along.size != tokens
        or down.count * down.kernel * along.count * along.kernel > _MOST_TAPS
    ):
        raise BitlocError("A window does not fit its input.")
    rows, columns = down.taps()[:, None, :, None], along.taps()[None, :, None, :]
    return np.where((rows < 0) | (columns < 0), -1, rows * along.size + columns).reshape(down.count * along.count, -1)


@dataclass(frozen=True, eq=False)
class _RealOperation:
    source: str
    target: str

    def _result(self, fits: bool, tokens: int, channels: int, *inputs: str) -> Shape:
        if not (fits and channels > 0 and all(kind == "reals" for kind in inputs)):
            raise BitlocError(f"The operation to {self.target!r} does not fit its input.")
        return "reals", tokens, channels


@dataclass(frozen=True, eq=False)
class BinaryProduct(_RealOperation):
    """The ±1 dot products of `weights` with sign(input + offsets) under the window. Padding counts as nothing."""

    window: Window
    groups: int
    offsets: np.ndarray
    weights: np.ndarray
    """(outputs, words) uint32: tap after tap, the channels of the output's group, then zeros to fill the last word."""

    def output_shape(self, kind: str, tokens: int, channels: int) -> Shape:
        (count, taps), outputs = cells(self.window, tokens).shape, len(self.weights)
        fits = self.groups > 0 and channels % (16 * self.groups) == outputs % self.groups == 0
        fits = fits and self.weights.shape == (outputs, -(-taps * channels // (32 * self.groups)))
        fits = fits and self.weights.dtype == np.uint32 and self.offsets.shape == (channels,)
        return self._result(fits, count, outputs, kind)


@dataclass(frozen=True, eq=False)
class Product(_RealOperation):
    """A linear layer or a convolution."""

    window: Window
    weights: np.ndarray
    """(outputs, taps·channels), int8 or float32."""

    def output_shape(self, kind: str, tokens: int, channels: int) -> Shape:
        count, taps = cells(self.window, tokens).shape
        return self._result(self.weights.shape[1:] == (taps * channels,), count, len(self.weights), kind)


@dataclass(frozen=True, eq=False)
class Blend(_RealOperation):
    """Each channel on its own: the weighted sum of the window's taps or, with no weights, their mean."""

    window: Window
    weights: np.ndarray
    """(taps or 0, channels)."""

    def output_shape(self, kind: str, tokens: int, channels: int) -> Shape:
        count, taps = cells(self.window, tokens).shape
        return self._result(self.weights.shape in ((taps, channels), (0, channels)), count, channels, kind)


@dataclass(frozen=True, eq=False)
class Attend(_RealOperation):
    """Softmax attention of the source's queries to the keys and values in `others`."""

    others: tuple[str, ...]
    heads: int
    levels: np.ndarray
    """Empty, or (a, a₂, a₃), which turn probabilities P into a·(M₀ − M₁ + a₂(M₁ − M₂) + a₃M₂)."""

    def output_shape(self, kind: str, tokens: int, channels: int, *others: Shape) -> Shape:
        fits = len(others) == 2 and others[0] == others[1] and others[0][2] == channels
        fits = fits and self.heads > 0 and channels % self.heads == 0 and self.levels.shape in ((0,), (3,))
        return self._result(fits, tokens, channels, kind, *(other[0] for other in others))


@dataclass(frozen=True, eq=False)
class Tokenwise(_RealOperation):
    """Steps that each token takes on its own.

    `scale`, `shift` and `leak` (the slope below zero) take the next row of `constants`, and `place` adds the next row
    for each token. `add` and `times` take the next of `others`: repeated if narrower, and averaged down if wider.
    """

    others: tuple[str, ...]
    steps: str
    """Their names, with spaces between."""
    epsilon: float
    """Of `normalize`."""
    constants: np.ndarray

    def output_shape(self, kind: str, tokens: int, channels: int, *others: Shape) -> Shape:
        steps = self.steps.split()
        rows = sum(step in WITH_CONSTANTS for step in steps) + tokens * steps.count("place")
        fits = self.constants.shape == (rows, channels) and sum(step in WITH_TENSOR for step in steps) == len(others)
        fits = fits and set(steps) <= {*WITH_CONSTANTS, *WITH_TENSOR, *ALONE, "place"}
        fits = fits and all(
            count == tokens and (width > channels or channels % width == 0) for _, count, width in others
        )
        return self._result(fits, tokens, channels, kind, *(other[0] for other in others))


RealOperation = BinaryProduct | Product | Blend | Attend | Tokenwise
