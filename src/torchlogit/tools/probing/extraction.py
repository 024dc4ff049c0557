"""Running a backbone over a loader once, without changing either."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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

from torchlogit.data.labels.outcomes import lacks_label
from torchlogit.data.sources.arrays import as_vector
from torchlogit.data.sources.batches import as_batches, pair, random_state_kept, unpadded_rows
from torchlogit.data.sources.row_store import RowStore
from torchlogit.errors import ConfigError, DataError, quote
from torchlogit.runtime import progress
from torchlogit.runtime.ranks import Ranks
from torchlogit.tools.probing import network
from torchlogit.tools.probing.layouts import Layouts
from torchlogit.tools.probing.network import Layers
from torchlogit.tools.probing.pooling import SEQUENCE, Pool, main_tensor, pooled, read_pools

Unpack: TypeAlias = Callable[[Any], tuple[Any, Any]]
Pools: TypeAlias = Pool | Sequence[Pool]
Key: TypeAlias = tuple[str | None, Pool]
_LABEL_KEYS = ("labels", "label")  # as Hugging Face's collators and data sets name them


class Extracted(NamedTuple):
    features: dict[Key, Tensor]
    labels: Tensor | np.ndarray | None  # an array only if they are not numbers


class Extraction(NamedTuple):
    """What one pass over a loader gives."""

    features: dict[Key, Tensor]
    labels: np.ndarray | None
    texts: np.ndarray | None  # where the rows are tokens, the example that each came from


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
    features, y, _ = Extractor.of(model, layers, pool, normalize, unpack, owner).run(loader)
    numeric = y is not None and y.dtype.kind in "bif"
    return Extracted(features, torch.from_numpy(y) if numeric else y)


@dataclass(frozen=True)
class Extractor:
    backbone: Callable[..., Any]
    module: nn.Module  # the one that `backbone` is or runs, or else an empty one
    layers: list[str | None]
    pools: list[Pool]
    normalize: bool
    unpack: Unpack
    optional: frozenset[str | None]  # the layers that are left out if they never run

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
        optional = frozenset(found) - network.named_exactly(layers)
        return cls(backbone, module, found, read_pools(pool), normalize, unpack or split, optional)

    @property
    def keys(self) -> list[Key]:
        return list(product(self.layers, self.pools))

    @cached_property
    def mask_takers(self) -> list[tuple[nn.Module, list[str]]]:
        return network.mask_takers(self.module)

    def only(self, key: Key) -> "Extractor":
        return replace(self, layers=[key[0]], pools=[key[1]])

    def run(self, loader: Any, most_batches: int | None = None) -> Extraction:
        batches, layouts = as_batches(loader), Layouts(self.module)
        stores: dict[Key, RowStore] = {}
        labels, sizes, running = [], [], self
        with random_state_kept(batches), network.evaluating(self.module):
            for batch in islice(batches, most_batches):
                one = _Pass(running, layouts, *self.unpack(batch))
                for key, rows in one.run().items():
                    stores.setdefault(key, RowStore(len(self.keys))).add(rows)
                if running is self:  # the first batch has shown which layers run
                    ran = [layer for layer in self.layers if (layer, self.pools[0]) in stores]
                    running = replace(self, layers=ran, optional=frozenset())
                sizes.append(one.sizes)
                progress.report_count("batch", len(sizes), length_hint(batches))
                if one.labels is not None:
                    labels.append(one.labels)
        features = {key: stores.get(key, RowStore()).joined() for key in running.keys}
        if len({each.shape[1:] for each in labels}) > 1:
            raise DataError('The labels differ in shape. For one on each token, set pool="tokens".')
        y, counts = np.concatenate(labels) if labels else None, np.concatenate(sizes)
        if most_batches is None:
            features, y, counts = _from_all_ranks(features, y, counts, loader)
        texts = np.repeat(np.arange(len(counts)), counts) if "tokens" in self.pools else None
        return Extraction(features, y, texts)


class _Pass:
    """One batch through the network. Outputs are pooled at once, so that none is held for long."""

    def __init__(self, extractor: Extractor, layouts: Layouts, x: Any, y: Any) -> None:
        self.extractor, self.layouts = extractor, layouts
        self.x = network.moved(x, network.device_of(extractor.module))
        self.labels = None if y is None else as_vector(y, "y").copy()
        self.mask: Tensor | None = None
        self.found: dict[Key, Tensor] = {}
        self.sizes = np.ones(0, int)  # the rows that each example gave

    def run(self) -> dict[Key, Tensor]:
        backbone, module = self.extractor.backbone, self.extractor.module
        self._note_mask(self.x)
        with self._listening():
            own = network.unwrapped(backbone, None) if isinstance(backbone, nn.Module) else backbone
            as_keywords = isinstance(self.x, Mapping) and (
                own is module or backbone in (module, module.forward)
            )
            output = backbone(**self.x) if as_keywords else backbone(self.x)
        if None in self.extractor.layers:
            self._take(None, output)
        missing = [key[0] for key in self.extractor.keys if key not in self.found]
        if self.found:
            missing = [layer for layer in missing if layer not in self.extractor.optional]
        if missing:
            raise ConfigError(f"The layer {quote(missing[0])} did not run in the forward pass.")
        rows = len(next(iter(self.found.values())))
        self.sizes = np.ones(rows, int)
        if "tokens" in self.extractor.pools and (kept := self._tokens()) is not None:
            self.sizes = kept.sum(1).numpy()
            if self.labels is not None:
                self.labels = self.labels.reshape(kept.shape)[kept.numpy()]
        for (layer, _), each in self.found.items():
            if len(each) != (wanted := rows if self.labels is None else len(self.labels)):
                raise DataError(
                    f"A batch of {wanted:,} has {len(each):,} rows from {_name(layer)}. The batch "
                    "must be the first dimension of its output, or else leave that layer out."
                )
        return self.found

    @contextmanager
    def _listening(self) -> Iterator[None]:
        module = self.extractor.module
        with ExitStack() as hooks:
            hooks.enter_context(self.layouts.watching())
            if self.extractor.layers != [None]:
                hooks.enter_context(network.uncompiled())
            for layer in self.extractor.layers:
                if layer is not None:
                    take = partial(self._take, layer)
                    hooks.enter_context(network.tapped(module.get_submodule(layer), take))
            # A function or a wrapper may make the mask itself, and then only what it calls sees it.
            for taker, names in self.extractor.mask_takers if self.mask is None else ():
                hooks.enter_context(network.overhearing(taker, names, self._note_mask))
            yield

    def _note_mask(self, inputs: object) -> None:
        if (mask := network.real_tokens(inputs)) is not None:
            self.mask = mask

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

    def _take(self, layer: str | None, output: object) -> None:
        values = main_tensor(output, _name(layer))
        if values.is_nested and self.mask is not None:  # as inside torch's own TransformerEncoder
            values = values.to_padded_tensor(0, (*self.mask.shape, values.size(-1)))
        for pool in self.extractor.pools:
            mask = self._tokens() if pool == "tokens" else self.mask
            rows = pooled(self._as_pool_takes(layer, values, pool), pool, mask, _name(layer))
            if self.extractor.normalize:
                rows = F.normalize(rows.to(torch.promote_types(rows.dtype, torch.float32)))
            self.found[layer, pool] = rows.clone()  # as the next layer may work in place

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


def split(batch: object) -> tuple[Any, Any]:
    """An (x, y) pair, or a mapping of inputs that may also hold the labels."""
    if not isinstance(batch, Mapping):
        return pair(batch)
    labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
    return {key: value for key, value in batch.items() if key not in _LABEL_KEYS}, labels


def _from_all_ranks(
    features: dict[Key, Tensor], y: np.ndarray | None, sizes: np.ndarray, loader: Any
) -> tuple[dict[Key, Tensor], np.ndarray | None, np.ndarray]:
    """A `DistributedSampler` gives each rank a share, padded with repeats that must not count."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or not torch.distributed.is_initialized():
        return features, y, sizes
    sizes = sizes[: unpadded_rows(sampler)]
    real = int(sizes.sum())
    ranks = Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    every = {
        key: torch.cat(ranks.gather(x[:real].cpu())).to(x.device) for key, x in features.items()
    }
    labels = None if y is None else np.concatenate(ranks.gather(y[:real]))
    return every, labels, np.concatenate(ranks.gather(sizes))
