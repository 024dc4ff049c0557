"""A source with its targets, weights, offsets and groups."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.matrix.dense import Dense
from torchlogit.core.matrix.kernels import product_work
from torchlogit.core.matrix.rows import Rows
from torchlogit.data.features.array_encoder import ArrayEncoder
from torchlogit.data.features.protocol import Encoder
from torchlogit.data.labels.coded import Coded, tally
from torchlogit.data.labels.outcomes import Weighting, weighting_of
from torchlogit.data.labels.units import Units
from torchlogit.data.sources.arrays import Array
from torchlogit.options.groups import Options
from torchlogit.options.keywords import Label

if TYPE_CHECKING:
    from torchlogit.data.features.schema import Field
    from torchlogit.data.sources.table import Table

_LISTS, _LIST_ENTRIES = ("text", "vector", "tags"), 100  # kinds of cell that give many entries


@dataclass(frozen=True)
class LabelledData:
    """The per-row arrays cover every row on every rank. Only the features are sharded.

    A subset does not copy the source: it marks its own rows as `active`.
    """

    source: "Array | Table"
    classes: list[Label]
    targets: np.ndarray  # in one of the forms that `core/families/base.py` lists
    multilabel: bool = False
    order_declared: bool = False  # whether the user said which class is the positive one
    empty: tuple[int, ...] = ()  # the classes that the training data has no row of
    target: list[str] = field(default_factory=list)  # the label columns of a table
    role_columns: dict[str, str] = field(default_factory=dict)  # its weight, offset... columns
    weights: np.ndarray | None = None  # times the trials, if there are any
    survey: bool | None = None  # what the user said of the weights
    trials: np.ndarray | None = None
    offsets: np.ndarray | None = None
    units: Units = Units()
    subgroups: Coded | None = None  # from `by`
    active: np.ndarray | None = None  # None is every row
    drawn_at_random: bool = False  # whether these rows were set aside from the training rows so
    blank_shares: dict[str, float] = field(default_factory=dict)  # of the columns that lost rows
    fields: "list[Field]" = field(default_factory=list)
    copy_subsets: bool = False  # in place of masking them, as masked rows may hold anything
    resident: Rows | None = None  # on a GPU; a subset gives the others a weight of zero
    frugal: bool = False  # whether a GPU has run out of memory on these rows once already

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def soft(self) -> bool:
        """Whether the targets are shares of a row, not whole classes."""
        return self.targets.dtype.kind == "f"

    @property
    def size(self) -> int:
        return len(self.targets) if self.active is None else int(np.count_nonzero(self.active))

    @property
    def outputs(self) -> int:
        """At most how many a model of these labels has."""
        return 1 if len(self.classes) == 2 and not self.multilabel else len(self.classes)

    @property
    def work(self) -> float:
        """That of a pass over the rows. A table's is a guess, from the kinds of its columns."""
        rows = len(self.targets)
        if not isinstance(self.source, Array):
            entries = sum(_LIST_ENTRIES if f.kind in _LISTS else f.used for f in self.fields)
            return product_work(rows, rows * entries, self.outputs, dense=False)
        x = self.source.x
        return product_work(rows, x.values.numel(), self.outputs, dense=isinstance(x, Dense))

    @property
    def index(self) -> slice | np.ndarray:
        """It picks the active rows out of a per-row array."""
        return slice(None) if self.active is None else self.active

    @property
    def mask(self) -> np.ndarray:
        """Whether each row is active."""
        return np.ones(len(self.targets), bool) if self.active is None else self.active

    @property
    def total_weight(self) -> float:
        if self.weights is None:
            return self.size
        return float(self.weights.sum(where=True if self.active is None else self.active))

    @property
    def weighting(self) -> Weighting:
        """What the weights of these rows stand for."""
        if (weights := self._own_weights()) is None:
            return "counts"
        targets = torch.from_numpy(self.targets[self.index])
        return weighting_of(torch.from_numpy(weights), targets, self.survey)

    def rescaled(self, *, firth: bool = False) -> "LabelledData":
        """Give survey weights a mean of 1 over these rows alone, as only their ratios matter.

        Undeclared ones keep their size, unless Firth's correction would turn on it.
        """
        if not (self.survey or (firth and self.weighting == "survey")):
            return self
        own = self.observed._own_weights()  # noqa: SLF001
        assert own is not None and self.weights is not None
        return replace(self, weights=self.weights / own.mean(), survey=True)

    def subset(self, mask: np.ndarray) -> "LabelledData":
        return replace(self, active=mask if self.active is None else mask & self.active)

    @property
    def observed(self) -> "LabelledData":
        """A row for each observation: every active one, or the chosen one of each set."""
        return self if self.units.sets is None else self.subset(self.targets == 1)

    def without_empty(self, empty: tuple[int, ...]) -> "LabelledData":
        """Return the rows of the other classes, as if those were all."""
        kept = ~np.isin(np.arange(len(self.classes)), empty)
        classes = [label for label, has_rows in zip(self.classes, kept, strict=True) if has_rows]
        targets = (kept.cumsum() - 1).clip(min=0).astype(self.targets.dtype)[self.targets]
        known = kept[self.targets]
        data = self if known[self.index].all() else self.subset(known)
        return replace(data, classes=classes, targets=targets, empty=())

    def class_totals(self, *, weighted: bool = True) -> np.ndarray:
        """The weight of each class; for multi-label, of the noes and yeses: (2, labels)."""
        weights = (self.active, self.weights if weighted else None)
        if self.soft:
            return self._summed_shares(*weights)
        if self.multilabel:
            return np.stack([tally(column, 2, *weights) for column in self.targets.T], 1)
        return tally(self.targets, len(self.classes), *weights)

    def class_rows(self) -> np.ndarray:
        """As `class_totals`, but counting the rows that have any share in each class."""
        if not self.soft:
            return self.class_totals(weighted=False)
        targets = self.targets[self.index]
        if targets.ndim == 2 and not self.multilabel:
            return (targets > 0).sum(0)
        return np.stack([(targets < 1).sum(0), (targets > 0).sum(0)])

    def likeliest(self) -> np.ndarray:
        """The targets as whole classes. A cell with no label counts as a no."""
        if not self.soft:
            return self.targets
        if self.targets.ndim == 2 and not self.multilabel:
            return self.targets.argmax(1)
        return (self.targets > 1 - self.targets).astype(np.uint8)

    def blank_encoder(self) -> Encoder:
        """One that has learnt nothing yet, but can already `prepare` data like this."""
        if isinstance(self.source, Array):
            return ArrayEncoder.learn(self.source)
        from torchlogit.data.features.table_encoder import TableEncoder

        return TableEncoder(self.fields, [])

    def learn_encoder(self, options: Options) -> Encoder:
        if isinstance(self.source, Array):
            return self.blank_encoder()
        from torchlogit.data.features.table_encoder import TableEncoder

        scale = max(1, self.size / self.total_weight)
        return TableEncoder.learn(
            self.source, self.fields, self.active, self.weights, scale, options
        )

    def _own_weights(self) -> np.ndarray | None:
        """Return the active rows' `sample_weight`, without their trials."""
        if self.weights is None:
            return None
        weights = self.weights[self.index]
        return weights if self.trials is None else weights / self.trials[self.index]

    def _summed_shares(self, active: np.ndarray | None, weights: np.ndarray | None) -> np.ndarray:
        weights = np.ones(len(self.targets)) if weights is None else weights
        weights = weights if active is None else weights * active
        if self.targets.ndim == 2 and not self.multilabel:
            return np.einsum("r,rc->c", weights, self.targets)
        sides = (np.nan_to_num(shares) for shares in (1 - self.targets, self.targets))
        return np.stack([np.einsum("r,r...->...", weights, shares) for shares in sides])


def row_index(ids: range | Tensor) -> slice | np.ndarray:
    """Row ids as an index into the per-row arrays."""
    return slice(ids.start, ids.stop) if isinstance(ids, range) else ids.cpu().numpy()
