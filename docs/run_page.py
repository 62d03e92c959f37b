"""Run the `python` blocks of one page as the site build does, print their output, and save their figures.

python docs/run_page.py docs/tutorial.md output/figures
"""

import argparse
import ast
import io
import linecache
import logging
import os
import re
import sys
import textwrap
import time
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayesirt import FitWarning

_BLOCK_PATTERN = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_PANDAS_OPTIONS = {"display.max_columns": None, "display.max_rows": 40, "display.width": 110}


@dataclass(frozen=True)
class BlockOutput:
    """What a block printed, the value of its last expression (or None), and its figures as PNG data."""

    stdout: str
    value: object
    figures: list[bytes]


def extract_blocks(markdown: str) -> list[str]:
    """Return the source of each block that is fenced as `python`."""
    return [textwrap.dedent(match[2]) for match in _BLOCK_PATTERN.finditer(markdown)]


def get_cpu_time() -> float:
    """Return the CPU seconds of this process and its finished children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


@contextmanager
def create_page_namespace() -> Iterator[dict[str, object]]:
    """Yield an empty namespace, in a temporary working directory, with FitWarning raised as an error."""
    os.environ["TTY_COMPATIBLE"] = "0"  # Disables rich's progress bars.
    # The theme sets the root logger to INFO, and PyMC its own.
    for logger_name in ("root", "pymc"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    plt.switch_backend("agg")
    with (
        TemporaryDirectory() as working_directory,
        chdir(working_directory),
        warnings.catch_warnings(),
        pd.option_context(_PANDAS_OPTIONS),
        plt.rc_context(),
    ):
        warnings.simplefilter("error", FitWarning)
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
        try:
            yield {"__name__": "__main__"}
        finally:
            plt.close("all")


def run_block(source: str, namespace: dict[str, object], filename: str) -> BlockOutput:
    """Execute `source` like a notebook cell, in which a final semicolon suppresses the value."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    module = ast.parse(source, filename)
    expression = None
    if module.body and isinstance(last := module.body[-1], ast.Expr) and not source.rstrip().endswith(";"):
        expression = ast.Expression(last.value)
        module.body.pop()
    with redirect_stdout(io.StringIO()) as stdout:
        exec(compile(module, filename, "exec"), namespace)
        value = eval(compile(expression, filename, "eval"), namespace) if expression else None
    figures = [plt.figure(number) for number in plt.get_fignums()]
    if isinstance(value, Figure) and value not in figures:
        figures.append(value)
    images = [_encode_png(figure) for figure in figures]
    plt.close("all")
    return BlockOutput(stdout.getvalue(), None if _is_plot_object(value) else value, images)


def _encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    # ArviZ's figures can be 20 inches wide, so the resolution is limited by the width in pixels.
    figure.savefig(buffer, format="png", dpi=min(130, 1500 / figure.get_figwidth()), facecolor="white")
    return buffer.getvalue()


def _is_plot_object(value: object) -> bool:
    if isinstance(value, list | tuple | np.ndarray):
        elements = value.flat if isinstance(value, np.ndarray) else value
        return _is_plot_object(next(iter(elements), None))
    return type(value).__module__.startswith(("matplotlib", "arviz_plots"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("page", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    page, output_directory = arguments.page.resolve(), arguments.output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    page_start = get_cpu_time()
    with create_page_namespace() as namespace:
        for number, source in enumerate(extract_blocks(page.read_text(encoding="utf-8")), 1):
            start = get_cpu_time()
            output = run_block(source, namespace, f"<{page.name}, block {number}>")
            print(
                f"--- Block {number}, {get_cpu_time() - start:.1f} CPU s: {source.strip().splitlines()[-1]}"
            )
            print(output.stdout, end="")
            if output.value is not None:
                print(repr(output.value))
            for figure_number, image in enumerate(output.figures, 1):
                path = output_directory / f"{page.stem}-{number}-{figure_number}.png"
                path.write_bytes(image)
                print(f"Figure: {path}")
    print(f"--- Total: {get_cpu_time() - page_start:.1f} CPU s")


if __name__ == "__main__":
    main()
