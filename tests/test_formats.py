"""Every container gives the same model, and what cannot be read is refused as what it is."""

import bz2
import datetime
import enum
import gzip
import io
import lzma
import pickle
import sys
import zipfile
from decimal import Decimal
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet
from pytest import approx
from support import mixed_table

import torchlogit
from torchlogit import DataError, DataWarning
from torchlogit.data.sources import columnar
from torchlogit.data.sources.opening import open_source
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks

pytestmark = pytest.mark.usefixtures("blank_plots")
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TABLE = mixed_table(80)
CSV = TABLE.write_csv()
X, Y = [0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]  # p is 1/4, then 3/4
quietly = pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for at, row in enumerate(rows):
                sheet.write_row(at, 0, row)


def zipped(content, names=("rows.csv",)):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


def written(content):
    return lambda path: path.write_bytes(content.encode() if isinstance(content, str) else content)


def aligned(rows):
    return "".join("".join(f"{'NA' if c is None else c:>12}" for c in row) + "\n" for row in rows)


ROWS = [TABLE.columns, *TABLE.rows()]
LINES = CSV.splitlines(keepends=True)
TOTAL = f"{TABLE['age'].sum():.1f},Total,{TABLE['income'].sum():.2f},\n"
WRITERS = {
    "rows.csv.bz2": written(bz2.compress(CSV.encode())),
    "rows.CSV.XZ": written(lzma.compress(CSV.encode())),
    "rows.csv.zst": written(zstd.compress(CSV.encode())),
    "rows.zip": written(zipped(CSV)),
    "rows[1].csv.gz": written(gzip.compress(CSV.encode("utf-16"))),
    "unicode.txt": written(TABLE.write_csv(separator="\t").encode("utf-16")),
    "big-endian.txt": written(("\ufeff" + CSV).encode("utf-16-be")),
    "spaces.txt": written(TABLE.write_csv(separator=" ", null_value="NA")),
    "aligned.dat": written(aligned(ROWS)),
    "from-r.txt": written(
        TABLE.with_row_index()
        .write_csv(separator=" ", null_value="NA", quote_style="non_numeric")
        .replace('"index" ', "")
    ),
    "joined.csv": written("".join([*LINES[:30], LINES[0], *LINES[30:]])),
    "total.csv": written(CSV + TOTAL),
    "rows.jsonl": TABLE.write_ndjson,
    "rows.jsonl.gz": written(gzip.compress(TABLE.write_ndjson().encode())),
    "keys.ndjson": written(
        TABLE.write_ndjson().replace('"age":null,', "").replace("\n", "\n\n", 3)
    ),
    "rows.feather": lambda path: TABLE.to_pandas().to_feather(path),
    "python.jsonl": written(TABLE.write_ndjson().replace("null", "NaN")),
    "ruled.csv": written("".join([LINES[0], "-,,---,\n", *LINES[1:]])),
    "stops.csv": written(CSV.replace("Oslo", "Oslo.", 2)),
    "stream.arrow": TABLE.write_ipc_stream,
    "shuffled.parquet": lambda path: TABLE.to_pandas().set_axis(range(80, 0, -1)).to_parquet(path),
    "indexed.parquet": lambda path: TABLE.to_pandas().set_axis([5, 1] * 40).to_parquet(path),
    "rows.xlsx": lambda path: workbook(path, rows=ROWS),
    "titled.xlsx": lambda path: workbook(
        path, notes=[["About"], ["Who bought"]], rows=[["Sales"], [], *ROWS[:9], [], *ROWS[9:]]
    ),
}


@quietly
@pytest.mark.parametrize("name", WRITERS)
def test_a_file_of_any_format_trains_and_scores_as_the_frame(name):
    WRITERS[name](Path(name))
    expected, fitted = (torchlogit.fit(data, target="bought") for data in (TABLE, name))
    assert fitted.feature_names == expected.feature_names
    torch.testing.assert_close(fitted.weight, expected.weight)
    torch.testing.assert_close(expected.logits(name), expected.logits(TABLE))


