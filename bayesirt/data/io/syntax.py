"""Parsing shared by SPSS and SAS syntax files. Their declarations are read; they are never executed."""

import re
from collections.abc import Iterable

from bayesirt.data.codes import Code, normalize_code
from bayesirt.data.io.codebook import Codebook, Span, Variable
from bayesirt.errors import DataError

NAME = r"[A-Za-z_][\w]*+"
QUOTED = r"""(?:"(?:[^"\n]|"")*+"|'(?:[^'\n]|'')*+')"""
NUMERAL = r"[+-]?(?:\d+\.?\d*|\.\d+)"


def unquote_token(token: str) -> str:
    """Return a quoted token's text, and any other token as it is."""
    quote = token[0]
    return token[1:-1].replace(2 * quote, quote).strip() if quote in "\"'" else token


def parse_code_token(token: str) -> Code:
    """Return the code that a number or a quoted token stands for."""
    return normalize_code(unquote_token(token))


def expand_name_range(first: str, last: str) -> list[str]:
    """Expand a range such as q1 to q10 into the names from `first` to `last`."""
    low, high = (re.fullmatch(r"(.*?)(\d+)", name) for name in (first, last))
    if not (low and high and low[1].upper() == high[1].upper()):
        raise DataError(
            f"The syntax file has a range from {first} to {last}, which need one prefix and numeric suffixes."
        )
    return [f"{low[1]}{number:0{len(low[2])}}" for number in range(int(low[2]), int(high[2]) + 1)]


def create_layout_error(layout: str, position: int) -> DataError:
    """Return the error for a layout other than one line of fixed columns for each person."""
    return DataError(
        f"The syntax file's layout cannot be read at {' '.join(layout[position:].split())[:40]!r}. "
        "It must give each variable's columns, with the data on one line for each person and no header."
    )


class CodebookBuilder:
    """Updates the variables of a codebook, with case-insensitive name lookup."""

    def __init__(self, codebook: Codebook) -> None:
        self.codebook = codebook
        self.by_name = {name.upper(): variable for name, variable in codebook.items()}

    def set_span(self, name: str, span: Span) -> None:
        """Set the `span` of variable `name`, adding the variable if it is new."""
        if name.upper() not in self.by_name:
            self.by_name[name.upper()] = self.codebook[name] = Variable()
        self.by_name[name.upper()].span = span

    def find_variables(self, tokens: Iterable[str], range_keyword: str) -> list[Variable]:
        """Return the known variables in `tokens`; `range_keyword` expands to all between its neighbours."""
        tokens = [token.upper() for token in tokens]
        names = [token for token in tokens if token in self.by_name]
        for first, token, last in zip(tokens, tokens[1:], tokens[2:], strict=False):
            if token == range_keyword and first in self.by_name and last in self.by_name:
                order = list(self.by_name)
                names += order[order.index(first) + 1 : order.index(last)]
        return [self.by_name[name] for name in names]

    def parse_labels(self, text: str) -> None:
        """Take the variables' labels from pairs of a name and a quoted text."""
        for name, label in re.findall(rf"({NAME})\s*=?\s*({QUOTED})", text):
            for variable in self.find_variables([name], ""):
                variable.label = unquote_token(label)
