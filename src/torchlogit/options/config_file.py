"""YAML configs. Scalars stay text until an option's check types them, so `no` can be a label."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from torchlogit.errors import ConfigError, OptionWarning, listing, quote, warn
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import Options, Run
from torchlogit.runtime import files

_NULLS = ("", "~", "null", "Null", "NULL")
_LARGEST = 2**22  # characters


def load(path: str | Path) -> dict[str, Any]:
    try:
        with files.expanded(path).open(encoding="utf-8-sig") as file:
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
        return node and _Walk(source).value(node, typed)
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
    """`changes` over `base`, key by key within `read`, `trainer` and `sweep`."""
    result = base | changes
    for key in ("read", "trainer", "sweep"):
        if isinstance(base.get(key), dict) and isinstance(changes.get(key), dict):
            result[key] = base[key] | changes[key]
    return result


def with_value(base: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    """`key` may be dotted, as `read.decimal` is."""
    group, _, member = key.partition(".")
    return merged(base, {group: {member: value} if member else value})


def under(keywords: Mapping[str, Any]) -> tuple[Options, str | None]:
    """`fit`'s keywords over those of the files in `config`, and the data that those name."""
    given = dict(keywords)
    paths = checked(
        "config", checks.either(checks.several(checks.path), checks.path), given.pop("config")
    )
    values = reduce(merged, map(load, paths if isinstance(paths, list) else [paths]))
    known = {each.name for each in fields(Options)}
    run = Run.of({key: value for key, value in values.items() if key not in known})
    if run.sweep:
        raise ConfigError("A config with a sweep is many fits. Run it with torchlogit train.")
    asked = [key for key in values if key not in known | {"data", "report"}]
    if idle := [key for key in asked if getattr(run, key)]:
        warn(OptionWarning, f"The config's {listing(idle)} is only for torchlogit train.")
    return Options.of(merged({key: values[key] for key in known & values.keys()}, given)), run.data


@dataclass
class _Walk:
    """From YAML's nodes to plain values. Aliases must not expand a small file without bound."""

    source: str
    seen: set[int] = field(default_factory=set)
    characters: int = 0

    def value(self, node: yaml.Node, typed: bool) -> Any:
        if isinstance(node, yaml.ScalarNode):
            text = self._text(node)
            return text if node.style else _plain(text, typed)
        if id(node) in self.seen:
            raise self._fault(node, "a list or mapping cannot be reused by alias. Write it out.")
        self.seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            return [self.value(each, typed) for each in node.value]
        values: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._fault(key, "a key must be a name.")
            name = self._text(key)
            if name in values:
                raise self._fault(key, f"{quote(name)} is given twice.")
            values[name] = self.value(value, typed or name.partition(".")[0] == "trainer")
        return values

    def _text(self, node: yaml.ScalarNode) -> str:
        self.characters += len(node.value)
        if self.characters > _LARGEST:
            limit = f"over the limit of {_LARGEST:,} characters"
            raise self._fault(node, f"with its aliases written out, the config is {limit}.")
        return node.value

    def _fault(self, node: yaml.Node, cause: str) -> ConfigError:
        return ConfigError(f"{self.source}, line {node.start_mark.line + 1}: {cause}")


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
