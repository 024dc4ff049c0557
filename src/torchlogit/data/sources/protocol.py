"""What every source of rows offers, whether it is a table or an array."""

from typing import Protocol

import torch

from torchlogit.runtime.ranks import Ranks


class Source(Protocol):
    """Opened data. `Array` and `Table` are the two kinds."""

    @property
    def name(self) -> str:
        """What messages call it: a path, "x" or "the data frame"."""

    @property
    def rows(self) -> int:
        """On all ranks together. A table knows this only after `Table.collect`."""

    @property
    def streamed(self) -> bool:
        """Whether each pass reads the rows again, so that they are never all in memory."""

    @property
    def ranks(self) -> Ranks:
        """The processes that share the rows."""

    @property
    def device(self) -> torch.device:
        """Where the data is."""

    def place(self, row: int, column: str | None = None) -> str:
        """Where the user can find a row, from its index in the whole source.

        This is for error messages: it may read the data again.
        """
