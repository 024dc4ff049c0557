"""The table of coefficients."""

import math
from statistics import NormalDist
from typing import Any

import polars as pl
import torch
from torch import Tensor

from torchlogit.runtime.process import require_polars_threads

_ODDS = {"odds_ratio": "coef", "odds_low": "low", "odds_high": "high"}
_ORDER = ("term", "coef", "se", "z", "p", "odds_ratio", "low", "high", "odds_low", "odds_high")


def wald_columns(
    coef: Tensor, se: Tensor, level: float, freedom: float | None
) -> dict[str, Tensor]:
    """Return the tests and intervals, by Student's t if it has `freedom`, or else the normal."""
    p, critical = tails(coef / se, level, freedom)
    return {
        "coef": coef,
        "se": se,
        "z": coef / se,
        "p": p,
        "low": coef - critical * se,
        "high": coef + critical * se,
    }


def coefficient_table(
    terms: list[str],
    references: list[str | None],
    outputs: list[Any] | None,
    columns: dict[str, Tensor],
    has_odds: Tensor,
) -> pl.DataFrame:
    """Each of the `wald_columns` is (outputs, terms). Terms with no odds of their own get null."""
    require_polars_threads()
    lines = len(columns["coef"])
    table = pl.DataFrame(
        {"term": terms * lines} | {k: v.flatten().numpy() for k, v in columns.items()}
    )
    kept = pl.Series(has_odds.repeat(lines).numpy())
    odds = {name: pl.when(kept).then(pl.col(of).exp()) for name, of in _ODDS.items()}
    table = table.with_columns(**odds).select(_ORDER)
    if outputs is not None:
        table = table.with_columns(
            pl.Series("class", [o for o in outputs for _ in terms], strict=False)
        )
    if any(references):
        table = table.with_columns(pl.Series("reference", references * lines, pl.String))
    return table


def tails(z: Tensor, level: float, freedom: float | None) -> tuple[Tensor, float]:
    """The two-sided p-values, and how many standard errors an interval reaches."""
    if freedom is None:
        return torch.erfc(z.abs() / math.sqrt(2)), NormalDist().inv_cdf((1 + level) / 2)
    from scipy import special

    p = 2 * special.stdtr(freedom, -z.abs().numpy())
    return torch.from_numpy(p), float(special.stdtrit(freedom, (1 + level) / 2))
