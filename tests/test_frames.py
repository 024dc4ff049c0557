"""Data frames, and pairing rows with what is given beside them."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from support import problem
from torch.utils.data import DataLoader, TensorDataset

import torchlogit
from torchlogit import DataError, TorchlogitWarning
from torchlogit.data.sources.arrays import as_vector, declared_order
from torchlogit.data.sources.opening import open_source
from torchlogit.options.groups import ReadOptions

X, Y = problem(200, 3, signal=2)
FRAME = pd.DataFrame(X, columns=list("abc"))
LABELS = pd.DataFrame(X + np.random.default_rng(1).logistic(size=X.shape) > 0, columns=list("pqr"))


def test_multi_label_columns_match_by_name():
    fitted = torchlogit.fit(FRAME, LABELS)
    expected = fitted.evaluate(FRAME, LABELS)
    assert fitted.evaluate(FRAME, LABELS[list("rpq")]) == expected
    assert fitted.evaluate(FRAME.join(LABELS), target=list("qrp")) == expected
    with pytest.raises(DataError, match='"x", but the labels are "p", "q", "r"'):
        fitted.evaluate(FRAME, LABELS.rename(columns={"p": "x"}))


@pytest.mark.parametrize("kind", [object, "category"])
@pytest.mark.parametrize("labels", [[False, True], [0.5, 1.5], ["1", "2"], [3, 7]])
def test_a_target_column_keeps_its_labels_types(labels, kind):
    column = pd.Series([None, *(labels[each] for each in Y[1:])], dtype=object).astype(kind)
    with pytest.warns(TorchlogitWarning, match="1 row with no label"):
        classes = torchlogit.fit(FRAME.assign(y=column), target="y").classes
    assert [(type(each), each) for each in classes] == [(type(each), each) for each in labels]


def test_relabelling_one_mark_for_missing_leaves_the_others_missing():
    column = ["?"] * 5 + [None, "NA"] + [["no", "yes"][each] for each in Y[7:]]
    FRAME.assign(y=column).to_csv("rows.csv", index=False)
    with pytest.warns(TorchlogitWarning, match="2 rows with no label"):
        fitted = torchlogit.fit("rows.csv", target="y", relabel={"?": "no"})
    assert fitted.weight_decay == 1 / 198


def test_a_column_is_no_feature_exactly_when_it_is_what_was_given_beside_it():
    derived = FRAME["a"] + FRAME["b"].to_numpy() > 0  # still named "a"
    assert torchlogit.fit(FRAME, derived).feature_names == list("abc")
    table = FRAME.assign(w=1 + Y[::-1], y=Y)
    assert torchlogit.fit(table, table["y"], sample_weight=table["w"]).feature_names == list("abc")
    assert torchlogit.fit(table, 1 - Y, target="y", ignore=["w"]).feature_names == list("abc")
    numbered = pd.DataFrame(np.column_stack([X, Y]))
    assert torchlogit.fit(numbered, numbered[3]).feature_names == list("012")


def test_rows_in_an_unknown_order_are_not_paired_by_position():
    shuffled = DataLoader(TensorDataset(*map(torch.tensor, (X, Y))), 32, shuffle=True)
    for attempt in (
        lambda: torchlogit.fit(shuffled, Y),
        lambda: torchlogit.fit(shuffled, sample_weight=1 + Y),
        lambda: torchlogit.fit(shuffled).predict(shuffled),
        lambda: torchlogit.probe(torch.nn.Identity(), shuffled, shuffled, sample_weight=1 + Y),
    ):
        with pytest.raises(DataError, match="shuffle=False"):
            attempt()
    with pytest.raises(DataError, match="index in another order"):
        torchlogit.fit(FRAME, pd.Series(Y)[::-1])


def test_an_array_for_a_table_model_comes_with_the_order_assumed():
    fitted = torchlogit.fit(FRAME, Y, features=list("cab"))
    with pytest.warns(TorchlogitWarning, match='taken to be "c", "a", "b"'):
        assert torch.equal(fitted.logits(X[:, [2, 0, 1]]), fitted.logits(FRAME))


def test_durations_are_seconds_and_periods_are_dates():
    table = pd.DataFrame(
        {
            "wait": pd.to_timedelta(range(200), "min"),
            "month": pd.period_range("1970-01", periods=200, freq="M"),
        }
    )
    assert torchlogit.fit(table, Y).encode(table)[1].tolist() == [60, 31]


@pytest.mark.parametrize("name", ["^a$", "*", "^.*$"])
def test_a_name_is_never_taken_for_a_pattern(name, cli):
    pl.DataFrame({name: X[:, 0], "^b$": np.where(X[:, 1] > 0, "u", "v"), "^y$": Y}).write_csv(
        "rows.csv"
    )
    assert cli("train", "--overwrite", "rows.csv", "--target", "^y$", "--out", "run")[0] == 0
    assert torchlogit.load("run").feature_names == [name, "^b$=u", "^b$=v"]
    assert cli("predict", "run", "rows.csv", "--keep", name)[1].startswith(f"{name},prediction")


def test_masked_values_are_missing():
    with pytest.raises(DataError, match="is NaN"):
        torchlogit.fit(np.ma.masked_greater(X, 1), Y)


def test_a_vectors_masked_cells_are_missing_and_its_memory_is_left_alone():
    def unmasked(values):
        return as_vector(np.ma.array(values, mask=[False, True, False]), "y")

    for numbers in ([1, 2, 3], [1.0, 2.0, 3.0]):
        np.testing.assert_array_equal(unmasked(numbers), [1, np.nan, 3])
    assert unmasked([True, True, False]).tolist() == [True, None, False]
    words = np.array(["a", "b", "c"], dtype=object)
    assert unmasked(words).tolist() == ["a", None, "c"]
    assert words[1] == "b"
    assert as_vector(np.ma.array([1, 2]), "y").dtype.kind == "i"


SIZES = ["small", "medium", "large"]


def orders_of(data):
    return open_source(data, ReadOptions(), []).orders


@pytest.mark.parametrize("order", [SIZES, [3, 1, 2], [2.5, 0.5], [True, False]])
def test_an_ordered_pandas_categorical_declares_its_order_in_its_own_types(order):
    ordered = pd.Categorical(order[1:], order, ordered=True)
    frame = pd.DataFrame(
        {"ordered": ordered, "unordered": pd.Categorical(order[1:], sorted(order))}
    )
    assert list(orders_of(frame)) == ["ordered"]
    for found in (orders_of(frame)["ordered"], *map(declared_order, (ordered, frame["ordered"]))):
        assert [(type(each), each) for each in found] == [(type(each), each) for each in order]
    assert declared_order(frame["unordered"]) is None


def test_the_order_of_bins_is_spelt_as_their_cells_are():
    frame = pd.DataFrame({"bin": pd.cut([7, 12], [5, 10, 15])})
    table = open_source(frame, ReadOptions(), [])
    assert table.orders["bin"] == next(table.blocks()).cells("bin").to_list()


def test_a_polars_enum_declares_its_order():
    size = pl.Series(["large", "small"], dtype=pl.Enum(SIZES))
    frame = pl.DataFrame({"size": size, "unordered": size.cast(pl.String).cast(pl.Categorical)})
    Path("rows").mkdir()
    frame.write_parquet("rows/1.parquet")
    for data in (frame, frame.lazy(), "rows/1.parquet", "rows"):
        assert orders_of(data) == {"size": SIZES}
    mapped = open_source(frame, ReadOptions(), []).mapped(
        ["size"], lambda block: block.frame[:, :1]
    )
    assert mapped.orders == {"size": SIZES}
    assert declared_order(size) == SIZES
    for unordered in (frame["unordered"], SIZES, Y, torch.tensor(Y)):
        assert declared_order(unordered) is None

    frame.cast({"size": pl.Enum(SIZES[::-1])}).write_parquet("rows/2.parquet")
    assert orders_of("rows") == {}


def test_a_float32_column_with_gaps_is_filled_with_all_the_digits_of_its_mean():
    random = np.random.default_rng(0)
    x = (1e5 + 3 * random.standard_normal(2000)).astype("f4")
    x[::10] = np.nan
    narrow = pd.DataFrame({"x": x, "y": random.random(2000) < 0.4})
    fits = [torchlogit.fit(each, target="y") for each in (narrow, narrow.astype({"x": float}))]
    assert fits[0].weight.tolist() == fits[1].weight.tolist()
