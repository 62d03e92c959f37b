"""Formatting for terminals and notebooks. HTML output escapes users' labels."""

import re
from collections.abc import Collection, Mapping
from html import escape

import pandas as pd

_ASCII_NOTATION = {
    "Ψ": "logistic",
    "θ": "theta",
    "η": "eta",
    "·": "*",
    "−": "-",
    "²": "^2",
    "√": "sqrt",
    "≥": ">=",
    "∝": "is proportional to",
}
# The first alternative matches quoted labels, which are left unchanged.
_NOTATION_PATTERN = re.compile(r"(?<!\w)'[^'\n]*'|(?<![^\W²])[Ψθη](?![^\W²])|[·−²√≥∝]")

# A prior is an indented line of a model's description, or the unindented LKJ prior of random effects. Other
# unindented lines with "~" are formulas, or distributions that belong to the likelihood.
_PRIOR_PATTERN = re.compile(
    r"^(?:(  )(?:\(1 \+ ([\w ]+)\)/2|(.+?)) ~ (?:\w+·)?\w+\((?:\{.*?\}|[^()])*\)(?:, as LKJ| with mean \w+)?"
    r"|(.+) ~ LKJ\([^()]*\)$)",
    re.MULTILINE,
)


def remove_priors(description: str, hyperprior_lines: Collection[str] = ()) -> str:
    """Replace each prior in the `description` of a model by the statement that the parameter is estimated."""
    description = "\n".join(line for line in description.split("\n") if line not in hyperprior_lines)
    return _PRIOR_PATTERN.sub(lambda match: "".join(match.groups("")) + " is estimated", description)


def format_ascii(value: object) -> str:
    """Return the `repr` with ASCII equations, as redirected output on Windows cannot encode Greek."""
    return _NOTATION_PATTERN.sub(lambda match: _ASCII_NOTATION.get(match[0], match[0]), repr(value))


def format_html(summary: str, tables: Mapping[str, pd.DataFrame]) -> str:
    """Format the first line of `summary` as a heading, the others verbatim, and `tables` as collapsible."""
    heading, _, details = summary.partition("\n")
    parts = [f"<b>{escape(heading)}</b>", f"<pre>{escape(details)}</pre>" if details else ""]
    for title, table in tables.items():
        body = table.to_html(max_rows=30, max_cols=20, float_format="{:.3f}".format, na_rep="", border=0)
        parts.append(f"<details open><summary>{escape(title)}</summary>{body}</details>")
    # Otherwise MathJax would typeset any text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
