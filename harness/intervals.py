"""95% intervals: of a mean over seeds, of a score over problems, and of a paired difference."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import NormalDist, fmean, stdev

_CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
_SLICES = 20_000  # of the integral in t_quantile


@cache
def t_quantile(df: int) -> float:
    """The t with P(|T| < t) = 0.95. With t = √df·tan(a), the angle's density is proportional to cos(a)^(df-1)."""
    whole_area = math.sqrt(math.pi) / 2 * math.exp(math.lgamma(df / 2) - math.lgamma((df + 1) / 2))
    remaining = _CONFIDENCE * whole_area
    step = math.pi / 2 / _SLICES
    angle = 0.0
    while True:
        area = math.cos(angle + step / 2) ** (df - 1) * step
        if area >= remaining:
            return math.sqrt(df) * math.tan(angle + step * remaining / area)
        remaining -= area
        angle += step


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% Student interval (NaN for one value)."""
    count = len(values)
    if count < 2:
        return fmean(values), math.nan
    return fmean(values), t_quantile(count - 1) * stdev(values) / math.sqrt(count)


def format_interval(values: Sequence[float], scale: float = 100, form: str = ".1f") -> str:
    """Such as "50.0 ± 2.4". One value has no interval, and no values give an empty cell."""
    if not values:
        return ""
    mean, half_width = interval([scale * value for value in values])
    if math.isnan(half_width):
        return format(mean, form)
    return f"{mean:{form}} ± {half_width:{form.lstrip('+')}}"


def paired(values: Mapping[str, Mapping[int, float]], weights: Mapping[str, int]) -> list[float]:
    """The weighted sum of these arms, for each seed that all of them have. `values` is by arm and then by seed."""
    seeds_of_each_arm = [set(values.get(arm, ())) for arm in weights]
    sums = []
    for seed in sorted(set.intersection(*seeds_of_each_arm)):
        sums.append(sum(weight * values[arm][seed] for arm, weight in weights.items()))
    return sums


def wilson_interval(p: float, n: int) -> tuple[float, float]:
    """The 95% interval of a proportion p that was measured in n independent trials."""
    centre = p + _Z**2 / (2 * n)
    spread = _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2))
    scale = 1 + _Z**2 / n
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def paired_difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """The mean of second - first, and the half-width of its 95% interval (NaN for one problem).

    Each value is one problem's share of right answers. Student's interval alone is far too narrow where few problems
    differ, and has no width where none does. So the sum of squares gets two more terms, whose sizes were chosen by
    simulation: 1.5 changes like those that were seen, and 40/n whole gains or losses, which a small set easily misses.
    """
    differences = [b - a for a, b in zip(first, second, strict=True)]
    n = len(differences)
    mean = fmean(differences)
    if n < 2:
        return mean, math.nan
    changes = [d**2 for d in differences if d]
    typical_change = fmean(changes) if changes else 1.0
    squares = sum((d - mean) ** 2 for d in differences) + 1.5 * typical_change + 40 / n
    return mean, t_quantile(n - 1) * math.sqrt(squares / (n - 1) / n)
