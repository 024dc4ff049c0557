"""`ratings`: the model of Bradley and Terry (1952), as a binary fit on sparse rows."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import fields
from statistics import NormalDist
from typing import Literal, Unpack, overload

import numpy as np
import polars as pl
import torch
from scipy import sparse, special

from torchlogit import limits
from torchlogit.data.labels.games import Games
from torchlogit.data.labels.loading import load_training
from torchlogit.data.labels.vectors import UNIT_ROLES
from torchlogit.errors import (
    ConfigError,
    DataError,
    InferenceWarning,
    SeparationError,
    listing,
    warn,
)
from torchlogit.fitting.single import fit_labelled
from torchlogit.options.groups import DataOptions, Options
from torchlogit.options.keywords import FitKeywords, Vector
from torchlogit.results.classifier.analysis import Analysis
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.metrics.bootstrap import USUAL_LEVEL
from torchlogit.results.metrics.inputs import chosen
from torchlogit.runtime.devices import own_modes

_ROUNDING, _REDUNDANT = 1e-12, 1e-8  # shares of a column's variance that others leave unexplained
#: The keywords of `fit` that are about classes, decisions or columns, which games do not have.
_NOT_FOR_GAMES = (
    *("target", "positive", "classes", "soft", "trials", "choice", "multiclass", "base_class"),
    *("prior", "threshold", "class_weight", "unpenalized", "bounds", "l1_groups", "max_features"),
    *("profile", "posterior"),
    *("init", "config", "inference"),
)


@overload
def ratings(
    first: Vector,
    second: Vector,
    outcome: Vector,
    x: object = None,
    *,
    effects: Literal[False] = False,
    **keywords: Unpack[FitKeywords],
) -> pl.DataFrame: ...


@overload
def ratings(
    first: Vector,
    second: Vector,
    outcome: Vector,
    x: object = None,
    *,
    effects: Literal[True],
    **keywords: Unpack[FitKeywords],
) -> tuple[pl.DataFrame, pl.DataFrame]: ...


def ratings(
    first: Vector,
    second: Vector,
    outcome: Vector,
    x: object = None,
    *,
    effects: bool = False,
    **keywords: Unpack[FitKeywords],
) -> pl.DataFrame | tuple[pl.DataFrame, pl.DataFrame]:
    """Rate items from games between two of them, best first, in log-odds with a mean of zero.

    `outcome` is 1 if `first` won, 0 if it lost and 0.5 for a tie. `x` holds numbers that also move
    the first item's odds, and `intercept=True` fits an advantage for coming first. With `effects`,
    a second frame has their coefficients. The other keywords are `fit`'s. There is no penalty by
    default, unless some rating would then be infinite.
    """
    sides = {"first": first, "second": second}
    if not all(isinstance(each, Sized) and not isinstance(each, str) for each in sides.values()):
        raise DataError("first and second must each have an item for every game.")
    with own_modes():
        options = _options(keywords)
        found = _rate(Games.read(sides, [*sides], outcome, x, options), options)
    return found if effects else found[0]


def rate_table(
    data: str, roles: Sequence[str], covariates: list[str], keywords: Mapping[str, object]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the ratings and effects of a file. `roles` names its two items and its outcome."""
    with own_modes():
        options = Options.of(_options(keywords).values() | {"target": roles[2]})
        return _rate(Games.read(data, roles[:2], None, covariates or None, options), options)


def _options(keywords: Mapping[str, object]) -> Options:
    if refused := [name for name in _NOT_FOR_GAMES if name in keywords]:
        raise ConfigError(f"ratings does not take {refused[0]}.")
    return Options.of({"intercept": False, **keywords})


def _rate(games: Games, options: Options) -> tuple[pl.DataFrame, pl.DataFrame]:
    items = len(games.items)
    if items < 2:
        raise DataError("Ratings need games between two different items.")
    are_counts = "sample_weight" not in games.beside or options.survey is False
    splits = options.searches or options.validation is not None or options.needs_trainer
    if are_counts and games.beside.keys() <= {"sample_weight"} and not (games.names or splits):
        games = games.pooled() if options.intercept else games.pooled().unordered().pooled()
    played = games.played(weighted=are_counts)
    independent = are_counts and games.beside.keys().isdisjoint(UNIT_ROLES)
    model = _fitted(games, options, are_counts=are_counts, independent=independent)
    values = _coefficients(games, model)
    values[:items] -= values[:items].mean()
    reach = _reach(games, model, options, independent=independent)
    table = pl.DataFrame({"coef": values, "low": values - reach, "high": values + reach})
    rated, effects = table.fill_nan(None)[:items], table.fill_nan(None)[items:]
    rated = rated.rename({"coef": "rating"}).with_columns(games=played)
    rated.insert_column(0, pl.Series("item", games.items, strict=False))
    effects.insert_column(0, pl.Series("term", _effect_names(games, model.intercept), pl.String))
    return rated.sort("rating", descending=True, maintain_order=True), effects


