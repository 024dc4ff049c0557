"""How a model's outputs relate to its classes."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

import torch
from torch import Tensor
from torch.nn import functional as F

Kind = Literal["binary", "softmax", "ovr", "nested", "multilabel"]
Tree: TypeAlias = "int | Nesting"
Nesting: TypeAlias = (
    "list[Tree] | tuple[Tree, ...]"  # pairs within pairs of classes, such as [[0, 1], 2]
)


@dataclass(frozen=True)
class Structure:
    kind: Kind
    classes: int
    tree: "Nesting | None" = None

    @classmethod
    def of(cls, classes: int, multiclass: "str | Nesting" = "softmax") -> "Structure":
        """`multiclass` is "softmax", "ovr", "multilabel" or a nesting of class indices."""
        if classes == 2 and multiclass != "multilabel":
            return cls("binary", 2)
        if isinstance(multiclass, str):
            return cls(cast("Kind", multiclass), classes)
        return cls("nested", classes, multiclass)

    @property
    def multiclass(self) -> "str | Nesting":
        """The argument that makes this structure."""
        return self.tree or ("softmax" if self.kind == "binary" else self.kind)

    @property
    def outputs(self) -> int:
        return self.classes - 1 if self.kind in ("binary", "nested") else self.classes

    @property
    def thresholded(self) -> bool:
        """Whether each output is a yes/no decision, rather than a vote for the likeliest class."""
        return self.kind in ("binary", "multilabel")

    def splits(self) -> list[tuple[list[int], list[int]]]:
        """For each output of a nesting, root first: the classes it is for, and those against."""
        return _splits(self.tree) if self.tree else []

    def signs(self, device: torch.device) -> Tensor:
        """1 where an output should say yes to a class, -1 no, 0 neither. (classes, outputs)"""
        if self.kind != "nested":
            return 2 * torch.eye(self.classes, device=device) - 1
        signs = torch.zeros(self.classes, self.outputs, device=device)
        for output, (first, second) in enumerate(self.splits()):
            signs[:, output].index_fill_(0, torch.tensor(first, device=device), 1)
            signs[:, output].index_fill_(0, torch.tensor(second, device=device), -1)
        return signs

    def class_logits(self, logits: Tensor) -> Tensor:
        """Scores whose softmax is the class probabilities. (rows, outputs) -> (rows, classes)"""
        if self.kind == "ovr":
            return F.logsigmoid(logits)
        if self.kind == "nested":
            signs = self.signs(logits.device).to(logits.dtype).T
            return F.logsigmoid(logits) @ signs.relu() + F.logsigmoid(-logits) @ (-signs).relu()
        return logits

    def probabilities(self, logits: Tensor) -> Tensor:
        """(rows, outputs) -> (rows, classes)"""
        if self.kind == "multilabel":
            return logits.sigmoid()
        if self.kind == "binary":
            return torch.cat([(-logits).sigmoid(), logits.sigmoid()], -1)
        return self.class_logits(logits).softmax(-1)


def leaves(tree: Tree) -> list[int]:
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def _splits(tree: Tree) -> list[tuple[list[int], list[int]]]:
    if not isinstance(tree, list | tuple):
        return []
    first, second = tree
    return [(leaves(first), leaves(second)), *_splits(first), *_splits(second)]
