"""The command line, its configs and its run folder."""

import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
import yaml
from pytest import approx
from support import ROOT, mixed_table

import torchlogit
from torchlogit.tools.cli.run_folder import claimed

OUTPUTS = ["config.yaml", "history.csv", "metrics.json", "model.safetensors", "report.html"]
TRAIN = ["train", "rows.csv", "--target", "bought"]


@pytest.fixture(autouse=True)
def rows(scratch_directory):
    mixed_table().write_csv("rows.csv")


def results(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_train_predict_and_evaluate_agree(cli):
    status, out, err = cli(*TRAIN, "--test", "rows.csv")
    (folder,) = Path("runs").iterdir()
    assert status == 0 and sorted(file.name for file in folder.iterdir()) == OUTPUTS
    assert 'positive class is "yes"' in out and "actual \\ predicted" in out and "majority" in out
    assert "3 levels" in err and "epoch" in err and "epoch" not in out

    evaluated = json.loads(cli("evaluate", folder, "rows.csv", "--json")[1])
    assert evaluated == {key: results(folder)[key] for key in evaluated}
    predicted = pl.read_csv(
        io.StringIO(cli("predict", folder / "model.safetensors", "rows.csv")[1])
    )
    assert predicted.columns == ["prediction", "p_no", "p_yes"]
    assert (predicted["prediction"] == mixed_table()["bought"]).mean() == approx(
        evaluated["accuracy"]
    )
    assert (
        predicted["p_yes"].to_list()
        == torchlogit.load(folder).predict_proba("rows.csv")[:, 1].tolist()
    )


@pytest.mark.usefixtures("blank_plots")
def test_the_holdout_is_stratified_and_trains_nothing(cli):
    cli(*TRAIN, "--out", "part")
    cli(*TRAIN, "--out", "all", "--holdout", 0)
    assert [results("part")[key] for key in ("scored_on", "rows", "train_rows")] == [
        "holdout",
        60,
        240,
    ]
    assert results("part")["baseline_accuracy"] == approx(
        results("all")["baseline_accuracy"], abs=0.01
    )
    assert torch.equal(
        torchlogit.load("all").weight, torchlogit.fit("rows.csv", target="bought").weight
    )
    assert torchlogit.load("part").weight_decay == 1 / 240


@pytest.mark.usefixtures("blank_plots")
def test_a_saved_config_repeats_its_run_from_anywhere(cli, monkeypatch, tmp_path):
    flags = [
        "--solver",
        "adam",
        "--seed",
        3,
        "--positive",
        "no",
        "--threshold",
        "{min_recall: 0.8}",
    ]
    cli(
        *TRAIN,
        *flags,
        "--weight_decay",
        "1e-4",
        "--read.quote",
        "none",
        "--ignore",
        "[city]",
        "--out",
        "first",
    )
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert cli("train", "--config", tmp_path / "first/config.yaml", "--out", "second")[0] == 0
    for name in OUTPUTS:
        assert Path("second", name).read_bytes() == (tmp_path / "first" / name).read_bytes()


def test_flags_override_a_config_wherever_they_stand_and_labels_stay_text(cli):
    Path("c.yaml").write_text(
        "data: rows.csv\ntarget: bought\npositive: no\nweight_decay: 5\nclass_weight: {no: 3}\n"
    )
    assert cli("train", "--weight_decay", "1e-3", "--config", "c.yaml", "--out", "run")[0] == 0
    assert [results("run")[key] for key in ("weight_decay", "positive", "threshold")] == [
        1e-3,
        "no",
        0.25,
    ]


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        ([*TRAIN, "--weight_decy", 1], "", 'Did you mean "--weight_decay"'),
        ([*TRAIN, "--weight", 1], "", "Unknown argument"),
        (TRAIN, "solvr: adam", 'Did you mean "solver"'),
        (TRAIN, "read: {seperator: x}", 'Did you mean "separator"'),
        (TRAIN, "seed: 1\nseed: 2", 'line 2: "seed" is given twice'),
        (TRAIN, "seed: [", "not valid YAML"),
        (TRAIN, "weight_decay: .nan", "weight_decay must be"),
        (["train", "rows.csv"], "", 'target.*"age", "city"'),
        (["train", "rows.csv", "--target", "buoght"], "", 'Did you mean "bought"'),
        (["train", "absent.csv", "--target", "y"], "", "No such file"),
        (["train", "example:digit"], "", 'Did you mean "digits"'),
        ([*TRAIN, "--out", "a/b", "--max_epochs", 2], "", "Raise max_epochs"),
        ([*TRAIN, "--test", "example:digits"], "", 'no column "bought"'),
        ([*TRAIN, "--out", "rows.csv"], "", "Cannot write"),
        (["train", "--resume", "nowhere"], "", "nothing to resume"),
    ],
)
@pytest.mark.usefixtures("blank_plots")
def test_a_mistake_is_a_short_message_with_status_2_and_leaves_nothing(cli, words, config, message):
    Path("c.yaml").write_text(config)
    status, out, err = cli(*words, "--config", "c.yaml")
    assert (status, out) == (2, "")
    assert pl.Series([err.splitlines()[-1]]).str.contains(f"^torchlogit: error: .*{message}").item()
    assert sorted(file.name for file in Path().iterdir()) == ["c.yaml", "rows.csv"]


