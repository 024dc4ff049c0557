"""The runs of a sweep: one for each combination of some options' values."""

import math
import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from torchlogit import limits
from torchlogit.errors import ConfigError, listing
from torchlogit.options import config_file
from torchlogit.options.groups import HOLDOUT, Run

SWEEP_SETTINGS = "unfinished-sweep.yaml"  # in its folder, for `--resume`
_FIXED = ("out", "overwrite", "sweep")
_NAME_WIDTH = 80  # characters


def runs_of(values: dict[str, Any]) -> dict[str, Run]:
    """By the name of each one's folder. All are checked before any has started."""
    grid = Run.of(values).sweep or {}
    if fixed := [key for key in grid if key in _FIXED]:
        raise ConfigError(f"A sweep cannot vary {listing(fixed)}.")
    if (size := math.prod(map(len, grid.values()))) > limits.SWEEP_RUNS:
        raise ConfigError(f"The sweep has {size:,} runs; the limit is {limits.SWEEP_RUNS:,}.")
    runs = {}
    for number, combination in enumerate(product(*grid.values()), 1):
        own = values | {"sweep": None}
        for key, value in zip(grid, combination, strict=True):
            own = config_file.with_value(own, key, value)
        settings = "-".join(f"{key}={value}" for key, value in zip(grid, combination, strict=True))
        plain = re.sub(r"[^\w=.+-]+", "_", settings, flags=re.ASCII)[:_NAME_WIDTH].rstrip("._")
        runs[f"{number:0{len(str(size))}}-{plain}"] = Run.of(own)
    if len({run.maximum_likelihood for run in runs.values()}) > 1:
        return {name: _on_common_rows(run) for name, run in runs.items()}
    return runs


def resumed(settings: Path, changes: dict[str, Any]) -> dict[str, Any]:
    """Return those of a sweep that was cut short. `changes` may repeat them, but not alter them."""
    saved = config_file.load(settings)
    before, after = (Run.of(each).values() for each in (saved, config_file.merged(saved, changes)))
    if changed := [
        key for key in changes if key not in ("data", "out") and before[key] != after[key]
    ]:
        raise ConfigError(f"A resumed sweep keeps its settings, but {listing(changed)} changed.")
    return config_file.merged(saved, changes)


def _on_common_rows(run: Run) -> Run:
    """By default a fit for p-values holds nothing out and drops rows, unlike those beside it."""
    unsaid = run.holdout is None and not (run.cv or run.test)
    return replace(run, holdout=HOLDOUT if unsaid else run.holdout, missing=run.missing or "mean")
