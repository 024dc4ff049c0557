"""YAML configs. Scalars stay text until an option's check types them, so `no` can be a label."""

import re
from pathlib import Path
from typing import Any

import yaml

from torchlogit.errors import ConfigError, quote
from torchlogit.options.groups import Run

_NULLS = ("", "~", "null", "Null", "NULL")
_LARGEST = 2**22  # characters


def load(path: str | Path) -> dict[str, Any]:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if len(text) > _LARGEST:
        raise ConfigError(f"{path} is too large to be a config.")
    values = parse(text, str(path))
    if not isinstance(values, dict | None):
        raise ConfigError(f"{path} must hold lines of the form key: value.")
    return values or {}


def parse(text: str, source: str, *, typed: bool = False) -> Any:
    """`typed` gives numbers and booleans, for Trainer arguments, which have no checks of ours."""
    try:
        node = yaml.compose(text, yaml.BaseLoader)
        return node and _value(node, source, typed, set())
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        raise ConfigError(f"{source} is not valid YAML.") from None


def dump(run: Run) -> str:
    """Every option but where the run went, so that running it again overwrites nothing."""
    values = {**run.values(), "read": run.read.values()}
    del values["out"], values["overwrite"]
    return yaml.safe_dump({"data": None} | values, sort_keys=False, allow_unicode=True)


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`changes` over `base`, key by key within `read` and `trainer`."""
    result = base | changes
    for key in ("read", "trainer"):
        if isinstance(base.get(key), dict) and isinstance(changes.get(key), dict):
            result[key] = base[key] | changes[key]
    return result


def _value(node: yaml.Node, source: str, typed: bool, seen: set[int]) -> Any:
    place = f"{source}, line {node.start_mark.line + 1}"
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else _plain(node.value, typed)
    if id(node) in seen:  # which could make a small file expand without bound
        raise ConfigError(f"{place}: a list or mapping cannot be reused by alias. Write it out.")
    seen.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        return [_value(each, source, typed, seen) for each in node.value]
    values: dict[str, Any] = {}
    for key, value in node.value:
        place = f"{source}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"{place}: a key must be a name.")
        if key.value in values:
            raise ConfigError(f"{place}: {quote(key.value)} is given twice.")
        values[key.value] = _value(value, source, typed or key.value == "trainer", seen)
    return values


def _plain(text: str, typed: bool) -> Any:
    if text in _NULLS:
        return None
    if typed and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if typed and re.fullmatch(r"-?[0-9]+", text):
        return int(text)
    if typed and re.fullmatch(r"-?[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?", text):
        return float(text)
    return text
