"""Each command is one call and a display. Imports are local, so each loads only what it uses."""

import json
import sys
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from torchlogit.errors import ConfigError, quote
from torchlogit.options import config_file
from torchlogit.options.groups import Run
from torchlogit.runtime import files

_NOT_CSV = (".safetensors", ".yaml", ".json", ".html", ".parquet", ".onnx", ".gz", ".xlsx")


def train(args: Namespace, notes: list[Warning]) -> None:
    given = args.options | ({"data": args.data} if args.data else {})
    if "holdout" in given:  # the flag overrides a config's test file too
        given.setdefault("test", None)
    values = config_file.merged(config_file.load(args.config) if args.config else {}, given)
    run = None if args.resume else Run.of(values)  # a misspelt key fails before the slow imports

    from torchlogit.cli import display, runs

    run = run or runs.resumed(args.resume, values)
    outcome = runs.train(run, resume=bool(args.resume), notes=notes)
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
    source = classifier.open(args.data, args.options.get("read"))
    with (
        files.replacing(_output(args.out, args))
        if args.out
        else nullcontext(sys.stdout.buffer) as file
    ):
        write_predictions(classifier, source, file, args.keep or (), args.options.get("offset"))
    if classifier.positive is not None:
        positive = f"{quote(classifier.positive)}, above {classifier.threshold:.4g}"
        print(f"The positive class is {positive}.", file=sys.stderr)


def evaluate(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.classifier.classifier import load
    from torchlogit.classifier.evaluation import without_nan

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

    classifier = load(args.model)
    chosen = classifier.choose_threshold(
        args.options.pop("threshold", None), args.data, **args.options
    )
    classifier.save(_output(args.out, Namespace(data=args.data)))
    print(json.dumps({"positive": classifier.positive, "threshold": chosen}))


def summary(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.classifier.classifier import load
    from torchlogit.cli import display
    from torchlogit.cli.predictions import write_table

    classifier = load(args.model)
    table = classifier.summary(args.errors, args.level)
    if args.csv:
        write_table(table, sys.stdout.buffer)
    else:
        display.summary(classifier, table, args.errors, float(args.level))


def export(args: Namespace, notes: list[Warning]) -> None:
    from torchlogit.classifier.classifier import load
    from torchlogit.classifier.export import export_onnx

    export_onnx(load(args.model), _output(args.file, args))


def _output(path: str, args: Namespace) -> str:
    """`path`, unless writing there would destroy one of the command's own inputs."""
    if Path(path).suffix == ".safetensors" and Path(path).exists() and "model" in args:
        raise ConfigError(f"{path} is a model. Write to another file.")
    inputs = [Path(vars(args)[key]) for key in ("data", "model") if key in args]
    for given in (*inputs, *(each / "model.safetensors" for each in inputs)):
        if given.is_file() and Path(path).is_file() and given.samefile(path):
            raise ConfigError(f"{path} is an input of this command. Write to another file.")
    return path
