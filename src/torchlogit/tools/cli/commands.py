"""Each command is one call and a display. Imports are local, so each loads only what it uses."""

import json
import sys
from argparse import Namespace
from contextlib import nullcontext
from functools import reduce
from pathlib import Path

from torchlogit import limits
from torchlogit.errors import ConfigError, MetricWarning, ModelFileError, quote, warn
from torchlogit.options import checks, config_file
from torchlogit.options.checks import checked
from torchlogit.options.groups import DataOptions, Run
from torchlogit.runtime import files
from torchlogit.tools.cli import sweeps

_WAYS_TO_SCORE = {"holdout", "test", "cv"}
_MODEL = ".safetensors"
_NOT_CSV = (
    *(".safetensors", ".yaml", ".json", ".jsonl", ".html", ".onnx", ".xlsx"),
    *(".parquet", ".feather", ".arrow", ".gz", ".bz2", ".xz", ".zst", ".zip"),
)


def train(args: Namespace, notes: list[Warning]) -> None:
    if args.data and args.options.get("data") not in (None, args.data):
        raise ConfigError("The data is named twice, as DATA and as --data. Give one of them.")
    given = args.options | ({"data": args.data} if args.data else {})
    if chosen := given.keys() & _WAYS_TO_SCORE:  # a flag for one overrides a config's other
        given = dict.fromkeys(_WAYS_TO_SCORE - chosen) | given
    configs = args.config or []
    values = reduce(config_file.merged, [*map(config_file.load, configs), given])
    if isinstance(values.get("sweep"), dict) and "sweep" not in given:  # flags override it too
        values["sweep"] = {k: v for k, v in values["sweep"].items() if k not in args.options}
    resume = args.resume
    if resume and (saved := files.expanded(resume) / sweeps.SWEEP_SETTINGS).is_file():
        values, resume = sweeps.resumed(saved, values) | {"out": resume}, None
    run = None if resume else Run.of(values)  # a misspelt key fails before the slow imports
    planned = sweeps.runs_of(values) if run and run.sweep else {}
    from torchlogit.tools.cli import comparison, display, resuming, run_folder, runs, tables

    if run and planned:
        folder = runs.train_all(planned, run, configs=configs, notes=notes)
        tables.show_frame(comparison.table([folder / name for name in planned]), left=1)
        tables.line(f"\nSaved {len(planned):,} runs in {folder}.")
        return
    run = run or resuming.resumed(resume, values)
    outcome = runs.train(run, resume=bool(resume), configs=configs, notes=notes)
    if outcome:
        display.results(outcome.results, outcome.scored)
        plots = f" Open {outcome.folder / run_folder.REPORT} for the plots." if run.report else ""
        tables.line(f"\nSaved to {outcome.folder}.{plots}")