def test_a_byte_order_mark_overrides_the_stated_encoding():
    Path("rows.csv").write_text(CSV.replace("Oslo", "Tromsø"), "utf-8-sig")
    fitted = torchlogit.fit("rows.csv", target="bought", read={"encoding": "cp1252"})
    assert "city=Tromsø" in fitted.feature_names


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_headerless_file_has_numbered_columns_that_keep_their_numbers(suffix):
    table = TABLE.select("bought", "city", "income")
    for name, part in (("rows", table), ("new", table.drop("bought"))):
        part.write_csv(f"{name}.csv", include_header=False)
        workbook(f"{name}.xlsx", rows=part.rows())
    fitted = torchlogit.fit(f"rows{suffix}", target="c1", read={"header": False})
    assert fitted.encoder.wanted() == ["c2", "c3"]
    expected = torchlogit.fit(table, target="bought").logits(table)
    torch.testing.assert_close(fitted.logits(f"new{suffix}"), expected)


def test_a_workbook_keeps_every_digit_its_codes_and_its_dates():
    day = datetime.date(2024, 1, 31)
    rows = [
        [1e-12 / 3 * (1 + x), f"00{x}", day, 1e-12 * (1 + x), y] for x, y in zip(X, Y, strict=True)
    ]
    rows[1][3] = "NA"
    workbook("rows.xlsx", a=[["tiny", "code", "day", "gappy", "y"], *rows], b=[["y"], [1]])
    with pytest.raises(DataError, match='sheets "a", "b".*read.sheet'):
        torchlogit.fit("rows.xlsx", target="y")
    fitted = torchlogit.fit("rows.xlsx", target="y", read={"sheet": "A"})
    assert fitted.classes == [0, 1]
    first = fitted.encode("rows.xlsx")[0].tolist()
    assert first == approx([1e-12 / 3, 1, 0, 19_753, 1e-12, 0], rel=1e-14, abs=0)


