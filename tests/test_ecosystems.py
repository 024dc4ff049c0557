"""The scikit-learn estimator and ONNX export."""

import importlib
import sys

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from pytest import approx
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import mixed_table, problem

import torchlogit
from torchlogit.sklearn import LogisticClassifier

CONVERGED = {"solver": "newton-cholesky", "tol": 1e-12}


@parametrize_with_checks([LogisticClassifier()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"C": 0.01},
        {"C": np.inf},
        {"class_weight": "balanced"},
        {"class_weight": {0: 4}},
        {"fit_intercept": False},
        {"dual": False, "intercept_scaling": 9},
    ],
)
def test_the_estimator_gives_scikit_learns_converged_answer(classes, options):
    x, y = problem(classes=classes)
    x, weights = x * [1, 10, 0.1, 1, 1], np.linspace(0.1, 1, 300)
    ours, peer = (
        kind(**options, **CONVERGED).fit(x, y, weights)
        for kind in (LogisticClassifier, LogisticRegression)
    )
    assert ours.predict_proba(x) == approx(peer.predict_proba(x), abs=1e-7)
    assert ours.coef_ - ours.coef_[0] * (classes > 2) == approx(
        peer.coef_ - peer.coef_[0] * (classes > 2), abs=1e-6
    )


@pytest.mark.parametrize(
    ("penalty", "same"), [("l1", {"l1_ratio": 1}), ("l2", {}), (None, {"C": np.inf})]
)
def test_the_older_penalty_argument_still_works(penalty, same):
    old, new = (
        LogisticClassifier(**given).fit(*problem()) for given in ({"penalty": penalty}, same)
    )
    assert np.array_equal(old.coef_, new.coef_)


def test_a_warm_start_saves_steps_and_changes_no_answer():
    x, y = problem(classes=3)
    warm = LogisticClassifier(warm_start=True).fit(x, y)
    cold_steps, expected = warm.n_iter_, warm.coef_
    assert warm.fit(x, y).n_iter_ < cold_steps and warm.coef_ == approx(expected)
    assert warm.fit(x[:, :3], y % 2).coef_.shape == (1, 3)  # other data starts afresh


def test_sparsified_coefficients_score_alike():
    x, y = problem(width=20)
    model = LogisticClassifier(C=0.05, l1_ratio=1).fit(x, y)
    expected, nonzero = model.predict_proba(x), np.count_nonzero(model.coef_)
    assert model.sparsify().coef_.nnz == nonzero < 20
    assert model.predict_proba(x) == approx(expected)


def test_separated_classes_get_a_classifier_and_a_warning():
    with pytest.warns(ConvergenceWarning, match="separation"):
        model = LogisticClassifier(C=np.inf).fit([[0], [1], [2], [3]], list("aabb"))
    assert model.predict([[1.4], [1.6]]).tolist() == ["a", "b"]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_a_frame_with_text_columns_equals_a_pipeline_that_encodes_them(kind):
    table = mixed_table().drop("age").with_columns(note=pl.format("was in {} today", "city"))
    columns, y = table.drop("bought").to_dict(as_series=False), table["bought"].to_numpy()
    encode = make_column_transformer(
        (OneHotEncoder(), ["city"]), (StandardScaler(), ["income"]), (TfidfVectorizer(), "note")
    )
    peer = make_pipeline(encode, LogisticRegression(**CONVERGED)).fit(pd.DataFrame(columns), y)
    ours = LogisticClassifier(standardize=True, text=["note"]).fit(kind(columns), y)
    assert ours.predict_proba(kind(columns)) == approx(peer.predict_proba(pd.DataFrame(columns)))
    assert cross_val_score(LogisticClassifier(), kind(columns), y, cv=2).mean() > 0.55


def test_a_grid_search_over_a_pipeline_scores_as_scikit_learns():
    def scores(estimator):
        grid = {f"{type(estimator).__name__.lower()}__C": [0.01, 1]}
        search = GridSearchCV(
            make_pipeline(StandardScaler(), estimator), grid, scoring="neg_log_loss"
        )
        return search.fit(*problem(classes=3)).cv_results_["mean_test_score"]

    assert scores(LogisticClassifier()) == approx(scores(LogisticRegression(**CONVERGED)))


@pytest.mark.parametrize(
    ("module", "package", "hint"),
    [("sklearn", "sklearn.base", "scikit-learn"), ("results.classifier.export", "onnx", "onnx")],
)
def test_a_missing_extra_gives_an_install_hint(monkeypatch, module, package, hint):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"torchlogit.{module}", raising=False)
    with pytest.raises(ImportError, match=f"pip install {hint}"):
        importlib.import_module(f"torchlogit.{module}")


