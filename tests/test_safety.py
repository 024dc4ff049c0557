"""Nothing is lost, small inputs cannot become huge, and the caller's process is left alone."""

import gzip
import io
import json
import logging
import os
import subprocess
import sys
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
import xlsxwriter
from scipy import sparse
from support import mixed_table, problem

import torchlogit
from torchlogit import DataError, limits
from torchlogit.results.classifier import model_file

TABLE = mixed_table(80)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


TRAIN = ["train", "--target", "bought", "--overwrite"]


@pytest.mark.parametrize(
    "words",
    [
        ["predict", "run", "~/rows.csv", "--out", "rows.csv"],
        ["predict", "run", "rows.csv", "--out", "~/run/../rows.csv"],
        ["predict", "run", "rows.csv", "--out", "hard.csv"],
        ["predict", "run", "rows.csv", "--out", "absent/../rows.csv"],
        [*TRAIN, "run/history.csv", "--out", "absent/../run"],
        ["evaluate", "run", "parts", "--report", "parts/0.parquet"],
        ["threshold", "run", "rows.csv", "--threshold", "f1", "--out", "run/model.safetensors"],
        ["export", "~/model.bin", "model.bin"],
        [*TRAIN, "run/history.csv", "--out", "run"],
        [*TRAIN, "rows.csv", "--test", "~/run/history.csv", "--out", "run"],
        [*TRAIN, "rows.csv", "--init", "run", "--out", "~/run"],
        [*TRAIN, "rows.csv", "--config", "run/config.yaml", "--out", "run"],
    ],
    ids=" ".join,
)
def test_no_output_replaces_an_input(cli, monkeypatch, words):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    for folder in ("run", "parts"):
        Path(folder).mkdir()
    for name in ("rows.csv", "run/history.csv"):
        TABLE.write_csv(name)
    os.link("rows.csv", "hard.csv")
    TABLE.write_parquet("parts/0.parquet")
    Path("run/config.yaml").write_text("seed: 1  # my own note\n")
    for name in ("run/model.safetensors", "model.bin"):
        torchlogit.fit(TABLE, target="bought", positive="yes").save(name)
    before = contents()
    status, _, errors = cli(*words)
    assert (status, contents()) == (2, before)
    assert "is an input of this command" in errors


def test_a_report_does_not_replace_its_data():
    TABLE.write_csv("rows.csv")
    with pytest.raises(torchlogit.ConfigError, match="is an input of this command"):
        torchlogit.write_report(torchlogit.fit(TABLE, target="bought"), "rows.csv", path="rows.csv")


def test_a_file_that_expands_enormously_is_refused(monkeypatch):
    for limit in ("ALWAYS_EXPANDED_TEXT", "ALWAYS_EXPANDED_BINARY"):
        monkeypatch.setattr(limits, limit, 2**20)
    Path("rows.csv.gz").write_bytes(gzip.compress(b"x,y\n" + b"1,0\n" * 2**21))
    Path("rows.libsvm.gz").write_bytes(gzip.compress(b"1 1:1\n" * 2**20))
    np.savez_compressed("rows.npz", x=np.zeros((2**20, 2)))
    for name in ("rows.csv.gz", "rows.libsvm.gz", "rows.npz"):
        with pytest.raises(DataError, match="over 200 times its own size"):
            torchlogit.fit(name, target="y")


@pytest.mark.parametrize("rows_before", [0, 200])
def test_a_line_of_too_many_cells_is_refused(rows_before):
    text = "x,y\n" + "1,0\n" * rows_before + "1," * 200_000 + "1\n"
    Path("rows.csv.gz").write_bytes(gzip.compress(text.encode()))
    with pytest.raises(DataError, match=f"line {rows_before + 2}.*200,001"):
        torchlogit.fit("rows.csv.gz", target="y")


