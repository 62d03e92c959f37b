"""A numba pipeline for functions that run only as part of their callers.

numba optimises each function and generates its machine code, and does both again in every caller that links
it. For a callee, that first round is most of the compilation time, and its result is never used.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _LinkOnlyLibrary(JITCodeLibrary):
    @property
    def codegen(self) -> Any:
        """Only object mode reads a function's environment, and this library has no address to store it."""
        return SimpleNamespace(set_env=lambda _name, _environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class CalleeCompiler(Compiler):
    """Produces LLVM IR for linking, and no machine code."""

    def __init__(self, typing_context: Any, target_context: Any, _library: Any, *arguments: Any) -> None:
        library = _LinkOnlyLibrary(target_context.codegen(), "callee")
        super().__init__(typing_context, target_context, library, *arguments)
