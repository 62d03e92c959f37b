"""Convert the notebooks to pages in docs/course/, which git ignores, and redirect links to them."""

import json
import os
import re
from pathlib import Path

from sphinx.application import Sphinx

DOCS_DIRECTORY = Path(__file__).resolve().parents[1]
COURSE_DIRECTORY = DOCS_DIRECTORY.parent / "course"
_RELATIVE_LINK_PATTERN = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")


def get_page_path(path: Path) -> Path:
    """Return the page that is generated from a file of the course, or `path` for any other file."""
    if not path.is_relative_to(COURSE_DIRECTORY) or path.suffix not in ("", ".md", ".ipynb"):
        return path
    page = DOCS_DIRECTORY / "course" / path.relative_to(COURSE_DIRECTORY)
    if path.is_dir():
        return page / "index.md"
    return page.with_name("index.md") if path.name == "README.md" else page.with_suffix(".md")


def rewrite_links(markdown: str, source: Path) -> str:
    """Make the links of the file `source` relative to its page."""

    def rewrite_link(match: re.Match[str]) -> str:
        target = get_page_path((source.parent / match[0]).resolve())
        return Path(os.path.relpath(target, get_page_path(source).parent)).as_posix()

    return _RELATIVE_LINK_PATTERN.sub(rewrite_link, markdown)


def convert_notebook(path: Path) -> str:
    # The site runs the lessons, and the tests run the solutions.
    language = "python" if path.parent == COURSE_DIRECTORY else "py"
    parts = []
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        source = "".join(cell["source"])
        if source.strip():
            is_code = cell["cell_type"] == "code"
            parts.append(f"```{language}\n{source}\n```" if is_code else rewrite_links(source, path))
    download_path = Path(os.path.relpath(path, get_page_path(path).parent)).as_posix()
    return "\n\n".join([*parts, f"{{download}}`Download this notebook <{download_path}>`.\n"])


def convert_index(directory: Path) -> str:
    readme = directory / "README.md"
    text = rewrite_links(readme.read_text(encoding="utf-8"), readme) if readme.exists() else "# Solutions\n"
    entries = "[0-9]*\n*/index" if any(directory.glob("[!.]*/*.ipynb")) else "[0-9]*"
    options = ":hidden:" if readme.exists() else ":maxdepth: 1"
    return f"{text}\n```{{toctree}}\n:glob:\n{options}\n\n{entries}\n```\n"


def write_course_pages(app: Sphinx) -> None:
    notebooks = [*COURSE_DIRECTORY.glob("*.ipynb"), *COURSE_DIRECTORY.glob("solutions/*.ipynb")]
    pages = {get_page_path(path): convert_notebook(path) for path in notebooks}
    pages |= {get_page_path(path): convert_index(path) for path in {path.parent for path in notebooks}}
    for stale_page in set((DOCS_DIRECTORY / "course").rglob("*.md")) - set(pages):
        stale_page.unlink()
    for page, text in pages.items():
        # An unchanged page keeps its modification time, so that Sphinx does not run it again.
        if not page.exists() or page.read_text(encoding="utf-8") != text:
            page.parent.mkdir(parents=True, exist_ok=True)
            page.write_text(text, encoding="utf-8")


def redirect_course_links(app: Sphinx, page_name: str, source: list[str]) -> None:
    if "](../course" in source[0]:
        source[0] = rewrite_links(source[0], DOCS_DIRECTORY / f"{page_name}.md")


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("builder-inited", write_course_pages)
    app.connect("source-read", redirect_course_links)
    return {"parallel_read_safe": True}
