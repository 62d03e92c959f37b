"""Graph and kernel compilation. The private interfaces of PyTensor, numba, LLVM and nutpie are used here."""

from bayesirt._backend.compiling import CompiledGraph, compile_graph
from bayesirt._backend.jax_loading import register_jax_loader
from bayesirt._backend.kernels import compile_callee, compile_helper, compile_inline, compile_kernel

register_jax_loader()

__all__ = [
    "CompiledGraph",
    "compile_callee",
    "compile_graph",
    "compile_helper",
    "compile_inline",
    "compile_kernel",
]
