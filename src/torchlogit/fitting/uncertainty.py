"""Deciding whether a fit gets standard errors, and collecting them or the reason why not."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from torchlogit.core.objective.coordinates import bias_first, with_bias
from torchlogit.core.objective.objective import Objective
from torchlogit.core.objective.penalty import Strengths
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.outcomes import WHICH_WEIGHTS
from torchlogit.data.labels.units import FEW_UNITS, count_units
from torchlogit.data.sources.cells import find
from torchlogit.errors import ConfigError, count, listing
from torchlogit.fitting.training.job import Prepared
from torchlogit.options.groups import Options
from torchlogit.results.classifier.class_shares import prior_shares, prior_shift
from torchlogit.results.inference import statistics
from torchlogit.results.inference.covariance import (
    SampleDesign,
    covariances,
    estimated,
    without_error,
)
from torchlogit.results.inference.curvature import Covariance, Curvature, posterior_of
from torchlogit.results.inference.profiles import Profiles, profiles_of
from torchlogit.results.metrics.inputs import chosen

_CHEAP_PROFILES = 3e10  # rows x coefficients cubed: a few seconds


@dataclass(frozen=True)
class Uncertainty:
    errors: dict[str, Tensor] = field(default_factory=dict)  # by kind, in the shape of theta
    statistics: dict[str, float] = field(default_factory=dict)
    caveat: str | None = None  # what `summary` must say of the errors, or of their absence
    covariances: dict[str, Tensor] = field(default_factory=dict)
    profiles: Profiles | None = None


def uncertainty_of(
    prepared: Prepared, optimum: Tensor | None, means: Tensor, data: LabelledData, options: Options
) -> Uncertainty:
    """`optimum` is None for a fit that stopped short of it. `means` are those of the features."""
    data = data.observed
    reason = _reason_against(prepared, optimum is not None, options)
    weighting = None if reason else data.weighting
    if weighting == "unknown":
        reason = WHICH_WEIGHTS
    if reason and options.profile:
        raise ConfigError(f"profile needs standard errors, but there are none: {reason}")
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
    if options.profile and (survey or clusters is not None):
        raise ConfigError("profile needs a likelihood, which survey weights and clusters lack.")
    if clusters is None:
        profiles, caveat = (None, None) if survey else _profiles(objective, optimum, data, options)
        return Uncertainty(errors, found, caveat, spread, profiles)
    found["clusters"] = count_units(clusters[data.index])
    lost = without_error(errors, "cluster", problem.features)
    names = chosen(["Intercept", *prepared.encoder.names], bias_first(lost))
    unfree = survey and found["clusters"] <= found["parameters"]
    caveat = _cluster_caveat(int(found["clusters"]), names, unfree=unfree)
    return Uncertainty(errors, found, caveat, spread)


def _profiles(
    objective: Objective, optimum: Tensor, data: LabelledData, options: Options
) -> tuple[Profiles | None, str | None]:
    """Return the profiles if they are wanted, or any caveat about their absence."""
    if not (options.firth if options.profile is None else options.profile):
        return None, None
    if not options.profile and objective.rows.count * optimum.numel() ** 3 > _CHEAP_PROFILES:
        return (
            None,
            "These are Wald intervals, to save time. For Firth's fit, profile=True is better.",
        )
    base = 0 if options.base_class is None else find(options.base_class, data.classes, "base_class")
    nulls = None
    if options.firth:  # whose bias is shown with the shift of any prior
        shift = prior_shift(objective.family, prior_shares(options.prior, data), data)
        nulls = with_bias(shift.new_zeros(objective.rows.width), -float(shift))
    return profiles_of(objective, optimum, base, nulls), None


def posterior_for(prepared: Prepared, optimum: Tensor | None, strengths: Strengths) -> Covariance:
    """Return the Laplace posterior's covariance. A constant column keeps its prior."""
    if optimum is None:
        raise ConfigError(
            "posterior needs the optimum, but the trainer stopped this fit before it."
        )
    problem = prepared.problem.standardised()
    curvature = Curvature.of(
        problem.objective(strengths), problem.theta_from(prepared.problem, optimum)
    )
    precisions = strengths.weight_decay * problem.rows.total * problem.penalty_scale.square()
    priors = (1 / precisions).where((problem.coordinates.gain == 0) & (precisions > 0), 0)
    return posterior_of(curvature, problem.coordinates.origin, priors)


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
    rows = prepared.problem.rows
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
    if not options.wants_errors(rows.count, prepared.family.slopes * (rows.width + 1)):
        return "this fit skipped them to save time. Fit with inference=True."
    return None


def _outcomes(data: LabelledData) -> statistics.Saturated:
    rows = data.index
    weights = np.ones(data.size) if data.weights is None else data.weights[rows]
    trials = None if data.trials is None else data.trials[rows]
    return statistics.Saturated.of(data.targets[rows], weights, trials)
