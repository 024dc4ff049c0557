"""The families whose outputs are independent yes/no outcomes."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.core.families.base import (
    EVEN,
    NEGLIGIBLE_LOGIT,
    Chances,
    Derivatives,
    Family,
    LabelT,
    Nesting,
    Tree,
    without_negligible,
)
from torchlogit.core.matrix import kernels

if TYPE_CHECKING:
    from torchlogit.data.features.graph import Graph


@dataclass(frozen=True)
class YesNo(Family):
    """A target puts some of a row's weight on yes and some on no, for each output.

    An output that gets neither, such as a cell with no label or a split off the row's path, has no
    loss. The curvature is each output's second derivative.
    """

    separable = True

    @property
    def blocks(self) -> int:
        return self.outputs

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        yes, no = self._outcomes(logits, targets)
        return -_row_sums(yes * F.logsigmoid(logits) + no * F.logsigmoid(-logits))

    def derivatives(self, logits: Tensor, targets: Tensor) -> Derivatives:
        yes, no = self._outcomes(logits, targets)
        loss_if_no, chance_of_yes, _ = mistakes(logits)
        loss_if_yes, chance_of_no, _ = mistakes(-logits)
        return Derivatives(
            _row_sums(yes * loss_if_yes + no * loss_if_no),
            no * chance_of_yes - yes * chance_of_no,
            (yes + no) * chance_of_yes * chance_of_no,
        )

    def hessian_product(self, curvature: Tensor, change: Tensor) -> Tensor:
        return change.mul_(curvature)

    def variances(self, curvature: Tensor) -> Tensor:
        return curvature

    def hessian(self, x: Tensor, curvature: Tensor, weights: Tensor) -> Tensor:
        roots = (curvature * weights[:, None]).sqrt_()
        if self.outputs == 1:
            return kernels.gram(x.mul_(roots))[None]
        own = x.unbind(1) if x.ndim == 3 else [x] * self.outputs
        return torch.stack([kernels.gram(own[at] * roots[:, at, None]) for at in range(len(own))])

    def against_rest(self, logits: Tensor, curvature: Tensor, change: Tensor) -> Chances:
        return rarer_chances(logits, curvature, change)

    def margins(self, change: Tensor, targets: Tensor) -> Tensor:
        yes, no = self._outcomes(change, targets)
        return torch.cat([change * (yes > 0), -change * (no > 0)], 1)

    @abstractmethod
    def _outcomes(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight on yes and on no, each in the shape of the logits."""


