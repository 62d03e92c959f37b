"""A rewrite that loads `jax_dispatch.py`, so that JAX is imported only by those who compile to it."""

from importlib import import_module
from typing import Any

from pytensor.compile.mode import optdb
from pytensor.graph.rewriting.basic import graph_rewriter


@graph_rewriter
def _load_jax_conversions(fgraph: Any) -> None:
    import_module("bayesirt._backend.jax_dispatch")


def register_jax_loader() -> None:
    if (name := "load_bayesirt_jax_conversions") not in optdb:
        optdb.register(name, _load_jax_conversions, "jax", position=100)
