"""A model's errors, as the paper measures them."""

from itertools import islice

import numpy as np
import torch

from bitloc.engine.diffusion import POSE_SIZE
from bitloc.geometry.poses import pose_difference
from bitloc.geometry.range_image import PoseCode
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.learning.paper.lessons import Trial
from bitloc.learning.paper.model import PoseDiffusion

_FRAMES_AT_ONCE, _WINDOWS_AT_ONCE = 16, 1024


@torch.no_grad()
def errors(model: PoseDiffusion, trial: Trial, code: PoseCode) -> tuple[np.ndarray, np.ndarray]:
    """Metres and degrees, for one sample of each window's last frame. The model must be in evaluation mode."""
    images, parts = thread_map(trial.image, range(len(trial.poses)), FEW_THREADS), []
    while chunk := list(islice(images, _FRAMES_AT_ONCE)):
        parts.append(model.encoder(torch.from_numpy(np.array(chunk)).to(model.signal))[:, 0])
    features, noise = torch.cat(parts), np.random.default_rng(0).standard_normal((*trial.windows.shape, POSE_SIZE))
    inputs = torch.from_numpy(trial.windows).split(_WINDOWS_AT_ONCE), torch.from_numpy(noise).split(_WINDOWS_AT_ONCE)
    codes = torch.cat([model.sample(features[frames], x.to(features)) for frames, x in zip(*inputs, strict=True)])
    return pose_difference(code.decode(codes[:, -1].double().cpu().numpy()), trial.poses[trial.windows[:, -1]])
