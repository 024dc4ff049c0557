"""Bringing the JSON of an older model file up to the present format."""

from typing import Any

_STRPTIME_LATEST_YEAR = 2068


def migrated(model: dict[str, Any], version: int) -> dict[str, Any]:
    for older, migrate in STEPS.items():
        if older >= version:
            model = migrate(model)
    return model


def _from_version_1(model: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had an intercept in every model, and no offsets, trials or soft labels.

    It took any run of letters for a word, and two-digit years as strptime does. Each column in use
    was one term, which took its name and kind from there.
    """
    reading, encoder = model["reading"], model["encoder"]
    reading |= {"trials": None, "offset": None}
    reading |= {"soft": False, "has_trials": False, "has_offset": False}
    reading["read"]["latest_year"] = _STRPTIME_LATEST_YEAR
    if encoder["kind"] == "table":
        used = [field for field in encoder["fields"] if field["kind"] != "unused"]
        encoder["terms"] = [
            {"term": field["kind"].replace("date", "number"), "name": field["name"], **state}
            for field, state in zip(used, encoder.pop("columns"), strict=True)
        ]
    tokeniser = {"words": [1, 1], "chars": None, "unspaced": False}
    for term in encoder.get("terms", ()):
        if "idf" in term:
            term.update(tokeniser=tokeniser, blank_share=None)
    return model | {
        "intercept": True,
        "base_class": None,
        "unpenalized": [],
        "labels_digest": None,
        "source_digest": None,
    }


def _from_version_4(model: dict[str, Any]) -> dict[str, Any]:
    """Version 4 kept a column of weights but none of groups, and one penalty for every label."""
    reading = model["reading"]
    del reading["soft"]  # which the family says
    column = reading.pop("weight_column")
    reading["columns"] = {} if column is None else {"sample_weight": column}
    reading["has_weights"] = column is not None
    reading["survey"] = reading.get("survey") or None  # false only meant that it was not declared
    return model | {
        "label_penalties": [],
        "prior": [],
        "empty_classes": [],
        "settings": {},
        "coverage": None,
        "set_threshold": None,
    }


#: Each released version, from the oldest, with the step that brings it to the next.
STEPS = {1: _from_version_1, 4: _from_version_4}
