"""What registering two clouds answers with."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from bitloc.registration.diagnosis import WeakDirection, schur_complements

_ALL_SEEN = "All six directions are constrained."


@dataclass(frozen=True)
class SolverReport:
    rounds: int
    """Of matching."""
    costs: tuple[float, ...]
    """The mean robust squared residual, m², since the points in use last changed. It never rises."""
    iterations: int
    """Of the last conjugate-gradient solve, as are the next two."""
    stop: str
    preconditioner: str


@dataclass(frozen=True, eq=False)
class Registration:
    T_target_source: np.ndarray
    """The guess, or the identity, when not `converged`."""
    covariance: np.ndarray
    """6×6: x, y, z, then rotations about the target's axes, at the source's origin. It spans the `candidates`."""
    converged: bool
    weak: tuple[WeakDirection, ...]
    """The directions that the clouds do not fix. All six when not `converged`."""
    reason: str = ""
    """Why it did not converge."""
    candidates: tuple[np.ndarray, ...] = ()
    """When several poses fit, all of them, `T_target_source` first."""
    period: float | None = None
    """Of repeated posts, metres, where they were looked for and found."""
    clamped: bool = False
    """Whether the bounds moved the pose along a weak direction."""
    guessed: bool = True
    scene: str | None = None
    """The structure dictionary's label."""
    overlap: float = 0.0
    """The share of the source's sampled points that lie on the target's surfaces."""
    rms: float = 0.0
    """Of those points from the surfaces, metres."""
    noise: float = 0.0
    """The target's range noise, metres, as estimated."""
    information: np.ndarray | None = None
    """The 6×6 Gauss-Newton matrix."""
    solver: SolverReport | None = None
    recovered: tuple[WeakDirection, ...] = ()
    """Directions that geometry left weak, and that the markings on the walls have measured."""

    @property
    def ambiguous(self) -> bool:
        return bool(self.candidates)

    def __str__(self) -> str:
        rows = "\n".join(
            "  " + " ".join(f"{value + 0.0:12.6f}" for value in row.round(6)) for row in self.T_target_source
        )
        if not self.converged:
            return f"No pose: {self.reason}."
        shift, turn = (np.sqrt(np.linalg.eigvalsh(self.covariance[at, at])[-1]) for at in (slice(3), slice(3, 6)))
        lines = [
            f"T_target_source:\n{rows}",
            f"{self.overlap:.0%} of the source lies on the target's surfaces, within {100 * self.rms:.1f} cm (RMS).",
            *(self.findings() or [_ALL_SEEN]),
            *(f"{describe(weak)} was measured from the markings on the walls." for weak in self.recovered),
            f"Deviation: at most {shift:.3f} m and {np.degrees(turn):.2f} deg.",
        ]
        return "\n".join(lines + [f"Scene: {self.scene}."] * bool(self.scene))

    def diagnosis(self) -> str:
        """The weak directions alone, as suits a scan that was registered to itself."""
        return "\n".join(f"{describe(weak)} is unconstrained." for weak in self.weak) or _ALL_SEEN

    def findings(self) -> list[str]:
        """A sentence for each thing that the clouds leave open."""
        if not self.converged:
            return []
        prior = "your guess" if self.guessed else "no motion"
        held = f"kept at {prior}" + (", as far as the bounds allow" if self.clamped else "")
        lines = []
        for weak in self.weak:
            if weak.repeats:
                known = f"up to a period of {self.period:.2f} m" if self.period else "up to several shifts"
                lines.append(f"{describe(weak)} is known only {known}.")
            else:
                lines.append(f"{describe(weak)} is unconstrained; {held}.")
        if self.ambiguous:
            lines.append(f"{len(self.candidates)} poses fit about as well; the one nearest {prior} is given:")
            for pose in self.candidates:
                angle = np.degrees(np.arccos(np.clip((np.trace(pose[:3, :3]) - 1) / 2, -1, 1)))
                lines.append(f"  shift {_words(pose[:3, 3])} m, turn {angle:.1f} deg")
        return lines

    def to_json(self) -> dict[str, Any]:
        """Plain lists, numbers and strings."""
        fields = asdict(self) | {"ambiguous": self.ambiguous, "findings": self.findings()}
        if self.information is not None:
            for name, block in zip(("translation", "rotation"), schur_complements(self.information), strict=True):
                values = np.linalg.eigvalsh(block)
                ratio = values[-1] / values[0] if values[0] > 1e-12 * values[-1] else None
                fields[f"schur_{name}"] = {"matrix": block, "eigenvalue_ratio": ratio}
        return _plain(fields)


def describe(weak: WeakDirection) -> str:
    if weak.point is None:
        return f"{weak.kind} {'along' if weak.kind == 'translation' else 'about'} {_words(weak.axis)}"
    rise = f", advancing {weak.pitch:.2f} m a radian," if abs(weak.pitch) > 0.1 else ""
    return f"rotation about {_words(weak.axis)} through {_words(weak.point)}{rise}"


def _words(vector: np.ndarray) -> str:
    return " ".join(f"{value + 0.0:.2f}" for value in vector.round(2))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
