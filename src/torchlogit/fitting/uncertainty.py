"""Deciding whether a fit gets standard errors, and collecting them or the reason why not."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from torchlogit.core.matrix.rows import Rows
from torchlogit.core.objective.coordinates import bias_first
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.outcomes import WHICH_WEIGHTS
from torchlogit.data.labels.units import FEW_UNITS, count_units
from torchlogit.errors import count, listing
from torchlogit.fitting.training.job import Prepared
from torchlogit.options.groups import Options
from torchlogit.results.inference import statistics
from torchlogit.results.inference.covariance import (
    SampleDesign,
    covariances,
    estimated,
    without_error,
)
from torchlogit.results.metrics.inputs import chosen

_CHEAP = 3e9  # rows x coefficients squared: about a third of a second


@dataclass(frozen=True)
class Uncertainty:
    errors: dict[str, Tensor] = field(default_factory=dict)  # by kind, in the shape of theta
    statistics: dict[str, float] = field(default_factory=dict)
    caveat: str | None = None  # what `summary` must say of the errors, or of their absence
    covariances: dict[str, Tensor] = field(default_factory=dict)


def uncertainty_of(
    prepared: Prepared, optimum: Tensor | None, means: Tensor, data: LabelledData, options: Options
) -> Uncertainty:
    """`optimum` is None for a fit that stopped short of it. `means` are those of the features."""
    data = data.observed
    reason = _reason_against(prepared, optimum is not None, options)
    weighting = None if reason else data.weighting
    if weighting == "unknown":
        reason = WHICH_WEIGHTS
    if reason or optimum is None:
        return Uncertainty(caveat=f"No standard errors or p-values: {reason}")

    problem = prepared.problem.standardised()
    optimum = problem.theta_from(prepared.problem, optimum)
    objective, outcomes = problem.objective(), _outcomes(data)
    survey, clusters = weighting == "survey", data.units.clusters
    observations = data.size if survey else outcomes.observations
    sampling = SampleDesign(observations, clusters, data.trials, survey)
    spread, errors = covariances(objective, optimum, sampling, means.to(optimum.device))

    def model(loss: float, parameters: Tensor) -> statistics.Model:
        return statistics.Model(-loss * objective.rows.total, int(parameters.sum()))

    fitted = model(objective.evaluate(optimum).loss, estimated(objective))
    null = model(problem.base_loss, estimated(objective)[:, problem.features :])
    found = statistics.fit_statistics(fitted, null, outcomes)
    if survey:  # the weighted sum is no likelihood, so only its ratios mean anything
        ratios = {name: found[name] for name in ("parameters", "mcfadden_r2")}
        found = {"observations": observations, **ratios}
    elif not options.firth:  # whose estimate does not maximise this likelihood
        found |= statistics.likelihood_ratio_test(fitted, null)
    if clusters is None:
        return Uncertainty(errors, found, None, spread)
    found["clusters"] = count_units(clusters[data.index])
    lost = without_error(errors, "cluster", problem.features)
    names = chosen(["Intercept", *prepared.encoder.names], bias_first(lost))
    unfree = survey and found["clusters"] <= found["parameters"]
    caveat = _cluster_caveat(int(found["clusters"]), names, unfree=unfree)
    return Uncertainty(errors, found, caveat, spread)


def _cluster_caveat(clusters: int, lost: list[object], *, unfree: bool) -> str | None:
    """`lost` names the coefficients that have no clustered error."""
    sentences = []
    if clusters < FEW_UNITS:
        sentences.append(
            f"With only {count(clusters, 'cluster')}, the clustered tests may be too confident."
        )
    if unfree:
        sentences.append(
            "A survey's tests need more clusters than coefficients, so there are none."
        )
    if lost:
        sentences.append(
            f"No clustered error can be estimated for {listing(lost)}, as only a cluster or two "
            "bear on each."
        )
    return " ".join(sentences) or None


def _reason_against(prepared: Prepared, optimal: bool, options: Options) -> str | None:
    if not prepared.family.has_tests:
        return "they are computed for binary, softmax, ordinal and choice models only."
    if options.label_smoothing:
        return "label_smoothing biases the estimates on purpose, so they are not valid."
    if options.bounds or options.max_features:
        return "they are not valid for coefficients that were bounded, or picked by the data."
    if not (optimal and options.maximum_likelihood):
        return (
            "they are not valid for a penalised or early-stopped fit. To get them, fit with "
            "weight_decay=0 (or firth=True), solver auto and no early stopping."
        )
    if not wants_errors(prepared.problem.rows, prepared.family.slopes, options):
        return "this fit skipped them to save time. Fit with inference=True."
    return None


def wants_errors(rows: Rows, outputs: int, options: Options) -> bool:
    """Whether standard errors were asked for, or else are cheap."""
    if options.cluster is not None:
        return True
    cheap = rows.count * (outputs * (rows.width + 1)) ** 2 <= _CHEAP
    return cheap if options.inference is None else options.inference


def _outcomes(data: LabelledData) -> statistics.Saturated:
    rows = data.index
    weights = np.ones(data.size) if data.weights is None else data.weights[rows]
    trials = None if data.trials is None else data.trials[rows]
    return statistics.Saturated.of(data.targets[rows], weights, trials)
