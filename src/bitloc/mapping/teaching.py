"""Giving a map its network, and teaching it again where the map has changed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from bitloc.geometry.scan import Scan
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.learning import trainer
from bitloc.learning.export import export
from bitloc.learning.samples import Sampler, ViewBank
from bitloc.learning.tuning import tune
from bitloc.mapping.journal import Journal
from bitloc.mapping.surfaces import PosedView
from bitloc.mapping.views import Renderer
from bitloc.progress import Progress, tracked
from bitloc.site.proposer import Proposer

_RECORDED_SHARE = 0.25  # of the samples; recorded views keep the network used to the real sensor


def teach(
    renderer: Renderer, recorded: list[PosedView], steps: int | None, seed: int, device: str, journal: Journal,
    progress: Progress,
) -> Proposer:  # fmt: skip
    """Render views of every place and train on them. The effort follows the site, up to `steps`."""
    places, steps = renderer.places, _planned_steps(renderer, steps)
    sampler, chances = sampler_for(renderer, recorded, steps, seed, device, progress)
    lesson = sampler, chances, places.positions, places.spacing, steps, seed, progress
    if device == "cpu":
        network = trainer.train(*lesson, journal)
    else:
        from bitloc.learning import cuda_trainer

        network = cuda_trainer.train(*lesson)
    return Proposer(sampler.grid, export(network), network.log_temperature.exp().item(), places)


def sampler_for(
    renderer: Renderer, recorded: list[PosedView], steps: int | None, seed: int, device: str, progress: Progress
) -> tuple[Sampler, np.ndarray]:
    """Over views of every place, and the chance of drawing each."""
    count, looks = len(renderer.places.positions), _looks(renderer)
    renders = min(int(max(2 * count * looks**1.3, 2500 * looks**0.6)), max(count, 8 * _planned_steps(renderer, steps)))
    bank, chances = _bank(renderer, np.arange(renders) % count, recorded, seed, device, progress)
    return Sampler(bank, bank.fit_grid(), renderer.places.spacing / 2, renderer.survey.sensor.all_round), chances


def teach_again(
    proposer: Proposer, renderer: Renderer, taught: np.ndarray, recorded: list[PosedView], steps: int | None, seed: int,
    progress: Progress,
) -> Proposer:  # fmt: skip
    """`taught` marks the renderer's places to learn. They start with the proposer's own, and new ones follow."""
    places, count, looks = renderer.places, int(taught.sum()), _looks(renderer)
    steps = _at_most(steps, max(200, 0.25 * count * looks))
    # Views of other places keep the taught ones from answering for those too.
    others = np.random.default_rng(seed).permutation(np.flatnonzero(~taught))[: count // 8]
    chosen = np.append(np.resize(np.flatnonzero(taught), int(max(count * looks**1.3, 400))), others)
    bank, chances = _bank(renderer, chosen, recorded, seed, "cpu", progress)
    sampler = Sampler(bank, proposer.grid, places.spacing / 2, renderer.survey.sensor.all_round)
    lesson = sampler, chances, places.positions, places.spacing, steps, seed, progress
    return replace(proposer, graph=tune(proposer.graph, proposer.temperature, taught, *lesson), places=places)


def _looks(renderer: Renderer) -> float:
    """A narrow sensor sees each place in several unrelated ways, and each has to be learned."""
    sensor = renderer.survey.sensor
    return 1.0 if sensor.all_round else min(6.0, 360 / sensor.azimuth_deg)


def _planned_steps(renderer: Renderer, limit: int | None) -> int:
    looks = _looks(renderer)
    return _at_most(limit, max(1000 * looks**0.6, 0.7 * len(renderer.places.positions) * looks))


def _at_most(limit: int | None, planned: float) -> int:
    return int(planned) if limit is None else min(limit, int(planned))


def _bank(
    renderer: Renderer, places: np.ndarray, recorded: list[PosedView], seed: int, device: str, progress: Progress
) -> tuple[ViewBank, np.ndarray]:
    """The recorded views and a rendered one for each of `places`, and the chance of drawing each."""
    rendered = (_render_on_cpu if device == "cpu" else _render_on_gpu)(renderer, places, seed)
    bank = ViewBank.collect(
        (posed.view.points, posed.view.height, posed.view.lifted(posed.T_local_level, -1))
        for posed in chain(recorded, tracked(rendered, len(places), "Rendering views", progress))
    )
    share = min(_RECORDED_SHARE, 4 * len(recorded) / len(bank))
    return bank, np.repeat([share / max(len(recorded), 1), (1 - share) / len(places)], [len(recorded), len(places)])


def _render_on_cpu(renderer: Renderer, places: np.ndarray, seed: int) -> Iterator[PosedView]:
    return thread_map(lambda n: renderer.view(places[n], np.random.default_rng([seed, 0, n])), range(len(places)))


def _render_on_gpu(renderer: Renderer, places: np.ndarray, seed: int) -> Iterator[PosedView]:
    from bitloc.mapping.cuda_views import render_scans

    rng, sensor = np.random.default_rng([seed, 0]), renderer.survey.sensor
    poses = renderer.poses(places, rng)
    scans = zip(render_scans(renderer, poses, rng), poses, strict=True)
    return thread_map(lambda posed: PosedView.of(Scan(posed[0]), sensor, posed[1]), scans, FEW_THREADS)
