"""The model: one linear layer."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchlogit.core.families import NAMED, Nesting, family_of, leaves
from torchlogit.errors import ConfigError, listing

COMPILED = "_orig_mod"  # what torch.compile's wrapper calls the module inside it
ModuleT = TypeVar("ModuleT")


class LogisticRegression(nn.Module):
    """One `nn.Linear`, with a sigmoid for two classes and a softmax for more.

    `multiclass` may also be "ovr", "multilabel", "ordinal", "choice" or a nesting of class indices.
    The weights start at zero: the problem is convex, and the caller's random state is left alone.
    An ordinal model learns the logs of the spacings of its cutpoints, which so stay in order.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int = 2,
        *,
        multiclass: "str | Nesting" = "softmax",
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_shape(in_features, num_classes, multiclass)
        self.family = family_of(num_classes, multiclass)
        outputs, bias = self.family.slopes, bias and not self.family.in_sets
        self.linear = nn.Linear(in_features, outputs, bias, "meta")  # draws no random numbers
        weight = torch.zeros(outputs, in_features, device=device, dtype=dtype)
        self.linear.weight = nn.Parameter(weight)
        if bias:
            self.linear.bias = nn.Parameter(weight.new_zeros(outputs))
        self.log_spacings: nn.Parameter | None = None
        if self.family.spacings:
            if not bias:
                raise ConfigError("An ordinal model needs its bias, as that places the cutpoints.")
            self.log_spacings = nn.Parameter(weight.new_zeros(self.family.spacings))
            self.assign(weight, self.family.base_logits(weight.new_ones(num_classes)))

    def forward(self, x: Tensor, offset: Tensor | None = None) -> Tensor:
        """Logits. (rows, features) -> (rows, outputs), with one output for two classes.

        `x` may be a sparse CSR tensor. `offset` is added: one for each row, or for each logit.
        """
        x = x.to(self.linear.weight.dtype)
        logits = self._sparse_linear(x) if x.layout == torch.sparse_csr else self.linear(x)
        if self.log_spacings is not None:
            logits = logits + self.family.biases(
                self.log_spacings.exp()[None], self.log_spacings.new_zeros(1)
            )
        return shifted(logits, offset)

    def predict_proba(self, x: Tensor, offset: Tensor | None = None) -> Tensor:
        """(rows, features) -> (rows, classes)"""
        return self.family.probabilities(self(x, offset))

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """Copies of the weight and bias in float64. The bias of a model without one is zero."""
        weight, bias = coefficients_of(self.linear)
        if self.log_spacings is not None:
            bias = self.family.biases(self.log_spacings.detach().cpu().double().exp()[None], bias)
        return weight, bias

    @torch.no_grad()
    def assign(self, weight: Tensor, bias: Tensor) -> None:
        self.linear.weight.copy_(weight)
        if self.log_spacings is not None:
            spacings, bias = self.family.packed(weight[:, :0], bias)
            self.log_spacings.copy_(spacings[0].log())
        if self.linear.bias is not None:
            self.linear.bias.copy_(bias)

    def _sparse_linear(self, x: Tensor) -> Tensor:
        """As `self.linear(x)`, whose backward pass through CSR is some thirty times slower."""
        logits = F.embedding_bag(
            x.col_indices(),
            self.linear.weight.T.contiguous(),
            x.crow_indices()[:-1],
            mode="sum",
            per_sample_weights=x.values(),
        )
        return logits if self.linear.bias is None else logits + self.linear.bias


def shifted(logits: Tensor, offset: Tensor | None) -> Tensor:
    """Add an offset for each logit, or one of shape (rows, 1) for all of a row's."""
    if offset is None:
        return logits
    offset = offset.to(logits.dtype)
    return logits + (offset.reshape(logits.shape) if offset.numel() == logits.numel() else offset)


def coefficients_of(linear: nn.Linear) -> tuple[Tensor, Tensor]:
    """Copies of a layer's weight and bias in float64, on the CPU."""
    weight = linear.weight.detach().cpu().to(torch.float64, copy=True)
    if linear.bias is None:
        return weight, weight.new_zeros(len(weight))
    return weight, linear.bias.detach().cpu().to(torch.float64, copy=True)


def check_shape(in_features: int, num_classes: int, multiclass: "str | Nesting") -> None:
    fewest_classes = 1 if multiclass == "multilabel" else 2
    if in_features < 1 or num_classes < fewest_classes:
        raise ConfigError(
            f"A model needs a feature and two classes, not {in_features} and {num_classes}."
        )
    if isinstance(multiclass, str):
        known = multiclass in NAMED
    else:
        known = sorted(leaves(multiclass)) == list(range(num_classes))
    if not known:
        raise ConfigError(
            f"multiclass must be {listing(NAMED)} or a nesting of the class indices, not "
            f"{multiclass!r}."
        )
    if multiclass == "choice" and num_classes != fewest_classes:
        raise ConfigError("A choice has no number of classes: each set may have its own size.")


def uncompiled(module: ModuleT) -> ModuleT:
    """Return the module inside torch.compile's wrapper, or else the one that was given."""
    return getattr(module, COMPILED, module)
