"""The default preset's training with BiLoc's auxiliary objective added, to see whether it would pay."""

import numpy as np
import torch

from bitloc.learning import trainer
from bitloc.learning.export import export
from bitloc.learning.network import CHANNELS, as_signs
from bitloc.learning.paper.objective import pose_distances, representation_loss, structure_loss
from bitloc.learning.paper.recipes import Auxiliary
from bitloc.learning.samples import Sampler
from bitloc.learning.stepping import Adam
from bitloc.progress import silent
from bitloc.site.proposer import Proposer

STEPS = 1000


class Remembering(Sampler):
    def vary(self, views, rng):
        vars(self)["last"] = super().vary(views, rng)
        return self.last


def distilled(site, lessons, teacher, seed):
    """Its features, averaged over the directions, pass through a linear layer to meet the teacher's."""
    places, sampler, settings = site.finder.places, Remembering(**vars(lessons.sampler)), Auxiliary()
    learner = trainer.Learner(len(places.positions), sampler.grid.sector[1], seed)
    torch.manual_seed(seed)
    head, log_variance = torch.nn.Linear(CHANNELS, 128), torch.zeros((), requires_grad=True)
    adam = Adam([*head.parameters(), log_variance])

    def guide(module, given, features):
        changes, positions, headings = sampler.last
        images = np.array([lessons.grid.project(cloud)[0] for cloud in sampler.clouds(changes)])
        with torch.no_grad():
            wanted = teacher.encoder(torch.from_numpy(images))[:, 0]
        ours = features.detach().requires_grad_()
        z, logarithms = head(ours.mean(1)), torch.tensor(np.outer(headings / 2, (0, 0, 1)))
        distances = pose_distances(torch.tensor(positions / lessons.code.spread), logarithms).float()
        loss = settings.representation_weight * representation_loss(z, wanted, log_variance, "code")
        loss += settings.structure_weight * structure_loss(z, wanted, distances, "code")
        pull, *gradients = torch.autograd.grad(loss, [ours, *adam.weights])
        adam.step(gradients, 0.01)
        features.register_hook(lambda gradient: gradient + pull)

    hook = learner.network.encoder.register_forward_hook(guide)
    lesson = sampler, lessons.chances, places.positions, places.spacing, range(STEPS), seed, silent
    for step, images, labels in trainer.batches(*lesson):
        if teacher is None or step >= settings.stop * STEPS:
            hook.remove()
        learner.step(as_signs(images), *labels, trainer.schedule(step, STEPS))
    return Proposer(sampler.grid, export(learner.network), learner.network.log_temperature.exp().item(), places)
