"""Opening local files, plain or compressed."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from bayesirt.errors import DataError

UTF16_BOMS = (b"\xff\xfe", b"\xfe\xff")


def _open_zip_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/", name)]
        if len(names) != 1:
            raise zipfile.BadZipFile(f"it must contain exactly one file, but contains {len(names)}")
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # Encryption, or a compression method such as Deflate64.
            raise zipfile.BadZipFile(
                "it is encrypted or its compression is unsupported; extract it first"
            ) from error


DECOMPRESSOR_BY_SUFFIX: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
    ".zst": lambda path: io.BufferedReader(pa.input_stream(path, compression="zstd")),
}


@contextmanager
def wrap_read_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Convert `OSError` and `error_types` into a `DataError` that names `path`."""
    caught_types: tuple[type[Exception], ...] = (OSError, *error_types)
    try:
        yield
    except caught_types as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise DataError(f"Cannot read {path}: {cause}.") from error


@contextmanager
def open_decompressed(path: Path) -> Iterator[Any]:
    """Open `path` as a binary stream, decompressed according to its suffix."""
    open_stream = DECOMPRESSOR_BY_SUFFIX.get(path.suffix.lower(), lambda path: path.open("rb"))
    with (
        wrap_read_errors(path, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile),
        open_stream(path) as stream,
    ):
        yield stream


@contextmanager
def wrap_decode_errors(path: Path, encoding: str) -> Iterator[None]:
    """Convert a decoding error into a `DataError` that suggests `encoding=`."""
    try:
        yield
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"Cannot read {path.name} as {encoding}: {error}. Name its encoding with `encoding=`, "
            "such as 'cp1252' or 'utf-16'."
        ) from error


def read_text(path: Path, encoding: str | None) -> str:
    """Return the text of a file, with "\\n" ending every line."""
    with open_decompressed(path) as stream, wrap_decode_errors(path, encoding or "UTF-8"):
        first_bytes = stream.peek(1024)[:1024]
        if encoding is None and b"\0" in first_bytes and not first_bytes.startswith(UTF16_BOMS):
            raise DataError(
                f"{path.name} is not UTF-8 text. Extract SPSS, Stata, SAS, Parquet and Excel files, and give "
                "them their usual suffix. Load other formats with pandas, and use `Responses.from_wide`. "
                "If it is text, name its `encoding=`."
            )
        with io.TextIOWrapper(stream, encoding or "utf-8-sig") as text:
            return text.read().removeprefix("\ufeff") + "\n"
