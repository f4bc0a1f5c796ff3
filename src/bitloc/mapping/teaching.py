"""Giving a map its network."""

from itertools import chain

import numpy as np

from bitloc.jit import thread_map
from bitloc.learning.export import export
from bitloc.learning.samples import Sampler, ViewBank
from bitloc.learning.trainer import train
from bitloc.mapping.surfaces import PosedView
from bitloc.mapping.views import Renderer
from bitloc.progress import Progress, tracked
from bitloc.site.proposer import Proposer

_RECORDED_SHARE = 0.25  # of the samples; recorded views keep the network used to the real sensor


def teach(renderer: Renderer, recorded: list[PosedView], steps: int | None, seed: int, progress: Progress) -> Proposer:
    """Render views of every place and train on them. The effort follows the site, up to `steps`."""
    sensor, places = renderer.survey.sensor, renderer.places
    count = len(places.positions)
    # A narrow sensor sees each place in several unrelated ways, and each has to be learned.
    looks = 1.0 if sensor.all_round else min(6.0, 360 / sensor.azimuth_deg)
    planned = int(max(1000 * looks**0.6, 0.7 * count * looks))
    steps = planned if steps is None else min(steps, planned)
    renders = min(int(max(2 * count * looks**1.3, 2500 * looks**0.6)), max(count, 8 * steps))

    def rendered(index: int) -> tuple[np.ndarray, float, np.ndarray]:
        rng = np.random.default_rng([seed, 0, index])
        pose = renderer.pose(index % count, rng)
        view = sensor.view(renderer.scan(pose, rng))
        return view.points, view.height, pose @ view.T_level_sensor.T

    bank = ViewBank.collect(chain(
        ((posed.view.points, posed.view.height, posed.T_local_level) for posed in recorded),
        tracked(thread_map(rendered, range(renders)), renders, "Rendering views", progress),
    ))  # fmt: skip
    share = min(_RECORDED_SHARE, 4 * len(recorded) / len(bank))
    chances = np.append(np.full(len(recorded), share / len(recorded)), np.full(renders, (1 - share) / renders))
    sampler = Sampler(bank, bank.fit_grid(), places.spacing / 2, sensor.all_round)
    network = train(sampler, chances, places.positions, places.spacing, steps, seed, progress)
    return Proposer(sampler.grid, export(network), network.log_temperature.exp().item(), places)
