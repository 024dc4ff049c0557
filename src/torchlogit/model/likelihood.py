"""Log loss from logits, with the derivatives that the full-batch solvers use.

`loss` is the definition, and autograd differentiates it. Tests hold the rest to it.

Logits are (rows, outputs), or in a batch (fits, outputs, rows). Targets take the forms that torch's
own losses take:

| structure            | whole numbers         | floats                                       |
| -------------------- | --------------------- | -------------------------------------------- |
| binary               | (rows,) of 0 and 1    | (rows,): the probability of class 1          |
| multi-label          | (rows, labels) of 0/1 | (rows, labels); NaN is a cell with no label  |
| softmax, ovr, nested | (rows,) class indices | (rows, classes): each row's probabilities    |
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.model.structure import Structure

NO_LABEL = -100  # torch's `ignore_index`, which Hugging Face's data sets use too
#: The exp of less would lead to denormal numbers, which slow every product.
_NEGLIGIBLE_LOGIT = {torch.float32: -60.0, torch.float64: -300.0}
_LINEAR_SOFTPLUS = 40  # from here on softplus(z) equals z, even in float64
_LIKELY = 0.5  # at most one class of a row has more, and only there does 1 - p lose digits


class Derivatives(NamedTuple):
    losses: Tensor  # (rows,)
    residual: Tensor  # the derivative by the logits, (rows, outputs)
    curvature: Tensor  # what `bend` and `variances` need of the second derivative, (rows, outputs)


class Likelihood(Protocol):
    coupled: ClassVar[bool]  # whether outputs share one normalisation, so only differences matter

    @property
    def outputs(self) -> int: ...

    @property
    def smoothing(self) -> float:
        """The share of each label that is spread over all classes."""

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Log loss of each row. (rows,)"""

    def derivatives(self, logits: Tensor, targets: Tensor) -> Derivatives: ...

    def bend(self, curvature: Tensor, change: Tensor) -> Tensor:
        """A change of the logits times each row's second derivative. It may overwrite `change`."""

    def variances(self, curvature: Tensor) -> Tensor:
        """The diagonal of each row's second derivative. (rows, outputs)"""

    def margins(self, change: Tensor, targets: Tensor) -> Tensor:
        """Linear in a change of the logits. If none is negative, no row ever fits worse for it."""

    def base_logits(self, totals: Tensor) -> Tensor:
        """The best bias without features, from the weight of each class. (outputs,)"""


