"""A table's column, and the kind of thing it holds."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["number", "date", "category", "text", "vector", "tags", "unused"]


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    detail: str | None = None  # how numbers or dates are spelt, or why the column is unused
    unit: str = ""  # the currency or % that its numbers were written with

    @property
    def used(self) -> bool:
        return self.kind != "unused"
