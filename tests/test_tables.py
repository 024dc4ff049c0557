"""Files as people save them, and how their columns become features."""

import csv
import datetime
import gzip
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_extraction.text import TfidfVectorizer
from support import mixed_table, problem

import torchlogit
from torchlogit import DataError, TorchlogitWarning
from torchlogit.data.features import schema
from torchlogit.data.features.table_encoder import TableEncoder
from torchlogit.data.features.terms.protocol import Encoding, Entries
from torchlogit.data.sources import delimited
from torchlogit.data.sources.opening import open_source
from torchlogit.options.groups import Options, ReadOptions

TABLE = mixed_table(80)
CLEAN = TABLE.write_csv()
HEADER, BODY = CLEAN.split("\n", 1)


def fit_text(text, name="rows.csv", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return torchlogit.fit(name, **{"target": "bought", **options})


def grouped(marks):
    income = [f"{value:,.2f}".translate(str.maketrans(",.", marks)) for value in TABLE["income"]]
    return TABLE.with_columns(income=pl.Series(income))


SAVED = {
    "semicolons": TABLE.write_csv(separator=";"),
    "tabs": TABLE.write_csv(separator="\t"),
    "bars": TABLE.write_csv(separator="|"),
    "decimal commas": TABLE.write_csv(separator=";", decimal_comma=True),
    "thousands": grouped(",.").write_csv(),
    "german thousands": grouped(".,").write_csv(separator=";", decimal_comma=True),
    "french thousands": grouped("\N{NARROW NO-BREAK SPACE},").write_csv(
        separator=";", decimal_comma=True
    ),
    "dollars": TABLE.with_columns(income="$" + pl.col("income").cast(str)).write_csv(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "no final newline": CLEAN.rstrip(),
    "title rows": "Who bought,,,\nExported today\n\n" + CLEAN,
    "title is the target": "bought\n" + CLEAN,
    "empty rows": HEADER + "\n\n,,,\n" + BODY.replace("\n", "\n\n", 5) + "\n,,,\n",
    "padding": CLEAN.replace(",", " , "),
    "all quoted": TABLE.write_csv(quote_style="always"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "upper header": HEADER.upper() + "\n" + BODY,
    "mixed case": HEADER + "\n" + BODY.replace("yes", "YES", 3).replace("Oslo", "oslo", 4),
    "NA": TABLE.write_csv(null_value="NA"),
    "question marks": TABLE.write_csv(null_value="?"),
    "nan": TABLE.write_csv(null_value="nan"),
}


@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")
@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_trains_and_scores_as_the_clean_one(form):
    clean = torchlogit.fit(TABLE, target="bought")
    fitted = fit_text(SAVED[form])
    assert fitted.classes == ["no", "yes"]
    for model, data in ((fitted, "rows.csv"), (fitted, TABLE), (clean, "rows.csv")):
        torch.testing.assert_close(model.predict_proba(data), clean.predict_proba(TABLE))


def test_other_containers_give_the_same_model():
    expected = torchlogit.fit(TABLE, target="bought").weight
    TABLE.write_parquet("rows[1].parquet")
    frame = pd.DataFrame(TABLE.to_dict(as_series=False))
    fits = [
        fit_text(gzip.compress(CLEAN.encode()), "rows.csv.gz"),
        fit_text(CLEAN.encode("utf-16"), read={"encoding": "utf-16"}),
        fit_text(BODY, read={"names": TABLE.columns}),
        torchlogit.fit("rows[1].parquet", target="bought"),
        torchlogit.fit(frame.astype({"city": "category", "age": "Float64"}), target="bought"),
        torchlogit.fit(frame, frame["bought"]),
        torchlogit.fit(TABLE.lazy(), target="bought"),
    ]
    for fitted in fits:
        torch.testing.assert_close(fitted.weight, expected)


def test_a_model_from_a_headerless_file_scores_files_with_or_without_header_and_label():
    fitted = fit_text(BODY, read={"names": TABLE.columns})
    for text in (
        BODY,
        CLEAN,
        TABLE.drop("bought").write_csv(include_header=False),
        TABLE[:, ::-1].write_csv(),
    ):
        Path("new.csv").write_text(text)
        assert torch.equal(fitted.logits("new.csv"), fitted.logits(TABLE))


cells = st.text(',;"\n a1é', max_size=5).filter(lambda cell: cell == cell.strip())


@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")
@given(st.lists(st.tuples(st.just("x"), cells, cells), min_size=1, max_size=12), st.integers(1, 60))
def test_cells_come_back_as_the_csv_module_wrote_them_however_the_file_is_cut(
    monkeypatch, rows, size
):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", size)
    text = io.StringIO()
    csv.writer(text).writerows([("key", "b", "c"), *rows])
    Path("rows.csv").write_bytes(text.getvalue().encode())
    blocks = open_source("rows.csv", ReadOptions(), ["key"]).blocks()
    assert [row for block in blocks for row in block.frame.fill_null("").rows()] == rows


def test_a_line_of_separators_in_a_lone_column_is_an_empty_row():
    Path("rows.csv").write_text("a\n1\n,\n2\n3\n")
    with pytest.warns(TorchlogitWarning, match="skipped 1 empty row, from line 3"):
        (block,) = open_source("rows.csv", ReadOptions(), ["a"]).blocks()
    assert block.cells("a").to_list() == ["1", "2", "3"]


def with_line(number, line):
    lines = CLEAN.split("\n")
    lines[number - 1] = line
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_line(12, "4O,Oslo,1,no"), 'line 12, column "age": "4O" is not a number.*categorical'),
        ("Title\n\n" + with_line(12, "4O,Oslo,1,no"), 'line 14, column "age"'),
        (with_line(9, "4,Oslo,no"), "line 9: 3 cells, but there are 4 columns"),
        (with_line(9, "4,Oslo,1,no,5"), "line 9: 5 cells"),
        (with_line(9, '4,"Oslo,1,no'), "line 9: a quotation mark.*read.quote"),
        (with_line(9, "inf,Oslo,1,no"), 'line 9, column "age" is infinite'),
        (with_line(9, f"4,{'x' * 1_000_001},1,no"), "line 9: a cell is longer than the limit"),
        (with_line(1, "age,Age,income,bought"), 'duplicate columns, "age" and "Age"'),
        (with_line(1, "age,city,income,bougth"), 'no column "bought".*Did you mean "bougth"'),
        ('n,bought\n"1,234",no\n"2,500",yes\n', 'line 2, column "n": "1,234".*read.decimal'),
        (
            "d,bought\n01/01/2024,no\n01/02/2024,yes\n",
            'line 3, column "d": "01/02/2024".*read.day_first',
        ),
        (CLEAN.replace("Oslo", "Tromsø").encode("cp1252"), "not utf-8 text. Set read.encoding"),
        (CLEAN.encode("utf-16-le"), "read.encoding"),
        ("1,no\n2,no\n3,bought\n4,no\n5,bought\n", "line 3 looks like the header.*read.names"),
        (HEADER, "no rows"),
        ("", "is empty"),
    ],
    ids=lambda value: value[-20:] if len(value) < 100 else "",
)
def test_what_is_wrong_or_ambiguous_is_named(text, message):
    with pytest.raises(DataError, match=message):
        fit_text(text)


