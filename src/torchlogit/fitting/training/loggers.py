"""Telling Lightning loggers what a fit's options were and how it scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

_MOST_LISTED = 20  # a longer list is a value for each row, and no setting
# The module logs these itself, as they were chosen, and some loggers refuse a second value.
_MODULES_OWN = ("weight_decay", "l1", "lr", "solver", "multiclass", "label_smoothing")


@dataclass(frozen=True)
class Loggers:
    each: "Sequence[Logger]" = ()
    step: int = 0  # at which training ended

    def log_options(self, values: Mapping[str, Any]) -> None:
        """Those that are set, and are neither data nor objects."""
        plain = {k: v for k, v in values.items() if k not in _MODULES_OWN and _is_plain(v)}
        for logger in self.each:
            logger.log_hyperparams(plain)

    def log_scores(self, rows: str, scores: Mapping[str, float]) -> None:
        """As `test_accuracy` and so on, where `rows` is "test"."""
        for logger in self.each:
            logger.log_metrics({f"{rows}_{name}": v for name, v in scores.items()}, self.step)
            logger.finalize("success")


def _is_plain(value: object) -> bool:
    members = list(value.values()) if isinstance(value, dict) else value
    if isinstance(members, list):
        return len(members) <= _MOST_LISTED and all(map(_is_plain, members))
    return isinstance(value, str | int | float)
