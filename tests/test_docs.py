"""The README's example gives the output that it shows, and the manual's links and names exist.

The code of the manual and of the lessons runs when the site builds.
"""

import re
from functools import reduce
from pathlib import Path

import pytest

import bayesirt as birt

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
NUMBER_PATTERN = re.compile(r"-?\d+\.\d+")


def test_readme_example_prints_the_output_shown(capsys):
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", README.read_text(encoding="utf-8"), re.M | re.S))
    exec(blocks["python"], {})
    actual, expected = capsys.readouterr().out, blocks["text"]
    assert NUMBER_PATTERN.sub("", actual).split() == NUMBER_PATTERN.sub("", expected).split()
    # Seeded draws differ between processors, by their Monte Carlo error.
    actual_values, expected_values = (list(map(float, NUMBER_PATTERN.findall(x))) for x in (actual, expected))
    assert actual_values == pytest.approx(expected_values, abs=0.025)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_method_of_the_papers_names_public_calls():
    text = (ROOT / "docs" / "papers.md").read_text(encoding="utf-8")
    rows = [re.findall(r"`([\w.]+)`", line) for line in text.splitlines() if "](../tests/" in line]
    assert len(rows) == 47 and all(rows)
    for name in {name for row in rows for name in row}:
        assert name.split(".")[0] in birt.__all__
        assert reduce(getattr, name.split("."), birt)


@pytest.mark.parametrize("pages", [PAGES, [*(ROOT / "docs" / "api").glob("*.md")]], ids=["manual", "api"])
def test_pages_mention_every_public_name(pages):
    words = {word for page in pages for word in re.findall(r"\w+", page.read_text(encoding="utf-8"))}
    assert set(birt.__all__) - words == set()