def _fitted(games: Games, options: Options, *, are_counts: bool, independent: bool) -> Classifier:
    """With no penalty, the first item has no column, and the others are measured against it."""
    x, items, decay = games.matrix(), len(games.items), _weight_decay(games, options)
    free = decay == 0 and not options.l1
    _require_estimable(games, free=free, intercept=options.intercept)
    changes: dict[str, object] = dict.fromkeys(each.name for each in fields(DataOptions))
    changes |= games.beside | {"classes": [0, 1], "weight_decay": decay}
    changes["inference"] = free and not (independent or options.needs_trainer)
    if "sample_weight" in games.beside:
        changes["survey"] = False if are_counts else options.survey
    if games.names and not free:  # which have units of their own, so only the ratings are shrunk
        changes["unpenalized"] = range(items, x.shape[1])
    options = Options.of(options.values() | changes)
    try:
        return fit_labelled(
            load_training(x[:, 1:] if free else x, games.outcomes, options), options
        )
    except SeparationError:
        raise SeparationError(
            f"{listing(_effect_names(games, options.intercept))} can predict some games perfectly, "
            "so there is no finite estimate. Leave out any that gives the outcome away."
        ) from None


def _effect_names(games: Games, intercept: bool) -> list[str]:
    return [*games.names, *["first"] * intercept]


def _require_estimable(games: Games, *, free: bool, intercept: bool) -> None:
    """Refuse an effect that the games cannot tell from the ratings, or from another effect."""
    if intercept and not (games.outcomes.any() and (games.outcomes < 1).any()):
        raise DataError("The same side won every game, so coming first has no finite advantage.")
    names, items = _effect_names(games, intercept), len(games.items)
    if not names or _is_too_large(games):
        return
    hessian = _hessian(games, np.zeros(items + len(names)), decay=float(not free))
    sizes = hessian.diagonal().copy()
    hessian[range(len(sizes)), range(len(sizes))] += _ROUNDING * sizes + (sizes == 0)
    left = np.linalg.cholesky(hessian).diagonal()[items:] ** 2  # after the columns before each
    if lost := chosen(
        names, torch.from_numpy((left < _REDUNDANT * sizes[items:]) | (sizes[items:] == 0))
    ):
        raise DataError(
            f"{listing(lost)} follows from who played, or from another covariate, so it cannot be "
            "told from the ratings. Leave it out."
        )


def _weight_decay(games: Games, options: Options) -> float | str | list[float] | None:
    """Return the one to fit with, and name the items that the games cannot place."""
    asked = options.weight_decay
    is_penalised = bool(asked or options.l1)
    extreme = games.apart(by_wins=True)
    if extreme and (apart := games.apart(by_wins=False)):
        message = f"{listing(apart)} never met the rest, even through others."
        if not is_penalised:
            raise DataError(f"{message} Rate each group by itself, or set a weight_decay.")
        warn(
            InferenceWarning,
            f"{message} Their ratings compare only with each other's.",
        )
    if is_penalised or options.firth:
        return asked or 0.0
    if extreme:
        cause = f"{listing(extreme)} never won or never lost against the rest"
    elif _is_too_large(games):
        cause = f"There are over {limits.UNPENALISED_COEFFICIENTS:,} items"
    else:
        return 0.0
    if asked == 0:
        raise DataError(f"{cause}, so a penalty is needed. Leave weight_decay unset.")
    warn(
        InferenceWarning,
        f"{cause}, so all ratings are shrunk by a standard normal prior.",
    )
    return None


def _is_too_large(games: Games) -> bool:
    return len(games.items) + len(games.names) > limits.UNPENALISED_COEFFICIENTS


def _coefficients(games: Games, model: Classifier) -> np.ndarray:
    """Return those of every item, then of the covariates, then any intercept."""
    reference = np.zeros(len(games.items) + len(games.names) - model.encoder.width)
    return np.concatenate([reference, model.weight[0], model.bias[: int(model.intercept)]])


def _reach(games: Games, model: Classifier, options: Options, *, independent: bool) -> np.ndarray:
    """Return how far each of `_coefficients`' intervals reaches, once the ratings are centred."""
    items, size = len(games.items), len(_coefficients(games, model))
    is_smooth_optimum = not (options.l1 or options.minibatch or options.patience)
    is_smooth_optimum = is_smooth_optimum and options.validation is None  # and is of every game
    if model.covariances:  # which has any intercept first, and lacks the reference item
        covariance = np.roll(model.covariance.numpy(), -int(model.intercept), (0, 1))
        covariance, reach = np.pad(covariance, (1, 0)), Analysis.of(model, None).reach
    elif independent and is_smooth_optimum and not _is_too_large(games):
        covariance = np.linalg.inv(_hessian(games, _coefficients(games, model), model.weight_decay))
        reach = NormalDist().inv_cdf((1 + USUAL_LEVEL) / 2)
    else:
        cause = "There are too many items." if _is_too_large(games) else model.caveat
        warn(InferenceWarning, f"The ratings have no intervals. {cause}")
        return np.full(size, np.nan)
    variances, among = covariance.diagonal().copy(), covariance[:items, :items]
    variances[:items] += among.mean() - 2 * among.mean(1)
    return reach * np.sqrt(variances.clip(min=0))


def _hessian(games: Games, coefficients: np.ndarray, decay: float) -> np.ndarray:
    """Return that of the summed and penalised loss, by a sparse product: a game has few entries."""
    x, items = games.matrix(), len(games.items)
    if len(coefficients) > x.shape[1]:  # the last is an intercept
        x = sparse.hstack([x, np.ones((x.shape[0], 1))], "csr")
    logits = x @ coefficients + games.beside.get("offset", 0)
    weights = games.beside.get("sample_weight", np.ones(len(logits)))
    curvature = weights * special.expit(logits) * special.expit(-logits)
    hessian = (x.T @ (x * curvature[:, None])).toarray()
    hessian[range(items), range(items)] += decay * weights.sum()
    # A rise of every rating changes no game, so it gets a curvature that centring takes out again.
    hessian[:items, :items] += hessian[:items, :items].trace() / items**2
    return hessian
