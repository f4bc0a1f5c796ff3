"""The report of a site: its self-check, and where a robot will have trouble."""

import math

import numpy as np

from bitloc.report.html.page import BLUE, ORANGE, RED, Group, Page, Series, Table, counted, share, weak_words
from bitloc.report.outlook import CLOSE_TWIN, Outlook, outlook
from bitloc.report.plan import Plan
from bitloc.site.site import Site

_GROUPS = (Group("distinct", BLUE), Group("ambiguous", RED, "diamond"), Group("degenerate", ORANGE, "square"))
_DISTINCT, _AMBIGUOUS, _DEGENERATE = range(3)


def site_page(site: Site, name: str) -> Page:
    seen, check = outlook(site), site.check
    group = np.where([bool(weak) for weak in seen.weak], _DEGENERATE, np.where(seen.ambiguous, _AMBIGUOUS, _DISTINCT))
    counts = np.bincount(group, minlength=3).tolist()
    grade, verdict = _verdict(site, counts)
    spots = [
        (
            ", ".join(f"{v:.1f}" for v in spot.position),
            f"{spot.radius:.0f}",
            f"{spot.missed} of {spot.views}",
            spot.reason,
        )
        for spot in check.weak_spots
    ]
    steps = np.linalg.norm(np.diff(seen.positions, axis=0, prepend=seen.positions[:1]), axis=1)
    along = (
        Series("Along the route", "m", 0, np.cumsum(steps))
        if check.scans
        else Series("View", "", 0, np.arange(len(group)))
    )
    return Page(
        subject=f"bitloc site: {name}",
        grade=grade,
        verdict=verdict,
        findings=_findings(site, counts),
        plan=Plan.of_site(site),
        caption="Each point is a view from the map. Hover over one to see what a robot will meet there.",
        sample_name="View",
        groups=_GROUPS,
        group=group,
        positions=seen.positions,
        notes=[_note(seen, view) for view in range(len(group))],
        along=along,
        series=[Series("Look-alike's fit", "%", 0, 100 * seen.twin_fits, "linear", 100 * CLOSE_TWIN)],
        tables=[Table("Missed in the self-check", ("Position", "Within (m)", "Missed", "Why"), spots)],
        weak=[(view, each.kind, each.axis.tolist()) for view, weak in enumerate(seen.weak) for each in weak],
        twins=np.where((group == _AMBIGUOUS)[:, None], seen.twins, np.nan) if counts[_AMBIGUOUS] else None,
        circles=[(spot.position, spot.radius) for spot in check.weak_spots],
    )


def _verdict(site: Site, counts: list[int]) -> tuple[str, str]:
    grade, hard, views = site.check.grade, counts[_AMBIGUOUS] + counts[_DEGENERATE], sum(counts)
    hint = ", given a hint" if site.finder.needs_hint else ""
    if grade == "unsafe":
        return "poor", "Do not use this site yet: its self-check gave a wrong pose."
    if grade == "poor":
        return "poor", f"A robot will often fail to find itself here from one scan{hint}."
    if grade == "fair" or hard > 0.05 * views:
        return "fair", f"A robot can find itself in {'most' if 2 * hard < views else 'parts'} of this site{hint}."
    where = "along the mapped route" if site.check.scans else "on the map's floors"
    return "good", f"A robot can find itself {'nearly ' * bool(hard)}anywhere {where}{hint}."


def _findings(site: Site, counts: list[int]) -> list[str]:
    check, views = site.check, sum(counts)
    lines = [
        f"{name}: {tally.right:,} of {tally.views:,} right, {tally.wrong:,} wrong."
        for name, tally in (
            ("Self-check on held-out scans", check.scans),
            ("Self-check on rendered views", check.rendered),
        )
        if tally
    ]
    if check.grade == "unsafe":
        lines.append("A wrong pose most often means that the map has one place in two positions. Check its poses.")
    if counts[_AMBIGUOUS]:
        lines.append(
            f"Ambiguous: {share(counts[_AMBIGUOUS], views)} of {counted(views, 'view')} have a close look-alike. "
            "A robot tracks through those places, but one that starts there may have to drive on, or be given a pose."
        )
    if counts[_DEGENERATE]:
        lines.append(
            f"Degenerate: {share(counts[_DEGENERATE], views)} of {counted(views, 'view')} leave a direction free. "
            "Tracking will be degraded there, so add wheel odometry. A robot that starts there needs an initial pose."
        )
    if counts[_DISTINCT] == views:
        lines.append(f"None of {counted(views, 'view')} has a close look-alike or leaves a direction free.")
    if site.finder.needs_hint:
        lines.append("This is a map-only site: it needs an initial pose or a GNSS hint at every start.")
    return [*lines, str(site.sensor), "This is the place as it was mapped. Later changes cannot be foreseen."]


def _note(seen: Outlook, view: int) -> str:
    if weak := seen.weak[view]:
        return f"The surroundings leave free: {'; '.join(weak_words(each.kind, each.axis.tolist()) for each in weak)}."
    if not seen.ambiguous[view]:
        return "All six directions are fixed, and no other place looks much like this one."
    twin, away = seen.twins[view], math.dist(seen.twins[view], seen.positions[view])
    where = "here at another heading" if away < 1 else "{:.0f} m away, at ({:.1f}, {:.1f}, {:.1f})".format(away, *twin)
    return f"A scan from here also fits well {where}. Change since mapping can make the two hard to tell apart."