@pytest.mark.usefixtures("blank_plots")
def test_a_finished_run_is_replaced_only_when_asked_and_only_by_a_finished_one(cli):
    cli(*TRAIN, "--out", "run")
    before = Path("run/model.safetensors").read_bytes()
    assert "--overwrite" in cli(*TRAIN, "--out", "run", "--seed", 1)[2]
    assert cli(*TRAIN, "--out", "run", "--overwrite", "--max_epochs", 1)[0] == 2
    assert Path("run/model.safetensors").read_bytes() == before
    assert sorted(file.name for file in Path("run").iterdir()) == OUTPUTS
    assert cli(*TRAIN, "--out", "run", "--seed", 1, "--overwrite")[0] == 0
    assert Path("run/model.safetensors").read_bytes() != before


@pytest.mark.usefixtures("blank_plots")
def test_a_folder_in_use_is_refused(cli):
    with claimed("run", "", overwrite=False, resume=False):
        assert "Another run" in cli(*TRAIN, "--out", "run", "--overwrite")[2]


@pytest.mark.usefixtures("blank_plots")
def test_predict_never_damages_a_file(cli):
    cli(*TRAIN, "--out", "run")
    Path("bad.csv").write_text("age,city,income\n4O,Oslo,1\n")
    Path("old.csv").write_text("old")
    assert "an input of this command" in cli("predict", "run", "rows.csv", "--out", "rows.csv")[2]
    assert cli("predict", "run", "bad.csv", "--out", "old.csv")[0] == 2
    assert cli("predict", "run", "bad.csv")[:2] == (2, "")
    assert Path("old.csv").read_text() == "old"
    assert "writes CSV" in cli("predict", "run", "rows.csv", "--out", "run/config.yaml")[2]


def test_kept_cells_and_labels_that_would_run_as_formulas_are_written_as_text(cli):
    table = mixed_table().with_columns(pl.col("bought").replace({"yes": "=yes()"}))
    table.write_csv("rows.csv")
    cli(*TRAIN, "--out", "run")
    ids = ["007", "=1+1", "-5", "@a", "-x", "a,b"]
    table.head(6).with_columns(pl.Series("+id", ids)).write_csv("new.csv")
    cli("predict", "run", "new.csv", "--keep", "+id", "--threshold", 1, "--out", "out.csv")
    written = pl.read_csv("out.csv", infer_schema=False)
    assert written["'+id"].to_list() == ["007", "'=1+1", "-5", "'@a", "'-x", "a,b"]
    assert set(written["prediction"]) == {"'=yes()"}


def test_users_text_stays_text_in_the_terminal(cli):
    names = {"yes": "[bold]y[/]", "no": "\x1b[2Jn"}
    mixed_table().with_columns(pl.col("bought").replace(names)).rename(
        {"age": "[red]:smile:"}
    ).write_csv("rows.csv")
    shown = "".join(
        cli(*TRAIN, "--weight_decay", 0, "--out", "run")[1:] + cli("summary", "run")[1:]
    )
    assert "\x1b" not in shown
    assert all(text in shown for text in ("[bold]y[/]", "[red]:smile:", "\\x1b[2Jn"))


