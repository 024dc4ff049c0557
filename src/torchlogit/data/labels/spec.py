"""How the training data was read, kept so that new data is read the same way."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from torchlogit.data.features.protocol import Encoder
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.loading import load_scoring
from torchlogit.data.labels.reading import read_unlabelled
from torchlogit.data.labels.vectors import UNIT_ROLES
from torchlogit.data.sources.arrays import Array
from torchlogit.data.sources.batches import require_order
from torchlogit.data.sources.opening import open_source
from torchlogit.errors import (
    ConfigError,
    DataError,
    DataWarning,
    LeakWarning,
    count,
    listing,
    quote,
    suggest,
    warn,
)
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import DataOptions, ReadOptions, ScoringOptions
from torchlogit.options.keywords import Label, ReadKeywords, ScoringKeywords
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks

if TYPE_CHECKING:
    from torchlogit.data.sources.table import Table

_KEPT = ("sample_weight", "choice", *UNIT_ROLES)


@dataclass(frozen=True)
class DataSpec:
    target: list[str] = field(default_factory=list)
    read: ReadOptions = ReadOptions()
    relabel: dict[Label, Label] | None = None
    positive_named: bool = False
    #: The columns of weights, sets, groups and clusters, to read from new rows that have them.
    columns: dict[str, str] = field(default_factory=dict)
    survey: bool | None = None  # what the user said of the weights
    #: Of each column for whose gaps training rows were left out, the share that was blank.
    blank_shares: dict[str, float] = field(default_factory=dict)
    trials: str | float | None = None  # a column, or one number for every row
    offset: str | float | None = None  # likewise
    # True also where they were vectors, which scoring must be given again:
    has_trials: bool = False
    has_offset: bool = False
    has_weights: bool = False
    has_units: bool = False
    has_sets: bool = False

    @classmethod
    def of(cls, data: LabelledData, options: DataOptions) -> "DataSpec":
        def kept(role: str) -> str | float | None:
            value = getattr(options, role)
            if isinstance(value, str):
                return data.role_columns.get(role) or float(value)
            return value if isinstance(value, float) else None

        # Streaming and skipping depend on the file at hand. Numbered columns keep their numbers.
        names = options.read.names if isinstance(data.source, Array) else data.source.read.names
        return cls(
            target=data.target,
            read=options.read.updated({"stream": None, "skip": None, "names": names}),
            relabel=options.relabel,
            positive_named=data.order_declared,
            columns={role: data.role_columns[role] for role in _KEPT if role in data.role_columns},
            survey=options.survey,
            blank_shares=data.blank_shares,
            trials=kept("trials"),
            offset=kept("offset"),
            has_trials=data.trials is not None,
            has_offset=data.offsets is not None,
            has_weights=options.sample_weight is not None,
            has_units=data.units.groups is not None,
            has_sets=data.units.sets is not None,
        )

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "DataSpec":
        typed: dict[str, Any] = {
            "read": ReadOptions.of(state["read"]),
            "relabel": dict(state["relabel"]) or None,
        }
        return cls(**state | typed)

    def state(self) -> dict[str, Any]:
        return asdict(self) | {"relabel": list((self.relabel or {}).items())}  # JSON keys are text

    def unlabelled(
        self, data: object, encoder: Encoder, read: ReadKeywords | None
    ) -> "Array | Table":
        require_order(data, "their predictions")
        if isinstance(data, Mapping) and any(_is_flat(data.get(c)) for c in encoder.list_columns()):
            data = [data]  # one row, though each of its values may be a sequence
        unneeded = [
            *self.target,
            *(c for c in (*self.columns.values(), self.trials) if isinstance(c, str)),
        ]
        return open_source(data, self.read.updated(read), encoder.wanted(), unneeded)

    def offsets(self, source: "Array | Table", given: object) -> np.ndarray | None:
        """Of rows to be scored: as given, or from where the training rows had theirs."""
        offset = self._offset(given)
        return None if offset is None else read_unlabelled(source, {"offset": offset}).offsets()

    def sets(self, source: "Array | Table", given: object) -> np.ndarray | None:
        """Return the number of each row's set, from `given` or the column that training read."""
        column = self.columns.get("choice")
        if given is None and column and not isinstance(source, Array) and source.has(column):
            given = column
        self._require_sets(source.name, found=given is not None)
        if given is None:
            return None
        values = read_unlabelled(
            source, {"choice": checked("choice", checks.column_or_vector, given)}
        )
        sets = values.units(None, DataOptions(read=self.read), training=False).sets
        return None if sets is None else sets.codes

    def _require_sets(self, source: str, *, found: bool) -> None:
        if found and not self.has_sets:
            raise ConfigError("choice is for a model that was fitted with it.")
        if self.has_sets and not found:
            column = (
                f"the column {quote(self.columns['choice'])}, or "
                if "choice" in self.columns
                else ""
            )
            raise DataError(
                f"The model chooses among the rows of a set, so {source} needs {column}choice "
                "with a value for each row. Scores alone are Classifier.logits in Python."
            )

    def weights(self, source: "Array | Table", given: object) -> np.ndarray | None:
        """Of rows with no labels: their weights times their trials, where they have those."""
        roles = {"sample_weight": self.columns.get("sample_weight"), "trials": self.trials}
        found: dict[str, object] = {
            role: name
            for role, name in roles.items()
            if isinstance(name, str) and not isinstance(source, Array) and source.has(name)
        }
        # One number of trials for every row changes no average.
        had = [self.has_weights, self.has_trials and not isinstance(self.trials, float)]
        if given is not None:
            found["sample_weight"] = given
        elif len(found) < sum(had):
            warn(
                DataWarning,
                f"{source.name} lacks the weights or trials that the training rows had, so its "
                "rows count alike. To weight them, pass sample_weight.",
            )
        values = read_unlabelled(source, found)
        parts = [part for role in roles if (part := values.numbers(role)) is not None]
        weights = np.nan_to_num(np.prod(parts, 0)) if parts else None
        if weights is not None and not weights.any():
            raise DataError(f"{source.name}: every row has zero weight.")
        return weights

    def labelled(
        self,
        data: object,
        y: object,
        encoder: Encoder,
        classes: list[Label],
        changes: ScoringKeywords,
        *,
        multilabel: bool,
        ranks: Ranks = ONE_PROCESS,
    ) -> LabelledData:
        """`changes` override what was done in training."""
        known = ScoringKeywords.__annotations__
        if unknown := [key for key in changes if key not in known]:
            raise ConfigError(f"Unknown option {quote(unknown[0])}. {suggest(unknown[0], known)}")
        given: dict[str, object] = {
            "target": self.target or None,
            "relabel": self.relabel,
            "soft": not multilabel,
            "survey": self.survey,
            "trials": self.trials,
        }
        given |= {key: value for key, value in changes.items() if value is not None}
        if self.has_trials and given["trials"] is None:
            raise DataError(
                "The model was trained on counts, so these labels need their trials too. Pass "
                "trials with a value for each row, or trials=1 for single outcomes."
            )
        given["offset"] = self._offset(changes.get("offset"))
        given["read"] = self.read.updated(changes.get("read"))
        options = ScoringOptions.of(given)
        loaded = load_scoring(
            data, y, options, encoder, classes, self.columns, ranks, multilabel=multilabel
        )
        self._require_sets(loaded.name, found=loaded.units.sets is not None)
        if loaded.multilabel != multilabel:
            raise DataError(
                f"Of the model and the labels of {loaded.name}, only one is multi-label."
            )
        if loaded.offsets is not None:
            require_binary_offset(len(classes) == 2 and not multilabel)
        return loaded

    def like(
        self, training: LabelledData, data: object, y: object, changes: ScoringKeywords
    ) -> LabelledData:
        """Validation or test data, read before there is a model."""
        known = (training.blank_encoder(), training.classes, changes)
        ranks = training.source.ranks
        held = self.labelled(data, y, *known, multilabel=training.multilabel, ranks=ranks)
        # Vectors may each number their own groups from zero, so only columns are compared.
        by_name = held.role_columns.keys() & UNIT_ROLES
        if by_name and (shared := sorted(training.units.names & held.units.names)):
            warn(
                LeakWarning,
                f"{held.name} shares {count(len(shared), 'group')} with the training rows, such as "
                f"{listing(shared[:1])}, so its scores flatter the model on new groups.",
            )
        return held

    def _offset(self, given: object) -> object:
        if given is not None:
            return checked("offset", checks.per_row_number, given)
        if self.has_offset and self.offset is None:
            raise DataError(
                "The model was trained with an offset, so these rows need theirs too. Pass offset "
                "with a value for each row, or offset=0 for none."
            )
        return self.offset


def _is_flat(cells: Any) -> bool:
    """Whether this is one list of numbers or texts, not a column of such lists."""
    return hasattr(cells, "__len__") and all(
        cell is not None and not np.ndim(cell) for cell in cells
    )


def require_binary_offset(binary: bool) -> None:
    if not binary:
        raise ConfigError("offset is for two classes or a choice, but this model has more classes.")
