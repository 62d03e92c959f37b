"""The names that format 2 uses for models and their settings, and the conversion to and from JSON.

The file's names are literals that never change. After renaming a class or a field, update `RECORD_TYPES`.
Decoding constructs only the types listed here, and executes nothing from the file.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesirt.core import SpecifiedModel
from bayesirt.errors import ModelError
from bayesirt.families import Family, family_named, is_built_in
from bayesirt.parameters import Prior


class RecordType(NamedTuple):
    """A dataclass or a model class, and for each key in the file, the name of its argument."""

    class_name: str
    field_names: Mapping[str, str]


def _define_record(class_name: str, keys: str, **renamed_fields: str) -> RecordType:
    """`keys` lists the keys that equal their field's name. `renamed_fields` has the others."""
    return RecordType(class_name, {key: key for key in keys.split()} | renamed_fields)


_ITEM_MODEL_KEYS = (
    "priors fixed grid family groups reference predictors anchors monotone formula free_by_group"
    " hierarchical_priors"
)
_CROSSED_KEYS = "priors fixed grid school predictors item_predictors"
_MIXTURE_KEYS = "priors fixed grid classes predictors starts"
RECORD_TYPES = {
    "irt": _define_record("IRT", f"{_ITEM_MODEL_KEYS} distribution", person_design="layout"),
    "crossed": _define_record("Crossed", _CROSSED_KEYS, person_design="layout"),
    "multidimensional": _define_record(
        "Multidimensional", f"{_ITEM_MODEL_KEYS} dimensions structure nodes", person_design="layout"
    ),
    "longitudinal": _define_record(
        "Longitudinal",
        "priors fixed family groups reference predictors anchors monotone hierarchical_priors person occasion"
        " growth times nodes",
        person_design="layout",
    ),
    "mixture_rasch": _define_record("MixtureRasch", _MIXTURE_KEYS, person_design="layout"),
    "latent_class": _define_record("LatentClass", _MIXTURE_KEYS, person_design="layout"),
    "unconstrained_mixture_rasch": _define_record(
        "UnconstrainedMixtureRasch", _MIXTURE_KEYS, person_design="layout"
    ),
    "custom": _define_record(
        "CustomCalibration",
        "priors fixed grid families reference split representatives moment_names stored_names description",
        person_design="layout",
    ),
    "anchors": _define_record("Anchors", "table families draws"),
    "formula_design": _define_record(
        "FormulaDesign", "formulas parameters item_parameters fixed_terms random_terms split"
    ),
    "fixed_term": _define_record("FixedTerm", "parameter coding"),
    "random_term": _define_record("RandomTerm", "parameter coding factor levels"),
    "term_coding": _define_record("TermCoding", "columns levels centre cells unit"),
    "item_split": _define_record("ItemSplit", "item_ids person_columns response_columns levels keys"),
    "grid": _define_record("Grid", "lower upper size"),
    "person_design": _define_record("PersonDesign", "columns groups predictors"),
    "predictor_coding": _define_record("PredictorCoding", "columns levels centre scale"),
    "survey": _define_record(
        "Survey",
        "weight replicates fay scale cluster stratum method weight_scaling n_replicates seed occasion parts",
        sampling_units="roster",
    ),
}
_TYPE_NAMES = {record.class_name: type_name for type_name, record in RECORD_TYPES.items()}
# A file holds no code, so it has only the calibration of a user's model.
_TYPE_NAMES["CustomModel"] = "custom"


def encode_value(value: Any) -> Any:
    """The value as JSON data, in which every object has a key "type". A model's `data` is omitted."""
    match value:
        case np.generic():
            return value.item()
        case None | str() | bool() | int() | float():
            return value
        case list() | tuple():
            return [encode_value(element) for element in value]
        case Prior():
            arguments = encode_value(list(value.arguments.items()))
            return {"type": "prior", "distribution": value.distribution, "arguments": arguments}
        case Family() if is_built_in(value):
            return {"type": "family", "name": value.name}
        case Family():
            return {"type": "user_family", "name": value.name, "parameters": value.parameters}
        case np.ndarray():
            return {"type": "array", "values": value.tolist()}
        case pd.DataFrame():
            index, columns = encode_value([value.index.tolist(), value.to_dict("list")])
            return {"type": "table", "index": index, "columns": columns}
        case Mapping():
            return {"type": "mapping", "entries": encode_value(list(value.items()))}
    if (type_name := _TYPE_NAMES.get(type(value).__name__)) is None:
        raise ModelError(f"A setting or label of type {type(value).__name__} cannot be saved: {value!r}.")
    keys = {field_name: key for key, field_name in RECORD_TYPES[type_name].field_names.items()}
    if isinstance(value, SpecifiedModel):
        arguments = value.settings
    else:
        arguments = {field.name: getattr(value, field.name) for field in fields(value)}
    return {"type": type_name} | {keys[name]: encode_value(argument) for name, argument in arguments.items()}


def decode_value(
    document: Any, classes: Mapping[str, type], families: Mapping[str, Family], **arguments: Any
) -> Any:
    """Invert `encode_value`.

    `classes` has the record classes by name, and `families` the user's families. `arguments` go to the
    constructor of the outermost record.
    """

    def decode_node(node: Any, **arguments: Any) -> Any:
        match node:
            case list():
                return [decode_node(element) for element in node]
            case {"type": "prior"}:
                return Prior(node["distribution"], **dict(decode_node(node["arguments"])))
            case {"type": "family"}:
                return family_named(node["name"])
            case {"type": "user_family", "name": name, "parameters": parameters}:
                if name not in families or list(families[name].parameters) != parameters:
                    raise ModelError(
                        f"This fit uses a user-defined family, {name!r}, with the parameters {parameters}. "
                        "A file holds no code: define it again, and pass it in load(path, families=[...])."
                    )
                return families[name]
            case {"type": "array"}:
                return np.array(node["values"])
            case {"type": "table"}:
                return pd.DataFrame(decode_node(node["columns"]), decode_node(node["index"]))
            case {"type": "mapping"}:
                return {restore_label(key): decode_node(value) for key, value in node["entries"]}
            case dict():
                class_name, field_names = RECORD_TYPES[node["type"]]
                values = {
                    field_names[key]: decode_node(value) for key, value in node.items() if key != "type"
                }
                return classes[class_name](**arguments, **values)
        return node

    return decode_node(document, **arguments)


def restore_label(label: Any) -> Any:
    """JSON stores a tuple label as a list."""
    return tuple(label) if isinstance(label, list) else label
