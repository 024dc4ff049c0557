"""`fit`: read, split, encode, choose the penalty, train, choose the threshold."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogit import selection, thresholds
from torchlogit.classifier import Classifier, Reading
from torchlogit.config import Options, is_searched
from torchlogit.data import labels, splits
from torchlogit.data.dataset import Dataset
from torchlogit.data.loading import load_training
from torchlogit.data.sources import home_of
from torchlogit.errors import ConfigError, TorchlogitWarning, listing, warn
from torchlogit.evaluation import score
from torchlogit.inference import collinearity, covariance, separation
from torchlogit.problem import Problem, Validation
from torchlogit.runtime import own_modes
from torchlogit.selection import Fold
from torchlogit.solvers import make_solver
from torchlogit.structure import Structure, leaves
from torchlogit.training import cluster
from torchlogit.training.loop import Loop, Trained, check_trainer


def fit(x: Any, y: Any = None, **keywords: Any) -> Classifier:
    """Fit a logistic regression.

    `x` is a tensor, an array, a sparse matrix, a data frame, a path, a `Dataset` or a
    `DataLoader`. Give the labels as `y`, or name their column with `target`. The keywords are the
    fields of `torchlogit.config.Options`, which docs/configs.md describes.
    """
    options = Options.of(keywords)
    check_trainer(options)
    with own_modes():
        team = cluster.assemble(options)
        return fit_dataset(load_training(x, y, options, team), options, Loop())


def fit_dataset(data: Dataset, options: Options, loop: Callable[..., Trained]) -> Classifier:
    device = cluster.device_for(options, data.source.team, home_of(data.source))
    structure, reading = _structure(data, options), Reading.of(data, options)
    weights = _check_decisions(data, structure, options)

    data, held = _split(data, reading, options)
    problem = Problem.of(data, structure, options, device)
    validation = held and Validation.of(held, problem)
    if options.maximum_likelihood:
        problem = problem.holding(
            collinearity.redundant_columns(problem.base, problem.encoder.names)
        )

    @cache
    def folds() -> list[Fold]:
        with warnings.catch_warnings():  # the full fit has already said what there is to say
            warnings.simplefilter("ignore", TorchlogitWarning)
            return selection.make_folds(data, structure, options, device)

    penalty, path, start = selection.fixed_penalty(data, options), [], problem.start()
    if any(map(is_searched, penalty.values())):
        given = (
            [Fold(problem, held, validation)]
            if held and validation and options.validation is not None
            else []
        )
        search = selection.Search(given or folds(), penalty, options)
        path, penalty = search.run(), {**penalty, search.name: search.best}
        start = start if options.patience or options.minibatch else search.start_for(problem)

    solver = make_solver(problem.objective(**penalty), start, problem.accuracy, options)
    trained = loop(solver, problem, validation, structure, options)
    if not (trained.optimal or options.minibatch or options.patience):
        warn("The trainer stopped this fit before it reached the optimum.")
    if options.maximum_likelihood and trained.optimal and not options.firth:
        separation.check_separation(solver.objective, solver.theta, problem.encoder.names)

    if not thresholds.is_goal(options.threshold):
        rule = thresholds.fixed_rule(structure, options.threshold, weights)
    else:
        parts = (
            [score(problem.encoder, trained.weight, trained.bias, held)]
            if held
            else _out_of_fold(folds(), penalty, options)
        )
        logits, targets, *row_weights = (torch.cat(each) for each in zip(*parts, strict=True))
        row_weight = row_weights[0] if row_weights else None
        rule = thresholds.chosen_rule(
            structure, options.threshold, logits, targets, row_weight, data.classes
        )

    return Classifier(
        trained.weight,
        trained.bias,
        data.classes,
        rule,
        problem.encoder,
        reading,
        problem.moments.mean.cpu(),
        problem.moments.deviation.cpu(),
        **penalty,
        history=trained.history,
        best_epoch=trained.best_epoch,
        path=path,
        float32=problem.suits_float32,
        **_inference(data, problem, solver.theta, structure, options, trained.optimal),
    )


def _structure(data: Dataset, options: Options) -> Structure:
    size, multiclass = len(data.classes), options.multiclass
    if data.multilabel:
        if isinstance(multiclass, list):
            raise ConfigError("A nesting in multiclass needs one label for each row, not several.")
        splits.require_every_class(data, "in the data")
        multiclass = "multilabel"
    elif isinstance(multiclass, list):
        multiclass = _indexed(multiclass, data.classes)
        if sorted(leaves(multiclass)) != list(range(size)):
            raise ConfigError(f"multiclass must name each label once: {listing(data.classes, 40)}.")
    structure = Structure.of(size, multiclass)
    if options.firth and structure.kind != "binary":
        raise ConfigError("firth=True is for two classes. Use a weight_decay instead.")
    return structure


def _indexed(tree: Any, classes: list[Any]) -> Any:
    if isinstance(tree, list):
        return [_indexed(branch, classes) for branch in tree]
    return labels.find(tree, classes, "multiclass")


def _check_decisions(data: Dataset, structure: Structure, options: Options) -> Tensor | None:
    """Refuse a bad threshold before any training. Returns the class weights."""
    thresholds.check_threshold(options.threshold, structure)
    if thresholds.is_goal(options.threshold):
        unnamed = structure.kind == "binary" and options.positive is None
        if unnamed and labels.natural_positive(data.classes) is None:
            raise ConfigError(f"A threshold goal needs positive: one of {listing(data.classes)}.")
        if options.class_weight:
            warn("class_weight has no effect here: the threshold goal alone sets the decisions.")
    if options.class_weight is None:
        return None
    return thresholds.class_weights(
        options.class_weight, data.classes, torch.from_numpy(data.class_totals())
    )


def _split(data: Dataset, reading: Reading, options: Options) -> tuple[Dataset, Dataset | None]:
    """The rows to train on, and those to validate on."""
    given = 0.1 if options.validation is None and options.patience else options.validation
    if given is None:
        return data, None
    if isinstance(given, float):
        return splits.hold_out(data, given, options.seed, "validation")
    parts = given if isinstance(given, tuple | list) else [given]
    if not 1 <= len(parts) <= 3:
        raise ConfigError(
            "validation must be a fraction, a table, (x, y) or (x, y, sample_weight)."
        )
    x, y, weights = (*parts, None, None)[:3]
    held = reading.labelled(
        x, y, data.blank_encoder(), data.classes, data.source.team, sample_weight=weights
    )
    if held.multilabel != data.multilabel:
        raise ConfigError("Of the training and validation labels, only one is multi-label.")
    return data, held


def _out_of_fold(
    folds: list[Fold], penalty: dict[str, Any], options: Options
) -> list[tuple[Tensor, ...]]:
    parts = []
    for fold in folds:
        problem = fold.problem
        solver = make_solver(
            problem.objective(**penalty), problem.start(), problem.accuracy, options
        )
        weight, bias = problem.coefficients(solver.run(options.epochs))
        with warnings.catch_warnings():  # a level that only one fold has is no news
            warnings.simplefilter("ignore", TorchlogitWarning)
            parts.append(score(problem.encoder, weight, bias, fold.held))
    return parts


def _inference(
    data: Dataset,
    problem: Problem,
    theta: Tensor,
    structure: Structure,
    options: Options,
    optimal: bool,
) -> dict[str, Any]:
    """The classifier's standard errors, or why it has none."""
    none = "No standard errors or p-values: "
    if structure.kind not in ("binary", "softmax"):
        return {"caveat": none + "they are computed for binary and softmax models only."}
    if not (options.maximum_likelihood and optimal):
        return {
            "caveat": none
            + "they are not valid for a penalised or early-stopped fit. To get them, "
            "fit with weight_decay=0 (or firth=True), solver auto and no early stopping."
        }
    objective = problem.objective(0.0)
    asked = (
        options.inference
        if options.inference is not None
        else options.cluster is not None or covariance.is_cheap(objective)
    )
    if not asked:
        return {"caveat": none + "this fit skipped them to save time. Fit with inference=True."}
    found = covariance.infer(
        objective,
        theta,
        problem.moments.mean,
        data.class_totals(),
        data.clusters,
        firth=options.firth,
    )
    if data.weights is not None and np.any(data.weights % 1):
        caveat = (
            "These standard errors take sample_weight as counts of rows, though some are fractions."
        )
    else:
        caveat = None
    return {"standard_errors": found.errors, "statistics": found.statistics, "caveat": caveat}


def _signature() -> inspect.Signature:
    """So that `help(fit)` and editors list the keywords."""
    plain = inspect.signature(fit)
    keywords = [
        inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default)
        for f in fields(Options)
    ]
    return plain.replace(parameters=[*list(plain.parameters.values())[:2], *keywords])


fit.__signature__ = _signature()  # type: ignore[attr-defined]
