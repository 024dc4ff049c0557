"""The data sets that ship with the package. README.md here has their credit."""

from pathlib import Path

from torchlogit.errors import DataError, quote, suggest

_PREFIX = "example:"
_TARGETS = {
    "breast_cancer": "diagnosis",
    "digits": "digit",
    "housing": "Sat",
    "infert": "case",
    "penguins": "species",
}


def is_example(data: object) -> bool:
    return isinstance(data, str) and data.startswith(_PREFIX)


def path(data: str) -> Path:
    return Path(__file__).with_name(f"{_name(data)}.csv")


def target(data: str) -> str:
    return _TARGETS[_name(data)]


def _name(data: str) -> str:
    name = data.removeprefix(_PREFIX)
    if name not in _TARGETS:
        raise DataError(f"There is no example {quote(name)}. {suggest(name, _TARGETS)}")
    return name
