"""The blocks that several of the published networks share."""

from collections.abc import Callable

from torch import Tensor, nn

from bitloc.engine.real_operations import Axis, Window
from bitloc.learning.paper.leaves import Grid, LayerNorm, RPReLU, plus, window
from bitloc.learning.paper.mixers import Attention, Pool
from bitloc.learning.paper.products import BinaryLayer, Sign
from bitloc.learning.paper.recipes import Transformer

Norm = Callable[[int], nn.Module]


def token_mean(tokens: int, skipped: int = 0) -> Pool:
    return Pool((Axis(1), Axis(tokens + skipped, tokens, before=-skipped)))


def halved(grid: Grid) -> Window:
    return window(grid, (2, 2), (2, 2))


class Unit(nn.Module):
    """U = RPReLU(Norm(BinLinear(x)) + shortcut). Under a window with a stride, the shortcut is averaged."""

    def __init__(self, inputs: int, outputs: int, norm: Norm, under: Window = (), centred: bool = True):
        super().__init__()
        self.layer, self.norm, self.bend = (
            BinaryLayer(inputs, outputs, under, centred=centred),
            norm(outputs),
            RPReLU(outputs),
        )
        strided = under and under[0].stride > 1
        self.shortcut = Pool(halved((under[0].size, under[1].size))) if strided else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.shortcut(x)
        return self.bend(plus(self.norm(self.layer(x)), shortcut))


class TransformerBlock(nn.Module):
    """Pre-norm. With `signs`, queries, keys, values and their context are ±1."""

    def __init__(
        self, shape: Transformer, linear: Callable[[int, int], nn.Module], bend: nn.Module,
        ending: Callable[[], nn.Module], signs: bool = False, dropout: float = 0.0, epsilon: float = 1e-5,
    ):  # fmt: skip
        super().__init__()
        width = shape.width
        self.norm1, self.norm2 = LayerNorm(width, epsilon), LayerNorm(width, epsilon)
        self.query, self.key, self.value, self.output = (linear(width, width) for _ in range(4))
        self.sign, self.attention = Sign() if signs else nn.Identity(), Attention(shape.heads, dropout=dropout)
        self.widen, self.bend, self.narrow = linear(width, shape.hidden), bend, linear(shape.hidden, width)
        self.ending1, self.ending2 = ending(), ending()

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x)
        context = self.attention(*(self.sign(layer(h)) for layer in (self.query, self.key, self.value)))
        x = plus(self.ending1(self.output(self.sign(context))), x)
        return plus(self.ending2(self.narrow(self.bend(self.widen(self.norm2(x))))), x)
