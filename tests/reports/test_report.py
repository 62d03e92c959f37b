"""The contents of the HTML report, its escaping, and what it withholds."""

import os
import re
import shutil
import subprocess
import sys
import warnings
from functools import cache
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from bayesirt.reports.blocks import build_tables, merge_errors
from tests.saved.fixtures import DIRECTORY
from tests.support import get_cached_fit, simulate_logistic_frame

ITEMS = [
    "<script>alert(1)</script>",
    '"><img src=x>',
    "{{ 7*7 }}",
    "$a_1$ & $b$",
    "読解 --></svg>",
    "q6",
    "q7",
    "q8",
]
MISKEYED_ITEM, RARE_ITEM, GROUPS = "q8", "rare", ["<b>north</b>", "_south$"]
TITLE = "</title><i>Cycle</i>"


class ReportParser(HTMLParser):
    """Collects the tags, and by section heading the texts and the table rows."""

    def __init__(self, page):
        super().__init__()
        self.page, self.tags, self.texts, self.rows, self.heading = page, [], {"": []}, {}, ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "tr":
            self.rows.setdefault(self.heading, []).append([])

    def handle_data(self, data):
        if not data.strip():
            return
        if self.lasttag == "h3":
            self.heading = data.split(" ", 1)[1]
        elif self.lasttag in ("td", "th", "bdi") and self.heading in self.rows:
            self.rows[self.heading][-1].append(data)
        self.texts.setdefault(self.heading, []).append(data)

    def find_row(self, heading, label):
        return next(row[1:] for row in self.rows[heading] if row[0] == label)


def write_and_parse(fit, directory, **options):
    birt.write_report(fit, path := directory / "report.html", **options)
    return ReportParser(path.read_text(encoding="utf-8"))


@cache
def fit_multiple_choice_test():
    """The key of q8 is wrong, q7 copies q6, one person is alone in a group, and one item has 4 responses."""
    rng, scores = np.random.default_rng(1), simulate_logistic_frame(1, 800, 9, slope=1.5)
    scores["q7"] = scores["q6"].where(rng.random(800) < 0.6, scores["q7"])
    options = np.where(scores, "A", rng.choice(list("BCD"), scores.shape))
    frame = pd.DataFrame(options, [f"pupil-{k}" for k in range(800)], [*ITEMS, RARE_ITEM])
    frame[RARE_ITEM] = ["A", "B", "A", "B", *[None] * 796]
    frame["region"] = ["Jane Doe", *rng.choice(GROUPS, 799)]
    key = dict.fromkeys([*ITEMS, RARE_ITEM], "A") | {MISKEYED_ITEM: "B"}
    with warnings.catch_warnings(action="ignore", category=birt.FitWarning):
        data = birt.Responses.from_wide(frame, list(key), key=key)
        return birt.IRT(data, "Rasch", groups="region", reference=GROUPS[0]).fit("map", seed=1, draws=10)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return write_and_parse(
        fit_multiple_choice_test(), tmp_path_factory.mktemp("report"), title=TITLE, cuts={"<u>": 0}
    )


def test_tables_hold_the_results_of_the_public_calls(report):
    fit = fit_multiple_choice_test()
    item, infit = fit.items().loc["q6"], birt.item_fit(fit, draws=0).loc["q6", "infit"]
    expected = f"{item['difficulty']:.3f} ({item['difficulty_sd']:.3f})".replace("-", "−")
    assert expected in report.find_row("Item parameters", "q6")
    assert report.find_row("Item fit", "q6")[0] == f"{infit:.3f}"
    reliabilities = birt.reliability(fit), birt.reliability(fit, "wle"), fit.data.describe().attrs["alpha"]
    assert report.texts["Reliability"][2::2] == [f"{value:.3f}" for value in reliabilities]
    assert f"{birt.assess_model_fit(fit)['rmsea']:.3f}" in report.texts["Model fit"]
    assert "Left out" not in report.page and not plt.get_fignums()


def test_planted_faults_are_flagged(report):
    assert "option A: likely key" in report.find_row("Flags", MISKEYED_ITEM)[-1]
    assert "with 'q7'" in report.find_row("Flags", "q6")


