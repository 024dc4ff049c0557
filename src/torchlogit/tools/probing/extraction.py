"""Running a backbone over a loader once, without changing either."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, product
from operator import length_hint
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DistributedSampler

from torchlogit.core.model import uncompiled
from torchlogit.data.labels.outcomes import lacks_label
from torchlogit.data.sources.arrays import as_vector
from torchlogit.data.sources.batches import (
    as_batches,
    called_with,
    pair,
    random_state_kept,
    unpadded_rows,
)
from torchlogit.data.sources.row_store import RowStore
from torchlogit.errors import ConfigError, DataError, quote
from torchlogit.runtime import progress
from torchlogit.runtime.ranks import Ranks
from torchlogit.tools.probing import network
from torchlogit.tools.probing.early_exit import EarlyExit, Finished
from torchlogit.tools.probing.layouts import Layouts
from torchlogit.tools.probing.network import Layer, Layers, Name
from torchlogit.tools.probing.pooling import (
    SEQUENCE,
    PartT,
    Pool,
    Pooling,
    joined,
    main_tensor,
    parts_of,
    pooled,
    read_pools,
)

Unpack: TypeAlias = Callable[[Any], tuple[Any, Any]]
Pools: TypeAlias = Pool | Sequence[Pool | Sequence[Pool]]
Key: TypeAlias = tuple[Layer, Pooling]


class Extracted(NamedTuple):
    features: dict[Key, Tensor]
    labels: Tensor | np.ndarray | None  # an array only if they are not numbers


class Extraction(NamedTuple):
    """What one pass over a loader gives."""

    features: dict[Key, Tensor]
    labels: np.ndarray | None
    texts: np.ndarray | None  # where the rows are tokens, the example that each came from
    ids: np.ndarray | None  # and their ids, if the input shows them


def extract(
    model: Callable[..., Any],
    loader: Any,
    layers: Layers = None,
    pool: Pools = None,
    *,
    normalize: bool = False,
    unpack: Unpack | None = None,
    owner: nn.Module | None = None,
) -> Extracted:
    """`({(layer, pool): features}, labels)`, from one pass. docs/probes.md has the arguments."""
    features, y, *_ = Extractor.of(model, layers, pool, normalize, unpack, owner).run(loader)
    numeric = y is not None and y.dtype.kind in "bif"
    return Extracted(features, torch.from_numpy(y) if numeric else y)


@dataclass(frozen=True)
class Extractor:
    backbone: Callable[..., Any]
    module: nn.Module  # the one that `backbone` is or runs, or else an empty one
    layers: list[Layer]
    pools: list[Pooling]
    normalize: bool
    unpack: Unpack
    optional: frozenset[Name]  # the layers that are left out if they never run

    @classmethod
    def of(
        cls,
        backbone: Callable[..., Any],
        layers: Layers,
        pool: Pools,
        normalize: bool,
        unpack: Unpack | None,
        owner: nn.Module | None,
    ) -> "Extractor":
        module = getattr(backbone, "__self__", backbone) if owner is None else owner
        module = network.unwrapped(module, layers) if isinstance(module, nn.Module) else nn.Module()
        found = network.find_layers(module, layers)
        optional = frozenset(_singles(found)) - network.named_exactly(layers)
        return cls(backbone, module, found, read_pools(pool), normalize, unpack or pair, optional)

    @property
    def keys(self) -> list[Key]:
        return list(product(self.layers, self.pools))

    @cached_property
    def mask_takers(self) -> list[tuple[nn.Module, list[str]]]:
        return network.mask_takers(self.module)

    @cached_property
    def tapped(self) -> list[Name]:
        return _singles(self.layers)

    def only(self, key: Key) -> "Extractor":
        return replace(self, layers=[key[0]], pools=[key[1]])

    def among(self, ran: Iterable[Name]) -> "Extractor":
        """Return this without the layers that did not run."""
        kept = ([name for name in parts_of(layer) if name in ran] for layer in self.layers)
        layers = dict.fromkeys(joined(names) for names in kept if names)
        return replace(self, layers=list(layers), optional=frozenset())

    def early_exit(self) -> EarlyExit:
        return EarlyExit(self.plain_backbone, self.module, self.tapped)

    @property
    def plain_backbone(self) -> Callable[..., Any]:
        """The backbone, or the module if that is what torch.compile has wrapped in it."""
        return self.module if uncompiled(self.backbone) is self.module else self.backbone

    def run(
        self, loader: Any, most_batches: int | None = None, early: EarlyExit | None = None
    ) -> Extraction:
        """Runs over several loaders may share an `early` exit, so that only the first learns it."""
        batches, layouts = as_batches(loader), Layouts(self.module)
        early = early or self.early_exit()
        stores: dict[Key, RowStore] = {}
        labels, ids, sizes, running = [], [], [], self
        with random_state_kept(batches), network.evaluating(self.module):
            for batch in islice(batches, most_batches):
                one = _Pass(running, layouts, *self.unpack(batch))
                one.run(early)
                if running is self:  # the first batch has shown which layers run
                    running = self.among(one.calls)
                for key in running.keys:
                    stores.setdefault(key, RowStore(len(running.keys))).add(one.features(key))
                sizes.append(one.sizes)
                labels.append(one.labels)
                ids.append(one.ids)
                progress.report_count("batch", len(sizes), length_hint(batches))
        features = {key: stores.get(key, RowStore()).joined() for key in running.keys}
        if len({each.shape[1:] for each in labels if each is not None}) > 1:
            raise DataError('The labels differ in shape. For one on each token, set pool="tokens".')
        vectors, counts = [_concatenated(labels), _concatenated(ids)], np.concatenate(sizes)
        if most_batches is None:
            features, vectors, counts = _from_all_ranks(features, vectors, counts, loader)
        texts = np.repeat(np.arange(len(counts)), counts) if "tokens" in self.pools else None
        return Extraction(features, vectors[0], texts, vectors[1])


class _Pass:
    """One batch through the network. Outputs are pooled at once, so that none is held for long."""

    def __init__(self, extractor: Extractor, layouts: Layouts, x: Any, y: Any) -> None:
        self.extractor, self.layouts = extractor, layouts
        self.x = network.moved(x, network.device_of(extractor.module))
        self.labels = None if y is None else as_vector(y, "y").copy()
        self.sizes = np.ones(0, int)  # the rows that each example gave
        self.ids: np.ndarray | None = None  # of the rows, if they are tokens
        self.calls: Counter[Name] = Counter()
        self.mask = network.real_tokens(self.x)
        self._input_ids = network.token_ids(self.x)
        # A function or a wrapper may make the mask itself, and then only what it calls sees it.
        self._takers = extractor.mask_takers if self.mask is None else []
        self._awaits_mask = len(self._takers) > 1  # the first is the whole network
        self._unmasked: set[torch.Size] = set()  # the (batch, tokens) of outputs pooled without one
        self._may_exit = False
        self._found: dict[tuple[Name, Pool], Tensor] = {}

    def run(self, early: EarlyExit) -> None:
        self._may_exit = early.allows(self.x)
        with suppress(Finished) if self._may_exit else early.learning(self.x, self.calls):
            self._forward()
        if self.mask is not None and self.mask.shape in self._unmasked:  # it came after a layer
            self.calls.clear()
            with suppress(Finished):
                self._forward()
        missing = [layer for layer in self.extractor.tapped if layer not in self.calls]
        if self.calls:
            missing = [layer for layer in missing if layer not in self.extractor.optional]
        if missing:
            raise ConfigError(f"The layer {quote(missing[0])} did not run in the forward pass.")
        self._pair_with_labels()

    def features(self, key: Key) -> Tensor:
        """Return the rows of a layer and pool, or of several side by side."""
        parts = [self._found[each] for each in product(parts_of(key[0]), parts_of(key[1]))]
        if len(parts) == 1:
            return parts[0]
        rows = torch.cat([part.to(parts[0].device) for part in parts], 1)
        return rows / len(parts) ** 0.5 if self.extractor.normalize else rows

    def _forward(self) -> None:
        backbone, module = self.extractor.backbone, self.extractor.module
        is_module = self.extractor.plain_backbone in (module, module.forward)
        with self._listening():
            output = called_with(backbone, self.x) if is_module else backbone(self.x)
        if None in self.extractor.tapped:
            self._take(None, output)

    def _pair_with_labels(self) -> None:
        rows = len(next(iter(self._found.values())))
        self.sizes = np.ones(rows, int)
        if "tokens" in self.extractor.pools and (kept := self._tokens()) is not None:
            self.sizes = kept.sum(1).numpy()
            if self.labels is not None:
                self.labels = self.labels.reshape(kept.shape)[kept.numpy()]
            if self._input_ids is not None and self._input_ids.shape == kept.shape:
                self.ids = self._input_ids.cpu()[kept].numpy()
        for (layer, _), each in self._found.items():
            if len(each) != (wanted := rows if self.labels is None else len(self.labels)):
                raise DataError(
                    f"A batch of {wanted:,} has {len(each):,} rows from {_name(layer)}. The batch "
                    "must be the first dimension of its output, or else leave that layer out."
                )

    @contextmanager
    def _listening(self) -> Iterator[None]:
        module = self.extractor.module
        with ExitStack() as hooks:
            hooks.enter_context(self.layouts.watching())
            if self.extractor.tapped != [None]:
                hooks.enter_context(network.eager())
            for layer in self.extractor.tapped:
                if layer is not None:
                    take = partial(self._take, layer)
                    hooks.enter_context(network.tapped(module.get_submodule(layer), take))
            for taker, names in self._takers:
                hooks.enter_context(network.overhearing(taker, names, partial(self._hear, taker)))
            yield

    def _hear(self, taker: nn.Module, inputs: object) -> None:
        if (mask := network.real_tokens(inputs)) is not None:
            self.mask = mask
        if self._input_ids is None:
            self._input_ids = network.token_ids(inputs)
        if mask is not None or taker is not self.extractor.module:
            self._awaits_mask = False
        self._exit_if_done()

    def _exit_if_done(self) -> None:
        has_all = len(self.calls) == len(self.extractor.tapped)
        if self._may_exit and has_all and not (self._awaits_mask and self._unmasked):
            raise Finished

    def _tokens(self) -> Tensor | None:
        """Those that become rows: not padding, and with a label if any has one."""
        mask = None if self.mask is None else self.mask.cpu()
        if self.labels is None:
            return mask
        if self.labels.ndim < 2 or (mask is not None and mask.shape != self.labels.shape):
            raise DataError(
                f'pool "tokens" needs a label for each token, not a shape of {self.labels.shape}.'
            )
        labelled = torch.from_numpy(~lacks_label(self.labels)).flatten(1)
        return labelled if mask is None else labelled & mask

    def _take(self, layer: Name, output: object) -> None:
        values = main_tensor(output, _name(layer))
        if values.is_nested and self.mask is not None:  # as inside torch's own TransformerEncoder
            values = values.to_padded_tensor(0, (*self.mask.shape, values.size(-1)))
        for pool in _singles(self.extractor.pools):
            mask = self._tokens() if pool == "tokens" else self.mask
            arranged = self._as_pool_takes(layer, values, pool)
            if self.mask is None and arranged.ndim == SEQUENCE:
                self._unmasked.add(arranged.shape[:2])
            rows = pooled(arranged, pool, mask, _name(layer))
            if self.extractor.normalize:
                rows = F.normalize(rows.to(torch.promote_types(rows.dtype, torch.float32)))
            self._found[layer, pool] = rows.clone()  # as the next layer may work in place
        self.calls[layer] += 1
        self._exit_if_done()

    def _as_pool_takes(self, layer: str | None, values: Tensor, pool: Pool) -> Tensor:
        """A function of the user's gets the output as it is."""
        if values.ndim != SEQUENCE or callable(pool) or pool is None:
            return values
        if self.layouts.has_channels_first(values):
            return values if pool == "flatten" else values.mT
        given = (each for each in (self.labels, self.mask, self.x) if hasattr(each, "shape"))
        batch = next(map(len, given), None)  # type: ignore[arg-type]
        return self.layouts.batch_first(layer, values, batch, _name(layer))


