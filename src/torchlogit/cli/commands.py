"""Each command is one call and a display. Imports are local, so each loads only what it uses."""

import json
import sys
from argparse import Namespace
from contextlib import nullcontext
from functools import reduce
from pathlib import Path

from torchlogit.errors import ConfigError, quote
from torchlogit.options import config_file
from torchlogit.options.groups import Run
from torchlogit.runtime import files

_NOT_CSV = (
    *(".safetensors", ".yaml", ".json", ".jsonl", ".html", ".onnx", ".xlsx"),
    *(".parquet", ".feather", ".arrow", ".gz", ".bz2", ".xz", ".zst", ".zip"),
)


def train(args: Namespace, notes: list[Warning]) -> None:
    if args.data and args.options.get("data") not in (None, args.data):
        raise ConfigError("The data is named twice, as DATA and as --data. Give one of them.")
    given = args.options | ({"data": args.data} if args.data else {})
    if "holdout" in given:  # the flag overrides a config's test file too
        given.setdefault("test", None)
    elif "test" in given:  # and the other way round
        given["holdout"] = None
    configs = args.config or []
    values = reduce(config_file.merged, [*map(config_file.load, configs), given])
    run = None if args.resume else Run.of(values)  # a misspelt key fails before the slow imports

    from torchlogit.cli import display, runs

    run = run or runs.resumed(args.resume, values)
    outcome = runs.train(run, resume=bool(args.resume), configs=configs, notes=notes)
    if outcome:
        display.results(outcome.results, outcome.scored)
        display.line(
            f"\nSaved to {outcome.folder}. Open {outcome.folder / 'report.html'} for the plots."
        )


def predict(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.classifier.classifier import load
    from torchlogit.cli.predictions import write_predictions

    if Path(args.out or "").suffix.lower() in _NOT_CSV:
        raise ConfigError(f"predict writes CSV, so --out cannot be {args.out}.")
    classifier = load(args.model)
    classifier.threshold = args.options.get("threshold")
    out = args.out and _output(args.out, args)
    source = classifier.open(args.data, args.options.get("read"))
    with files.replacing(out) if out else nullcontext(sys.stdout.buffer) as file:
        write_predictions(classifier, source, file, args.keep or (), args.options.get("offset"))
    if classifier.positive is not None:
        positive = f"{quote(classifier.positive)}, above {classifier.threshold:.4g}"
        print(f"The positive class is {positive}.", file=sys.stderr)


def evaluate(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.classifier.classifier import load
    from torchlogit.metrics.evaluation import without_nan

    classifier = load(args.model)
    classifier.threshold = args.options.pop("threshold", None)
    data = classifier.labelled(args.data, **args.options)
    scored = classifier.scored(data)
    results = classifier.evaluate(scored, intervals=args.intervals)
    if args.report:
        from torchlogit.report.page import render

        files.write(_output(args.report, args), render(classifier, data, scored, results, notes))
    if args.json:
        print(json.dumps(without_nan(results), indent=2))
    else:
        from torchlogit.cli import display

        display.results(results, scored)


def threshold(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.classifier.classifier import load

    out = _output(args.out, args, model=True)
    classifier = load(args.model)
    chosen = classifier.choose_threshold(
        args.options.pop("threshold", None), args.data, **args.options
    )
    classifier.save(out)
    print(json.dumps({"positive": classifier.positive, "threshold": chosen}))


def summary(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.classifier.classifier import load
    from torchlogit.classifier.contrasts import base_class_of
    from torchlogit.cli import display
    from torchlogit.cli.predictions import write_table

    classifier = load(args.model)
    if args.base_class is not None:
        classifier.base_class = base_class_of(
            args.base_class, classifier.classes, classifier.structure
        )
    table = classifier.summary(args.errors, args.level)
    if args.csv:
        write_table(table, sys.stdout.buffer)
    else:
        display.summary(classifier, table, args.errors, float(args.level))


def export(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.classifier.classifier import load
    from torchlogit.classifier.export import export_onnx

    export_onnx(load(args.model), _output(args.file, args))


def _output(path: str, args: Namespace, *, model: bool = False) -> str:
    """`path`, unless writing there would destroy something. `model` says that it is to be one."""
    from torchlogit.classifier.model_file import file_of
    from torchlogit.sources.overlap import refuse_overlap

    target = files.resolved(path)
    if target.suffix == ".safetensors" and target.exists() and not model:
        raise ConfigError(f"{path} is a model. Write to another file.")
    labels = args.options.get("target")
    label_file = labels if str(labels).lower().endswith(".npy") else None
    refuse_overlap([path], [file_of(args.model), vars(args).get("data"), label_file])
    return path
