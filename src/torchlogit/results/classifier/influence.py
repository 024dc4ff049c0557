"""`influence`: a model's objective is built again from its training rows, and each is left out."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import torch
from torch import Tensor

from torchlogit.core.objective.coordinates import with_bias
from torchlogit.core.objective.penalty import Strengths
from torchlogit.core.objective.problem import Problem
from torchlogit.data.features.table_encoder import TableEncoder
from torchlogit.data.labels import gaps
from torchlogit.data.labels.encoding import rows_of
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.problems import problem_of
from torchlogit.data.sources.table import Table
from torchlogit.errors import ConfigError, DataError, muted
from torchlogit.options.groups import Options
from torchlogit.results.classifier.class_shares import prior_shift
from torchlogit.results.inference.curvature import Curvature
from torchlogit.results.inference.influence import LeftOut, left_out
from torchlogit.results.metrics.outcomes import Outcomes
from torchlogit.runtime.devices import computing, resolve_device

if TYPE_CHECKING:
    from torchlogit.results.classifier.classifier import Classifier

_NEAR_OPTIMUM = 1e-4  # relatively: a hundred times the usual tolerance, as the estimate is rough


def influence_of(
    model: "Classifier", data: LabelledData, on: LabelledData | None, device: str
) -> pl.DataFrame:
    settings = model.settings
    if (
        model.family.ordered
        or model.family.in_sets
        or model.label_penalties
        or (model.l1 and settings.get("l1_groups"))
    ):
        raise ConfigError(
            "influence is not computed for ordinal or choice models, the group lasso, or labels "
            "that each chose their own penalty."
        )
    data = _as_trained(model, data)
    place = resolve_device(
        device,
        data.source.device if not isinstance(data.source, Table) else torch.device("cpu"),
        data.work,
    )
    with computing(place, data.work):
        problem, curvature = _at_optimum(model, data, place)
        other, by_bias = (None, None) if on is None else _gradient(model, on, problem)
        if other is not None:
            other = other[:, problem.coordinates.places(curvature.columns)]
        rows = LeftOut(*(each.cpu() for each in left_out(curvature, other)))
    rows = LeftOut(*(each[rows.weights > 0] for each in rows))
    targets = torch.from_numpy(data.targets[np.asarray(rows.ids)])
    columns = {
        "row": rows.ids,
        "residual": _deviance_residuals(model, targets, rows),
        "leverage": rows.leverage,
        "cook": rows.distance / rows.leverage.sum(),
        "loo_loss": rows.left_out_loss,
    }
    if by_bias is not None:
        columns["effect"] = rows.effect + _through_prior(model, targets, rows, by_bias.cpu())
    return pl.DataFrame({name: values.numpy() for name, values in columns.items()})


def _as_trained(model: "Classifier", data: LabelledData) -> LabelledData:
    """Leave out the incomplete rows if the fit did, and scale the weights as it did."""
    if isinstance(data.source, Table) and isinstance(model.encoder, TableEncoder):
        table, data = data.source, replace(data, fields=model.encoder.fields)
        with muted():
            data = gaps.handled(data, table, "drop" if model.data_spec.blank_shares else "mean")
    return data.rescaled(firth=bool(model.settings.get("firth")))


def _at_optimum(
    model: "Classifier", data: LabelledData, device: torch.device
) -> tuple[Problem, Curvature]:
    """A file from before `settings` were kept does not say if its columns were standardised."""
    known = {"intercept": model.intercept, "unpenalized": model.unpenalized or None}
    kept = {name: model.settings.get(name) for name in ("label_smoothing", "firth", "bounds")}
    bias = model.bias - prior_shift(model.family, model.prior, data)
    for standardize in [model.settings["standardize"]] if model.settings else [True, False]:
        options = Options.of(known | kept | {"standardize": standardize})
        with muted():
            problem = problem_of(data, model.encoder, model.family, options, device)
        if model.settings.get("max_features") or not model.l1:  # a weight of zero was held there
            unused = problem.occupied.select(~model.weight.any(0).to(device))
            problem = problem.holding(unused.nonzero()[:, 0])
        problem = problem.standardised()
        objective = problem.objective(Strengths(model.weight_decay, model.l1))
        theta = objective.penalty.snapped(problem.theta(model.weight.to(device), bias.to(device)))
        curvature = Curvature.of(objective, theta)
        point = curvature.objective.evaluate(curvature.theta)
        violation = curvature.objective.penalty.violation(curvature.theta, point.gradient)
        if (violation * curvature.solve(violation)).sum() / 2 <= _NEAR_OPTIMUM * point.scale:
            return problem, curvature
    raise DataError(
        f"This model is not the optimum of {data.name}. influence needs just the rows that "
        "trained it, with their weights and offsets, and none that validation held out. The fit "
        "must have run to its end, without minibatches."
    )


def _gradient(model: "Classifier", on: LabelledData, problem: Problem) -> tuple[Tensor, Tensor]:
    """Return that of the mean log loss of some rows, by the problem's theta and by the bias."""
    device = problem.rows.device
    rows = rows_of(on, model.encoder, device, scoring=True)
    weight, bias = model.encoder.extend(model.weight).to(device), model.bias.to(device)
    total = rows.zeros(len(weight), weight.shape[1] + 1)
    for chunk in rows:
        residual = model.family.derivatives(chunk.logits(weight, bias), chunk.targets).residual
        residual = chunk.weighted(residual) / rows.total
        total += with_bias(chunk.x.transposed_times(residual), residual.sum(0))
    by_weight, by_bias = problem.occupied.select(model.encoder.fold(total[:, :-1])), total[:, -1]
    by_weight = by_weight - by_bias[:, None] * problem.coordinates.shift
    return problem.coordinates.gradient(by_weight, by_bias), by_bias


def _through_prior(
    model: "Classifier", targets: Tensor, rows: LeftOut, by_bias: Tensor
) -> Tensor | float:
    """Without a row its class is rarer, so a prior raises that class's logit further."""
    if not model.prior:
        return 0.0
    amounts = Outcomes.of(model.family, targets, rows.weights).class_amounts()
    rises = -(-amounts / amounts.sum(0)).log1p()
    return (rises.diff() if model.family.has_positive else rises) @ by_bias


def _deviance_residuals(model: "Classifier", targets: Tensor, rows: LeftOut) -> Tensor:
    """Only a model of one output gives them a sign."""
    no, yes = Outcomes.of(model.family, targets, None).amounts()
    shares = torch.column_stack([no, yes] if model.family.thresholded else [yes])
    sizes = (2 * rows.weights * (rows.loss + shares.xlogy(shares).sum(1))).relu().sqrt()
    return sizes * -rows.residual.sign() if len(model.weight) == 1 else sizes
