"""Gathering what comes with each row, whether from a table's columns or from vectors beside it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch

from torchlogit import limits
from torchlogit.data.labels import vectors
from torchlogit.data.labels.coded import Coded
from torchlogit.data.labels.label_columns import LabelColumn, LabelRules
from torchlogit.data.labels.outcomes import Place, check_offsets, check_weights, row_of
from torchlogit.data.labels.units import Units
from torchlogit.data.sources.arrays import Array, declared_order
from torchlogit.data.sources.opening import open_source
from torchlogit.data.sources.protocol import Source
from torchlogit.errors import ConfigError, DataError, OptionWarning, listing, quote, warn
from torchlogit.options.groups import DataOptions
from torchlogit.options.keywords import Label
from torchlogit.runtime.ranks import Ranks

if TYPE_CHECKING:
    from torchlogit.data.sources.table import Table

_CONSTANT_ROLES = ("offset", "trials")  # for which one number can stand for every row
_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+")


@dataclass(frozen=True)
class RowValues:
    """The weights, offsets, trials and groups of a source's rows, by the option that gave them."""

    source: Source
    values: dict[str, Coded | np.ndarray]
    columns: dict[str, str] = field(default_factory=dict)  # for those that came from the table

    def __post_init__(self) -> None:
        if (weights := self.numbers("sample_weight")) is not None:
            check_weights(torch.from_numpy(weights), self._place("sample_weight"))

    def numbers(self, role: str) -> np.ndarray | None:
        values = self.values.get(role)
        return values if isinstance(values, np.ndarray) else None

    def offsets(self, active: np.ndarray | None = None) -> np.ndarray | None:
        offsets = self.numbers("offset")
        if offsets is None:
            return None
        offsets = offsets if active is None else np.where(active, offsets, 0)
        check_offsets(torch.from_numpy(offsets), self._place("offset"))
        return offsets

    def units(self, active: np.ndarray | None, options: DataOptions, *, training: bool) -> Units:
        """Rows that train a model must each have a group. Others may stand alone."""
        times, columns = self.numbers("split_by"), []
        if times is not None:
            self.refuse("split_by", np.isnan(times), active, "is missing")
        for role in vectors.UNIT_ROLES:
            if isinstance(column := self.values.get(role), Coded):
                columns.append(column)
                if training and (missing := column.missing()) is not None:
                    self.refuse(role, missing, active, "is missing")
        choice = self.values.get("choice")
        assert not isinstance(choice, np.ndarray)
        if choice is not None and (missing := choice.missing()) is not None:
            self.refuse("choice", missing, active, "is missing")
        return Units.of(columns, times, choice, case_sensitive=options.read.case_sensitive)

    def subgroups(self) -> Coded | None:
        column = self.values.get("by")
        if not isinstance(column, Coded):
            return None
        if len(column.values) > limits.SUBGROUPS:
            raise DataError(
                f"by has {len(column.values):,} levels; the limit is {limits.SUBGROUPS:,}."
            )
        return column

    def refuse(self, role: str, faulty: np.ndarray, active: np.ndarray | None, fault: str) -> None:
        """Raise for the first active row that is `faulty`."""
        faulty = faulty if active is None else faulty & active
        if faulty.any():
            place = self.source.place(int(faulty.argmax()), self.columns.get(role))
            raise DataError(f"{place}: {role} {fault}. Correct it, or drop the row.")

    def _place(self, role: str) -> Place:
        if role in self.columns:
            return lambda row: self.source.place(row, self.columns[role])
        return row_of(role)


@dataclass(frozen=True)
class Columns:
    """A source with its labels and other values, read but not yet interpreted."""

    source: "Array | Table"
    labels: dict[Label, LabelColumn]  # by column name, or by position
    order: list[Label] | None  # that an ordered categorical declares
    target: list[str]  # the label columns of a table
    taken: list[str]  # table columns that are not features
    rows: RowValues

    def where(self, column: Label) -> str:
        if self.target:
            return f"{self.source.name}, column {quote(column)}"
        return "y" if len(self.labels) == 1 else f"y, column {quote(column)}"

    def place(self, row: int) -> str:
        """Where the user can find a row's one label."""
        return self.source.place(row, self.target[0] if self.target else None)


