"""One batch through a network, under the hooks that take and pool its layers' outputs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchlogit.data.labels.outcomes import lacks_label
from torchlogit.data.sources.arrays import as_vector
from torchlogit.data.sources.batches import called_with
from torchlogit.errors import ConfigError, DataError, quote
from torchlogit.tools.probing import network
from torchlogit.tools.probing.early_exit import EarlyExit, Finished
from torchlogit.tools.probing.layouts import Layouts
from torchlogit.tools.probing.network import Name
from torchlogit.tools.probing.pooling import SEQUENCE, Pool, main_tensor, parts_of, pooled, singles

if TYPE_CHECKING:
    from torchlogit.tools.probing.extraction import Extractor, Key


class Pass:
    """One batch through the network. Outputs are pooled at once, so that none is held for long."""

    def __init__(self, extractor: "Extractor", layouts: Layouts, x: Any, y: Any) -> None:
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
        # With inputs of several shapes, a mask that comes after a layer may be another input's.
        self._is_aligned = len({each.shape for each in network.tensors_in(self.x)}) <= 1
        self._first_mask: Tensor | None = None
        self._awaits_mask = len(self._takers) > 1  # the first is the whole network
        self._unmasked: dict[Name, torch.Size] = {}  # (batch, tokens), of those pooled without it
        self._wanted = extractor.tapped
        self._may_exit = False
        self._found: dict[tuple[Name, Pool], Tensor] = {}

    def run_whole(self, early: EarlyExit) -> None:
        with early.learning(self.x, self.calls):
            self._forward()

    def run(self, early: EarlyExit) -> None:
        self._may_exit = early.is_open
        if self._may_exit:
            early.note_exit(self.x)
            self._forward()
        else:
            self.run_whole(early)
        shape = None if self._first_mask is None else self._first_mask.shape
        if late := [layer for layer, own in self._unmasked.items() if own == shape]:
            self._wanted, self.mask = late, self._first_mask  # which the mask came too late for
            self.calls -= Counter({layer: self.calls[layer] for layer in late})
            self._forward()
        missing = [layer for layer in self.extractor.tapped if layer not in self.calls]
        if self.calls:
            missing = [layer for layer in missing if layer not in self.extractor.optional]
        if missing:
            raise ConfigError(f"The layer {quote(missing[0])} did not run in the forward pass.")
        self._pair_with_labels()

    def features(self, key: "Key") -> Tensor:
        """Return the rows of a layer and pool, or of several side by side."""
        parts = [self._found[each] for each in product(parts_of(key[0]), parts_of(key[1]))]
        if len(parts) == 1:
            return parts[0]
        rows = torch.cat([part.to(parts[0].device) for part in parts], 1)
        return rows / len(parts) ** 0.5 if self.extractor.normalize else rows

    def _forward(self) -> None:
        backbone, module = self.extractor.backbone, self.extractor.module
        is_module = self.extractor.plain_backbone in (module, module.forward)
        with suppress(Finished):
            with self._listening():
                output = called_with(backbone, self.x) if is_module else backbone(self.x)
            if None in self._wanted:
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
            for layer in self._wanted:
                if layer is not None:
                    take = partial(self._take, layer)
                    hooks.enter_context(network.tapped(module.get_submodule(layer), take))
            for taker, names in self._takers:
                hooks.enter_context(network.overhearing(taker, names, partial(self._hear, taker)))
            yield

    def _hear(self, taker: nn.Module, inputs: object) -> None:
        if (mask := network.real_tokens(inputs)) is not None:
            self.mask = mask
            self._first_mask = mask if self._first_mask is None else self._first_mask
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
        for pool in singles(self.extractor.pools):
            mask = self._tokens() if pool == "tokens" else self.mask
            arranged = self._as_pool_takes(layer, values, pool)
            if self.mask is None and self._is_aligned and arranged.ndim == SEQUENCE:
                self._unmasked[layer] = arranged.shape[:2]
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
