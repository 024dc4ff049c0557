"""`fit_many`: independent problems in one call.

Small L2 problems are solved side by side. Any other, and any that the batch leaves unsolved or that
has something wrong with it, goes through `fit` by itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import torch
from torch import Tensor

from torchlogit.core.families import family_of
from torchlogit.core.matrix.kernels import product_work
from torchlogit.core.objective.batch import is_shared
from torchlogit.data.labels.loading import load_training
from torchlogit.data.labels.many import ManyData
from torchlogit.errors import ConfigError, DataError, blaming
from torchlogit.fitting.batched import solve_together
from torchlogit.fitting.preparation import check_coefficients
from torchlogit.fitting.single import fit_labelled
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import Options
from torchlogit.options.keywords import ManyKeywords, Strength, Vector
from torchlogit.results.classifier.class_shares import widened
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.many import Classifiers
from torchlogit.runtime.devices import computing, own_modes, resolve_device

_MARGIN = 100  # times as near as the tolerance asks, since `fit` too goes further on small problems
_BATCHED = {"standardize", "intercept", "device", "seed", "label_smoothing", "tolerance"}
# For one fit on a CPU, the sizes past which `fit` was measured to be the faster:
_MOST_OWN_ENTRIES, _MOST_OWN_WORK = 2e5, 2e6  # rows x features, and that x outputs
_MOST_SHARED_LOGITS, _MOST_SHARED_WORK = 2e4, 1e7  # rows x outputs, and that x features
_MOST_WIDE_ENTRIES, _MOST_WIDE_WORK = 1e6, 6e6  # rows x features, and rows x rows x outputs
_GRAM_SPEED = 32  # features whose inner products, made once, cost as much as one output
_MOST_GPU_WORK = 1e8  # which keeps a GPU busy by itself; not measured
_DECAYS = checks.either(
    checks.choice("auto", "1se"), checks.number(0), checks.several(checks.number(0))
)


def fit_many(
    x: Vector,
    y: Vector,
    *,
    weight_decay: "Strength | None" = None,
    sample_weight: "Vector | None" = None,
    num_classes: int | None = None,
    **keywords: Unpack[ManyKeywords],
) -> Classifiers:
    """What `fit` would give in a loop.

    `x` is (fits, rows, features), and `y` and `sample_weight` are (fits, rows). Each may leave out
    the first dimension, and then the fits share it. `y` holds class indices, or the probabilities
    of class 1. `weight_decay` may have a value for each fit. Rows of weight zero pad fits of
    unequal sizes.
    """
    options = Options.of(keywords)
    if unknown := keywords.keys() - ManyKeywords.__annotations__.keys():
        raise ConfigError(f"fit_many does not take {min(unknown)}. Call fit in a loop for that.")
    if options.multiclass == "ordinal":
        raise ConfigError('fit_many does not take "ordinal". Call fit in a loop for that.')
    given = None if weight_decay is None else checked("weight_decay", _DECAYS, weight_decay)
    decays = given if isinstance(given, list) else [given]
    with own_modes():
        data = ManyData.read(x, y, sample_weight, num_classes, len(decays))
        return fit_all(data, decays, options)


def fit_all(
    data: ManyData,
    decays: Sequence[float | str | None],
    options: Options,
    gap: float | None = None,
    *,
    every_class: bool = False,
) -> Classifiers:
    """`decays` has one `weight_decay`, or each fit's.

    A fit with rows of only two classes is a binary model to `fit`, whose penalty is twice that of
    their softmax. With `every_class` it is that softmax, and even one class will do.
    """
    check_coefficients(data.x.shape[-1], family_of(data.classes).outputs, options)
    models, decays = _blank(data, options), list(decays) * (len(data) // len(decays))
    rows, width = data.x.shape[-2:]
    work = len(data) * product_work(rows, rows * width, models.family.outputs, dense=True)
    device = resolve_device(options.device, data.x.device, work)
    present = (data.class_totals > 0).sum(1).cpu()
    pairs = (present == 2) & (data.classes > 2)
    decay = _strengths(data, decays)
    suited = (decay > 0) & (present >= (data.classes if options.label_smoothing else 2))
    done = torch.zeros_like(suited)
    if suited.any() and _is_batched(data, options, device):
        strengths = decay.where(suited, 1) * (1 if every_class else 1 + pairs)
        gap = gap or options.tolerance / _MARGIN
        with computing(device, work):
            for group in solve_together(data, strengths, options, device, gap):
                models.weight[group.fits], models.bias[group.fits] = group.weight, group.bias
                models.feature_means[group.fits] = group.mean
                models.feature_deviations[group.fits] = group.deviation
                done[group.fits] = group.solved
    models.weight_decay.copy_(decay)
    for index in (~(done & suited)).nonzero()[:, 0].tolist():
        if every_class and present[index] == 1:
            _place_certainty(models, index, data.class_totals[index].cpu() > 0)
            continue
        own = float(decay[index]) / 2 if every_class and pairs[index] else decays[index]
        with blaming(f"Fit {index} (from 0)"):
            _place(models, index, _fit_alone(data, index, own, options))
    return models


def _blank(data: ManyData, options: Options) -> Classifiers:
    family = family_of(data.classes, options.multiclass)  # type: ignore[arg-type]
    fits, outputs, width = len(data), family.outputs, data.x.shape[-1]
    shapes = [(outputs, width), (outputs,), (), (width,), (width,)]
    tensors = (torch.zeros(fits, *shape, dtype=torch.float64, device="cpu") for shape in shapes)
    weight, bias, decay, means, deviations = tensors
    float32 = data.x.dtype != torch.float64
    return Classifiers(family, weight, bias, decay, means, deviations, float32, options.intercept)


def _strengths(data: ManyData, decays: list[float | str | None]) -> Tensor:
    """Each fit's weight decay as a number, or zero where it is still to be chosen."""
    if decays[0] is None:
        return 1 / data.weights.sum(1).maximum((data.weights > 0).sum(1)).clamp(min=1).cpu()
    numbers = [0.0 if isinstance(decay, str) else decay for decay in decays]
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