def test_a_tiny_file_cannot_declare_a_huge_table():
    sparse.save_npz("sparse.npz", sparse.coo_array(([1.0], ([0], [0])), (2 * 10**9, 3)))
    with pytest.raises(DataError, match="declares 2,000,000,000 rows"):
        torchlogit.fit("sparse.npz", [0, 1])

    header = io.BytesIO()
    declared = {"descr": "<f8", "fortran_order": False, "shape": (2 * 10**9, 3)}
    np.lib.format.write_array_header_1_0(header, declared)
    with zipfile.ZipFile("dense.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(DataError, match="declares the shape"):
        torchlogit.fit("dense.npz", [0, 1])

    with xlsxwriter.Workbook("corner.xlsx") as book:
        sheet = book.add_worksheet()
        for cell in ("A1", "XFD1048576"):
            sheet.write(cell, "y")
    with pytest.raises(DataError, match="reaches cell XFD1048576"):
        torchlogit.fit("corner.xlsx", target="y")


def test_sparse_rows_are_not_encoded_past_the_limit():
    x = sparse.eye_array(20_000, 200_000, format="csr")
    fitted = torchlogit.fit(x[:10], [0, 1] * 5)
    with pytest.raises(DataError, match="20,000 sparse rows x 200,000 features"):
        fitted.encode(x)
    parts = fitted.explain(x[:5]).to_numpy().sum(1)
    np.testing.assert_allclose(parts, fitted.logits(x[:5])[:, 0])


def test_a_config_cannot_grow_by_aliases_or_name_a_list_as_a_logger(cli):
    Path("a.yaml").write_text(f"target: &a {'x' * 10**5}\nignore: [{'*a, ' * 3000}]\n")
    assert "with its aliases written out" in cli("train", "--config", "a.yaml")[2]
    status, _, errors = cli("train", "example:breast_cancer", "--trainer.logger", "[[]]")
    assert status == 2 and "not a Lightning Logger" in errors


def test_a_model_with_more_metadata_than_safetensors_reads_opens(monkeypatch):
    fitted = torchlogit.fit(TABLE, target="bought")
    monkeypatch.setattr(model_file, "_LONGEST_METADATA", 100)
    fitted.save("model.safetensors")
    assert torch.equal(torchlogit.load("model.safetensors").logits(TABLE), fitted.logits(TABLE))

    # As an older safetensors would write it: all in the header, which is here padded past 100 MB.
    monkeypatch.setattr(model_file, "_LONGEST_METADATA", 10**9)
    fitted.save("model.safetensors")
    content = Path("model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end])).encode().ljust(101 * 10**6)
    Path("old.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    assert torch.equal(torchlogit.load("old.safetensors").weight, fitted.weight)


def test_the_working_folder_goes_even_where_a_held_lock_cannot_be_deleted(cli, monkeypatch):
    unlink = Path.unlink

    def as_on_windows(path, missing_ok=False):
        if path.name == "lock":
            try:
                with filelock.FileLock(path, blocking=False):
                    pass
            except filelock.Timeout:
                raise PermissionError from None
        unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", as_on_windows)
    assert cli("train", "example:breast_cancer", "--out", "run")[0] == 0
    assert not Path("run/unfinished").exists()


FORKING = """
import os, signal, numpy as np, polars as pl, torchlogit
x = np.random.default_rng(0).normal(size=(20_000, 50))
table = pl.DataFrame({"a": x[:300, 0], "c": list("abc") * 100, "y": x[:300, 1] > 0})
array_model, table_model = torchlogit.fit(x, x[:, 0] > 0), torchlogit.fit(table, target="y")
if not os.fork():
    signal.alarm(20)
    print(np.allclose(torchlogit.fit(x, x[:, 0] > 0).weight, array_model.weight, atol=1e-4))
    print(len(table_model.predict(table)), flush=True)
"""


FORKING_AFTER_POLARS = """
import os, signal, polars as pl, torchlogit
table = pl.read_csv(b"a,y\\n1,0\\n2,1\\n3,0\\n").group_by("a").first()
if not os.fork():
    signal.alarm(40)
"""


# How the child of each of those ends.
FITTING_THE_TABLE = """
    try:
        torchlogit.fit(table, target="y")
    except torchlogit.TorchlogitError as error:
        print("spawn" in str(error), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.parametrize(
    ("program", "printed"),
    [(FORKING, "True 300 True"), (FORKING_AFTER_POLARS, "True")],
    ids=["after a fit", "after the caller's own polars"],
)
def test_a_forked_child_works_or_fails_at_once(program, printed):
    done = subprocess.run(
        [sys.executable, "-c", program + FITTING_THE_TABLE], capture_output=True, text=True
    )
    assert done.stdout.split() == printed.split(), done.stderr


def test_fits_in_threads_leave_the_loggers_and_the_warning_filters_alone():
    x, y = problem(200)

    def fit(seed):
        options = {"solver": "adam", "max_epochs": 1 + seed % 3} if seed % 2 else {"l1": "auto"}
        return torchlogit.fit(sparse.csr_array(x), y, seed=seed, **options)

    def settings():
        levels = [logging.getLogger(f"lightning.{name}").level for name in ("pytorch", "fabric")]
        return levels, list(warnings.filters)

    alone, _ = fit(1), fit(0)  # which import Lightning and Numba, and those add filters
    before = settings()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(fit, range(8)))
    assert settings() == before
    assert torch.equal(together[1].weight, alone.weight)


def test_a_label_that_the_terminal_cannot_show_is_spelt_out():
    rows = "".join(f"{row % 7},{'spłacony' if row % 3 else 'zaległy'}\n" for row in range(30))
    Path("rows.csv").write_text("x,y\n" + rows, "utf-8")
    torchlogit.fit("rows.csv", target="y").save("model.safetensors")
    words = [sys.executable, "-m", "torchlogit", "evaluate", "model.safetensors", "rows.csv"]
    done = subprocess.run(
        words, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert done.returncode == 0 and rb"zaleg\u0142y" in done.stdout
