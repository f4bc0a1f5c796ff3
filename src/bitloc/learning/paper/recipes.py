"""What each published preset is made of. Nothing here needs torch."""

import math
from dataclasses import dataclass, replace
from typing import Literal

Pair = tuple[int, int]


@dataclass(frozen=True)
class Transformer:
    width: int
    depth: int
    heads: int
    hidden: int


@dataclass(frozen=True)
class Size:
    image: Pair
    patch: Pair
    feature: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    hidden: tuple[int, ...]
    """Of BHViT's and BinaryViT's stages."""
    early_stages: int
    """Those with too many tokens for global attention."""
    head_width: int
    react_widths: tuple[int, ...]
    """The stem's, then each block's."""
    stem_widths: tuple[int, ...]
    stem_stride: Pair
    stem_pool: Pair
    vit: Transformer
    """These four are the teacher's."""
    denoiser: Transformer
    clock: int
    dropout: float


FULL = Size(
    image=(32, 512), patch=(4, 16), feature=384, widths=(64, 128, 256, 512), depths=(3, 4, 8, 4),
    hidden=(512, 1024, 1024, 2048), early_stages=2, head_width=64,
    react_widths=(32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024), stem_widths=(32, 32, 32, 256),
    stem_stride=(1, 1), stem_pool=(4, 16), vit=Transformer(384, 12, 6, 1536),
    denoiser=Transformer(512, 8, 4, 1024), clock=128, dropout=0.1,
)  # fmt: skip
SMALL = Size(
    image=(16, 128), patch=(4, 8), feature=128, widths=(32, 128), depths=(1, 1), hidden=(32, 128), early_stages=1,
    head_width=32, react_widths=(16, 16, 32, 64, 128, 128), stem_widths=(48,), stem_stride=(4, 4), stem_pool=(2, 4),
    vit=Transformer(128, 1, 4, 256), denoiser=Transformer(128, 2, 4, 256), clock=32, dropout=0.0,
)  # fmt: skip


@dataclass(frozen=True)
class Auxiliary:
    """BiLoc's objective. The defaults are the authors' code; "paper" is the printed formula."""

    representation: Literal["code", "paper", "masked"] = "code"
    structure: Literal["code", "paper"] = "code"
    representation_weight: float = 0.8
    structure_weight: float = 0.05
    stop: float = 0.4
    """The share of training after which both terms are off."""


@dataclass(frozen=True)
class Recipe:
    encoder: Literal["diffloc", "reactnet", "binaryvit", "bhvit"]
    size: Size = FULL
    auxiliary: Auxiliary | None = None
    sampling_steps: int = 10
    rate: float = 1e-3
    denoiser_boost: float = 1.0
    """Its rate, as a multiple. In a short run, its scales cannot otherwise grow to fit the noise."""
    batch: int = 40
    """Windows a step, over all processes."""
    epochs: int = 200
    most_steps: int | None = None
    draws: int = 1
    """How many noisy poses the denoiser gets for each window."""
    velocity: bool = False
    """Whether it predicts the velocity. Predicting the noise, it learns next to nothing of the place in a short run."""
    ranges_first: bool = False
    """Whether the stem starts blind to x and y, which change with the heading and so slow a short run down."""
    landmarks: int = 0
    """How many spots a passing linear head must tell apart, beside the heading. A teacher that has minutes needs that
    to be worth copying."""

    @property
    def binary(self) -> bool:
        return self.encoder != "diffloc"

    def teacher(self, pretrained: bool = False) -> "Recipe":
        """DiffLoc at this size: as BiLoc's authors train it or, from DINOv2, as DiffLoc's do."""
        plain = replace(self, encoder="diffloc", auxiliary=None)
        if self.size != FULL:
            return replace(plain, denoiser_boost=1.5, landmarks=96)
        return replace(plain, rate=5e-4, epochs=151) if pretrained else replace(plain, rate=7e-4)

    def steps(self, windows: int, limit: int | None) -> int:
        planned = self.epochs * math.ceil(windows / self.batch)
        return min(planned, self.most_steps or planned, limit or planned)


def _at(base: Recipe, suffix: str) -> dict[str, Recipe]:
    recipes = {
        "diffloc": base.teacher(),
        "reactnet": replace(base, encoder="reactnet"),
        "binaryvit": replace(base, encoder="binaryvit"),
        "bhvit": base,
        "biloc": replace(base, auxiliary=Auxiliary()),
        "biloc-paper": replace(base, auxiliary=Auxiliary("paper", "paper")),
    }
    return {name + suffix: recipe for name, recipe in recipes.items()}


_SMALL_BHVIT = Recipe(
    "bhvit", SMALL, rate=2e-3, denoiser_boost=5.0, batch=16, most_steps=3000, draws=4, velocity=True, ranges_first=True
)
RECIPES = _at(Recipe("bhvit"), "") | _at(_SMALL_BHVIT, "-small")
