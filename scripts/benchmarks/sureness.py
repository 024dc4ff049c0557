"""The posterior, influence and leave-one-out, on real embeddings and tables."""

import math
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from scipy.stats import spearmanr
from sklearn.model_selection import train_test_split

import torchlogit
from benchmarks import real_data
from benchmarks.formulas import TABLES
from benchmarks.timing import Result, best_time
from torchlogit.results.inference import curvature

_NEW_ROWS = 2000


def influence() -> Result:
    """The peer is the fit itself, so a ratio of 0.5 is twice its time."""
    data = real_data.workload("meanings")
    fit = partial(torchlogit.fit, data.x, data.y, weight_decay=data.weight_decay, standardize=False)
    theirs, fitted = best_time(fit)
    ours = best_time(partial(fitted.influence, data.x, data.y))[0]
    return Result(
        f"every row of `meanings`, {len(fitted.classes)} classes", ours, "the fit", theirs
    )


def posterior(classes: int) -> Result:
    """Of `meanings` with its rarer classes merged. Our time is what the posterior adds to a fit."""
    data = real_data.workload("meanings")
    ranks = np.argsort(np.argsort(-np.bincount(data.y)))
    x, y = torch.from_numpy(data.x), torch.from_numpy(ranks[data.y].clip(max=classes - 1))
    (new, x), y = x.tensor_split([_NEW_ROWS]), y[_NEW_ROWS:]
    fit = partial(torchlogit.fit, x, y, weight_decay=data.weight_decay, standardize=False)
    alone = best_time(fit)[0]
    both, fitted = best_time(lambda: ((kept := fit(posterior=True)).predict_interval(new), kept)[1])
    work = f"{len(y):,} x {x.shape[1]}, {classes} classes, {fitted.posterior.form}"
    return Result(work, both - alone, "laplace-torch", _by_laplace(fitted, x, y, new))


def _by_laplace(
    fitted: torchlogit.Classifier, x: torch.Tensor, y: torch.Tensor, new: torch.Tensor
) -> float:
    """Return the seconds of its default last-layer form, which is Kronecker factors."""
    try:
        from laplace import Laplace
    except ImportError:
        return math.nan
    layer = torch.nn.Linear(x.shape[1], len(fitted.classes)).requires_grad_(requires_grad=False)
    layer.weight.zero_()[-len(fitted.weight) :] = fitted.weight
    layer.bias.zero_()[-len(fitted.bias) :] = fitted.bias
    network = torch.nn.Sequential(torch.nn.Flatten(), layer).requires_grad_()
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 2048)

    def work() -> list[torch.Tensor]:
        peer = Laplace(network, "classification", prior_precision=fitted.weight_decay * len(y))
        peer.fit(batches)
        return [peer(rows) for rows in new.split(100)]

    return best_time(work)[0]


def loo() -> str:
    """Five folds' time over that of `folds="loo"`, and the change in loss on a held-out third."""
    lines = ["", "| table | L2: speed | loss | lasso: speed | loss |", "| --- " * 5 + "|"]
    for name, columns in list(TABLES.items())[:12]:
        table = real_data.r_table(name)
        y, x = pd.factorize(table[columns[0]], sort=True)[0], table.drop(columns=columns)
        x, new, y, new_y = train_test_split(x, y, test_size=1 / 3, random_state=0, stratify=y)
        cells = [f"`{name}`"]
        for penalty in ("weight_decay", "l1"):
            fit = partial(torchlogit.fit, x, y, **{penalty: "auto"})
            (slow, five), (fast, one) = (best_time(partial(fit, folds=n), 3) for n in (5, "loo"))
            change = one.evaluate(new, new_y)["log_loss"] / five.evaluate(new, new_y)["log_loss"]
            cells += [f"{slow / fast:.1f}", f"{change - 1:+.1%}"]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def forms() -> str:
    """Compare the cheaper forms with the whole Hessian, on six common classes of `meanings`."""
    data = real_data.workload("meanings")
    kept = np.isin(data.y, np.argsort(-np.bincount(data.y))[:6])
    x, y, found = data.x[kept], data.y[kept], {}
    for form in ("whole", "blocks", "diagonal"):
        with patch.object(curvature, "form_for", return_value=form):
            fitted = torchlogit.fit(x[_NEW_ROWS:], y[_NEW_ROWS:], posterior=True)
            low, high = fitted.predict_interval(x[:_NEW_ROWS])["low", "high"]
            found[form] = {
                "information": fitted.uncertainty(x[:_NEW_ROWS])["information"],
                "an interval's width": high - low,
                "loo_loss": fitted.influence(x[_NEW_ROWS:], y[_NEW_ROWS:])["loo_loss"],
            }
    whole = found.pop("whole")
    return "".join(
        f"\n{form}, {name}: rank correlation {spearmanr(values, whole[name]).statistic:.3f}, "
        f"{values.mean() / whole[name].mean():.2f} times the mean"
        for form, each in found.items()
        for name, values in each.items()
    )


#: By name: the timing, and the ratio aimed for.
ALL: dict[str, tuple[Callable[[], Result], float]] = {
    "influence_meanings": (influence, 0.5),
    **{f"posterior_{classes}": (partial(posterior, classes), 5) for classes in (2, 10, 45)},
}
