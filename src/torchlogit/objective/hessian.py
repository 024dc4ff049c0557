"""The second derivative of the loss of some dense rows, written out in full."""

import torch
from torch import Tensor

from torchlogit.matrix import kernels
from torchlogit.model.likelihood import Likelihood

_DENORMAL_MARGIN = 1e4  # room for small weights and features to multiply a product further


def hessian_blocks(likelihood: Likelihood, x: Tensor, curvature: Tensor, weights: Tensor) -> Tensor:
    """A block for each independent output, or one for all of a softmax. (blocks, size, size)"""
    if not likelihood.coupled:
        roots = (likelihood.variances(curvature) * weights[:, None]).sqrt_()
        return torch.stack([kernels.gram(x * root[:, None]) for root in roots.T])
    classes, width = likelihood.outputs, x.shape[1]
    # The floor keeps products of probabilities from being denormal, and so slow.
    floor = _DENORMAL_MARGIN * torch.finfo(x.dtype).tiny ** 0.5
    p = curvature.clamp(min=floor) * weights.sqrt()[:, None]
    spread = (p[:, :, None] * x[:, None, :]).flatten(1)
    blocks = kernels.gram(spread).neg_().reshape(classes, width, classes, width)
    # Each block row sums to zero, which gives the diagonal blocks without cancellation.
    diagonal = blocks.diagonal(dim1=0, dim2=2).zero_()
    diagonal.copy_(-blocks.sum(2).permute(1, 2, 0))
    return blocks.view(1, classes * width, classes * width)
