"""The rows, labels and weights of many problems, as tensors."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.core.families import NO_LABEL, family_of
from torchlogit.core.matrix.dense import share_memory
from torchlogit.core.objective.batch import is_shared, of_fits
from torchlogit.data.labels.label_columns import as_numbers
from torchlogit.data.labels.outcomes import Place, are_probabilities, check_weights, read_targets
from torchlogit.data.sources.arrays import as_array_source, as_vector, declared_order
from torchlogit.errors import DataError
from torchlogit.options import checks
from torchlogit.options.checks import checked


@dataclass(frozen=True)
class ManyData:
    x: Tensor  # (fits, rows, features), or (rows, features) if the fits share it
    targets: Tensor  # (fits, rows) of class indices or probabilities; 0 for a row with no weight
    weights: Tensor  # (fits, rows) in float64; 0 for padding, and for a row with no label
    classes: int

    @classmethod
    def read(
        cls,
        x: object,
        y: object,
        sample_weight: object,
        classes: int | None,
        fits: int = 1,
        counted: str = "weight_decay",
    ) -> "ManyData":
        """Whatever has no dimension for the fit is shared. There are at least `fits`.

        `counted` names what there are that many of.
        """
        if classes is not None:
            classes = checked("num_classes", checks.integer(2, limits.CLASSES), classes)
        features = read_features(x)
        labels, rows = per_row(y, "y", features), features.shape[-2]
        weights = labels.new_ones(1, labels.shape[1], dtype=torch.float64)
        if sample_weight is not None:
            weights = per_row(sample_weight, "sample_weight", features).double()
            check_weights(weights.flatten(), _fit_and_row("sample_weight", rows))
        counts = {"x": 1 if is_shared(features) else len(features), "y": len(labels)}
        counts |= {"sample_weight": len(weights), counted: fits}
        several = {name: n for name, n in counts.items() if n != 1}
        fits = next(iter(several.values()), 1)
        if set(several.values()) - {fits} or not fits:
            found = ", ".join(f"{name} has {n:,}" for name, n in several.items())
            raise DataError(f"The number of fits must be one number above 0, but {found}.")
        check_size("The fits and their rows", fits, rows)
        if not is_shared(features):
            features = features.expand(fits, -1, -1)

        labels = labels.expand(fits, -1).where(weights > 0, NO_LABEL).flatten()
        soft = classes in (None, 2) and are_probabilities(labels)
        most = 2 if soft else classes or limits.CLASSES
        targets, labelled = read_targets(labels, most, _fit_and_row("y", rows))
        targets = (targets.double() if soft else targets.long()).view(fits, rows)
        weights = weights.expand(fits, -1) * (1 if labelled is None else labelled.view(fits, rows))
        classes = classes or max(2, int(targets.max()) + 1)
        outputs = family_of(classes).outputs
        check_size("The fits, outputs and features", fits, outputs, features.shape[-1] + 1)
        return cls(features, targets, weights, classes)

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def class_totals(self) -> Tensor:
        """(fits, classes)"""
        if self.targets.is_floating_point():
            return (
                torch.stack([1 - self.targets, self.targets], 1).mul_(self.weights[:, None]).sum(2)
            )
        totals = self.weights.new_zeros(len(self), self.classes)
        return totals.scatter_add_(1, self.targets, self.weights)

    @cached_property
    def shares(self) -> Tensor:
        """The weights as a `Batch` takes them. (fits, 1, rows)"""
        return (self.weights / self.weights.sum(1, keepdim=True)).nan_to_num_()[:, None]

    @cached_property
    def labels_shared(self) -> bool:
        """Whether a row has the same label in every fit that gives it weight."""
        return bool(((self.targets == self.targets.amax(0)) | (self.weights == 0)).all())

    def take(self, fits: slice) -> "ManyData":
        return ManyData(of_fits(self.x, fits), self.targets[fits], self.weights[fits], self.classes)

    def to(self, device: torch.device) -> "ManyData":
        x, targets, weights = (each.to(device) for each in (self.x, self.targets, self.weights))
        return ManyData(x, targets, weights, self.classes)


def read_features(x: object) -> Tensor:
    """Dense, with or without a dimension for the fit."""
    if hasattr(x, "toarray") or getattr(x, "layout", torch.strided) != torch.strided:
        raise DataError("x must be dense for many fits. Fit sparse rows one problem at a time.")
    if isinstance(x, list | tuple) and len({getattr(each, "shape", ()) for each in x}) > 1:
        raise DataError("x has fits of unequal sizes. Pad them with rows of weight zero.")
    values = x if isinstance(x, Tensor) else as_vector(x, "x")
    if values.ndim not in (2, 3) or not all(values.shape):
        raise DataError(
            "x must be (fits, rows, features), or (rows, features) if the fits share it, but its "
            f"shape is {tuple(values.shape)}."
        )
    if isinstance(values, Tensor) and 0 in values.stride():  # which flattening would write out
        check_size("The fits, rows and features of an expanded x", *values.shape)
    matrix = as_array_source(values.reshape(-1, values.shape[-1])).x
    return matrix.values.reshape(values.shape)


def per_row(values: object, name: str, features: Tensor) -> Tensor:
    """(fits, rows), with one fit if they share it."""
    array, rows = as_numbers(as_vector(values, name)), features.shape[-2]
    order = declared_order(values) or []
    if array is None or order != sorted(order):
        raise DataError(f"{name} must hold numbers. Give labels as class indices, such as codes.")
    if array.ndim not in (1, 2) or array.shape[-1] != rows:
        raise DataError(
            f"{name} must be (fits, rows) or (rows,), with the {rows:,} rows of x, but its shape "
            f"is {array.shape}."
        )
    array = array if array.dtype.kind == "f" else array.astype("int64", copy=False)
    return share_memory(array).reshape(-1, rows).to(features.device)


def _fit_and_row(name: str, rows: int) -> Place:
    """Name a cell of (fits, rows) from its index in them all."""
    return lambda cell: f"{name}, fit {cell // rows}, row {cell % rows} (from 0)"


def check_size(what: str, *sizes: int) -> None:
    """Refuse a result or a working array that small arguments would make too large."""
    if math.prod(sizes) > limits.DENSE_CELLS:
        shape = " x ".join(f"{size:,}" for size in sizes)
        raise DataError(
            f"{what} come to {shape}, over the limit of {limits.DENSE_CELLS:,} cells. "
            "Take fewer at a time."
        )
