"""The model: one linear layer."""

from typing import Any

import torch
from torch import Tensor, nn

from torchlogit.errors import ConfigError
from torchlogit.model.structure import Structure, leaves


class LogisticRegression(nn.Module):
    """One `nn.Linear`, with a sigmoid for two classes and a softmax for more.

    `multiclass` may also be "ovr", "multilabel" or a nesting of class indices. The weights start
    at zero: the problem is convex, and the caller's random state is left alone.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int = 2,
        *,
        multiclass: Any = "softmax",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if in_features < 1 or num_classes < (1 if multiclass == "multilabel" else 2):
            raise ConfigError(
                f"A model needs a feature and two classes, not {in_features} and {num_classes}."
            )
        named = multiclass in ("softmax", "ovr", "multilabel")
        if not named and sorted(leaves(multiclass)) != list(range(num_classes)):
            raise ConfigError(
                'multiclass must be "softmax", "ovr", "multilabel" or a nesting of the class '
                f"indices, not {multiclass!r}."
            )
        self.structure = Structure.of(num_classes, multiclass)
        outputs = self.structure.outputs
        self.linear = nn.Linear(in_features, outputs, device="meta")  # draws no random numbers
        weight = torch.zeros(outputs, in_features, device=device, dtype=dtype)
        self.linear.weight = nn.Parameter(weight)
        self.linear.bias = nn.Parameter(weight.new_zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        """Logits. (rows, features) -> (rows, outputs), with one output for two classes."""
        return self.linear(x.to(self.linear.weight.dtype))

    def predict_proba(self, x: Tensor) -> Tensor:
        """(rows, features) -> (rows, classes)"""
        return self.structure.probabilities(self(x))

    @torch.no_grad()
    def assign(self, weight: Tensor, bias: Tensor) -> None:
        self.linear.weight.copy_(weight)
        self.linear.bias.copy_(bias)
