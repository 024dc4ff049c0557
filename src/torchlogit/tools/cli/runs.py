"""`torchlogit train`: load, hold out, fit, score, write."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from torchlogit.data.columns.parsing.dates import as_moments
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.sources.overlap import refuse_overlap
from torchlogit.errors import ConfigError, DataWarning, LeakWarning
from torchlogit.fitting.cross_validation import CrossValidation
from torchlogit.fitting.single import fit_labelled
from torchlogit.fitting.training.entry import join_ranks
from torchlogit.options import config_file
from torchlogit.options.groups import Run
from torchlogit.results.classifier.class_shares import at_prior
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.model_file import FILE_NAME
from torchlogit.results.metrics.evaluation import Scored, without_nan
from torchlogit.runtime import files
from torchlogit.runtime.devices import own_modes
from torchlogit.tools.cli.console_training import ConsoleTraining
from torchlogit.tools.cli.datasets import Reader
from torchlogit.tools.cli.inputs import name_of, paths_of, resolved
from torchlogit.tools.cli.resuming import has_finished, record_inputs
from torchlogit.tools.cli.run_folder import REFUSALS, REPORT, Folder, claimed, new_folder
from torchlogit.tools.cli.sweeps import SWEEP_SETTINGS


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
    run = resolved(run)
    if run.out and not resume:
        refuse_overlap(
            Folder(files.expanded(run.out)).own_files(), [*paths_of(run).values(), *configs]
        )
    ranks, reader = join_ranks(run), reader or Reader()
    claim = claimed(run.out, name_of(run), overwrite=run.overwrite, resume=resume)
    with own_modes(), claim if ranks.rank == 0 else nullcontext(Folder(Path())) as folder:
        if ranks.rank == 0:
            record_inputs(folder, run, ranks, reader.checksum, resume=resume)
        data, test, scored_on = reader.datasets(run, ranks)
        folds = CrossValidation.of(data, run, run.cv) if run.cv else None
        console = ConsoleTraining(folder.checkpoint)
        classifier = fit_labelled(
            data, run, console, held_out=scored_on == "holdout" or bool(folds)
        )
        scored = folds.pooled(classifier.rule) if folds else classifier.scored(test)
        if scored_on in ("holdout", "training"):
            scored = at_prior(scored, classifier.prior)
        if ranks.rank != 0:
            return None
        used = {key: getattr(classifier, key) for key in ("weight_decay", "l1", "best_epoch")}
        results = {"scored_on": scored_on, **scored.results(), "train_rows": data.size, **used}
        results["epochs"] = len(classifier.history)
        results |= {"folds": folds.lines} if folds else {}
        if run.split_by is not None and scored_on in ("holdout", "cross-validation"):
            results |= _period(test.subset(folds.fold_of >= 0) if folds else test)
        if scored_on != "training":
            console.loggers.log_scores("cv" if folds else "test", scored.numbers())
        files.write(folder.work / "metrics.json", json.dumps(without_nan(results), indent=2) + "\n")
        files.write(folder.work / "history.csv", _history_csv(classifier.history))
        if run.report:
            from torchlogit.tools.report.page import render  # here, as it loads matplotlib

            files.write(folder.work / REPORT, render(classifier, test, scored, results, notes))
        classifier.save(folder.work / FILE_NAME)
        if console.chosen:
            record_inputs(
                folder, Run.of(run.values() | console.chosen), ranks, reader.checksum, resume=False
            )
        folder.publish(report=run.report)
    return Outcome(folder.path, classifier, scored, results)


def _period(scored: LabelledData) -> dict[str, str]:
    """Return the column that ordered the rows in time, and its first and last values in these."""
    assert scored.units.times is not None
    times = scored.units.times[scored.index]
    ends = np.array([times.min(), times.max()])
    shown = [f"{end:.15g}" for end in ends]
    if scored.units.dated:
        moments = np.datetime_as_string(as_moments(ends), "s")
        shown = [each.removesuffix("T00:00:00").replace("T", " ") for each in moments.tolist()]
    column = scored.role_columns["split_by"]
    return {"split_by": column, "scored_from": shown[0], "scored_to": shown[1]}


def train_all(
    runs: dict[str, Run], base: Run, *, configs: Sequence[str], notes: list[Warning]
) -> Path:
    """A sweep's runs, each in a folder of its name. Returns the folder of them all."""
    if any({"devices", "strategy"} & {*(resolved(run).trainer or ())} for run in runs.values()):
        raise ConfigError(
            "A sweep runs in one process, so it takes no trainer.devices or strategy."
        )
    parent = files.expanded(base.out) if base.out else new_folder(name_of(base))
    if others := sorted({file.parent.name for file in parent.glob(f"*/{FILE_NAME}")} - runs.keys()):
        raise ConfigError(f"{parent} holds other runs, such as {others[0]}. Choose another --out.")
    reader, folders = Reader(), {name: Folder(parent / name) for name in runs}
    finished = {
        name
        for name, run in runs.items()
        if not base.overwrite and has_finished(folders[name], resolved(run), reader.checksum)
    }
    has_more = len(finished) < len(runs) or (parent / SWEEP_SETTINGS).exists()
    # A sweep that was cut short goes on. One that has ended is replaced only with `overwrite`.
    for name in () if base.overwrite else runs:
        cut_short = folders[name].checkpoint.exists() or (name in finished and has_more)
        if not cut_short:
            folders[name].refuse_if_used()
    with _resumable(parent, base):
        for number, (name, run) in enumerate(runs.items(), 1):
            state = ", which has finished" if name in finished else ""
            print(f"Run {number:,} of {len(runs):,}: {name}{state}", file=sys.stderr)
            if name in finished:
                continue
            resume = not base.overwrite and folders[name].checkpoint.exists()
            own = replace(run, out=str(parent / name))
            train(own, resume=resume, configs=configs, notes=notes, reader=reader)
            # What was said of the data holds for the next run too, which does not read it again.
            notes[:] = [note for note in notes if isinstance(note, DataWarning | LeakWarning)]
    return parent


@contextmanager
def _resumable(parent: Path, base: Run) -> Iterator[None]:
    """Keep a sweep's settings in its folder until it ends, for `--resume`."""
    settings = parent / SWEEP_SETTINGS
    made = [each for each in settings.parents if not each.exists()]
    with suppress(OSError):  # of which writing will tell
        settings.parent.mkdir(parents=True, exist_ok=True)
    files.write(settings, config_file.dump(base if base.data is None else resolved(base)))

    def discard() -> None:
        with suppress(OSError):  # as a folder that is not empty gives
            settings.unlink()
            for folder in made:
                folder.rmdir()

    try:
        yield
    except REFUSALS:
        discard()
        raise
    discard()


def _history_csv(history: list[dict[str, float]]) -> str:
    rows: list[Any] = [history[0], *(epoch.values() for epoch in history)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)
