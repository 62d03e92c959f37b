"""Formulas as plain records of terms. Nothing in a formula is evaluated."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from bayesirt.errors import ModelError

#: The columns that a term multiplies. The intercept has none.
type Term = tuple[str, ...]

_MAX_LENGTH, _MAX_CROSSINGS = 5_000, 10
_NAME_TOKENS = {"IDENTIFIER", "BQNAME"}
_OPERATOR_TOKENS = {
    "TILDE",
    "PLUS",
    "MINUS",
    "STAR",
    "SLASH",
    "COLON",
    "PIPE",
    "LEFT_PAREN",
    "RIGHT_PAREN",
    "EOF",
}
_EXAMPLE = '"difficulty ~ format + (1 | item)"'


@dataclass(frozen=True)
class Formula:
    """`random_terms` has the terms that vary over the levels of each factor."""

    text: str
    parameter: str
    fixed_terms: tuple[Term, ...]
    random_terms: dict[Term, tuple[Term, ...]]

    @property
    def columns(self) -> list[str]:
        """Every name on the right side."""
        terms = [*self.fixed_terms, *self.random_terms, *(t for ts in self.random_terms.values() for t in ts)]
        return list(dict.fromkeys(name for term in terms for name in term))


def parse_formulas(formula: object) -> list[Formula]:
    """Parse one string or a list of them, at most one for each parameter."""
    texts = [formula] if isinstance(formula, str) else formula
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise ModelError(f"`formula` takes a string such as {_EXAMPLE}, or a list of them.")
    formulas = [_parse_formula(text) for text in texts]
    names = ["difficulty" if entry.parameter == "intercept" else entry.parameter for entry in formulas]
    for index, name in enumerate(names):
        if name in names[:index]:
            first = formulas[names.index(name)]
            raise ModelError(
                f"The formulas {first.text!r} and {formulas[index].text!r} are for the same parameter. Put "
                "their terms in one."
            )
    return formulas


def _parse_formula(text: str) -> Formula:
    # Only models with formulas pay for this import.
    from formulae.parser import ParseError, Parser
    from formulae.resolver import Resolver, ResolverError
    from formulae.scanner import ScanError, Scanner

    if len(text) > _MAX_LENGTH:
        raise ModelError(f"A formula has {len(text):,} characters (maximum {_MAX_LENGTH:,}).")
    try:
        tokens = Scanner(text).scan()
        _check_tokens(text, tokens)
        parser = Parser(tokens)
        expression = parser.parse()
        if not parser.at_end():
            raise ParseError(f"An operator is missing before {parser.peek().lexeme!r}.")
        description = Resolver(expression).resolve()
    except (
        ScanError,
        ParseError,
        ResolverError,
        TypeError,
        IndexError,
        AttributeError,
        RecursionError,
    ) as error:
        raise ModelError(
            f"The formula {text!r} cannot be parsed: {str(error).rstrip('.')}. Write it like {_EXAMPLE}, and "
            "put a column name with spaces or symbols in backticks."
        ) from None
    random_terms: dict[Term, list[Any]] = {}
    for term in description.group_terms:
        factor = _read_term(term.factor)
        factor = next((known for known in random_terms if set(known) == set(factor)), factor)
        random_terms.setdefault(factor, []).append(term.expr)
    return Formula(
        text,
        tokens[0].lexeme.strip("`"),
        _read_terms(description.common_terms),
        {factor: _read_terms(terms) for factor, terms in random_terms.items()},
    )


def _check_tokens(text: str, tokens: Sequence[Any]) -> None:
    if len(tokens) < 3 or tokens[0].kind not in _NAME_TOKENS or tokens[1].kind != "TILDE":
        raise ModelError(f"The formula {text!r} must begin with one parameter and a tilde, as in {_EXAMPLE}.")
    for token, following in pairwise(tokens):
        if token.kind in _NAME_TOKENS and following.kind == "LEFT_PAREN":
            raise ModelError(
                f"The formula {text!r} calls the function {token.lexeme!r}, but formulas take only columns. "
                "Add the transformed column with data.with_persons or data.with_items, and name it instead."
            )
        is_constant = token.kind == "NUMBER" and token.lexeme in ("0", "1")
        if not (is_constant or token.kind in _NAME_TOKENS | _OPERATOR_TOKENS):
            raise ModelError(
                f"The formula {text!r} contains {token.lexeme!r}. Formulas take columns, 0, 1, parentheses "
                "and the operators + - * / : |. Put a column name with other symbols in backticks."
            )
    # Each crossing can double the number of terms.
    if (crossing_count := sum(token.kind == "STAR" for token in tokens)) > _MAX_CROSSINGS:
        raise ModelError(f"The formula {text!r} uses * {crossing_count} times (maximum {_MAX_CROSSINGS}).")


def _read_term(term: object) -> Term:
    return tuple(dict.fromkeys(str(component.name) for component in getattr(term, "components", ())))


def _read_terms(terms: Sequence[object]) -> tuple[Term, ...]:
    """Return the distinct terms, main effects before interactions."""
    distinct: dict[frozenset[str], Term] = {}
    for term in map(_read_term, terms):
        distinct.setdefault(frozenset(term), term)
    return tuple(sorted(distinct.values(), key=len))