def _is_batched(data: ManyData, options: Options, device: torch.device) -> bool:
    defaults = Options().values()
    changed = {name for name, value in options.values().items() if value != defaults[name]}
    return changed <= _BATCHED and _is_small(data, device)


def _is_small(data: ManyData, device: torch.device) -> bool:
    (rows, width), outputs = data.x.shape[-2:], family_of(data.classes).outputs
    work = rows * width * outputs
    if device.type != "cpu":
        return work <= _MOST_GPU_WORK
    if is_shared(data.x):
        return rows * outputs <= _MOST_SHARED_LOGITS and work <= _MOST_SHARED_WORK
    if rows < width:  # then the batch works on a feature for each row
        return (
            rows * width <= _MOST_WIDE_ENTRIES
            and rows**2 * max(outputs, width / _GRAM_SPEED) <= _MOST_WIDE_WORK
        )
    return rows * width <= _MOST_OWN_ENTRIES and work <= _MOST_OWN_WORK


def _fit_alone(
    data: ManyData, index: int, decay: float | str | None, options: Options
) -> Classifier:
    weights = data.weights[index]
    if int((data.class_totals[index] > 0).sum()) < (2 if options.intercept else 1):
        raise DataError("Its rows have fewer than two classes.")
    x = data.x if is_shared(data.x) else data.x[index]
    unweighted = bool((weights == 1).all()) and not options.survey
    options = replace(options, weight_decay=decay, sample_weight=None if unweighted else weights)
    return fit_labelled(load_training(x, data.targets[index], options), options)


def _place(models: Classifiers, index: int, model: Classifier) -> None:
    """Put a model that was fitted alone among the others."""
    weight, bias = model.weight, model.bias
    if len(model.classes) == models.family.classes:
        models.alone[index] = model
    elif not models.family.relative:
        raise DataError("It has no row of some class, and only a softmax can do without.")
    else:
        present = torch.zeros_like(models.bias[index], dtype=torch.bool)
        present[[int(label) for label in model.classes]] = True
        weight, bias = widened(models.family, present, weight, bias)
    models.weight[index], models.bias[index] = weight, bias
    models.weight_decay[index] = model.weight_decay
    models.feature_means[index] = model.feature_means
    models.feature_deviations[index] = model.feature_deviations


def _place_certainty(models: Classifiers, index: int, present: Tensor) -> None:
    """The model of rows that are all of one class."""
    nothing = models.weight[index, :1] * 0, models.bias[index, :0]
    models.weight[index], models.bias[index] = widened(models.family, present, *nothing)
