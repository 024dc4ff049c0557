"""Bringing the JSON of an older model file up to the present format."""

from typing import Any

_STRPTIME_LATEST_YEAR = 2068


def migrated(model: dict[str, Any], version: int) -> dict[str, Any]:
    steps = (_from_version_1, _from_version_2, _from_version_3, _from_version_4)
    for migrate in steps[version - 1 :]:
        model = migrate(model)
    return model


def _from_version_1(model: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had an intercept in every model, and no offsets, trials or soft labels."""
    added = {
        "soft": False,
        "trials": None,
        "offset": None,
        "has_trials": False,
        "has_offset": False,
    }
    return model | {"intercept": True, "reading": model["reading"] | added}


def _from_version_2(model: dict[str, Any]) -> dict[str, Any]:
    """Version 2 took any run of letters for a word, and two-digit years as strptime does."""
    tokeniser = {"words": [1, 1], "chars": None, "unspaced": False}
    for term in model["encoder"].get("columns", ()):
        if "idf" in term:
            term.update(tokeniser=tokeniser, blank_share=None)
    model["reading"]["read"]["latest_year"] = _STRPTIME_LATEST_YEAR
    return model


def _from_version_3(model: dict[str, Any]) -> dict[str, Any]:
    """Version 3 had one term for each column in use, which took its name and kind from there."""
    encoder = model["encoder"]
    if encoder["kind"] == "table":
        used = [field for field in encoder["fields"] if field["kind"] != "unused"]
        encoder["terms"] = [
            {"term": field["kind"].replace("date", "number"), "name": field["name"], **state}
            for field, state in zip(used, encoder.pop("columns"), strict=True)
        ]
    return model | {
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
