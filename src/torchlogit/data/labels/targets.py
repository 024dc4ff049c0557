"""From label columns to classes, and to the targets that a likelihood takes."""

from collections.abc import Sequence

import numpy as np
import torch

from torchlogit.data.labels import label_columns, labels, outcomes
from torchlogit.data.labels.coded import Coded
from torchlogit.data.labels.label_columns import LabelColumn, Listed
from torchlogit.data.labels.reading import Columns
from torchlogit.data.sources.cells import find, places_of
from torchlogit.errors import (
    ConfigError,
    DataError,
    DataWarning,
    OptionWarning,
    count,
    listing,
    quote,
    warn,
)
from torchlogit.options.groups import DataOptions, Options
from torchlogit.options.keywords import Label


def usable_rows(columns: Columns) -> np.ndarray | None:
    """The rows that have a label, weight and trials; None if all do. Says how many lack a label."""
    name = columns.source.name
    sizes = (columns.rows.numbers(role) for role in ("sample_weight", "trials"))
    masks = [size != 0 for size in sizes if size is not None and not size.all()]
    weighted = np.logical_and.reduce(masks) if masks else True

    gaps = [
        gap for each in columns.labels.values() if (gap := label_columns.missing(each)) is not None
    ]
    if len(gaps) == len(columns.labels):
        unlabelled = np.logical_and.reduce(gaps) & weighted
        if unlabelled.any():
            rows = count(int(unlabelled.sum()), "row")
            warn(DataWarning, f"{name}: left out {rows} with no label.")
            masks.append(~unlabelled)
    if not masks:
        return None
    active = np.logical_and.reduce(masks)
    if not active.any():
        raise DataError(f"{name}: every row has zero weight or no label.")
    return active


def find_classes(columns: Columns, active: np.ndarray | None, options: Options) -> list[Label]:
    """The labels of training data, in the order of the probability columns."""
    if len(columns.labels) > 1:
        if options.positive is not None:
            raise ConfigError("positive is for one label column; with several, use classes.")
        return _column_names(list(columns.labels), options.classes)
    ((name, column),) = columns.labels.items()
    where = columns.where(name)
    if isinstance(column, Coded):
        counts = dict(zip(column.values, column.counts(active), strict=True))
        counts = {label: rows for label, rows in counts.items() if rows}
        classes = _ordered(counts, columns, where, options)
    else:
        classes = _outcome_names(options.classes, where)
    if options.soft and len(classes) > 2:
        raise DataError(f"soft=True needs a column of probabilities for each class, not {where}.")
    if options.soft and isinstance(column, Coded) and classes != [0, 1]:
        warn(OptionWarning, f"soft had no effect, as {where} holds classes, not probabilities.")
    if len(classes) < 2:
        raise DataError(
            f"{where} has only one class, {quote(classes[0])}. Training needs at least two classes."
        )
    return _with_positive(classes, where, options)


def of_several(
    columns: Columns, classes: list[Label], active: np.ndarray | None, soft: bool | None
) -> tuple[np.ndarray, bool]:
    """Return the targets of several label columns, and whether they are multi-label."""
    if columns.rows.numbers("trials") is not None:
        raise ConfigError("trials is for one column of successes, not several.")
    named = _in_order(columns.labels, classes)
    cells = np.stack([yes_shares(each, columns.where(name)) for name, each in named.items()], 1)
    y = torch.from_numpy(cells)
    if soft is None and isinstance(columns.labels, Listed):
        soft = False
    if not outcomes.are_exclusive(y, soft, "the target" if columns.target else "y"):
        return cells, True
    y = y.double()
    if active is not None:
        y[torch.from_numpy(~active)] = torch.nan
    shares = outcomes.read_targets(y, len(classes), columns.source.place).values
    return outcomes.hardened(shares).numpy(), False


def of_one(columns: Columns, classes: list[Label], active: np.ndarray | None) -> np.ndarray:
    """Return the targets of one label column. Those of inactive rows mean nothing."""
    ((name, column),) = columns.labels.items()
    if isinstance(column, Coded):
        return labels.match(column, classes, active, columns.where(name))
    if len(classes) != 2:
        raise DataError(
            f"{columns.where(name)} holds probabilities or counts of one outcome, "
            f"but the model has {len(classes):,} classes."
        )
    shares = _shares(columns, column, active)
    # They are shares of 1, true or yes, even where that is the negative class.
    return 1 - shares if labels.natural_positive(classes) == 0 else shares


