"""The table of coefficients."""

import math
from statistics import NormalDist
from typing import Any

import polars as pl
import torch
from torch import Tensor


def coefficient_table(
    names: list[str],
    outputs: list[Any] | None,
    coefficients: Tensor,
    errors: Tensor | None,
    level: float,
) -> pl.DataFrame:
    """Both tensors are (outputs, features + 1), bias last. With no errors, tests are null."""
    coef = coefficients.roll(1, 1).flatten()
    se = torch.full_like(coef, torch.nan) if errors is None else errors.roll(1, 1).flatten()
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
    terms = ["Intercept", *names]
    table = pl.DataFrame(
        {"term": terms * len(coefficients)} | {k: v.numpy() for k, v in columns.items()}
    )
    if outputs is not None:
        table = table.with_columns(
            pl.Series("class", [o for o in outputs for _ in terms], strict=False)
        )
    return table.fill_nan(None) if errors is None else table
