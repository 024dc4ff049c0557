"""The files that a run reads."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchlogit import examples
from torchlogit.data.sources.data_file import STANDARD_INPUT, locate
from torchlogit.errors import ConfigError
from torchlogit.options.groups import Run
from torchlogit.results.classifier.model_file import file_of


def name_of(run: Run) -> str:
    if run.data in STANDARD_INPUT:
        return "stdin"
    return re.sub(r"[^\w-]+", "_", Path(str(run.data).removeprefix("example:")).stem)[:40]


def resolved(run: Run) -> Run:
    """With absolute paths, and what an example or torchrun implies."""
    if run.data is None:
        raise ConfigError("Name the data: torchlogit train DATA --target COLUMN.")
    paths = paths_of(run)
    if sum(path in STANDARD_INPUT for path in paths.values()) > 1:
        raise ConfigError("Standard input can be only one of data, test and validation.")
    changes: dict[str, Any] = {
        key: str(locate(path).absolute())
        for key, path in paths.items()
        if path not in STANDARD_INPUT
    }
    if run.target is None and examples.is_example(run.data):
        changes["target"] = examples.target(run.data)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        changes["trainer"] = {"strategy": "ddp", **(run.trainer or {})}
    if not isinstance(run.validation, str | float | None):
        raise ConfigError("validation must be a fraction or a file.")
    return replace(run, **changes)


def paths_of(run: Run) -> dict[str, str]:
    given = {"data": run.data, "test": run.test, "validation": run.validation}
    if isinstance(run.init, str):
        given["init"] = str(file_of(run.init))
    given["target"] = run.label_file
    return {k: v for k, v in given.items() if isinstance(v, str) and not examples.is_example(v)}
