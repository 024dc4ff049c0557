"""Columns that other columns already explain."""

import torch
from torch import Tensor

from torchlogit.core.matrix import kernels
from torchlogit.core.objective.coordinates import bias_first, feature_part, with_bias
from torchlogit.core.objective.objective import Objective
from torchlogit.errors import InferenceWarning, count, listing, quote, warn

_ROUNDING = 1e-4  # of a relation's largest coefficient


def redundant_columns(
    objective: Objective, sample: Objective | None, names: list[str]
) -> tuple[Tensor, Tensor]:
    """Return the columns that earlier ones determine, and warn of them and of constant ones.

    With them come the combinations of standardised columns that are zero in every row. They are
    (columns, features + 1), with the bias last.
    """
    rows, constant = objective.rows, (objective.coordinates.gain == 0).nonzero()[:, 0].tolist()
    if constant:
        what = "constant within every set" if objective.family.in_sets else "constant"
        warn(
            InferenceWarning,
            f"{listing(names[c] for c in constant)}: {what}, so the coefficient is held at 0.",
        )
    # If a sample has full rank then so has the whole, which need not be looked at.
    full_rank = sample is not None and not len(_relations(_correlations(sample))[0])
    columns, combinations = (
        torch.zeros(0, dtype=torch.int64, device=rows.device),
        rows.zeros(0, rows.width + 1),
    )
    if not full_rank:
        columns, combinations = _relations(_correlations(objective))
    relations = {
        column: row[:column].nonzero()[:, 0].tolist()
        for column, row in zip(columns.tolist(), combinations, strict=True)
    }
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
    return columns, combinations


def _correlations(objective: Objective) -> Tensor:
    rows = objective.rows
    total = rows.zeros(rows.width + 1, rows.width + 1)
    for chunk in rows:
        if (gram := chunk.x.gram(chunk.row_weights())) is not None:
            total += objective.coordinates.standardised_gram(gram)
            continue
        roots = chunk.row_weights().sqrt()[:, None]
        for part, x in objective.standardised_blocks(chunk, rows.width):
            total += kernels.gram(x * roots[part])
    total = rows.ranks.sum(total)[0] / rows.total
    total.diagonal().masked_fill_(~objective.coordinates.free, 1)
    feature_part(total.diagonal())[rows.width - objective.family.spacings :] = 1
    order = bias_first(torch.arange(len(total), device=rows.device))
    return total[order][:, order]


def _relations(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Row j of the inverse Cholesky factor regresses column j on those before it (bias first)."""
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for ridge in (1e-13, 1e-12, 1e-11, 1e-10, 1e-9):
        factor, failed = torch.linalg.cholesky_ex(gram + ridge * identity)
        if not failed:
            break
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)[1:]
    columns = (inverse[:, 1:].square().sum(1) > 0.1 / ridge).nonzero()[:, 0]
    combinations = inverse[columns] / inverse[columns].abs().amax(1, keepdim=True)
    combinations *= combinations.abs() > _ROUNDING
    return columns, with_bias(combinations[:, 1:], combinations[:, 0])