def _name(layer: str | None) -> str:
    return "the backbone" if layer is None else f"the layer {quote(layer)}"


def _singles(keys: Iterable[PartT | tuple[PartT, ...]]) -> list[PartT]:
    """Return the layers or pools that these keys are made of."""
    return list(dict.fromkeys(part for key in keys for part in parts_of(key)))


def _concatenated(parts: list[np.ndarray | None]) -> np.ndarray | None:
    given = [part for part in parts if part is not None]
    return np.concatenate(given) if given else None


def _from_all_ranks(
    features: dict[Key, Tensor], vectors: list[np.ndarray | None], sizes: np.ndarray, loader: Any
) -> tuple[dict[Key, Tensor], list[np.ndarray | None], np.ndarray]:
    """A `DistributedSampler` gives each rank a share, padded with repeats that must not count."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or not torch.distributed.is_initialized():
        return features, vectors, sizes
    sizes = sizes[: unpadded_rows(sampler)]
    real = int(sizes.sum())
    ranks = Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    every = {
        key: torch.cat(ranks.gather(x[:real].cpu())).to(x.device) for key, x in features.items()
    }
    vectors = [v if v is None else np.concatenate(ranks.gather(v[:real])) for v in vectors]
    return every, vectors, np.concatenate(ranks.gather(sizes))
