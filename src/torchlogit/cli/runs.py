"""`torchlogit train`: load, hold out, fit, score, write."""

import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchlogit import examples
from torchlogit.classifier.classifier import Classifier
from torchlogit.classifier.model_file import FILE_NAME, file_of
from torchlogit.cli import display
from torchlogit.cli.datasets import Reader
from torchlogit.cli.run_folder import Folder, claimed, new_folder
from torchlogit.errors import ConfigError, DataWarning, LeakWarning, listing
from torchlogit.fitting.cross_validation import CrossValidation
from torchlogit.fitting.single import fit_labelled
from torchlogit.metrics.evaluation import Scored, without_nan
from torchlogit.options import config_file
from torchlogit.options.groups import Run, TrainingOptions
from torchlogit.report.page import render
from torchlogit.runtime import files
from torchlogit.runtime.devices import own_modes
from torchlogit.runtime.ranks import Ranks
from torchlogit.sources.data_file import STANDARD_INPUT, locate
from torchlogit.sources.overlap import refuse_overlap
from torchlogit.training.entry import join_ranks
from torchlogit.training.entry import train as train_plainly
from torchlogit.training.job import Job, Trained
from torchlogit.training.loggers import Loggers

# Entries x outputs. A fit of no more ends sooner than Lightning loads, and needs no checkpoint.
_QUICK_WORK = 3e7


@dataclass(frozen=True)
class Outcome:
    folder: Path
    classifier: Classifier
    scored: Scored
    results: dict[str, Any]


def train(
    run: Run,
    *,
    resume: bool = False,
    configs: Sequence[str] = (),
    notes: Sequence[Warning] = (),
    reader: Reader | None = None,
) -> Outcome | None:
    """None on ranks other than 0, which write nothing.

    `configs` are the files that `run` came from, and `notes` are warnings for the report.
    """
    run = _resolved(run)
    if run.out and not resume:
        refuse_overlap(
            Folder(files.expanded(run.out)).own_files(), [*_paths(run).values(), *configs]
        )
    ranks, reader = join_ranks(run), reader or Reader()
    claim = claimed(run.out, _name_of(run), overwrite=run.overwrite, resume=resume)
    with own_modes(), claim if ranks.rank == 0 else nullcontext(Folder(Path())) as folder:
        if ranks.rank == 0:
            _record_inputs(folder, run, ranks, reader.checksum, resume=resume)
        data, test, scored_on = reader.datasets(run, ranks)
        folds = CrossValidation.of(data, run, run.cv) if run.cv else None
        in_view = _InView(folder.checkpoint)
        classifier = fit_labelled(
            data, run, in_view, held_out=scored_on == "holdout" or bool(folds)
        )
        scored = folds.pooled(classifier.rule) if folds else classifier.scored(test)
        if ranks.rank != 0:
            return None
        used = {key: getattr(classifier, key) for key in ("weight_decay", "l1", "best_epoch")}
        results = {"scored_on": scored_on, **scored.results(), "train_rows": data.size, **used}
        results["epochs"] = len(classifier.history)
        results |= {"folds": folds.lines} if folds else {}
        if scored_on != "training":
            in_view.loggers.log_scores("cv" if folds else "test", scored.numbers())
        files.write(folder.work / "metrics.json", json.dumps(without_nan(results), indent=2) + "\n")
        files.write(folder.work / "history.csv", _history_csv(classifier.history))
        files.write(folder.work / "report.html", render(classifier, test, scored, results, notes))
        classifier.save(folder.work / FILE_NAME)
        if in_view.chosen:
            _record_inputs(
                folder, Run.of(run.values() | in_view.chosen), ranks, reader.checksum, resume=False
            )
        folder.publish()
    return Outcome(folder.path, classifier, scored, results)


