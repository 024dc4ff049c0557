"""A group of options as a dataclass, whose fields carry their checks and their help."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from torchlogit.errors import ConfigError, quote, suggest
from torchlogit.options import checks as c
from torchlogit.options.checks import checked


def option(default: Any, check: c.Check, help: str, *, verbatim: bool = False) -> Any:
    """`verbatim` marks a value that is the user's own text, so a flag never reads it as YAML."""
    return field(default=default, metadata={"check": check, "help": help, "verbatim": verbatim})


@dataclass(frozen=True)
class Settings:
    """Fields are checked and typed on construction."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is None and each.name != "quote":  # where it means no quoting
                object.__setattr__(self, each.name, each.default)
            elif value is not each.default:
                value = checked(each.name, each.metadata["check"], value)
                object.__setattr__(self, each.name, value)

    @classmethod
    def of(cls, values: object) -> Self:
        if isinstance(values, cls):
            return values
        if not isinstance(values, Mapping):
            raise ValueError("a mapping such as {key: value}")
        known = [each.name for each in fields(cls)]
        for key in values:
            if key not in known:
                raise ConfigError(f"Unknown option {quote(key)}. {suggest(key, known)}")
        return cls(**values)

    def values(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}
