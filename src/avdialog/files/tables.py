"""CSV files, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avdialog.errors import UserError
from avdialog.files.text import read_text


def read_csv(path: Path, required: Sequence[str]) -> list[dict[str, str]]:
    """The rows under the first line that names all the required columns, in any case and with any usual separator."""
    text = read_text(path)
    lines = text.split("\n")
    found: list[str] = []
    for start, line in enumerate(lines[:20]):
        for separator in ",;\t|":
            header = [name.strip() for name in next(csv.reader([line[:10_000]], delimiter=separator), [])]
            spelling = {name.lower(): name for name in required}
            header = [spelling.get(name.lower(), name) for name in header]
            if set(required) <= set(header):
                return _rows(path, "\n".join(lines[start + 1 :]), header, separator, start + 1)
            found = max(found, header, key=len)
    lacking = [name for name in required if name not in found]
    raise UserError(f"{path} has no column {', '.join(lacking)}. Its columns are: {', '.join(found)}.")


def _rows(path: Path, body: str, header: list[str], separator: str, lines_before: int) -> list[dict[str, str]]:
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise UserError(f"{path} has two columns named {repeated.pop()}.")
    needed = max(index for index, name in enumerate(header) if name) + 1
    # A file with tabs is often written with no quoting at all, so that a cell can start with a quotation.
    unquoted = separator == "\t" and re.search(r'(?m)(^|\t)"[^"]*"[^"\t\n]', body)
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
    rows = []
    try:
        for fields in reader:
            fields = [field.strip() for field in fields]
            if not any(fields) or fields == header:
                continue
            if len(fields) < needed or any(fields[len(header) :]):
                raise csv.Error(f"{len(fields)} fields under {len(header)} columns")
            rows.append(dict(zip(header, fields, strict=False)))
    except csv.Error as error:
        raise UserError(f"{path}, line {lines_before + reader.line_num}: {error}.") from error
    return rows