def train_all(
    runs: dict[str, Run], base: Run, *, configs: Sequence[str], notes: list[Warning]
) -> Path:
    """A sweep's runs, each in a folder of its name. Returns the folder of them all."""
    if any({"devices", "strategy"} & {*(_resolved(run).trainer or ())} for run in runs.values()):
        raise ConfigError(
            "A sweep runs in one process, so it takes no trainer.devices or strategy."
        )
    parent = files.expanded(base.out) if base.out else new_folder(_name_of(base))
    if others := sorted({file.parent.name for file in parent.glob(f"*/{FILE_NAME}")} - runs.keys()):
        raise ConfigError(f"{parent} holds other runs, such as {others[0]}. Choose another --out.")
    for name in () if base.overwrite else runs:
        Folder(parent / name).refuse_if_used()
    reader = Reader()
    for number, (name, run) in enumerate(runs.items(), 1):
        print(f"Run {number:,} of {len(runs):,}: {name}", file=sys.stderr)
        train(replace(run, out=str(parent / name)), configs=configs, notes=notes, reader=reader)
        # What was said of the data holds for the next run too, which does not read it again.
        notes[:] = [note for note in notes if isinstance(note, DataWarning | LeakWarning)]
    return parent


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
        _resolved(Run.of(v)).values() for v in (saved, config_file.merged(saved, changes))
    )
    if changed := [
        key for key in before if before[key] != after[key] and key not in ("out", "overwrite")
    ]:
        raise ConfigError(f"A resumed run keeps its settings, but {listing(changed)} changed.")
    return Run.of({**after, "out": path})


class _InView:
    """Says how the columns were read, then trains with a progress bar and a checkpoint."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self.chosen: dict[str, float] = {}  # these two as `Trained` has them
        self.loggers = Loggers()

    def __call__(self, job: Job, options: TrainingOptions) -> Trained:
        if job.problem.rows.ranks.rank == 0:
            display.columns(job.prepared.encoder)
        work = job.problem.rows.entries * job.problem.likelihood.outputs
        if not (options.needs_trainer or work > _QUICK_WORK or self.checkpoint.exists()):
            trained = train_plainly(job, options)
            losses = "  ".join(f"{k} {v:.5f}" for k, v in list(trained.history[-1].items())[1:])
            print(f"epoch {len(trained.history)}  {losses}\n", file=sys.stderr)
            return trained
        from torchlogit.cli.progress import Progress
        from torchlogit.training.trainer import under_trainer

        progress = Progress(options.epochs if options.minibatch else None)
        trained = under_trainer(job, options, [progress], self.checkpoint)
        self.chosen, self.loggers = trained.chosen, trained.loggers
        return trained


def _name_of(run: Run) -> str:
    if run.data in STANDARD_INPUT:
        return "stdin"
    return re.sub(r"[^\w-]+", "_", Path(str(run.data).removeprefix("example:")).stem)[:40]


def _resolved(run: Run) -> Run:
    """With absolute paths, and what an example or torchrun implies."""
    if run.data is None:
        raise ConfigError("Name the data: torchlogit train DATA --target COLUMN.")
    paths = _paths(run)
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


def _paths(run: Run) -> dict[str, str]:
    given = {"data": run.data, "test": run.test, "validation": run.validation}
    if isinstance(run.init, str):
        given["init"] = str(file_of(run.init))
    given |= {"target": run.target} if str(run.target).lower().endswith(".npy") else {}
    return {k: v for k, v in given.items() if isinstance(v, str) and not examples.is_example(v)}


def _record_inputs(
    folder: Folder, run: Run, ranks: Ranks, checksum: Callable[[Path], int], *, resume: bool
) -> None:
    config, record = config_file.dump(run), folder.work / "inputs.json"
    inputs = {"the settings": zlib.crc32(config.encode()), "the number of processes": ranks.size}
    paths = [path for path in _paths(run).values() if path not in STANDARD_INPUT]
    inputs |= {path: checksum(Path(path)) for path in paths}
    if resume:
        if len(paths) < len(_paths(run)):
            raise ConfigError("Cannot resume a run that read standard input. Start it again.")
        try:
            before = dict(json.loads(record.read_text()))
        except (ValueError, TypeError):
            raise ConfigError(f"{record} is damaged. Start again with --overwrite.") from None
        if changed := [name for name, value in inputs.items() if before.get(name) != value]:
            raise ConfigError(f"Cannot resume: {changed[0]} changed since the run began.")
    files.write(folder.work / "config.yaml", config)
    files.write(record, json.dumps(inputs))


def _history_csv(history: list[dict[str, float]]) -> str:
    rows: list[Any] = [history[0], *(epoch.values() for epoch in history)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)