@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"target": "bought", "threshold": 0.3},
        {"target": "bought", "weight_decay": 0, "ignore": ["age"]},
        {"target": "size", "class_weight": {"S": 3}},
        {"target": "size", "multiclass": "ovr"},
        {"target": "size", "multiclass": ["S", ["M", "L"]]},
        {"target": ["bought", "rich"], "threshold": [0.2, 0.7]},
    ],
)
def test_onnxruntime_agrees_on_raw_columns(cli, options):
    size = pl.Series(np.random.default_rng(0).choice(list("SML"), 300))
    table = mixed_table().with_columns(
        size=size, rich=pl.col("income") > 52_000, stamp=1.7e9 + pl.int_range(300) % 9
    )
    table = table.with_columns(pl.when(pl.int_range(300) % 7 > 0).then("city"))
    fitted = torchlogit.fit(table, **options)
    fitted.save("model.safetensors")
    assert cli("export", "model.safetensors", "model.onnx")[0] == 0

    new = table.with_columns(
        pl.col("city").fill_null("NA").replace({"Oslo": " OSLO", "Pune": "Rome"}),
        pl.col("income").shift(2),
    )
    session = onnxruntime.InferenceSession("model.onnx")
    kinds = {"tensor(string)": pl.String, "tensor(double)": pl.Float64}
    feed = {
        each.name: new[each.name].cast(kinds[each.type]).to_numpy() for each in session.get_inputs()
    }
    probabilities, labels = session.run(["probabilities", "label"], feed)
    assert probabilities == approx(fitted.predict_proba(new).numpy(), abs=1e-6)
    assert labels.tolist() == fitted.predict(new).tolist()


def test_an_array_model_exports_with_one_input():
    x, y = problem(classes=3)
    x, fitted = x.astype(np.float32), torchlogit.fit(x.astype(np.float32), 10 * y)
    torchlogit.export_onnx(fitted, "model.onnx")
    probabilities, labels = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})
    assert probabilities == approx(fitted.predict_proba(x).numpy(), abs=1e-9)
    assert labels.tolist() == fitted.predict(x).tolist()


def test_text_columns_are_refused_by_name():
    fitted = torchlogit.fit(mixed_table(), target="bought", text=["city"])
    with pytest.raises(torchlogit.ConfigError, match='cannot be exported to ONNX: "city"'):
        torchlogit.export_onnx(fitted, "model.onnx")


@pytest.mark.filterwarnings("ignore::torchlogit.DataWarning")
def test_a_selector_pairs_a_mixed_frames_columns_with_their_own_weights():
    from sklearn.feature_selection import SelectFromModel

    random = np.random.default_rng(0)
    signal, groups = random.normal(size=300), random.choice(list("abcdefghij"), 300)
    frame = pl.DataFrame({"g": groups, "signal": signal, "row": np.arange(300)})
    selector = SelectFromModel(LogisticClassifier(), max_features=1, threshold=-np.inf)
    selector.fit(frame, signal + random.normal(size=300) > 0)
    assert selector.get_feature_names_out().tolist() == ["signal"]


def test_the_adapter_takes_scikit_learns_defaults_and_coefficients_set_by_hand():
    from sklearn.linear_model import LogisticRegression

    x, y = problem(100, 2)
    ours = LogisticClassifier(**LogisticRegression(warm_start=True).get_params())
    ours.coef_, ours.intercept_, ours.classes_ = np.array([[1.0, 0]]), np.zeros(1), np.arange(2)
    assert ours.decision_function(x) == approx(x[:, 0])
    assert ours.fit(x, y).coef_ == approx(LogisticRegression(tol=1e-10).fit(x, y).coef_, rel=1e-5)


def test_onnx_knows_the_marks_that_mean_missing():
    import onnxruntime

    x, y = problem(120, 1)
    rows = {
        "x": np.where(np.arange(120) % 9, x[:, 0], -999),
        "c": np.resize(["a", "b", "unk"], 120),
    }
    fitted = torchlogit.fit(rows, y, read={"missing": [-999, "unk"]})
    torchlogit.export_onnx(fitted, "model.onnx")
    found = onnxruntime.InferenceSession("model.onnx").run(
        None, rows | {"c": rows["c"].astype(object)}
    )
    assert found[0] == approx(fitted.predict_proba(rows).numpy())


def test_any_sequence_counts_as_a_list():
    from collections import UserList

    fitted = torchlogit.fit(*problem(), weight_decay=UserList([0.1]), classes=UserList([1, 0]))
    assert (fitted.weight_decay, fitted.positive) == (0.1, 0)
