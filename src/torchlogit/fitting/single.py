"""`fit`: read, split, encode, choose the penalty, train, choose the threshold."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import cache, partial
from typing import Any

from torchlogit.classifier import thresholds
from torchlogit.classifier.classifier import Classifier
from torchlogit.classifier.evaluation import score
from torchlogit.data import splits
from torchlogit.data.labelled import LabelledData
from torchlogit.data.loading import load_training
from torchlogit.data.spec import DataSpec
from torchlogit.errors import ConfigError, ConvergenceWarning, warn
from torchlogit.fitting import search
from torchlogit.fitting.problem import Problem, structure_of
from torchlogit.inference.collinearity import redundant_columns
from torchlogit.inference.covariance import infer
from torchlogit.inference.separation import check_separation
from torchlogit.options.groups import Options
from torchlogit.runtime.devices import own_modes
from torchlogit.solvers import make_solver
from torchlogit.sources.opening import home_of
from torchlogit.training import launch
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
        ranks = launch.assemble(options)
        return fit_labelled(load_training(x, y, options, ranks), options, Loop())


def fit_labelled(data: LabelledData, options: Options, train: Callable[..., Trained]) -> Classifier:
    device = launch.device_for(options, data.source.ranks, home_of(data.source))
    structure, data_spec = structure_of(data, options), DataSpec.of(data, options)

    data, held = _split(data, data_spec, options)
    rule = thresholds.planned_rule(structure, data, options)
    problem = Problem.of(data, structure, options, device)
    if options.maximum_likelihood:
        problem = problem.holding(redundant_columns(problem.base, problem.encoder.names))

    own = search.Fold.of(problem, held) if held else None
    folds = cache(partial(search.make_folds, data, structure, options, device))
    choice = search.choose_penalty(data, problem, own, folds, options)

    solver = make_solver(
        problem.objective(**choice.penalty), choice.start, problem.accuracy, options
    )
    trained = train(solver, problem, own and own.validation, options)
    if not (trained.optimal or options.minibatch or options.patience):
        warn(ConvergenceWarning, "The trainer stopped this fit before it reached the optimum.")
    if options.maximum_likelihood and trained.optimal and not options.firth:
        check_separation(solver.objective, solver.theta, problem.encoder.names)
    optimum = solver.theta if trained.optimal else None
    inference = infer(solver.objective, optimum, problem.origin, data, structure, options)

    if thresholds.is_goal(options.threshold):
        if held:
            rows = score(problem.encoder, trained.weight, trained.bias, held)
        else:
            rows = search.out_of_fold(folds(), choice.penalty, options)
        rule = thresholds.chosen_rule(structure, options.threshold, data.classes, *rows)

    return Classifier(
        weight=trained.weight,
        bias=trained.bias,
        classes=data.classes,
        rule=rule,
        encoder=problem.encoder,
        data_spec=data_spec,
        feature_means=problem.moments.mean.cpu(),
        feature_deviations=problem.moments.deviation.cpu(),
        weight_decay=choice.penalty["weight_decay"],
        l1=choice.penalty["l1"],
        history=trained.history,
        best_epoch=trained.best_epoch,
        path=choice.path,
        standard_errors=inference.errors,
        statistics=inference.statistics,
        caveat=inference.caveat,
        float32=problem.suits_float32,
    )


def _split(
    data: LabelledData, data_spec: DataSpec, options: Options
) -> tuple[LabelledData, LabelledData | None]:
    """The rows to train on, and those to validate on."""
    given = 0.1 if options.validation is None and options.patience else options.validation
    if given is None:
        return data, None
    if isinstance(given, float):
        return splits.hold_out(data, given, options.seed, "validation")
    parts = given if isinstance(given, tuple | list) else [given]
    if not 1 <= len(parts) <= 3:
        raise ConfigError("validation must be a fraction, a table, (x, y) or (x, y, weights).")
    x, y, weights = (*parts, None, None)[:3]
    return data, data_spec.like(data, x, y, sample_weight=weights)


# So that `help(fit)` and editors list the keywords.
fit.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        *list(inspect.signature(fit).parameters.values())[:2],
        *(
            inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default)
            for f in fields(Options)
        ),
    ]
)
