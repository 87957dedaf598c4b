"""The figures of compare.py and of the study."""

import importlib.util
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from configurator import InputError

Point = tuple[float, float, float, float]  # step, minutes, mean, half-width of the band

_AUTHOR = "bicc-rcc"  # in each file, so that only ours are replaced
_PANELS = {
    "reward": "reward(/.*)?|mixed",
    "evaluation": "eval/.*/pass@1",
    "entropy": "entropy",
    "clip fraction": "clip/.*",
    "Cov(R, δ)": "rcc/cov",
    "length": "length",
    "gradient norm": "grad_norm",
    "KL": "kl",
    "log w": "log_w/.*",
}


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("the plots need a package that is missing: pip install matplotlib")


@contextmanager
def _panels(path: Path, rows: int, columns: int, inches: tuple[float, float] = (4.8, 3.4)) -> Iterator[list[Any]]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):  # a $ in a name stays text
        figure = Figure(figsize=(inches[0] * columns, inches[1] * rows), layout="constrained")
        yield list(figure.subplots(rows, columns, squeeze=False).flat)
        figure.savefig(path, dpi=120, metadata={"Author": _AUTHOR})


def _bands(panel: Any, arms: Mapping[str, Sequence[Point]], metric: str, by_time: bool = False) -> None:
    for arm, points in arms.items():
        steps, minutes, mean, half = np.array(points).reshape(-1, 4).T
        x = minutes if by_time else steps
        (line,) = panel.plot(x, mean, ".-", label=arm)
        panel.fill_between(x, mean - half, mean + half, color=line.get_color(), alpha=0.15, linewidth=0)
    panel.set(xlabel="minutes of training" if by_time else "step", ylabel=metric)


def curves(arms: Mapping[str, Sequence[Point]], metric: str, path: Path) -> None:
    """One metric, against steps and against time."""
    with _panels(path, 1, 2) as panels:
        for panel, by_time in zip(panels, (False, True), strict=True):
            _bands(panel, arms, metric, by_time)
        panels[0].legend()


def courses(metrics: Mapping[str, Mapping[str, Sequence[Point]]], path: Path) -> None:
    """Several metrics against steps."""
    with _panels(path, 1, len(metrics)) as panels:
        for panel, (metric, arms) in zip(panels, metrics.items(), strict=True):
            _bands(panel, arms, metric)
        panels[0].legend()


def differences(rows: Mapping[str, tuple[Sequence[float], float, float]], metric: str, path: Path) -> None:
    """Each row is (the seeds' values, their mean, the half-width of its interval)."""
    with _panels(path, 1, 1, (7, 1 + 0.3 * len(rows))) as (panel,):
        for y, (values, mean, half) in enumerate(rows.values()):
            panel.plot(values, [y] * len(values), ".", color="0.6")
            panel.errorbar(mean, y, xerr=np.nan_to_num(half), fmt="o", color="C0", capsize=3)
        panel.axvline(0, color="black", linewidth=0.8)
        panel.set_yticks(range(len(rows)), list(rows))
        panel.set(xlabel=f"{metric} (mean, 95% interval and seeds)", ylim=(len(rows) - 0.5, -0.5))


def dashboard(rows: list[dict[str, float]], path: Path) -> None:
    keys = sorted({key for row in rows for key in row})
    with _panels(path, 3, 3) as panels:
        for panel, (title, pattern) in zip(panels, _PANELS.items(), strict=True):
            for key in filter(re.compile(pattern).fullmatch, keys):
                logged = [row for row in rows if row.get(key) is not None]
                panel.plot([row["step"] for row in logged], [row[key] for row in logged], ".-", label=key)
            panel.set(title=title if panel.lines else f"{title} (not logged)", xlabel="step")
            if panel.lines:
                panel.legend()
