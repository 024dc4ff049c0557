"""Putting a source together with its labels, weights and groups."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from torchlogit import examples
from torchlogit.data import labels, vectors
from torchlogit.data.labelled import LabelledData
from torchlogit.data.labels import Coded
from torchlogit.errors import (
    ConfigError,
    DataError,
    DataWarning,
    LeakWarning,
    count,
    listing,
    quote,
    warn,
)
from torchlogit.features.encoder import Encoder
from torchlogit.options.groups import Options
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks
from torchlogit.sources.arrays import Array
from torchlogit.sources.cells import find
from torchlogit.sources.opening import open_source

if TYPE_CHECKING:
    from torchlogit.sources.table import Table

_PER_ROW = ("sample_weight", "groups", "cluster")


@dataclass(frozen=True)
class _Opened:
    source: "Array | Table"
    labels: dict[Any, Coded]  # by column name, or by position
    target: list[str]
    taken: list[str]  # table columns that are not features
    weights: np.ndarray | None
    groups: np.ndarray | None
    clusters: np.ndarray | None
    active: np.ndarray | None

    def where(self, column: Any) -> str:
        if self.target:
            return f"{self.source.name}, column {quote(column)}"
        return "y" if len(self.labels) == 1 else f"y, column {quote(column)}"

    def dataset(self, source: "Array | Table", classes: list[Any]) -> LabelledData:
        if len(self.labels) > 1:
            columns = [labels.outcomes(coded, self.where(n)) for n, coded in self.labels.items()]
            targets = np.stack(columns, 1)
        else:
            ((name, coded),) = self.labels.items()
            targets = labels.match(coded, classes, self.active, self.where(name))
        extras = (self.weights, self.groups, self.clusters, self.active)
        return LabelledData(
            source, classes, targets, self.target, *extras, copy_subsets=self.active is not None
        )


def load_training(data: Any, y: Any, options: Options, ranks: Ranks = ONE_PROCESS) -> LabelledData:
    """Data whose classes and column types are still to be found."""
    if y is None and options.target is None and examples.is_example(data):
        options = replace(options, target=examples.target(data))
    opened = _open(data, y, options, [], ranks)
    source, classes = opened.source, list(opened.labels)
    if len(classes) == 1:
        coded = opened.labels[classes[0]]
        counts = {v: n for v, n in zip(coded.values, coded.counts(opened.active), strict=True) if n}
        where = opened.where(classes[0])
        classes = labels.choose_classes(counts, options.positive, where, bool(opened.target))
    elif options.positive is not None:
        raise ConfigError("positive is for two classes; in a multi-label target it is always 1.")

    if isinstance(source, Array):
        roles = ("features", "ignore", "categorical", "text", "reference")
        if given := [role for role in roles if getattr(options, role)]:
            raise ConfigError(f"{given[0]} names table columns, but {source.name} is a matrix.")
        return opened.dataset(source, classes)

    from torchlogit.data import leaks
    from torchlogit.features import schema

    # A cluster or group such as a school can also be a feature, if the user says so.
    named = {*(options.features or ()), *(options.categorical or ())} - {*opened.target}
    fields = schema.infer(source, options, [name for name in opened.taken if name not in named])
    table = schema.typed(source, fields)
    dataset = replace(opened.dataset(table, classes), fields=fields)
    found = (
        []
        if dataset.multilabel
        else leaks.find_leaks(table, fields, dataset.targets, dataset.active)
    )
    if found:
        warn(
            LeakWarning,
            f"{source.name}: {listing(found)} alone predicts the target perfectly, a possible "
            "leak. If it is not known at prediction time, list it in ignore.",
        )
    return dataset


def load_scoring(
    data: Any,
    y: Any,
    options: Options,
    encoder: Encoder,
    classes: list[Any],
    weight_column: str | None = None,
    ranks: Ranks = ONE_PROCESS,
) -> LabelledData:
    """Labelled data for a model that already has its encoder and classes.

    `weight_column` weighted the training rows, and weights these too if they have it.
    """
    opened = _open(data, y, options, encoder.wanted(), ranks, weight_column)
    if len(opened.labels) > 1:
        opened = replace(opened, labels=_in_model_order(opened.labels, classes))
    return opened.dataset(encoder.prepare(opened.source), classes)


def _in_model_order(columns: dict[Any, Coded], classes: list[Any]) -> dict[Any, Coded]:
    """Multi-label columns match by name where both sides have names, else by position."""
    if len(columns) != len(classes):
        raise DataError(f"y has {len(columns)} columns, but the model has {len(classes)} labels.")
    if not all(isinstance(name, str) for name in (*columns, *classes)):
        return columns
    places = {name: find(name, classes, "target") for name in columns}
    return dict(sorted(columns.items(), key=lambda column: places[column[0]]))


def _open(
    data: Any,
    y: Any,
    options: Options,
    wanted: list[str],
    ranks: Ranks,
    weight_column: str | None = None,
) -> _Opened:
    target = [options.target] if isinstance(options.target, str) else options.target or []
    if y is None and len(target) == 1 and target[0].lower().endswith(".npy"):
        y, target = target[0], []
    source = open_source(data, options.read, [*(target if y is None else []), *wanted], ranks=ranks)
    given = {role: value for role in _PER_ROW if (value := getattr(options, role)) is not None}
    named = {role: value for role, value in given.items() if isinstance(value, str)}
    beside = {
        role: v for role, v in (given | {"y": y}).items() if role not in named and v is not None
    }
    vectors.check_pairing(data, beside)

    columns: dict[Any, Coded] = {}
    values: dict[str, Any] = {}
    if isinstance(source, Array):
        if named:
            raise ConfigError(f"{next(iter(named))} names a column, but {source.name} is a matrix.")
        y, target, taken = source.labels if y is None else y, [], []
    else:
        from torchlogit.data.roles import read_roles

        if weight_column and "sample_weight" not in given and source.has(weight_column):
            named["sample_weight"] = weight_column
        taken = source.find(
            [name for name in target if y is None or source.has(name)], "the target"
        )
        target = taken if y is None else []
        named = {role: source.find([name], f"named in {role}")[0] for role, name in named.items()}
        columns, values = read_roles(source, target, named, options.relabel)
        taken = [*taken, *named.values(), *vectors.own_columns(data, beside)]
    if source.rows == 0:
        raise DataError(f"{source.name} has no rows.")
    if not columns:
        columns = {
            name: labels.renamed(coded, options.relabel, True)
            for name, coded in vectors.label_columns(y, source).items()
        }
    values |= {role: vectors.per_row(v, role, source) for role, v in beside.items() if role != "y"}

    weights = values.get("sample_weight")
    active = _usable_rows(columns, weights, source.name, from_table=bool(target))
    groups, clusters = (_group_codes(values.get(role), role, active) for role in _PER_ROW[1:])
    return _Opened(source, columns, target, taken, weights, groups, clusters, active)


def _usable_rows(
    columns: dict[Any, Coded], weights: np.ndarray | None, name: str, *, from_table: bool
) -> np.ndarray | None:
    masks = [] if weights is None or weights.all() else [weights > 0]
    gaps = [c.codes == c.values.index(None) for c in columns.values() if None in c.values]
    if gaps and (unlabelled := np.logical_or.reduce(gaps) & (masks[0] if masks else True)).any():
        if not from_table:
            raise DataError(f"y is missing, NaN or infinite at row {unlabelled.argmax()} (from 0).")
        warn(DataWarning, f"{name}: left out {count(int(unlabelled.sum()), 'row')} with no label.")
        masks.append(~unlabelled)
    active = np.logical_and.reduce(masks) if masks else None
    if active is not None and not active.any():
        raise DataError(f"{name}: every row has zero weight or no label.")
    return active


def _group_codes(column: Coded | None, role: str, active: np.ndarray | None) -> np.ndarray | None:
    if column is None:
        return None
    if None in column.values and (rows := column.counts(active)[column.values.index(None)]):
        raise DataError(
            f"{role} is missing for {count(int(rows), 'row')}. Fill it in, or drop them."
        )
    return column.codes
