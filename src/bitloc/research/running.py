"""The paper's experiments as one call. Importing this needs no torch."""

import csv
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bitloc.engine.devices import DEVICES, require_device
from bitloc.errors import BitlocError
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.drafts import drafted
from bitloc.io.drives import Drive, as_drive
from bitloc.learning.paper import team
from bitloc.learning.paper.metrics import MetricsLog
from bitloc.learning.paper.recipes import RECIPES
from bitloc.mapping.build import TRAINING_LOG, check_training, require_training
from bitloc.mapping.sources import File, Poses, Source, as_list, given_poses
from bitloc.progress import Progress, silent
from bitloc.research.protocols import PROTOCOLS, Protocol

ACTIONS = (*PROTOCOLS, "compare", "ablate", "diagnose")
PRESETS = tuple(name for name in RECIPES if not name.endswith("-small"))


@dataclass(frozen=True, eq=False)
class StudyResult:
    path: Path
    """The table or the page that was written."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """The mean `position_m` and `angle_deg` of each `model`, `seed` and test `drive`."""
    diagnostics: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """Each model's curves, by name."""

    def __str__(self) -> str:
        if self.diagnostics:
            return f"Saved {self.path}, and its figures as diagnostics.json."
        return f"{summary(self.rows)}\n\nSaved each seed's and each drive's errors to {self.path}."


def run_study(
    action: str, source: Source | list[Source], output: File, *, poses: Poses | list[Poses] | None = None,
    test: Source | list[Source] | None = None, test_poses: Poses | list[Poses] | None = None,
    presets: str | Sequence[str] = PRESETS, small: bool = False, seeds: int = 1, steps: int | None = None,
    device: str = "cpu", teacher_weights: File | None = None, progress: Progress = silent,
) -> StudyResult:  # fmt: skip
    """Train and score the published networks, as `bitloc paper` does. Models that `output` holds are not trained again.

    The source is the folder of Oxford's or NCLT's drives or, except for the actions of those names, drives to train on.
    Poses that are not given come from each drive's folder.
    """
    sources, tests, folder = as_list(source), [] if test is None else as_list(test), Path(output)
    _check(action, sources, as_list(presets), seeds, steps, device)
    protocol = _protocol(action, sources, bool(tests), poses is not None or test_poses is not None)
    from bitloc.learning.paper.trainer import Course
    from bitloc.mapping.published import starting_weights
    from bitloc.research import material, plots, study

    suffix, lead = "-small" * small, team.rank() == 0
    base = RECIPES["bhvit" + suffix]
    dinov2 = starting_weights(os.fspath(teacher_weights or ""), base, device)
    with study.open_folder(folder) as journal:
        if protocol:
            data = material.of_protocol(protocol, Path(_path_of(sources[0])), base.size)
        else:
            names = [_path_of(each) or f"test {n}" for n, each in enumerate(tests, 1)]
            scored = dict(zip(names, _posed(tests, test_poses), strict=True))
            data = material.of_drives(_posed(sources, poses), scored, base.size, journal, progress)
        log = MetricsLog(folder / TRAINING_LOG if lead else None)
        work = study.Study(data, Course(data.lessons, log, progress, steps, device), journal, base, dinov2)
        if action == "diagnose":
            result = StudyResult(folder / "diagnostics.html", diagnostics=work.diagnose())
            if lead:
                with drafted(folder / "diagnostics.json") as draft:
                    draft.write_text(json.dumps(result.diagnostics, indent=1))
                plots.write_diagnostics(result.path, result.diagnostics)
            return result
        ablating = action == "ablate"
        recipes = study.ablations(base) if ablating else {name: RECIPES[name + suffix] for name in as_list(presets)}
        result = StudyResult(folder / ("ablations.csv" if ablating else "results.csv"))
        for row in work.compare(recipes, seeds):
            result.rows.append(row)
            if lead:
                _write_rows(result.path, result.rows)
        return result


def _check(action: str, sources: list, presets: list[str], seeds: int, steps: int | None, device: str) -> None:
    check_training(steps, 0)
    if action not in ACTIONS:
        raise BitlocError(f"There is no study {action!r}. Choose from: {', '.join(ACTIONS)}.")
    if not sources:
        raise BitlocError("Give a data set's folder, or at least one drive to train on.")
    if not presets or not set(presets) <= set(PRESETS):
        raise BitlocError(f"Choose the presets from {', '.join(PRESETS)}, not {presets}.")
    if seeds < 1:
        raise BitlocError(f"The number of seeds must be at least 1, not {seeds}.")
    if device not in DEVICES:
        require_device(device)
    require_training(device)


def _protocol(action: str, sources: list, tested: bool, posed: bool) -> Protocol | None:
    """The data set that the action names, or that the source is the root of."""
    root = sources[0] if isinstance(sources[0], str | os.PathLike) else None
    protocol = PROTOCOLS.get(action) or (held_in(root) if root else None)
    if protocol and (posed or tested or len(sources) > 1 or root is None):
        raise BitlocError(f"The {protocol.name} protocol fixes its drives and poses. Give only the data set's folder.")
    if not protocol and not tested and action != "diagnose":
        raise BitlocError("Give a drive to test on with --test, or the folder that holds Oxford's or NCLT's drives.")
    return protocol


def held_in(root: File) -> Protocol | None:
    """The protocol that has any of its drives in that folder."""
    return next((p for p in PROTOCOLS.values() if len(p.missing(Path(root))) < len(p.train + p.test)), None)


def _path_of(source: Source) -> str:
    """Or "" for a drive that is not on disk."""
    return os.fspath(source if isinstance(source, str | os.PathLike) else getattr(source, "path", ""))


def _posed(sources: list[Source], poses: Poses | list[Poses] | None) -> list[tuple[Drive, Trajectory]]:
    given = list(map(_path_of, sources)) if poses is None else as_list(poses)
    if poses is None and not all(given):
        raise BitlocError("A drive that is not on disk has no folder to read poses from. Give its poses.")
    drives = list(map(as_drive, sources))
    return list(zip(drives, given_poses(drives, given), strict=True))


def summary(rows: list[dict[str, Any]]) -> str:
    """For each model: the mean over drives, then its mean and deviation over seeds."""
    lines = [f"{'Model':<36}{'Position, m':>18}{'Angle, deg':>18}"]
    for name in dict.fromkeys(row["model"] for row in rows):
        mine = [row for row in rows if row["model"] == name]
        seeds = len({row["seed"] for row in mine})
        means = np.array([(row["position_m"], row["angle_deg"]) for row in mine]).reshape(seeds, -1, 2).mean(axis=1)
        cells = (f"{x.mean():.2f}" + (f" +- {x.std(ddof=1):.2f}" if seeds > 1 else "") for x in means.T)
        lines.append(f"{name:<36}" + "".join(f"{cell:>18}" for cell in cells))
    return "\n".join(lines)


def _write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    with drafted(path) as draft, draft.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