def test_standard_input_trains_and_scores(cli, monkeypatch):
    def piped(*words):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CSV.encode())))
        return cli(*words)

    assert piped("train", "-", "--target", "bought", "--out", "run")[0] == 0
    Path("rows.csv").write_text(CSV)
    assert piped("predict", "run", "-")[1] == cli("predict", "run", "rows.csv")[1]
    assert 'standard input has no column "sold"' in piped("train", "-", "--target", "sold")[2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.dta", b"\x72\x02", "a Stata file"),
        ("rows.json", b"[]", "JSON Lines"),
        ("rows.tar.gz", gzip.compress(b"x"), "an archive"),
        ("rows.csv", pickle.dumps(ROWS), "a Python pickle"),
        ("rows.csv", gzip.compress(CSV.encode()), "gzip.*ends in .gz"),
        ("rows.csv", zipped(CSV), "Excel workbook"),
        ("rows", b"PAR1\x15\x04\xff", "is Parquet"),
        ("rows.zip", zipped(CSV, ["train.csv", "test.csv"]), 'holds "train.csv", "test.csv"'),
        ("rows.parquet.gz", gzip.compress(b"x"), "Decompress it"),
        ("rows.xlsx", CSV.encode(), "cannot be read as an Excel workbook"),
        ("rows.csv.xz", b"no", "Cannot read rows.csv.xz"),
        ("rows.csv.zst", zstd.compress(CSV.encode())[:-9], "Cannot read rows.csv.zst"),
        ("rows.feather", b"ARROW1\0\0x", "cannot be read as Arrow"),
        ("rows.jsonl", b'{"bought": 1}\n\n{"bought": }\n', "line 3 is not a JSON object"),
        ("rows.jsonl", b"[1, 2]\n", "line 1 is not a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_refused_as_what_it_is(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        torchlogit.fit(name, target="bought")


def test_rows_in_memory_match_columns_by_name():
    class Mine(pd.DataFrame):
        pass

    fitted = torchlogit.fit(Mine(TABLE.to_pandas()), target="bought")
    turned = TABLE[:, ::-1]
    expected = fitted.logits(TABLE)
    for data in (
        Mine(turned.to_pandas()),
        turned.to_arrow(),
        turned.to_arrow().to_batches()[0],
        turned.to_dicts(),
        turned.to_dict(as_series=False),
        turned.to_pandas().to_records(index=False),
    ):
        torch.testing.assert_close(fitted.logits(data), expected)
    for at in (0, 1):
        for row in (turned.row(at, named=True), turned.to_pandas().iloc[at]):
            torch.testing.assert_close(fitted.logits(row), expected[at : at + 1])


def exact(data, **options):
    return torchlogit.fit(data, target="y", weight_decay=0, **options)


def halves(first, second):
    return [first] * 4 + [second] * 4


@pytest.mark.parametrize(
    ("column", "step"),
    [
        (pd.to_timedelta(halves(100, 900), "ns"), 8e-7),
        (halves(datetime.timedelta(0), datetime.timedelta(minutes=1)), 60),
        (halves(datetime.time(1), datetime.time(2)), 3600),
        (pd.PeriodIndex(halves("2024-01", "2024-03"), freq="M"), 60),
        (pd.PeriodIndex(halves("2023Q4", "2024Q1"), freq="Q"), 92),
        (pd.PeriodIndex(halves("2024-01-03", "2024-01-10"), freq="W"), 7),
        (pd.PeriodIndex(halves("2024Q1", "2024Q2"), freq="Q-MAR"), 91),
        (pd.PeriodIndex(halves("2023", "2024"), freq="Y-JUN"), 365),
        (pd.PeriodIndex(halves("2024-01-03", "2024-01-10"), freq="W-FRI"), 7),
        (halves(Decimal("1.200"), Decimal("3.000")), 1.8),
        (
            pd.array(
                halves(datetime.date(2024, 1, 1), datetime.date(2024, 1, 3)), "date32[pyarrow]"
            ),
            2,
        ),
        (pd.array(halves(3, 5), "UInt8"), 2),
        (pd.to_datetime(halves("2024-01-01 00:00+05:30", "2024-01-03 00:00+05:30")), 2),
        (pd.array(halves(Decimal(1), Decimal(3)), pd.ArrowDtype(pa.decimal256(20, 2))), 2),
    ],
)
def test_typed_columns_mean_the_same_in_a_frame_and_in_its_files(column, step):
    frame = pd.DataFrame({"v": column, "y": Y})
    frame.to_parquet("rows.parquet")
    frame.to_feather("rows.feather")
    fitted = exact(frame)
    assert fitted.weight.item() == approx(np.log(9) / step)
    for data in ("rows.parquet", "rows.feather", pa.table(frame)):
        torch.testing.assert_close(fitted.encode(data), fitted.encode(frame))


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
def test_periods_are_dates_where_pyarrow_does_not_know_them(write):
    """As in a process where pandas has not yet read or written an Arrow table."""
    frame = pd.DataFrame({"v": pd.PeriodIndex(halves("2024-01", "2024-03"), freq="M"), "y": Y})
    path = "rows.parquet" if write is parquet.write_table else "rows.feather"
    table = pa.table(frame)
    write(table, path)
    pa.unregister_extension_type("pandas.period")
    try:
        assert exact(path).weight.item() == approx(np.log(9) / 60)
    finally:
        pa.register_extension_type(table["v"].type)


def test_row_groups_may_have_more_levels_together_than_their_codes_can_count():
    levels = [[f"{group}-{at // 5}" for at in range(400)] for group in "ab"]
    parts = [
        pd.DataFrame({"c": pd.Categorical(each), "y": [0, 1, 0, 0, 1] * 80}) for each in levels
    ]
    with parquet.ParquetWriter("rows.parquet", pa.table(parts[0]).schema) as writer:
        for part in parts:
            writer.write_table(pa.table(part))
    fitted = torchlogit.fit("rows.parquet", target="y")
    assert len(fitted.feature_names) == 160
    assert (
        fitted.encode("rows.parquet").to_dense().equal(fitted.encode(pd.concat(parts)).to_dense())
    )


def test_sparks_far_dates_keep_their_year():
    days = halves(datetime.datetime(1650, 1, 1), datetime.datetime(9999, 12, 31))
    table = pa.table({"v": days, "y": Y})
    parquet.write_table(table, "rows.parquet", use_deprecated_int96_timestamps=True)
    assert exact("rows.parquet").weight.item() * (days[-1] - days[0]).days == approx(np.log(9))


def test_a_column_with_no_name_is_called_by_its_place():
    columns = {"y": Y, "": halves(3.0, 5.0)}
    frame = pl.DataFrame(columns)
    files = {"rows.csv": frame.write_csv, "rows.jsonl": frame.write_ndjson}
    files |= {"rows.parquet": frame.write_parquet, "rows.arrow": frame.write_ipc}
    for path, write in files.items():
        write(path)
    for data in (*files, columns, frame, frame.to_arrow(), pd.DataFrame(columns)):
        fitted = exact(data)
        assert fitted.feature_names == ["(column 2)"]
        assert fitted.weight.item() == approx(np.log(9) / 2)
        assert exact(data, features=[""]).weight.equal(fitted.weight)


SIZE = enum.Enum("Size", {"small": "s", "large": "l"}, type=str)


@pytest.mark.parametrize(
    "cells", [[SIZE.small, SIZE.large], *(["s", gap] for gap in (np.float32("nan"), np.nan, pd.NA))]
)
def test_objects_mean_the_same_in_a_frame_and_in_a_dict(cells):
    columns = {"v": halves(*cells), "y": Y}
    frame = pd.DataFrame(columns).assign(v=pd.Series(columns["v"], dtype=object))
    fitted = torchlogit.fit(frame, target="y")
    assert fitted.feature_names == torchlogit.fit(columns, target="y").feature_names
    assert fitted.logits(columns).equal(fitted.logits(frame))


def test_declared_orders_survive_every_container():
    frame = pd.DataFrame(
        {
            "dose": pd.Categorical(halves("high", "low"), ["low", "high"], ordered=True),
            "y": pd.Categorical(np.where(Y, "case", "control"), ["control", "case"], ordered=True),
        }
    )
    frame.to_parquet("rows.parquet")
    frame.to_feather("rows.feather")
    for data in (frame, "rows.parquet", "rows.feather", pa.table(frame)):
        fitted = exact(data)
        assert (fitted.positive, fitted.feature_names) == ("case", ["dose=high"])


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical([1, 2, 3, None] * 2),
        pd.Categorical(["a", "b", None, "a"] * 2),
        pd.cut([1, 2, 3, 4] * 2, [0, 2, 4]),
    ],
    ids=["numbers", "texts", "intervals"],
)
def test_a_pandas_categorical_stays_one_in_arrow(column):
    frame = pd.DataFrame({"v": column, "y": Y})
    frame.to_feather("rows.feather", chunksize=3)
    expected = torchlogit.fit(frame, target="y")
    files = [] if column.categories.dtype.name.startswith("interval") else ["rows.feather"]
    for data in (*files, pa.table(frame), {"v": column, "y": Y}):
        fitted = torchlogit.fit(data, target="y")
        assert fitted.feature_names == expected.feature_names
        torch.testing.assert_close(fitted.logits(data), expected.logits(frame))


