"""The report of a run."""

from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np

from bitloc.io.poses import Given
from bitloc.report.evaluation import RIGHT_DEG, RIGHT_M, WRONG_M, Comparison, Evaluation, compare
from bitloc.report.html.page import (
    BLACK,
    BLUE,
    ORANGE,
    PURPLE,
    RED,
    Group,
    Page,
    Series,
    Table,
    counted,
    share,
    weak_words,
)  # fmt: skip
from bitloc.report.plan import Plan
from bitloc.report.run_files import STATES, Run

_GROUPS = (
    *map(Group, STATES, (BLUE, ORANGE, PURPLE, RED), ("circle", "circle", "square", "x")),
    Group("wrong", BLACK, "diamond"),
)
_TRACKING, _DEGRADED, _COASTING, _SEARCHING, _WRONG = range(5)
_MOST_STRETCHES = 15


def run_page(run: Run, reference: Given | None = None, topic: str | None = None) -> Page:
    comparison = None if reference is None else compare(run, reference, topic)
    evaluation = comparison.summary() if comparison else None
    steps = np.diff(run.stamps, prepend=run.stamps[0])
    # After the clock jumps back, the timelines carry on.
    seconds = np.cumsum(np.where(steps < 0, np.median(abs(steps)), steps))
    variances, notes, group = np.einsum("nii->ni", run.covariances), _notes(run), run.states.copy()
    series = [
        Series("Uncertainty", "m", 3, np.sqrt(variances[:, :3].sum(axis=1)), "log"),
        Series("Latency", "ms", 2, run.numbers("milliseconds"), "log"),
    ]
    for name, column in (("Fit to the map", "fit"), ("Fit of the best rival", "rival_fit")):
        fits = 100 * run.numbers(column)
        series.append(Series(name, "%", 0, np.where(fits > 0, fits, np.nan)))
    if comparison:
        series[:0] = (
            Series("Error", "m", 3, comparison.distance, "log", RIGHT_M),
            Series("Angle error", "deg", 3, comparison.angle, "log", RIGHT_DEG),
        )
        for scan in np.flatnonzero(_misleading(run, comparison)):
            group[scan], notes[scan] = _WRONG, f"Over {WRONG_M:.0f} m off while {STATES[group[scan]]}. {notes[scan]}"
    wrong = int((group == _WRONG).sum())
    about, (grade, verdict) = run.about, _verdict(run, evaluation, wrong)
    source = f" · drive: {about.drive}" * bool(about.drive) + f" · topic: {about.topic}" * bool(about.topic)
    return Page(
        subject=f"bitloc run: {run.folder.resolve().name}{source}",
        grade=grade,
        verdict=verdict,
        findings=_findings(run, evaluation, wrong, seconds),
        plan=Plan.load(run.folder),
        caption="Hover over a scan to see why it had its state."
        + f" One with no pose is drawn {'at the reference' if comparison else 'beside the last pose'}."
        * (not run.found.all()),
        sample_name="Scan",
        groups=_GROUPS,
        group=group,
        positions=_positions(run, comparison),
        notes=notes,
        along=Series("Time", "s", 2, seconds),
        series=series,
        tables=[_errors(evaluation), _stretches(group, seconds, notes)],
        weak=run.weak,
        covariances=run.covariances[:, :3, :3] if run.found.any() else None,
        reference=comparison.true[:, :3, 3] if comparison else None,
    )


def _misleading(run: Run, comparison: Comparison) -> np.ndarray:
    """A pose that is far off misleads nobody if its state and its covariance said that it might be."""
    off = (run.poses - comparison.true)[:, :3, 3]
    variance_along = np.einsum("ni,nij,nj->n", off, run.covariances[:, :3, :3], off)  # times the distance squared
    declared = (run.states != _TRACKING) & (comparison.distance**4 <= 3**2 * variance_along)
    return (comparison.distance > WRONG_M) & ~declared


def _verdict(run: Run, evaluation: Evaluation | None, wrong: int) -> tuple[str, str]:
    if not run.found.any():
        return "poor", "No scan got a pose."
    if wrong:
        return "poor", f"Do not trust this run: {counted(wrong, 'pose')} went wrong."
    good, whole = (
        (evaluation.right, evaluation.scans) if evaluation else (int((run.states <= _DEGRADED).sum()), len(run))
    )
    outcome = "right" if evaluation else "followed" if run.about.mode == "odometry" else "verified on the map"
    if good == whole:
        weakly = " Some left a direction to the motion model." * bool((run.states == _DEGRADED).any())
        return "good", f"Every scan was {outcome}.{weakly}"
    grade = "good" if good >= 0.95 * whole else "fair" if good >= 0.7 * whole else "poor"
    opening = {"good": "Nearly every scan was", "fair": "Most scans were", "poor": "Too few scans were"}[grade]
    return grade, f"{opening} {outcome}: {good:,} of {whole:,}."


