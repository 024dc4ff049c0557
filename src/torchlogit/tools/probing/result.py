"""What probing gives: a classifier that knows its network, and a table of many such."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self, Unpack

from torch import Tensor
from torch.utils.data import Dataset

from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.sources.arrays import Array
from torchlogit.data.sources.batches import require_order
from torchlogit.errors import ConfigError, listing, printable
from torchlogit.options.checks import is_list
from torchlogit.options.keywords import ReadKeywords, ScoringKeywords
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.metrics.evaluation import metric_names
from torchlogit.tools.probing.controls import CONTROL_METRICS
from torchlogit.tools.probing.extraction import Extractor, Key
from torchlogit.tools.probing.network import Layers
from torchlogit.tools.probing.pooling import Pooling, singles

if TYPE_CHECKING:
    import numpy as np
    import polars as pl
    from matplotlib.axes import Axes

    from torchlogit.data.sources.table import Table

_JOINER = " + "
_SHOWN_NAME = 80  # characters, which is enough for four joined layers


@dataclass(eq=False, repr=False)
class Probe(Classifier):
    """A loader goes through the network, as it is now. A matrix is taken to be its features."""

    extractor: Extractor | None = None

    @classmethod
    def of(cls, classifier: Classifier, extractor: Extractor) -> Self:
        values = {each.name: getattr(classifier, each.name) for each in fields(Classifier)}
        return cls(**values, extractor=extractor)

    def open(self, data: object, read: ReadKeywords | None = None) -> "Array | Table":
        if _is_loader(data):
            require_order(data, "their predictions")
            data, *_ = self._features(data)
        return super().open(data, read)

    def labelled(
        self, data: object, y: object = None, **how: Unpack[ScoringKeywords]
    ) -> LabelledData:
        if _is_loader(data):
            if y is not None or how.get("sample_weight") is not None:
                require_order(data, "labels or weights that are given beside it")
            data, labels, texts = self._features(data)
            if how.get("groups") is None:
                how["groups"] = texts
            y = labels if y is None else y
        return super().labelled(data, y, **how)

    def __copy__(self) -> Self:
        return type(self)(**{each.name: getattr(self, each.name) for each in fields(self)})

    def __getstate__(self) -> dict[str, Any]:
        """The network stays behind, as it does when the classifier is saved."""
        return vars(self) | {"extractor": None}

    def _features(self, loader: object) -> "tuple[Tensor, object, np.ndarray | None]":
        if self.extractor is None:
            raise ConfigError("A copied probe has no network. Give it features from extract.")
        features, labels, texts, _ = self.extractor.run(loader)
        return features[self.extractor.keys[0]], labels, texts


def _is_loader(data: object) -> bool:
    """Or a list of batches, each of which has a tensor somewhere in it."""
    if not isinstance(data, list) or not data:
        plain = hasattr(data, "shape") or isinstance(data, str | tuple | list | Mapping)
        return isinstance(data, Dataset) or (isinstance(data, Iterable) and not plain)
    first = data[0]
    members = first.values() if hasattr(first, "items") else first
    nested = hasattr(first, "items") or isinstance(first, tuple | list)
    return nested and any(getattr(each, "ndim", 0) for each in members)


@dataclass(eq=False, repr=False)
class LayerProbes:
    """`[layer, pool]` is a classifier. With one pool, `[layer]` will do.

    Joined layers or pools are a list, or their name in the table.
    """

    probes: dict[Key, Probe]
    select: str  # the validation metric by which `best` is chosen

    def __getitem__(self, key: object) -> Probe:
        pools = self._pool_names()
        asked: list[Any] = [key] if isinstance(key, tuple) and len(key) == 2 else []
        asked += [(key, only) for only in pools if len(pools) == 1]
        for layer, pool in asked:
            pool = tuple(pool) if is_list(pool) else pool
            for (own, its), probe in self.probes.items():
                if layer_name(layer) == layer_name(own) and pool in (its, pools[its]):
                    return probe
        raise KeyError(f"There is no probe {key!r}. There are: {listing(self.probes, 40)}.")

    @property
    def best(self) -> Key:
        """On the validation rows, so that the test rows have chosen nothing."""

        def rank(key: Key) -> tuple[float, float]:
            found = self.probes[key].validation_metrics
            return -found["accuracy"] * (self.select == "accuracy"), found["log_loss"]

        return min(self.probes, key=rank)

    @property
    def table(self) -> "pl.DataFrame":
        """A line for each layer and pool, with the metrics on the rows that `scored_on` names."""
        import polars as pl

        pools, lines = self._pool_names(), []
        for (layer, pool), probe in self.probes.items():
            own = ["accuracy", *metric_names(probe.family), *CONTROL_METRICS]
            names = [
                *own,
                "scored_on",
                *(f"{test}/{name}" for test in self._tests() for name in own),
            ]
            line = {"layer": layer_name(layer), "pool": pools[pool]}
            line |= {name: probe.metrics[name] for name in names if name in probe.metrics}
            line |= {f"val_{n}": probe.validation_metrics[n] for n in ("accuracy", "log_loss")}
            used = int(probe.weight.any(0).sum())
            lines.append(line | {"weight_decay": probe.weight_decay, "features": used})
        return pl.DataFrame(lines, schema_overrides={"layer": pl.String, "pool": pl.String})

    def plot(self, metric: str = "accuracy", ax: "Axes | None" = None) -> "Axes":
        from torchlogit.tools.plots.training import layers

        return layers(self.table, metric, ax)

    def __repr__(self) -> str:
        import polars as pl

        table, tests = self.table, [f"{name}/accuracy" for name in self._tests()]
        shown = ["layer", "pool", "accuracy", "log_loss", "selectivity", "scored_on", *tests]
        shown = [name for name in shown if name in table]
        with pl.Config(tbl_rows=len(table), tbl_cols=len(shown), fmt_str_lengths=_SHOWN_NAME):
            chosen = table.row(list(self.probes).index(self.best))[:2]
            named = ", ".join(printable(each) for each in chosen if each is not None) or "output"
            return f"{table.select(shown)!r}\nBest in validation: {named}"

    def _tests(self) -> list[str]:
        """Return the names of the test sets that have one."""
        metrics = next(iter(self.probes.values())).metrics
        return [key.removesuffix("/accuracy") for key in metrics if key.endswith("/accuracy")]

    def _pool_names(self) -> dict[Pooling, str | None]:
        """A function goes by its name, and by its place too if another has that name."""
        poolings = dict.fromkeys(pool for _, pool in self.probes)
        names: dict[Pooling, str | None] = {}
        for place, pool in enumerate(singles(poolings)):
            name = getattr(pool, "__name__", type(pool).__name__) if callable(pool) else pool
            names[pool] = f"{name} {place + 1}" if name in names.values() else name
        return {
            key: _JOINER.join(str(names[each]) for each in key) if is_list(key) else names[key]
            for key in poolings
        }


def layer_name(layer: Layers) -> str | None:
    """Return a layer's name, or one name for several that are joined."""
    if layer is None or isinstance(layer, str):
        return layer
    return _JOINER.join("output" if each is None else str(each) for each in layer)
