"""Quality against size, as a picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

Point = tuple[str, float, float]  # a label, a measure of size, KL divergence
BITS = "bits a weight, outside the embeddings and head"
MARKERS = "osD^vP"


def plot_quality(series: Mapping[str, Sequence[Point]], path: Path, title: str, measure: str = BITS) -> None:
    """The file's suffix picks its type, such as .svg or .png. Labels are plain text."""
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "qx"}):
        figure = Figure(figsize=(8, 5), layout="constrained")
        axes = figure.subplots()
        for index, (name, points) in enumerate(series.items()):
            axes.scatter(
                [p[1] for p in points], [p[2] for p in points], label=name, marker=MARKERS[index % len(MARKERS)]
            )
            # The first series is labelled on the left, since its rivals' points often lie on top of its own.
            offset, align = ((6, -3), "left") if index else ((-6, -3), "right")
            for label, bits, divergence in points:
                axes.annotate(label, (bits, divergence), offset, textcoords="offset points", fontsize=8, ha=align)
        if all(point[2] > 0 for points in series.values() for point in points):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        axes.set(title=title, xlabel=measure, ylabel="KL divergence (nats)")
        axes.grid(alpha=0.25, which="both")
        axes.margins(x=0.12)
        if len(series) > 1:
            axes.legend()
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
