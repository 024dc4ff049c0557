"""From the words of a command line to options, as a config file would give them."""

import argparse
from dataclasses import Field
from itertools import pairwise
from typing import Any

from torchlogit.errors import ConfigError, quote, suggest
from torchlogit.options import checks, config_file
from torchlogit.options.checks import checked
from torchlogit.tools.cli.flags import READ_FIELDS, RUN_FIELDS, make_parser


def parse(argv: list[str]) -> argparse.Namespace:
    """Flags that are options end up in `.options`, as a config file would give them."""
    parser, flags = make_parser()
    if not argv:
        parser.print_help()
        parser.exit()
    for flag in {word.partition("=")[0] for word in argv if word.startswith("--trainer.")}:
        flags["train"].add_argument(flag, dest=f"option:{flag[2:]}", action="append")
    # A bare switch must not take the word after it, which may be the data, for its value.
    switches = flags[argv[0]].get_default("switches") if argv[0] in flags else []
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
            parsed.options = config_file.with_value(parsed.options, name, _value(name, texts))
    return parsed


def _value(name: str, texts: list[str]) -> Any:
    """Repeats of a flag add up if it takes a list of columns or a mapping; else the last wins."""
    field = (RUN_FIELDS | READ_FIELDS).get(name)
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