def _ordered(
    counts: dict[Label, float], columns: Columns, where: str, options: Options
) -> list[Label]:
    """As `classes` says, else as a categorical does, else sorted."""
    found = list(counts)
    if len(found) == 1 and not options.intercept:  # as for pairs that list the winner first
        (label,) = found
        named = options.classes or [0, 1]
        if len(named) == 2 and (place := places_of(found, named).get(label)) is not None:
            other = named[1 - place]
            return [other, label] if place else [label, other]
    if options.classes:
        places = places_of(options.classes, found)
        classes = [
            found[places[label]] if label in places else labels.typed_like(label, found[0])
            for label in options.classes
        ]
        if sorted(places.values()) != list(range(len(found))) or len(set(classes)) < len(classes):
            raise DataError(f"classes must name each label of {where} once: {listing(found, 40)}.")
        return classes
    if columns.order:
        declared = Coded(columns.order, np.zeros(0, np.int64))
        order = labels.renamed(declared, options.relabel, options.read.case_sensitive).values
        places = places_of(order, found)
        classes = list(dict.fromkeys(found[places[label]] for label in order if label in places))
        if len(classes) == len(found):
            return classes
    classes = labels.default_order(counts, where, table=bool(columns.target))
    if options.multiclass == "ordinal" and options.positive is None:
        return labels.ranked(classes, where)
    return classes


def _outcome_names(declared: list[Label] | None, where: str) -> list[Label]:
    """The two classes behind a column of probabilities or counts."""
    if declared is None:
        return [0, 1]
    if len(declared) != 2:
        raise DataError(f"{where} holds probabilities or counts, so classes must name two.")
    if set(map(str, declared)) == {"0", "1"}:
        return [int(label) for label in declared]
    return declared


def _with_positive(classes: list[Label], where: str, options: DataOptions) -> list[Label]:
    if options.positive is None:
        return classes
    if len(classes) > 2:
        raise DataError(f"positive is for two classes, but {where} has {listing(classes)}.")
    if find(options.positive, classes, "positive") == 1:
        return classes
    if options.classes:
        raise ConfigError(f"positive is {quote(options.positive)}, so classes must end with it.")
    return classes[::-1]


def _column_names(names: list[Label], declared: list[Label] | None) -> list[Label]:
    """`classes` orders label columns that have names, and names those that have none."""
    if declared is None:
        return names
    if len(declared) != len(names):
        raise DataError(f"classes has {len(declared)} labels, but there are {len(names)} columns.")
    if not _are_names(names):
        return declared
    return [names[find(label, names, "classes")] for label in declared]


def _in_order(columns: dict[Label, LabelColumn], classes: list[Label]) -> dict[Label, LabelColumn]:
    """Label columns match classes by name where both sides have names, else by position."""
    if len(columns) != len(classes):
        raise DataError(f"y has {len(columns)} columns, but the model has {len(classes)} labels.")
    if not _are_names([*columns, *classes]):
        return columns
    places = places_of(list(columns), classes)
    if unknown := [name for name in columns if name not in places]:
        raise DataError(f"target names {listing(unknown)}, but the labels are {listing(classes)}.")
    return dict(sorted(columns.items(), key=lambda column: places[column[0]]))


def _are_names(labels: Sequence[Label]) -> bool:
    return all(isinstance(label, str) for label in labels)


def yes_shares(column: LabelColumn, where: str) -> np.ndarray:
    """Return a column of yes and no, or of probabilities, as numbers with NaN for no label."""
    return labels.outcomes(column, where) if isinstance(column, Coded) else column


def _shares(columns: Columns, values: np.ndarray, active: np.ndarray | None) -> np.ndarray:
    """Each row's share of class 1: its probability, or its successes over its trials."""
    trials = columns.rows.numbers("trials")
    if trials is not None:
        with np.errstate(invalid="ignore", divide="ignore"):  # inactive rows may hold anything
            _check_counts(columns, values, trials, active)
            values = values / trials
    return values if active is None else np.where(active, values, 0)


def _check_counts(
    columns: Columns, successes: np.ndarray, trials: np.ndarray, active: np.ndarray | None
) -> None:
    whole = (trials >= 0) & (trials % 1 == 0)
    columns.rows.refuse("trials", ~whole, active, "must be a whole number, 0 or more")
    faulty = (successes < 0) | (successes > trials) | (successes % 1 > 0)
    if active is not None:
        faulty &= active | (trials == 0)  # a success in no trials is a mistake, not an empty row
    if faulty.any():
        row = int(faulty.argmax())
        place = columns.place(row)
        raise DataError(
            f"{place}: the label is {successes[row]:g}, but must count the successes among "
            f"{trials[row]:g} trials. For a proportion, give the trials as sample_weight instead."
        )
