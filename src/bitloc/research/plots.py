"""The diagnostics as one HTML file that works offline."""

from pathlib import Path

import numpy as np
from plotly.subplots import make_subplots

_PANELS = (
    ("Gradient mismatch, in BiLoc's training", "step", ""),
    ("Cosine between the task's and the auxiliary gradient", "step", ""),
    ("Knowledge points", "share of the encoder's depth", "input cells of 256"),
    ("What a linear read-out knows of the position", "share of the encoder's depth", "bits"),
)
_COLOURS = {"diffloc": "#555555", "bhvit": "#e69f00", "biloc": "#0072b2"}


def write_diagnostics(path: Path, found: dict[str, dict[str, list[float]]]) -> None:
    figure, biloc = make_subplots(2, 2, subplot_titles=[title for title, _, _ in _PANELS]), found["biloc"]
    for key, name, column in (
        ("mismatch_base", "K without the objective", 1),
        ("mismatch", "K with it", 1),
        ("cosine", "cos(G, Φ)", 2),
    ):
        figure.add_scatter(x=biloc["step"], y=biloc[key], name=name, row=1, col=column)
    for name, curves in found.items():
        for column, key in enumerate(("knowledge_points", "position_bits"), 1):
            figure.add_scatter(
                x=np.linspace(0, 1, len(curves[key])), y=curves[key], name=name, legendgroup=name,
                showlegend=column == 1, line_color=_COLOURS[name], row=2, col=column,
            )  # fmt: skip
    for number, (_, across, up) in enumerate(_PANELS):
        figure.update_xaxes(title=across, row=1 + number // 2, col=1 + number % 2)
        figure.update_yaxes(title=up, row=1 + number // 2, col=1 + number % 2)
    figure.update_layout(title="BiLoc's diagnostics", template="plotly_white").write_html(path)
