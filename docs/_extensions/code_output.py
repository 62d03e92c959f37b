"""Run the `python` blocks of each page, and insert their output beneath them.

The blocks run in the Sphinx process, so all pages share the compiled graphs.
"""

import re
import traceback
from html import escape
from pathlib import Path

import pandas as pd
from docutils import nodes
from run_page import BlockOutput, create_page_namespace, get_cpu_time, run_block
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.osutil import relative_uri

logger = logging.getLogger(__name__)


def format_text(text: str) -> str:
    """Format `text` verbatim. Long lines wrap, unless runs of spaces align columns."""
    css_class = "aligned" if re.search(r"\S  ", text) else "wrapped"
    return f'<pre class="{css_class}">{escape(text.rstrip())}</pre>'


def format_value(value: object) -> str:
    """Format the objects of pandas, ArviZ and bayesirt as HTML, and any other value as its `repr`."""
    if type(value).__module__.startswith(("bayesirt", "arviz")) and hasattr(value, "_repr_html_"):
        return value._repr_html_()
    if isinstance(value, pd.Series | pd.DataFrame):
        has_header = isinstance(value, pd.DataFrame) or value.name is not None
        return pd.DataFrame(value).to_html(max_rows=40, border=0, header=has_header)
    return format_text(repr(value))


def format_output(app: Sphinx, output: BlockOutput, block_number: int) -> str:
    """Return the HTML of `output`, and write its figures to the output directory."""
    page_name = app.env.docname
    parts = [format_text(output.stdout)] if output.stdout.strip() else []
    if output.value is not None:
        parts.append(format_value(output.value))
    html = "".join(f'<div class="code-output" tabindex="0">{part}</div>' for part in parts)
    for figure_number, image in enumerate(output.figures, 1):
        name = f"_figures/{page_name}-{block_number}-{figure_number}.png"
        path = Path(app.outdir, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image)
        uri = relative_uri(page_name, name)
        html += f'<a class="code-figure" href="{uri}"><img src="{uri}" alt="Plot of the preceding code"></a>'
    return html


def run_page_blocks(app: Sphinx, doctree: nodes.document) -> None:
    page_name = app.env.docname
    blocks = [block for block in doctree.findall(nodes.literal_block) if block.get("language") == "python"]
    # The examples of the docstrings have their own test.
    if not blocks or page_name.startswith("api/"):
        return
    start = get_cpu_time()
    with create_page_namespace() as namespace:
        for number, block in enumerate(blocks, 1):
            try:
                output = run_block(block.astext(), namespace, f"<{page_name}, block {number}>")
            except Exception:
                # The other pages still run, so that one build reports every failure.
                logger.error("%s", traceback.format_exc(), location=block)
                app.statuscode = 1
                app.env.note_reread()
                return
            output_node = nodes.raw("", format_output(app, output, number), format="html")
            block.parent.insert(block.parent.index(block) + 1, output_node)
    logger.info("The code of %s took %.1f CPU s.", page_name, get_cpu_time() - start)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-read", run_page_blocks)
    return {"parallel_read_safe": True}
