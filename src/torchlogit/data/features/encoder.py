"""An encoder of either kind, brought back from a model file."""

from typing import Any

from torchlogit.data.features.array_encoder import ArrayEncoder
from torchlogit.data.features.protocol import Encoder


def restore(state: dict[str, Any]) -> Encoder:
    """The inverse of `Encoder.state`."""
    if state["kind"] == "table":
        from torchlogit.data.features.table_encoder import TableEncoder  # which loads polars

        return TableEncoder.restore(state)
    return ArrayEncoder.restore(state)
