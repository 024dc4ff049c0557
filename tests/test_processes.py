"""Real processes: several ranks on loopback, signals, kills and a full disk."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from pytest import approx
from support import ROOT, mixed_table, problem

import torchlogit
from torchlogit.data.labels.loading import load_training
from torchlogit.fitting.single import fit_labelled
from torchlogit.fitting.training.resuming import Resumable
from torchlogit.fitting.training.trainer import under_trainer
from torchlogit.options.groups import Options

pytestmark = pytest.mark.usefixtures("blank_plots")
TRAIN = ["train", "rows.csv", "--target", "bought"]
LONG = [*TRAIN, "--solver", "adam", "--max_epochs", "50", "--early_stopping", "1000"]


@pytest.fixture
def start():
    started = []

    def run(*words, **options):
        environment = os.environ | {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, words)]
        started.append(
            subprocess.Popen(command, env=environment, start_new_session=True, **pipes, **options)
        )
        return started[-1]

    mixed_table(601).sort("bought").write_csv("rows.csv")
    yield run
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def finished(process, status=0):
    out, err = process.communicate(timeout=240)
    assert process.returncode == status, err
    return out, err


def results(folder):
    values = json.loads(Path(folder, "metrics.json").read_text())
    return {
        key: value
        for key, value in values.items()
        if isinstance(value, int | float) and key != "epochs"
    }


def test_three_ranks_give_the_one_process_result_and_end_with_an_error_when_one_dies(start):
    process = start(ROOT / "tests/rank_program.py")
    out, err = process.communicate(timeout=240)
    assert out, err
    assert process.returncode != 0 and ("Lost contact" in err or "terminated with code 9" in err)
    found = json.loads(out)
    assert (
        found["gaps"] == approx(dict.fromkeys(found["gaps"], 0), abs=1e-6)
        and len(found["gaps"]) == 10
    )
    assert found["ranks"] == [found["ranks"][0]] * 3 and abs(found["excess"]) < 2e-3
    assert found["metrics"] == approx([5, 0.8, 0.8333333333, 0.4822085696])
    assert found["module"] == approx([0, 0], abs=1e-7) and found["uneven"]
    assert found["probe"] == approx([101, 0], abs=1e-8)


def test_two_torchrun_nodes_write_one_run_equal_to_a_lone_process(start, cli):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    nodes = [start(*launcher, f"--node-rank={rank}", "-m", "torchlogit", *TRAIN) for rank in (0, 1)]
    assert ["Accuracy" in finished(node)[0] for node in nodes] == [True, False]
    (folder,) = Path("runs").iterdir()
    cli(*TRAIN, "--out", "alone")
    assert results(folder) == approx(results("alone"), abs=1e-6)
    torch.testing.assert_close(torchlogit.load(folder).weight, torchlogit.load("alone").weight)


def test_the_distributed_config_starts_its_own_processes(start):
    finished(
        start(
            "-m",
            "torchlogit",
            "train",
            "--config",
            ROOT / "configs/distributed.yaml",
            "--out",
            "run",
        )
    )
    assert (
        results("run")["rows"] + results("run")["train_rows"] == 1797
        and results("run")["accuracy"] > 0.95
    )


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_an_interrupted_run_resumes_to_the_same_model(start, cli, number, status):
    process = start(
        "-m",
        "torchlogit",
        *LONG,
        "--out",
        "run",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not Path("run/unfinished/checkpoint.pt").exists() and process.poll() is None:
        time.sleep(0.01)
    time.sleep(0.1)
    process.send_signal(number)
    assert "Traceback" not in finished(process, status)[1]
    assert [file.name for file in Path("run").iterdir()] == ["unfinished"]
    assert "did not finish" in cli("predict", "run", "rows.csv")[2]
    assert "interrupted run" in cli(*LONG, "--out", "run")[2]
    assert '"lr" changed' in cli("train", "--resume", "run", "--lr", 0.5)[2]
    rows = Path("rows.csv").read_text()
    Path("rows.csv").write_text(rows.replace("Oslo", "Lima", 1))
    assert "rows.csv changed" in cli("train", "--resume", "run")[2]
    Path("rows.csv").write_text(rows)

    assert cli("train", "--resume", "run")[0] == cli(*LONG, "--out", "whole")[0] == 0
    assert (
        Path("run/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    )
    assert "already finished" in cli("train", "--resume", "run")[2]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((300, 5, 3), {}),
        ((9000, 120, 12), {}),
        ((700, 3100, 2), {"early_stopping": 3}),
        ((300, 5, 2), {"l1": 0.01}),
        ((300, 5, 2), {"solver": "sgd", "max_epochs": 8}),
        ((300, 80, 2), {"early_stopping": 3}),
        ((300, 5, 3), {"solver": "adam", "l1": 0.01, "trainer": {"max_steps": 50}}),
    ],
)
def test_every_solver_continues_exactly_from_its_checkpoint(shape, options, monkeypatch):
    x, y = problem(*shape)
    options, save, steps = Options(**options), Resumable.on_train_epoch_end, []
    data = load_training(x.astype("float32"), y, options)

    def save_then_fail(self, trainer, module):
        self.due = 0
        save(self, trainer, module)
        steps.append(len(module.history))
        if len(steps) == 3:
            raise KeyboardInterrupt

    whole = fit_labelled(data, options, under_trainer)
    monkeypatch.setattr(Resumable, "on_train_epoch_end", save_then_fail)
    with pytest.raises(KeyboardInterrupt):
        fit_labelled(data, options, partial(under_trainer, checkpoint=Path("state")))
    resumed = fit_labelled(data, options, partial(under_trainer, checkpoint=Path("state")))
    assert torch.equal(resumed.weight, whole.weight) and resumed.history == whole.history
    assert steps == list(range(1, len(whole.history) + 1))  # no epoch was done twice


def test_a_full_disk_damages_no_earlier_run(start, cli):
    cli(*TRAIN, "--out", "run")
    before = {file.name: file.read_bytes() for file in Path("run").iterdir()}

    def little_room():  # enough for a checkpoint, but not for the report
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    process = start(
        "-m",
        "torchlogit",
        *TRAIN,
        "--seed",
        1,
        "--out",
        "run",
        "--overwrite",
        preexec_fn=little_room,
    )
    assert "error: Cannot write" in finished(process, 2)[1]
    assert {name: Path("run", name).read_bytes() for name in before} == before
    assert cli("train", "--resume", "run")[0] == 0
    assert Path("run/model.safetensors").read_bytes() != before["model.safetensors"]


def test_runs_started_together_get_a_folder_each(start):
    claim = "from torchlogit.tools.cli.run_folder import claimed\nfor _ in range(30):\n"
    claim += "    with claimed(None, 'same', overwrite=False, resume=False) as f: print(f.path)"
    processes = [start("-c", claim) for _ in range(2)]
    assert len({line for process in processes for line in finished(process)[0].split()}) == 60
