"""Writing a table in each format, and in the layouts of the OECD's syntax files."""

import pandas as pd
import pyreadstat

from bayesirt.data import DataFile


def write_fixed_width(frame, path, dialect="spss", labels=None, missing=None):
    """Write fixed-width text and its syntax file. `labels` and `missing` are keyed by column."""
    labels, missing = labels or {}, missing or {}
    cells = frame.astype(object).map(lambda value: "" if pd.isna(value) else str(value).removesuffix(".0"))
    widths = {name: max(1, *(len(cell.encode()) for cell in column)) for name, column in cells.items()}
    lines = (
        b"".join(map(bytes.rjust, map(str.encode, row), widths.values(), strict=True))
        for row in cells.to_numpy()
    )
    path.write_bytes(b"".join(line + b"\r\n" for line in lines))
    stop, spans = 0, {}
    for name, width in widths.items():
        spans[name], stop = (f"{stop + 1} - {stop + width}", frame[name].dtype.kind == "O"), stop + width
    syntax = path.with_suffix(".sas" if dialect == "sas" else ".sps")
    syntax.write_text((build_sas_syntax if dialect == "sas" else build_spss_syntax)(spans, labels, missing))
    return DataFile(path, syntax)


def build_spss_syntax(spans, labels, missing):
    lines = ["* Put the file's place in the DATA LIST command.", "", r"DATA LIST FILE = 'C:\X\data.txt' /"]
    lines += [f"  {name} {span} {'(A)' if is_text else '(F,0)'}" for name, (span, is_text) in spans.items()]
    lines += [".", "VALUE LABELS"]
    for name, by_code in labels.items():
        lines += [f" /{name}", *(f'    {code!r} "{label}"' for code, label in by_code.items())]
    lines += [".", *(f"Missing values {name} ({str(codes)[1:-1]})." for name, codes in missing.items())]
    return "\n".join(lines)


def build_sas_syntax(spans, labels, missing):
    formats = {name: f"{'$' if spans and spans[name][1] else ''}{name}F" for name in labels}
    lines = ["proc format;"]
    for name, by_code in labels.items():
        codes = (code if str(code).startswith(".") else repr(code) for code in by_code)
        lines += [
            f"value {formats[name]}",
            *map('  {} = "{}"'.format, codes, by_code.values(), strict=True),
            ";",
        ]
    lines += ["run;", "data lib.data;"]
    if spans:
        lines += [
            "length",
            *(f"{name} {'$8' if is_text else 8}" for name, (_, is_text) in spans.items()),
            ";",
        ]
        lines += ["infile source missover;", "input", *(f"{n} {span}" for n, (span, _) in spans.items()), ";"]
    lines += ["format", *(f"{name} {format_}." for name, format_ in formats.items()), ";"]
    lines += [f"if {n}={code!r} or {n}=. then {n}=.M;" for n, codes in missing.items() for code in codes]
    return "\n".join([*lines, "run;"])


def _create_writer(write, **options):
    def write_file(frame, path):
        write(frame, path, **options)
        return path

    return write_file


WRITERS = {
    "csv": _create_writer(pd.DataFrame.to_csv, index=False),
    "xlsx": _create_writer(pd.DataFrame.to_excel, index=False),
    "parquet": _create_writer(pd.DataFrame.to_parquet, index=False),
    "sav": _create_writer(pyreadstat.write_sav, row_compress=True),
    "zsav": _create_writer(pyreadstat.write_sav, compress=True),
    "dta": _create_writer(pyreadstat.write_dta),
    "sas7bdat": _create_writer(pyreadstat.write_sas7bdat),
    "xpt": _create_writer(pyreadstat.write_xport),
    "por": _create_writer(pyreadstat.write_por),
    "txt": write_fixed_width,
    "dat": lambda frame, path: write_fixed_width(frame, path, "sas"),
}


def write_table(frame, directory, suffix, stem="data"):
    return WRITERS[suffix](frame, directory / f"{stem}.{suffix}")