def test_curves_are_drawn_at_the_model_probabilities(report):
    path = re.search(r'<bdi>q6</bdi>.*?<path d="M([^"]*)"', report.page, re.S)[1]
    x, y = np.array([point.split(",") for point in path.split()], float).T
    ticks = re.findall(r'<text x="(\d+)" y="268"[^>]*>([^<]*)', report.page.replace("−", "-"))
    theta = np.polyval(np.polyfit(*np.array(ticks, float).T, 1), x)
    expected = birt.item_curves(fit_multiple_choice_test(), theta, items="q6").loc[("q6", 1), "probability"]
    np.testing.assert_allclose(1 - y / 240, expected, atol=0.01)


def test_labels_are_text_in_tables_and_figures(report):
    assert not {tag for tag, _ in report.tags} & {"script", "img", "i", "u"}
    assert report.texts[""].count(TITLE) == 2
    for heading in ("Item list", "Item parameters", "Wright map", "Item characteristic curves"):
        assert set(ITEMS) <= set(report.texts[heading])
    assert {*GROUPS, "<u>: 0"} <= {text.lstrip("\u200b") for text in report.texts["Wright map"]}


def test_report_references_only_its_own_unique_ids(report):
    ids = [attrs["id"] for _, attrs in report.tags if "id" in attrs]
    links = [
        value for _, attrs in report.tags for name, value in attrs.items() if name.endswith(("href", "src"))
    ]
    references = {*links, *re.findall(r"url\(([^)]*)\)", report.page)}
    assert len(ids) == len(set(ids)) and references <= {f"#{name}" for name in ids}
    assert "://" not in report.page


def test_persons_small_groups_and_rare_items_are_withheld(report):
    assert "pupil-" not in report.page and "Jane Doe" not in report.page
    assert [row[0] for row in report.rows["Population"]] == ["region", *GROUPS]
    assert {heading for heading, texts in report.texts.items() if RARE_ITEM in texts} == {
        "Flags",
        "Item list",
    }


def test_calibration_without_persons_gives_reasons_for_omitted_sections(tmp_path):
    report = write_and_parse(birt.load(DIRECTORY / "calibration_format_1.nc"), tmp_path)
    assert "persons=False" in report.texts["Item fit"][1]
    assert len(report.rows["Item parameters"]) == 10 and "Fitted population" in report.texts["Wright map"]


def test_wide_tables_are_split_and_repeat_their_index():
    suffixes = "", "_sd", "_lower", "_upper"
    frame = pd.DataFrame(1.5, ["q1"], [f"step{k}{suffix}" for k in range(10) for suffix in suffixes])
    tables = list(build_tables(merge_errors(frame)))
    assert [table.index[0].cells for table in tables] == [["q1"]] * 2
    assert [column.cells for table in tables for column in table.columns] == [["1.500 (1.500)"]] * 10


def test_failures_leave_the_existing_file(tmp_path, monkeypatch):
    fit, path = birt.load(DIRECTORY / "latent_class_format_1.nc"), tmp_path / "report.html"
    path.write_text("previous")
    with pytest.raises(birt.ModelError, match="increasing order"):
        birt.write_report(get_cached_fit("lsat"), path, cuts=[1, 0])
    with pytest.raises(birt.ModelError, match="needs a Fit"):
        birt.write_report(fit.model, path)
    with pytest.raises(FileNotFoundError, match="no directory"):
        birt.write_report(fit, tmp_path / "absent" / "report.html")
    with pytest.raises(IsADirectoryError):
        birt.write_report(fit, tmp_path)

    def raise_disk_error(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_error)
    with pytest.raises(OSError, match="No space"):
        birt.write_report(fit, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "previous"


@pytest.mark.slow
def test_markov_chains_are_diagnosed_and_the_report_is_reproducible(tmp_path):
    fit = birt.load(DIRECTORY / "nuts_format_1.nc")
    report = write_and_parse(fit, tmp_path)
    assert (
        "Largest R-hat" in report.texts["Estimation"] and "effective sample size" in report.texts["Flags"][2]
    )
    assert write_and_parse(fit, tmp_path).page == report.page


@pytest.mark.slow
def test_importing_the_package_does_not_import_the_reports():
    code = "import sys, bayesirt; assert 'bayesirt.reports' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_browser_parses_the_same_elements_and_texts(report, tmp_path):
    (path := tmp_path / "report.html").write_text(report.page, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    result = subprocess.run([*command, path.as_uri()], capture_output=True, check=True, timeout=120)
    parsed = ReportParser(result.stdout.decode())
    assert [tag for tag, _ in parsed.tags] == [tag for tag, _ in report.tags] and parsed.texts == report.texts
