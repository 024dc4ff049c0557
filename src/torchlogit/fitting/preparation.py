"""Choosing the family, the encoding and the columns of a fit."""

from dataclasses import replace

import torch

from torchlogit import limits
from torchlogit.core.families import Family, Tree, family_of, leaves
from torchlogit.core.objective.moments import Moments, measure
from torchlogit.core.objective.problem import Problem
from torchlogit.data.features.protocol import Encoder
from torchlogit.data.labels import splits
from torchlogit.data.labels.encoding import rows_of
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.problems import problem_of, refuse_values
from torchlogit.data.labels.spec import require_binary_offset
from torchlogit.data.labels.units import Units
from torchlogit.data.sources.cells import find
from torchlogit.errors import ConfigError, DataError, listing
from torchlogit.fitting.selection import first_to_enter, keeping
from torchlogit.fitting.training.job import Prepared
from torchlogit.options.groups import ModelOptions, Options
from torchlogit.options.keywords import Label, LabelTree
from torchlogit.runtime.devices import CPU


def chosen_family(data: LabelledData, options: ModelOptions) -> Family:
    size, multiclass = len(data.classes), options.multiclass
    if data.multilabel or data.soft:
        splits.require_every_class(data, "in the data")
    if data.multilabel and (multiclass == "ordinal" or options.prior or options.posterior):
        raise ConfigError(
            'prior, posterior and "ordinal" need one label for each row, not several.'
        )
    if data.units.sets is not None:
        family = family_of(size, "choice")
    elif isinstance(multiclass, str):
        family = family_of(size, "multilabel" if data.multilabel else multiclass)
    elif data.multilabel:
        raise ConfigError("A nesting in multiclass needs one label for each row, not several.")
    else:
        nesting = [_indexed(branch, data.classes) for branch in multiclass]
        if sorted(leaves(nesting)) != list(range(size)):
            raise ConfigError(f"multiclass must name each label once: {listing(data.classes, 40)}.")
        family = family_of(size, nesting)
    if options.firth and not family.has_positive:
        raise ConfigError("firth=True is for two classes. Use a weight_decay instead.")
    if data.offsets is not None:
        require_binary_offset(family.takes_offset)
    return family


def prepare(data: LabelledData, family: Family, options: Options, device: torch.device) -> Prepared:
    """Learn the encoding from these rows, encode them, and measure the columns."""
    encoder = data.learn_encoder(options)
    check_coefficients(encoder.width, family.slopes, options)
    problem = problem_of(data, encoder, family, options, device)
    if options.max_features:
        by_term = options.l1_groups == "terms"
        columns = first_to_enter(problem, options.max_features, by_group=by_term)
        problem = keeping(problem, columns, every_column=options.minibatch)
    has_kinks = options.l1 or options.bounds
    return Prepared(encoder, problem.standardised() if has_kinks else problem, data.work)


def feature_moments(data: LabelledData, encoder: Encoder, problem: Problem | None) -> Moments:
    """Return those of every feature, on the CPU. A problem knows them if it has the plain rows."""
    if problem is None or problem.family.in_sets or problem.occupied.is_selection:
        rows = rows_of(replace(data, units=Units(), resident=None), encoder, CPU)
        moments = measure(rows)
        if not (moments.mean + moments.deviation).isfinite().all():
            refuse_values(data, encoder, moments.mean + moments.deviation, CPU)
        return moments
    own = (each[: problem.features] for each in (problem.moments.mean, problem.moments.deviation))
    return Moments(*(problem.occupied.spread(each).cpu() for each in own))


def _indexed(tree: LabelTree, classes: list[Label]) -> Tree:
    """A nesting of labels as one of class indices."""
    if isinstance(tree, list):
        return [_indexed(branch, classes) for branch in tree]
    return find(tree, classes, "multiclass")


def check_coefficients(features: int, outputs: int, options: Options) -> None:
    size = f"{features:,} features x {outputs:,} outputs"
    if features * outputs > limits.COEFFICIENTS:
        raise DataError(
            f"{size} is over the limit of {limits.COEFFICIENTS:,} coefficients. "
            "Leave out columns with very many levels, or merge classes."
        )
    features = min(features, options.max_features or features)
    if options.unpenalised_optimum and (features + 1) * outputs > limits.UNPENALISED_COEFFICIENTS:
        raise DataError(
            f"{size} is over the limit of {limits.UNPENALISED_COEFFICIENTS:,} coefficients for "
            "a fit with no penalty. Set a small weight_decay, such as 1e-8."
        )