def test_an_option_settles_what_is_ambiguous():
    text = 'n,d,bought\n"1,234",01/02/1970,no\n"2,500",01/01/1970,yes\n'
    for read, first in (
        ({"decimal": ".", "day_first": True}, [1234, 31]),
        ({"decimal": ",", "day_first": False}, [1.234, 1]),
    ):
        assert fit_text(text, read=read).encode("rows.csv")[0].tolist() == first


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%d-%b-%Y",
        "%B %d, %Y",
        "%a, %d %B %Y",
        "%Y-%m-%dT02:00:00+02:00",
        "%m/%d/%Y 12:00 AM",
    ],
)
def test_dates_become_days_since_1970(form):
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(5 * n) for n in range(80)]
    fitted = fit_text(
        TABLE.select("bought", when=pl.Series([day.strftime(form) for day in days])).write_csv()
    )
    for data in ("rows.csv", pl.DataFrame({"when": days})):
        assert fitted.encode(data)[:, 0].tolist() == approx(
            [19_723 + 5 * n for n in range(80)], abs=1e-9
        )


def test_types_are_not_inferred_again():
    fitted = fit_text("d,zip,bought\n13/01/2024,007,no\n14/01/2024,07,yes\n02/01/2024,12,yes\n")
    assert fitted.feature_names == ["d", "zip=007", "zip=07", "zip=12"]
    Path("new.csv").write_text("extra,zip,d\nx,12,01/02/2024\n")
    assert fitted.encode("new.csv").tolist() == [[19_754, 0, 0, 1]]
    with pytest.raises(DataError, match='row 0, column "d": "soon" is not a date'):
        fitted.predict(pl.DataFrame({"zip": [12], "d": ["soon"]}))


