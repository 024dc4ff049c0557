"""A workbook's cells keep their types, and a file's odd rows and columns do no silent harm."""

import datetime
import json
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import xlsxwriter

import torchlogit
from torchlogit import DataError, DataWarning, OptionWarning

Y = [0, 1, 1, 0, 1] * 12


def book_of(cells, **others):
    book = openpyxl.Workbook()
    for row in [["v", *others, "y"], *zip(cells, *others.values(), Y, strict=True)]:
        book.active.append(row)
    return book


def values_in(book, **options):
    book.save("rows.xlsx")
    return torchlogit.fit("rows.xlsx", target="y", **options).encode("rows.xlsx")[:3, 0].tolist()


def csv_of(cells):
    Path("rows.csv").write_text("v;y\n" + "".join(map("{};{}\n".format, cells, Y)))
    return "rows.csv"


def test_text_follows_the_decimal_mark_and_numbers_keep_their_value():
    book = book_of(["1.234", 1.234, "2,5"] * 20)
    assert values_in(book, read={"decimal": ","}) == [1234, 1.234, 2.5]
    with pytest.raises(DataError, match="row 3.*decimal or a thousands mark"):
        values_in(book_of(["950", "1.200", "2.517"] * 20))


@pytest.mark.parametrize("from_1904", [False, True])
def test_durations_are_seconds_however_long(from_1904):
    book = book_of([*(datetime.timedelta(hours=40 * at) for at in range(59)), "NA"])
    if from_1904:
        book.epoch = openpyxl.utils.datetime.CALENDAR_MAC_1904
    assert values_in(book) == [0, 144_000, 288_000]


def test_a_merged_cell_fills_its_rows():
    book = book_of([None if at % 20 else 5 + at for at in range(60)])
    for top in (2, 22, 42):
        book.active.merge_cells(f"A{top}:A{top + 19}")
    assert values_in(book) == [5, 5, 5]


def test_a_hidden_sheet_is_read_only_by_name():
    book = book_of(np.arange(60) / 2)
    old = book.copy_worksheet(book.active)
    old.title, old.sheet_state, old["A2"] = "old", "hidden", 7.5
    book.active.insert_rows(1)
    book.active["A1"], book.active["B1"] = "Survey", "wave 2"
    assert values_in(book)[0] == 0
    assert values_in(book, read={"sheet": "old"})[0] == 7.5


DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(2 * at) for at in range(60)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([1.5, *["#NAME?"] * 59], r'row 3, column "v": #NAME\? is an error'),
        ([datetime.time(1, 30), 1.5, 3] * 20, 'row 2, column "v": 01:30:00 is a time'),
        ([DAYS[20], 45292, DAYS[21]] * 20, 'row 3, column "v": 45292.* is a number'),
        ([1.5, "=A2*2", 2.5] * 20, 'row 3, column "v" has a formula with no saved value'),
        (
            [d.replace(day=d.month, month=d.day) if d.day <= 12 else f"{d:%d/%m/%Y}" for d in DAYS],
            'row 8, column "v": "13/01/2024" is text, among dates',
        ),
    ],
)
def test_a_spoilt_column_is_refused_unless_it_is_ignored(cells, message):
    book = book_of(cells, other=np.arange(60) / 2)
    with pytest.raises(DataError, match=message):
        values_in(book)
    assert values_in(book, ignore=["v"]) == [0, 0.5, 1]


def test_errors_can_mean_missing_and_are_no_level_in_a_csv():
    cells = [1.0, 3.0, "#DIV/0!"] * 20
    assert values_in(book_of(cells), read={"missing": "#DIV/0!"}) == [1, 3, 2]
    with pytest.raises(DataError, match="spreadsheet error #DIV/0!"):
        torchlogit.fit(csv_of(cells), target="y")


def test_a_far_format_and_a_stray_cell_are_no_columns():
    book = book_of(np.arange(60) / 2)
    book.active["AZ1048576"].number_format = "0.0"
    book.active["C30"] = 7
    book.save("rows.xlsx")
    with pytest.warns(DataWarning, match="a few stray cells"):
        assert torchlogit.fit("rows.xlsx", target="y").feature_names == ["v"]


def test_rows_can_be_skipped_by_count_or_by_number():
    rows = [[2024, 1], ["v", "y"], ["kg", "outcome"], *zip(np.arange(60) / 2, Y, strict=True)]
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save("rows.xlsx")
    Path("rows.csv").write_text("".join(f"{v},{y}\n" for v, y in rows))
    for path in ("rows.csv", "rows.xlsx"):
        with pytest.raises(DataError, match="line 1 above it looks like a row.*read.skip"):
            torchlogit.fit(path, target="y")
        with pytest.raises(DataError, match="(line|row) 3"):
            torchlogit.fit(path, target="y", read={"skip": 1})
        fitted = torchlogit.fit(path, target="y", read={"skip": [1, 3]})
        assert fitted.evaluate(path, read={"skip": [1, 3]})["rows"] == 60
    assert len(fitted.predict(csv_of(range(60)))) == 60  # as the model does not go on skipping


@pytest.mark.parametrize(
    "text", ["Putts made at each distance\nx n y\n{}", "# a script, version 2, seed 3\nx,n,y\n{}"]
)
def test_a_title_may_have_as_many_pieces_as_the_header(text):
    rows = "2 100 93\n4 90 70\n6 80 45\n8 60 20\n"
    Path("rows.txt").write_text(text.format(rows.replace(" ", ",") if "#" in text else rows))
    assert torchlogit.fit("rows.txt", target="y", trials="n").feature_names == ["x"]


def test_codes_and_multiple_answers_are_not_taken_for_decimals():
    codes = csv_of(["008.45", "250.1", "250.10", "250.1"] * 15)
    assert len(torchlogit.fit(codes, target="y").feature_names) == 3
    with pytest.raises(DataError, match='"1,3" may be two answers'):
        torchlogit.fit(csv_of(["1", "1,3", "2", "2,3"] * 15), target="y")
    for decimals in (["1", "1,5", "2", "2,5"], ["1", "1,3", "1,7", "2"]):
        assert torchlogit.fit(csv_of(decimals * 15), target="y").feature_names == ["v"]


def test_the_zeros_that_xlsxwriter_saves_for_formulas_are_no_values():
    with xlsxwriter.Workbook("rows.xlsx") as book:
        sheet = book.add_worksheet()
        for at, row in enumerate([[1.125, "y"], *zip([1.5, "=A2*2", 2.5] * 20, Y, strict=True)]):
            sheet.write_row(at, 0, row)
    with pytest.raises(DataError, match='row 3, column "1.125" has a formula with no saved value'):
        torchlogit.fit("rows.xlsx", target="y")


def test_json_may_have_nested_objects_and_lists_of_numbers_as_labels():
    def fit(labels):
        rows = [{"x": at % 7, "meta": {"a": 1}, "y": labels[at % 3]} for at in range(60)]
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with pytest.warns(DataWarning, match=r'"meta" \(nested objects'):
            return torchlogit.fit("rows.jsonl", target="y")

    listed, marked = fit([[0], [0, 2], [1]]), fit([[1, 0, 0], [1, 0, 1], [0, 1, 0]])
    assert listed.classes == [0, 1, 2] and listed.weight.allclose(marked.weight)


def test_a_relabel_key_that_no_row_has_is_named():
    with pytest.warns(OptionWarning, match='relabel names "por", which no row has'):
        torchlogit.fit(np.arange(60.0)[:, None], ["good", "poor"] * 30, relabel={"por": "bad"})
