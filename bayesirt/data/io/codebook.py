"""Column metadata from a data file or its syntax file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from bayesirt.data.codes import Code

# Lettered numeric missing values of SAS and Stata. The leading "." distinguishes them from options.
LETTERED_MISSING_VALUE = re.compile(r"\.[a-z_]")


class Span(NamedTuple):
    """A column's slice bounds in a fixed-width line, and its number of implied decimals."""

    start: int
    stop: int
    is_text: bool
    decimals: int = 0


@dataclass
class Variable:
    """The metadata of one column. `padded_width` is the width to which its format zero-pads values."""

    label: str = ""
    value_labels: dict[Code, str] = field(default_factory=dict)
    missing: set[Code] = field(default_factory=set)
    missing_ranges: list[tuple[float, float]] = field(default_factory=list)
    padded_width: int = 0
    span: Span | None = None

    def is_missing(self, code: Code) -> bool:
        """Return whether the file marks the code as missing."""
        if isinstance(code, str):
            return code in self.missing or bool(LETTERED_MISSING_VALUE.fullmatch(code))
        return code in self.missing or any(low <= code <= high for low, high in self.missing_ranges)

    def format_codes(self, codes: Iterable[Code]) -> str:
        """Format `codes` with their value labels, for an error message."""
        labels = {code: self.value_labels.get(code) for code in codes}
        return ", ".join(f"{code!r} ({label})" if label else repr(code) for code, label in labels.items())


type Codebook = dict[str, Variable]