@pytest.mark.parametrize(
    "column",
    [
        halves(datetime.time(1), datetime.time(2, 30)),
        pd.to_timedelta(halves(1, 30), "h"),
        pd.PeriodIndex(halves("2023-11", "2024-03"), freq="M"),
        pd.PeriodIndex(halves("2023Q4", "2024Q2"), freq="Q"),
    ],
    ids=["times", "durations", "months", "quarters"],
)
def test_a_model_scores_its_own_frame_saved_as_text(column):
    frame = pd.DataFrame({"v": column, "y": Y})
    frame.to_csv("rows.csv", index=False)
    fitted = exact(frame)
    torch.testing.assert_close(fitted.encode("rows.csv"), fitted.encode(frame))


def test_a_workbooks_times_are_seconds_and_a_codebook_is_passed_over():
    times = halves(datetime.time(1), datetime.timedelta(hours=30))
    codebook = [["name", "meaning"], ["v", "time"], ["y", "outcome"]]
    workbook("rows.xlsx", codebook=codebook, rows=[["v", "y"], *zip(times, Y, strict=True)])
    fitted = exact("rows.xlsx")
    assert fitted.encode("rows.xlsx")[[0, -1], 0].tolist() == [3600, 108_000]
    assert [type(label) for label in fitted.classes] == [int, int]


