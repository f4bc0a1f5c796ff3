"""Writing a run's folder, without harm to a run that is there."""

import csv
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from bitloc.io.drafts import check_free, draft_of, drafted_together, is_marked, remove_marked
from bitloc.io.faults import writing
from bitloc.io.trajectories import tum_line
from bitloc.report import plan
from bitloc.report.html import page
from bitloc.report.run_files import COLUMNS, FORMAT, MARKER, POSES, TABLE, About, row_of

if TYPE_CHECKING:
    from bitloc.site.estimate import Estimate


@contextmanager
def new_run(folder: Path, about: About) -> Iterator["RunWriter"]:
    """A first run is written in place, so that what it has done outlasts it. One that is to replace another is
    written aside, and dropped unless it finishes."""
    check_free(folder / MARKER, is_marked(folder / MARKER, FORMAT), "a bitloc run")
    with writing(f"the run {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with drafted_together(folder) if (folder / TABLE).exists() else nullcontext(folder) as home:
            about.save(home)
            with ExitStack() as files:
                yield RunWriter(home, plan.has_room(folder), files)
            remove_marked(folder / page.FILE, page.MARK)
            draft_of(folder / plan.FILE).unlink(missing_ok=True)  # of a first run that was killed
            if not (home / plan.FILE).exists():
                remove_marked(folder / plan.FILE, plan.MARK)


class RunWriter:
    def __init__(self, home: Path, with_plan: bool, files: ExitStack):
        self._home, self._with_plan = home, with_plan
        self._poses, table = (files.enter_context(_whole_lines(home / name)) for name in (POSES, TABLE))
        self._rows = csv.writer(table, lineterminator="\n")
        self._rows.writerow(COLUMNS)

    def add(self, index: int, stamp: float, estimate: "Estimate", seconds: float, reason: str) -> None:
        if estimate.T_map_sensor is not None:
            self._poses.write(tum_line(stamp, estimate.T_map_sensor))
        self._rows.writerow(row_of(index, stamp, estimate, seconds, reason))  # last, since rows say how far it got

    def set_plan(self, drawn: plan.Plan | None) -> None:
        if drawn and self._with_plan:
            drawn.save(self._home)


@contextmanager
def _whole_lines(path: Path) -> Iterator[TextIO]:
    """A full disk may take half of a line, and half of a number is another number."""
    try:
        with path.open("w", 1, newline="") as stream:
            yield stream
    except OSError:
        if path.is_file():
            os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
        raise
