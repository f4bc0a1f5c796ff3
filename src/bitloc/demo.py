"""The whole job on a simulated town: map it one day, and find each scan of a drive the other way on the next."""

import os
import shutil
from pathlib import Path

from bitloc.engine.devices import require_device
from bitloc.errors import BitlocError
from bitloc.io.drafts import check_free
from bitloc.io.trajectories import read_trajectory
from bitloc.mapping.build import build, require_training
from bitloc.progress import Progress, silent
from bitloc.report.evaluation import Evaluation, evaluate
from bitloc.report.runs import localize
from bitloc.simulation import simulate
from bitloc.site.site import Site

_MARKER = ".bitloc-demo"


def run_demo(
    output: str | os.PathLike[str] = "bitloc-demo", seed: int = 0, length: float = 400.0, steps: int | None = None,
    progress: Progress = silent, device: str = "cpu",
) -> tuple[Site, Evaluation]:  # fmt: skip
    """Write the drives `map` and `query`, a `site` and a `run` into `output`, replacing those of an earlier demo."""
    folder = Path(output)
    require_device(device)
    require_training(device)
    if seed < 0 or not 30 <= length <= 20_000:
        raise BitlocError("The demo needs a seed of 0 or more, and a length from 30 to 20,000 m.")
    check_free(folder / _MARKER, (folder / _MARKER).exists(), "an earlier demo")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    for day, (name, spacing) in enumerate((("map", 1.0), ("query", 4.0))):
        shutil.rmtree(folder / name / "scans", ignore_errors=True)
        simulate("town", seed, day=day, reverse=bool(day), spacing=spacing, length=length).save(folder / name, progress)
    build(
        folder / "map",
        folder / "map/poses.tum",
        folder / "site",
        steps=steps,
        seed=seed,
        device=device,
        progress=progress,
    )
    site, truth = Site.load(folder / "site", device), read_trajectory(folder / "query/poses.tum")
    localize(site, folder / "query", folder / "run", progress, independent=True, reference=truth)
    return site, evaluate(folder / "run", truth)
