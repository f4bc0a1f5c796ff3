"""What a report shows, and putting that into one file. `page.js` draws it."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from html import escape
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import gzip_ng

from bitloc.io.drafts import check_replaceable, drafted
from bitloc.report.plan import Plan

FILE = "report.html"
MARK = '<meta name="generator" content="bitloc">'
# Okabe and Ito's colours, which most eyes can tell apart.
BLUE, ORANGE, PURPLE, RED, BLACK = "#0072b2", "#e69f00", "#cc79a7", "#d53e00", "#000000"


class Group(NamedTuple):
    """How some samples are drawn. A later group covers an earlier one."""

    name: str
    colour: str
    symbol: str = "circle"


class Series(NamedTuple):
    """A number for each sample, shown on hovering. One with a scale, "linear" or "log", also gets a timeline."""

    name: str
    unit: str
    digits: int
    values: np.ndarray
    scale: str = ""
    limit: float | None = None


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True, eq=False)
class Page:
    """All text is plain. Positions are (N, 3) in the map's frame, and NaN for a sample that has none."""

    subject: str
    grade: str
    """"good", "fair" or "poor"."""
    verdict: str
    findings: list[str]
    plan: Plan | None
    caption: str
    sample_name: str
    groups: Sequence[Group]
    group: np.ndarray
    positions: np.ndarray
    notes: Sequence[str]
    """Why each sample is in its group."""
    along: Series
    """What the timelines run along."""
    series: list[Series]
    tables: list[Table]
    weak: Sequence[tuple[int, str, Sequence[float]]]
    """For each weak direction: its sample, kind and axis."""
    covariances: np.ndarray | None = None
    """(N, 3, 3) of the positions."""
    reference: np.ndarray | None = None
    twins: np.ndarray | None = None
    """Positions that the samples could be taken for."""
    circles: list[tuple[Sequence[float], float]] = field(default_factory=list)
    """Centres and radii of weak spots."""


def save(page: Page, path: Path) -> None:
    check_replaceable(path, ".html", MARK)
    here = files(__package__)
    html = Template(here.joinpath("page.html").read_text("utf-8")).substitute(
        mark=MARK,
        subject=escape(page.subject),
        grade=page.grade,
        verdict=escape(page.verdict),
        findings="".join(f"<li>{escape(line)}</li>" for line in page.findings),
        caption=escape(page.caption),
        tables="".join(_table(table) for table in page.tables if table.rows),
        data=json.dumps(_data(page), allow_nan=False).replace("<", "\\u003c"),  # so that no text can end the script
        plotly=_plotly_script(),
        script=here.joinpath("page.js").read_text("utf-8"),
    )
    with drafted(path) as draft:
        draft.write_text(html, "utf-8", "replace")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(part: float, whole: float) -> str:
    """Never rounded to all or to none."""
    value = part / whole
    return f"{value:.0%}" if value in (0, 1) or 0.01 <= value <= 0.99 else "over 99%" if value > 0.5 else "under 1%"


def weak_words(kind: str, axis: Sequence[float]) -> str:
    way = "sliding along" if kind == "translation" else "turning about"
    return "{} ({:.1f}, {:.1f}, {:.1f})".format(way, *(round(value, 1) + 0.0 for value in axis))


@cache
def _plotly_script() -> str:
    """The file that `plotly.offline.get_plotlyjs` reads. Importing that would bring in notebook tools with it.

    Uncompressed, it would outweigh a small site.
    """
    script = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js"))).read_bytes()
    return base64.b64encode(gzip_ng.compress(script, 3, mtime=0)).decode()


def _table(table: Table) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = row(table.header, "th") + "".join(row(cells, "td") for cells in table.rows)
    return f"<h2>{escape(table.title)}</h2><table>{body}</table>"


def _data(page: Page) -> dict[str, Any]:
    axes = list(page.plan.axes if page.plan else (0, 1))

    def flat(positions: np.ndarray | None) -> list | None:
        return None if positions is None else [_packed(positions[:, axis], "f8") for axis in axes]

    def series(given: Series, dtype: str = "f4") -> dict[str, Any]:
        return given._asdict() | {"values": _packed(given.values, dtype)}

    notes = {note: number for number, note in enumerate(dict.fromkeys(page.notes))}
    shifts = np.array([axis if kind == "translation" else (0, 0, 0) for _, kind, axis in page.weak]).reshape(-1, 3)
    spread = None if page.covariances is None else page.covariances[:, axes][:, :, axes].reshape(-1, 4)[:, [0, 1, 3]]
    return {
        "plan": page.plan and {"png": base64.b64encode(page.plan.png).decode(), "corners": page.plan.corners.tolist()},
        "axes": ["xyz"[axis] for axis in axes],
        "sampleName": page.sample_name,
        "groups": [group._asdict() for group in page.groups],
        "group": _packed(page.group, "u1"),
        "positions": flat(page.positions),
        "reference": flat(page.reference),
        "twins": flat(page.twins),
        "notes": list(notes),
        "note": _packed([notes[note] for note in page.notes], "u4"),
        "along": series(page.along, "f8"),
        "series": [series(each) for each in page.series if np.isfinite(each.values).any()],
        "weak": {"sample": _packed([each[0] for each in page.weak], "u4"), "shift": _packed(shifts[:, axes], "f4")},
        "spread": None if spread is None else _packed(spread, "f4"),
        "circles": [[centre[axes[0]], centre[axes[1]], radius] for centre, radius in page.circles],
    }


def _packed(values: Any, dtype: str) -> dict[str, str]:
    """A browser unpacks these many times faster than it parses numbers."""
    return {"dtype": dtype, "base64": base64.b64encode(np.asarray(values, "<" + dtype).tobytes()).decode()}
