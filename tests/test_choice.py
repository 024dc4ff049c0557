"""Choices within sets, against R's `survival::clogit`, and against a softmax for each set."""

import io

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from pytest import approx
from scipy import sparse
from support import choices, trainer
from torch.utils.data import DataLoader

import torchlogit
from torchlogit import ConfigError, DataError, DataWarning, InferenceWarning, SeparationError
from torchlogit.examples import path

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*only a few whole values", "ignore:::lightning", "ignore::torchlogit.MetricWarning"
)
INFERT = pl.read_csv(path("example:infert"))
MATCHED = {"formula": "case ~ spontaneous + induced", "choice": "stratum", "weight_decay": 0}


def chances(scores, sets):
    odds, sets = (scores - scores.max()).exp(), torch.as_tensor(sets)
    return odds / odds.new_zeros(sets.max() + 1).index_add(0, sets, odds)[sets]


def test_infert_agrees_with_r():
    fitted = torchlogit.fit(INFERT, **MATCHED)
    table = fitted.summary()
    assert table["term"].to_list() == ["spontaneous", "induced"]
    assert table["coef"].to_list() == approx([1.9858755, 1.4090116], abs=1e-6)
    assert table["se"].to_list() == approx([0.3524435, 0.3607124], abs=1e-6)
    assert fitted.summary("robust")["se"].to_list() == approx([0.4019715, 0.3846151], abs=1e-6)
    found = [fitted.statistics[key] for key in ("null_log_likelihood", "log_likelihood")]
    assert found == approx([-90.7793549, -64.2022369])
    assert fitted.evaluate(INFERT)["log_loss"] == approx(64.2022369 / 83)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("rows", "width", "dtype"), [(300, 4, float), (150_000, 30, np.float32)])
def test_a_fit_is_the_optimum_wherever_a_sets_rows_lie(store, rows, width, dtype):
    """The larger has several chunks and starts from a sample. Some sets have only one row."""
    x, y, sets = choices(rows, width)
    x, weights = (x * (x > 1)).astype(dtype), torch.from_numpy(1 + sets % 3 / 2)
    offset = torch.linspace(-1, 1, rows).double()
    options = {"weight_decay": 0.01, "standardize": False, "sample_weight": weights}
    fitted = torchlogit.fit(store(x), y, choice=sets, offset=offset, **options)
    weight = fitted.weight[0].clone().requires_grad_()
    expected = chances(torch.from_numpy(x).double() @ weight + offset, sets)
    value = -(weights * expected.log())[y == 1].sum() / weights[y == 1].sum()
    assert torch.autograd.grad(value + 0.005 * weight @ weight, weight)[0].abs().max() < 1e-4
    found = fitted.predict_proba(x, choice=sets, offset=offset)[:, 1]
    torch.testing.assert_close(found, expected.detach())
    assert not fitted.bias.any() and fitted.feature_means == approx(np.average(x, 0, weights), 1e-5)


def test_pairs_are_a_binary_model_of_their_differences():
    random = np.random.default_rng(0)
    chosen, rejected = random.normal([[[0.3]], [[0]]], size=(2, 200, 3)) + random.normal(
        size=(200, 1)
    )
    y, sets = np.repeat([1, 0], 200), np.tile(np.arange(200), 2)
    fitted = torchlogit.fit(np.r_[chosen, rejected], y, choice=sets)
    assert fitted.weight == approx(
        torchlogit.fit(chosen - rejected, y[:200], intercept=False).weight
    )


