"""The 1-bit encoders: BHViT, BinaryViT and ReActNet. Each is a sequence of blocks, from an image to one token."""

from itertools import pairwise

from torch import Tensor, nn

from bitloc.engine.real_operations import Axis
from bitloc.geometry.range_image import CHANNELS
from bitloc.learning.paper.blocks import Norm, Unit, halved, token_mean
from bitloc.learning.paper.leaves import Affine, BatchNorm, Drop, Grid, LayerNorm, Positions, RPReLU, plus, window
from bitloc.learning.paper.mixers import Attention, Neighbours, Pool
from bitloc.learning.paper.products import BinaryLayer, Dense, Sign
from bitloc.learning.paper.recipes import Size

_DROP_PATH = 0.1


class ConvolutionMixer(nn.Module):
    def __init__(self, grid: Grid, width: int):
        super().__init__()
        sign, groups = Sign(width), min(4, width // 16)
        self.norm1, self.norm2 = LayerNorm(width), LayerNorm(width)
        self.branches = nn.ModuleList(
            nn.Sequential(
                BinaryLayer(width, width, window(grid, (3, 3), (1, 1), dilation, True), True, groups, sign=sign),
                RPReLU(width),
            )
            for dilation in (1, 3, 5)
        )

    def forward(self, x: Tensor) -> Tensor:
        h, total = self.norm1(x), None
        for branch in self.branches:
            total = branch(h) if total is None else plus(branch(h), total)
        return plus(self.norm2(total), x)


class AttentionMixer(nn.Module):
    def __init__(self, grid: Grid, width: int, heads: int, hybrid: bool, pooled: int):
        super().__init__()
        norm: Norm = LayerNorm if hybrid else BatchNorm
        self.norm = nn.Sequential(*(norm(width) for _ in range(1 + hybrid)))
        self.query, self.key, self.value, self.output = (Unit(width, width, norm) for _ in range(4))
        self.signs, self.attention = (
            nn.ModuleList(Sign(width) for _ in range(3)),
            Attention(heads, 1 + 2 * hybrid),
        )
        self.context, self.bend, self.scale = norm(width), RPReLU(width), Affine(width, 0.1)
        self.pool: nn.Module = nn.Identity()
        self.spread: nn.Module = nn.Identity()
        if pooled > 1:
            self.pool = Pool(window(grid, (pooled, pooled), (pooled, pooled)))
            self.spread = Pool(tuple(Axis(size // pooled, repeat=pooled) for size in grid))

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        fewer = self.pool(h)
        parts = self.query(h), self.key(fewer), self.value(fewer)
        shortcut = plus(self.spread(plus(parts[1], parts[2])), parts[0])
        context = self.attention(*(sign(part) for sign, part in zip(self.signs, parts, strict=True)))
        return plus(self.scale(self.output(self.bend(plus(self.context(context), shortcut)))), x)


class Block(nn.Module):
    """A mixer, then x += LS(U(U(h))) + Σ LS₀(Sⱼh). The bias of LS stands for those of the LS₀ as well."""

    def __init__(self, mixer: nn.Module, grid: Grid, width: int, hidden: int, hybrid: bool, drop: float):
        super().__init__()
        norm: Norm = LayerNorm if hybrid else BatchNorm
        self.mixer, self.norm, self.drop = mixer, norm(width), Drop(drop, whole=True)
        self.units = nn.Sequential(Unit(width, hidden, norm), Unit(hidden, width, norm), Affine(width, 0.1))
        self.down, self.along = (Neighbours(grid, width, axis, hybrid) for axis in (0, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.mixer(x)
        h = self.norm(x)
        down, along = self.down(h), self.along(h)
        return plus(self.drop(plus(plus(self.units(h), down), along)), x)


def vision_transformer(size: Size, hybrid: bool) -> nn.Sequential:
    """BHViT if `hybrid`, else BinaryViT."""
    norm: Norm = LayerNorm if hybrid else BatchNorm
    grid, width = (size.image[0] // size.patch[0], size.image[1] // size.patch[1]), size.widths[0]
    patches = Dense(CHANNELS, width, window(size.image, size.patch, size.patch))
    blocks: list[nn.Module] = [nn.Sequential(patches, norm(width), nn.GELU(), Positions(grid[0] * grid[1], width))]
    drops = (_DROP_PATH * n / max(sum(size.depths) - 1, 1) for n in range(sum(size.depths)))
    for stage, (width, depth, hidden) in enumerate(zip(size.widths, size.depths, size.hidden, strict=True)):
        if stage:
            before, under, grid = size.widths[stage - 1], halved(grid), (grid[0] // 2, grid[1] // 2)
            merge = [Dense(before, width, under), norm(width)] if hybrid else [Unit(before, width, norm, under)]
            blocks.append(nn.Sequential(norm(before), *merge, Positions(grid[0] * grid[1], width)))
        early, heads = stage < size.early_stages, width // size.head_width
        # The authors' code takes the tokens of BHViT's attention stages for a square.
        around = (2 * grid[0], grid[1] // 2) if hybrid and not early else grid
        for _ in range(depth):
            mixer = (
                ConvolutionMixer(grid, width)
                if hybrid and early
                else AttentionMixer(grid, width, heads, hybrid, grid[0] if early else 1)
            )
            blocks.append(Block(mixer, around, width, hidden, hybrid, next(drops)))
    output = [norm(width), token_mean(grid[0] * grid[1]), Dense(width, size.feature)]
    doubled = [Affine(size.feature, 2.0, bias=False, learned=False)] if hybrid else []
    return nn.Sequential(*blocks, nn.Sequential(*output, *doubled))


def reactnet(size: Size) -> nn.Sequential:
    """A unit that doubles the width equals the original's two concatenated branches, which share their signs."""
    widths, grid = size.react_widths, (size.image[0] // 2, size.image[1] // 2)
    stem = Dense(CHANNELS, widths[0], window(size.image, (3, 3), (2, 2), padded=True), bias=False)
    blocks = [nn.Sequential(stem, BatchNorm(widths[0]))]
    for number, (before, width) in enumerate(pairwise(widths)):
        stride = 2 if number and width > before else 1
        spatial = Unit(before, before, BatchNorm, window(grid, (3, 3), (stride, stride), padded=True), centred=False)
        blocks.append(nn.Sequential(spatial, Unit(before, width, BatchNorm, centred=False)))
        grid = grid[0] // stride, grid[1] // stride
    return nn.Sequential(*blocks, nn.Sequential(token_mean(grid[0] * grid[1]), Dense(widths[-1], size.feature)))
