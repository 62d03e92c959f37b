"""Parsing of fixed-width lines into columns."""

from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from bayesirt.data.io.codebook import Span
from bayesirt.data.io.streams import open_decompressed, wrap_decode_errors
from bayesirt.errors import DataError, format_labels, warn

BLOCK_BYTES = 2**24


def read_fixed_width_chunks(
    path: Path,
    encoding: str,
    spans: Mapping[str, Span],
    names: Collection[str],
    code_columns: Collection[str],
) -> Iterator[pd.DataFrame]:
    """Yield blocks of lines, with `names` in their declared types and `code_columns` as categoricals."""
    # The traceback of an error in a block would keep the generator, and its file, open.
    with closing(_read_blocks(path, spans)) as blocks, wrap_decode_errors(path, encoding):
        for block in blocks:
            columns = {
                name: _decode_categorical(_slice_field(block, spans[name]), encoding) for name in code_columns
            }
            for name in names:
                field = _slice_field(block, span := spans[name])
                columns[name] = (
                    _decode_categorical(field, encoding).astype("str")
                    if span.is_text
                    else _parse_numbers(field, span, name)
                )
            yield pd.DataFrame(columns, copy=False)


def _read_blocks(path: Path, spans: Mapping[str, Span]) -> Generator[np.ndarray]:
    """Yield space-padded lines × bytes arrays. Check line lengths for a wrong layout or truncation."""
    last_start, width = max(span.start for span in spans.values()), max(span.stop for span in spans.values())
    max_line_length, last_line = 0, b""
    with open_decompressed(path) as stream:
        while raw_lines := stream.readlines(BLOCK_BYTES):
            raw_lines[0] = raw_lines[0].removeprefix(b"\xef\xbb\xbf")
            last_line = raw_lines[-1].rstrip(b"\x1a")  # The DOS end-of-file marker.
            lines = [stripped for line in raw_lines if (stripped := line.rstrip(b" \r\n\x1a"))]
            if not lines:
                continue
            if not max_line_length and max(map(len, raw_lines)) <= last_start:
                raise DataError(
                    f"The lines of {path.name} end before column {last_start + 1}, where its syntax file "
                    "has a variable. Check that the two files match."
                )
            max_line_length = max(max_line_length, *map(len, lines))
            padded = b"".join(line.ljust(width)[:width] for line in lines)
            yield np.frombuffer(padded, np.uint8).reshape(-1, width)
    if last_line.strip() and len(last_line) < width and not last_line.endswith(b"\n"):
        raise DataError(
            f"{path.name} is truncated in its last line. If that line is complete, end it with a newline."
        )
    if max_line_length > width:
        warn(
            f"The lines of {path.name} run to column {max_line_length}, but its syntax file stops at "
            f"{width}. Check that the two files match, and that no character takes several bytes."
        )


def _slice_field(block: np.ndarray, span: Span) -> pa.Array:
    cells = pa.py_buffer(np.ascontiguousarray(block[:, span.start : span.stop]))
    return pa.Array.from_buffers(pa.binary(span.stop - span.start), len(block), [None, cells])


def _decode_categorical(field: pa.Array, encoding: str) -> pd.Categorical:
    # Most item fields are one byte wide, and dictionary-encoding them as uint8 avoids hashing.
    encoded = (field.view(pa.uint8()) if field.type.byte_width == 1 else field).dictionary_encode()
    values = encoded.dictionary.view(field.type).to_pylist()
    distinct = pd.Index([value.decode(encoding) for value in values], object)
    return pd.Categorical.from_codes(encoded.indices.to_numpy(), distinct, validate=False)


def _parse_numbers(field: pa.Array, span: Span, name: str) -> np.ndarray:
    text = compute.ascii_trim_whitespace(field.cast(pa.binary()).view(pa.string()))
    text = compute.if_else(compute.is_in(text, pa.array(["", "."])), None, text)
    try:
        numbers = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"Column {format_labels([name])} must contain numbers in positions {span.start + 1} to "
            f"{span.stop}. {error}. Check that the syntax file belongs to the data."
        ) from None
    if not span.decimals:
        return numbers
    has_point = compute.match_substring(text, ".").fill_null(True).to_numpy(zero_copy_only=False)
    return np.where(has_point, numbers, numbers / 10**span.decimals)
