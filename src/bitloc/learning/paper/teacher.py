"""DiffLoc's encoder: a convolutional stem, a vision transformer, and pooling that favours static objects."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from bitloc.engine.real_operations import Axis, Window
from bitloc.geometry.range_image import CHANNELS
from bitloc.learning.paper.blocks import TransformerBlock, token_mean
from bitloc.learning.paper.leaves import Affine, BatchNorm, Drop, Grid, LayerNorm, LeakyReLU, Positions, plus, window
from bitloc.learning.paper.mixers import Pool
from bitloc.learning.paper.products import Dense
from bitloc.learning.paper.recipes import Size

_SLOPE, _DROP_PATH, _EPSILON = 0.01, 0.1, 1e-6


def _convolution(inputs: int, outputs: int, under: Window) -> nn.Sequential:
    return nn.Sequential(Dense(inputs, outputs, under), LeakyReLU(_SLOPE), BatchNorm(outputs))


class ContextBlock(nn.Module):
    def __init__(self, grid: Grid, inputs: int, width: int):
        super().__init__()
        self.shortcut = nn.Sequential(Dense(inputs, width), LeakyReLU(_SLOPE))
        self.chain = nn.Sequential(*(_convolution(width, width, window(grid, (3, 3), (1, 1), d, True)) for d in (1, 2)))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.shortcut(x)
        return plus(self.chain(shortcut), shortcut)


class WideBlock(nn.Module):
    """The 1×1 convolution of the chain's three concatenated outputs is written as the sum of three."""

    def __init__(self, grid: Grid, inputs: int, width: int):
        super().__init__()
        self.shortcut = nn.Sequential(Dense(inputs, width), LeakyReLU(_SLOPE))
        self.chain = nn.ModuleList(
            _convolution(given, width, window(grid, (kernel, kernel), (1, 1), dilation, True))
            for given, kernel, dilation in ((inputs, 3, 1), (width, 3, 2), (width, 2, 2))
        )
        self.joins = nn.ModuleList(Dense(width, width, bias=n == 0) for n in range(3))
        self.ending = nn.Sequential(LeakyReLU(_SLOPE), BatchNorm(width))

    def forward(self, x: Tensor) -> Tensor:
        shortcut, total = self.shortcut(x), None
        for link, join in zip(self.chain, self.joins, strict=True):
            x = link(x)
            total = join(x) if total is None else plus(join(x), total)
        return plus(self.ending(total), shortcut)


class StaticPooling(nn.Module):
    """Z = mean of x·(1 + sigmoid s) over the patch tokens, where s is a token's logit for being static."""

    def __init__(self, grid: Grid, width: int):
        super().__init__()
        self.grid, self.norm, self.score = grid, LayerNorm(width, _EPSILON), Dense(width, 1)
        self.sigmoid, self.mean = nn.Sigmoid(), token_mean(grid[0] * grid[1], skipped=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.mean(plus(x * self.sigmoid(self.score(x)), x))

    def loss(self, x: Tensor, static: Tensor, image: Grid) -> Tensor:
        """Against (B, pixels) labels."""
        logits = self.score(self.norm(x))[:, 1:].view(len(x), 1, *self.grid)
        upsampled = functional.interpolate(logits.float(), image, mode="bilinear").flatten(1)
        return functional.binary_cross_entropy_with_logits(upsampled, static)


def diffloc(size: Size) -> nn.Sequential:
    grid, inputs, vit = (size.image[0] // size.stem_stride[0], size.image[1] // size.stem_stride[1]), CHANNELS, size.vit
    blocks: list[nn.Module] = []
    if grid != size.image:  # at a reduced size only
        inputs = size.stem_widths[0]
        blocks.append(_convolution(CHANNELS, inputs, window(size.image, size.stem_stride, size.stem_stride)))
    for number, width in enumerate(size.stem_widths, 1):
        blocks.append((WideBlock if number == len(size.stem_widths) else ContextBlock)(grid, inputs, width))
        inputs = width

    stride = size.stem_pool
    pool = Pool(window(grid, (stride[0] + 1, stride[1] + 1), stride, padded=True))
    grid = grid[0] // stride[0], grid[1] // stride[1]
    tokens = grid[0] * grid[1]
    # The class token is a token of zeros, plus its position.
    with_class = Pool((Axis(1), Axis(tokens, before=1)))
    blocks.append(nn.Sequential(pool, Dense(inputs, vit.width), with_class, Positions(tokens + 1, vit.width)))

    def ending(number: int) -> nn.Module:
        rate = _DROP_PATH * number / max(vit.depth - 1, 1)
        return nn.Sequential(Affine(vit.width, 1.0, bias=False), Drop(rate, whole=True))

    blocks += [TransformerBlock(vit, Dense, nn.GELU(), partial(ending, n), epsilon=_EPSILON) for n in range(vit.depth)]
    return nn.Sequential(*blocks, StaticPooling(grid, vit.width))
