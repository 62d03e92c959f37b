"""The rules of docs/architecture.md that `lint-imports` cannot express."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

import bayesirt as birt
from bayesirt.models.loading import iterate_model_classes

PACKAGE_DIRECTORY = Path(birt.__file__).parent
MODEL_CLASS_NAMES = {model_class.__name__ for model_class in iterate_model_classes()}


def list_tested_classes(node):
    """Return the expressions that `node` compares with the class of an object."""
    match node:
        case ast.Call(func=ast.Name("isinstance" | "issubclass"), args=[_, classes]):
            return [classes]
        case ast.MatchClass(cls=classes) | ast.MatchValue(value=classes):
            return [classes]
        case ast.Compare(left=left, comparators=comparators):
            operands = [left, *comparators]
            sources = [ast.unparse(operand) for operand in operands]
            return operands * any(s.startswith("type(") or ".__class__" in s for s in sources)
    return []


def find_model_class_checks(source):
    """Return the numbers of the lines that test for a model class."""
    nodes = list(ast.walk(ast.parse(source)))
    aliases = {n.asname for n in nodes if isinstance(n, ast.alias) and n.name in MODEL_CLASS_NAMES} - {None}
    return [
        operand.lineno
        for node in nodes
        for expression in list_tested_classes(node)
        for operand in ast.walk(expression)
        if isinstance(operand, ast.Name | ast.Attribute | ast.Constant)
        and ast.unparse(operand).strip("'").split(".")[-1] in MODEL_CLASS_NAMES | aliases
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("isinstance(model, IRT)", [1]),
        ("issubclass(cls, (int, birt.Crossed))", [1]),
        ("isinstance(model, Fit | MixtureRasch)", [1]),
        ("match model:\n case LatentClass(): pass", [2]),
        ("type(model) is not Multidimensional", [1]),
        ("type(model).__name__ == 'IRT'", [1]),
        ("model.__class__ in (UnconstrainedMixtureRasch,)", [1]),
        ("from bayesirt.models import IRT as Alias\nisinstance(model, Alias)", [2]),
        ("isinstance(IRT(data), Model)", []),
    ],
)
def test_each_form_of_class_check_is_detected(source, expected):
    assert find_model_class_checks(source) == expected


def test_no_module_outside_models_checks_a_model_class():
    violations = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}:{line_number}"
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if not path.is_relative_to(PACKAGE_DIRECTORY / "models")
        for line_number in find_model_class_checks(path.read_text(encoding="utf-8"))
    ]
    assert violations == []


def test_no_import_cycle_passes_through_a_package():
    """The contract `acyclic_siblings` ignores a module that imports the `__init__` of its own package."""
    graph = grimp.build_graph("bayesirt", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()