def test_a_folders_files_are_found_by_content_and_read_by_number():
    Path("rows").mkdir()
    for at in range(11):
        pl.DataFrame({"x": [at / 2], "y": [at % 2]}).write_parquet(f"rows/part.{at}")
    fitted = torchlogit.fit("rows", target="y")
    assert fitted.encode("rows")[:, 0].tolist() == [at / 2 for at in range(11)]


def test_na_is_a_level_where_the_source_has_nulls_of_its_own():
    frame = pl.DataFrame({"region": halves("EU", "NA"), "y": Y})
    fitted = exact(frame)
    assert fitted.feature_names == ["region=NA"]
    frame.write_csv("rows.csv")
    assert fitted.predict_proba("rows.csv")[-1, 1].item() == approx(0.75)
    assert torchlogit.fit(frame, target="region").classes == ["EU", "NA"]


@pytest.mark.parametrize(
    ("trained", "scored"),
    [((False, True), (0, 1)), (("No", "Yes"), (False, True)), (("02139", "07001"), (2139, 7001))],
)
def test_a_level_is_known_after_a_trip_through_another_program(trained, scored):
    fitted = exact(pl.DataFrame({"v": halves(*trained), "y": Y}))
    assert fitted.predict_proba({"v": scored})[:, 1].tolist() == approx([0.25, 0.75])


def test_a_column_of_vectors_is_the_matrix_of_them():
    vectors = np.random.default_rng(0).normal(size=(100, 70))
    y = vectors[:, 0] > vectors[::-1, 0]
    expected = torchlogit.fit(vectors, y)
    pl.DataFrame({"e": vectors.tolist(), "y": y}).write_ndjson("rows.jsonl")
    frames = (pd.DataFrame({"e": list(vectors), "y": y}), pl.DataFrame({"e": vectors, "y": y}))
    for data in (*frames, "rows.jsonl"):
        fitted = torchlogit.fit(data, target="y")
        torch.testing.assert_close(fitted.weight, expected.weight, atol=1e-6, rtol=0)
    assert fitted.explain(frames[1]).columns == ["baseline", "e"]
    torch.testing.assert_close(fitted.logits({"e": vectors[0]}), fitted.logits(frames[0][:1]))
    with pytest.raises(DataError, match='row 1, column "e" has 2 numbers, but other rows have 70'):
        fitted.predict([{"e": vectors[0]}, {"e": [1, 2]}])


def test_lists_of_texts_are_tags_as_features_and_multi_label_as_a_target():
    lists = [["a", "b"], [], ["b", "b"], ["c"]] * 2
    frame = pl.DataFrame({"tags": lists, "y": Y})
    expected = [[1, 1, 0], [0, 0, 0], [0, 1, 0], [0, 0, 1]] * 2
    assert torchlogit.fit(frame, target="y").encode(frame).tolist() == expected
    fitted = torchlogit.fit(frame, target="tags")
    assert fitted.classes == ["a", "b", "c"]
    assert fitted.scored(frame[:3]).targets.tolist() == expected[:3]