def read_columns(
    data: object,
    y: object,
    options: DataOptions,
    ranks: Ranks,
    *,
    classes: Sequence[Label] = (),
    wanted: Sequence[str] = (),
    remembered: Mapping[str, str] | None = None,
    multilabel: bool = False,
) -> Columns:
    """The keywords are for a fitted model: its classes, its feature columns, which help to find a
    header, the columns of weights and groups that it `remembered`, and whether it is multi-label.
    """
    target = options.targets
    if y is None and options.label_file:
        y, target = options.label_file, []
    source = open_source(data, options.read, [*(target if y is None else []), *wanted], ranks=ranks)

    roles = (*vectors.NUMERIC_ROLES, *vectors.GROUP_ROLES)
    given = {role: value for role in roles if (value := getattr(options, role, None)) is not None}
    given = {role: name for role, name in (remembered or {}).items() if _has(source, name)} | given
    named, beside = _by_origin(source, given)
    paired = beside if y is None else beside | {"y": y}
    vectors.check_pairing(data, paired)
    rules = LabelRules(
        classes=options.classes or classes,
        relabel=options.relabel,
        counts="trials" in given,
        multilabel=multilabel,
        ranked=getattr(options, "multiclass", None) == "ordinal" and not options.soft,
        case_sensitive=options.read.case_sensitive,
        idle=set() if classes else set(options.relabel or ()),  # new rows need not have them all
    )

    labels: dict[Label, LabelColumn] = {}
    values: dict[str, Coded | np.ndarray] = {}
    if isinstance(source, Array):
        labels = _listed_labels(source, rules) if y is None else {}
        y = source.labels if y is None else y
        target, taken, order = [], [], None
    else:
        from torchlogit.data.labels.roles import read_roles  # here, so that arrays need no polars

        taken = source.find([n for n in target if y is None or source.has(n)], "the target")
        target = taken if y is None else []
        labels, values = read_roles(source, target, named, rules)
        # A column that only divides the metrics can be a feature too.
        own = vectors.own_columns(data, {role: v for role, v in paired.items() if role != "by"})
        taken = [*taken, *(name for role, name in named.items() if role != "by"), *own]
        order = source.orders.get(target[0]) if target else None
    if source.rows == 0:
        raise DataError(f"{source.name} has no rows.")
    if not labels:
        _require_labels(source, y)
        labels, order = vectors.read_labels(y, source, rules), declared_order(y)
    values |= {role: vectors.read_role(vector, role, source) for role, vector in beside.items()}
    if rules.idle:
        idle = listing(sorted(rules.idle, key=str))
        warn(OptionWarning, f"relabel names {idle}, which no row has. Check the spelling.")
    return Columns(source, labels, order, target, taken, RowValues(source, values, named))


def read_unlabelled(source: "Array | Table", given: Mapping[str, object]) -> RowValues:
    """The weights, offsets or sets of rows that have no labels, by the option that gives them."""
    named, beside = _by_origin(source, given)
    values: dict[str, Coded | np.ndarray] = {}
    if not isinstance(source, Array):
        from torchlogit.data.labels.roles import read_roles

        values = read_roles(source, [], named, LabelRules())[1]  # which also counts the rows
    values |= {role: vectors.read_role(vector, role, source) for role, vector in beside.items()}
    return RowValues(source, values, named)


def _by_origin(
    source: "Array | Table", given: Mapping[str, object]
) -> tuple[dict[str, str], dict[str, object]]:
    """The roles that name a column of the table, and those that are given beside it."""
    named: dict[str, str] = {}
    beside: dict[str, object] = {}
    for role, value in given.items():
        if not isinstance(value, str):
            beside[role] = value
        elif not _has(source, value) and role in _CONSTANT_ROLES and _NUMBER.fullmatch(value):
            beside[role] = float(value)  # as a flag or a config gives it
        elif isinstance(source, Array):
            raise ConfigError(
                f"{role} names a column, {quote(value)}, but {source.name} is a matrix. "
                f"Pass {role} with a value for each row."
            )
        else:
            (named[role],) = source.find([value], f"named in {role}")
    return named, beside


def _listed_labels(source: Array, rules: LabelRules) -> dict[Label, LabelColumn]:
    """Those of a multi-label libsvm file. For any other array, none."""
    cells = source.labels
    if cells is None or source.first_index is None:
        return {}
    if isinstance(cells, np.ndarray) and not rules.multilabel:
        return {}
    from torchlogit.data.labels import label_lists  # here, so that other arrays need no polars

    return label_lists.of_file(cells, rules, source.name)


def _has(source: "Array | Table", column: str) -> bool:
    return not isinstance(source, Array) and source.has(column)


def _require_labels(source: "Array | Table", y: object) -> None:
    if y is not None:
        return
    if isinstance(source, Array):
        raise DataError(f"There are no labels for {source.name}. Pass y, or target LABELS.npy.")
    columns = listing(source.columns, 40)
    raise ConfigError(f"Name the label column with target. {source.name} has {columns}.")
