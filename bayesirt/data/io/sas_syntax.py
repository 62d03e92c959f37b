"""The layout, labels and missing values that a SAS program declares."""

import re
from collections.abc import Iterator

from bayesirt.data.codes import Code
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

COMMENT = re.compile(rf"({QUOTED})|/\*.*?\*/", re.S)
STATEMENT = re.compile(rf"\s*+(\w*+)((?:{QUOTED}|[^;])*+)(?:;|\Z)")
VALUE = rf"{QUOTED}|{NUMERAL}|\.[A-Za-z_]?"
FIELD = re.compile(
    rf"(?:#1\s+)?(?:@\s*(?P<pointer>\d+)\s+)?(?P<name>{NAME})\s*(?P<text>\$)?\s*"
    r"(?:[A-Za-z]*(?P<width>\d+)\.(?P<format_decimals>\d*)|(?P<first>\d+)(?:\s*-\s*(?P<last>\d+))?(?:\s+\.(?P<decimals>\d+))?)\s*"
)


def read_sas_syntax(text: str, builder: CodebookBuilder) -> bool:
    """Add the declarations in `text` to `builder`, and return whether `text` is a SAS program."""
    statements: dict[str, list[str]] = {}
    for keyword, body in STATEMENT.findall(COMMENT.sub(r"\1", text)):
        statements.setdefault(keyword.lower(), []).append(body.strip())

    def get_statements(*keywords: str) -> list[str]:
        return [body for keyword in keywords for body in statements.get(keyword, ())]

    for body in get_statements("infile"):
        if option := re.search(r"(?i)\b(firstobs|dlm|delimiter|dsd)\b", re.sub(QUOTED, "", body)):
            raise create_layout_error(option[0], 0)
    format_assignments = [
        entry for body in get_statements("length", "format") for entry in _parse_format_assignments(body)
    ]
    text_columns = {
        name.upper() for names, format_ in format_assignments if format_.startswith("$") for name in names
    }
    for body in get_statements("input"):
        _parse_layout(body, builder, text_columns)
    for body in get_statements("label"):
        builder.parse_labels(body)
    formats = dict(map(_parse_value_statement, get_statements("value")))
    for names, format_ in format_assignments:
        for variable in builder.find_variables(names, "--") if format_ in formats else ():
            variable.value_labels = formats[format_]
    for body in get_statements("if"):
        _parse_missing_values(body, builder)
    return bool(get_statements("input", "value"))


def _parse_layout(body: str, builder: CodebookBuilder, text_columns: set[str]) -> None:
    position = stop = 0
    while position < len(body):
        if not (field := FIELD.match(body, position)):
            raise create_layout_error(body, position)
        start = int(field["first"] or field["pointer"] or stop + 1) - 1
        stop = start + int(field["width"]) if field["width"] else int(field["last"] or field["first"])
        if not 0 <= start < stop:
            raise create_layout_error(body, position)
        is_text = bool(field["text"]) or field["name"].upper() in text_columns
        builder.set_span(
            field["name"], Span(start, stop, is_text, int(field["format_decimals"] or field["decimals"] or 0))
        )
        position = field.end()


def _parse_format_assignments(body: str) -> Iterator[tuple[list[str], str]]:
    """Yield each list of names in a LENGTH or FORMAT statement, with the format that follows it."""
    body = re.sub(rf"\b({NAME})\s*-\s*({NAME})", lambda m: " ".join(expand_name_range(m[1], m[2])), body)
    names: list[str] = []
    for format_, name in re.findall(rf"(\$\s*[\w.]+|\w*\.\d*|\d+)|({NAME}|--)", body):
        if name:
            names.append(name)
        else:
            yield names, re.sub(r"\s|\d*\.\d*$", "", format_).upper()
            names = []


def _parse_value_statement(body: str) -> tuple[str, dict[Code, str]]:
    """Return the format name and the value labels of a VALUE statement. Ranges are ignored."""
    name, *rest = re.sub(r"^\$\s*", "$", body).split(maxsplit=1) or [""]
    entries = re.findall(rf"((?:{QUOTED}|[^=])*+)=\s*({QUOTED})", "".join(rest))
    return name.upper(), {
        parse_code_token(value): unquote_token(label)
        for values, label in entries
        for value in re.findall(rf"(?:^|,)\s*({VALUE})\s*(?=,|$)", values)
    }


def _parse_missing_values(body: str, builder: CodebookBuilder) -> None:
    """Record missing codes from statements such as `if ESCS=9997 or ESCS=. then ESCS=.N`."""
    if recode := re.fullmatch(rf"(?is)(.*)\bthen\s+({NAME})\s*=\s*\.[a-z_]?", body):
        conditions = [
            re.fullmatch(rf"(?i)\s*{recode[2]}\s*=\s*({VALUE})\s*", condition)
            for condition in re.split(r"(?i)\bor\b", recode[1])
        ]
        for variable in builder.find_variables([recode[2]], ""):
            variable.missing |= {parse_code_token(condition[1]) for condition in conditions if condition} - {
                "."
            }
