"""The L2 optimum as a differentiable function of the features, row weights and weight decay."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchlogit.data.loading import load_training
from torchlogit.errors import DataError
from torchlogit.fitting.preparation import prepare, structure_of
from torchlogit.objective.penalty import Strengths
from torchlogit.options import checks
from torchlogit.options.groups import Options, checked
from torchlogit.runtime.devices import exact_products, own_modes, resolve_device
from torchlogit.solvers.base import EXACT
from torchlogit.solvers.linear_algebra import solve
from torchlogit.solvers.newton import Newton


def differentiable_fit(
    x: Tensor, y: object, weight_decay: Tensor | float = 1e-2, sample_weight: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The `weight` and `bias` of `fit(x, y, weight_decay=..., standardize=False)`, in x's dtype.

    Gradients flow to `x`, `sample_weight` and `weight_decay`. They come from differentiating the
    optimality condition, so memory does not grow with the solver's iterations.
    """
    if not isinstance(x, Tensor) or x.layout != torch.strided or not x.is_floating_point():
        raise DataError("x must be a dense floating-point tensor.")
    like = x
    x = x.cpu() if x.is_mps else x  # which has no float64
    decay = _wide(weight_decay, x.device).reshape(())
    checked("weight_decay", checks.number(0, strict=True), decay.item())
    weights = x.new_ones(x.shape[:1]) if sample_weight is None else sample_weight
    weights = _wide(weights, x.device)
    weight, bias = _Optimum.apply(x.double(), weights, decay, y)
    return weight.to(like.dtype).to(like.device), bias.to(like.dtype).to(like.device)


def _wide(values: Tensor | float, device: torch.device) -> Tensor:
    """Moved before it is widened, as it may come from a device with no float64."""
    if isinstance(values, Tensor):
        return values.to(device).double()
    return torch.as_tensor(values, dtype=torch.float64, device=device)


class _Optimum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, decay: Tensor, y: object
    ) -> tuple[Tensor, Tensor]:
        options = Options(sample_weight=weights, standardize=False)
        with own_modes(), exact_products(x.device):
            data = load_training(x, y, options)
            device = resolve_device(str(x.device))
            problem = prepare(data, structure_of(data, options), options, device).problem
            # A constant column's coefficient is zero, but its derivative is not.
            gain = problem.coordinates.gain.where(problem.coordinates.gain > 0, 1)
            problem = replace(problem, coordinates=replace(problem.coordinates, gain=gain))
            objective = problem.objective(Strengths(decay.item())).in_float64()
            solver = Newton(objective, problem.start(), EXACT)
            weight, bias = problem.coefficients(solver.run())
        labelled = np.ones(len(x), bool) if data.active is None else data.active
        ctx.counted = torch.from_numpy(labelled).to(x.device) | (weights == 0)
        ctx.problem, ctx.solver = problem, solver
        ctx.save_for_backward(x, weights, decay, torch.from_numpy(data.targets).to(x.device))
        return weight, bias

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        """With g(theta, inputs) = 0 at the optimum, d theta = -H^-1 (dg / d inputs)."""
        problem, solver = ctx.problem, ctx.solver
        *inputs, targets = ctx.saved_tensors
        with own_modes(), torch.enable_grad():
            theta = solver.theta.clone().requires_grad_()
            (pull,) = torch.autograd.grad(problem.coefficients(theta), theta, upstream)
            with torch.no_grad():
                product = partial(solver.objective.hessian_product, solver.point)
                adjoint = solve(product, solver.preconditioner.solve, pull, 1e-11, 2000)

            x, weights, decay = inputs = [each.detach().requires_grad_() for each in inputs]
            weight, bias = problem.coefficients(theta)
            losses = problem.likelihood.loss(x @ weight.T + bias, targets)
            counted = weights * ctx.counted  # a row with no label has no weight
            value = counted @ losses / counted.sum() + decay / 2 * weight.square().sum()
            (gradient,) = torch.autograd.grad(value, theta, create_graph=True)
            return *torch.autograd.grad(gradient, inputs, -adjoint), None
