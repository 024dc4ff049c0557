"""Known numbers and dates, written in each spelling, are read back or refused by name."""

import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import torchlogit
from torchlogit import DataError
from torchlogit.data.features import schema
from torchlogit.data.sources import delimited
from torchlogit.data.sources.opening import open_source
from torchlogit.options.groups import Options, ReadOptions

EPOCH = datetime.date(1970, 1, 1)


def opened(cells, name="v", separator="\t", beside=None, **read):
    columns = {name: cells, "other": beside or ["a"] * len(cells)}
    pl.DataFrame(columns).write_csv("rows.csv", separator=separator)
    return open_source("rows.csv", ReadOptions(**read), [name])


def field_of(cells, **how):
    with torchlogit.errors.muted():
        return schema.infer(opened(cells, **how), Options(), [])[0]


def values_of(cells, **how):
    table = opened(cells, **how)
    fields = schema.infer(table, Options(), [])
    blocks = schema.typed(table, fields).blocks()
    return [value for block in blocks for value in block.cells(fields[0].name)]


def days(*dates):
    return [(datetime.date.fromisoformat(each) - EPOCH).days for each in dates]


MARKS = [("", "."), ("", ","), (",", "."), (".", ","), (" ", ","), ("'", "."), ("\u202f", ",")]
UNITS = ["{}", "${}", "{} €", "£ {}", "{}%", "{} %", "EUR {}", "{} kr", "R$ {}", "₹{}"]
SIGNS = ["-{}", "({})", "{}-", "\N{MINUS SIGN}{}"]


@settings(max_examples=80)
@given(
    cents=st.lists(st.integers(-(10**10), 10**10), min_size=2, max_size=6),
    marks=st.sampled_from(MARKS),
    unit=st.sampled_from(UNITS),
    sign=st.sampled_from(SIGNS),
    sign_inside=st.booleans(),
)
def test_signs_brackets_units_and_marks_compose(cents, marks, unit, sign, sign_inside):
    def written(amount):
        digits = f"{abs(amount) / 100:,.2f}".translate({ord(","): marks[0], ord("."): marks[1]})
        if amount >= 0:
            return unit.format(digits)
        return unit.format(sign.format(digits)) if sign_inside else sign.format(unit.format(digits))

    scale = 10_000 if "%" in unit else 100
    assert values_of([*map(written, cents)]) == approx([each / scale for each in cents], rel=1e-12)


@settings(max_examples=40)
@given(
    wholes=st.lists(st.integers(2, 10**7), min_size=2, max_size=5),
    grouping=st.sampled_from(",."),
    unit=st.sampled_from(["{} €", "{} kr"]),
)
def test_whole_amounts_are_right_or_refused(wholes, grouping, unit):
    cells = [unit.format(f"{each:,}".replace(",", grouping)) for each in wholes]
    if 1000 <= max(wholes) < 10**6:
        with pytest.raises(DataError, match='column "v".*read.decimal'):
            values_of(cells)
    else:
        assert values_of(cells) == wholes
    assert values_of(cells, decimal="." if grouping == "," else ",") == wholes


@pytest.mark.parametrize(
    ("cells", "how", "expected"),
    [
        (["$67,349 ", "$950"], {}, [67_349, 950]),
        ([" $(1,200.00)", " $-   "], {}, [-1200, 0]),
        (["1,20,000.5", "3"], {}, [120_000.5, 3]),
        (["1.234", "5.670"], {}, [1.234, 5.67]),
        (["950", "1.200"], {"beside": ["0,5", "1,5"]}, [950, 1200]),
        (["950", "1.200"], {"beside": ["0.5", "1.5"], "separator": ";"}, [950, 1.2]),
        (["12%", "0"], {}, [0.12, 0]),
        (["1e-3", "2.5E+2", "1e+05"], {}, [0.001, 250, 100_000]),
        (["007.5", "010"], {}, [7.5, 10]),
        (["14-Mar-55", "14-Mar-05"], {"latest_year": 2024}, days("1955-03-14", "2005-03-14")),
        (["14-Mar-55", "14-Mar-05"], {"latest_year": 2099}, days("2055-03-14", "2005-03-14")),
        (["14-Mar-95", "14-Mar-05"], {}, days("1995-03-14", "2005-03-14")),
        (["95/01/31", "96/02/13"], {}, days("1995-01-31", "1996-02-13")),
        (["24/01/15", "24/02/03"], {"year_first": True}, days("2024-01-15", "2024-02-03")),
        (["31/01/24", "01/02/24"], {}, days("2024-01-31", "2024-02-01")),
        (["12,-", "1.200,- €", "15,50"], {}, [12, 1200, 15.5]),
        (["01:00:00", "1 days 00:00:01.5"], {}, [3600, 86_401.5]),
        (["20231231", "20240101"], {"name": "order_date"}, days("2023-12-31", "2024-01-01")),
        (["01JAN2020", "3rd of Sept 2021"], {}, days("2020-01-01", "2021-09-03")),
    ],
)
def test_the_column_settles_its_spelling(cells, how, expected):
    assert values_of(cells, **how) == approx(expected)


