"""The coefficients along a search's path."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torchlogit.errors import ConfigError

if TYPE_CHECKING:
    import polars as pl

    from torchlogit.results.classifier.classifier import Classifier


@dataclass(frozen=True)
class PathCoefficients:
    """Those that matter most somewhere on the path, in the user's units."""

    places: Tensor  # in the flattened weight
    values: Tensor  # (penalties, places), in the order of `Classifier.path`

    def fits(self, model: "Classifier") -> bool:
        """Say whether these, which may come from a file, can be of that model."""
        places = self.places
        within = (
            places.dtype == torch.int64 and ((places >= 0) & (places < model.weight.numel())).all()
        )
        return bool(within) and self.values.shape == (len(model.path), *places.shape)


def path_of(model: "Classifier") -> tuple[str, list[float], PathCoefficients]:
    """Return the name of the penalty that was searched, its strengths and their coefficients."""
    if model.path_coefficients is None:
        raise ConfigError('This model kept no path: fit with weight_decay="auto" or l1="auto".')
    name = next(iter(model.path[0]))
    return name, [line[name] for line in model.path], model.path_coefficients


def path_table(model: "Classifier") -> "pl.DataFrame":
    import polars as pl  # here, so that fits of arrays need none

    name, strengths, kept = path_of(model)
    outputs, features = divmod(np.tile(kept.places.numpy(), len(strengths)), model.encoder.width)
    columns = {
        name: np.repeat(strengths, len(kept.places)),
        "term": pl.Series(model.feature_names).gather(features),
        "coef": kept.values.flatten().numpy(),
    }
    if len(model.weight) > 1:
        columns["class"] = pl.Series(model.output_names, strict=False).gather(outputs)
    return pl.DataFrame(columns)
