"""Giving a map its network, and teaching it again where the map has changed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from bitloc.geometry.polar import PolarGrid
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

_SMALL_SITE_PLACES = 700
_RECORDED_SHARE = 0.25  # of the samples; recorded views keep the network used to the real sensor


class Syllabus(NamedTuple):
    """The views to learn from."""

    sampler: Sampler
    chances: np.ndarray
    """Of drawing each."""
    lifts: np.ndarray
    """How far above its pose each was taken."""


def teach(
    renderer: Renderer, syllabus: Syllabus, steps: int | None, seed: int, device: str, journal: Journal,
    progress: Progress,
) -> Proposer:  # fmt: skip
    """The effort follows the site, up to `steps`."""
    places, steps, (sampler, chances, _) = renderer.places, _planned_steps(renderer, steps), syllabus
    lesson = sampler, chances, places.positions, places.spacing, steps, seed, progress
    if device == "cpu":
        network = trainer.train(*lesson, journal)
    else:
        from bitloc.learning import cuda_trainer

        network = cuda_trainer.train(*lesson)
    return Proposer(sampler.grid, export(network), network.log_temperature.exp().item(), places)


def syllabus_for(
    renderer: Renderer, recorded: list[PosedView], steps: int | None, seed: int, device: str, progress: Progress
) -> Syllabus:
    """The recorded views, and rendered ones of every place."""
    count, looks = len(renderer.places.positions), _looks(renderer)
    planned = max(2 * count * looks**1.3, 2500 * _least_effort(renderer))
    renders = min(int(planned), max(count, 8 * _planned_steps(renderer, steps)))
    return _syllabus(renderer, np.arange(renders) % count, recorded, None, seed, device, progress)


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
    sampler, chances, _ = _syllabus(renderer, chosen, recorded, proposer.grid, seed, "cpu", progress)
    lesson = sampler, chances, places.positions, places.spacing, steps, seed, progress
    return replace(proposer, graph=tune(proposer.graph, proposer.temperature, taught, *lesson), places=places)


def _looks(renderer: Renderer) -> float:
    """A narrow sensor sees each place in several unrelated ways, and each has to be learned."""
    sensor = renderer.survey.sensor
    return 1.0 if sensor.all_round else min(6.0, 360 / sensor.azimuth_deg)


def _least_effort(renderer: Renderer) -> float:
    """What the encoder needs, as a multiple of the usual. Only on a very small site does less serve."""
    smallness = np.clip(np.sqrt(len(renderer.places.positions) / _SMALL_SITE_PLACES), 0.6, 1.0)
    return float(smallness * _looks(renderer) ** 0.6)


def _planned_steps(renderer: Renderer, limit: int | None) -> int:
    by_size = 0.7 * len(renderer.places.positions) * _looks(renderer)
    return _at_most(limit, max(1000 * _least_effort(renderer), by_size))


def _at_most(limit: int | None, planned: float) -> int:
    return int(planned) if limit is None else min(limit, int(planned))


def _syllabus(
    renderer: Renderer, places: np.ndarray, recorded: list[PosedView], grid: PolarGrid | None, seed: int, device: str,
    progress: Progress,
) -> Syllabus:  # fmt: skip
    """The recorded views and a rendered one for each of `places`. With no grid, one is fitted to them."""
    rendered, lifts = (_render_on_cpu if device == "cpu" else _render_on_gpu)(renderer, places, seed), []

    def entry(posed: PosedView) -> tuple[np.ndarray, float, np.ndarray]:
        view = posed.view
        lifts.append(view.lift)
        return view.points, view.height, view.lifted(posed.T_local_level, -1)

    bank = ViewBank.collect(map(entry, chain(recorded, tracked(rendered, len(places), "Rendering views", progress))))
    share = min(_RECORDED_SHARE, 4 * len(recorded) / len(bank))
    chances = np.repeat([share / max(len(recorded), 1), (1 - share) / len(places)], [len(recorded), len(places)])
    sampler = Sampler(bank, grid or bank.fit_grid(), renderer.places.spacing / 2, renderer.survey.sensor.all_round)
    return Syllabus(sampler, chances, np.array(lifts))


def _render_on_cpu(renderer: Renderer, places: np.ndarray, seed: int) -> Iterator[PosedView]:
    return thread_map(lambda n: renderer.view(places[n], np.random.default_rng([seed, 0, n])), range(len(places)))


def _render_on_gpu(renderer: Renderer, places: np.ndarray, seed: int) -> Iterator[PosedView]:
    from bitloc.mapping.cuda_views import render_scans

    rng, sensor = np.random.default_rng([seed, 0]), renderer.survey.sensor
    poses = renderer.poses(places, rng)
    scans = zip(render_scans(renderer, poses, rng), poses, strict=True)
    return thread_map(lambda posed: PosedView.of(Scan(posed[0]), sensor, posed[1]), scans, FEW_THREADS)
