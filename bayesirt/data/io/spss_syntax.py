"""The layout, labels and missing values that an SPSS syntax file declares."""

import math
import re

from bayesirt.data.io.codebook import Span
from bayesirt.data.io.syntax import (
    NAME,
    NUMERAL,
    QUOTED,
    CodebookBuilder,
    create_layout_error,
    expand_name_range,
    parse_code_token,
    unquote_token,
)

# Keywords may be abbreviated to three letters.
KEYWORDS = r"data\s+list|(?:(?:add\s+)?val|var)\w*\s+lab(?:e|els?)?|mis\w*\s+val\w*"
COMMAND = re.compile(
    rf"^[ \t]*({KEYWORDS})\b(.*?)(?:\.[ \t]*$|(?=^[ \t]*(?:{KEYWORDS})\b)|\Z)", re.I | re.M | re.S
)
COMMENT = re.compile(rf"({QUOTED})|/\*.*?(?:\*/|$)", re.M)
DATA_LIST_HEADER = re.compile(rf"((?:{QUOTED}|[^/])*+)/?\s*(?:1\s)?")
FIELD = re.compile(
    rf"((?:[\s,]*{NAME})+)\s+(\d+)(?:\s*-\s*(\d+))?\s*(?:\(\s*([A-Za-z]*)[\s,]*(\d*)\s*\))?\s*"
)
BOUNDS = {"lo": -math.inf, "lowest": -math.inf, "hi": math.inf, "highest": math.inf}


def read_spss_syntax(text: str, builder: CodebookBuilder) -> bool:
    """Add the declarations in `text` to `builder`, and return whether `text` is SPSS syntax."""
    commands = COMMAND.findall(COMMENT.sub(r"\1", text))
    for keyword, body in commands:
        match keyword[:3].lower():
            case "dat":
                _parse_layout(body, builder)
            case "var":
                builder.parse_labels(body)
            case "mis":
                _parse_missing_values(body, builder)
            case prefix:
                _parse_value_labels(body, builder, is_additive=prefix == "add")
    return bool(commands)


def _parse_layout(body: str, builder: CodebookBuilder) -> None:
    header = DATA_LIST_HEADER.match(body)
    if not header or re.search(r"(?i)\b(free|list|skip)\b", re.sub(QUOTED, "", header[1])):
        raise create_layout_error(body, 0)
    position = header.end()
    while position < len(body):
        if not (field := FIELD.match(body, position)):
            raise create_layout_error(body, position)
        name_list, first_column, last_column, format_type, decimals = field.groups("")
        expanded_names = re.sub(
            rf"(?i)({NAME})\s+to\s+({NAME})", lambda m: " ".join(expand_name_range(m[1], m[2])), name_list
        )
        names = re.findall(NAME, expanded_names)
        width, remainder = divmod(
            int(last_column or first_column) - int(first_column) + 1, len(names) or math.inf
        )
        if remainder or width < 1 or int(first_column) < 1:
            raise create_layout_error(body, position)
        for index, name in enumerate(names):
            start = int(first_column) - 1 + index * int(width)
            builder.set_span(
                name, Span(start, start + int(width), format_type.upper() == "A", int(decimals or 0))
            )
        position = field.end()


def _parse_value_labels(body: str, builder: CodebookBuilder, *, is_additive: bool) -> None:
    names: list[str] = []
    variables = []
    for value, label, name in re.findall(rf"({QUOTED}|{NUMERAL})[\s=]*({QUOTED})|{QUOTED}|({NAME})", body):
        if name:
            names.append(name)
        elif value:
            if names:
                variables, names = builder.find_variables(names, "TO"), []
                for variable in variables if not is_additive else ():
                    variable.value_labels = {}
            for variable in variables:
                variable.value_labels[parse_code_token(value)] = unquote_token(label)


def _parse_missing_values(body: str, builder: CodebookBuilder) -> None:
    for name_list, values in re.findall(r"([^()]*+)\(([^()]*+)\)", body):
        value_pattern = rf"{QUOTED}|{NUMERAL}|(?:lo|hi)\w*"
        entries = re.findall(rf"(?i)({value_pattern})(?:\s+thru\s+({value_pattern}))?", values)
        for variable in builder.find_variables(re.findall(NAME, name_list), "TO"):
            variable.missing = {parse_code_token(low) for low, high in entries if not high}
            variable.missing_ranges = [
                (_parse_bound(low), _parse_bound(high)) for low, high in entries if high
            ]


def _parse_bound(token: str) -> float:
    return float(token) if re.fullmatch(NUMERAL, token) else BOUNDS.get(token.lower(), math.nan)