@dataclass(frozen=True)
class _Thresholded(YesNo):
    """Each output has a target of its own, and decides by a threshold of its own."""

    thresholded = True

    def decide(
        self, logits: Tensor, thresholds: list[float], class_weights: list[float] | None
    ) -> Tensor:
        levels = logits.new_tensor(thresholds)
        # At one half the logit's sign is exact, where its sigmoid may have rounded.
        return torch.where(levels == EVEN, logits > 0, logits.sigmoid() > levels).to(torch.uint8)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not self._is_certain(targets):
            return super().loss(logits, targets)
        outcomes = targets.reshape(logits.shape).to(logits.dtype)
        return _row_sums(F.binary_cross_entropy_with_logits(logits, outcomes, reduction="none"))

    def derivatives(self, logits: Tensor, targets: Tensor) -> Derivatives:
        if not self._is_certain(targets):
            return super().derivatives(logits, targets)
        against = _signs(logits, targets)
        losses, wrong, right = mistakes(logits * against)
        return Derivatives(_row_sums(losses), against.mul_(wrong), right.mul_(wrong))

    def margins(self, change: Tensor, targets: Tensor) -> Tensor:
        if not self._is_certain(targets):
            return super().margins(change, targets)
        yes, no = self._outcomes(change, targets)
        return change * (yes - no)

    def base_logits(self, totals: Tensor) -> Tensor:
        """`totals` is (2, outputs): the noes, then the yeses."""
        no, yes = self._smoothed(totals.view(2, -1), dim=0)
        return (yes / no).log()

    def _is_certain(self, targets: Tensor) -> bool:
        """Say whether each output has one outcome of weight 1, which takes half the arithmetic."""
        return self.pos_weight is None and not self.smoothing and not targets.is_floating_point()

    def _outcomes(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        shares = targets.reshape(logits.shape).to(logits.dtype)
        yes = shares * (1 - self.smoothing) + self.smoothing / 2
        yes, no = yes.nan_to_num(0), (1 - yes).nan_to_num(0)
        return yes if self.pos_weight is None else yes * self.pos_weight.to(logits), no


@dataclass(frozen=True)
class Binary(_Thresholded):
    """Two classes, with one output that argues for the second."""

    name = "binary"
    title = "Binary"
    has_positive = True
    takes_offset = True
    has_tests = True

    @property
    def outputs(self) -> int:
        return 1

    @property
    def multiclass(self) -> str:
        return "softmax"

    def arguments(self) -> Tensor:
        return torch.tensor([[-1.0], [1.0]], dtype=torch.float64, device="cpu")

    def adopted(self, other: Family, order: list[int], values: Tensor) -> Tensor:
        return values if order == [0, 1] else -values

    def probabilities(self, logits: Tensor) -> Tensor:
        return torch.cat([logits.neg(), logits], -1).sigmoid_()

    def decide(
        self, logits: Tensor, thresholds: list[float], class_weights: list[float] | None
    ) -> Tensor:
        return super().decide(logits, thresholds, class_weights)[:, 0]


@dataclass(frozen=True)
class MultiLabel(_Thresholded):
    """A row may have any number of the labels, and each has an output."""

    name = "multilabel"
    title = "Multi-label"
    exclusive = False

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


@dataclass(frozen=True)
class OneVsRest(YesNo):
    """Each output tells one class from all the others."""

    name = "ovr"
    title = "One-vs-rest"

    def class_logits(self, logits: Tensor) -> Tensor:
        return F.logsigmoid(logits)

    def onnx_class_logits(self, graph: "Graph", logits: str) -> str:
        return graph.log_sigmoid(logits)

    def base_logits(self, totals: Tensor) -> Tensor:
        yes = self._smoothed(totals)
        return (yes / (yes.sum() - yes)).log()

    def _outcomes(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        yes = self._shares(logits, targets)
        return yes, (1 - yes).relu_()


@dataclass(frozen=True)
class Nested(YesNo):
    """Each output decides one split of a tree of the classes. The root's comes first."""

    tree: Nesting = ()

    name = "nested"
    title = "Nested"

    @property
    def outputs(self) -> int:
        return self.classes - 1

    @property
    def multiclass(self) -> Nesting:
        return self.tree

    def state(self) -> dict[str, object]:
        return super().state() | {"tree": self.tree}

    def output_names(self, labels: Sequence[LabelT]) -> list[LabelT | str]:
        return [
            " vs ".join("+".join(str(labels[at]) for at in side) for side in split)
            for split in _splits(self.tree)
        ]

    def arguments(self) -> Tensor:
        return self._signs(torch.device("cpu")).double()

    def adopted(self, other: Family, order: list[int], values: Tensor) -> Tensor | None:
        return values if self.arguments().equal(other.arguments()[order]) else None

    def class_logits(self, logits: Tensor) -> Tensor:
        signs = self._signs(logits.device).to(logits.dtype).T
        return F.logsigmoid(logits) @ signs.relu() + F.logsigmoid(-logits) @ (-signs).relu()

    def onnx_class_logits(self, graph: "Graph", logits: str) -> str:
        signs = self.arguments().numpy().T
        log_yes, log_no = graph.log_sigmoid(logits), graph.log_sigmoid(graph.node("Neg", logits))
        for_class = graph.node("MatMul", log_yes, signs.clip(min=0))
        against_class = graph.node("MatMul", log_no, (-signs).clip(min=0))
        return graph.node("Add", for_class, against_class)

    def base_logits(self, totals: Tensor) -> Tensor:
        signs, totals = self._signs(totals.device).to(totals), self._smoothed(totals)
        return ((totals @ signs.relu()) / (totals @ (-signs).relu())).log()

    def _outcomes(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        signs = self._signs(logits.device)
        yes, no = (self._share_of(side, targets) for side in (signs > 0, signs < 0))
        return yes.to(logits.dtype), no.to(logits.dtype)

    def _share_of(self, side: Tensor, targets: Tensor) -> Tensor:
        """Return how much of each row is in the classes that each output has on one side."""
        if targets.is_floating_point():
            shares = targets @ side.to(targets.dtype)
        else:
            shares = side.index_select(0, targets.long())
        if not self.smoothing:
            return shares
        return shares.double().lerp(side.double().mean(0), self.smoothing)

    def _signs(self, device: torch.device) -> Tensor:
        """Return 1 for a class that an output is for, and -1 against. (classes, outputs)"""
        return self._signs_on_host.to(device, non_blocking=True)

    @cached_property
    def _signs_on_host(self) -> Tensor:
        with torch.inference_mode(False):  # a later call may need it for a backward pass
            signs = torch.zeros(self.classes, self.outputs, device="cpu")
            for output, (first, second) in enumerate(_splits(self.tree)):
                signs[first, output], signs[second, output] = 1, -1
        return signs


def leaves(tree: Tree) -> list[int]:
    """Return the classes of a nesting, from left to right."""
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def _splits(tree: Tree) -> list[tuple[list[int], list[int]]]:
    """Return, for each output of a nesting, the classes that it is for and those against."""
    if not isinstance(tree, list | tuple):
        return []
    first, second = tree
    return [(leaves(first), leaves(second)), *_splits(first), *_splits(second)]


def _signs(logits: Tensor, targets: Tensor) -> Tensor:
    """Return 1 for a no and -1 for a yes, in the shape and dtype of the logits."""
    return torch.ones_like(logits).add_(targets.reshape(logits.shape), alpha=-2)


def mistakes(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, and the chances of being wrong and right, for logits of the wrong outcome.

    Working out each chance by itself keeps the digits that 1 - p would lose.
    """
    least = NEGLIGIBLE_LOGIT[logits.dtype]
    odds = logits.clamp(least, -least).exp_()
    # Beyond the bound, the loss equals the logit even in float64.
    losses, right = odds.log1p().clamp_(min=logits), odds.add(1).reciprocal_()
    return losses, odds.mul_(right), right


def rarer_chances(logits: Tensor, curvature: Tensor, change: Tensor) -> Chances:
    """Return the rarer outcome's, as only a small chance can change by much of itself."""
    rarer = logits.abs().neg_().sigmoid_()
    return Chances(without_negligible(rarer, curvature), change.where(logits < 0, -change))


def _row_sums(values: Tensor) -> Tensor:
    return values.squeeze(1) if values.shape[1] == 1 else values.sum(1)
