"""The docstrings of the public names are complete, and their examples give the output that they show."""

import doctest
import inspect
import pydoc
import re
from decimal import Decimal
from operator import attrgetter

import pytest

import bayesirt as birt

NUMBER_PATTERN = re.compile(r"(-?\d+\.\d+)")
SECTION_PATTERN = re.compile(r"^([A-Z][A-Za-z ]+)\n-{3,}\n", re.MULTILINE)
# FAMILIES is a tuple, which cannot have a docstring.
PUBLIC_NAMES = [name for name in birt.__all__ if name != "FAMILIES"]
PUBLIC_NAMES += [f"datasets.{name}" for name in birt.datasets.__all__]


class RoundingChecker(doctest.OutputChecker):
    """Accepts decimals that differ by 1 in the last digit, as an estimate near a rounding boundary can."""

    def check_output(self, want, got, optionflags):
        expected, actual = (NUMBER_PATTERN.split(text) for text in (want, got))
        if [text.split() for text in expected[::2]] != [text.split() for text in actual[::2]]:
            return False
        differences = [Decimal(a) - Decimal(b) for a, b in zip(expected[1::2], actual[1::2], strict=True)]
        return all(difference.as_tuple().digits in [(0,), (1,)] for difference in differences)


def get_object(name):
    return attrgetter(name)(birt)


def get_sections(name):
    parts = SECTION_PATTERN.split(inspect.getdoc(get_object(name)) or "")
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def list_entry_names(section):
    headings = [line.split(" : ")[0] for line in section.splitlines() if line[:1].strip()]
    return [name.lstrip("*") for heading in headings for name in heading.split(", ")]


def list_member_names(name):
    """Return the public methods and properties of a class, including the inherited ones."""
    if not inspect.isclass(value := get_object(name)):
        return []
    members = inspect.getmembers(value, lambda x: inspect.isroutine(x) or isinstance(x, property))
    return [f"{name}.{member_name}" for member_name, _ in members if not member_name.startswith("_")]


def list_example_names():
    """Return one name for each docstring with examples, which an inherited method shares between classes."""
    names = [*PUBLIC_NAMES, *(member for name in PUBLIC_NAMES for member in list_member_names(name))]
    names_by_docstring = {inspect.getdoc(get_object(name)): name for name in reversed(names)}
    return sorted(name for docstring, name in names_by_docstring.items() if ">>>" in (docstring or ""))


@pytest.mark.parametrize("name", list_example_names())
def test_examples_give_their_output(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(
        inspect.getdoc(get_object(name)), {"birt": birt}, name, None, 0
    )
    report = []
    result = doctest.DocTestRunner(RoundingChecker(), verbose=False).run(test, out=report.append)
    assert result.attempted
    assert not result.failed, "".join(report)


@pytest.mark.parametrize(
    ("actual", "is_accepted"),
    [
        ("a  0.50 12", True),
        ("a 0.49 12", True),
        ("a 0.52 12", False),
        ("a 0.60 12", False),
        ("a -0.50 12", False),
        ("a 0.50 13", False),
        ("b 0.50 12", False),
        ("a NaN 12", False),
        ("", False),
    ],
)
def test_checker_accepts_only_rounding_differences(actual, is_accepted):
    assert RoundingChecker().check_output("a 0.50 12", actual, 0) == is_accepted


def test_public_names_have_examples_and_see_also():
    assert not [name for name in PUBLIC_NAMES if not {"Examples", "See Also"} <= get_sections(name).keys()]


def test_see_also_names_are_public():
    for name in PUBLIC_NAMES:
        for source in [name, *list_member_names(name)]:
            for target in list_entry_names(get_sections(source).get("See Also", "")):
                assert target.split(".")[0] in birt.__all__, (source, target)
                assert get_object(target) is not None


def test_functions_document_exactly_their_parameters():
    for name in PUBLIC_NAMES:
        if inspect.isfunction(function := get_object(name)):
            documented = list_entry_names(get_sections(name).get("Parameters", ""))
            assert sorted(documented) == sorted(inspect.signature(function).parameters), name


def test_help_and_signature_work_on_every_public_name():
    assert "plot_wright_map" in pydoc.render_doc(birt, renderer=pydoc.plaintext)
    for name in [*PUBLIC_NAMES, "FAMILIES"]:
        assert pydoc.render_doc(f"bayesirt.{name}")
        for member in map(get_object, [name, *list_member_names(name)]):
            if callable(member):
                inspect.signature(member)
