"""Recording what a run began with, so that it is resumed only with the same."""

import json
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchlogit.data.sources.data_file import STANDARD_INPUT
from torchlogit.errors import ConfigError, listing
from torchlogit.options import config_file
from torchlogit.options.groups import Run
from torchlogit.results.classifier.model_file import FILE_NAME
from torchlogit.runtime import files
from torchlogit.runtime.ranks import Ranks
from torchlogit.tools.cli.inputs import paths_of, resolved
from torchlogit.tools.cli.run_folder import Folder


def resumed(path: str, changes: dict[str, Any]) -> Run:
    """The settings of an interrupted run. `changes` may repeat them, but not alter them."""
    folder = Folder(files.expanded(path))
    config = next(
        (f for f in (folder.work / "config.yaml", folder.path / "config.yaml") if f.exists()), None
    )
    if config is None or not (folder.work / "inputs.json").exists():
        state = (
            "has already finished"
            if (folder.path / FILE_NAME).exists()
            else "holds no interrupted run"
        )
        raise ConfigError(f"{path} {state}, so there is nothing to resume.")
    saved = config_file.load(config)
    before, after = (
        resolved(Run.of(v)).values() for v in (saved, config_file.merged(saved, changes))
    )
    if changed := [
        key for key in before if before[key] != after[key] and key not in ("out", "overwrite")
    ]:
        raise ConfigError(f"A resumed run keeps its settings, but {listing(changed)} changed.")
    return Run.of({**after, "out": path})


def record_inputs(
    folder: Folder, run: Run, ranks: Ranks, checksum: Callable[[Path], int], *, resume: bool
) -> None:
    config, record = config_file.dump(run), folder.work / "inputs.json"
    inputs = {"the settings": zlib.crc32(config.encode()), "the number of processes": ranks.size}
    paths = [path for path in paths_of(run).values() if path not in STANDARD_INPUT]
    inputs |= {path: checksum(Path(path)) for path in paths}
    if resume:
        if len(paths) < len(paths_of(run)):
            raise ConfigError("Cannot resume a run that read standard input. Start it again.")
        try:
            before = dict(json.loads(record.read_text()))
        except (ValueError, TypeError):
            raise ConfigError(f"{record} is damaged. Start again with --overwrite.") from None
        if changed := [name for name, value in inputs.items() if before.get(name) != value]:
            raise ConfigError(f"Cannot resume: {changed[0]} changed since the run began.")
    files.write(folder.work / "config.yaml", _config_text(run, checksum))
    files.write(record, json.dumps(inputs))


def has_finished(folder: Folder, run: Run, checksum: Callable[[Path], int]) -> bool:
    """Say whether the folder holds the result of these very settings and files."""
    config = folder.path / "config.yaml"
    if not ((folder.path / FILE_NAME).exists() and config.exists()):
        return False
    saved = config_file.load(config)
    chosen: dict[str, Any] = {
        key: saved.get(key) for key in ("lr", "batch_size") if getattr(run, key) is None
    }
    known = not any(path in STANDARD_INPUT for path in paths_of(run).values())
    own = replace(run, **chosen) if run.minibatch else run
    return known and config.read_text(encoding="utf-8") == _config_text(own, checksum)


def _config_text(run: Run, checksum: Callable[[Path], int]) -> str:
    sums = [checksum(Path(path)) for path in paths_of(run).values() if path not in STANDARD_INPUT]
    return f"{config_file.dump(run)}# The checksums of its files were {sums}.\n"
