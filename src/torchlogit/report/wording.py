"""What the report and the terminal say about a set of results."""

import math
from typing import Any

import torch

from torchlogit.classifier.evaluation import Scored
from torchlogit.errors import count, listing, quote
from torchlogit.metrics.inputs import mean_of

NAMES = {
    "accuracy": "Accuracy",
    "baseline_accuracy": "  always the majority",
    "balanced_accuracy": "Balanced accuracy",
    "top_5_accuracy": "Top-5 accuracy",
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
_STATISTICS = {
    "log_likelihood": "Log-likelihood",
    "null_log_likelihood": "  of the intercept alone",
    "aic": "AIC",
    "bic": "BIC",
    "mcfadden_r2": "McFadden's R2",
    "lr_statistic": "Likelihood-ratio test",
    "lr_df": "  degrees of freedom",
    "lr_p": "  p",
}
_ROWS = {"holdout": "held-out row", "test": "test row", "training": "training row"}


def number(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.4f}"


def headline(results: dict[str, Any]) -> str:
    text = f"Scored on {count(results['rows'], _ROWS.get(results.get('scored_on', ''), 'row'))}"
    text += (
        f", of total weight {results['total_weight']:,.6g}." if "total_weight" in results else "."
    )
    if "positive" in results:
        positive, threshold = quote(results["positive"]), f"{results['threshold']:.4g}"
        return f"{text} The positive class is {positive}, above a probability of {threshold}."
    size = (
        count(len(results["classes"]), "label")
        if "threshold" in results
        else f"{len(results['classes']):,} classes"
    )
    return f"{text} Precision, recall, F1 and areas are means over the {size}."


def metric_table(results: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    rows = {key: [name, number(results[key])] for key, name in NAMES.items() if key in results}
    if "intervals" not in results:
        return ["metric", "value"], list(rows.values())
    ranges = [
        [*row, " to ".join(map(number, results["intervals"][key]))] for key, row in rows.items()
    ]
    return ["metric", "value", f"{100 * results['interval_level']:g}% interval"], ranges


def statistics(values: dict[str, float]) -> list[list[str]]:
    return [
        [_STATISTICS.get(key, key.capitalize()), f"{value:.6g}"] for key, value in values.items()
    ]


def worst_confusions(scored: Scored) -> list[list[Any]]:
    mistakes = scored.confusion.counts.clone().fill_diagonal_(0).flatten()
    sizes, places = mistakes.topk(10)
    pairs = (divmod(place, len(scored.classes)) for place in places.tolist())
    return [
        [scored.classes[actual], scored.classes[predicted], f"{size:,.6g}"]
        for (actual, predicted), size in zip(pairs, sizes.tolist(), strict=True)
        if size
    ]


def alarms(scored: Scored, results: dict[str, Any]) -> list[str]:
    """What a reader must know before trusting the numbers."""
    found, each = [], scored.per_class
    labels = scored.classes[-len(each["support"]) :]

    def named(mask: torch.Tensor) -> str:
        return listing((label for label, on in zip(labels, mask.tolist(), strict=True) if on), 5)

    if results.get("scored_on") == "training":
        found.append("These are the rows the model was trained on, so the metrics are optimistic.")
    p = scored.probabilities.reshape(len(scored.logits), -1)
    mean = mean_of(lambda p, _: p, (p, scored.targets, scored.weights))
    bias, rate = each["prediction_bias"], mean - each["prediction_bias"]
    chance = ((rate * (1 - rate)).maximum(mean * (1 - mean)) / len(p)).sqrt()
    matters = (0.1 * rate.minimum(1 - rate)).clamp(max=0.02)
    if (large := bias.abs() > ((3 + math.log10(len(bias))) * chance).maximum(matters)).any():
        worst = int((bias.abs() * large).argmax())
        found.append(
            f"Large prediction bias: the mean probability of {quote(labels[worst])} is "
            f"{mean[worst]:.3f}, but its rate here is {rate[worst]:.3f}. These "
            "rows may differ from the training rows."
        )
    if (never := each["precision"].isnan()).any():
        found.append(f"The model never predicts {named(never)}. Try a threshold or class_weight.")
    elif (
        results["accuracy"] <= results["baseline_accuracy"] and results.get("threshold", 0.5) == 0.5
    ):
        found.append("Accuracy is no better than always answering the majority class.")
    if results["auroc"] < 0.6:
        found.append(
            f"The model barely ranks the rows: AUROC is {results['auroc']:.2f}; chance is 0.5."
        )
    if scored.weights is None and (few := each["support"] < 10).any():
        found.append(f"Fewer than 10 of these rows are {named(few)}, so those metrics are rough.")
    return found
