"""Convert equations to MathML at build time, so that the site needs no script and no network."""

from docutils import nodes
from math_core import LatexError, LatexToMathML
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator

logger = logging.getLogger(__name__)
_CONVERTER = LatexToMathML(annotation=True, allow_unreliable_rendering=True, fancy_error=False)


def visit_math(translator: HTML5Translator, node: nodes.math | nodes.math_block) -> None:
    is_block = isinstance(node, nodes.math_block)
    try:
        markup = _CONVERTER.convert_with_local_state(node.astext(), displaystyle=is_block)
    except LatexError as error:
        logger.warning("Invalid LaTeX %r: %s", node.astext(), error, location=node)
    else:
        translator.body.append(f'<div class="equation">{markup}</div>' if is_block else markup)
    raise nodes.SkipNode


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_html_math_renderer("mathml", (visit_math, None), (visit_math, None))
    return {"parallel_read_safe": True}
