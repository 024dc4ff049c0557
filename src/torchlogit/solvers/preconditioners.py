"""Stand-ins for the inverse Hessian. A `faithful` one can be trusted in every direction."""

from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor

from torchlogit.objective.coordinates import bias_part, feature_part, with_bias

_FLOAT32_PIVOT = 1e-5  # relative to its diagonal; a smaller one is mostly float32's rounding


class Float32TooCoarse(Exception):
    """The Hessian is so ill-conditioned that float32 products hide some of its directions."""


@dataclass(frozen=True)
class Blocks:
    """The Hessian itself, as Cholesky factors. (blocks, size, size)"""

    factor: Tensor
    faithful = True

    def solve(self, gradient: Tensor) -> Tensor:
        columns = gradient.reshape(len(self.factor), -1, 1)
        return _cholesky_solve(self.factor, columns).view_as(gradient)


@dataclass(frozen=True)
class HeadAndDiagonal:
    """Inverts level * covariance + penalty for each level: in full on `head`, else its diagonal."""

    head: Tensor
    factor: Tensor  # one level: the head's Cholesky factor. More: a basis that diagonalises it
    spectrum: Tensor  # (levels, features)

    @classmethod
    def of(
        cls,
        head: Tensor,
        covariance: Tensor,
        spread: Tensor,
        levels: Tensor,
        l2: Tensor,
        products: torch.dtype,
    ) -> "HeadAndDiagonal":
        spectrum, level = (levels * spread + l2).clamp_(min=1e-30), levels.mean()
        covariance.mul_(level).diagonal().add_(l2[head])
        factor = cholesky(covariance, products)
        if len(levels) > 1:  # one basis for the covariance and the penalty together
            identity = torch.eye(len(head), dtype=factor.dtype, device=factor.device)
            inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
            shares, basis = torch.linalg.eigh((inverse * l2[head]) @ inverse.T)
            shares, factor = shares.clamp(0, 1), inverse.T @ basis
            spectrum[:, head] = levels / level * (1 - shares) + shares
        return cls(head, factor, spectrum)

    @property
    def faithful(self) -> bool:
        return self.spectrum.shape == (1, len(self.head))

    def solve(self, gradient: Tensor) -> Tensor:
        whole = len(self.head) == gradient.shape[1]
        index = slice(None) if whole else self.head
        if len(gradient) == 1:
            head = _cholesky_solve(self.factor, gradient[:, index].T).T
        else:
            head = (gradient[:, index] @ self.factor / self.spectrum[:, index]) @ self.factor.T
        return head if whole else (gradient / self.spectrum).index_copy_(1, self.head, head)


@dataclass(frozen=True)
class LowRank:
    """The same for a covariance of the form root.T @ root + diagonal, by Woodbury's identity."""

    scale: Tensor  # the diagonal part, to the power -1/2
    axes: Tensor  # (rank, features), orthonormal once scaled
    shrink: Tensor  # (levels, rank)
    rest: Tensor  # (levels, 1): the curvature off those axes
    faithful = False

    @classmethod
    def of(cls, root: Tensor, spread: Tensor, levels: Tensor, l2: Tensor) -> "LowRank":
        unexplained = (spread - root.square().sum(0)).maximum(1e-7 * spread)
        scale = (levels.mean() * unexplained + l2).clamp_(min=1e-30).rsqrt()
        rest = levels * (unexplained * scale**2).mean() + (l2 * scale**2).mean()
        root = root * scale
        sizes, rotation = torch.linalg.eigh(root @ root.T)
        sizes = sizes.clamp(min=1e-30)
        axes = (rotation * sizes.rsqrt()).T @ root
        return cls(scale, axes, levels * sizes / (levels * sizes + rest), rest)

    def solve(self, gradient: Tensor) -> Tensor:
        scaled = gradient * self.scale
        return (scaled - (scaled @ self.axes.T * self.shrink) @ self.axes) * self.scale / self.rest


@dataclass(frozen=True)
class Factored:
    """(curvature between outputs) kron (covariance of features) + penalty. Exact for one output."""

    centre: Tensor  # of the features under each output's curvature, which decouples its bias
    rotation: Tensor  # eigenvectors between outputs
    levels: Tensor  # their eigenvalues, (outputs, 1)
    features: HeadAndDiagonal | LowRank

    @property
    def faithful(self) -> bool:
        return self.features.faithful

    def solve(self, gradient: Tensor) -> Tensor:
        by_bias = bias_part(gradient)[:, None]
        pull = torch.addcmul(feature_part(gradient), by_bias, self.centre, value=-1)
        weight = self.rotation @ self.features.solve(self.rotation.T @ pull)
        bias = self.rotation @ (self.rotation.T @ by_bias / self.levels)
        return with_bias(weight, bias[:, 0] - (weight * self.centre).sum(1))


Preconditioner = Blocks | Factored
_KINDS = {kind.__name__: kind for kind in (Blocks, Factored, HeadAndDiagonal, LowRank)}


def flattened(value: Any) -> Any:
    """As dicts and tensors, which a checkpoint can hold without pickling a class."""
    if not is_dataclass(value):
        return value
    return {"kind": type(value).__name__} | {name: flattened(v) for name, v in vars(value).items()}


def rebuilt(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return _KINDS[value["kind"]](
        **{name: rebuilt(v) for name, v in value.items() if name != "kind"}
    )


def cholesky(matrix: Tensor, products: torch.dtype) -> Tensor:
    """Factor a semidefinite matrix that was summed in dtype `products`, whatever its scaling."""
    diagonal = matrix.diagonal(dim1=-2, dim2=-1)
    scale = diagonal.clamp(min=1e-30)
    narrow = products != torch.float64
    for ridge in (1e-6,) if narrow else (1e-14, 1e-12, 1e-9, 1e-6, 1e-2):
        diagonal.copy_(scale * (1 + ridge))
        factor, failed = torch.linalg.cholesky_ex(matrix)
        pivots = factor.diagonal(dim1=-2, dim2=-1).square() / scale
        if not (failed.any() | (narrow & (pivots < _FLOAT32_PIVOT).any())):
            return factor
    if narrow:
        raise Float32TooCoarse
    return torch.diag_embed(scale.sqrt())


def _cholesky_solve(factor: Tensor, columns: Tensor) -> Tensor:
    # torch.cholesky_solve would copy the factor on every call.
    half = torch.linalg.solve_triangular(factor, columns, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)