@pytest.mark.parametrize(
    ("cells", "how", "message"),
    [
        (["950", "1.200"], {}, '"1.200".*read.decimal'),
        (["1.234", "5.678"], {"separator": ";"}, "read.decimal"),
        (["1,234 $", "5,678 $"], {}, "read.decimal"),
        (["12%", "15"], {}, 'line 3.*"15" is not in the unit of "12%"'),
        (["$5", "€6"], {}, "not in the unit"),
        (["14-Mar-85", "14-Mar-55"], {}, 'line 3.*"14-Mar-55".*read.latest_year'),
        (["24/01/15", "24/02/03"], {}, "read.year_first"),
        (["24-01-15", "23-01-16"], {}, "read.year_first"),
        ([f"{year}-06-01" for year in range(13, 25)], {}, "read.year_first"),
        (["$1.200", "$25.000"], {}, "read.decimal"),
        (["1", "2", "3", "(-4)"], {}, "is not a number"),
        (["1", "2", "3", "4$5"], {}, "is not a number"),
        (["1", "2", "3", "<80"], {}, '"<80" is not a number.*read.missing'),
        ([*map(str, range(100, 130)), *["unknown", "refused"] * 20], {}, "read.missing"),
        (["2024-01-01", "2024-01-02", "2024-02-30"], {}, '"2024-02-30" is not a date'),
        (["2024-01-01", "2024-01-02", "2024-01-03 25:00"], {}, "is not a date"),
    ],
)
def test_two_readings_are_refused_by_name(cells, how, message):
    with pytest.raises(DataError, match=message):
        values_of(cells, **how)


@pytest.mark.parametrize(
    "cells",
    [
        ["1.2.10", "13.2.11"],
        ["10.0.0.1", "10.0.0.2"],
        ["Marketing 3 2020", "Decision 1 10"],
        ["1 2 30", "13 2 20"],
        ["12E3", "14E2"],
        ["+4712345678", "+4787654321"],
        ["1-5", "6-10"],
        ["12345678", "01012020"],
    ],
)
def test_what_only_resembles_a_number_or_date_is_a_category(cells):
    assert field_of(cells).kind == "category"


DATE_FORMS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%y", "%d %b %y", "%B %d, %Y"]


@settings(max_examples=50)
@given(
    dates=st.lists(st.dates(datetime.date(1928, 1, 1), datetime.date(2026, 1, 1)), min_size=1),
    form=st.sampled_from(DATE_FORMS),
)
def test_dates_are_right_or_refused_and_an_option_settles_them(dates, form):
    dates = [each for each in dates if "%y" not in form or each.year > 1968 or each.year < 1960]
    dates = [each for each in dates if each.year > 1950] or [EPOCH]
    cells, expected = [each.strftime(form) for each in dates], [(d - EPOCH).days for d in dates]
    try:
        assert values_of(cells) == expected
    except DataError as error:
        assert "read." in str(error)
    assert values_of(cells, day_first=form[1] == "d", latest_year=2026) == expected


def test_read_missing_matches_a_value_in_any_spelling():
    assert np.isnan(values_of(["1,5", "-999,0"], missing=[-999])[1])
    frame = pl.DataFrame({"d": [datetime.datetime(year, 1, 1) for year in (1900, 2020, 2021)]})
    fitted = torchlogit.fit(frame, [0, 1, 0], read={"missing": ["1900-01-01"]})
    assert fitted.encode(frame)[:, 1].tolist() == [1, 0, 0]


