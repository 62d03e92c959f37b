"""Conversion of a worksheet to delimited text, which reuses its header detection and type inference."""

import csv
import io
from pathlib import Path
from typing import Any

import python_calamine as calamine

from bayesirt.data.io.streams import wrap_read_errors
from bayesirt.errors import DataError, format_labels, suggest_name

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_sheet_as_csv(path: Path, name: str | None) -> str:
    """Return the sheet's cells, separated by commas, with a line for each row."""
    with (
        wrap_read_errors(path, calamine.CalamineError),
        calamine.CalamineWorkbook.from_path(path) as workbook,
    ):
        has_merges = path.suffix.lower() != ".ods"  # calamine reports no merged cells for .ods.
        sheet = workbook.get_sheet_by_name(
            _resolve_sheet_name(workbook, name, path), load_merged_cells=has_merges
        )
        rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        # A vertically merged cell, such as a class name, applies to all its rows.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
            for row in rows[top + 1 : bottom + 1]:
                if left < len(row) and any(cell != "" for cell in row):
                    row[left] = rows[top][left]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_format_cell, row) for row in rows)
    return text.getvalue()


def _resolve_sheet_name(workbook: calamine.CalamineWorkbook, name: str | None, path: Path) -> str:
    if name is not None:
        if name not in workbook.sheet_names:
            raise DataError(f"{path.name} has no sheet {name!r}. {suggest_name(name, workbook.sheet_names)}")
        return name
    visible_worksheet = calamine.SheetVisibleEnum.Visible, calamine.SheetTypeEnum.WorkSheet
    names = [
        metadata.name
        for metadata in workbook.sheets_metadata
        if (metadata.visible, metadata.typ) == visible_worksheet
    ]
    if len(names) > 1:
        names = [name for name in names if workbook.get_sheet_by_name(name, load_merged_cells=False).height]
    if not names:
        raise DataError(f"{path.name} has no visible sheet with data.")
    if len(names) > 1:
        raise DataError(f"{path.name} has data on the sheets {format_labels(names)}. Name one with `sheet=`.")
    return names[0]


def _format_cell(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return cell.value if isinstance(cell, calamine.CellError) else cell
