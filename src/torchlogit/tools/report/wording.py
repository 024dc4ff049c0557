"""What the report and the terminal say about a set of results."""

import math
from typing import Any

from torchlogit.errors import count, quote
from torchlogit.results.metrics.confusion import amount
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.results.metrics.ranking import gains_of

NAMES = {
    "event_rate": "Event rate",
    "expected_cost": "Cost for each row",
    "baseline_cost": "  with no model",
    "accuracy": "Accuracy",
    "baseline_accuracy": "  always the majority",
    "balanced_accuracy": "Balanced accuracy",
    "top_5_accuracy": "Top-5 accuracy",
    "mean_reciprocal_rank": "Mean reciprocal rank",
    "mean_rank_error": "Mean error in ranks",
    "quadratic_kappa": "Quadratic kappa",
    "exact_match": "All labels right",
    "precision": "Precision",
    "recall": "Recall",
    "fpr": "False positive rate",
    "f1": "F1",
    "micro_f1": "F1, micro",
    "mcc": "MCC",
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "log_loss": "Log loss",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
    "prediction_bias": "Prediction bias",
}
_ROWS = {
    "holdout": "held-out row",
    "test": "test row",
    "training": "training row",
    "cross-validation": "cross-validated row",
}
_MOST_RANKED = 10  # classes; with more, a mean AUROC is nearly 1 and says little
_WORST_CONFUSIONS = 10  # a list that can be read at a glance


def number(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:z.4f}"


def headline(results: dict[str, Any]) -> str:
    noun = _ROWS.get(results.get("scored_on", ""), "row")
    text = f"Scored on {count(results['rows'], noun)}"
    if "total_weight" in results:
        text += f", of total weight {results['total_weight']:,.6g}"
    if "folds" in results:
        text += f", in {len(results['folds'])} folds"
    if "split_by" in results:
        order = "each later than its training rows" if "folds" in results else "the latest"
        text += f", {order} by {quote(results['split_by'])}"
        text += f", from {results['scored_from']} to {results['scored_to']}"
    if "prior" in results:
        text += ", weighted to the prior's shares of the classes"
    if "sets" in results:
        return (
            f"{text}. They make {count(results['sets'], 'set')}. Accuracy is the share of those in "
            "which the chosen row scores highest, and log loss is for each set."
        )
    if "positive" in results:
        positive = quote(results["positive"])
        threshold = f"{results['threshold']:.4g}"
        text += f". The positive class is {positive}, above a probability of {threshold}."
        return text + _fold_thresholds(results)
    size = len(results["classes"])
    multilabel = "threshold" in results
    averaged = count(size, "label") if multilabel else f"{size:,} classes"
    return f"{text}. Precision, recall, F1 and areas are means over the {averaged}."


def _fold_thresholds(results: dict[str, Any]) -> str:
    """The rows were decided by these, and not by the threshold of the saved model."""
    thresholds = {fold["threshold"] for fold in results.get("folds", ())}
    if len(thresholds) < 2:
        return ""
    return (
        " That is the saved model's threshold. These rows were decided by their own fold's, from "
        f"{min(thresholds):.4g} to {max(thresholds):.4g}."
    )


def goal(results: dict[str, Any]) -> str | None:
    """What the threshold was chosen for, and how these rows bear that out."""
    aim = results.get("goal")
    if aim is None:
        return None
    if isinstance(aim, str):
        return f"The threshold was chosen for the best F1. Here F1 is {number(results['f1'])}."
    if "cost_fp" in aim:
        return (
            f"The threshold was chosen for the least cost, at {aim['cost_fp']:g} for a false "
            f"positive and {aim['cost_fn']:g} for a false negative. Here a row costs "
            f"{results['expected_cost']:.4g}, against {results['baseline_cost']:.4g} with no model."
        )
    ((name, bound),) = aim.items()
    direction, _, rate = name.partition("_")
    what = f"{NAMES[rate].lower()} of at {'least' if direction == 'min' else 'most'} {bound:g}"
    return f"The threshold was chosen for a {what}. Here it is {number(results[rate])}."


def main_metrics(results: dict[str, Any]) -> list[str]:
    """Those that lead a page, with the goal's own first."""
    aim = results.get("goal") or "accuracy"
    first = aim if isinstance(aim, str) else next(iter(aim)).partition("_")[2]
    first = "expected_cost" if "expected_cost" in results else first
    ranking = "auroc" if len(results["classes"]) <= _MOST_RANKED else "top_5_accuracy"
    decided = ["precision", "recall", "f1", "mean_reciprocal_rank"]
    if "quadratic_kappa" in results:  # which count a near miss as less than a far one
        decided = ["mean_rank_error", "quadratic_kappa"]
    names = dict.fromkeys([first, *decided, ranking, "log_loss"])
    return [name for name in names if name in results]


def subgroup_metrics(results: dict[str, Any]) -> list[str]:
    main = main_metrics(results)
    if "positive" not in results:
        return main
    return list(dict.fromkeys(["event_rate", *main, "fpr", "prediction_bias"]))


def subgroup_table(results: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """A group that has intervals gets a second line, with each under its value."""
    keys, counted = subgroup_metrics(results), "sets" if "sets" in results else "rows"
    rows = []
    for level, own in results["groups"].items():
        name = "(missing)" if level is None else level
        rows.append([name, f"{own[counted]:,}", *(number(own[key]) for key in keys)])
        if "intervals" in own:
            rows.append(["", "", *(interval(own["intervals"][key], 3) for key in keys)])
    return ["group", counted, *(NAMES[key] for key in keys)], rows


def interval(bounds: list[float], digits: int = 4) -> str:
    low, high = bounds
    return "" if math.isnan(low) else f"{low:z.{digits}f} to {high:z.{digits}f}"


def gains_table(scored: Scored) -> tuple[list[str], list[list[str]]]:
    lines = zip(
        *(each.tolist() for each in gains_of(scored.scores, scored.outcomes, 10)), strict=True
    )
    rows = [[f"{share:.0%}", f"{gain:.1%}", f"{lift:.2f}"] for share, gain, lift in lines]
    return ["highest scores", "share of positives", "lift"], rows


def label_notes(scored: Scored) -> list[str]:
    """How the metrics count labels that are fractional or absent."""
    if scored.outcomes.hard:
        return []
    notes = []
    if scored.targets.nan_to_num(0).frac().any():
        notes.append("A row with a fractional label counts as that share of a row in each class.")
    if blanks := int(scored.targets.isnan().sum()):
        notes.append(
            f"The metrics leave out {count(blanks, 'cell')} with no label, and "
            f'"{NAMES["exact_match"]}" is over the labelled cells of each row.'
        )
    return notes


def metric_table(results: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    heading = ["metric", "value"]
    names = NAMES | ({"baseline_accuracy": "  by chance"} if "sets" in results else {})
    rows = {key: [name, number(results[key])] for key, name in names.items() if key in results}
    if "intervals" in results:
        heading.append(f"{100 * results['interval_level']:g}% interval")
        for key, row in rows.items():
            row.append(interval(results["intervals"][key]))
    return heading, list(rows.values())


def worst_confusions(scored: Scored) -> list[list[object]]:
    mistakes = scored.confusion.counts.clone().fill_diagonal_(0).flatten()
    sizes, places = mistakes.topk(_WORST_CONFUSIONS)
    rows = []
    for size, place in zip(sizes.tolist(), places.tolist(), strict=True):
        actual, predicted = divmod(place, len(scored.classes))
        if size:
            rows.append([scored.classes[actual], scored.classes[predicted], amount(size)])
    return rows
