"""Only `_backend` depends on the internals of the compiler and sampler libraries."""

import ast
import re
from pathlib import Path

import bayesirt

PRIVATE_NAME_PATTERN = re.compile(
    r"llvmlite|numba\.(core|extending)|nutpie\.|pytensor\.link|(numba|pymc|pytensor)(\.\w+)*\._[a-z]"
)


def iterate_imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_private_interfaces_are_imported_only_in_backend():
    package_directory = Path(bayesirt.__file__).parent
    importing_packages = {
        path.relative_to(package_directory).parts[0]
        for path in package_directory.rglob("*.py")
        if any(map(PRIVATE_NAME_PATTERN.match, iterate_imported_names(path)))
    }
    assert importing_packages == {"_backend"}
