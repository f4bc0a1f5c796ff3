"""The paper's first diagnostic: how far the straight-through gradient is from the one that it stands for."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from bitloc.learning.paper.leaves import Drop
from bitloc.learning.paper.lessons import Lessons
from bitloc.learning.paper.mixers import Attention
from bitloc.learning.paper.objective import Objective
from bitloc.learning.paper.products import Sign

_BATCHES = 8


def gradient_mismatch(objective: Objective, lessons: Lessons) -> list[float]:
    """K = ‖υ‖/‖G + Φ‖, K_base = ‖υ‖/‖G‖ and cos(G, Φ), as means over some batches. Gradients are on the encoder.

    G is L_loc's gradient with the denoiser's signs relaxed, υ is the trained gradient minus G, and Φ is the auxiliary
    terms' gradient. Any large Φ lowers K, so the cosine is the evidence that it helps.
    """
    model, rows = deepcopy(objective.model).train(), []
    for module in model.modules():
        if isinstance(module, Drop | Attention):
            module.eval()
    weights = [weight for weight in model.encoder.parameters() if weight.requires_grad]
    signs = [module for module in model.denoiser.modules() if isinstance(module, Sign)]

    def gradient(loss: Tensor) -> Tensor:
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights, retain_graph=True)])

    for number in range(_BATCHES):
        batch = lessons.draw(model.recipe.batch, np.random.default_rng([5, number]))
        images, codes = (torch.from_numpy(part).to(model.signal) for part in batch[:2])
        features, found = model.features(images), []
        for relaxed in (False, True):
            for sign in signs:
                sign.relaxed = relaxed
            torch.manual_seed(number)  # the same noise for both
            found.append(gradient(model.localization_loss(features, codes)))
        (trained, reference), guidance = found, gradient(objective.guidance(features, images, codes).sum())
        error = (trained - reference).norm()
        cosine = torch.cosine_similarity(reference, guidance, 0)
        rows.append(torch.stack([error / (reference + guidance).norm(), error / reference.norm(), cosine]))
    return torch.stack(rows).mean(0).tolist()
