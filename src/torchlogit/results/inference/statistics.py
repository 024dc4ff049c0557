"""Likelihood statistics of a maximum-likelihood fit, as R's `glm` defines them."""

import math
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Model:
    log_likelihood: float  # minus the summed log loss
    parameters: int


@dataclass(frozen=True)
class Saturated:
    """The parts of the likelihood that no model can change."""

    observations: float
    saturated: float = 0.0  # the log-likelihood of predicting every label exactly
    arrangements: float = 0.0  # the log of the number of orders that the successes could come in

    @classmethod
    def of(cls, targets: np.ndarray, weights: np.ndarray, trials: np.ndarray | None) -> "Saturated":
        """`weights` include the trials."""
        if targets.dtype.kind != "f":
            return cls(float(weights.sum()))
        shares = targets if targets.ndim > 1 else np.stack([1 - targets, targets], 1)
        p = torch.from_numpy(shares)
        saturated = float(weights @ p.xlogy(p).sum(1).numpy())
        if trials is None:
            return cls(float(weights.sum()), saturated)
        n = torch.from_numpy(trials)
        ways = (n + 1).lgamma() - (p * n[:, None] + 1).lgamma().sum(1)
        repeats = weights / trials
        return cls(float(repeats.sum()), saturated, float(repeats @ ways.numpy()))


def fit_statistics(fitted: Model, null: Model, outcomes: Saturated) -> dict[str, float]:
    log_likelihood = fitted.log_likelihood + outcomes.arrangements
    null_log_likelihood = null.log_likelihood + outcomes.arrangements
    return {
        "observations": outcomes.observations,
        "parameters": fitted.parameters,
        "log_likelihood": log_likelihood,
        "null_log_likelihood": null_log_likelihood,
        "deviance": 2 * (outcomes.saturated - fitted.log_likelihood),
        "aic": 2 * fitted.parameters - 2 * log_likelihood,
        "bic": math.log(outcomes.observations) * fitted.parameters - 2 * log_likelihood,
        "mcfadden_r2": 1 - log_likelihood / null_log_likelihood,
    }


def likelihood_ratio_test(larger: Model, smaller: Model) -> dict[str, float]:
    """Wilks's test of nested models. Empty if the larger has no more parameters."""
    freedom = larger.parameters - smaller.parameters
    if not freedom:
        return {}
    ratio = max(0.0, 2 * (larger.log_likelihood - smaller.log_likelihood))
    return {"lr_statistic": ratio, "lr_df": freedom, "lr_p": chi_squared_tail(ratio, freedom)}


def chi_squared_tail(statistic: float, freedom: int) -> float:
    halves = torch.tensor([freedom / 2, statistic / 2], dtype=torch.float64, device="cpu")
    return float(torch.special.gammaincc(*halves))