def test_ties_share_their_places_so_the_order_of_rows_earns_nothing():
    x, y, sets = choices(300, 2)
    fitted = torchlogit.fit(x, y, choice=sets)
    first = np.argsort(-y, kind="stable")
    blind = fitted.evaluate(0 * x, y[first], choice=sets[first])
    sizes = np.bincount(sets)
    assert blind["accuracy"] == approx(blind["baseline_accuracy"]) == (1 / sizes).mean()
    assert blind["mean_reciprocal_rank"] == approx(
        np.mean([np.mean(1 / np.arange(1, n + 1)) for n in sizes])
    )
    assert np.bincount(sets, fitted.predict(0 * x, choice=sets)).tolist() == [1] * len(sizes)
    scores = fitted.logits(x)[:, 0].numpy()
    ranks = np.array([(scores[sets == sets[at]] >= scores[at]).sum() for at in np.flatnonzero(y)])
    found = fitted.evaluate(x, y, choice=sets)
    assert (
        found["accuracy"]
        == approx((ranks == 1).mean())
        == fitted.predict(x, choice=sets)[y == 1].mean()
    )
    assert found["mean_reciprocal_rank"] == approx((1 / ranks).mean())


def test_no_fold_or_period_divides_a_set():
    x, y, sets = choices(400, 3)
    for options in ({"weight_decay": [1, 0.1]}, {"split_by": np.arange(400.0) % 7 + sets}):
        found = torchlogit.cross_validate(x, y, choice=sets, folds=3, **options)
        assert all(len({*found.fold_of[sets == each]}) == 1 for each in range(sets.max() + 1))
        totals = np.bincount(sets, found.probabilities[:, 1])
        assert totals[~np.isnan(totals)] == approx(1)


def test_minibatches_and_a_module_keep_sets_whole():
    x, y, sets = choices(900, 3)
    best = torchlogit.fit(x, y, choice=sets, weight_decay=0)
    options = {"solver": "sgd", "batch_size": 50, "max_epochs": 15, "early_stopping": 0}
    slow = torchlogit.fit(x, y, choice=sets, weight_decay=0, **options)
    places = np.array([np.count_nonzero(sets[:at] == sets[at]) for at in range(len(sets))])
    padded = torch.zeros(sets.max() + 1, places.max() + 1, 3)
    offset, chosen = torch.full(padded.shape[:2], -torch.inf), torch.zeros(len(padded)).long()
    padded[sets, places], offset[sets, places] = torch.tensor(x).float(), 0
    chosen[sets[y == 1]] = torch.tensor(places[y == 1])
    module = torchlogit.LogisticModule(3, multiclass="choice", lr=0.1, metrics=["accuracy"])
    batches, runner = [(padded, chosen, None, offset)], trainer(max_epochs=1)
    runner.fit(module, DataLoader(batches * 100, None), DataLoader(batches, None))
    assert slow.weight == approx(best.weight, abs=0.02)
    assert module.to_classifier().weight == approx(best.weight, abs=0.02)
    expected = module.to_classifier().evaluate(x, y, choice=sets)
    assert runner.callback_metrics["val_accuracy"].item() == approx(expected["accuracy"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"case": pl.col("case") * (pl.col("stratum") != 17)}, r'no row is 1 in 1 set \("17"\)'),
        (
            {"case": pl.col("case") | (pl.col("stratum") == 17).cast(int)},
            r'more than one .* \("17"\)',
        ),
        ({"w": pl.col("case") * (pl.col("stratum") == 17) + 1}, r'weight differs .* \("17"\)'),
        ({"stratum": pl.col("stratum").replace(17, None)}, "row 16.*choice is missing"),
        ({"case": pl.col("case") / 2}, "one label must mark"),
    ],
)
def test_a_faulty_set_is_named(change, message):
    with pytest.raises(DataError, match=message):
        torchlogit.fit(
            INFERT.with_columns(w=1).with_columns(**change), sample_weight="w", **MATCHED
        )


def test_a_set_goes_with_its_chosen_row():
    gaps = INFERT.with_columns(INFERT["induced"].clone().scatter(4, None))
    with pytest.warns(DataWarning) as notes:
        fitted = torchlogit.fit(gaps, **MATCHED)
    assert any('1 set ("5")' in str(note.message) for note in notes)
    assert fitted.weight == approx(
        torchlogit.fit(INFERT.filter(pl.col("stratum") != 5), **MATCHED).weight
    )


