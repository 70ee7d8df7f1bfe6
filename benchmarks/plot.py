"""Draws time against peak memory, a panel for each model."""

from pathlib import Path
from typing import TypedDict


class Results(TypedDict):
    plain_bytes: int
    plain_seconds: float
    points: dict[str, list[tuple[float, float]]]  # by method: peak and time, as ratios to plain


STYLES = {
    "plain": ("plain PyTorch", "k*"),
    "blocks": ("checkpointed blocks", "C1s"),
    "selective": ("selective checkpointing", "C2^"),
    "compile": ("torch.compile", "C3D"),
    "slimgrad": ("slimgrad", "C0o-"),
}


def draw(results: dict[str, Results], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("No plot was drawn: matplotlib is not installed.")
        return
    figure = Figure(figsize=(10, 6), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True, squeeze=False).flatten()
    for panel, (name, result) in zip(panels, results.items(), strict=False):
        points = {"plain": [(1.0, 1.0)], **result["points"]}
        for method, (label, style) in STYLES.items():
            curve = sorted(points[method])
            panel.plot([peak for peak, _ in curve], [time for _, time in curve], style, label=label)
        panel.set(title=name, xlim=(0, 1.2))
        panel.grid(alpha=0.3)
    figure.supxlabel("peak memory / plain's")
    figure.supylabel("time of a step / plain's")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(STYLES))
    figure.savefig(path, dpi=90)
