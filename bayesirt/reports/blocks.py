"""The elements of a section. The template has a macro for each `kind`, and escapes all text."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_integer_dtype, is_numeric_dtype

from bayesirt.reports.analyses import Analyses

# In characters: a printed page, and the widths at which a text wraps and at which a word is broken.
_PAGE_WIDTH, _MAX_TEXT_WIDTH, _MAX_WORD_WIDTH = 124, 28, 52
_NUMBER_PATTERN = re.compile(r"[\d\s.,()<−–e+]*")


class Block:
    kind: ClassVar[str]


type SectionBuilder = Callable[[Analyses], Iterable[Block]]


@dataclass
class Text(Block):
    kind = "text"
    text: str


@dataclass
class Subheading(Block):
    kind = "subheading"
    text: str


@dataclass
class Omission(Block):
    kind = "omission"
    reason: str


@dataclass
class Preformatted(Block):
    kind = "preformatted"
    text: str


@dataclass
class Facts(Block):
    kind = "facts"
    values: Mapping[str, object]


@dataclass
class Figure(Block):
    kind = "figure"
    #: From `render_svg`, which escapes the labels.
    svg: str
    caption: str


class Column(NamedTuple):
    header: str
    cells: list[str]
    is_numeric: bool = False

    @property
    def width(self) -> int:
        """An estimate in characters, including the padding. Text wraps between words."""
        word_length = max(map(len, " ".join([self.header, *self.cells]).split()), default=0)
        text_length = max(map(len, self.cells), default=0)
        return max(min(word_length, _MAX_WORD_WIDTH), min(text_length, _MAX_TEXT_WIDTH)) + 3


@dataclass
class Table(Block):
    kind = "table"
    index: list[Column]
    columns: list[Column]
    is_flagged: list[bool]
    caption: str


def build_tables(
    frame: pd.DataFrame,
    headers: Mapping[str, str] | None = None,
    caption: str = "",
    is_flagged: pd.Series | None = None,
) -> Iterator[Table]:
    """Format `frame`, as several tables if it is wider than a page. `headers` selects and renames columns."""
    names = ["" if name is None else str(name) for name in frame.index.names]
    index = [
        Column("Item" if name == "item" else name, list(map(str, frame.index.get_level_values(level))))
        for level, name in enumerate(names)
    ]
    if headers is not None:
        frame = frame[[name for name in headers if name in frame]].rename(columns=headers)
    flags = [False] * len(frame) if is_flagged is None else is_flagged.tolist()
    parts: list[list[Column]] = [[]]
    for name, values in frame.items():
        if not any((column := _format_column(str(name), values)).cells):
            continue
        if parts[-1] and sum(c.width for c in [*index, *parts[-1], column]) > _PAGE_WIDTH:
            parts.append([])
        parts[-1].append(column)
    for number, columns in enumerate(parts):
        yield Table(index, columns, flags, "Continued" if number else caption)


def merge_errors(table: pd.DataFrame) -> pd.DataFrame:
    """Replace each estimate and its columns of uncertainty by one column such as "1.204 (0.031)"."""
    names = [name for name in table if f"{name}_lower" in table and f"{name}_sd" in table]
    merged = table.drop(columns=[name + suffix for name in names for suffix in ("_sd", "_lower", "_upper")])
    for name in names:
        merged[name] = [
            format_number(value) + f" ({format_number(sd) or '–'})" * bool(sd and value == value)
            for value, sd in zip(table[name], table[f"{name}_sd"], strict=True)
        ]
    return merged


def format_number(value: float, decimals: int = 3) -> str:
    if pd.isna(value):
        return ""
    return (f"{value:z,.{decimals}f}" if abs(value) < 1e9 else f"{value:.2e}").replace("-", "−")


def format_p_value(value: float) -> str:
    return "< 0.001" if value < 0.001 else format_number(value)


def _format_column(header: str, values: pd.Series) -> Column:
    if is_bool_dtype(values):
        return Column(header, np.where(values.fillna(False), "yes", "").tolist())
    if is_numeric_dtype(values):
        decimals = 0 if is_integer_dtype(values) else 3
        return Column(header, [format_number(value, decimals) for value in values], True)
    cells = values.astype(object).where(values.notna(), "").map(str).tolist()
    return Column(header, cells, all(map(_NUMBER_PATTERN.fullmatch, cells)) and any(cells))