def test_a_typed_number_among_texts_keeps_its_point():
    Path("train.csv").write_text("v;o;y\n1.200,5;0,5;0\n1,5;2,5;1\n;1,0;1\n")
    fitted = torchlogit.fit("train.csv", target="y")
    assert fitted.encode({"v": [1.125, "NA"], "o": [1, 1]})[0, 0].item() == 1.125
    Path("new.jsonl").write_text('{"v": 1.125, "o": 1}\n{"v": "NA", "o": 1}\n')
    Path("new.csv").write_text("v,o\n1.125,1.5\n")
    for name in ("new.jsonl", "new.csv"):
        with pytest.raises(DataError, match="read.decimal"):
            fitted.encode(name)


def test_a_file_to_score_must_keep_the_currency():
    fitted = torchlogit.fit({"v": ["$5", "$15"]}, [0, 1])
    with pytest.raises(DataError, match='"€7" is not in the unit of the training data'):
        fitted.predict({"v": "€7"})


def test_read_missing_lets_marks_through_in_any_kind_of_column():
    cells = ["1", "Unknown", "<80", "-999.0", "4"]
    found = values_of(cells, missing=["unknown", "<80", -999])
    assert found == approx([1, np.nan, np.nan, np.nan, 4], nan_ok=True)
    frame = pl.DataFrame({"n": [1, -999, 3, 5], "c": [*"aab", "unknown"], "y": [0, 1, 0, 1]})
    fitted = torchlogit.fit(frame, target="y", read={"missing": ["unknown", "-999"]})
    assert fitted.feature_names == ["n", "n=(missing)", "c=a", "c=b", "c=(missing)"]
    assert fitted.encode(frame)[1].tolist() == [3, 1, 1, 0, 0]


COLUMNS = {
    "zip": ["94110", "60614"] * 100 + ["02139"] * 3,
    "late": [None] * 200 + ["1.5", "2", "7"],
    "amount": ["1,200"] * 200 + ["3,5"],
    "day": ["01/02/2024"] * 200 + ["13/02/2024"],
    "counter": [str(each) for each in range(1, 201)],
    "title": [f"job{each}" for each in range(150)] + ["nurse", "clerk"] * 20,
    "name": [f"person{each}" for each in range(200)],
}
FIELDS = {
    "zip": ("category", None),
    "late": ("number", "1234.5"),
    "amount": ("number", "1234,5"),
    "day": ("date", "day first"),
    "counter": ("unused", "an identifier"),
    "title": ("category", None),
    "name": ("unused", "an identifier"),
}


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("seed", range(3))
def test_a_columns_kind_depends_on_neither_row_order_nor_chunks(monkeypatch, column, seed):
    cells = COLUMNS[column]
    if seed:
        cells = [cells[at] for at in np.random.default_rng(seed).permutation(len(cells))]
    for size, stream in ((2**20, False), (150, False), (400, True)):
        monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", size)
        field = field_of(cells, stream=stream)
        assert (field.kind, field.detail) == FIELDS[column]


def test_a_file_to_score_is_settled_by_all_of_its_rows(monkeypatch):
    Path("train.csv").write_text("d,y\n13/01/2024,0\n14/02/2024,1\n")
    fitted = torchlogit.fit("train.csv", target="y")
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 100)
    Path("new.csv").write_text("d\n" + "01/02/2024\n" * 30 + "01/13/2024\n")
    assert fitted.encode("new.csv")[0].tolist() == days("2024-01-02")


random = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("patient_id", random.integers(10**6, 10**6 + 2000, 500), "unused"),
        ("CustomerID", np.repeat(np.arange(100) * 7, 5), "unused"),
        ("account no", random.integers(10**6, 10**7, 500), "unused"),
        ("store_id", random.integers(1, 9, 500), "category"),
        ("zip", random.integers(10_000, 10_100, 500), "category"),
        ("has_id", random.integers(0, 2, 500), "number"),
        ("paid", random.integers(10**6, 10**7, 500), "number"),
        ("price index", random.integers(90, 130, 500), "number"),
        ("Unnamed: 0", [0, 1, 2, 0, 5, 7], "unused"),
    ],
)
def test_whole_numbers_under_an_ids_name_are_not_measurements(name, values, kind):
    assert field_of([str(each) for each in values], name=name).kind == kind