def test_what_sets_cannot_estimate_is_named():
    with pytest.warns(InferenceWarning, match='"age": constant within every set'):
        fitted = torchlogit.fit(
            INFERT, **MATCHED | {"formula": "case ~ spontaneous + induced + age"}
        )
    assert fitted.weight[0].tolist() == approx([1.9858755, 1.4090116, 0])
    x, y, sets = choices(200, 2)
    with pytest.raises(SeparationError, match='"x2"'):
        torchlogit.fit(np.c_[x, y * (sets < 9)], y, choice=sets, weight_decay=0)


def test_scoring_needs_the_sets_and_refuses_what_ignores_them():
    fitted = torchlogit.fit(INFERT, **MATCHED)
    for score in (fitted.predict, fitted.predict_proba, fitted.evaluate):
        with pytest.raises(DataError, match='"stratum", or choice'):
            score(INFERT.drop("stratum"))
    assert fitted.logits(INFERT.drop("stratum")).shape == (248, 1)
    for method in (fitted.margins, fitted.predict_interval, fitted.reasons):
        with pytest.raises(ConfigError, match="rest of its set"):
            method(INFERT)
    with pytest.raises(ConfigError, match="no threshold"):
        fitted.choose_threshold("f1", INFERT)


def test_the_commands_and_the_onnx_graph_agree(cli, blank_plots):
    flags = ["--choice", "stratum", "--features", "[spontaneous, induced]", "--out", "run"]
    status, printed, _ = cli("train", "example:infert", *flags)
    assert status == 0 and "Mean reciprocal rank" in printed
    fitted = torchlogit.load("run")
    scored = pl.read_csv(io.StringIO(cli("predict", "run", "example:infert")[1]))
    torchlogit.export_onnx(fitted, "model.onnx")
    inputs = {name: INFERT[name].to_numpy().astype(float) for name in fitted.feature_names}
    inputs["stratum"] = INFERT["stratum"].cast(pl.String).to_numpy()
    in_graph, labels = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    expected = chances(fitted.logits(INFERT)[:, 0], INFERT["stratum"].to_list()).numpy()
    assert scored["p_1"].to_numpy() == approx(expected) == in_graph[:, 1]
    assert scored["prediction"].to_list() == labels.tolist() == fitted.predict(INFERT).tolist()


def test_pairs_need_to_be_told_which_label_is_chosen():
    x, labels, sets = choices(100, 2)[0], ["chosen", "rejected"] * 50, np.arange(100) // 2
    with pytest.raises(ConfigError, match="as positive"):
        torchlogit.fit(x, labels, choice=sets)
    assert torchlogit.fit(x, labels, choice=sets, positive="chosen").positive == "chosen"


def test_models_of_other_sets_or_families_are_not_nested():
    x, y, sets = choices(100, 2)[0], np.arange(100) % 2, np.arange(100) // 2
    smaller = torchlogit.fit(x[:, :1], y, choice=sets, weight_decay=0)
    with pytest.raises(DataError, match="sets differ"):
        torchlogit.lr_test(smaller, torchlogit.fit(x, y, choice=np.roll(sets, 1), weight_decay=0))
    with pytest.raises(ConfigError, match="one is choice"):
        torchlogit.lr_test(smaller, torchlogit.fit(x, y, weight_decay=0))


def test_groups_that_a_set_spans_count_as_one():
    x, y, sets = choices(600, 2)
    pairs = sets // 5 * 2 + y * (np.bincount(sets)[sets] > 1) * (
        sets % 5 == 0
    )  # two clusters share some sets
    whole, spanned = (
        torchlogit.fit(x, y, choice=sets, cluster=each, weight_decay=0)
        for each in (sets // 5, pairs)
    )
    assert spanned.summary()["se"].to_list() == approx(whole.summary()["se"].to_list())
    with pytest.raises(torchlogit.DataError, match="fewer groups than the 5 folds, counting"):
        torchlogit.fit(x, y, choice=sets, groups=np.arange(600) % 20, weight_decay="auto")
