"""Training a published network, in one process or several."""

import atexit
import math
import warnings
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.learning.paper import team
from bitloc.learning.paper.lessons import Lessons
from bitloc.learning.paper.metrics import COLUMNS, LOSSES, MetricsLog
from bitloc.learning.paper.mismatch import gradient_mismatch
from bitloc.learning.paper.model import PoseDiffusion
from bitloc.learning.paper.objective import Objective
from bitloc.learning.paper.recipes import FULL, Recipe
from bitloc.learning.paper.trials import errors
from bitloc.learning.stepping import Adam, Checkpoints, keep, resume
from bitloc.progress import Progress, tracked

_WARM_UP, _DECAY, _LONGEST_GRADIENT = 5 / 200, 0.01, 1.0
_MOST_VALIDATIONS, _STEPS_BETWEEN = 100, 250
_CPU_BYTES, _WINDOW_BYTES = 3e9, {False: 1.4e9, True: 0.3e9}  # a full-size window in training, by whether it is 1-bit
_FEWEST_VALIDATED = 8
_VALIDATION = COLUMNS.index("validation_m")


@dataclass(frozen=True, eq=False)
class Course:
    """What all the models of one build or study share."""

    lessons: Lessons
    log: MetricsLog
    progress: Progress
    steps: int | None = None
    """At most."""
    device: str = "cpu"

    def fitted(self, recipe: Recipe) -> Recipe:
        """With a smaller batch if the device has no room for its own. The epochs stay, so the steps grow."""
        device = device_of(self.device)
        # Mixed precision saves about a third.
        room = 1.2 * torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else _CPU_BYTES
        most = max(1, int(room / _WINDOW_BYTES[recipe.binary])) * team.size()
        if recipe.size != FULL or recipe.batch <= most:
            return recipe
        remedy = (
            "several GPUs" if device.type == "cuda" else "a GPU, or a preset that ends in -small: a CPU takes weeks"
        )
        message = f"Training {recipe.encoder} in batches of {most} windows, not {recipe.batch}. Use {remedy}."
        warnings.warn(message, BitlocWarning, stacklevel=2)
        return replace(recipe, batch=most)


def schedule(step: int, steps: int) -> float:
    """The share of the full rate: 5 epochs in 200 of linear warm-up, then a cosine to zero."""
    warm = math.ceil(_WARM_UP * steps)
    return (step + 1) / warm if step < warm else 0.5 + 0.5 * math.cos(math.pi * (step - warm) / (steps - warm))


def device_of(name: str) -> torch.device:
    """This process's. Under torchrun, it also meets the others."""
    if name == "cuda" and team.local_rank() >= torch.cuda.device_count():
        raise BitlocError(
            f"PyTorch {torch.__version__} finds {torch.cuda.device_count()} GPUs. "
            "Start at most one process for each, or use the device 'cpu'."
        )
    device = torch.device(name, team.local_rank()) if name == "cuda" else torch.device(name)
    if team.size() > 1 and not distributed.is_initialized():
        if name == "cuda":
            torch.cuda.set_device(device)
        # The first process may have resumed a map that the others must make again.
        distributed.init_process_group("nccl" if name == "cuda" else "gloo", timeout=timedelta(hours=6))
        atexit.register(distributed.destroy_process_group)
    return device


def train(
    name: str, recipe: Recipe, course: Course, seed: int, checkpoints: Checkpoints,
    teacher: PoseDiffusion | None = None, dinov2: Path | None = None, diagnose: bool = False,
) -> PoseDiffusion:  # fmt: skip
    """The model as it was at its best validation. With `diagnose`, validations also log the gradient mismatch."""
    device, steps = device_of(course.device), recipe.steps(course.lessons.windows, course.steps)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        run = _Run(recipe, course, device, steps, seed, teacher, dinov2)
        state = run.state()
        done = torch.tensor(resume(state, checkpoints), device=device)
        if team.size() > 1:
            for tensor in (done, *state.values()):
                distributed.broadcast(tensor, 0)
        for step in tracked(range(int(done), steps), steps - int(done), f"Training {name}", course.progress):
            run.learn(step)
            if step + 1 in run.validations:
                run.validate(step + 1, diagnose)
                course.log.record(name, run.history.cpu().numpy())
            if step + 1 == steps:
                keep(run.outcome(), steps, checkpoints)
            elif checkpoints.due():
                keep(state, step + 1, checkpoints)
    course.log.record(name, run.history.cpu().numpy())
    run.model.load_state_dict(run.best)
    run.model.zero_grad()
    return run.model.eval()


