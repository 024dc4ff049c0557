"""When a fit is done. Every distance here is from the optimal objective, and relative to it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from torchlogit.core.objective.precision import StoppingRule

Verdict = Literal["go on", "needs float64", "done", "failed"]

#: The estimated distance below which the gradient is mostly rounding, by the dtype of the products.
_FLOOR = {torch.float32: 1e-12, torch.float64: 1e-26}
_PATIENCE = 4  # steps in a row that gain nothing, before rounding is blamed
_FLOAT32_EPOCHS = 50  # a problem that needs more is too ill-conditioned for float32


class Status(NamedTuple):
    """What is known of a fit after a step."""

    estimate: float  # of the distance, which may be far too small
    idle: int  # the latest steps that neither lowered the objective nor moved the estimate far
    epochs: int
    dtype: torch.dtype
    too_coarse: bool  # whether the Hessian has directions that this dtype cannot see
    separated: bool  # as `Point.is_separated` has it, which is for the caller to name


def decide(accuracy: StoppingRule, status: Status, gap: Callable[[bool], float]) -> Verdict:
    """Say what a fit should do next. An estimate alone never ends a fit that makes a promise.

    `gap` bounds the distance. That is costly, so it is called only when the estimate
    says that the fit may be done. Its argument says whether float64 can take the fit no further.
    """
    if status.separated:
        return "done"
    stalled = status.idle >= _PATIENCE or status.estimate <= _FLOOR[status.dtype]
    wide = status.dtype == torch.float64
    exhausted = stalled and wide
    may_be_done = status.estimate <= accuracy.estimate or exhausted
    if may_be_done and gap(exhausted) <= accuracy.gap:
        return "done"
    if exhausted:
        return "failed" if accuracy.proved else "done"
    if not wide and (stalled or status.too_coarse or status.epochs >= _FLOAT32_EPOCHS):
        return "needs float64"
    return "go on"
