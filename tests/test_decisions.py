"""Thresholds, class weights, class structures and `evaluate`."""

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import binomtest
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from support import plain_fit, problem

import torchlogit
from torchlogit import ConfigError, DataError

GOALS = [
    "f1",
    {"min_precision": 0.6},
    {"min_recall": 0.8},
    {"max_fpr": 0.3},
    {"cost_fp": 1, "cost_fn": 4},
]


def merit(goal, decided, y, weights):
    """What the goal maximises, or -inf if it is not met."""
    tn, fp, fn, tp = (weights[(y == a) & (decided == d)].sum() for a in (0, 1) for d in (0, 1))
    precision, recall = tp / max(tp + fp, 1), tp / (tp + fn)
    if goal == "f1":
        return 2 * tp / (2 * tp + fp + fn)
    if "cost_fp" in goal:
        return -(fp + 4 * fn)
    met, value = {
        "min_precision": (precision >= 0.6, recall),
        "min_recall": (recall >= 0.8, precision),
        "max_fpr": (fp / (fp + tn) <= 0.3, recall),
    }[next(iter(goal))]
    return value if met else -np.inf


@given(st.integers(0, 10**6), st.sampled_from(GOALS))
def test_a_goal_gets_the_best_point_that_any_threshold_gives(seed, goal):
    random = np.random.default_rng(seed)
    x = random.integers(-3, 4, (300, 2)).astype(float)  # few distinct scores, so many ties
    y, weights = (
        (x @ [1, 0.5] + random.logistic(size=300) > 1).astype(int),
        random.integers(1, 4, 150),
    )
    fitted = torchlogit.fit(
        x[:150], y[:150], validation=(x[150:], y[150:], weights), threshold=goal
    )
    p = fitted.predict_proba(x[150:])[:, 1].numpy().round(12)
    best = max(merit(goal, p > cut, y[150:], weights) for cut in [-1, *np.unique(p)])
    assert merit(goal, fitted.predict(x[150:]), y[150:], weights) == approx(best)


def test_without_validation_rows_the_threshold_comes_from_other_folds():
    x, y = problem(1400, 300, signal=3)  # the 400 training rows are fitted perfectly
    fitted = torchlogit.fit(x[:400], y[:400], threshold={"min_recall": 0.9})
    assert fitted.evaluate(x[400:], y[400:])["recall"] == approx(0.9, abs=0.06)
    assert fitted.choose_threshold({"min_recall": 0.9}, x[:400], y[:400]) > 0.5
    assert fitted.evaluate(x[400:], y[400:])["recall"] < 0.7


def test_a_goal_that_cannot_be_met_gives_the_best_that_can(g):
    with pytest.raises(DataError, match="best possible precision is 0.75, at recall 0.75"):
        torchlogit.fit(*g, validation=g, threshold={"min_precision": 0.9})


def test_a_threshold_can_be_overridden_without_refitting(g):
    fitted = plain_fit(*g)
    assert fitted.predict([[0], [1]], threshold=0.2).tolist() == [1, 1]
    assert fitted.predict([[0], [1]]).tolist() == [0, 1]
    fitted.threshold = 0.8
    assert fitted.predict([[0], [1]]).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ("ab", {"threshold": "f1"}, "needs positive"),
        ("ab", {"threshold": 1.5}, "between 0 and 1"),
        ("abc", {"threshold": 0.3}, "two classes or multi-label"),
        ("abc", {"multiclass": [["a", "b"], "a"]}, "each label once"),
        ("abc", {"multiclass": ["a", "b", "c"]}, "exactly two members"),
    ],
)
def test_decision_options_are_checked(labels, options, message):
    x, y = problem(classes=len(labels))
    with pytest.raises(ConfigError, match=message):
        torchlogit.fit(x, np.array(list(labels))[y], **options)


def test_choosing_again_also_needs_to_know_the_positive_class():
    x, y = problem()
    y = np.array(["alive", "dead"])[y]
    assert 0 < torchlogit.fit(x, y, positive="dead").choose_threshold("f1", x, y) < 1
    with pytest.raises(ConfigError, match="needs positive"):
        torchlogit.fit(x, y).choose_threshold("f1", x, y)


def test_an_order_that_puts_no_after_yes_does_not_name_a_goals_class():
    x, y = problem()

    def fitted(order, **options):
        labels = pl.Series(np.array(order)[y], dtype=pl.Enum(order))
        return torchlogit.fit(pl.DataFrame({"x": x[:, 0], "y": labels}), target="y", **options)

    with pytest.raises(ConfigError, match="needs positive"):
        fitted(["yes", "no"], threshold="f1")
    assert fitted(["yes", "no"], threshold="f1", positive="yes").positive == "yes"
    assert fitted(["yes", "no"], threshold="f1", positive="no").positive == "no"
    assert fitted(["well", "ill"], threshold="f1").positive == "ill"