class _Run:
    def __init__(
        self, recipe: Recipe, course: Course, device: torch.device, steps: int, seed: int,
        teacher: PoseDiffusion | None, dinov2: Path | None,
    ):  # fmt: skip
        self._recipe, self._lessons, self._device, self._steps, self._seed = recipe, course.lessons, device, steps, seed
        torch.manual_seed(seed)
        self.model = PoseDiffusion(recipe)
        if dinov2:
            from bitloc.learning.paper.dinov2 import start_from

            start_from(self.model.encoder, dinov2)
        self._objective = Objective(self.model, teacher, course.lessons).to(device)
        if recipe.binary:
            self.model.calibrate(*self._batch(0)[:2])
        self._forward: nn.Module = DistributedDataParallel(self._objective) if team.size() > 1 else self._objective
        head = [*self.model.denoiser.parameters(), *self.model.clock.parameters()]
        body = [weight for weight in self._objective.parameters() if all(weight is not other for other in head)]
        self._adams = {
            "body": (Adam(body, _DECAY), recipe.rate),
            "head": (Adam(head, _DECAY), recipe.rate * recipe.denoiser_boost),
        }
        count = min(_MOST_VALIDATIONS, steps, max(4, steps // _STEPS_BETWEEN))
        self.validations = [steps * (n + 1) // count for n in range(count)]
        self.history = torch.full((count, len(COLUMNS)), math.nan, device=device)
        self.best = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self._losses = torch.zeros(len(LOSSES), device=device)

    def outcome(self) -> dict[str, Tensor]:
        return {"history": self.history} | {f"best.{name}": tensor for name, tensor in self.best.items()}

    def state(self) -> dict[str, Tensor]:
        """All that a step changes, as views that can be written to."""
        adams = {f"{part}.{k}": v for part, (adam, _) in self._adams.items() for k, v in adam.state().items()}
        return self._objective.state_dict() | adams | self.outcome() | {"losses": self._losses}

    def learn(self, step: int) -> None:
        auxiliary = self._recipe.auxiliary
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._device.type == "cuda"):
            losses = self._forward(*self._batch(step), auxiliary is not None and step < auxiliary.stop * self._steps)
        self._objective.zero_grad()
        losses.sum().backward()
        nn.utils.clip_grad_norm_(self._objective.parameters(), _LONGEST_GRADIENT, foreach=True)
        for adam, rate in self._adams.values():
            adam.step((w.grad for w in adam.weights if w.grad is not None), rate * schedule(step, self._steps))
        self._losses += losses.detach()

    def validate(self, done: int, diagnose: bool) -> None:
        row = self.validations.index(done)
        losses = (self._losses / (done - [0, *self.validations][row])).tolist()
        if not math.isfinite(sum(losses)):
            raise BitlocError(f"Training diverged before step {done}. Try another seed.")
        if team.size() > 1:  # so that all judge, and end with, the same model
            for buffer in self.model.buffers():
                distributed.broadcast(buffer, 0)
        trial = self._lessons.validation.at_most(max(_FEWEST_VALIDATED, self._steps * self._recipe.batch // 4))
        metres, degrees = (each.mean() for each in errors(self.model.eval(), trial, self._lessons.code))
        mismatch = gradient_mismatch(self._objective, self._lessons) if diagnose else [math.nan] * 3
        if not (self.history[:row, _VALIDATION] < metres).any():
            for name, tensor in self.model.state_dict().items():
                self.best[name].copy_(tensor)
        self.history[row] = torch.tensor([done, *losses, metres, degrees, *mismatch])
        self._losses.zero_()
        self.model.train()

    def _batch(self, step: int) -> list[Tensor]:
        """All that is random in a step follows from the seed, the step and the process."""
        rng = np.random.default_rng([self._seed, 4, step, team.rank()])
        torch.manual_seed(int(rng.integers(1 << 62)))
        batch = self._lessons.draw(math.ceil(self._recipe.batch / team.size()), rng, labelled=not self._recipe.binary)
        return [torch.from_numpy(part).to(self._device) for part in batch]
