"""What every family of models provides.

`loss` is the definition of a family, and autograd differentiates it. Tests hold the rest to it.

Logits are (rows, outputs), or in a batch (fits, outputs, rows). Targets take the forms that torch's
own losses take:

| family               | whole numbers         | floats                                       |
| -------------------- | --------------------- | -------------------------------------------- |
| binary               | (rows,) of 0 and 1    | (rows,): the probability of class 1          |
| multi-label          | (rows, labels) of 0/1 | (rows, labels); NaN is a cell with no label  |
| choice               | as choice.py has them |                                              |
| the others           | (rows,) class indices | (rows, classes): each row's probabilities    |
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torchlogit.data.features.graph import Graph

Tree: TypeAlias = "int | Nesting"
#: Pairs within pairs of classes, such as [[0, 1], 2].
Nesting: TypeAlias = "list[Tree] | tuple[Tree, ...]"
LabelT = TypeVar("LabelT")

NO_LABEL = -100  # torch's `ignore_index`, which Hugging Face's data sets use too
EVEN = 0.5  # the threshold that decides for the likelier side
#: The exp of less would lead to denormal numbers, which slow every product.
NEGLIGIBLE_LOGIT = {torch.float32: -60.0, torch.float64: -300.0}


class Derivatives(NamedTuple):
    losses: Tensor  # (rows,)
    residual: Tensor  # the derivative by the logits, (rows, outputs)
    curvature: Tensor  # the second derivative, in a form that only its family reads


@dataclass(frozen=True)
class Family(ABC):
    """How a model's outputs relate to its classes, and what a mistake costs.

    The defaults suit a model with one output for each class, that decides for the likeliest.
    """

    classes: int
    smoothing: float = 0.0  # the share of each label that is spread over all classes
    #: For a `thresholded` family, a factor on each output's positives, as in torch's BCE.
    pos_weight: Tensor | None = field(default=None, compare=False)

    name: ClassVar[str]  # in model files and messages
    title: ClassVar[str]  # at the start of a sentence
    exclusive: ClassVar[bool] = True  # whether each row is in exactly one class
    thresholded: ClassVar[bool] = False  # whether each output decides by a threshold of its own
    has_positive: ClassVar[bool] = False  # whether scores and metrics are of one class alone
    relative: ClassVar[bool] = False  # whether only the differences between the outputs matter
    takes_offset: ClassVar[bool] = False  # whether a number for each row may be added to its logit
    has_tests: ClassVar[bool] = False  # whether its estimates come with standard errors
    ordered: ClassVar[bool] = False  # whether the classes have ranks
    in_sets: ClassVar[bool] = False  # whether rows compete with the others of their set
    separable: ClassVar[bool] = False  # whether `variances` is the whole of the second derivative

    # The parameters

    @property
    def outputs(self) -> int:
        return self.classes

    @property
    def slopes(self) -> int:
        """How many rows the weight has: one for each output, or one that they all share."""
        return self.outputs

    @property
    def spacings(self) -> int:
        """How many parameters it has beyond a weight and a bias for each slope.

        A solver keeps them as the weights of so many columns of zeros, after the features.
        """
        return self.outputs - self.slopes

    def packed(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return a model's weight with its spacings, and the bias of each slope."""
        return weight, bias

    def biases(self, weight: Tensor, bias: Tensor) -> Tensor:
        """Return each output's bias, from what `packed` gives."""
        return bias

    def by_slope(self, values: Tensor) -> Tensor:
        """Add up the outputs that share a slope. (..., outputs) -> (..., slopes)"""
        return values

    def packed_gradient(self, by_weight: Tensor, by_bias: Tensor) -> tuple[Tensor, Tensor]:
        """Turn derivatives by each output's bias into those by what `packed` gives, in place."""
        return by_weight, by_bias

    @property
    def multiclass(self) -> "str | Nesting":
        """The argument that makes this family."""
        return self.name

    def state(self) -> dict[str, object]:
        """Return what a model file holds of the family."""
        return {"kind": self.name, "classes": self.classes, "tree": None}

    def centre(self, values: Tensor, dim: int = -2) -> Tensor:
        """Take away in place, along the outputs' dimension, what changes no probability."""
        return values

    def output_names(self, labels: Sequence[LabelT]) -> list[LabelT | str]:
        """Say what each output argues for, given the labels of the classes."""
        return list(labels[-self.outputs :])

    def arguments(self) -> Tensor:
        """Return the combination of the slopes that argues for each class. (classes, slopes)"""
        return torch.eye(self.classes, dtype=torch.float64, device="cpu") - 1 / self.classes

    def adopted(self, other: "Family", order: list[int], values: Tensor) -> Tensor | None:
        """Return another model's weight or bias as this family's, or None if it has no such form.

        That model is of a family with the same name. `order` has its index of each class here.
        """
        return values[order]

    # Probabilities and decisions

    def class_logits(self, logits: Tensor) -> Tensor:
        """Return scores whose softmax is the class probabilities, unless it is `thresholded`."""
        return logits

    def onnx_class_logits(self, graph: "Graph", logits: str) -> str:
        """Add the nodes of `class_logits` to a graph, and return the last."""
        return logits

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return each class's probability. (rows, outputs) -> (rows, classes)"""
        return self.class_logits(logits).softmax(-1)

    def decide(
        self, logits: Tensor, thresholds: list[float], class_weights: list[float] | None
    ) -> Tensor:
        """Return class indices, (rows,), or 0 and 1, (rows, labels), if it is not `exclusive`."""
        scores = self.class_logits(logits)
        if class_weights:
            scores = scores + logits.new_tensor(class_weights).log()
        return scores.argmax(1)

    # The loss and its derivatives

    @property
    @abstractmethod
    def blocks(self) -> int:
        """How many groups of outputs do not interact, and so have a Hessian each."""

    @property
    def curvature_headroom(self) -> float:
        """How many times its value at logits of zero a row's curvature can become."""
        return 1.0

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the log loss of each row. (rows,)"""

    @abstractmethod
    def derivatives(self, logits: Tensor, targets: Tensor) -> Derivatives:
        """Return each row's loss, with its first and second derivatives by the logits."""

    @abstractmethod
    def hessian_product(self, curvature: Tensor, change: Tensor) -> Tensor:
        """Multiply a change of the logits by each row's second derivative. It may overwrite it."""

    @abstractmethod
    def variances(self, curvature: Tensor) -> Tensor:
        """Return each row's second derivative along each slope. (rows, slopes)"""

    def spacing_variances(self, curvature: Tensor) -> Tensor:
        """Return each row's second derivative by each spacing. (rows, spacings)"""
        return curvature[:, :0]

    @abstractmethod
    def hessian(self, x: Tensor, curvature: Tensor, weights: Tensor) -> Tensor:
        """Write out the second derivative of dense rows' weighted loss. It may overwrite `x`.

        `x` is (rows, columns), or (rows, outputs, columns) if each output has its own. The result
        is (blocks, size, size), where a block has its outputs' columns in turn.
        """

    def fill_flat_directions(self, hessian: Tensor, ridge: Tensor) -> None:  # noqa: B027
        """Give a Hessian curvature in the directions that `centre` takes away, and no others.

        It already holds `ridge`, which is (features + 1,).
        """

    @abstractmethod
    def against_rest(self, logits: Tensor, curvature: Tensor, change: Tensor) -> "Chances":
        """See each output as one chance, and a change of the logits as a change of its log."""

    @abstractmethod
    def margins(self, change: Tensor, targets: Tensor) -> Tensor:
        """Return linear functions of a change. If none is negative, no row fits worse for it."""

    @abstractmethod
    def base_logits(self, totals: Tensor) -> Tensor:
        """Return the best bias without features, from the weight of each class. (outputs,)"""

    def _shares(self, like: Tensor, targets: Tensor) -> Tensor:
        """Return each row's smoothed class probabilities, in the dtype and layout of `like`."""
        if not targets.is_floating_point():
            by_class = like.stride(0) == 1 and like.ndim == 2
            shape = (len(like), self.classes, *like.shape[2:])
            zeros = like.new_zeros(shape[::-1]).T if by_class else like.new_zeros(shape)
            targets = zeros.scatter_(1, targets.long()[:, None], 1)
        return self._smoothed(targets.to(like.dtype), dim=1)

    def _smoothed(self, shares: Tensor, dim: int = -1) -> Tensor:
        """Mix equal shares in along a dimension (Szegedy and others, 2016)."""
        if not self.smoothing:
            return shares
        return shares.lerp(shares.mean(dim, keepdim=True), self.smoothing)


class Chances(NamedTuple):
    """Each is (rows, outputs). To first order, a chance becomes `chance * (1 + change)`."""

    chance: Tensor  # zero where the output has no curvature to speak of
    change: Tensor


def without_negligible(chances: Tensor, curvature: Tensor) -> Tensor:
    """Zero the chances whose curvature is at the floor that `NEGLIGIBLE_LOGIT` sets."""
    floor = 2 * math.exp(NEGLIGIBLE_LOGIT[curvature.dtype])
    return chances * (curvature > floor)
