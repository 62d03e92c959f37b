"""The notebooks of the course run, store no output, and link to files that exist."""

import ast
import json
import re
from pathlib import Path

import pytest

COURSE_DIRECTORY = Path(__file__).parents[1] / "course"
LESSONS = sorted(COURSE_DIRECTORY.glob("*.ipynb"))
SOLUTIONS = sorted(COURSE_DIRECTORY.glob("solutions/*.ipynb"))
#: Upper limits for the values in a lesson's cell with the tag "parameters".
PARAMETER_LIMITS = {
    "DRAW_COUNT": 100,
    "PLAUSIBLE_VALUE_COUNT": 3,
    "BOOTSTRAP_COUNT": 19,
    "REPLICATION_COUNT": 3,
}

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:arviz")


def get_relative_name(path):
    return path.relative_to(COURSE_DIRECTORY).as_posix()


def read_cells(path, cell_type):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == cell_type]


def read_markdown(path):
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    return "\n".join("".join(cell["source"]) for cell in read_cells(path, "markdown"))


def is_parameter_cell(cell):
    return "parameters" in cell["metadata"].get("tags", [])


def run_notebook(path, limits=None):
    """Execute the code cells in one namespace, and cap the values of the parameter cell at `limits`."""
    namespace = {}
    for cell in read_cells(path, "code"):
        exec(compile("".join(cell["source"]), f"<{path.name}, {cell['id']}>", "exec"), namespace)
        if limits and is_parameter_cell(cell):
            namespace.update({name: min(namespace[name], limits[name]) for name in limits.keys() & namespace})


# The convergence checks fail with so few draws. At full size, a FitWarning is an error.
# The build of the site runs every lesson, so this test would repeat that in CI.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning")
@pytest.mark.parametrize("path", LESSONS, ids=get_relative_name)
def test_lesson_runs_with_few_draws(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_notebook(path, PARAMETER_LIMITS)


@pytest.mark.slow
@pytest.mark.parametrize("path", LESSONS + SOLUTIONS, ids=get_relative_name)
def test_notebook_runs_at_full_size(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_notebook(path)


def test_first_code_cell_of_each_lesson_sets_its_parameters():
    for path in LESSONS:
        cell = read_cells(path, "code")[0]
        names = {statement.targets[0].id for statement in ast.parse("".join(cell["source"])).body}
        assert is_parameter_cell(cell) and names <= PARAMETER_LIMITS.keys(), path.name


def test_notebooks_store_no_output():
    for path in LESSONS + SOLUTIONS:
        assert not any(cell["outputs"] for cell in read_cells(path, "code")), get_relative_name(path)


def test_solutions_quote_every_exercise():
    assert [path.name for path in SOLUTIONS] == [path.name for path in LESSONS]
    for lesson, solution in zip(LESSONS, SOLUTIONS, strict=True):
        exercises = re.findall(r"^\d\. (.+)", read_markdown(lesson).split("## Exercises")[1], re.M)
        assert exercises and re.findall(r"^> (.+)", read_markdown(solution), re.M) == exercises


def test_index_lists_every_lesson():
    targets = re.findall(r"\]\((\d[^)]+)\)", read_markdown(COURSE_DIRECTORY / "README.md"))
    assert targets == [path.name for path in LESSONS]


def test_link_targets_exist():
    missing_targets = [
        (get_relative_name(path), target)
        for path in [*LESSONS, *SOLUTIONS, *COURSE_DIRECTORY.rglob("README.md")]
        for target in re.findall(r"\]\((?!http)([^)#]+)", read_markdown(path))
        if not (path.parent / target).exists()
    ]
    assert missing_targets == []
