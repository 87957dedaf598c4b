"""From each problem's gradients to cosines with the true gradient, and their bootstrap intervals.

Noise lengthens a vector, and so shortens every cosine with it. The lengths here are therefore taken between
independent samples, whose noise cancels. Shapes: n problems, k independent samples of each, W numbers a gradient.
"""

from typing import Any

import torch
from torch import Tensor

_DRAWS = 2000


def _resamples(n: int) -> Tensor:
    """How often each problem counts, (1 + draws, n). The first row is the sample itself."""
    picks = torch.randint(n, (_DRAWS, n), generator=torch.Generator().manual_seed(0))
    return torch.cat([torch.ones(1, n), torch.nn.functional.one_hot(picks, n).sum(1)]).double()


def _of_means(products: Tensor, counts: Tensor) -> Tensor:
    """⟨mean x, mean y⟩ from all ⟨x_p, y_q⟩, (n, n). Two copies of a problem in a resample are not paired up."""
    n, own = len(products), products.diagonal()
    others = (((counts @ products) * counts).sum(1) - counts.square() @ own) / (n * n - counts.square().sum(1))
    return (counts @ own / n + (n - 1) * others) / n


def _across(x: Tensor) -> Tensor:
    """(n, k, W) -> an unbiased estimate of ⟨E x_p, E x_q⟩, (n, n)."""
    k, mean = x.shape[1], x.mean(1)
    same = x.square().sum((1, 2)) / k**2  # each sample's product with itself, which holds its noise
    products = mean @ mean.T
    return products.diagonal_scatter((products.diagonal() - same) * k / (k - 1))


def _with_interval(values: Tensor) -> list[Any]:
    """The estimate, and the ends of its 95% percentile interval. None where noise leaves a squared length below 0."""
    if values[0].isnan() or values.isnan().double().mean() > 0.025:
        return [None] * 3
    return [
        round(x, 4) for x in (values[0].item(), *values[1:].nanquantile(values.new_tensor([0.025, 0.975])).tolist())
    ]


def _cosines(truth: Tensor, arms: dict[str, Tensor], step: int) -> dict[str, Any]:
    """`truth` is (n, 2, W), and an arm's groups are (n, k, W). A step has `step` groups, on problems drawn at random.

    "mean" is the cosine of an arm's expected gradient. "step" is E⟨g, t⟩ / √(E‖g‖²·‖t‖²), for one step's gradient g.
    Differences are from the first arm, within each resample.
    """
    truth, counts = truth.double(), _resamples(len(truth))
    true_square, (a, b) = _of_means(_across(truth), counts), truth.unbind(1)
    halves = _of_means(a @ b.T, counts) / (_of_means(a @ a.T, counts) * _of_means(b @ b.T, counts)).sqrt()
    found = {}
    for name, x in ((name, x.double()) for name, x in arms.items()):
        along, square = _of_means(x.mean(1) @ truth.mean(1).T, counts), _of_means(_across(x), counts)
        noise = counts @ x.square().sum(2).mean(1) / len(x) - square  # of one group
        found[name] = {"mean": square, "step": square + noise / step}
        found[name] = {kind: along / (length * true_square).sqrt() for kind, length in found[name].items()}
    first = next(iter(found.values()))
    rows = {
        name: {kind: _with_interval(x) for kind, x in kinds.items()}
        | {f"{kind}_difference": _with_interval(x - first[kind]) for kind, x in kinds.items()}
        for name, kinds in found.items()
    }
    return {"halves": _with_interval(halves), "arms": rows}


def _shown(figure: list[Any], form: str = ".2f") -> str:
    return "undetermined" if None in figure else "{:{form}} ({:{form}} to {:{form}})".format(*figure, form=form)