@pytest.mark.parametrize(("weight", "copies"), [(None, 1), (3, 3), (0.1, 1)])
def test_a_rate_with_no_mistakes_has_the_exact_binomial_interval(weight, copies):
    x, y = np.arange(50.0)[:, None], np.arange(50) >= 30
    weights = None if weight is None else np.full(50, weight)
    how = {"sample_weight": weights, "survey": False if copies > 1 else None}
    found = torchlogit.fit(x, y).evaluate(x, y, intervals=0.9, **how)["intervals"]
    counts = {"recall": (20, 20), "precision": (20, 20), "fpr": (0, 30), "accuracy": (50, 50)}
    for name, (hits, trials) in counts.items():
        exact = binomtest(hits * copies, trials * copies).proportion_ci(0.9)
        assert found[name] == approx([exact.low, exact.high])


def test_class_weights_multiply_the_probabilities_before_the_argmax():
    x, y = problem(classes=3)
    plain, weighted = torchlogit.fit(x, y), torchlogit.fit(x, y, class_weight={2: 5})
    assert torch.equal(plain.predict_proba(x), weighted.predict_proba(x))
    assert np.array_equal(
        weighted.predict(x), (plain.predict_proba(x).numpy() * [1, 1, 5]).argmax(1)
    )


def peer(rows):
    return LogisticRegression(C=1 / (rows * 0.01), solver="newton-cholesky", tol=1e-12)


def test_one_vs_rest_equals_scikit_learns():
    x, y = problem(classes=4)
    expected = OneVsRestClassifier(peer(300)).fit(x, y).predict_proba(x)
    assert plain_fit(x, y, weight_decay=0.01, multiclass="ovr").predict_proba(x).numpy() == approx(
        expected, abs=1e-7
    )


def test_a_nesting_multiplies_binary_fits_down_the_tree():
    x, y = problem(classes=3)
    fitted = plain_fit(x, np.array(list("ABC"))[y], weight_decay=0.01, multiclass=[["A", "B"], "C"])
    a_or_b = peer(300).fit(x, y < 2).predict_proba(x)[:, 1]
    a = peer(300).fit(x[y < 2], y[y < 2] == 0).predict_proba(x)[:, 1]
    expected = np.stack([a_or_b * a, a_or_b * (1 - a), 1 - a_or_b], 1)
    assert fitted.predict_proba(x).numpy() == approx(expected, abs=1e-7)
    assert fitted.output_names == ["A+B vs C", "A vs B"]


@pytest.mark.parametrize("options", [{"weight_decay": 0.01}, {"l1": 0.03}])
def test_multi_label_is_a_binary_fit_and_a_threshold_for_each_label(options):
    x = problem(400)[0]
    y = (x[:, :3] + np.random.default_rng(1).logistic(size=(400, 3)) > [0, 1, 2]).astype(int)
    together = torchlogit.fit(
        x[:200], y[:200], validation=(x[200:], y[200:]), threshold="f1", **options
    )
    for label in range(3):
        alone = torchlogit.fit(
            x[:200], y[:200, label], validation=(x[200:], y[200:, label]), threshold="f1", **options
        )
        assert together.weight[label].tolist() == approx(alone.weight[0].tolist(), abs=1e-7)
        assert together.threshold[label] == approx(alone.threshold)
        assert np.array_equal(together.predict(x)[:, label], alone.predict(x))
    results = together.evaluate(x, y)
    assert results["micro_f1"] == approx(sk.f1_score(y, together.predict(x), average="micro"))
    assert results["exact_match"] == approx(sk.accuracy_score(y, together.predict(x)))


@pytest.mark.parametrize(
    ("classes", "multiclass"), [(2, "softmax"), (4, "softmax"), (4, "ovr"), (4, [[0, 1], [2, 3]])]
)
def test_evaluate_equals_scikit_learns_metrics(classes, multiclass):
    x, y = problem(classes=classes, signal=2)
    fitted, given = (
        torchlogit.fit(x, y, multiclass=multiclass),
        {"sample_weight": np.linspace(0, 2, 300)},
    )
    p, decided = fitted.predict_proba(x).numpy(), fitted.predict(x)
    p, average = (p[:, 1], "binary") if classes == 2 else (p, "macro")
    expected = {
        "log_loss": sk.log_loss(y, p, **given),
        "accuracy": sk.accuracy_score(y, decided, **given),
        "baseline_accuracy": np.bincount(y, given["sample_weight"]).max() / 300,
        "balanced_accuracy": sk.balanced_accuracy_score(y, decided, **given),
        "precision": sk.precision_score(y, decided, average=average, **given),
        "f1": sk.f1_score(y, decided, average=average, **given),
        "mcc": sk.matthews_corrcoef(y, decided, **given),
        "auroc": sk.roc_auc_score(y, p, multi_class="ovr", **given),
        "average_precision": sk.average_precision_score(y, p, **given),
        "brier": sk.brier_score_loss(y, p, **given),
    }
    results = fitted.evaluate(x, y, **given)
    assert {name: results[name] for name in expected} == approx(expected)


@pytest.mark.parametrize("weight", [None, 4])
def test_bootstrap_intervals_have_the_binomial_width(weight):
    x, y = problem(1000)
    results = torchlogit.fit(x, y).evaluate(
        x, y, intervals=True, sample_weight=weight and [weight] * 1000, survey=False
    )
    accuracy, (low, high) = results["accuracy"], results["intervals"]["accuracy"]
    assert low < accuracy < high
    assert high - low == approx(
        2 * 1.96 * np.sqrt(accuracy * (1 - accuracy) / 1000 / (weight or 1)), rel=0.2
    )
