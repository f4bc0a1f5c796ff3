"""Progress on standard error: bars on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from bitloc.progress import Progress

_LOG_EVERY_S = 10.0


class _LogLines:
    def __init__(self) -> None:
        self.started = self.printed = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done == 0:
            self.started, self.printed = now, now - _LOG_EVERY_S + 2
        elif done == total:
            print(f"{stage}: {done} of {total} in {now - self.started:.1f} s", file=sys.stderr)
        elif now - self.printed >= _LOG_EVERY_S and done >= total / 50:  # sooner, the estimate is mostly warm-up
            self.printed = now
            left = (now - self.started) * (total - done) / done
            print(f"{stage}: {done} of {total}, about {left:.0f} s left", file=sys.stderr)


@contextmanager
def shown_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty() or Console(stderr=True).is_dumb_terminal:
        yield _LogLines()
        return
    columns = (bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.MofNCompleteColumn())
    with bars.Progress(
        *columns, bars.TimeRemainingColumn(elapsed_when_finished=True), console=Console(stderr=True)
    ) as display:
        tasks: dict[str, bars.TaskID] = {}

        def update(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = display.add_task(stage, total=total)
            display.update(tasks[stage], completed=done, total=total)

        yield update
