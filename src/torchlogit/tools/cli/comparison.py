"""One table of several runs: the options that differ, and the metrics."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from torchlogit.errors import ConfigError
from torchlogit.options import config_file
from torchlogit.runtime import files

_METRICS = ("expected_cost", "accuracy", "f1", "auroc", "log_loss")


def run_folders(paths: Sequence[str]) -> list[Path]:
    """Each path is a finished run, or a folder of them."""
    found = []
    for path in map(files.expanded, paths):
        runs = [*path.glob("metrics.json"), *sorted(path.glob("*/metrics.json"))]
        if not runs:
            raise ConfigError(f"{path} holds no finished run.")
        found += [file.parent for file in runs]
    return found


def table(folders: Sequence[Path]) -> pl.DataFrame:
    options = [_flattened(config_file.load(folder / "config.yaml")) for folder in folders]
    scores = [_scores(folder / "metrics.json") for folder in folders]
    names = [folder.name for folder in folders]
    columns: dict[str, list[Any]] = {
        "run": names if len(set(names)) == len(names) else [*map(str, folders)]
    }
    for key in dict.fromkeys(key for each in options for key in each):
        values = [each.get(key) for each in options]
        if len(set(values)) > 1:
            columns[key] = values
    for each in scores:
        if "prior" in each:  # whose metrics do not compare with the others'
            each["scored_on"] = f"{each.get('scored_on')}, at prior"
    for key in ("scored_on", "rows", *_METRICS):
        values = [each.get(key) for each in scores]
        if any(value is not None for value in values):
            columns[key] = values
    return pl.DataFrame(columns, strict=False)


def _flattened(config: dict[str, Any]) -> dict[str, str | None]:
    """As text, with `read.KEY` and `trainer.KEY` apart."""
    for group in ("read", "trainer"):
        if isinstance(config.get(group), dict):
            config |= {f"{group}.{key}": value for key, value in config.pop(group).items()}
    return {
        key: None if value is None else str(value).replace("'", "") for key, value in config.items()
    }


def _scores(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{path} cannot be read: {error}.") from None
