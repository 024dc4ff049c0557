"""Fitting where `classes` names some that have no rows: the others are fitted, and then widened."""

from collections.abc import Callable
from dataclasses import replace

import torch

from torchlogit.core.families import Family
from torchlogit.data.labels.digests import source_digest
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.spec import DataSpec
from torchlogit.errors import ConfigError, DataError, listing
from torchlogit.fitting.class_shares import prior_ratios, widened
from torchlogit.fitting.folds import split_validation
from torchlogit.fitting.preparation import chosen_family, feature_moments
from torchlogit.options.groups import Options
from torchlogit.results.classifier import thresholds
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
    if options.init is not None and (options.minibatch or options.patience):
        raise ConfigError(f"No row is {names}, so init can only be used by a fit to the optimum.")
    present = torch.tensor([at not in data.empty for at in range(family.classes)], device="cpu")
    ratios = prior_ratios(options.prior, data) if options.prior else None
    rule = thresholds.planned_rule(family, data, options, ratios)
    rest, validation = data.without_empty(data.empty), options.validation
    if len(rest.classes) == 1:
        model = _certain(rest, options, rule, spec)
    else:
        if not isinstance(validation, float | None):
            held = split_validation(data, spec, options)[1]
            validation = held and held.without_empty(data.empty)
        plain = {"class_weight": None, "base_class": None, "init": None, "inference": False}
        model = fit(rest, Options.of(options.values() | plain | {"validation": validation}))
    weight, bias = widened(family, present, model.weight, model.bias)
    prior = torch.zeros_like(present, dtype=torch.float64)
    prior[present] = prior.new_tensor(model.prior or 0)
    return replace(
        model,
        weight=weight,
        bias=bias,
        classes=data.classes,
        rule=rule,
        data_spec=spec,
        prior=prior.tolist() if model.prior else [],
        path_coefficients=_widened_path(model, family, present),
        base_class=base_class_of(options.base_class, data.classes, family),
        caveat=f"No standard errors or p-values: no row is {names}. Leave that out of classes.",
        source_digest=source_digest(data),
    )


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
