"""Data read in chunks gives the model of the same data in memory."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from pytest import approx
from support import mixed_table, problem

import torchlogit
from torchlogit.data.features import array_encoder
from torchlogit.data.sources import columnar, delimited
from torchlogit.data.sources.opening import open_source
from torchlogit.fitting.training import loaders
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks

pytestmark = [
    pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning"),
    pytest.mark.usefixtures("blank_plots"),
]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 20_000)
    monkeypatch.setattr(array_encoder, "_CPU_ENTRIES", 2000)
    monkeypatch.setattr(loaders, "_BUFFER_ENTRIES", 4000)
    monkeypatch.setattr(loaders, "_RUN_ENTRIES", 40)
    for module in (delimited, columnar):
        monkeypatch.setattr(module, "STREAM_BYTES", 1000)


def write(table):
    table.write_csv("rows.csv")
    Path("rows").mkdir()
    for number, part in enumerate(table.iter_slices(700)):
        part.write_parquet(f"rows/part-{number}.parquet")


@pytest.mark.parametrize("path", ["rows.csv", "rows"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"categorical": ["shop"], "validation": 0.2, "weight_decay": "auto"},
        {"l1": 0.01, "threshold": "f1"},
    ],
)
def test_a_large_table_streams_by_itself_to_the_same_model(path, options):
    table = mixed_table(3000).with_columns(shop=pl.int_range(3000) % 97).sort("bought", "city")
    write(table)
    streamed, held = (torchlogit.fit(data, target="bought", **options) for data in (path, table))
    assert streamed.open(path).streamed
    torch.testing.assert_close(streamed.weight, held.weight, atol=1e-8, rtol=1e-6)
    torch.testing.assert_close(streamed.logits(path), held.logits(table), atol=1e-6, rtol=0)
    assert streamed.threshold == approx(held.threshold)


def test_the_holdout_and_predictions_stream_too(cli):
    write(mixed_table(3000).with_row_index("id"))
    found = []
    for stream in ("true", "false"):
        cli("train", "rows.csv", "--target", "bought", "--read.stream", stream, "--out", stream)
        cli(
            "predict",
            stream,
            "rows.csv",
            "--read.stream",
            stream,
            "--keep",
            "id",
            "--out",
            "out.csv",
        )
        assert pl.read_csv("out.csv")["id"].to_list() == list(range(3000))
        found.append(
            [
                json.loads(Path(stream, "metrics.json").read_text())["log_loss"],
                *pl.read_csv("out.csv")["p_yes"],
            ]
        )
    assert found[0] == approx(found[1])


def test_an_error_in_a_later_chunk_has_its_own_line():
    Path("rows.csv").write_text(mixed_table(3000).write_csv() + "4O,Oslo,1,no\n")
    with pytest.raises(torchlogit.DataError, match='line 3002, column "age"'):
        torchlogit.fit("rows.csv", target="bought")


def test_a_source_words_the_place_of_any_row():
    def place(data, *row_and_column):
        return open_source(data, ReadOptions(), ["bought"]).place(*row_and_column)

    table = mixed_table(3000)
    write(table)
    Path("titled.csv").write_text("A title\n" + table.write_csv().replace("\n", "\n\n", 1))
    assert place("rows.csv", 2999, "age") == 'rows.csv, line 3001, column "age"'
    assert place("titled.csv", 2999, None) == "titled.csv, line 3003"
    assert place("rows", 700, None) == f"{Path('rows/part-1.parquet')}, row 1"
    assert place(table, 7, "age") == 'the data frame, row 7, column "age"'
    assert place(np.zeros((9, 2)), 7, None) == "x, row 7 (from 0)"


def test_a_row_on_another_rank_is_placed_by_its_number():
    class SecondOfTwo(Ranks):
        def gather(self, value):
            return [[(0, 50, None)], value]

    table = open_source(mixed_table(100), ReadOptions(), [], ranks=SecondOfTwo(1, 2))
    table.collect(lambda block: None)
    assert table.place(60, None) == "the data frame, row 60"
    assert table.place(7, "age") == 'the data frame, data row 8, column "age"'


def test_folders_partitioned_by_a_column_keep_it():
    table = mixed_table().sort("bought")
    table.write_parquet("rows", partition_by="bought")
    for label in ("no", "yes"):  # as Spark writes them: the column is in the path alone
        for file in Path(f"rows/bought={label}").iterdir():
            pl.read_parquet(file, hive_partitioning=False).drop(
                "bought", strict=False
            ).write_parquet(file)
    torch.testing.assert_close(
        *(torchlogit.fit(data, target="bought").weight for data in ("rows", table))
    )


def test_memory_mapped_arrays_give_the_same_model():
    x, y = problem(3000, 6, 3)
    np.save("x.npy", x)
    np.save("y.npy", y)
    expected = torchlogit.fit(x, y, validation=0.2)
    for data in (("x.npy", "y.npy"), (np.load("x.npy", mmap_mode="r"), y)):
        fitted = torchlogit.fit(*data, validation=0.2)
        torch.testing.assert_close(fitted.weight, expected.weight)
        assert fitted.history[-1] == approx(expected.history[-1])


def test_one_epoch_of_minibatches_mixes_files_that_are_sorted_by_label():
    table = mixed_table(6000).sort("bought")
    write(table)
    best = torchlogit.fit(table, target="bought").history[-1]["train_loss"]
    fitted = torchlogit.fit(
        "rows",
        target="bought",
        solver="sgd",
        lr=0.02,
        batch_size=32,
        max_epochs=1,
        early_stopping=0,
    )
    assert fitted.history[-1]["train_loss"] == approx(best, rel=0.02)
