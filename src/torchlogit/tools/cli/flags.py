"""The commands and their flags, made from the same dataclasses as `fit`'s keywords."""

import argparse
from collections.abc import Iterable
from dataclasses import Field, fields
from typing import Any, NoReturn

from torchlogit import __version__
from torchlogit.errors import ConfigError
from torchlogit.options import checks
from torchlogit.options.groups import ReadOptions, Run

RUN_FIELDS = {each.name: each for each in fields(Run)}
READ_FIELDS = {f"read.{each.name}": each for each in fields(ReadOptions)}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See {self.prog} --help.")


def make_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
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
            _add_option(sub, key, (RUN_FIELDS | READ_FIELDS)[key], of_model="MODEL" in own)
        sub.set_defaults(
            known=[f"--{key}" for key in (*own, *options) if not key.isupper()],
            switches=[f"--{key}" for key in options if _is_switch((RUN_FIELDS | READ_FIELDS)[key])],
        )

    model, data = (
        {"help": "a model file or its run folder"},
        {"help": RUN_FIELDS["data"].metadata["help"]},
    )
    reading = ["read", *READ_FIELDS]
    labelling = ["target", "relabel", "soft", "trials", "sample_weight", "offset", "choice"]
    sampling = ["survey", "groups", "cluster"]
    command(
        "train",
        "fit a model, score it and write a run folder",
        [*RUN_FIELDS, *READ_FIELDS],
        DATA={**data, "nargs": "?"},
        config={
            "metavar": "FILE",
            "action": "append",
            "help": "YAML with the same keys as these flags, which override it; later ones do too",
        },
        resume={"metavar": "DIR", "help": "continue an interrupted run or sweep"},
    )
    command(
        "predict",
        "write predictions and probabilities as CSV",
        ["threshold", "offset", "choice", *reading],
        MODEL=model,
        DATA=data,
        out={"metavar": "FILE", "help": "instead of standard output"},
        keep={"metavar": "COLUMN", "action": "append", "help": "carry this column through"},
        reasons={"metavar": "N", "help": "add the N columns that most favour each prediction"},
    )
    command(
        "evaluate",
        "score a model on labelled data",
        ["threshold", "by", *labelling, *sampling, *reading],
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
        "coverage",
        "choose a model's conformal sets, on new labelled data",
        [*labelling, *sampling, *reading],
        MODEL=model,
        DATA=data,
        coverage={"default": 0.9, "help": "how often a set holds the true class (default: 0.9)"},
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
        base_class={"metavar": "LABEL", "help": RUN_FIELDS["base_class"].metadata["help"]},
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
    column = {"metavar": "COLUMN", "required": True}
    command(
        "ratings",
        "rate items from games between two of them",
        ["sample_weight", "survey", "cluster", *reading],
        DATA=data,
        first={**column, "help": "of the first item in each game"},
        second={**column, "help": "of the second"},
        outcome={**column, "help": "1 if the first won, 0 if it lost and 0.5 for a tie"},
        covariate={"metavar": "COLUMN", "action": "append", "help": "also moves the first's odds"},
        weight_decay={"metavar": "VALUE", "help": "shrinks the ratings (default: only if needed)"},
        advantage={"action": "store_true", "help": "fit an advantage for coming first"},
        csv=as_csv,
    )
    command(
        "export", "write a model as ONNX", MODEL=model, FILE={"help": "the .onnx file to write"}
    )
    return parser, made


def _add_option(
    parser: argparse.ArgumentParser, key: str, field: Field[Any], *, of_model: bool
) -> None:
    """`of_model` is for a command whose defaults are those of a saved model."""
    help, switch = field.metadata["help"], _is_switch(field)
    if isinstance(field.default, str | int | float) and "default" not in help:
        default = "the model's" if of_model else field.default
        help += f" (default: {default})"
    parser.add_argument(
        f"--{key}",
        dest=f"option:{key}",
        action="append",
        metavar="[BOOL]" if switch else "VALUE",
        help=help,
    )


def _is_switch(field: Field[Any]) -> bool:
    return field.metadata["check"] is checks.boolean
