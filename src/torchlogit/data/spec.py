"""How the training data was read, kept so that new data is read the same way."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from torchlogit.data.labelled import LabelledData
from torchlogit.data.loading import load_scoring
from torchlogit.errors import DataError
from torchlogit.features.encoder import Encoder
from torchlogit.options.groups import Options, ReadOptions
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks
from torchlogit.sources.arrays import Array
from torchlogit.sources.batches import require_order
from torchlogit.sources.opening import open_source

if TYPE_CHECKING:
    from torchlogit.sources.table import Table


@dataclass(frozen=True)
class DataSpec:
    target: list[str]
    weight_column: str | None
    read: ReadOptions
    relabel: dict[Any, Any] | None
    positive_named: bool

    @classmethod
    def of(cls, data: LabelledData, options: Options) -> "DataSpec":
        column = options.sample_weight if isinstance(options.sample_weight, str) else None
        # Whether to stream depends on the file at hand, so it is not passed on.
        read = options.read.updated({"stream": None})
        return cls(data.target, column, read, options.relabel, options.positive is not None)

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
        self, data: Any, encoder: Encoder, read: Mapping[str, Any] | None
    ) -> "Array | Table":
        require_order(data, "their predictions")
        unneeded = [*self.target, *filter(None, [self.weight_column])]
        return open_source(data, self.read.updated(read), encoder.wanted(), unneeded)

    def labelled(
        self,
        data: Any,
        y: Any,
        encoder: Encoder,
        classes: list[Any],
        multilabel: bool,
        ranks: Ranks = ONE_PROCESS,
        **changes: Any,
    ) -> LabelledData:
        """`changes` override `target`, `sample_weight`, `relabel` or `read`."""
        given = {"target": self.target or None, "relabel": self.relabel}
        given |= {key: value for key, value in changes.items() if value is not None}
        options = Options.of({**given, "read": self.read.updated(changes.get("read"))})
        loaded = load_scoring(data, y, options, encoder, classes, self.weight_column, ranks)
        if loaded.multilabel != multilabel:
            raise DataError(
                f"Of the model and the labels of {loaded.name}, only one is multi-label."
            )
        return loaded

    def like(
        self, training: LabelledData, data: Any, y: Any = None, **changes: Any
    ) -> LabelledData:
        """Validation or test data, read before there is a model."""
        known = (training.blank_encoder(), training.classes, training.multilabel)
        return self.labelled(data, y, *known, training.source.ranks, **changes)
