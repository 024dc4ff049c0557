"""Running a backbone over a loader once, without changing either."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from operator import length_hint
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from torchlogit.core.model import uncompiled
from torchlogit.data.sources.batches import as_batches, pair, random_state_kept, unpadded_rows
from torchlogit.data.sources.row_store import RowStore
from torchlogit.errors import DataError, blaming
from torchlogit.runtime import progress
from torchlogit.runtime.ranks import Ranks
from torchlogit.tools.probing import network
from torchlogit.tools.probing.early_exit import EarlyExit
from torchlogit.tools.probing.forward import Pass
from torchlogit.tools.probing.layouts import Layouts
from torchlogit.tools.probing.network import Layer, Layers, Name
from torchlogit.tools.probing.pooling import Pool, Pooling, joined, parts_of, read_pools, singles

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
        optional = frozenset(singles(found)) - network.named_exactly(layers)
        return cls(backbone, module, found, read_pools(pool), normalize, unpack or pair, optional)

    @property
    def keys(self) -> list[Key]:
        return list(product(self.layers, self.pools))

    @cached_property
    def mask_takers(self) -> list[tuple[nn.Module, list[str]]]:
        return network.mask_takers(self.module)

    @cached_property
    def tapped(self) -> list[Name]:
        return singles(self.layers)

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
                one = Pass(running, layouts, *self.unpack(batch))
                one.run(early)
                if running is self:  # the first batch has shown which layers run
                    running = self.among(one.calls)
                for key in running.keys:
                    stores.setdefault(key, RowStore(len(running.keys))).add(one.features(key))
                sizes.append(one.sizes)
                labels.append(one.labels)
                ids.append(one.ids)
                progress.report_count("batch", len(sizes), length_hint(batches))
            exits_held = _exits_held(running, early, layouts)
        if not exits_held:
            stores.clear()  # or the features would be held twice
            with blaming("A probed layer repeats for longer inputs, so the loader was read again"):
                return self.run(loader, most_batches, early)
        features = {key: stores.get(key, RowStore()).joined() for key in running.keys}
        if len({each.shape[1:] for each in labels if each is not None}) > 1:
            raise DataError('The labels differ in shape. For one on each token, set pool="tokens".')
        vectors, counts = [_concatenated(labels), _concatenated(ids)], np.concatenate(sizes)
        if most_batches is None:
            features, vectors, counts = _from_all_ranks(features, vectors, counts, loader)
        texts = np.repeat(np.arange(len(counts)), counts) if "tokens" in self.pools else None
        return Extraction(features, vectors[0], texts, vectors[1])


def _exits_held(extractor: Extractor, early: EarlyExit, layouts: Layouts) -> bool:
    """Run the largest inputs that left early to their end, and say whether no layer ran again."""
    doubts = early.doubts()
    for x in doubts:
        Pass(extractor, layouts, x, None).run_whole(early)
    return early.is_open or not doubts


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
