"""Whether a fit's products may run in float32, and whether it goes on to float64's last digits."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchlogit.core.matrix import kernels
from torchlogit.core.matrix.rows import Rows
from torchlogit.core.objective.moments import Moments
from torchlogit.limits import TOLERANCE

# Entries x outputs, up to which a fit goes further than a promise that is not loosened:
_TINY = 20_000  # to the last digits, which take a step or two
_SMALL = 2_000_000  # to six digits of each coefficient
_FLOAT32_TOTALS = (1e-15, 1e20)  # row weights that sum to more or less could leave its range
#: A column whose mean is this many deviations from zero would drown its own spread.
_OFF_CENTRE = {torch.float32: 10, torch.float64: 1e3}

#: How far a fit goes: to the promised objective; on until a sample can show that an unpenalised
#: optimum exists; to six digits of each coefficient; or to the last digits of float64, which
#: standard errors and derivatives of the optimum need.
Aim = Literal["promise", "existence", "coefficients", "digits"]

#: The relative change in an objective that rounding alone can cause, by the dtype of its products.
NOISE = {torch.float32: 1e-5, torch.float64: 1e-11}
#: The estimated distance from the optimum that each aim asks for, beside its tolerance.
_ESTIMATES = {"promise": 1.0, "existence": 1e-9, "coefficients": 1e-14, "digits": 1e-21}


class StoppingRule(NamedTuple):
    """How near a fit must come to the optimal objective, relative to it. It must meet both."""

    gap: float  # the bound that duality must give
    estimate: float  # what the solver must itself estimate
    proved: bool = True  # or else a rough gap will do, as for a search's candidate

    @classmethod
    def of(cls, aim: Aim, tolerance: float = TOLERANCE) -> "StoppingRule":
        gap = tolerance / (1 + tolerance)  # as it is measured against the value reached
        return cls(gap, min(gap, _ESTIMATES[aim]))


@dataclass(frozen=True)
class Arithmetic:
    dtype: torch.dtype  # of the products, until a solver finds it too coarse
    aim: Aim
    stored_in_float64: bool
    tolerance: float

    @classmethod
    def planned(cls, rows: Rows, outputs: int, aim: Aim, tolerance: float) -> "Arithmetic":
        """From the size and storage of the rows, before their values are known."""
        mine = any(chunk.x.values.dtype == torch.float64 for chunk in rows.chunks)
        stored_in_float64 = any(rows.ranks.gather(mine))
        if is_small(rows, outputs):
            if aim != "digits" and not (aim == "promise" and tolerance > TOLERANCE):
                aim = "digits" if rows.entries * outputs <= _TINY else "coefficients"
            return cls(torch.float64, aim, stored_in_float64, tolerance)
        low, high = _FLOAT32_TOTALS
        safe = low < rows.total < high and kernels.float32_is_exact(rows.device)
        # For one output, casting float64 rows on every pass would cost more than it saves.
        pays = outputs > 1 or not stored_in_float64
        dtype = torch.float32 if safe and pays else torch.float64
        return cls(dtype, aim, stored_in_float64, tolerance)

    @property
    def accuracy(self) -> StoppingRule:
        return StoppingRule.of(self.aim, self.tolerance)

    def for_measuring(self, rows: Rows) -> Rows:
        """Columns are measured before they are centred, so no stored digit may be dropped."""
        return replace(rows, dtype=torch.float64 if self.stored_in_float64 else self.dtype)

    def widened(self) -> "Arithmetic":
        return replace(self, dtype=torch.float64)

    def polished(self) -> "Arithmetic":
        return replace(self, dtype=torch.float64, aim="digits")


def is_small(rows: Rows, outputs: int) -> bool:
    return rows.entries * outputs <= _SMALL


def off_centre(moments: Moments, dtype: torch.dtype) -> Tensor:
    """Which columns must be centred before they are multiplied in `dtype`."""
    return moments.mean.abs() * moments.gain > _OFF_CENTRE[dtype]
