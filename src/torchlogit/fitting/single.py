"""`fit`: read, split, encode, choose the penalty, train, choose the threshold."""

import gc
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache, partial
from typing import Unpack

import torch

from torchlogit.data.labels.digests import labels_digest, source_digest
from torchlogit.data.labels.encoding import resident_on
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.loading import load_training
from torchlogit.data.labels.spec import DataSpec
from torchlogit.data.labels.vectors import UNIT_ROLES
from torchlogit.errors import (
    ConfigError,
    ConvergenceWarning,
    InferenceWarning,
    OptionWarning,
    TorchlogitError,
    listing,
    muted,
    warn,
)
from torchlogit.fitting.empty_classes import fit_with_empty
from torchlogit.fitting.folds import Fold, make_folds, out_of_fold, split_validation
from torchlogit.fitting.preparation import chosen_family, feature_moments, prepare
from torchlogit.fitting.search import choose_penalty
from torchlogit.fitting.training import placement
from torchlogit.fitting.training.entry import join_ranks, train, with_own_penalties
from torchlogit.fitting.training.job import Job, Prepared, Trained
from torchlogit.fitting.uncertainty import posterior_for, uncertainty_of
from torchlogit.fitting.unpenalised import Unpenalised, with_exempt_checked
from torchlogit.fitting.warm_start import start_from
from torchlogit.options.groups import Options, TrainingOptions
from torchlogit.options.keywords import FitKeywords
from torchlogit.results.classifier import thresholds
from torchlogit.results.classifier.class_shares import (
    prior_shares,
    prior_shift,
    reweighted,
    sampled_like,
)
from torchlogit.results.classifier.classifier import SETTINGS, Classifier
from torchlogit.results.classifier.contrasts import base_class_of
from torchlogit.results.classifier.scoring import Scores, score
from torchlogit.results.metrics.inputs import chosen
from torchlogit.runtime import progress
from torchlogit.runtime.devices import CPU, computing, own_modes


def fit(x: object = None, y: object = None, **keywords: Unpack[FitKeywords]) -> Classifier:
    """Fit a logistic regression.

    `x` is a tensor, an array, a sparse matrix, a data frame, a path, a `Dataset` or a
    `DataLoader`. Give the labels as `y`, or name their column with `target`. docs/configs.md
    describes the keywords. `config` is a YAML file of them, which those given here override.
    """
    with own_modes():
        return fit_labelled(*read_arguments(x, y, keywords))


def read_arguments(
    x: object, y: object, keywords: Mapping[str, object]
) -> tuple[LabelledData, Options]:
    if keywords.get("config") is None:
        options, named = Options.of({k: v for k, v in keywords.items() if k != "config"}), None
    else:
        from torchlogit.options import config_file  # here, so that other fits load no YAML

        options, named = config_file.under(keywords)
    if x is None and named is None:
        raise ConfigError("Give the data, or a config that names it.")
    return load_training(named if x is None else x, y, options, join_ranks(options)), options


def fit_labelled(
    data: LabelledData,
    options: Options,
    train: Callable[[Job, TrainingOptions], Trained] = train,
    *,
    held_out: bool = False,
    take_folds: Callable[[Scores], None] | None = None,
) -> Classifier:
    """`held_out` says that the caller has already split some rows off.

    `take_folds` is given each row's out-of-fold scores, if every class has rows.
    """
    if data.empty and (options.intercept or len(data.classes) > 2):
        return fit_with_empty(data, options, partial(fit_labelled, train=train, held_out=held_out))
    device = placement.device_for(options, data)

    def attempt(device: torch.device, data: LabelledData) -> Classifier:
        with computing(device, data.work):
            return _fit_on(device, data, options, train, take_folds, held_out=held_out)

    with progress.stage("Fit", show=shows_progress(data, options)):
        # What is free was only a forecast: other programs take memory, and what is left has gaps.
        with suppress(torch.OutOfMemoryError):
            return attempt(device, data)
        gc.collect()  # a Trainer holds the first attempt's rows in a cycle
        if placement.device_name(options) == "auto" and data.source.ranks.size == 1:
            return attempt(CPU, data)
        try:
            return attempt(device, replace(data, frugal=True))
        except torch.OutOfMemoryError as error:
            raise TorchlogitError(
                f"{device} has too little free memory for this fit, even with its rows streamed. "
                'Free some, or set device to "cpu".'
            ) from error


def shows_progress(data: LabelledData, options: Options) -> bool:
    """Say whether this process draws a bar. Of several, only the first does."""
    return options.progress and data.source.ranks.rank == 0