@dataclass(frozen=True)
class Bernoulli:
    """Independent yes/no outcomes: binary, multi-label, one-vs-rest and nested.

    A target puts some of a row's weight on yes and some on no, for each output. An output that
    gets neither, such as a cell with no label or a split off the row's path, has no loss.
    """

    outputs: int
    smoothing: float = 0.0
    pos_weight: Tensor | None = None  # multiplies the weight on yes, as in torch's BCE
    signs: Tensor | None = None  # maps a class to its outcomes, as in `Structure.signs`
    coupled: ClassVar[bool] = False

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self._is_certain(targets):
            outcomes = targets.reshape(logits.shape).to(logits.dtype)
            return _row_sums(F.binary_cross_entropy_with_logits(logits, outcomes, reduction="none"))
        yes, no = self._outcomes(logits, targets)
        return -_row_sums(yes * F.logsigmoid(logits) + no * F.logsigmoid(-logits))

    def derivatives(self, logits: Tensor, targets: Tensor) -> Derivatives:
        if self._is_certain(targets):
            against = targets.reshape(logits.shape).to(logits.dtype).mul(-2).add_(1)
            losses, wrong, right = _mistakes(logits * against)
            return Derivatives(_row_sums(losses), against.mul_(wrong), right.mul_(wrong))
        yes, no = self._outcomes(logits, targets)
        loss_if_no, chance_of_yes, _ = _mistakes(logits)
        loss_if_yes, chance_of_no, _ = _mistakes(-logits)
        return Derivatives(
            _row_sums(yes * loss_if_yes + no * loss_if_no),
            no * chance_of_yes - yes * chance_of_no,
            (yes + no) * chance_of_yes * chance_of_no,
        )

    def bend(self, curvature: Tensor, change: Tensor) -> Tensor:
        return change.mul_(curvature)

    def variances(self, curvature: Tensor) -> Tensor:
        return curvature

    def margins(self, change: Tensor, targets: Tensor) -> Tensor:
        yes, no = self._outcomes(change, targets)
        if self._is_certain(targets):
            return change * (yes - no)
        return torch.cat([change * (yes > 0), -change * (no > 0)], 1)

    def base_logits(self, totals: Tensor) -> Tensor:
        """For multi-label, `totals` is (2, labels): the noes, then the yeses."""
        if self.signs is None:
            no, yes = _smoothed(totals.view(2, -1).T, self.smoothing).T
        else:
            signs = self.signs.to(totals)
            totals = _smoothed(totals, self.smoothing)
            no, yes = totals @ (-signs).relu(), totals @ signs.relu()
        return (yes / no).log()

    def _is_certain(self, targets: Tensor) -> bool:
        """Whether each output has one outcome of weight 1, which takes half the arithmetic."""
        plain = self.signs is None and self.pos_weight is None and not self.smoothing
        return plain and not targets.is_floating_point()

    def _outcomes(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The weight on yes and on no, each in the shape of the logits."""
        if self.signs is None:
            shares = targets.reshape(logits.shape).to(logits.dtype)
            yes = shares * (1 - self.smoothing) + self.smoothing / 2
            yes, no = yes.nan_to_num(0), (1 - yes).nan_to_num(0)
        else:
            signs = self.signs.to(logits)
            yes, no = (self._share_of(classes, targets) for classes in (signs > 0, signs < 0))
            yes, no = yes.to(logits.dtype), no.to(logits.dtype)
        return yes if self.pos_weight is None else yes * self.pos_weight.to(logits), no

    def _share_of(self, classes: Tensor, targets: Tensor) -> Tensor:
        """How much of each row is in the classes that each output marks."""
        if targets.is_floating_point():
            shares = targets @ classes.to(targets.dtype)
        else:
            shares = classes.index_select(0, targets.long())
        if not self.smoothing:
            return shares
        return shares.double().lerp(classes.double().mean(0), self.smoothing)


@dataclass(frozen=True)
class Categorical:
    """One class out of several: softmax."""

    outputs: int
    smoothing: float = 0.0
    coupled: ClassVar[bool] = True

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets = targets.to(logits.dtype if targets.is_floating_point() else torch.int64)
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=self.smoothing)

    def derivatives(self, logits: Tensor, targets: Tensor) -> Derivatives:
        """The curvature is kept as the probabilities, from which it follows."""
        log_p = logits.log_softmax(1)
        if self.smoothing or targets.is_floating_point():
            shares = self._shares(logits, targets)
            losses = -(shares * log_p).sum(1)
            p = log_p.clamp_(min=_NEGLIGIBLE_LOGIT[logits.dtype]).exp_()
            return Derivatives(losses, p - shares, p)
        true = targets.long()[:, None]
        losses = log_p.gather(1, true).neg_()
        p = log_p.clamp_(min=_NEGLIGIBLE_LOGIT[logits.dtype]).exp_()
        residual = p.scatter(1, true, 0)
        wrong = residual.sum(1, keepdim=True)  # 1 - p of the true class, with its digits kept
        losses = torch.where(wrong < _LIKELY, -(-wrong).log1p(), losses)
        return Derivatives(losses[:, 0], residual.scatter_(1, true, -wrong), p)

    def bend(self, curvature: Tensor, change: Tensor) -> Tensor:
        # p * (change - sum(p * change)), which is also softmax's own backward pass, in one kernel.
        return torch._softmax_backward_data(change, curvature, 1, change.dtype)  # noqa: SLF001

    def variances(self, curvature: Tensor) -> Tensor:
        # Where p rounds to 1 this is too small, but it only ever serves as a guide.
        return torch.addcmul(curvature, curvature, curvature, value=-1)

    def margins(self, change: Tensor, targets: Tensor) -> Tensor:
        # No class may rise above the mean of those that the row is in, so these all rise alike.
        members = self._shares(change, targets) > 0
        mean = (change * members).sum(1, keepdim=True) / members.sum(1, keepdim=True)
        return mean - change

    def base_logits(self, totals: Tensor) -> Tensor:
        logits = _smoothed(totals, self.smoothing).log()
        return logits - logits.mean()

    def _shares(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each row's class probabilities. (rows, classes)"""
        if not targets.is_floating_point():
            targets = torch.zeros_like(logits).scatter_(1, targets.long()[:, None], 1)
        return _smoothed(targets.to(logits.dtype), self.smoothing, dim=1)


def likelihood_of(
    structure: Structure,
    device: torch.device,
    smoothing: float = 0.0,
    pos_weight: Tensor | None = None,
) -> Likelihood:
    if structure.kind == "softmax":
        return Categorical(structure.outputs, smoothing)
    signs = None if structure.thresholded else structure.signs(device)
    return Bernoulli(structure.outputs, smoothing, pos_weight, signs)


def _mistakes(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and the chances of being wrong and right, for logits of the wrong outcome.

    Working out each chance by itself keeps the digits that 1 - p would lose.
    """
    least = _NEGLIGIBLE_LOGIT[logits.dtype]
    losses = F.softplus(logits.clamp(min=least), threshold=_LINEAR_SOFTPLUS)
    bounded = logits.clamp(least, -least)
    return losses, bounded.sigmoid(), bounded.neg_().sigmoid_()


def _smoothed(shares: Tensor, smoothing: float, dim: int = -1) -> Tensor:
    """Mixed with equal shares along a dimension (Szegedy and others, 2016)."""
    return shares.lerp(shares.mean(dim, keepdim=True), smoothing) if smoothing else shares


def _row_sums(values: Tensor) -> Tensor:
    return values.squeeze(1) if values.shape[1] == 1 else values.sum(1)
