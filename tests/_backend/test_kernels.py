"""The disk cache of compiled kernels."""

import importlib
import shutil
import sys

import pytest

from bayesirt._backend.kernels import compute_source_hash

CALLEE_SOURCE = "import numba\n\n@numba.njit\ndef get_offset():\n    return {}\n"
CALLER_SOURCE = """
from bayesirt._backend import compile_kernel
from cached_callee import get_offset

@compile_kernel()
def add_offset(x):
    return x + get_offset()
"""


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """A function that reimports a kernel, after setting the return value of its callee in another module."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "cached_caller.py").write_text(CALLER_SOURCE)

    def import_with_offset(offset):
        (tmp_path / "cached_callee.py").write_text(CALLEE_SOURCE.format(offset))
        for name in ("cached_caller", "cached_callee"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("cached_caller").add_offset

    return import_with_offset


def test_editing_a_callee_invalidates_the_cached_kernel(import_kernel):
    assert import_kernel(1)(10) == 11
    kernel = import_kernel(1)
    assert kernel(10) == 11 and kernel.stats.cache_hits
    assert import_kernel(2)(10) == 12


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_truncated_cache_file_is_rebuilt(pattern, import_kernel, tmp_path):
    import_kernel(1)(10)
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:60])
    assert import_kernel(1)(10) == 11
    kernel = import_kernel(1)
    assert kernel(10) == 11 and kernel.stats.cache_hits


def test_a_deleted_cache_directory_is_recreated(import_kernel, tmp_path, monkeypatch):
    kernel = import_kernel(1)
    # PyTensor's locator creates its directory only on import.
    monkeypatch.setattr(kernel._cache._impl.locator, "ensure_cache_path", lambda: None)
    shutil.rmtree(tmp_path / "__pycache__")
    assert kernel(10) == 11


def test_source_hash_covers_imported_kernels_and_extra_text(import_kernel):
    """PyTensor's cache key for an Op includes this hash."""
    hashes = []
    for offset in (1, 1, 2):
        import_kernel(offset)
        hashes.append(compute_source_hash("cached_caller"))
    assert hashes[0] == hashes[1] != hashes[2] != compute_source_hash("cached_caller", extra="template")