def test_a_libsvm_file_can_be_multi_label():
    Path("rows.libsvm").write_text("1,2 1:1 2:0.5\n2 1:0.2\n1,10 2:1\n 1:0.7 2:0.1\n" * 4)
    fitted = torchlogit.fit("rows.libsvm")
    assert fitted.classes == [1, 2, 10]
    Path("new.libsvm").write_text("10 1:1\n2 2:1\n")
    assert fitted.scored("new.libsvm").targets.tolist() == [[0, 0, 1], [0, 1, 0]]


def test_partitions_keep_their_types_and_nulls():
    frame = pl.DataFrame({"x": [*X, 0], "town": ["a/b c", "d"] * 4 + ["d"], "y": [*Y, None]})
    frame.to_pandas().astype({"y": "Int64"}).to_parquet("rows", partition_cols=["y", "town"])
    with pytest.warns(DataWarning, match="1 row with no label"):
        fitted = torchlogit.fit("rows", target="y")
    assert (fitted.classes, fitted.feature_names) == ([0, 1], ["x", "town=a/b c", "town=d"])


@pytest.mark.parametrize("order", [1, -1])
def test_which_file_comes_first_decides_nothing(order):
    parts = [{"late": [None] * 8, "code": [94110] * 8}, {"late": X, "code": ["02139"] * 8}]
    Path("rows").mkdir()
    for at, part in enumerate(parts[::order]):
        pl.DataFrame({**part, "y": Y}).write_parquet(f"rows/{at}.parquet")
    names = torchlogit.fit("rows", target="y").feature_names
    assert names == ["late", "late=(missing)", "code=02139", "code=94110"]


@pytest.mark.parametrize("marker", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/x"])
def test_a_versioned_table_is_not_read_file_by_file(marker):
    Path("rows", marker).parent.mkdir(parents=True)
    Path("rows", marker).touch()
    TABLE.write_parquet("rows/old.parquet")
    with pytest.raises(DataError, match="(Delta|Iceberg|Hudi) table"):
        torchlogit.fit("rows", target="bought")


def test_duplicate_names_matter_only_where_they_are_used():
    Path("rows.csv").write_text(
        "x,note,note,y\n" + "".join(f"{x},a,b,{y}\n" for x, y in zip(X, Y, strict=True))
    )
    frame = pd.read_csv("rows.csv").set_axis(["x", "note", "note", "y"], axis=1)
    for data in ("rows.csv", frame):
        for options in ({"features": ["x"]}, {"ignore": ["note"]}):
            assert exact(data, **options).logits(data)[-1].item() == approx(np.log(3))
        with pytest.raises(DataError, match='duplicate columns, "note" and "note"'):
            exact(data)


@given(st.integers(1, 60), st.integers(1, 25), st.integers(1, 25), st.integers(1, 4), st.booleans())
def test_each_row_is_read_once_however_groups_blocks_and_ranks_fall(
    rows, group, block, ranks, is_arrow
):
    table = pa.table({"n": range(rows)})
    if is_arrow:
        feather.write_feather(table, name := "rows.arrow", chunksize=group)
    else:
        parquet.write_table(table, name := "rows.parquet", row_group_size=group)
    with mock.patch.object(columnar, "block_rows", return_value=block):
        blocks = [
            each
            for rank in range(ranks)
            for each in open_source(name, ReadOptions(), [], ranks=Ranks(rank, ranks)).load()
        ]
    assert [n for each in blocks for n in each.frame["n"]] == list(range(rows))
    assert [n - 1 for each in blocks for n in each.numbers] == list(range(rows))


def test_a_parquet_page_that_fails_its_checksum_is_refused():
    table = pa.table({"n": [1234.5, 2, 3, 4], "y": [0, 1, 0, 1]})
    parquet.write_table(table, "rows.parquet", compression="none", write_page_checksum=True)
    content = Path("rows.parquet").read_bytes()
    Path("rows.parquet").write_bytes(content.replace(np.float64(1234.5).tobytes(), bytes(8), 1))
    with pytest.raises(DataError, match="rows.parquet cannot be read as Parquet.*checksum"):
        torchlogit.fit("rows.parquet", target="y")
