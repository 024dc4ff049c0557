"""Configs from Python, sweeps, comparing runs, and what reaches a logger."""

import json
from pathlib import Path

import polars as pl
import pytest
import yaml
from pytest import approx
from support import mixed_table

import torchlogit
from torchlogit import ConfigError
from torchlogit.data.sources import delimited

pytestmark = pytest.mark.usefixtures("blank_plots")


@pytest.fixture(autouse=True)
def config():
    mixed_table().write_csv("rows.csv")
    Path("base.yaml").write_text("data: rows.csv\ntarget: bought\nweight_decay: 0.5\nl1: 0.01\n")


def test_fit_reads_configs_in_order_under_its_own_keywords():
    Path("later.yaml").write_text("weight_decay: 0.25\nthreshold: 0.4\nholdout: 0.5\n")
    with pytest.warns(torchlogit.OptionWarning, match="holdout"):
        fitted = torchlogit.fit(config=["base.yaml", "later.yaml"], threshold=0.3)
    expected = torchlogit.fit("rows.csv", target="bought", weight_decay=0.25, l1=0.01)
    assert fitted.weight == approx(expected.weight) and fitted.threshold == 0.3
    assert torchlogit.cross_validate(config="base.yaml").folds["l1"].to_list() == [0.01] * 5
    with pytest.raises(ConfigError, match="Give the data"):
        torchlogit.fit(target="bought")


def test_a_sweep_reads_its_data_once_and_each_run_can_be_repeated(cli, monkeypatch):
    opened, read = [], delimited.read_delimited
    monkeypatch.setattr(delimited, "read_delimited", lambda *a: opened.append(1) or read(*a))
    Path("grid.yaml").write_text("sweep:\n  ignore: [[age], [city]]\n  seed: [0, 1]\n")
    configs = ["--config", "base.yaml", "--config", "grid.yaml"]
    status, printed, _ = cli("train", *configs, "--out", "grid")
    folders = sorted(Path("grid").iterdir())
    assert status == 0 and len(folders) == 4 and len(opened) == 1 and folders[3].name in printed
    assert cli("train", "--config", folders[3] / "config.yaml", "--out", "alone")[0] == 0
    assert torchlogit.load("alone").weight.equal(torchlogit.load(folders[3]).weight)

    table = pl.read_csv(cli("compare", "grid", "--csv")[1].encode())
    assert table.columns[:4] == ["run", "ignore", "seed", "scored_on"]
    losses = [json.loads((each / "metrics.json").read_text())["log_loss"] for each in folders]
    assert table["log_loss"].to_list() == approx(losses) and len(set(losses)) == 4
    assert "already has" in cli("train", *configs, "--out", "grid")[2]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [("{seed: [0, x]}", "seed must be"), ("{sed: [0]}", "Did you mean"), ("{seed: 3}", "lists")],
)
def test_a_bad_sweep_fails_before_any_run(cli, sweep, message):
    status, _, err = cli("train", "--config", "base.yaml", "--sweep", sweep, "--out", "grid")
    assert status == 2 and message in err and not Path("grid").exists()


def test_a_logger_gets_the_options_and_final_scores_and_the_config_what_was_chosen(cli):
    logger = "{class_path: CSVLogger, init_args: {save_dir: logs, name: a}}"
    options = ["--solver", "adam", "--max_epochs", 3, "--seed", 5, "--trainer.logger", logger]
    assert cli("train", "--config", "base.yaml", *options, "--out", "run")[0] == 0
    resolved = yaml.safe_load(Path("run/config.yaml").read_text())
    logged = yaml.safe_load(Path("logs/a/version_0/hparams.yaml").read_text())
    for name in ("lr", "batch_size", "seed", "weight_decay", "target"):
        assert resolved[name] is not None and logged[name] == resolved[name]
    scores = pl.read_csv("logs/a/version_0/metrics.csv")["test_auroc"].drop_nulls()
    assert scores.to_list() == [approx(json.loads(Path("run/metrics.json").read_text())["auroc"])]


def test_a_sweep_scores_its_runs_on_the_same_rows_and_yields_to_a_flag(cli):
    Path("grid.yaml").write_text("l1: 0\nsweep: {weight_decay: [0, 1], seed: [1, 2]}\n")
    train = ["train", "--config", "base.yaml", "--config", "grid.yaml", "--out", "grid"]
    assert cli(*train, "--seed", 7)[0] == 0
    table = pl.read_csv(cli("compare", "grid", "--csv")[1].encode())
    assert table.select("weight_decay", "rows").rows() == [(0, 60), (1, 60)]
    assert "holds other runs" in cli(*train, "--overwrite")[2]


def test_a_run_with_no_report_leaves_none_of_the_run_that_it_replaces(cli):
    train = ["train", "example:penguins", "--out", "run", "--overwrite"]
    assert "report.html" in cli(*train)[1]
    metrics = Path("run/metrics.json").read_text()
    status, out, _ = cli(*train, "--report", "false")
    assert status == 0 and "report.html" not in out
    assert Path("run/metrics.json").read_text() == metrics
    assert sorted(file.name for file in Path("run").iterdir()) == [
        *("config.yaml", "history.csv", "metrics.json", "model.safetensors")
    ]


def test_a_sweep_that_was_cut_short_goes_on(cli, monkeypatch):
    from torchlogit.tools.cli import runs

    mixed_table().write_csv("rows.csv")
    sweep = ["train", "rows.csv", "--target", "bought", "--report", "false", "--out", "grid"]
    sweep += ["--sweep", "{seed: [0, 1, 2]}"]
    seeds, fit = [], runs.fit_labelled

    def interrupted(data, run, *rest, **how):
        seeds.append(run.seed)
        if run.seed and seeds.count(run.seed) == 1:
            raise KeyboardInterrupt
        return fit(data, run, *rest, **how)

    monkeypatch.setattr(runs, "fit_labelled", interrupted)
    assert [cli(*sweep)[0], cli(*sweep)[0]] == [130, 130]
    before = Path("rows.csv").read_bytes()
    mixed_table(seed=1).write_csv("rows.csv")
    assert "already has" in cli("train", "--resume", "grid")[2]
    Path("rows.csv").write_bytes(before)
    assert cli("train", "--resume", "grid")[0] == 0
    assert seeds == [0, 1, 1, 2, 2] and len(list(Path("grid").iterdir())) == 3
    assert "already has" in cli(*sweep)[2]


@pytest.mark.parametrize(
    "words",
    [
        ["export", "model"],
        ["evaluate", "model", "rows.csv", "--report"],
        ["threshold", "model", "rows.csv", "--threshold", "f1", "--out"],
    ],
)
def test_no_command_replaces_a_file_of_another_kind(cli, words):
    mixed_table().write_csv("rows.csv")
    torchlogit.fit("rows.csv", target="bought").save("model")
    for name in ("other.csv", "other", "other.safetensors"):
        Path(name).write_text("kept")
        assert "exists, and is no" in cli(*words, name)[2]
        assert Path(name).read_text() == "kept"
