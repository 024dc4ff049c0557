"""Columns that other columns already explain."""

import torch
from torch import Tensor

from torchlogit.errors import InferenceWarning, count, listing, quote, warn
from torchlogit.matrix import kernels
from torchlogit.objective.coordinates import bias_first
from torchlogit.objective.objective import Objective


def redundant_columns(objective: Objective, sample: Objective | None, names: list[str]) -> Tensor:
    """The columns that earlier ones determine. Warns of them, and of constant ones."""
    rows, constant = objective.rows, (objective.coordinates.gain == 0).nonzero()[:, 0].tolist()
    if constant:
        warn(
            InferenceWarning,
            f"{listing(names[c] for c in constant)}: constant, so the coefficient is held at 0.",
        )
    # If a sample has full rank then so has the whole, which need not be looked at.
    full_rank = sample is not None and not _relations(_correlations(sample))
    relations = {} if full_rank else _relations(_correlations(objective))
    notes = [
        f"{quote(names[column])} follows from {listing(names[p] for p in partners)}"
        for column, partners in list(relations.items())[:10]
    ]
    if notes:
        warn(
            InferenceWarning,
            f"Collinear columns: {'; '.join(notes)}. With no penalty their effects cannot be told "
            f"apart, so {count(len(relations), 'coefficient')} (the later) is held at 0.",
        )
    return torch.tensor(list(relations), dtype=torch.int64, device=rows.device)


def _correlations(objective: Objective) -> Tensor:
    rows = objective.rows
    total = rows.zeros(rows.width + 1, rows.width + 1)
    for chunk in rows:
        roots = chunk.row_weights().sqrt()[:, None]
        for part, x in objective.standardised_blocks(chunk, rows.width):
            total += kernels.gram(x * roots[part])
    total = rows.ranks.sum(total)[0] / rows.total
    total.diagonal().masked_fill_(~objective.coordinates.free, 1)
    order = bias_first(torch.arange(len(total), device=rows.device))
    return total[order][:, order]


def _relations(gram: Tensor) -> dict[int, list[int]]:
    """Row j of the inverse Cholesky factor regresses column j on those before it (bias first)."""
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for ridge in (1e-13, 1e-12, 1e-11, 1e-10, 1e-9):
        factor, failed = torch.linalg.cholesky_ex(gram + ridge * identity)
        if not failed:
            break
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)[1:, 1:].abs()
    dependent = inverse.square().sum(1) > 0.1 / ridge
    return {
        column: (inverse[column, :column] > 1e-4 * inverse[column].max()).nonzero()[:, 0].tolist()
        for column in dependent.nonzero()[:, 0].tolist()
    }
