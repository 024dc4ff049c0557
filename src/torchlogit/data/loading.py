"""Putting a source together with its labels, weights and groups."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from torchlogit import examples
from torchlogit.config import Options
from torchlogit.data import labels
from torchlogit.data.dataset import Dataset
from torchlogit.data.encoding import Encoder
from torchlogit.data.labels import Coded
from torchlogit.data.matrix import Matrix, as_vector
from torchlogit.data.sources import load_array, locate, open_source
from torchlogit.errors import ConfigError, DataError, count, listing, quote, warn
from torchlogit.team import SOLO, Team

if TYPE_CHECKING:
    from torchlogit.data.table import Table

_PER_ROW = ("sample_weight", "groups", "cluster")


@dataclass(frozen=True)
class _Opened:
    source: "Matrix | Table"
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

    def dataset(self, source: "Matrix | Table", classes: list[Any]) -> Dataset:
        if len(self.labels) > 1:
            columns = [labels.outcomes(coded, self.where(n)) for n, coded in self.labels.items()]
            targets = np.stack(columns, 1)
        else:
            ((name, coded),) = self.labels.items()
            targets = labels.match(coded, classes, self.active, self.where(name))
        extras = (self.weights, self.groups, self.clusters, self.active)
        return Dataset(
            source, classes, targets, self.target, *extras, copy_subsets=self.active is not None
        )


def load_training(data: Any, y: Any, options: Options, team: Team = SOLO) -> Dataset:
    """Data whose classes and column types are still to be found."""
    if y is None and options.target is None and examples.is_example(data):
        options = replace(options, target=examples.target(data))
    opened = _open(data, y, options, [], team)
    source, classes = opened.source, list(opened.labels)
    if len(classes) == 1:
        coded = opened.labels[classes[0]]
        counts = {v: n for v, n in zip(coded.values, coded.counts(opened.active), strict=True) if n}
        where = opened.where(classes[0])
        classes = labels.choose_classes(counts, options.positive, where, bool(opened.target))
    elif options.positive is not None:
        raise ConfigError("positive is for two classes; in a multi-label target it is always 1.")

    if isinstance(source, Matrix):
        roles = ("features", "ignore", "categorical", "text", "reference")
        if given := [role for role in roles if getattr(options, role)]:
            raise ConfigError(f"{given[0]} names table columns, but {source.name} is a matrix.")
        return opened.dataset(source, classes)

    from torchlogit.data import leaks, schema

    # A cluster or group such as a school can also be a feature, if the user says so.
    named = {*(options.features or ()), *(options.categorical or ())} - {*opened.target}
    fields = schema.infer(source, options, [name for name in opened.taken if name not in named])
    table = schema.typed(source, fields)
    dataset = replace(opened.dataset(table, classes), fields=fields)
    if not dataset.multilabel and (
        found := leaks.find_leaks(table, fields, dataset.targets, dataset.active)
    ):
        warn(
            f"{source.name}: {listing(found)} alone predicts the target perfectly, a possible "
            "leak. If it is not known at prediction time, list it in ignore."
        )
    return dataset


def load_scoring(
    data: Any,
    y: Any,
    options: Options,
    encoder: Encoder,
    classes: list[Any],
    weight_column: str | None = None,
    team: Team = SOLO,
) -> Dataset:
    """Labelled data for a model that already has its encoder and classes.

    `weight_column` weighted the training rows, and weights these too if they have it.
    """
    opened = _open(data, y, options, encoder.wanted(), team, weight_column)
    if len(opened.labels) not in (1, len(classes)):
        raise DataError(
            f"y has {len(opened.labels)} columns, but the model has {len(classes)} labels."
        )
    return opened.dataset(encoder.prepare(opened.source), classes)


def _open(
    data: Any,
    y: Any,
    options: Options,
    wanted: list[str],
    team: Team,
    weight_column: str | None = None,
) -> _Opened:
    target = [options.target] if isinstance(options.target, str) else options.target or []
    if y is None and len(target) == 1 and target[0].lower().endswith(".npy"):
        y, target = target[0], []
    source = open_source(data, options.read, [*(target if y is None else []), *wanted], team=team)
    given = {role: value for role in _PER_ROW if (value := getattr(options, role)) is not None}
    named = {role: value for role, value in given.items() if isinstance(value, str)}

    columns: dict[Any, Coded] = {}
    values: dict[str, Any] = {}
    if isinstance(source, Matrix):
        if named:
            raise ConfigError(f"{next(iter(named))} names a column, but {source.name} is a matrix.")
        y, target, taken = source.labels if y is None else y, [], []
    else:
        from torchlogit.data.roles import read_roles

        if weight_column and "sample_weight" not in given and source.has(weight_column):
            named["sample_weight"] = weight_column
        target = source.find(target, "the target") if y is None else []
        named = {role: source.find([name], f"named in {role}")[0] for role, name in named.items()}
        columns, values = read_roles(source, target, named)
        taken = [*target, *named.values(), *_own_names(y, source.columns)]
    if source.rows == 0:
        raise DataError(f"{source.name} has no rows.")
    if not columns:
        columns = _label_columns(y, source)
    for role in sorted(given.keys() - named.keys()):
        vector = _per_row(given[role], role, source)
        values[role] = _weights(vector) if role == "sample_weight" else Coded.of(vector)

    columns = {
        n: labels.renamed(c, options.relabel, options.read.case_sensitive)
        for n, c in columns.items()
    }
    weights = values.get("sample_weight")
    active = _usable_rows(columns, weights, source.name, from_table=bool(target))
    groups, clusters = (_group_codes(values.get(role), role, active) for role in _PER_ROW[1:])
    return _Opened(source, columns, target, taken, weights, groups, clusters, active)


def _own_names(y: Any, columns: list[str]) -> list[str]:
    """With fit(frame, frame["label"]), the label's column must not become a feature."""
    names = list(y.columns) if hasattr(y, "columns") else [getattr(y, "name", None)]
    return [name for name in names if isinstance(name, str) and name in columns]