@pytest.mark.usefixtures("blank_plots")
def test_summary_prints_tests_only_when_they_are_valid(cli):
    cli(*TRAIN, "--weight_decay", 0, "--out", "plain")
    cli(*TRAIN, "--out", "penalised")
    assert all(
        word in cli("summary", "plain")[1].split() for word in ("se", "p", "AIC", "Intercept")
    )
    _, out, err = cli("summary", "penalised")
    assert "odds_ratio" in out.split() and "p" not in out.split() and "weight_decay=0" in err
    table = pl.read_csv(io.StringIO(cli("summary", "plain", "--csv", "--errors", "robust")[1]))
    assert table.equals(torchlogit.load("plain").summary("robust"))


@pytest.mark.usefixtures("blank_plots")
def test_a_threshold_can_be_chosen_again(cli):
    cli(*TRAIN, "--out", "run")
    mixed_table(seed=5).write_csv("new.csv")
    cli(
        "threshold",
        "run",
        "new.csv",
        "--threshold",
        "{min_recall: 0.97}",
        "--out",
        "new.safetensors",
    )
    recalls = [
        json.loads(cli("evaluate", m, "new.csv", "--json")[1])["recall"]
        for m in ("run", "new.safetensors")
    ]
    assert recalls[0] < 0.97 <= recalls[1]


@pytest.mark.parametrize(
    ("logger", "written"),
    [("CSVLogger", "metrics.csv"), ("lightning.pytorch.loggers.TensorBoardLogger", "events.*")],
)
@pytest.mark.usefixtures("blank_plots")
def test_a_config_can_set_any_lightning_logger(cli, logger, written):
    spec = {"class_path": logger, "init_args": {"save_dir": "logs"}}
    Path("c.yaml").write_text(yaml.safe_dump({"trainer": {"logger": spec}, "validation": 0.2}))
    assert cli(*TRAIN, "--config", "c.yaml", "--out", "run")[0] == 0
    file = min(Path("logs").rglob(written))  # TensorBoard has a second, for the final scores
    if logger == "CSVLogger":
        logged = pl.read_csv(file)["val_loss"].drop_nulls().to_list()
    else:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        logged = [event.value for event in EventAccumulator(str(file)).Reload().Scalars("val_loss")]
    assert logged == approx(pl.read_csv("run/history.csv")["val_loss"].to_list())


@pytest.mark.usefixtures("blank_plots")
def test_arrays_train_from_npy_files(cli):
    table = mixed_table().drop_nulls()
    np.save("x.npy", table.select("age", "income").to_numpy())
    np.save("y.npy", (table["bought"] == "yes").to_numpy())
    assert cli("train", "x.npy", "--target", "y.npy", "--out", "run")[0] == 0
    assert (
        json.loads(cli("evaluate", "run", "x.npy", "--target", "y.npy", "--json")[1])["auroc"] > 0.7
    )


@pytest.mark.parametrize(
    ("name", "accuracy"),
    [
        ("breast_cancer", 0.95),
        ("digits", 0.95),
        ("minibatch", 0.94),
        ("penguins", 0.95),
        ("streaming", 0.95),
    ],
)
def test_the_shipped_configs_train_well(cli, name, accuracy):
    assert cli("train", "--config", ROOT / "configs" / f"{name}.yaml", "--out", "run")[0] == 0
    assert results("run")["accuracy"] > accuracy


@pytest.mark.parametrize("multiclass", ["ovr", "[[[0, 6], [[1, 8], [4, 7]]], [[2, 3], [5, 9]]]"])
@pytest.mark.usefixtures("blank_plots")
def test_digits_trains_with_other_class_structures(cli, multiclass):
    assert cli("train", "example:digits", "--multiclass", multiclass, "--out", "run")[0] == 0
    assert results("run")["accuracy"] > 0.9
