"""Soft labels, counts and unlabelled cells, against the hard rows that they stand for."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from pytest import approx
from sklearn import metrics as sk
from support import problem
from torch.nn import functional as F

import torchlogit
from torchlogit import ConfigError, DataError, metrics, plots
from torchlogit.core.families import family_of
from torchlogit.errors import MetricWarning
from torchlogit.results.classifier.thresholds import chosen_rule, fixed_rule
from torchlogit.results.metrics import ranking
from torchlogit.results.metrics.evaluation import Scored, metric_names
from torchlogit.tools.cli import display
from torchlogit.tools.report.page import render

BINARY, SOFTMAX, MULTILABEL = family_of(2), family_of(7), family_of(3, "multilabel")
EXCLUSIVE = [BINARY, SOFTMAX, family_of(3, "ovr"), family_of(3, [[0, 1], 2])]
GOALS = ["f1", {"min_precision": 0.7}, {"min_recall": 0.8}, {"cost_fp": 1, "cost_fn": 1}]


def scored_as(family, *rows):
    return Scored(fixed_rule(family, 0.5), list(range(family.classes)), *rows)


def counts_and_their_rows(family, rows=80):
    """Trials grouped by row, and the same trials with a row each. Many logits are tied."""
    random = np.random.default_rng(0)
    logits = torch.from_numpy(random.integers(-3, 4, (rows, family.outputs)) / 2)
    trials = random.integers(1, 50, rows)
    counts = random.multinomial(trials, family.probabilities(logits).numpy())
    shares = torch.from_numpy(counts / trials[:, None])
    targets = shares[:, 1] if family.has_positive else shares
    row, label = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), family.classes)
    grouped = scored_as(family, logits, targets, torch.from_numpy(trials).double())
    return grouped, scored_as(family, logits[row], torch.from_numpy(label))


def partly_labelled(weighted=True, rows=200):
    random = np.random.default_rng(0)
    logits = random.normal(size=(rows, 3))
    targets = (logits + random.logistic(size=logits.shape) > 0).astype(float)
    targets[random.random(logits.shape) < [0.1, 0.3, 0.6]] = np.nan
    targets[0] = np.nan
    weights = torch.from_numpy(random.uniform(0.5, 2, rows)) if weighted else None
    return scored_as(MULTILABEL, torch.from_numpy(logits), torch.from_numpy(targets), weights)


def threshold_for(goal, scored):
    given = (scored.classes, scored.logits, scored.targets, scored.weights)
    return chosen_rule(scored.family, goal, *given).thresholds


@pytest.mark.parametrize("family", EXCLUSIVE, ids=lambda family: family.name)
def test_counts_give_the_results_of_a_row_for_each_trial(family):
    grouped, expanded = counts_and_their_rows(family)
    results = grouped.results()
    assert results["rows"] == 80
    assert results["confusion_matrix"] == expanded.results()["confusion_matrix"]
    assert grouped.numbers() == approx(expanded.numbers(), abs=1e-12)
    for name, values in expanded.per_class.items():
        assert grouped.per_class[name].tolist() == approx(values.tolist(), abs=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_soft_label_is_a_weighted_row_in_each_class_to_scikit_learn(weighted):
    random = np.random.default_rng(0)
    logits, soft = random.normal(size=(100, 1)), random.random(100)
    weights = random.random(100) if weighted else np.ones(100)
    rows = [logits, soft, weights] if weighted else [logits, soft]
    scored = scored_as(BINARY, *map(torch.from_numpy, rows))
    y, p = np.repeat([0, 1], 100), np.tile(scored.probabilities, 2)
    given = {"sample_weight": np.concatenate([(1 - soft) * weights, soft * weights])}
    expected = {
        "log_loss": sk.log_loss(y, p, **given),
        "brier": sk.brier_score_loss(y, p, **given),
        "auroc": sk.roc_auc_score(y, p, **given),
        "average_precision": sk.average_precision_score(y, p, **given),
        "f1": sk.f1_score(y, p > 0.5, **given),
        "mcc": sk.matthews_corrcoef(y, p > 0.5, **given),
    }
    assert {name: scored.metric(name) for name in expected} == approx(expected)


@pytest.mark.parametrize("weighted", [False, True])
def test_unlabelled_cells_are_left_out_of_each_label_and_of_pooled_metrics(weighted):
    scored = partly_labelled(weighted)
    y, p = scored.targets.numpy(), scored.probabilities.numpy()
    known = ~np.isnan(y)
    weights = np.broadcast_to(scored.weights[:, None] if weighted else 1.0, y.shape)
    for label in range(3):
        cells = (known[:, label], label)
        given = {"sample_weight": weights[cells]}
        expected = {
            "f1": sk.f1_score(y[cells], p[cells] > 0.5, **given),
            "auroc": sk.roc_auc_score(y[cells], p[cells], **given),
            "average_precision": sk.average_precision_score(y[cells], p[cells], **given),
            "prediction_bias": np.average(p[cells] - y[cells], weights=weights[cells]),
        }
        assert {name: scored.per_class[name][label].item() for name in expected} == approx(expected)
    given, some = {"sample_weight": weights[known]}, known.any(1)
    all_right = (((p > 0.5) == y) | ~known).all(1)
    pooled = {
        "log_loss": sk.log_loss(y[known], p[known], **given),
        "brier": sk.brier_score_loss(y[known], p[known], **given),
        "accuracy": sk.accuracy_score(y[known], p[known] > 0.5, **given),
        "micro_f1": sk.f1_score(y[known], p[known] > 0.5, **given),
        "calibration_error": metrics.calibration_error(p[known], y[known], **given),
        "exact_match": np.average(all_right[some], weights=weights[some, 0]),
    }
    assert {name: scored.metric(name) for name in pooled} == approx(pooled)

    given = {"sample_weight": scored.weights}
    assert metrics.log_loss(scored.logits, y, **given) == approx(pooled["log_loss"])
    assert metrics.accuracy(p > 0.5, y, **given) == approx(pooled["accuracy"])
    assert metrics.f1(p > 0.5, y, average="micro", **given) == approx(pooled["micro_f1"])
    area = sk.roc_auc_score(y[known], p[known], sample_weight=weights[known])
    assert metrics.auroc(p, y, average="micro", **given) == approx(area)


def test_a_label_that_no_row_has_leaves_the_other_labels_metrics():
    scored = partly_labelled()
    scored.targets[:, 0] = math.nan
    rest = (scored.logits[:, 1:], scored.targets[:, 1:], scored.weights)
    with pytest.warns(MetricWarning, match="undefined for class 0"):
        results = scored.results()
    expected = scored_as(family_of(2, "multilabel"), *rest).numbers()
    assert {name: results[name] for name in expected} == approx(expected)


def test_exact_match_of_fractional_labels_is_the_chance_that_all_are_right():
    logits, targets = torch.tensor([[1.0, -1, 1]]), torch.tensor([[0.9, 0.2, math.nan]])
    assert scored_as(MULTILABEL, logits, targets).metric("exact_match") == approx(0.9 * 0.8)


@pytest.mark.parametrize("goal", GOALS, ids=str)
def test_thresholds_are_those_of_the_rows_that_the_labels_stand_for(goal):
    grouped, expanded = counts_and_their_rows(BINARY, rows=6)  # few rows, but many positives
    assert threshold_for(goal, grouped) == threshold_for(goal, expanded)
    scored = partly_labelled()
    known = ~scored.targets[:, 2].isnan()
    alone = (scored.logits[known, 2:], scored.targets[known, 2].long(), scored.weights[known])
    assert threshold_for(goal, scored)[2:] == approx(threshold_for(goal, scored_as(BINARY, *alone)))


@pytest.mark.parametrize("family", [BINARY, family_of(3)], ids=["binary", "softmax"])
def test_intervals_of_counts_have_the_width_of_that_many_trials(family):
    grouped, expanded = counts_and_their_rows(family, rows=4)
    accuracy, (low, high) = grouped.metric("accuracy"), grouped.intervals(0.95)["accuracy"]
    error = math.sqrt(accuracy * (1 - accuracy) / len(expanded.logits))
    assert low < accuracy < high
    assert high - low == approx(2 * 1.96 * error, rel=0.2)


@pytest.mark.parametrize("weight", [None, 4])
def test_intervals_of_soft_labels_vary_only_as_the_rows_do(weight):
    soft = torch.from_numpy(np.random.default_rng(0).uniform(0.6, 0.8, 100))
    weights = weight and torch.full((100,), weight).double()
    scored = scored_as(BINARY, torch.ones(100, 1), soft, weights)
    low, high = scored.intervals(0.95)["accuracy"]
    error = soft.std().item() / math.sqrt(100 * (weight or 1))
    assert high - low == approx(2 * 1.96 * error, rel=0.2)


def test_one_metric_computes_only_what_it_needs(monkeypatch):
    scored = counts_and_their_rows(SOFTMAX)[0]
    monkeypatch.delattr(ranking, "Sorted")
    scored.metric("log_loss")
    assert "confusion" not in vars(scored)
    scored.metric("f1")
    assert "probabilities" not in vars(scored)
    with pytest.raises(ConfigError, match='no metric "exact_match"'):
        scored.metric("exact_match")


def test_metric_names_depend_on_the_structure():
    common = set(metric_names(BINARY))
    assert set(metric_names(family_of(5))) == common
    assert set(metric_names(family_of(6))) - common == {"top_5_accuracy"}
    assert set(metric_names(family_of(6, "multilabel"))) - common == {"exact_match", "micro_f1"}


def test_log_loss_of_fractions_equals_torchs_losses():
    random = torch.Generator().manual_seed(0)
    logits, soft = torch.rand(2, 50, 3, generator=random).double()
    logits, shares = 80 * logits - 40, soft / soft.sum(1, keepdim=True)
    bce = F.binary_cross_entropy_with_logits
    assert metrics.log_loss(logits[:, 0], soft[:, 0]) == approx(bce(logits[:, 0], soft[:, 0]))
    assert metrics.log_loss(logits, shares, soft=False) == approx(bce(logits, shares))
    assert metrics.log_loss(logits, shares, soft=True) == approx(F.cross_entropy(logits, shares))
    assert metrics.log_loss([0.0, 0.0], [0.3, 0.6]) == approx(math.log(2))
    assert metrics.log_loss([[0, 0, -math.inf]], [[0.5, 0.5, 0]], soft=True) == approx(math.log(2))


@pytest.mark.parametrize("family", [BINARY, SOFTMAX], ids=["binary", "softmax"])
@pytest.mark.parametrize(
    "name",
    [
        "brier",
        "prediction_bias",
        "calibration_error",
        "bias_by_bucket",
        "auroc",
        "average_precision",
        "top_k_accuracy",
    ],
)
def test_functions_of_fractions_equal_those_of_the_expanded_rows(name, family):
    grouped, expanded = counts_and_their_rows(family)
    function, given = getattr(metrics, name), {"k": 1} if name == "top_k_accuracy" else {}
    expected = function(family.probabilities(expanded.logits), expanded.targets, **given)
    given |= {"sample_weight": grouped.weights, "soft": family is SOFTMAX}
    found = function(family.probabilities(grouped.logits), grouped.targets, **given)
    assert np.asarray(found) == approx(np.asarray(expected))


@pytest.mark.parametrize("metric", [metrics.log_loss, metrics.brier, metrics.auroc])
@pytest.mark.parametrize("labels", [[0, 1], [1, 1], [0.0, 1.0], [False, True]])
def test_swapped_arguments_are_caught_unless_soft_is_given(metric, labels):
    with pytest.raises(DataError, match="The order is"):
        metric(labels, [0.2, 0.9])
    assert math.isfinite(metric(labels, [0.2, 0.9], soft=True))


@pytest.mark.parametrize(
    ("metric", "predicted", "actual", "given", "message"),
    [
        (metrics.f1, [0, 1], [0.3, 1], {}, "needs hard labels; Classifier.evaluate"),
        (metrics.accuracy, [[0, 1]], [[0.3, 1]], {}, "needs hard labels; Classifier.evaluate"),
        (metrics.brier, [1.0, 1.0], [0.2, 0.9], {}, "The order is"),
        (metrics.brier, [0.2, 0.9], [0.3, 1.5], {}, "or a probability between, not 1.5"),
        (metrics.log_loss, [[1.0, 2, 3]], [0.5], {}, "index from 0 to 2"),
        (metrics.log_loss, [[1.0, 2]], [[0.5, 0.7]], {"soft": True}, "sum to 1.2, not 1"),
        (metrics.log_loss, [[1.0, 2]], [[1, math.nan]], {"soft": True}, "row 0 .*not missing"),
    ],
)
def test_fractions_that_mean_nothing_are_refused(metric, predicted, actual, given, message):
    with pytest.raises(DataError, match=message):
        metric(predicted, actual, **given)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "plot",
    [
        plots.confusion,
        plots.roc,
        plots.precision_recall,
        plots.calibration,
        plots.score_distributions,
    ],
)
def test_plots_of_counts_draw_what_the_expanded_rows_do(plot, classes):
    fitted = torchlogit.fit(*problem(classes=classes))

    def drawn(scored):
        ax = plot(fitted, scored, ax=Figure().subplots())
        parts = [line.get_xydata() for line in ax.lines]
        parts += [patch.get_data().values for patch in ax.patches]
        parts += [image.get_array().data for image in ax.images]
        return np.concatenate([part.ravel() for part in parts])

    grouped, expanded = counts_and_their_rows(fitted.family, rows=12)
    assert drawn(grouped) == approx(drawn(expanded))


def test_a_soft_row_under_a_boundary_mixes_the_colours_of_its_classes():
    x, y = problem(width=2)
    fitted = torchlogit.fit(x, y)

    def colour(share):
        data = replace(fitted.labelled(x, y), targets=np.full(len(y), share))
        ax = plots.decision_boundary(fitted, data, ax=Figure().subplots())
        return ax.collections[0].get_facecolor()[0]

    assert colour(0.25) == approx(0.75 * colour(0) + 0.25 * colour(1))


def test_the_report_and_the_terminal_say_how_they_count_such_labels(capsys):
    x = problem(200)[0]
    y = (x[:, :3] > 0).astype(int)
    fitted = torchlogit.fit(x, y)
    scored = partly_labelled()
    scored.targets[:, 0] = math.nan
    scored.targets[1, 1] = 0.5
    with pytest.warns(MetricWarning):
        results = scored.results()
    page = render(fitted, fitted.labelled(x, y), scored, results)
    display.results(results, scored)
    for text in (page, capsys.readouterr().out):
        assert f"leave out {scored.targets.isnan().sum()} cells with no label" in text
        assert "counts as that share of a row" in text
    assert "No row has a label for 0" in page and "never predicts" not in page


def test_the_bias_alarm_judges_counts_by_their_trials():
    x, y = problem(20)
    fitted = torchlogit.fit(x, y)

    def page(trials):
        scored = scored_as(BINARY, torch.zeros(20, 1), torch.full((20,), 0.625), trials)
        return render(fitted, fitted.labelled(x, y), scored, scored.results())

    assert "Large prediction bias" in page(torch.full((20,), 800.0))
    assert "Large prediction bias" not in page(None)
