"""The figures: the panels of one run's metrics, and the curves of several arms. matplotlib is an extra."""

import importlib
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from configurator import InputError

_AUTHOR = "bicc-rcc"
_HEADER_BYTES = 1000  # a PNG's metadata comes before its pixels
_STYLE: Any = {"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}  # a $ in a name stays text

# Each panel's title, and a pattern for the metrics on it. Metrics share a panel only if they share a scale.
PANELS = {
    "Reward": "reward|reward_std",
    "Accuracy in training, and mixed groups": "right|mixed",
    "Evaluation: pass@1": "eval/.*/pass@1",
    "Answer length, in tokens": "length",
    "Truncated answers (cut)": "cut",
    "Entropy, in nats per token": "entropy",
    "Gradient norm": "grad_norm",
    "Drift: the KL of one step": "drift",
    "KL to the reference": "kl",
    "Clipped tokens": "clip/(right|wrong)",
    "BiCC: log w, the context's effect": "log_w/(right|wrong)",
    "BiCC: the context's share": "context/share",
    "RCC: Cov(R, δ)": "rcc/cov|rcc/cov_pooled",
    "RCC: mean δ": "rcc/delta_(right|wrong)",
    "RCC: advantages that changed sign": "rcc/flipped",
}
_SHARES = "right|mixed|cut|eval/.*/pass@1|clip/.*|context/share|rcc/flipped"  # shown in percent
# The trainer's other metrics. Any name that is neither here nor on a panel is the user's, and gets its own panel.
_NOT_DRAWN = (
    "step|lr|loss|skipped|varied|margin|sampler_gap|mixed_after_resampling|context/tokens|rcc/gap"
    "|(time|variance|eval)/.*"
)
_CAPTION = "Each panel is against the step. A bold line over a faint one is its moving average."
_MAX_CUSTOM_PANELS = 18
_COLUMNS = 4
_PANEL_INCHES = (3.9, 2.7)
_TITLE_CHARACTERS = 40
_SPIKE = 10  # times the median gradient norm or drift, which would flatten the rest on a linear axis
_FEW_POINTS = 20  # up to here, each point is marked and none is averaged
_WINDOWS = 25  # a moving average spans a 25th of the curve, and at least five points

Point = tuple[float, float, float, float]  # step, minutes, mean, half-width of the band


def require_extra(submodule: str, needed_by: str) -> None:
    """Name a missing package before the slow work. A submodule is tried, since any folder named wandb/ imports too."""
    try:
        importlib.import_module(submodule)
    except ImportError as error:
        raise InputError(f"{needed_by} needs `pip install {submodule.partition('.')[0]}`: {error}") from None


def require_matplotlib() -> None:
    require_extra("matplotlib.figure", "plotting")


@contextmanager
def panel_grid(path: Path, rows: int, columns: int, inches: tuple[float, float] = (4.8, 3.4)) -> Iterator[list[Any]]:
    """Yield matplotlib's axes row by row, each of this width and height, and then save them as a PNG."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    width, height = inches
    with rc_context(_STYLE):
        figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
        yield list(figure.subplots(rows, columns, squeeze=False).flat)
        figure.savefig(path, format="png", dpi=120, metadata={"Author": _AUTHOR})


def drawn_by_us(path: Path) -> bool:
    with path.open("rb") as file:
        return f"tEXtAuthor\0{_AUTHOR}".encode() in file.read(_HEADER_BYTES)


# One run


def draw_curves(rows: list[dict[str, Any]], path: Path) -> None:
    """`rows` are the lines of metrics.jsonl."""
    panels = _panels_of(rows)
    grid_rows = max(1, math.ceil(len(panels) / _COLUMNS))
    with panel_grid(path, grid_rows, _COLUMNS, _PANEL_INCHES) as grid:
        grid[0].figure.supxlabel(_CAPTION, fontsize="medium")
        for axes, (title, names) in zip(grid, panels.items(), strict=False):
            _draw_panel(axes, title, names, rows)
        for axes in grid[len(panels) :]:
            axes.remove()


def _panels_of(rows: list[dict[str, Any]]) -> dict[str, list[str]]:
    """The title of each panel that has something to show, and the names of its metrics."""
    logged: set[str] = set()
    for row in rows:
        logged.update(name for name, value in row.items() if isinstance(value, int | float))

    panels = {}
    for title, pattern in PANELS.items():
        if names := sorted(name for name in logged if re.fullmatch(pattern, name)):
            panels[title] = names

    known = "|".join([*PANELS.values(), _NOT_DRAWN])
    custom = sorted(name for name in logged if not re.fullmatch(known, name))
    for name in custom[:_MAX_CUSTOM_PANELS]:
        panels[name] = [name]
    return panels


def _draw_panel(axes: Any, title: str, names: list[str], rows: list[dict[str, Any]]) -> None:
    for name in names:
        _plot_metric(axes, rows, name)
    if len(names) > 1 or names[0].startswith("eval/"):
        axes.legend(fontsize="small", framealpha=0.6)
    axes.set_title(textwrap.fill(title, _TITLE_CHARACTERS), fontsize="medium", fontweight="bold", loc="left")
    axes.set_xlim(0, 1.02 * max(1, rows[-1]["step"]))
    axes.locator_params("x", nbins=6, steps=[1, 2, 5, 10], integer=True)
    axes.locator_params("y", nbins=5)

    if re.fullmatch(_SHARES, names[0]):
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, -0.005), min(high, 1.005))
    elif names in (["grad_norm"], ["drift"]):
        values = [row[names[0]] for row in rows if row.get(names[0])]
        if values and max(values) > _SPIKE * np.median(values):
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")


def _plot_metric(axes: Any, rows: list[dict[str, Any]], name: str) -> None:
    logged = [row for row in rows if isinstance(row.get(name), int | float)]
    steps = np.array([row["step"] for row in logged])
    values = np.array([row[name] for row in logged], dtype=float)
    if len(values) <= _FEW_POINTS or name.startswith("eval/"):
        axes.plot(steps, values, marker="o", markersize=3, label=name.removesuffix("/pass@1"))
        return
    (line,) = axes.plot(steps, _moving_average(values), linewidth=1.8, zorder=3, label=name)
    axes.plot(steps, values, color=line.get_color(), alpha=0.25, linewidth=0.8)


def _moving_average(values: np.ndarray) -> np.ndarray:
    """Centred, so that it does not lag. Near the ends it averages the points that exist."""
    reach = max(2, len(values) // (2 * _WINDOWS))
    window = np.ones(2 * reach + 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones_like(values), window, "same")


# Several arms


def curves(arms: Mapping[str, Sequence[Point]], metric: str, path: Path) -> None:
    """One metric, against steps and against time."""
    with panel_grid(path, 1, 2) as (against_steps, against_time):
        draw_bands(against_steps, arms, metric)
        draw_bands(against_time, arms, metric, by_time=True)
        against_steps.legend()


def draw_bands(axes: Any, arms: Mapping[str, Sequence[Point]], metric: str, by_time: bool = False) -> None:
    """Each arm's mean, inside the band of its interval."""
    for arm, points in arms.items():
        steps, minutes, mean, half_width = np.array(points).reshape(-1, 4).T
        x = minutes if by_time else steps
        (line,) = axes.plot(x, mean, ".-", label=arm)
        axes.fill_between(x, mean - half_width, mean + half_width, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel="minutes of training" if by_time else "step", ylabel=metric)
