"""The minimum of a quadratic model under an L1 penalty, for a Hessian too large to write out.

Proximal gradient steps find which coefficients are nonzero, and conjugate gradients then solve for
those. Each product with the Hessian is a pass over the working set's columns.
"""

import torch
from torch import Tensor

from torchlogit.core.objective.coordinates import with_bias
from torchlogit.core.objective.lasso import Lasso
from torchlogit.core.objective.objective import Objective
from torchlogit.core.solvers.linear_algebra import Iterate, conjugate_gradients, largest_eigenvalue
from torchlogit.core.solvers.preconditioners import survey
from torchlogit.core.solvers.quadratic import ROUNDS, TINY
from torchlogit.runtime.vectors import inner, read, scalar

_FACE_SHARE, _FACE_PRODUCTS = 0.0025, 60  # conjugate gradients on the nonzeros end at either
_LENGTHS = (1, 1 / 3, 1 / 10, 1 / 40)  # lengths of a step to try beyond its first edge
_DESCENT_STEPS = 10  # in one round, unless the nonzeros settle sooner
_POWER_ROUNDS = 4  # an underestimate only costs a halving of the rate


class ByProducts:
    """`objective` and theta are of the working set's columns alone."""

    # Where `minimum` stands.
    penalty: Lasso
    theta: Tensor
    gradient: Tensor

    def __init__(self, objective: Objective, theta: Tensor, damping: float) -> None:
        self.objective, self.point = objective, objective.evaluate(theta)
        total, mean, spread = survey(objective, self.point, spread=True)
        coordinates = objective.coordinates
        squares = (spread + total[:, None] * (mean - coordinates.centre) ** 2) * coordinates.gain**2
        self.diagonal = with_bias(squares, total) + objective.penalty.l2 + TINY
        self.diagonal += objective.spacing_curvature(self.point)
        self._damping = damping * self.diagonal
        root = self.diagonal.rsqrt()
        steepest = largest_eigenvalue(lambda v: root * self._times(root * v), theta, _POWER_ROUNDS)
        self.rate = root**2 / steepest

    def minimum(self, penalty: Lasso, theta: Tensor, gradient: Tensor, share: float) -> Tensor:
        """Return the minimum that quadratic.py describes."""
        self.penalty, self.theta, self.gradient = penalty, theta, gradient
        goal = share * self._distance()
        for _ in range(ROUNDS):
            self._descend()
            self._solve_nonzeros()
            if self._distance() <= goal:
                break
        return self.theta

    def _times(self, direction: Tensor) -> Tensor:
        product = self.objective.hessian_product(self.point, direction)
        return product.addcmul_(self._damping, direction)

    def _distance(self) -> float:
        violation = self.penalty.violation(self.theta, self.gradient)
        return float((violation.square() / self.diagonal).sum().sqrt())

    def _try(self, theta: Tensor) -> bool:
        """Move to `theta` if that lowers the model."""
        step = theta - self.theta
        product = self._times(step)
        kinks = self.penalty.kink_rise(self.theta, theta)
        if lower := bool(inner(step, self.gradient + product / 2) + scalar(kinks) <= 0):
            self.theta, self.gradient = theta, self.gradient + product
        return lower

    def _descend(self) -> None:
        """Accelerated proximal gradient, restarted if it overshoots (Beck and Teboulle, 2009)."""
        run, theta, gradient = 0, self.theta, self.gradient
        for _ in range(_DESCENT_STEPS):
            momentum = run / (run + 3)
            ahead = self.theta + momentum * (self.theta - theta)
            slope = self.gradient + momentum * (self.gradient - gradient)
            theta, gradient = self.theta, self.gradient
            if self._try(self.penalty.proximal(ahead - self.rate * slope, self.rate)):
                run += 1
                if run > 1 and torch.equal(theta.sign(), self.theta.sign()):
                    return
            elif run:
                run = 0
            else:
                self.rate = self.rate / 2

    def _solve_nonzeros(self) -> None:
        """Take a Newton step on the face. A coefficient that would leave it stops at the edge."""
        theta, face = self.theta, self.penalty.face(self.theta)
        diagonal, curved = self.penalty.curvature(theta)

        def enough(iterate: Iterate) -> bool:
            return iterate.products >= _FACE_PRODUCTS or read(iterate.share)[0] <= _FACE_SHARE

        target = -(self.gradient + face.slope) * face.free
        step = conjugate_gradients(
            lambda v: (self._times(v) + curved(v)) * face.free,
            lambda v: v / (self.diagonal + diagonal),
            target,
            enough,
        ).solution
        reach, edges = face.reach(theta, step)
        # Up to the first edge the model surely falls; further often pays too.
        first = min(1.0, float(reach.min()))
        for size in [*(size for size in _LENGTHS if size > first), first]:
            if self._try((theta + size * step).where(reach > size, edges)):
                break
