"""One class out of several."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.core.families.base import (
    NEGLIGIBLE_LOGIT,
    Chances,
    Derivatives,
    Family,
    without_negligible,
)
from torchlogit.core.matrix import kernels
from torchlogit.runtime.lanes import across, lanes

_LIKELY = 0.5  # at most one class of a row has more, and only there does 1 - p lose digits
_PAIRED_WIDTH = 150  # columns; with fewer, a product for each pair of classes is mostly overhead
_DENORMAL_MARGIN = 1e4  # room for small weights and features to multiply a product further


@dataclass(frozen=True)
class Softmax(Family):
    """Its curvature is kept as the probabilities, from which the second derivative follows."""

    name = "softmax"
    title = "Softmax"
    relative = True
    has_tests = True

    def centre(self, values: Tensor, dim: int = -2) -> Tensor:
        return values.sub_(values.mean(dim, keepdim=True))

    @property
    def blocks(self) -> int:
        return 1

    @property
    def curvature_headroom(self) -> float:
        # At zero each class has a curvature of about 1 / classes, and it can rise to a quarter.
        return max(1, self.classes / 4)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets = targets.to(logits.dtype if targets.is_floating_point() else torch.int64)
        if _is_by_class(logits) and not targets.is_floating_point() and not self.smoothing:
            return _along_classes(torch.log_softmax, logits).gather(1, targets[:, None])[:, 0].neg()
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=self.smoothing)

    def derivatives(self, logits: Tensor, targets: Tensor) -> Derivatives:
        log_p = _along_classes(torch.log_softmax, logits)
        if self.smoothing or targets.is_floating_point():
            shares = self._shares(logits, targets)
            losses = -(shares * log_p).sum(1)
            p = log_p.clamp_(min=NEGLIGIBLE_LOGIT[logits.dtype]).exp_()
            return Derivatives(losses, p - shares, p)
        true = targets.long()[:, None]
        losses = log_p.gather(1, true).neg_()
        p = log_p.clamp_(min=NEGLIGIBLE_LOGIT[logits.dtype]).exp_()
        residual = p.scatter(1, true, 0)
        wrong = residual.sum(1, keepdim=True)  # 1 - p of the true class, with its digits kept
        losses = torch.where(wrong < _LIKELY, -(-wrong).log1p(), losses)
        return Derivatives(losses[:, 0], residual.scatter_(1, true, -wrong), p)

    def hessian_product(self, curvature: Tensor, change: Tensor) -> Tensor:
        # p * (change - sum(p * change)), which is also softmax's own backward pass, in one kernel.
        kernel = partial(torch._softmax_backward_data, input_dtype=change.dtype)  # noqa: SLF001
        return _along_classes(kernel, change, curvature)

    def variances(self, curvature: Tensor) -> Tensor:
        # Where p rounds to 1 this is too small, but it only ever serves as a guide.
        return torch.addcmul(curvature, curvature, curvature, value=-1)

    def hessian(self, x: Tensor, curvature: Tensor, weights: Tensor) -> Tensor:
        classes, width, shared = self.classes, x.shape[-1], x.ndim == 2
        # The floor keeps products of probabilities from being denormal, and so slow.
        floor = _DENORMAL_MARGIN * torch.finfo(x.dtype).tiny ** 0.5
        p, roots = curvature.clamp(min=floor), weights.sqrt()[:, None]
        if shared and x.is_cpu and width >= _PAIRED_WIDTH:
            blocks = _by_pairs(x, (p * roots).sqrt_())
        else:
            spread = (x[:, None] if shared else x) * (p * roots)[:, :, None]
            blocks = kernels.gram(spread.flatten(1)).neg_().reshape(classes, width, classes, width)
        diagonal = blocks.diagonal(dim1=0, dim2=2).zero_().permute(2, 0, 1)
        if shared:  # each block row sums to zero, which gives the diagonal without cancellation
            diagonal.copy_(-blocks.sum(2))
        else:
            own = x.mul_((self.variances(p).sqrt_() * roots)[:, :, None]).permute(1, 0, 2)
            diagonal.copy_(own.mT @ own)
        return blocks.view(1, classes * width, classes * width)

    def fill_flat_directions(self, hessian: Tensor, ridge: Tensor) -> None:
        grid = hessian.view(self.classes, len(ridge), self.classes, -1).diagonal(dim1=1, dim2=3)
        own = grid.diagonal().T  # (classes, features + 1)
        # With no ridge, any outer product leaves the solution's differences alone. This one keeps
        # the matrix well conditioned even if a class has almost no weight.
        scaled = own * own.sum(0).clamp(min=torch.finfo(own.dtype).tiny).rsqrt()
        vector = scaled.where(ridge == 0, own.amin(0).sqrt())
        grid += vector[:, None] * vector

    def against_rest(self, logits: Tensor, curvature: Tensor, change: Tensor) -> Chances:
        mean = torch.linalg.vecdot(curvature, change, dim=1)[:, None]
        return Chances(without_negligible(curvature, curvature), change - mean)

    def margins(self, change: Tensor, targets: Tensor) -> Tensor:
        # No class may rise above the mean of those that the row is in, so these all rise alike.
        members = self._shares(change, targets) > 0
        mean = (change * members).sum(1, keepdim=True) / members.sum(1, keepdim=True)
        return mean - change

    def base_logits(self, totals: Tensor) -> Tensor:
        return self.centre(self._smoothed(totals).log(), dim=0)


def _by_pairs(x: Tensor, scales: Tensor) -> Tensor:
    """Return the Hessian's blocks between different classes. Each is symmetric, so half the work.

    `scales` is (rows, classes), and the product of two of them multiplies a row.
    """
    (rows, width), classes = x.shape, scales.shape[1]
    blocks = x.new_empty(classes, width, classes, width)

    def fill(pair: tuple[int, int]) -> None:
        first, second = pair
        block = kernels.gram(x * (scales[:, first] * scales[:, second])[:, None]).neg_()
        blocks[first, :, second] = blocks[second, :, first] = block

    with lanes(rows * (classes * width) ** 2):
        list(across(fill, list(combinations(range(classes), 2))))
    return blocks


def _is_by_class(values: Tensor) -> bool:
    """Say whether each class's values lie together, as dense products leave them."""
    return values.ndim == 2 and values.stride(0) == 1


def _along_classes(kernel: Callable[..., Tensor], *values: Tensor) -> Tensor:
    """Apply a kernel that takes a dimension, without the copy by rows that torch would make."""
    if _is_by_class(values[0]):
        return kernel(*(each.T for each in values), 0).T
    return kernel(*values, 1)
