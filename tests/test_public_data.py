"""Published figures, from raw public files. These skip where the files are absent."""

import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from pytest import approx

import torchlogit

pytestmark = [
    pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning"),
    pytest.mark.usefixtures("blank_plots"),
]

ADULT = "age workclass fnlwgt education education-num marital-status occupation relationship race "
ADULT += "sex capital-gain capital-loss hours-per-week native-country income"


@pytest.fixture
def train(cli, public_data):
    def run(name, *flags):
        status, _, err = cli("train", public_data / name, *flags, "--out", "run", "--overwrite")
        assert status == 0, err
        return json.loads(Path("run/metrics.json").read_text())

    return run


@pytest.mark.parametrize("solver", ["auto", "sgd", "adam"])
def test_spambase(train, solver):
    results = train("spambase.csv", "--target", "spam", "--solver", solver)
    assert (results["accuracy"], results["auroc"]) == approx((0.925, 0.972), abs=0.015)


@pytest.mark.parametrize("solver", ["auto", "sgd", "adam"])
def test_adult(train, cli, public_data, solver):
    flags = [
        "--target",
        "income",
        "--read.names",
        f"[{ADULT.replace(' ', ', ')}]",
        "--solver",
        solver,
    ]
    flags += ["--test", public_data / "adult_test.csv", "--max_epochs", 20]
    assert (
        '">50K.", but the model knows "<=50K", ">50K"'
        in cli("train", public_data / "adult_train.csv", *flags)[2]
    )
    results = train("adult_train.csv", *flags, "--relabel", '{">50K.": ">50K", "<=50K.": "<=50K"}')
    assert (results["rows"], results["train_rows"]) == (16_281, 32_561)
    assert (results["accuracy"], results["auroc"]) == approx((0.853, 0.905), abs=0.004)


def test_sms_spam(train):
    flags = ["--read.names", "[label, message]", "--read.quote", "none", "--target", "label"]
    results = train("sms_spam.tsv", *flags, "--text", "message", "--weight_decay", "auto")
    assert results["rows"] + results["train_rows"] == 5574
    assert results["f1"] == approx(0.95, abs=0.025)


@pytest.mark.parametrize(
    ("name", "flags", "rows", "accuracy"),
    [
        ("titanic.csv", ["--target", "Survived"], 891, 0.75),
        ("penguins_raw.csv", ["--target", "Species"], 344, 0.95),
        ("heart_scale.libsvm", [], 270, 0.75),
        ("agaricus_train.libsvm", [], 6513, 0.99),
    ],
)
def test_raw_files_train_and_predict(train, cli, public_data, name, flags, rows, accuracy):
    assert train(name, *flags)["accuracy"] > accuracy
    assert cli("predict", "run", public_data / name)[1].count("\n") == rows + 1


def test_a_recall_goal_holds_on_held_out_rows(train):
    results = train("default.csv", "--target", "default", "--threshold", "{min_recall: 0.8}")
    assert results["recall"] == approx(0.8, abs=2 * np.sqrt(0.16 / (results["tp"] + results["fn"])))


def test_emotions(train, cli, public_data):
    labels, test = (
        pl.read_csv(public_data / "emotions_train.csv").columns[-6:],
        public_data / "emotions_test.csv",
    )
    results = train(
        "emotions_train.csv",
        "--target",
        json.dumps(labels),
        "--test",
        test,
        "--threshold",
        "f1",
        "--weight_decay",
        "auto",
    )
    assert results["auroc"] > 0.8 and len(set(results["threshold"])) == 6
    predicted = pl.read_csv(io.StringIO(cli("predict", "run", test)[1]))
    assert (predicted[labels] == pl.read_csv(test)[labels]).to_numpy().mean() == approx(
        results["accuracy"]
    )


def test_published_coefficients_and_standard_errors(public_data):
    references = json.loads((public_data / "reference.json").read_text())
    assert len(references) == 4
    for reference in references.values():
        options = {key: reference[key] for key in ("target", "positive", "features")}
        fitted = torchlogit.fit(public_data / reference["file"], weight_decay=0, **options)
        table, expected = fitted.summary(), reference["computed"]
        assert table["term"].to_list() == reference["terms"]
        assert table["coef"].to_list() == approx(expected["coef"], rel=1e-6, abs=0)
        assert table["se"].to_list() == approx(expected["se"], rel=1e-6, abs=0)
        assert fitted.statistics["log_likelihood"] == approx(expected["log_likelihood"])


def test_agaricus_is_completely_separated(public_data):
    with pytest.raises(torchlogit.SeparationError, match="Complete separation"):
        torchlogit.fit(public_data / "agaricus_train.libsvm", weight_decay=0)