def _label_columns(y: Any, source: "Matrix | Table") -> dict[Any, Coded]:
    if y is None:
        if isinstance(source, Matrix):
            raise DataError(f"There are no labels for {source.name}. Pass y, or target LABELS.npy.")
        raise ConfigError(
            f"Name the label column with target. {source.name} has {listing(source.columns, 40)}."
        )
    array = load_array(locate(y)) if isinstance(y, str | os.PathLike) else as_vector(y, "y")
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise DataError(f"y must be (rows,) or (rows, labels), but its shape is {array.shape}.")
    _check_length(array, "y", source)
    matrix = array.reshape(len(array), -1)
    labels.check_distinct(matrix.shape[1], "y")
    names = [str(name) for name in y.columns] if hasattr(y, "columns") else range(matrix.shape[1])
    return {name: Coded.of(column) for name, column in zip(names, matrix.T, strict=True)}


def _per_row(values: Any, name: str, source: "Matrix | Table") -> np.ndarray:
    array = as_vector(values, name)
    if array.ndim != 1:
        raise DataError(f"{name} must have one value for each row, but its shape is {array.shape}.")
    _check_length(array, name, source)
    return array


def _check_length(array: np.ndarray, name: str, source: "Matrix | Table") -> None:
    if len(array) != source.rows:
        raise DataError(
            f"{source.name} has {count(source.rows, 'row')}, but {name} has {len(array):,}."
        )


def _weights(vector: np.ndarray) -> np.ndarray:
    try:
        weights = vector.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"sample_weight must hold numbers: {error}.") from None
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        row = int(bad.argmax())
        raise DataError(f"sample_weight is {weights[row]} at row {row}; weights must be 0 or more.")
    return weights


def _usable_rows(
    columns: dict[Any, Coded], weights: np.ndarray | None, name: str, *, from_table: bool
) -> np.ndarray | None:
    masks = [] if weights is None or weights.all() else [weights > 0]
    gaps = [c.codes == c.values.index(None) for c in columns.values() if None in c.values]
    if gaps and (unlabelled := np.logical_or.reduce(gaps) & (masks[0] if masks else True)).any():
        if not from_table:
            raise DataError(f"y is missing, NaN or infinite at row {unlabelled.argmax()} (from 0).")
        warn(f"{name}: left out {count(int(unlabelled.sum()), 'row')} with no label.")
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
