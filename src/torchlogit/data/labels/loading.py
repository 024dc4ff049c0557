"""Putting a source together with its labels, weights, offsets and groups."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING

import numpy as np

from torchlogit import examples
from torchlogit.data.features.protocol import Encoder
from torchlogit.data.labels import choices, stray_labels, targets
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.labels import natural_positive
from torchlogit.data.labels.reading import Columns, read_columns
from torchlogit.data.sources.arrays import Array
from torchlogit.data.sources.formats import is_workbook
from torchlogit.data.sources.opening import Opened, is_frame
from torchlogit.errors import ConfigError, LeakWarning, OptionWarning, listing, warn
from torchlogit.options.formula import parse
from torchlogit.options.groups import DataOptions, FeatureOptions, Options
from torchlogit.options.keywords import Label
from torchlogit.runtime.process import require_polars_threads
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks

if TYPE_CHECKING:
    from torchlogit.data.sources.table import Table


def load_training(
    data: object, y: object, options: Options, ranks: Ranks = ONE_PROCESS
) -> LabelledData:
    """Data whose classes and column types are still to be found."""
    if y is None and options.target is None and examples.is_example(data):
        options = replace(options, target=examples.target(str(data)))
    if options.survey and options.sample_weight is None:
        raise ConfigError("survey says what sample_weight holds, so give that too.")
    if is_frame(data):
        require_polars_threads()
    columns = read_columns(data, y, options, ranks)
    origin = data.origin if isinstance(data, Opened) else data
    if options.read.sheet is not None and not is_workbook(origin):
        warn(OptionWarning, f"read.sheet had no effect, as {columns.source.name} is no workbook.")
    if options.read.skip and (isinstance(columns.source, Array) or columns.source.typed):
        warn(OptionWarning, "read.skip is for delimited text and workbooks.")
    active = targets.usable_rows(columns)
    if not (options.classes or columns.order):
        stray_labels.check(columns, active)
    classes = targets.find_classes(columns, active, options)
    labelled = _labelled(columns, classes, active, options, training=True)
    labelled = _with_class_facts(labelled, columns, options)
    if isinstance(columns.source, Array):
        _refuse_column_options(columns.source, options)
        if y is not None and options.target is not None:
            warn(OptionWarning, "target had no effect, as the labels of a matrix were given as y.")
        return labelled
    return _with_fields(labelled, columns.source, columns.taken, options)


def _with_class_facts(data: LabelledData, columns: Columns, options: Options) -> LabelledData:
    """Note whether the user chose the order of the classes, and which have no rows."""
    two, natural = len(data.classes) == 2, natural_positive(data.classes)
    # Every Enum has an order, and one of yes and then no does not mean that no is positive.
    ordered = bool(columns.order) and not (two and natural == 0)
    declared = options.positive is not None or bool(options.classes) or ordered
    if data.units.sets is not None and not declared and natural != 1:  # pairs suit either label
        raise ConfigError(
            f"With choice, name the label of the chosen rows as positive: {listing(data.classes)}."
        )
    may_lack = not data.multilabel and (not data.soft or (two and not options.intercept))
    empty = np.flatnonzero(data.class_totals() == 0).tolist() if may_lack else []
    return replace(data, order_declared=declared, empty=tuple(empty))


def load_scoring(
    data: object,
    y: object,
    options: DataOptions,
    encoder: Encoder,
    classes: list[Label],
    remembered: Mapping[str, str] | None = None,
    ranks: Ranks = ONE_PROCESS,
    *,
    multilabel: bool = False,
) -> LabelledData:
    """Labelled data for a model that already has its encoder and classes.

    `remembered` has the training rows' columns of weights and groups, which these may have too.
    """
    columns = read_columns(
        data,
        y,
        options,
        ranks,
        classes=classes,
        wanted=encoder.wanted(),
        remembered=remembered,
        multilabel=multilabel,
    )
    labelled = _labelled(columns, classes, targets.usable_rows(columns), options, training=False)
    return replace(labelled, source=encoder.prepare(columns.source))


def _labelled(
    columns: Columns,
    classes: list[Label],
    active: np.ndarray | None,
    options: DataOptions,
    *,
    training: bool,
) -> LabelledData:
    if len(columns.labels) > 1:
        encoded, multilabel = targets.of_several(columns, classes, active, options.soft)
    else:
        encoded, multilabel = targets.of_one(columns, classes, active), False
    weights, trials = (columns.rows.numbers(role) for role in ("sample_weight", "trials"))
    survey = None if weights is None else options.survey
    if trials is not None:
        trials = trials if active is None else np.where(active, trials, 0)
        weights = trials if weights is None else weights * trials
    labelled = LabelledData(
        source=columns.source,
        classes=classes,
        targets=encoded,
        multilabel=multilabel,
        target=columns.target,
        role_columns=columns.rows.columns,
        weights=weights,
        survey=survey,
        trials=trials,
        offsets=columns.rows.offsets(active),
        units=columns.rows.units(active, options, training=training),
        subgroups=columns.rows.subgroups(),
        active=active,
        copy_subsets=active is not None,
    )
    if labelled.units.sets is not None:
        choices.check_sets(labelled)
    return labelled.rescaled()


def _refuse_column_options(source: Array, options: Options) -> None:
    if options.missing in ("mean", "drop") or options.read.missing:
        raise ConfigError(f"missing is for tables, but {source.name} is a matrix. Pass a frame.")
    for option in fields(FeatureOptions):
        if option.name != "missing" and getattr(options, option.name):
            raise ConfigError(f"{option.name} names table columns, but {source.name} is a matrix.")


def _with_fields(
    data: LabelledData, table: "Table", taken: list[str], options: Options
) -> LabelledData:
    """With the table's feature columns typed, and a warning for any that gives the label away."""
    from torchlogit.data.features import schema
    from torchlogit.data.labels import gaps, leaks  # here, so that arrays need no polars

    # A cluster or group such as a school can also be a feature, if the user says so.
    named = {*(options.features or ()), *(options.categorical or ())}
    if options.formula is not None:
        named |= {factor.column for factor in parse(options.formula).factors}
    named -= {*data.target}
    tested = options.tests_significance(multilabel=data.multilabel, classes=len(data.classes))
    kinds = schema.infer(table, options, [n for n in taken if n not in named], tested=tested)
    table = schema.typed(table, kinds, settled=True)
    data = replace(data, source=table, fields=kinds)
    data = gaps.handled(data, table, options.missing or ("drop" if tested else "mean"))
    if data.units.sets is not None:
        data = choices.with_whole_choices(data)
    if found := leaks.find_leaks(table, kinds, data):
        warn(
            LeakWarning,
            f"{table.name}: {listing(found)} alone predicts the target perfectly, or nearly: a "
            "possible leak. If it is not known at prediction time, list it in ignore.",
        )
    return data
