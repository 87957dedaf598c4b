"""The figures of compare.py."""

import importlib.util
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

_PANELS = {
    "reward": "reward|mixed",
    "evaluation": "eval/.*/pass@1",
    "entropy": "entropy",
    "clip fraction": "clip/.*",
    "Cov(R, δ)": "rcc/cov",
    "length": "length",
}


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("the plots need a package that is missing: pip install matplotlib")


@contextmanager
def _panels(path: Path, rows: int, columns: int) -> Iterator[list[Any]]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):  # a $ in a name stays text
        figure = Figure(figsize=(4.8 * columns, 3.4 * rows), layout="constrained")
        yield list(figure.subplots(rows, columns, squeeze=False).flat)
        figure.savefig(path, dpi=120)


def curves(arms: Mapping[str, Sequence[tuple[float, float, float, float]]], metric: str, path: Path) -> None:
    """Each arm's points are (step, minutes, mean, half-width of the band)."""
    with _panels(path, 1, 2) as panels:
        for arm, points in arms.items():
            *times, mean, half = np.array(points).T
            for panel, x, label in zip(panels, times, ("step", "minutes of training"), strict=True):
                (line,) = panel.plot(x, mean, ".-", label=arm)
                panel.fill_between(x, mean - half, mean + half, color=line.get_color(), alpha=0.15, linewidth=0)
                panel.set(xlabel=label, ylabel=metric)
        panels[0].legend()


def dashboard(rows: list[dict[str, float]], path: Path) -> None:
    keys = sorted({key for row in rows for key in row})
    with _panels(path, 2, 3) as panels:
        for panel, (title, pattern) in zip(panels, _PANELS.items(), strict=True):
            for key in filter(re.compile(pattern).fullmatch, keys):
                logged = [row for row in rows if row.get(key) is not None]
                panel.plot([row["step"] for row in logged], [row[key] for row in logged], ".-", label=key)
            panel.set(title=title if panel.lines else f"{title} (not logged)", xlabel="step")
            if panel.lines:
                panel.legend()
