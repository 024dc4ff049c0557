"""The confusion matrix."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from torchlogit.errors import printable
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.tools.plots.style import TICK_WIDTH, name_ticks, new_axes, ticks

MOST_NUMBERED = 15  # a confusion matrix of more classes has no room for its numbers
_DARK_SHARE = 0.35  # a cell of a larger share is dark enough to need white text


def confusion(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    """Shaded by the share of each actual class; for multi-label, a row for each label."""
    matrix = classifier.scored(data, y, **how).confusion
    names = [printable(label, TICK_WIDTH) for label in matrix.labels]
    if matrix.multilabel:
        ax = new_axes(ax, "", "label")
        across = ["TP", "FP", "FN", "TN"]
        counts = torch.stack(matrix.cells, 1)
    else:
        ax = new_axes(ax, "predicted", "actual")
        across = names
        counts = matrix.counts.double()
    shares = (counts / counts.sum(1, keepdim=True)).nan_to_num(0).numpy()
    shades = np.sqrt(shares)  # so that rare mistakes show
    ax.imshow(shades, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    _name_cells(ax, across, names)
    if len(names) <= MOST_NUMBERED:
        _number_cells(ax, counts.numpy(), shares)
    ax.grid(False)
    return ax


def _name_cells(ax: Axes, across: list[str], down: list[str]) -> None:
    rows = ticks(len(down))
    ax.set_yticks(rows, [down[at] for at in rows], parse_math=False)
    name_ticks(ax, across)


def _number_cells(ax: Axes, counts: np.ndarray, shares: np.ndarray) -> None:
    for (row, column), size in np.ndenumerate(counts):
        if size:
            colour = "white" if shares[row, column] > _DARK_SHARE else "black"
            ax.text(column, row, _brief(size), ha="center", va="center", color=colour, size=8)


def _brief(rows: float) -> str:
    """A fraction of a row gets only the digits that fit a cell."""
    if rows < 1:
        return f"{rows:.2g}"
    return f"{round(rows, 1):,.6g}"
