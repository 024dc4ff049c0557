"""What `bounds` and `l1_groups` mean for each feature of an encoder."""

import numpy as np
import torch
from torch import Tensor

from torchlogit.data.features.array_encoder import ArrayEncoder
from torchlogit.data.features.protocol import Encoder
from torchlogit.errors import ConfigError
from torchlogit.options.groups import ModelOptions


def bounds_of(encoder: Encoder, options: ModelOptions) -> Tensor | None:
    """Return the least and the most for each feature's weights. (2, features)"""
    if not options.bounds:
        return None
    limits = np.full((encoder.width, 2), np.nan)
    if isinstance(options.bounds, dict):
        for name, ends in options.bounds.items():
            limits[encoder.named(name, "bounds")] = np.array(ends, float)
    else:
        limits[:] = np.array(options.bounds, float)
    if options.max_features and (limits * [1, -1] > 0).any():
        raise ConfigError("max_features leaves coefficients at zero, so bounds must allow that.")
    return torch.from_numpy(np.where(np.isnan(limits), [-np.inf, np.inf], limits).T.copy())


def groups_of(encoder: Encoder, options: ModelOptions) -> Tensor | None:
    """Return the number of each feature's group, and that group's size. (2, features)"""
    given = options.l1_groups
    if given is None:
        return None
    if isinstance(given, str):
        groups = encoder.owners()[: encoder.width]
    elif not isinstance(encoder, ArrayEncoder):
        raise ConfigError('For a table, l1_groups must be "terms". A list is for a matrix.')
    elif len(given) != encoder.width:
        raise ConfigError(
            f"l1_groups has {len(given):,} values, but the matrix has {encoder.width:,} columns."
        )
    else:
        numbers = {name: at for at, name in enumerate(dict.fromkeys(given))}
        groups = torch.tensor([numbers[name] for name in given], device="cpu")
    return torch.stack([groups, groups.bincount()[groups]])
