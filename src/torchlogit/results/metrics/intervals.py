"""Intervals for the metrics of scored rows. None has a width of zero."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from torchlogit.core.families import EVEN, family_of
from torchlogit.results.metrics.bootstrap import Bootstrap, unseen_share
from torchlogit.results.metrics.rule import Rule
from torchlogit.results.metrics.sets import Standing

if TYPE_CHECKING:
    from torchlogit.results.metrics.evaluation import Scored

_ROUNDING = 1e-12  # an interval that is no wider has no width


def intervals_of(
    scored: "Scored", level: float, names: list[str], most_rows: int | None
) -> dict[str, list[float]]:
    """Return percentile intervals. One that the rows say nothing of is NaN."""
    bootstrap = Bootstrap(scored.outcomes, scored.sampling, most_rows)
    bootstrap.warn_of_doubts()
    if bootstrap.units == 1 and not bootstrap.counts:
        return {name: [math.nan, math.nan] for name in names}
    samples = []
    for rows, drawn in bootstrap.resamples():
        again = replace(scored.take(rows), targets=drawn.actual, weights=drawn.weights)
        samples.append([again.value_of(name) for name in names])
    table = torch.tensor(samples, dtype=torch.float64, device="cpu")
    bounds = table.nanquantile(table.new_tensor([1 - level, 1 + level]) / 2, dim=0)
    if bootstrap.drawn < bootstrap.units:  # a smaller sample spreads further
        values = table.new_tensor([scored.metric(name) for name in names])
        narrowing = (bootstrap.drawn / bootstrap.units) ** 0.5
        bounds = values + (bounds - table.nanmedian(0).values) * narrowing
    found = dict(zip(names, bounds.T.tolist(), strict=True))
    if unanimous := [name for name, (low, high) in found.items() if high - low <= _ROUNDING]:
        found |= _for_unanimous(scored, bootstrap, level, unanimous)
    return found


def _for_unanimous(
    scored: "Scored", bootstrap: Bootstrap, level: float, names: list[str]
) -> dict[str, list[float]]:
    """Where every resample agrees, let as many rows go the other way as chance could hide."""
    counted = scored if bootstrap.counts else replace(scored, weights=None)
    trials = _trials_of_rates(counted)
    sizes = counted.confusion.counts.sum(-1).tolist() if scored.family.exclusive else None
    observations = sizes or [len(scored.logits)] * len(scored.classes)
    shares = [unseen_share(bootstrap.independent(each), level) for each in observations]
    extremes = [_with_extremes(scored, shares, sign) for sign in (-1, 1)]
    found = {}
    for name in names:
        value = scored.metric(name)
        if name in trials and value in (0, 1):
            rate = abs(value - unseen_share(bootstrap.independent(trials[name]), level))
            values = [value, 2 * rate / (1 + rate) if name == "f1" else rate]
        else:
            values = [value, *(each.value_of(name) for each in extremes)]
        has_width = max(values) - min(values) > _ROUNDING
        found[name] = [min(values), max(values)] if has_width else [math.nan, math.nan]
    return found


def _trials_of_rates(counted: "Scored") -> dict[str, float]:
    """Return how many observations stand behind each metric that is a plain share of some.

    F1 rises with such a share, that of the true positives among all but the true negatives.
    """
    if not counted.family.exclusive:
        return {}
    trials = {"accuracy": float(counted.confusion.counts.sum())}
    if counted.family.has_positive:
        tp, fp, fn, tn = (float(cell[1]) for cell in counted.confusion.cells)
        trials["event_rate"] = trials["accuracy"]
        trials |= {"precision": tp + fp, "recall": tp + fn, "fpr": fp + tn, "f1": tp + fp + fn}
    return trials


def _with_extremes(scored: "Scored", shares: list[float], sign: int) -> "Scored":
    """Give a share of each class the best scores of all, or with a `sign` of -1 the worst."""
    rule, outcomes = scored.rule, scored.outcomes
    family = rule.family if rule.family.thresholded else family_of(rule.family.classes)
    logits = scored.class_logits.view(len(outcomes), -1)
    yes = outcomes.cells().double().nan_to_num(0).view_as(logits)
    extreme = sign * (2 * yes - 1) * (logits.nan_to_num(0, 0, 0).abs().max() + 1)
    moved = logits.new_tensor(shares[0])
    if family.exclusive:
        moved = replace(outcomes, weights=None).class_amounts() @ logits.new_tensor(shares)
    weights = logits.new_ones(len(logits)) if scored.weights is None else scored.weights
    plain = Rule(family, [EVEN] * len(rule.thresholds))
    standing = scored.standing
    if standing is not None:
        first = (extreme[:, 0] > 0).double()
        standing = Standing(
            *map(torch.cat, zip(standing, (first, first, standing.chance), strict=True))
        )
    return replace(
        scored,
        standing=standing,
        rule=replace(rule, family=family),
        logits=torch.cat([logits, extreme]),
        targets=torch.cat([scored.targets, scored.targets]),
        weights=torch.cat([weights * (1 - moved), weights * moved]),
        decided=torch.cat([scored.decisions(), plain.decide(extreme)]),
    )
