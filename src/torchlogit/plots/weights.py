"""What the model has learnt."""

import torch
from matplotlib.axes import Axes
from torch import Tensor

from torchlogit.classifier.classifier import Classifier
from torchlogit.errors import printable
from torchlogit.plots.style import BLUE, NAME_WIDTH, ORANGE, TICK_WIDTH, new_axes


def coefficients(classifier: Classifier, ax: Axes | None = None, top: int = 15) -> Axes:
    """The largest: per standard deviation for numbers, and as they are for levels and words."""
    scaled = torch.from_numpy(classifier.encoder.scaled())
    units = classifier.feature_deviations.where(scaled, 1)
    effects = classifier.weight * units
    across = "change in log-odds"
    if (units != 1).any():  # a classifier made from an nn.Linear knows no deviations
        across += " (numbers: per standard deviation)"
    ax = new_axes(ax, across, "")
    largest = effects.abs().flatten().topk(min(top, effects.numel())).indices.flip(0)
    values = effects.flatten()[largest].tolist()
    ax.barh(range(len(values)), values, color=[ORANGE if value > 0 else BLUE for value in values])
    ax.set_yticks(range(len(values)), _coefficient_names(classifier, largest), parse_math=False)
    ax.xaxis.label.set(x=1, ha="right")
    ax.grid(False, axis="y")
    return ax


def _coefficient_names(classifier: Classifier, places: Tensor) -> list[str]:
    """Of places in the flattened weight."""
    features, outputs = classifier.feature_names, classifier.output_names
    names = []
    for place in places.tolist():
        output, feature = divmod(place, len(features))
        name = printable(features[feature], NAME_WIDTH)
        if len(outputs) > 1:
            name += f" → {printable(outputs[output], TICK_WIDTH)}"
        names.append(name)
    return names
