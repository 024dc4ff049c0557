import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)


def pytest_collection():
    gc.disable()  # or it would keep searching the million objects that imports make


def pytest_collection_modifyitems(items):
    gc.freeze()
    gc.enable()
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def blank_plots(monkeypatch):
    """Drawing a report's plots takes most of a small run. Other tests draw and check them."""
    from torchlogit.tools.report import figures

    monkeypatch.setattr(figures, "_drawn", lambda title, _: figures.Drawn(title, "", [1, 1]))


@pytest.fixture
def public_data():
    """Public data sets that are not ours to ship."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("TORCHLOGIT_DATA", default))
    if not folder.is_dir():
        pytest.skip("set TORCHLOGIT_DATA to the folder of public data sets")
    return folder


@pytest.fixture
def g():
    """Two groups with rates 1/4 and 3/4, so b = -ln 3 and w = ln 9."""
    return np.repeat([[0.0], [1.0]], 4, axis=0), np.array([0, 0, 0, 1, 0, 1, 1, 1])


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its status, output and error output."""
    from torchlogit.cli import main

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run
