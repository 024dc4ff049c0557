"""Flags, made from the same dataclasses as `fit`'s keywords."""

import argparse
from collections.abc import Iterable
from dataclasses import Field, fields
from itertools import pairwise
from typing import Any, NoReturn

from torchlogit import __version__
from torchlogit.errors import ConfigError, quote, suggest
from torchlogit.options import checks, config_file
from torchlogit.options.groups import ReadOptions, Run, checked

_RUN = {each.name: each for each in fields(Run)}
_READ = {f"read.{each.name}": each for each in fields(ReadOptions)}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See {self.prog} --help.")


def parse(argv: list[str]) -> argparse.Namespace:
    """Flags that are options end up in `.options`, as a config file would give them."""
    parser, flags = _parser()
    if not argv:
        parser.print_help()
        parser.exit()
    for flag in {word.partition("=")[0] for word in argv if word.startswith("--trainer.")}:
        flags["train"].add_argument(flag, dest=f"option:{flag[2:]}", action="append")
    # A bare switch must not take the word after it, which may be the data, for its value.
    switches = [
        f"--{k}" for k, f in (_RUN | _READ).items() if f.metadata["check"] is checks.boolean
    ]
    argv = [
        f"{word}=true" if word in switches and after.lower() not in checks.BOOLEANS else word
        for word, after in pairwise([*argv, ""])
    ]
    parsed, unknown = parser.parse_known_args(argv)
    if unknown:
        known = flags[parsed.command].get_default("known")
        hint = suggest(unknown[0].partition("=")[0], known) if unknown[0].startswith("-") else ""
        raise ConfigError(f"Unknown argument {quote(unknown[0])}. {hint}")

    parsed.options = {}
    for key, texts in list(vars(parsed).items()):
        if key.startswith("option:") and texts:
            name = key.removeprefix("option:")
            group, _, member = name.partition(".")
            change = {group: {member: _value(name, texts)} if member else _value(name, texts)}
            parsed.options = config_file.merged(parsed.options, change)
    return parsed


def _value(name: str, texts: list[str]) -> Any:
    """Repeats of a flag add up if it takes a list of columns or a mapping; else the last wins."""
    field = (_RUN | _READ).get(name)
    values = [_one_value(name, field, text) for text in texts]
    if len(values) == 1:
        return values[0]
    if name != "threshold" and all(isinstance(value, dict) for value in values):
        return {key: each for value in values for key, each in value.items()}
    if field and field.metadata["check"] is checks.text_columns:
        columns = (checked(name, checks.text_columns, value) for value in values)
        return {key: each for value in columns for key, each in value.items()}
    if name == "target" or (field and field.metadata["check"] in (checks.names, checks.cell_texts)):
        return [
            each for value in values for each in (value if isinstance(value, list) else [value])
        ]
    return values[-1]


def _one_value(name: str, field: Field[Any] | None, text: str) -> Any:
    verbatim = field is not None and field.metadata["verbatim"]
    if name.startswith("trainer") or (
        text[:1] in ("[", "{") and (name == "target" or not verbatim)
    ):
        return config_file.parse(text, f"--{name}", typed=name.startswith("trainer"))
    return None if text == "null" and not verbatim else text


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser(
        "torchlogit", description="Logistic regression for PyTorch.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"torchlogit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    made: dict[str, argparse.ArgumentParser] = {}

    def command(name: str, help: str, options: Iterable[str] = (), **own: dict[str, Any]) -> None:
        sub = made[name] = commands.add_parser(
            name, help=help, description=help, allow_abbrev=False
        )
        for key, settings in own.items():
            if key.isupper():
                sub.add_argument(key.lower(), metavar=key, **settings)
            else:
                sub.add_argument(f"--{key}", **settings)
        for key in options:
            _add_option(sub, key, (_RUN | _READ)[key])
        sub.set_defaults(known=[f"--{key}" for key in (*own, *options) if not key.isupper()])

    model, data = (
        {"help": "a model file or its run folder"},
        {"help": _RUN["data"].metadata["help"]},
    )
    reading = ["read", *_READ]
    labelling = ["target", "relabel", "soft", "trials", "sample_weight", "offset"]
    command(
        "train",
        "fit a model, score it and write a run folder",
        [*_RUN, *_READ],
        DATA={**data, "nargs": "?"},
        config={
            "metavar": "FILE",
            "action": "append",
            "help": "YAML with the same keys as these flags, which override it; later ones do too",
        },
        resume={"metavar": "DIR", "help": "continue an interrupted run"},
    )
    command(
        "predict",
        "write predictions and probabilities as CSV",
        ["threshold", "offset", *reading],
        MODEL=model,
        DATA=data,
        out={"metavar": "FILE", "help": "instead of standard output"},
        keep={"metavar": "COLUMN", "action": "append", "help": "carry this column through"},
        reasons={"metavar": "N", "help": "add the N columns that most favour each prediction"},
    )
    command(
        "evaluate",
        "score a model on labelled data",
        ["threshold", "by", *labelling, *reading],
        MODEL=model,
        DATA=data,
        json={"action": "store_true", "help": "print JSON instead of tables"},
        intervals={"action": "store_true", "help": "add 95%% bootstrap intervals"},
        report={"metavar": "FILE", "help": "also write an HTML report"},
    )
    command(
        "threshold",
        "choose a model's threshold again, on new labelled data",
        ["threshold", *labelling, *reading],
        MODEL=model,
        DATA=data,
        out={"metavar": "FILE", "required": True, "help": "where to save the changed model"},
    )
    command(
        "summary",
        "print coefficients, odds ratios and standard errors",
        MODEL=model,
        errors={
            "choices": ["classical", "robust", "cluster"],
            "help": "the kind of standard error",
        },
        base_class={"metavar": "LABEL", "help": _RUN["base_class"].metadata["help"]},
        level={"default": 0.95, "help": "of the intervals (default: 0.95)"},
        csv={"action": "store_true", "help": "print every term as CSV"},
    )
    as_csv = {"action": "store_true", "help": "print CSV"}
    command(
        "drift",
        "show how far each column has moved from the training rows",
        reading,
        MODEL=model,
        DATA=data,
        csv=as_csv,
    )
    command(
        "compare",
        "tabulate the options that differ among runs, and their metrics",
        RUN={"nargs": "+", "help": "a run folder, or a folder of them"},
        csv=as_csv,
    )
    command(
        "export", "write a model as ONNX", MODEL=model, FILE={"help": "the .onnx file to write"}
    )
    return parser, made


def _add_option(parser: argparse.ArgumentParser, key: str, field: Field[Any]) -> None:
    help, switch = field.metadata["help"], field.metadata["check"] is checks.boolean
    if isinstance(field.default, str | int | float) and "default" not in help:
        help += f" (default: {field.default})"
    parser.add_argument(
        f"--{key}",
        dest=f"option:{key}",
        action="append",
        metavar="[BOOL]" if switch else "VALUE",
        help=help,
    )