def predict(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.results.classifier.classifier import load
    from torchlogit.tools.cli.predictions import write_predictions

    if Path(args.out or "").suffix.lower() in _NOT_CSV:
        raise ConfigError(f"predict writes CSV, so --out cannot be {args.out}.")
    reasons = checked("reasons", checks.integer(0, limits.REASONS), args.reasons or 0)
    classifier = load(args.model)
    classifier.threshold = args.options.get("threshold")
    out = args.out and _output(args.out, args, ".csv", ".txt", ".out", "")
    source = classifier.open(args.data, args.options.get("read"))
    with files.replacing(out) if out else nullcontext(sys.stdout.buffer) as file:
        offset, choice = (args.options.get(name) for name in ("offset", "choice"))
        write_predictions(classifier, source, file, args.keep or (), offset, reasons, choice=choice)
    if isinstance(classifier.threshold, float):
        positive = f"{quote(classifier.positive)}, above {classifier.threshold:.4g}"
        print(f"The positive class is {positive}.", file=sys.stderr)


def evaluate(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.results.classifier.classifier import load
    from torchlogit.results.metrics.evaluation import without_nan

    classifier = load(args.model)
    classifier.threshold = args.options.pop("threshold", None)
    data = classifier.labelled(args.data, **args.options)
    scored = classifier.scored(data)
    results = classifier.evaluate(scored, intervals=args.intervals)
    if classifier.trained_on(data):
        warn(MetricWarning, f"{data.name} trained this model, so these metrics are optimistic.")
    if args.report:
        from torchlogit.tools.report.page import render

        files.write(
            _output(args.report, args, ".html", ".htm"),
            render(classifier, data, scored, results, notes),
        )
    if args.json:
        print(json.dumps(without_nan(results), indent=2))
    else:
        from torchlogit.tools.cli import display

        display.results(results, scored)


def threshold(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.results.classifier.classifier import load

    out = _output(args.out, args, _MODEL)
    classifier = load(args.model)
    goal = args.options.pop("threshold", classifier.goal)
    data = classifier.labelled(args.data, **args.options)
    chosen = classifier.choose_threshold(goal, data)
    if classifier.trained_on(data):
        warn(MetricWarning, f"{data.name} trained this model, so new rows may miss the goal.")
    classifier.save(out)
    print(
        json.dumps({"positive": classifier.positive, "threshold": chosen, "goal": classifier.goal})
    )


def coverage(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.results.classifier.classifier import load

    out = _output(args.out, args, _MODEL)
    classifier = load(args.model)
    chosen = classifier.choose_coverage(args.coverage, args.data, **args.options)
    classifier.save(out)
    print(json.dumps({"coverage": classifier.coverage, "set_threshold": chosen}))


def summary(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.results.classifier.classifier import load
    from torchlogit.results.classifier.contrasts import base_class_of
    from torchlogit.tools.cli import display
    from torchlogit.tools.cli.tables import write_table

    classifier = load(args.model)
    if args.base_class is not None:
        classifier.base_class = base_class_of(
            args.base_class, classifier.classes, classifier.family
        )
    table = classifier.summary(args.errors, args.level)
    if args.csv:
        write_table(table, sys.stdout.buffer)
    else:
        display.summary(classifier, table, args.errors, float(args.level))


def drift(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.results.classifier.classifier import load
    from torchlogit.tools.cli import tables

    table = load(args.model).drift(args.data, read=args.options.get("read"))
    if args.csv:
        tables.write_table(table, sys.stdout.buffer)
    else:
        tables.line("A psi under 0.1 is usually little change, and one over 0.25 a large one.")
        tables.show_frame(table.select("column", "change", table["psi"].round(4)), left=2)


def compare(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.tools.cli import comparison, tables

    table = comparison.table(comparison.run_folders(args.run))
    if args.csv:
        tables.write_table(table, sys.stdout.buffer)
    else:
        tables.show_frame(table, left=1)


def ratings(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.fitting.rating import rate_table
    from torchlogit.tools.cli import tables

    roles = (args.first, args.second, args.outcome)
    keywords = args.options | {"intercept": args.advantage, "weight_decay": args.weight_decay}
    table, effects = rate_table(args.data, roles, args.covariate or [], keywords)
    if args.csv:
        tables.write_table(table, sys.stdout.buffer)
    else:
        tables.show_frame(table, left=1)
    if len(effects):
        tables.show_frame(effects, left=1, stderr=args.csv)


def export(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.results.classifier.classifier import load
    from torchlogit.results.classifier.export import export_onnx

    export_onnx(load(args.model), _output(args.file, args, ".onnx"))


def _output(path: str, args: Namespace, *suffixes: str) -> str:
    """Return `path`, unless writing there would destroy an input, or a file of another kind."""
    from torchlogit.data.sources.overlap import refuse_overlap
    from torchlogit.results.classifier.model_file import file_of

    target = files.resolved(path)
    label_file = DataOptions(target=args.options.get("target")).label_file
    refuse_overlap([path], [file_of(args.model), vars(args).get("data"), label_file])
    if not (target.is_file() and target.stat().st_size):
        return path
    is_own_kind = _is_model(target) if _MODEL in suffixes else target.suffix.lower() in suffixes
    if not is_own_kind:
        kind = "model" if _MODEL in suffixes else f"{suffixes[0]} file"
        raise ConfigError(f"{path} exists, and is no {kind}. Write to another file.")
    return path


def _is_model(file: Path) -> bool:
    """The name does not show it: ours may end in anything, and other networks' end as ours do."""
    from torchlogit.results.classifier.model_file import read

    try:
        read(file)
    except ModelFileError:
        return False
    return True
