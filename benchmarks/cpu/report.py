"""The table of results, and its plot."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

HEADER = "| Work | qx | Beside | Its figure | Ratio | Target | Met |\n|---|--:|---|--:|--:|--:|---|"


class Row(NamedTuple):
    work: str
    ours: float
    theirs: float
    unit: str
    peer: str
    target: float  # of ours / theirs
    lower_is_better: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def met(self) -> bool:
        return self.ratio <= self.target if self.lower_is_better else self.ratio >= self.target

    def __str__(self) -> str:
        ours, theirs = (f"{value:,.{1 if value < 100 else 0}f} {self.unit}" for value in (self.ours, self.theirs))
        target = f"{'≤' if self.lower_is_better else '≥'} {self.target:g}"
        cells = self.work, ours, self.peer, theirs, f"{self.ratio:.2f}", target, "yes" if self.met else "no"
        return f"| {' | '.join(cells)} |"


def plot(rows: list[Row], path: Path) -> None:
    """The rates of whole models, as ratios to another runtime's."""
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row.unit == "tok/s" and row.peer in ("llama.cpp", "gptqmodel")]
    figure = Figure(figsize=(7, 1 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.work} / {row.peer}" for row in rows]
    axes.bar_label(axes.barh(labels, [row.ratio for row in rows]), fmt="%.2f", padding=3)
    axes.scatter([row.target for row in rows], labels, color="black", marker="|", s=120, label="target")
    axes.set(xlabel="tokens a second, qx / peer")
    axes.margins(x=0.1, y=0.02)
    axes.legend()
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
