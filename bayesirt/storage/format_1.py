"""The frozen reader of format 1, which release 0.1.0 wrote.

Format 1 stored that release's Python class and field names. This module translates them to format 2, as JSON
data, and imports nothing from the package: no later renaming needs to change it.
"""

import json
from collections.abc import Mapping
from typing import Any

_TYPE_NAMES = {
    "IRT": "irt",
    "Crossed": "crossed",
    "Multidimensional": "multidimensional",
    "MixtureRasch": "mixture_rasch",
    "LatentClass": "latent_class",
    "UnconstrainedMixtureRasch": "unconstrained_mixture_rasch",
    "Anchors": "anchors",
    "Grid": "grid",
    "Layout": "person_design",
    "Predictors": "predictor_coding",
}
# All other fields have the same key in both formats.
_RENAMED_KEYS = {"layout": "person_design", "roster": "sampling_units"}


def convert_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Convert a format-1 file's ``settings`` to format 2. Its other variables need no conversion."""
    arguments = {key: value for key, value in settings["fields"].items() if key != "placement"}
    if settings["model"] in ("IRT", "Multidimensional"):
        # Release 0.1.0's default priors had no hyperparameters.
        arguments["hierarchical_priors"] = False
    if settings["model"] == "Multidimensional":
        arguments["grid"] = None
    return {
        "model": _convert_value({settings["model"]: arguments}),
        "survey": settings["survey"] and _convert_survey(settings["survey"]),
        "credit": settings["credit"],
        "tables": {
            "persons": {"columns": [None, *settings["person_columns"]], "categories": {}},
            "items": {"columns": [None, *settings["item_columns"]], "categories": {}},
        },
    }


def convert_attributes(settings: dict[str, Any], attributes: Mapping[Any, Any]) -> dict[Any, Any]:
    """Convert a format-1 file's root attributes, in which every model has a grid, to format 2."""
    converted = dict(attributes)
    if settings["model"] in ("MixtureRasch", "LatentClass"):
        del converted["grid"]
    elif settings["model"] == "Multidimensional":
        converted["node_count"] = int(converted.pop("grid")[2])
        if placement := settings["fields"]["placement"]:
            converted["node_placement"] = json.dumps(_remove_type_names(placement))
    return converted


def _remove_type_names(value: dict[str, Any]) -> Any:
    """Convert nested mappings of arrays to JSON objects of lists."""
    ((type_name, body),) = value.items()
    return {key: _remove_type_names(entry) for key, entry in body} if type_name == "mapping" else body


def _convert_value(value: Any) -> Any:
    """Convert a JSON value to format 2. In format 1, an object has a single key, which names its type."""
    if isinstance(value, list):
        return [_convert_value(element) for element in value]
    if not isinstance(value, dict):
        return value
    ((type_name, body),) = value.items()
    match type_name:
        case "Prior":
            return {"type": "prior", "distribution": body[0], "arguments": list(body[1].items())}
        case "family":
            return {"type": "family", "name": body}
        case "own_family":
            return {"type": "user_family", "name": body[0], "parameters": body[1]}
        case "array":
            return {"type": "array", "values": body}
        case "table":
            return {"type": "table", "index": body[0], "columns": _convert_value(body[1])}
        case "mapping":
            return {"type": "mapping", "entries": _convert_value(body)}
    return _build_record(_TYPE_NAMES[type_name], {key: _convert_value(field) for key, field in body.items()})


def _convert_survey(survey: dict[str, Any]) -> dict[str, Any]:
    parts = [[label, _convert_survey(part)] for label, part in survey["parts"]]
    return _build_record("survey", survey | {"parts": parts})


def _build_record(type_name: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": type_name} | {_RENAMED_KEYS.get(key, key): value for key, value in fields.items()}
