"""The training loss, with BiLoc's auxiliary objective. Features are (frames, channels)."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bitloc.learning.paper.lessons import Lessons
from bitloc.learning.paper.model import PoseDiffusion
from bitloc.learning.paper.recipes import Auxiliary

_MASKED_SHARE, _LOG_WEIGHT = 0.6, 1e-3
_TAUGHT_AT_ONCE = 4  # windows; the full-size stem takes 100 MB a frame
_ENTROPY, _ITERATIONS = 0.05, 20
_SECTORS = 16


def representation_loss(student: Tensor, teacher: Tensor, log_variance: Tensor, form: str) -> Tensor:
    """L_rep. The paper's form pulls the student towards Z*/m rather than Z*; "masked" mends that."""
    gaps, variance = student - teacher, log_variance.exp()
    if form == "code":
        largest = gaps.square().topk(int(_MASKED_SHARE * gaps.shape[1]), sorted=False).values
        return (1 + 1 / variance) * largest.mean() + _LOG_WEIGHT / _MASKED_SHARE * log_variance
    mask = torch.sigmoid(gaps.square() / variance)
    return (mask * student - teacher if form == "paper" else mask * gaps).abs().mean()


def pose_distances(positions: Tensor, logarithms: Tensor) -> Tensor:
    """dᵢⱼ = ‖tᵢ − tⱼ‖ + 2·acos |qᵢ·qⱼ|, from the logarithms of the quaternions."""
    half_angles = logarithms.norm(dim=1, keepdim=True)
    quaternions = torch.cat([half_angles.cos(), logarithms * torch.sinc(half_angles / math.pi)], 1)
    return (positions[:, None] - positions).norm(dim=2) + 2 * (quaternions @ quaternions.T).abs().clamp(max=1).acos()


@torch.no_grad()
def sinkhorn(costs: Tensor) -> Tensor:
    """The logarithm of the plan π between uniform marginals."""
    plan = -costs / _ENTROPY
    for _ in range(_ITERATIONS):
        plan = plan.log_softmax(1).log_softmax(0)
    return plan - math.log(len(costs))


def structure_loss(student: Tensor, teacher: Tensor, distances: Tensor, form: str) -> Tensor:
    """L_struct = ⟨π, C⟩ + ε·Σ π log π."""
    unlike = 1 - functional.normalize(teacher) @ functional.normalize(student).T
    costs = unlike * distances if form == "paper" else (unlike + distances / distances.max().clamp(min=1e-9)) / 2
    plan = sinkhorn(costs)
    return (plan.exp() * (costs + _ENTROPY * plan)).sum()


class LandmarkLoss(nn.Module):
    """Cross-entropies for naming the spot that a frame is near, and the sector that it faces.

    Not the paper's: only reduced teachers use it.
    """

    spots: Tensor
    metres: Tensor

    def __init__(self, width: int, codes: Tensor, spread: tuple[float, ...]):
        super().__init__()
        self.head, self.compass = nn.Linear(width, len(codes)), nn.Linear(width, _SECTORS)
        self.register_buffer("metres", torch.tensor(spread), persistent=False)
        self.register_buffer("spots", codes[:, :3] * self.metres)

    def forward(self, features: Tensor, codes: Tensor) -> Tensor:
        apart = torch.cdist(self.spots, self.spots).sort().values[:, 2].mean().clamp(min=0.1)
        shares = (-2 * (torch.cdist(codes[:, :3] * self.metres, self.spots) / apart).square()).softmax(1)
        off_sectors = 2 * codes[:, 5:] - torch.arange(_SECTORS, device=codes.device) * (2 * math.pi / _SECTORS)
        facing = functional.cross_entropy(self.compass(features).float(), (4 * off_sectors.cos()).softmax(1))
        return functional.cross_entropy(self.head(features).float(), shares) + 2 * facing


class Objective(nn.Module):
    """A model's whole loss, as the weighted terms that `metrics.LOSSES` names."""

    metres: Tensor

    def __init__(self, model: PoseDiffusion, teacher: PoseDiffusion | None, lessons: Lessons):
        super().__init__()
        spread, self.landmarks = tuple(lessons.code.spread), None
        if model.recipe.landmarks:
            spots = torch.from_numpy(lessons.draw(model.recipe.landmarks, np.random.default_rng(7)).codes[:, -1])
            self.landmarks = LandmarkLoss(model.recipe.size.feature, spots, spread)
        self.model, self._settings = model, model.recipe.auxiliary or Auxiliary()
        self._teacher = (teacher,)  # in a tuple, so that it is neither trained nor stored with this module
        self.log_variance = nn.Parameter(torch.zeros(()))
        self.register_buffer(
            "metres", torch.tensor(spread if self._settings.structure == "paper" else (1.0,) * 3), False
        )

    def forward(self, images: Tensor, codes: Tensor, static: Tensor, guided: bool) -> Tensor:
        model, nothing = self.model, 0 * self.log_variance  # several processes need every weight to get a gradient
        tokens, pooling = model.encoder[:-1](images.flatten(0, 1)), model.encoder[-1]
        features = pooling(tokens).view(*codes.shape[:2], -1)
        labelled = (
            nothing if model.recipe.binary else pooling.loss(tokens, static.flatten(0, 1), model.recipe.size.image)
        )
        guidance = self.guidance(features, images, codes) if guided else nothing.expand(2)
        named = self.landmarks(features.flatten(0, 1), codes.flatten(0, 1)) if self.landmarks else nothing
        return torch.stack([model.localization_loss(features, codes), labelled, named, *guidance])

    def guidance(self, features: Tensor, images: Tensor, codes: Tensor) -> Tensor:
        """λ₁·L_rep and λ₂·L_struct."""
        (teacher,), settings = self._teacher, self._settings
        assert teacher is not None
        with torch.no_grad():
            wanted = torch.cat([teacher.to(images.device).features(part) for part in images.split(_TAUGHT_AT_ONCE)])
        with torch.autocast(images.device.type, enabled=False):  # angles near zero need float32
            features, wanted, codes = (x.flatten(0, 1).float() for x in (features, wanted, codes))
            alike = representation_loss(features, wanted, self.log_variance, settings.representation)
            ordered = structure_loss(
                features, wanted, pose_distances(codes[:, :3] * self.metres, codes[:, 3:]), settings.structure
            )
        return torch.stack([settings.representation_weight * alike, settings.structure_weight * ordered])
