"""Training and scoring many models on the same material. Whatever was trained is kept, and never trained again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bitloc.errors import BitlocError
from bitloc.learning.paper import team
from bitloc.learning.paper.information import information_by_depth
from bitloc.learning.paper.leaves import as_stored
from bitloc.learning.paper.metrics import COLUMNS, MISMATCH
from bitloc.learning.paper.model import PoseDiffusion
from bitloc.learning.paper.recipes import Auxiliary, Recipe
from bitloc.learning.paper.trainer import Course, train
from bitloc.learning.paper.trials import errors
from bitloc.mapping.journal import Journal
from bitloc.progress import tracked
from bitloc.research.material import Material

_WORK = ".bitloc-study"


@contextmanager
def open_folder(folder: Path) -> Iterator[Journal]:
    """A new or empty folder, or an earlier study's. Under torchrun, only the first process has one."""
    if team.rank():
        yield Journal(None)
        return
    if folder.exists() and not (folder / _WORK).is_dir() and (folder.is_file() or any(folder.iterdir())):
        raise BitlocError(f"{folder} is not empty and is not a study's, so it was left alone. Give -o a new folder.")
    (folder / _WORK).mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _WORK / "lock", timeout=0):
            yield Journal(folder / _WORK)
    except Timeout:
        raise BitlocError(f"Another study is writing {folder}. Wait for it, or give another folder.") from None


@dataclass(frozen=True, eq=False)
class Study:
    material: Material
    course: Course
    journal: Journal
    base: Recipe
    """BHViT, at the study's size. One teacher of that size serves all its students."""
    dinov2: Path | None = None

    @cached_property
    def teacher(self) -> PoseDiffusion:
        return self.model("diffloc", self.base.teacher(), 0)

    def model(self, name: str, recipe: Recipe, seed: int, diagnose: bool = False) -> PoseDiffusion:
        dinov2 = None if recipe.binary else self.dinov2
        recipe = self.course.fitted(self.material.adapted(recipe.teacher(True) if dinov2 else recipe))
        teacher, start = self.teacher if recipe.auxiliary else None, (recipe.auxiliary or dinov2) and self.dinov2
        checkpoints = self.journal.given(*self.material.marks).within(recipe, seed, self.course.steps, diagnose, start)
        return train(f"{name}, seed {seed}", recipe, self.course, seed, checkpoints, teacher, dinov2, diagnose)

    def compare(self, recipes: dict[str, Recipe], seeds: int) -> Iterator[dict[str, Any]]:
        """Mean errors for each model, seed and test drive, with the weights rounded as a site stores them."""
        for seed, (name, recipe) in product(range(seeds), recipes.items()):
            model = self.model(name, recipe, seed)
            stored = as_stored(model, recipe.binary).to(model.signal)
            for drive, trial in self.material.tests.items():
                metres, degrees = errors(stored, trial, self.course.lessons.code)
                yield {
                    "model": name,
                    "seed": seed,
                    "drive": drive,
                    "position_m": metres.mean(),
                    "angle_deg": degrees.mean(),
                }

    def diagnose(self) -> dict[str, dict[str, list[float]]]:
        """BiLoc's gradient mismatch as it trains, and information by depth for it, BHViT and the teacher."""
        models = {"diffloc": self.teacher, "bhvit": self.model("bhvit", self.base, 0)}
        models["biloc"] = self.model("biloc", replace(self.base, auxiliary=Auxiliary()), 0, diagnose=True)
        found = {
            name: information_by_depth(model, self.course.lessons, self.course.steps)
            for name, model in tracked(models.items(), len(models), "Information by depth", self.course.progress)
        }
        history = self.course.log.histories["biloc, seed 0"]
        found["biloc"] |= {name: history[:, COLUMNS.index(name)].tolist() for name in ("step", *MISMATCH)}
        return found


def ablations(base: Recipe) -> dict[str, Recipe]:
    """The paper's grid of λ₁ and λ₂, then each other form of the objective."""
    choices = {
        f"weights {first:g} and {second:g}": Auxiliary(representation_weight=first, structure_weight=second)
        if first or second else None
        for second, first in product((0.0, 0.05, 0.1), (0.0, 0.4, 0.8, 1.2))
    }  # fmt: skip
    choices |= {
        "the paper's mask": Auxiliary(representation="paper"),
        "the paper's mask on the difference": Auxiliary(representation="masked"),
        "the paper's cost": Auxiliary(structure="paper"),
        "the paper's mask and cost": Auxiliary("paper", "paper"),
        "never stopped": Auxiliary(stop=1.0),
    }
    return {name: replace(base, auxiliary=auxiliary) for name, auxiliary in choices.items()}