def _findings(run: Run, evaluation: Evaluation | None, wrong: int, seconds: np.ndarray) -> list[str]:
    counts, mode = np.bincount(run.states, minlength=4).tolist(), run.about.mode
    states = ", ".join(
        f"{count:,} {state} ({share(count, len(run))})" for state, count in zip(STATES, counts, strict=True) if count
    )
    how = {"independent": ", each found on its own", "odometry": ", followed with no map"}.get(mode, "")
    lines = [f"{counted(len(run), 'scan')} in {seconds[-1]:,.1f} s{how}: {states}."]
    if evaluation and evaluation.position_m:
        lines.append(
            f"Against the reference, {evaluation.right:,} of {evaluation.scans:,} are right (within {RIGHT_M} m and "
            f"{RIGHT_DEG:.0f}°) and {evaluation.wrong:,} over {WRONG_M:.0f} m off. The median error is "
            f"{_length(evaluation.position_m.median)} and the worst {_length(evaluation.position_m.worst)}."
        )
    if evaluation and evaluation.wrong > wrong:
        lines.append(
            f"Of those far off, {evaluation.wrong - wrong:,} were not tracking, and lay within three deviations."
        )
    if evaluation and evaluation.unpaired:
        lines.append(f"The reference does not cover {counted(evaluation.unpaired, 'scan')}.")
    if mode != "independent" and run.found.any() and (first := int(run.found.argmax())):
        lines.append(f"The first pose came after {counted(first, 'scan')} ({seconds[first]:.1f} s).")
    if mode != "independent" and (losses := int((run.found[:-1] & ~run.found[1:]).sum())):
        lines.append(f"The pose was lost {counted(losses, 'time')}.")
    reasons = Counter(np.array(run.words("reason"), object)[~run.found])
    lines += [f"No pose for {counted(count, 'scan')}: {reason}." for reason, count in reasons.most_common(3)]
    if np.isfinite(latency := run.numbers("milliseconds")).any():
        lines.append(
            f"A scan took {np.nanmedian(latency):.1f} ms (median), and the slowest {np.nanmax(latency):.1f} ms."
        )
    if not evaluation:
        lines.append(
            "These states are bitloc's own judgement. For true errors, run: bitloc report RUN --reference POSES"
        )
    return lines


def _notes(run: Run) -> list[str]:
    against = "the scans before it" if run.about.mode == "odometry" else "the map"
    meanings = (
        f"The scan lies on {against}, which fixes all six directions.",
        "The place is known, but the motion model supplies what the surroundings leave free.",
        f"Not checked against {against}: the scan is blocked, or does not lie there. The pose rides on motion alone.",
        "No pose can be trusted.",
    )
    weak = defaultdict(list)
    for scan, kind, axis in run.weak:
        weak[scan].append(weak_words(kind, axis))
    notes = [
        f"{meanings[state]} {reason[0].upper()}{reason[1:]}." if reason else meanings[state]
        for state, reason in zip(run.states.tolist(), run.words("reason"), strict=True)
    ]
    for scan, words in weak.items():
        notes[scan] += f" Weak: {'; '.join(words)}."
    return notes


def _positions(run: Run, comparison: Comparison | None) -> np.ndarray:
    last_found = np.maximum.accumulate(np.where(run.found, np.arange(len(run)), run.found.argmax()))
    positions = run.poses[last_found, :3, 3]
    if comparison:
        shown = ~run.found & np.isfinite(comparison.true[:, 0, 0])
        positions[shown] = comparison.true[shown, :3, 3]
    return positions


def _errors(evaluation: Evaluation | None) -> Table:
    spreads = (("Position (m)", evaluation.position_m), ("Angle (deg)", evaluation.angle_deg)) if evaluation else ()
    rows = [[name, *(f"{value:.3f}" for value in vars(spread).values())] for name, spread in spreads if spread]
    return Table("Errors", ("", "Mean", "Median", "95%", "Worst"), rows)


def _stretches(group: np.ndarray, seconds: np.ndarray, notes: list[str]) -> Table:
    edges = [0, *(np.flatnonzero(np.diff(group)) + 1).tolist(), len(group)]
    found = [(start, end) for start, end in pairwise(edges) if group[start] != _TRACKING]
    gravest = sorted(found, key=lambda ends: (group[ends[0]] != _WRONG, ends[0] - ends[1]))[:_MOST_STRETCHES]
    rows = [
        (f"{seconds[start]:.1f}", start, end - start, _GROUPS[group[start]].name, notes[(start + end) // 2])
        for start, end in sorted(gravest)
    ]
    title = "Where it was not tracking" + f": the worst {len(rows)} of {len(found):,} stretches" * (
        len(found) > len(rows)
    )
    return Table(title, ("Time (s)", "Scan", "Scans", "State", "Why"), rows)


def _length(metres: float) -> str:
    return f"{100 * metres:.1f} cm" if metres < 1 else f"{metres:,.1f} m"
