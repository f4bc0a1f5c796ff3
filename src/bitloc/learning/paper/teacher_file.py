"""A trained teacher as a safetensors file, for other builds of the same site."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from bitloc.errors import BitlocError
from bitloc.geometry.range_image import RangeGrid
from bitloc.io.drafts import drafted
from bitloc.learning.paper.model import PoseDiffusion
from bitloc.learning.paper.recipes import Recipe

_KEY = "bitloc-teacher-1"
_MOST_MOVED = 0.2  # of the site's extent


@dataclass(frozen=True, eq=False)
class Teacher:
    model: PoseDiffusion
    grid: RangeGrid
    bounds: np.ndarray
    """(2, 3) of its site's places, in the map's frame."""

    @classmethod
    def load(cls, path: Path, recipe: Recipe) -> "Teacher":
        facts, model = _facts(path), PoseDiffusion(recipe.teacher())
        if facts is None:
            raise BitlocError(f"{path} is not a bitloc teacher, or is damaged. Make one with --save-teacher.")
        try:
            model.load_state_dict(load_file(path))
        except RuntimeError:
            raise BitlocError(f"The teacher {path} is of the other size. Use the preset's size that made it.") from None
        return cls(model.eval(), RangeGrid(**facts["image"]), np.array(facts["bounds"]))

    def save(self, path: Path) -> None:
        facts = {"image": asdict(self.grid), "bounds": self.bounds.tolist()}
        try:
            with drafted(path) as draft:
                save_file(self.model.state_dict(), draft, {_KEY: json.dumps(facts)})
        except SafetensorError as error:
            raise BitlocError(f"Cannot write the teacher {path}: {error}") from error

    def require_site(self, bounds: np.ndarray) -> None:
        if abs(bounds - self.bounds).max() > _MOST_MOVED * np.ptp(bounds, axis=0).max():
            raise BitlocError(
                "The teacher was trained on another site, or in another frame. Leave it out to train one."
            )


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise BitlocError(f"There is no folder {path.parent} to save the teacher in. Make it, or give another.")
    if path.exists() and _facts(path) is None:
        raise BitlocError(f"{path} exists and is not a bitloc teacher, so it was left alone. Give another name.")


def _facts(path: Path) -> dict | None:
    try:
        with safe_open(path, "numpy") as file:
            return json.loads((file.metadata() or {})[_KEY])
    except (SafetensorError, OSError, KeyError, ValueError):
        return None
