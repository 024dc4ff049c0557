"""The table of coefficients."""

import math
from statistics import NormalDist
from typing import Any

import polars as pl
import torch
from torch import Tensor

from torchlogit.runtime.process import require_polars_threads


def coefficient_table(
    terms: list[str],
    references: list[str | None],
    outputs: list[Any] | None,
    coefficients: Tensor,
    errors: Tensor | None,
    level: float,
    freedom: float | None = None,
) -> pl.DataFrame:
    """Both tensors have a column for each term. With no errors, tests are null.

    They use Student's t with `freedom` degrees if that is given, and else the normal distribution.
    """
    require_polars_threads()
    coef = coefficients.flatten()
    se = torch.full_like(coef, torch.nan) if errors is None else errors.flatten()
    p, critical = tails(coef / se, level, freedom)
    reach = critical * se
    columns = {
        "coef": coef,
        "se": se,
        "z": coef / se,
        "p": p,
        "odds_ratio": coef.exp(),
        "low": coef - reach,
        "high": coef + reach,
        "odds_low": (coef - reach).exp(),
        "odds_high": (coef + reach).exp(),
    }
    table = pl.DataFrame(
        {"term": terms * len(coefficients)} | {k: v.numpy() for k, v in columns.items()}
    )
    if outputs is not None:
        table = table.with_columns(
            pl.Series("class", [o for o in outputs for _ in terms], strict=False)
        )
    if any(references):
        table = table.with_columns(
            pl.Series("reference", references * len(coefficients), pl.String)
        )
    return table.fill_nan(None) if errors is None else table


def tails(z: Tensor, level: float, freedom: float | None) -> tuple[Tensor, float]:
    """The two-sided p-values, and how many standard errors an interval reaches."""
    if freedom is None:
        return torch.erfc(z.abs() / math.sqrt(2)), NormalDist().inv_cdf((1 + level) / 2)
    from scipy import special

    p = 2 * special.stdtr(freedom, -z.abs().numpy())
    return torch.from_numpy(p), float(special.stdtrit(freedom, (1 + level) / 2))
