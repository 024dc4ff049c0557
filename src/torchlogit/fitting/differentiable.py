"""The L2 optimum as a differentiable function of the features, row weights and weight decay."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlogit.core.objective.penalty import Strengths
from torchlogit.core.objective.precision import StoppingRule
from torchlogit.core.solvers.starts import solver_for
from torchlogit.data.labels.loading import load_training
from torchlogit.data.labels.many import ManyData, per_row
from torchlogit.errors import DataError, TorchlogitError
from torchlogit.fitting.implicit import Labels, pull_back
from torchlogit.fitting.many import fit_all
from torchlogit.fitting.preparation import chosen_family, prepare
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import Options
from torchlogit.runtime.devices import computing, own_modes, resolve_device

_GAP = 1e-20  # of a batch's objectives, so that finite differences of the result mean something
_DECAYS = checks.several(checks.number(0, strict=True))


def differentiable_fit(
    x: Tensor,
    y: object,
    weight_decay: Tensor | float = 1e-2,
    sample_weight: Tensor | None = None,
    *,
    num_classes: int | None = None,
    soft: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """The `weight` and `bias` of `fit(x, y, weight_decay=..., standardize=False)`, in x's dtype.

    Gradients flow to `x`, `sample_weight`, `weight_decay` and soft labels, and memory does not grow
    with the solver's iterations. An `x` of (fits, rows, features) is a batch, as for `fit_many`.
    With `num_classes`, `y` holds class indices, and a class that has no rows keeps its place.
    `soft` is as for `fit`.
    """
    if not isinstance(x, Tensor) or x.layout != torch.strided or not x.is_floating_point():
        raise DataError("x must be a dense floating-point tensor.")
    like = x
    x = x.cpu() if x.is_mps else x  # which has no float64
    decay = _wide(weight_decay, x.device).reshape(-1)
    weights = x.new_ones(x.shape[:-1]) if sample_weight is None else sample_weight
    weights = _wide(weights, x.device)
    weight, bias, _ = _Optimum.apply(x.double(), weights, decay, y, num_classes, soft)
    return weight.to(like.dtype).to(like.device), bias.to(like.dtype).to(like.device)


def _wide(values: Tensor | float, device: torch.device) -> Tensor:
    """Moved before it is widened, as it may come from a device with no float64."""
    if isinstance(values, Tensor):
        return values.to(device).double()
    return torch.as_tensor(values, dtype=torch.float64, device=device)


class _Solved(NamedTuple):
    weight: Tensor
    bias: Tensor
    labels: Labels


def _one(x: Tensor, weights: Tensor, decay: float, y: object, soft: bool | None) -> _Solved:
    """With labels of any kind that `fit` takes."""
    options = Options(sample_weight=weights, standardize=False, soft=soft)
    data = load_training(x, y, options)
    device = resolve_device(str(x.device))
    with computing(device, data.work):
        problem = prepare(data, chosen_family(data, options), options, device).problem
        solver = solver_for(problem, Strengths(decay), accuracy=StoppingRule.of("digits"))
        weight, bias = problem.coefficients(solver.run())
    counted = torch.from_numpy(data.mask).to(device) | (weights == 0)
    targets = torch.from_numpy(data.targets).to(device).movedim(0, -1)
    present = torch.ones_like(bias, dtype=torch.bool)[None, :, None]
    return _Solved(weight, bias, Labels(problem.family, targets[None], counted[None], present))


def _many(x: Tensor, weights: Tensor, decays: list[float], y: object, size: int | None) -> _Solved:
    data = ManyData.read(x, y, weights, size, len(decays))
    if len(data) != x.shape[:-2].numel():
        raise DataError(f"x must have rows for each of the {len(data):,} fits.")
    options = Options(standardize=False, device=str(x.device))
    models = fit_all(data, decays, options, _GAP, every_class=True)
    weight, bias = (each.to(x.device) for each in (models.weight, models.bias))
    if x.ndim == 2:
        weight, bias = weight[0], bias[0]
    # A row of weight zero still has a derivative by its weight, if it has a label.
    given = per_row(y, "y", x).expand_as(data.targets)
    labelled = (given >= 0) & (given <= data.classes - 1)
    targets = given.where(labelled, 0).to(data.targets.dtype)
    present = data.class_totals[..., None] > 0
    present = present.all(1, keepdim=True) if data.classes == 2 else present
    labels = Labels(models.family, targets, labelled, present)
    return _Solved(weight, bias, labels)


class _Optimum(torch.autograd.Function):
    @staticmethod
    def forward(
        x: Tensor, weights: Tensor, decay: Tensor, y: object, classes: int | None, soft: bool | None
    ) -> tuple[Tensor, Tensor, Labels]:
        decays = checked("weight_decay", _DECAYS, decay)
        with own_modes():
            if x.ndim == 2 and classes is None and len(decays) == 1:
                return (*_one(x, weights, decays[0], y, soft),)
            return (*_many(x, weights, decays, y, classes),)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.save_for_backward(*inputs[:3], *output[:2])
        ctx.labels, y = output[2], inputs[3]
        ctx.y = y.detach() if isinstance(y, Tensor) and y.requires_grad else None
        if ctx.y is not None and ctx.y.numel() != inputs[0][..., 0].numel() * output[1].shape[-1]:
            raise DataError(
                "y can have a gradient only if it holds a probability for each row and output, "
                "of which two classes have one. Otherwise detach it."
            )

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, by_targets = _Pullback.apply(ctx.labels, *ctx.saved_tensors, *upstream[:2])
        by_y = None if ctx.y is None else by_targets.mT.reshape(ctx.y.shape).to(ctx.y)
        return *gradients, by_y, None, None


class _Pullback(torch.autograd.Function):
    """A function of its own, since under torch.func only a `forward` is given plain tensors."""

    @staticmethod
    def forward(labels: Labels, *tensors: Tensor) -> tuple[Tensor, ...]:
        with own_modes():
            return pull_back(labels, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        """There is nothing to keep."""

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise TorchlogitError("differentiable_fit can be differentiated only once.")