def test_missing_values_get_the_mean_and_an_indicator_or_a_level():
    table = pl.DataFrame(
        {"n": [1.0, None, 4, 7], "c": ["a", "b", None, "a"], "w": [3, 1, 1, 1], "y": [0, 1, 0, 1]}
    )
    fitted = torchlogit.fit(table, target="y", sample_weight="w")
    assert fitted.feature_names == ["n", "n=(missing)", "c=a", "c=b", "c=(missing)"]
    assert fitted.encode(table)[1:3].tolist() == [[2.8, 1, 0, 1, 0], [4, 0, 0, 0, 1]]
    repeated = torchlogit.fit(table[[0, 0, 0, 1, 2, 3]].drop("w"), target="y")
    torch.testing.assert_close(fitted.weight, repeated.weight)


def test_numbers_are_penalised_standardised_and_indicators_as_given():
    fitted = torchlogit.fit(TABLE, target="bought")
    x = fitted.encode(TABLE)
    scale = x.std(0, correction=0).where(
        torch.tensor([name in ("age", "income") for name in fitted.feature_names]), 1
    )
    by_hand = torchlogit.fit(x / scale, TABLE["bought"], standardize=False)
    torch.testing.assert_close(by_hand.weight / scale, fitted.weight)


def test_an_unpenalised_fit_drops_the_first_level_or_the_named_one():
    options = {"target": "bought", "features": ["city"], "weight_decay": 0}
    assert torchlogit.fit(TABLE, **options).feature_names == ["city=Oslo", "city=Pune"]
    assert torchlogit.fit(TABLE, **options, reference={"city": "oslo"}).feature_names == [
        "city=Lima",
        "city=Pune",
    ]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"weight_decay": 0}, "a=p a=q b=v"),
        ({"weight_decay": 0, "reference": {"a": "q"}}, "a=p b=u b=v"),
        ({"weight_decay": 0, "reference": {"a": "q", "b": "v"}}, "a=p b=u"),
        ({}, "a=p a=q b=u b=v"),
    ],
)
def test_without_an_intercept_the_first_free_category_keeps_every_level(options, names):
    frame = pl.DataFrame({"n": [1, 5, 2], "a": list("pqq"), "b": list("uuv")})
    table, options = open_source(frame, ReadOptions(), []), Options(**options, intercept=False)
    fields = schema.infer(table, options, [])
    typed = schema.typed(table, fields)
    encoder = TableEncoder.learn(typed, fields, None, None, 1, options)
    assert encoder.names == ["n", *names.split()]


