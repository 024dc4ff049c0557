"""Fitting where `classes` names some that have no rows: the others are fitted, and then widened."""

from collections.abc import Callable
from dataclasses import replace

import torch

from torchlogit.core.families import Family
from torchlogit.data.labels.digests import source_digest
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.spec import DataSpec
from torchlogit.errors import ConfigError, DataError, DataWarning, count, listing, warn
from torchlogit.fitting.folds import split_validation
from torchlogit.fitting.preparation import chosen_family, feature_moments
from torchlogit.options.groups import Options
from torchlogit.results.classifier import thresholds
from torchlogit.results.classifier.class_shares import prior_shares, widened
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.contrasts import base_class_of
from torchlogit.results.classifier.paths import PathCoefficients
from torchlogit.results.metrics.rule import Rule


def fit_with_empty(
    data: LabelledData, options: Options, fit: Callable[[LabelledData, Options], Classifier]
) -> Classifier:
    family, spec = chosen_family(data, options), DataSpec.of(data, options)
    names = listing(data.classes[at] for at in data.empty)
    if not isinstance(family.multiclass, str) or thresholds.is_goal(options.threshold):
        raise DataError(
            f"{data.name}: no row is {names}, which a nesting or a threshold goal needs."
        )
    if options.bounds and not family.ordered:
        raise DataError(f"{data.name}: no row is {names}, so it has no coefficients to bound.")
    if options.init is not None and (options.minibatch or options.patience):
        raise ConfigError(f"No row is {names}, so init can only be used by a fit to the optimum.")
    present = torch.tensor([at not in data.empty for at in range(family.classes)], device="cpu")
    prior = prior_shares(options.prior, data)
    rule = thresholds.planned_rule(family, data, options, prior)
    rest = data.without_empty(data.empty)
    if len(rest.classes) == 1:
        model = _certain(rest, options, rule, spec)
    else:
        plain = replace(
            options, class_weight=None, base_class=None, init=None, inference=False, profile=False
        )
        model = fit(rest, replace(plain, validation=_validation(data, spec, options)))
    weight, bias = widened(family, present, model.weight, model.bias)
    return replace(
        model,
        weight=weight,
        bias=bias,
        intercept=True,  # as the bias is what rules a class out
        classes=data.classes,
        empty_classes=list(data.empty),
        rule=rule,
        data_spec=spec,
        prior=prior,
        path_coefficients=_widened_path(model, family, present),
        base_class=base_class_of(options.base_class, data.classes, family),
        standard_errors={},
        covariances={},
        statistics={},
        profiles=None,
        caveat=f"No standard errors or p-values: no row is {names}. Leave that out of classes.",
        source_digest=source_digest(data),
    )


def _validation(data: LabelledData, spec: DataSpec, options: Options) -> object:
    """Return `validation` without the rows of the empty classes, which no fit can score better."""
    held = (
        None
        if isinstance(options.validation, float | None)
        else split_validation(data, spec, options)[1]
    )
    if held is None:
        return options.validation
    kept = held.without_empty(data.empty)
    if not kept.size:
        raise DataError(f"{held.name}: no validation row is of a class that has training rows.")
    if left_out := held.size - kept.size:
        rows = count(left_out, "validation row")
        warn(DataWarning, f"{held.name}: left out {rows} of classes that have no training rows.")
    return kept


def _certain(data: LabelledData, options: Options, rule: Rule, spec: DataSpec) -> Classifier:
    """Return the model of rows that are all of one class, which has no bias until it is widened."""
    encoder = data.learn_encoder(options)
    moments = feature_moments(data, encoder, None)
    weight = torch.zeros_like(moments.mean)[None]
    return Classifier(
        weight=weight,
        bias=weight[0, :0],
        classes=data.classes,
        rule=rule,
        encoder=encoder,
        data_spec=spec,
        feature_means=moments.mean,
        feature_deviations=moments.deviation,
        weight_decay=0.0,
        l1=0.0,
        history=[{"epoch": 0, "train_loss": 0.0}],
    )


def _widened_path(
    model: Classifier, family: Family, present: torch.Tensor
) -> PathCoefficients | None:
    if (kept := model.path_coefficients) is None:
        return None
    weights = model.weight.new_zeros(len(kept.values), model.weight.numel())
    weights[:, kept.places] = kept.values
    each = (widened(family, present, w.view_as(model.weight), model.bias)[0] for w in weights)
    wide = torch.stack([weight.flatten() for weight in each])
    places = wide.any(0).nonzero()[:, 0]
    return PathCoefficients(places, wide[:, places])