def _fit_on(
    device: torch.device,
    data: LabelledData,
    options: Options,
    train: Callable[[Job, TrainingOptions], Trained],
    take_folds: Callable[[Scores], None] | None,
    *,
    held_out: bool,
) -> Classifier:
    data = data.rescaled(firth=options.firth)
    family = chosen_family(data, options)
    data_spec = DataSpec.of(data, options)
    base_class = base_class_of(options.base_class, data.classes, family)

    may_fold = options.validation is None and (
        options.searches or thresholds.is_goal(options.threshold) or take_folds
    )
    if may_fold or not options.needs_trainer:  # whose validation batches are better unmasked
        data = resident_on(data, device)
    data, held = split_validation(data, data_spec, options)
    data = data.rescaled(firth=options.firth) if held else data
    prior = prior_shares(options.prior, data)
    shift, rule = (
        prior_shift(family, prior, data),
        thresholds.planned_rule(family, data, options, prior),
    )
    prepared, unpenalised = _with_estimable_columns(prepare(data, family, options, device), options)
    init = None if options.init is None else start_from(options.init, prepared, data.classes)

    own = Fold.of(prepared, data, sampled_like(held, data) if prior else held) if held else None
    folds = cache(partial(make_folds, data, family, options, device))
    choice = choose_penalty(data, prepared, own, folds, options)

    validation = own.validation if own else None
    job = Job(prepared, choice.strengths, init, choice.start, validation)
    trained = with_own_penalties(train(job, options), job, choice.by_label, options.epochs)
    if trained.optimum is None:
        if not (options.minibatch or options.patience):
            warn(ConvergenceWarning, "The trainer stopped this fit before it reached the optimum.")
    elif unpenalised and not (options.label_smoothing or options.firth):
        unpenalised.check_separation(trained.optimum)
    moments = feature_moments(data, prepared.encoder, prepared.problem)
    if family.in_sets and not unpenalised:  # which has named them already
        _report_constant_in_sets(prepared, moments.deviation)
    uncertainty = uncertainty_of(prepared, trained.optimum, moments.mean, data, options)
    wants_posterior = options.posterior and not uncertainty.covariances
    posterior = (
        posterior_for(prepared, trained.optimum, choice.strengths) if wants_posterior else None
    )

    chosen_by = (choice.strengths, options, choice.by_label, choice.fold_starts)
    folded = cache(lambda: out_of_fold(folds(), *chosen_by))
    if take_folds:
        take_folds(folded())
    if thresholds.is_goal(options.threshold):
        scores = score(prepared.encoder, trained.weight, trained.bias, held) if held else folded()
        if prior:
            scores = Scores(
                scores.logits + shift, *reweighted(prior, scores.targets, scores.weights)
            )
        rule = thresholds.chosen_rule(family, options.threshold, data.classes, *scores)

    was_split = held_out or (held is not None and held.source is data.source)
    _report_idle_options(
        options,
        folded=folds.cache_info().currsize > 0 or (options.searches and options.validation is None),
        was_split=was_split,
        clustered="cluster" in uncertainty.errors,
    )

    problem = prepared.problem
    classifier = Classifier(
        weight=trained.weight,
        bias=trained.bias + shift,
        classes=data.classes,
        rule=rule,
        encoder=prepared.encoder,
        data_spec=data_spec,
        feature_means=moments.mean,
        feature_deviations=moments.deviation,
        weight_decay=choice.strengths.weight_decay,
        l1=choice.strengths.l1,
        history=trained.history,
        best_epoch=trained.best_epoch,
        path=choice.path,
        path_coefficients=choice.coefficients,
        prior=prior,
        settings={name: getattr(options, name) for name in SETTINGS},
        label_penalties=choice.label_penalties,
        standard_errors=uncertainty.errors,
        statistics=uncertainty.statistics,
        caveat=uncertainty.caveat,
        float32=problem.suits_float32,
        intercept=options.intercept,
        covariances=uncertainty.covariances,
        profiles=uncertainty.profiles,
        posterior=posterior,
        aliases=unpenalised.aliases if unpenalised else None,
        base_class=base_class,
        unpenalized=options.unpenalized or [],
        labels_digest=labels_digest(data) if uncertainty.statistics else None,
        source_digest=source_digest(data),
    )
    if trained.loggers.each:
        with muted():
            final = classifier.scored(held or data).numbers()
        trained.loggers.log_scores("val" if held else "train", final)
    return classifier


def _with_estimable_columns(
    prepared: Prepared, options: Options
) -> tuple[Prepared, Unpenalised | None]:
    """Collinear columns that no penalty touches are held at zero.

    A fit with no penalty at all must also be checked afterwards, by the second result.
    """
    problem = prepared.problem
    if options.unpenalised_optimum:
        unpenalised = Unpenalised(problem, prepared.encoder.names)
        unpenalised.hold_redundant_columns()
        return replace(prepared, problem=unpenalised.problem), unpenalised
    if options.unpenalized:
        problem = with_exempt_checked(problem, prepared.encoder.names)
    return replace(prepared, problem=problem), None


def _report_constant_in_sets(prepared: Prepared, deviations: torch.Tensor) -> None:
    problem = prepared.problem
    if problem.occupied.is_selection:
        return
    alike = problem.occupied.spread(problem.moments.uncentred_gain).cpu() == 0
    if names := chosen(prepared.encoder.names, alike & (deviations > 0)):
        warn(InferenceWarning, f"{listing(names)}: constant within every set, so of no effect.")


def _report_idle_options(
    options: Options, *, folded: bool, was_split: bool, clustered: bool
) -> None:
    if options.folds is not None and not folded:
        warn(
            OptionWarning,
            "folds had no effect. It is for choosing a penalty or a threshold, where no "
            "validation rows are given.",
        )
    if options.split_by is not None and not (was_split or folded):
        warn(OptionWarning, "split_by had no effect, as no rows were split off.")
    for role in () if was_split or folded or clustered else UNIT_ROLES:
        if not isinstance(getattr(options, role), str | None):  # a column is kept for `evaluate`
            warn(OptionWarning, f"{role} had no effect, as there were no splits and no tests.")
    if options.l1_groups and not (options.l1 or options.max_features):
        warn(OptionWarning, "l1_groups had no effect. It is for l1 or max_features.")
    if options.select != "log_loss" and not options.searches:
        warn(OptionWarning, 'select had no effect. It is for a penalty that is "auto" or a list.')


# So that `help(fit)` lists the keywords with their defaults.
fit.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        *list(inspect.signature(fit).parameters.values())[:2],
        *(
            inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default)
            for f in fields(Options)
        ),
        inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None),
    ]
)