def onnx_probabilities(fitted, feed):
    torchlogit.export_onnx(fitted, "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    assert sorted(each.name for each in session.get_inputs()) == sorted(feed)
    return session.run(["probabilities"], feed)[0][:, 1]


class Product:
    """A term that the package does not have, and which reads two columns."""

    name, columns, features, standardised = "a:b", ("a", "b"), ("a:b",), (0,)
    width = entries = 1

    def inspect(self, block, encoding):
        return {}

    def stand_in(self):
        return None

    def describe(self):
        return "a product"

    def encode(self, block):
        values = (block.cells("a") * block.cells("b")).to_numpy()
        return Encoding([Entries(np.arange(len(values)), 0, values)])

    def onnx(self, graph, weight):
        return graph.node("Mul", graph.node("Mul", *map(graph.numbers, self.columns)), weight[0])


def test_a_new_term_of_several_columns_is_scored_explained_and_exported():
    x, y = problem(50, 2)
    columns = {"a": x[:, 0].copy(), "b": x[:, 1].copy()}
    frame = pl.DataFrame(columns)
    by_hand = frame.with_columns(product=pl.col("a") * pl.col("b"))
    fitted = torchlogit.fit(by_hand, y)
    encoder = TableEncoder(fitted.encoder.fields[:2], [*fitted.encoder.terms[:2], Product()])
    with_term = replace(fitted, encoder=encoder)

    assert encoder.scaled().all()
    assert encoder.describe()[-1] == ("a:b", "term", "a product")
    assert with_term.explain(frame)["a:b"].equals(fitted.explain(by_hand)["product"])
    expected = fitted.predict_proba(by_hand)[:, 1].numpy()
    assert onnx_probabilities(with_term, columns) == approx(expected)


@pytest.mark.parametrize(
    ("column", "name"), [("log_t", "log_t"), ("a", "a"), ("dose", "dose"), (None, "offset_")]
)
def test_an_onnx_graph_adds_the_offset_to_the_logit(column, name):
    x, y = problem(50, 3)
    dose = np.where(x[:, 2] > 0, "1", "2").astype(object)
    feed = {"a": x[:, 0].copy(), "offset": x[:, 1].copy(), "dose": dose}
    frame = pl.DataFrame({key: values.tolist() for key, values in feed.items()})
    fitted = torchlogit.fit(frame, y, categorical=["dose"])
    offset = feed.setdefault(name, np.linspace(-2, 2, 50)).astype(float)
    expected = (fitted.logits(frame)[:, 0] + torch.from_numpy(offset)).sigmoid().numpy()
    fitted.data_spec = replace(fitted.data_spec, has_offset=True, offset=column)
    assert onnx_probabilities(fitted, feed) == approx(expected)


def test_an_array_models_onnx_graph_takes_its_offset_beside_x():
    x, y = problem(50, 3)
    offset = np.linspace(-2, 2, 50)
    fitted = torchlogit.fit(x, y, offset=offset)
    expected = fitted.predict_proba(x, offset=offset)[:, 1].numpy()
    assert onnx_probabilities(fitted, {"x": x, "offset": offset}) == approx(expected)


def test_case_is_merged_with_a_notice_unless_asked_otherwise():
    with pytest.warns(TorchlogitWarning, match='merged.*"(Oslo", "oslo|YES", "yes)"') as caught:
        fit_text(SAVED["mixed case"])
    assert len(caught) == 2
    apart = fit_text(SAVED["mixed case"], read={"case_sensitive": True})
    assert "city=oslo" in apart.feature_names and len(apart.classes) == 3


def test_the_encoding_is_learnt_from_training_rows_only():
    validation = TABLE.head(20).with_columns(age=pl.lit(1000.0), city=pl.lit("Rome"))
    with pytest.warns(TorchlogitWarning, match="unseen in training|outside the training range"):
        fitted = torchlogit.fit(TABLE, target="bought", validation=validation)
        assert fitted.history[-1]["val_loss"] == approx(fitted.evaluate(validation)["log_loss"])
        torch.testing.assert_close(
            fitted.module(fitted.encode(validation)), fitted.logits(validation)
        )
    assert torch.equal(fitted.weight, torchlogit.fit(TABLE, target="bought").weight)


def test_text_becomes_scikit_learns_tf_idf():
    random = np.random.default_rng(0)
    words = [f"w{number}" for number in range(200)] + ["Café", "café"]
    notes = [" ".join(random.choice(words, random.integers(9))) for _ in range(80)]
    fitted = torchlogit.fit(
        TABLE.select("bought", note=pl.Series(notes)), target="bought", text=["note"]
    )
    peer = TfidfVectorizer(token_pattern=r"\w+").fit(notes)
    assert fitted.feature_names == [f"note:{word}" for word in peer.get_feature_names_out()]
    new = ["w1 w1 CAFÉ unknown", "", *notes]
    assert fitted.encode(pl.DataFrame({"note": new})).numpy() == approx(
        peer.transform(new).toarray()
    )


def test_many_levels_use_sparse_rows_and_give_the_dense_answer():
    table = mixed_table(1000).with_columns(
        shop=(pl.int_range(1000) * 7 % 300), stamp=1.7e9 + pl.int_range(1000) % 50
    )
    fitted = torchlogit.fit(table, target="bought", categorical=["shop"], standardize=False)
    assert (
        next(fitted.encoder.encode(fitted.encoder.prepare(fitted.open(table)), None)).x.values.ndim
        == 1
    )
    dense = torchlogit.fit(fitted.encode(table), table["bought"], standardize=False)
    torch.testing.assert_close(fitted.weight, dense.weight, atol=1e-6, rtol=0)


def test_identifiers_and_free_text_are_left_out_unless_named():
    numbers = pl.int_range(80)
    table = TABLE.with_columns(
        n=numbers, key="k" + numbers.cast(str), note="a note on row " + numbers.cast(str)
    )
    with pytest.warns(
        TorchlogitWarning, match=r'"n" \(an identifier\), "key" \(an id.*"note" \(free text\)'
    ):
        assert torchlogit.fit(table, target="bought").encoder.wanted() == ["age", "city", "income"]
    assert torchlogit.fit(
        table, target="bought", features=["n"], text=["note"]
    ).encoder.wanted() == ["n", "note"]


@pytest.mark.parametrize(
    "leak", [pl.col("bought") + "!", pl.col("income") + 1e6 * (pl.col("bought") == "yes")]
)
def test_a_column_that_gives_the_target_away_is_named(leak):
    with pytest.warns(TorchlogitWarning, match='"receipt" alone predicts the target perfectly'):
        torchlogit.fit(TABLE.with_columns(receipt=leak), target="bought")


def test_rows_without_a_label_are_counted():
    with pytest.warns(TorchlogitWarning, match="left out 2 rows with no label"):
        fitted = fit_text(CLEAN + "1,Rome,2,\n3,Rome,4,NA\n")
    torch.testing.assert_close(fitted.weight, torchlogit.fit(TABLE, target="bought").weight)


def test_other_labels_at_evaluation_show_both_sets_and_can_be_mapped():
    fitted, dotted = (
        torchlogit.fit(TABLE, target="bought"),
        TABLE.with_columns(pl.col("bought") + "."),
    )
    with pytest.raises(
        DataError, match=r'"no\.", "yes\.", but the model knows "no", "yes".*relabel'
    ):
        fitted.evaluate(dotted)
    assert fitted.evaluate(dotted, relabel={"no.": "no", "yes.": "yes"}) == fitted.evaluate(TABLE)


def test_a_continuous_target_is_refused():
    with pytest.raises(DataError, match='column "income" looks continuous'):
        fit_text(CLEAN, target="income")


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_and_npz_give_the_matrixs_model(zero_based):
    x, y = problem(100, 6, 3)
    x[x < 0] = 0
    expected = torchlogit.fit(sparse.csr_matrix(x), y)
    dump_svmlight_file(x, y, "rows.libsvm", zero_based=zero_based, comment="a comment")
    np.savez("rows.npz", X=x, y=y)
    fitted = torchlogit.fit("rows.libsvm")
    torch.testing.assert_close(fitted.weight, expected.weight)
    torch.testing.assert_close(
        torchlogit.fit("rows.npz", standardize=False).weight, expected.weight
    )
    Path("new.libsvm").write_text("1 2:1.5 900:1\n0\n")
    row = np.eye(6)[2 if zero_based else 1] * 1.5
    with pytest.warns(TorchlogitWarning, match="ignored 1 value"):
        torch.testing.assert_close(fitted.logits("new.libsvm"), expected.logits([row, 0 * row]))


@pytest.mark.parametrize(
    ("pair", "message"),
    [("1000000000000:1", "over the limit"), ("3:x", "is not index:value"), ("3:nan", "finite")],
)
def test_a_bad_libsvm_pair_is_named_by_line(pair, message):
    with pytest.raises(DataError, match=f'line 3: "{pair}" .*{message}'):
        fit_text(f"1 1:1\n\n0 {pair}\n", "rows.libsvm", target=None)
