"""Published networks for tests that train none."""

import numpy as np
import torch

from bitloc.learning.paper.model import PoseDiffusion
from bitloc.learning.paper.recipes import RECIPES


def stirred(name, windows):
    """A model with no weight, scale or statistic left at its first value, and images for it."""
    torch.manual_seed(0)
    model = PoseDiffusion(RECIPES[name])
    images = torch.randn(windows, 3, int(np.prod(model.recipe.size.image)), 5)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight) * (weight.abs().mean().item() or 0.5)
    model.calibrate(images, torch.randn(windows, 3, 6))
    return model.eval(), images.double()
