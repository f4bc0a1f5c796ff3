"""Giving a map its network."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from bitloc.geometry.scan import Scan
from bitloc.jit import thread_map
from bitloc.learning import trainer
from bitloc.learning.export import export
from bitloc.learning.samples import Sampler, ViewBank
from bitloc.mapping.pipeline import pipelined
from bitloc.mapping.surfaces import PosedView
from bitloc.mapping.views import Renderer
from bitloc.progress import Progress, tracked
from bitloc.site.proposer import Proposer

_RECORDED_SHARE = 0.25  # of the samples; recorded views keep the network used to the real sensor

Rendered = tuple[np.ndarray, float, np.ndarray]
"""Levelled points, the height above the ground, and T_local_level."""


def teach(
    renderer: Renderer, recorded: list[PosedView], steps: int | None, seed: int, progress: Progress, device: str = "cpu"
) -> Proposer:
    """Render views of every place and train on them. The effort follows the site, up to `steps`."""
    sensor, places = renderer.survey.sensor, renderer.places
    count = len(places.positions)
    # A narrow sensor sees each place in several unrelated ways, and each has to be learned.
    looks = 1.0 if sensor.all_round else min(6.0, 360 / sensor.azimuth_deg)
    planned = int(max(1000 * looks**0.6, 0.7 * count * looks))
    steps = planned if steps is None else min(steps, planned)
    renders = min(int(max(2 * count * looks**1.3, 2500 * looks**0.6)), max(count, 8 * steps))

    if device == "cpu":
        rendered, train = _render_on_cpu(renderer, renders, seed), trainer.train
    else:
        from bitloc.learning import cuda_trainer

        rendered, train = _render_on_gpu(renderer, renders, seed), cuda_trainer.train
    bank = ViewBank.collect(chain(
        ((posed.view.points, posed.view.height, posed.T_local_level) for posed in recorded),
        tracked(rendered, renders, "Rendering views", progress),
    ))  # fmt: skip
    share = min(_RECORDED_SHARE, 4 * len(recorded) / len(bank))
    chances = np.append(np.full(len(recorded), share / len(recorded)), np.full(renders, (1 - share) / renders))
    sampler = Sampler(bank, bank.fit_grid(), places.spacing / 2, sensor.all_round)
    network = train(sampler, chances, places.positions, places.spacing, steps, seed, progress)
    return Proposer(sampler.grid, export(network), network.log_temperature.exp().item(), places)


def _render_on_cpu(renderer: Renderer, renders: int, seed: int) -> Iterator[Rendered]:
    def rendered(index: int) -> Rendered:
        rng = np.random.default_rng([seed, 0, index])
        pose = renderer.pose(index % len(renderer.places.positions), rng)
        return _levelled(renderer, renderer.scan(pose, rng), pose)

    return thread_map(rendered, range(renders))


def _render_on_gpu(renderer: Renderer, renders: int, seed: int) -> Iterator[Rendered]:
    from bitloc.mapping.cuda_views import render_scans

    rng = np.random.default_rng([seed, 0])
    poses = renderer.poses(np.arange(renders) % len(renderer.places.positions), rng)
    scans = zip(render_scans(renderer, poses, rng), poses, strict=True)
    return pipelined(lambda posed: _levelled(renderer, Scan(posed[0]), posed[1]), scans)


def _levelled(renderer: Renderer, scan: Scan, T_local_sensor: np.ndarray) -> Rendered:
    """By the code that real scans go through, so that the network learns its mistakes too."""
    view = renderer.survey.sensor.view(scan)
    return view.points, view.height, T_local_sensor @ view.T_level_sensor.T
