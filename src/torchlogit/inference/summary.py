"""The table of coefficients."""

import math
from statistics import NormalDist
from typing import Any

import polars as pl
import torch
from torch import Tensor

from torchlogit.objective.coordinates import bias_first, feature_part
from torchlogit.runtime.process import require_polars_threads


def coefficient_table(
    names: list[str],
    references: list[str | None],
    outputs: list[Any] | None,
    coefficients: Tensor,
    errors: Tensor | None,
    level: float,
    *,
    intercept: bool = True,
) -> pl.DataFrame:
    """Both tensors are in the shape of theta. With no errors, tests are null."""
    require_polars_threads()
    shown = bias_first if intercept else feature_part
    coef = shown(coefficients).flatten()
    se = torch.full_like(coef, torch.nan) if errors is None else shown(errors).flatten()
    reach = NormalDist().inv_cdf((1 + level) / 2) * se
    columns = {
        "coef": coef,
        "se": se,
        "z": coef / se,
        "p": torch.erfc((coef / se).abs() / math.sqrt(2)),
        "odds_ratio": coef.exp(),
        "low": coef - reach,
        "high": coef + reach,
        "odds_low": (coef - reach).exp(),
        "odds_high": (coef + reach).exp(),
    }
    terms = ["Intercept", *names] if intercept else names
    table = pl.DataFrame(
        {"term": terms * len(coefficients)} | {k: v.numpy() for k, v in columns.items()}
    )
    if outputs is not None:
        table = table.with_columns(
            pl.Series("class", [o for o in outputs for _ in terms], strict=False)
        )
    if any(references):
        against = [None, *references] if intercept else references
        table = table.with_columns(pl.Series("reference", against * len(coefficients), pl.String))
    return table.fill_nan(None) if errors is None else table
