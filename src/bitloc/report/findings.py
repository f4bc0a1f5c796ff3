"""The result of `inspect`."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

_UNITS = {"_m": "m", "_s": "s", "_hz": "Hz", "_deg": "deg", "_mps": "m/s"}


@dataclass(frozen=True)
class Inspection:
    kind: str
    path: str
    facts: dict[str, Any] = field(default_factory=dict)
    """Plain numbers, strings and lists. A key ends in its unit."""
    problems: list[str] = field(default_factory=list)
    next: list[str] = field(default_factory=list)
    """Commands, quoted for a shell. A word in capitals is for you to fill in."""

    def __str__(self) -> str:
        lines = [f"{self.path}: {self.kind}"]
        for key, value in self.facts.items():
            ending = next((ending for ending in _UNITS if key.endswith(ending)), "")
            text = f"{_text(value)} {_UNITS.get(ending, '')}".rstrip().replace("\n", "\n" + " " * 22)
            lines.append(f"  {key.removesuffix(ending).replace('_', ' '):19} {text}")
        lines += ["", "Looks wrong:" if self.problems else "Nothing looks wrong."]
        lines += ["  - " + problem.replace("\n", "\n    ") for problem in self.problems]
        return "\n".join(lines + (["", "Next:", *(f"  {line}" for line in self.next)] if self.next else []))


def command(*words: object) -> str:
    """A path that begins with a dash would pass for an option."""
    safe = (f"./{word}" if isinstance(word, Path) and str(word)[0] == "-" else str(word) for word in words)
    return shlex.join(["bitloc", *safe])


def rounded(values: Any, digits: int = 2) -> Any:
    return (np.round(values, digits) + 0.0).tolist()


def timing(stamps: np.ndarray, what: str) -> tuple[dict[str, Any], list[str]]:
    """Facts and problems of a run of stamps."""
    steps = np.diff(stamps)
    if not (steps := steps[steps > 0]).size:
        return {"start_s": rounded(stamps[0], 3)}, []
    usual = float(np.median(steps))
    facts = {"start_s": rounded(stamps[0], 3), "duration_s": rounded(steps.sum()), "rate_hz": rounded(1 / usual)}
    gaps = steps[steps > 2.5 * usual]
    return facts, [f"The {what} have {len(gaps)} gaps in time, the longest of {gaps.max():.2f} s."] if len(gaps) else []


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "  ".join(map(_text, value.values()))
    if isinstance(value, list):
        return ("\n" if value and isinstance(value[0], dict) else ", ").join(map(_text, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)
