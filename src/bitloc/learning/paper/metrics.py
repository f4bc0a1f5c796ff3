"""The metrics log."""

import csv
from pathlib import Path

import numpy as np

LOSSES = ("localization", "static", "landmarks", "representation", "structure")
MISMATCH = ("mismatch", "mismatch_base", "cosine")
COLUMNS = ("step", *LOSSES, "validation_m", "validation_deg", *MISMATCH)


class MetricsLog:
    """One CSV file for several models. Histories are part of a checkpoint, so a resumed run logs each row once."""

    def __init__(self, path: Path | None):
        self.path, self.histories = path, dict[str, np.ndarray]()

    def record(self, model: str, history: np.ndarray) -> None:
        """`history` has the COLUMNS, with NaN for what was not measured."""
        self.histories[model] = history[~np.isnan(history[:, 0])]
        if self.path is None:
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("w", newline="") as stream:
            writer = csv.writer(stream)
            writer.writerow(["model", *COLUMNS])
            for name, rows in self.histories.items():
                writer.writerows(
                    [name, int(step), *("" if np.isnan(v) else f"{v:.5g}" for v in rest)] for step, *rest in rows
                )

    def move_to(self, path: Path) -> None:
        """With nothing logged, an older log there goes, since it is another network's."""
        if self.path and self.histories:
            self.path.replace(path)
        elif path.is_file() and path.read_bytes().startswith(b"model,step,"):
            path.unlink()
