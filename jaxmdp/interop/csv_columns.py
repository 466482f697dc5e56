"""Named columns of numbers, from a CSV file as people and spreadsheets save it."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxmdp.core.files import PathLike

_SEPARATORS = ",;\t|"
_HEADER_LINES, _LONGEST_LINE = 100, 2**16
_NUMBER = r"^[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


@dataclasses.dataclass
class ExtraColumn:
    """A column that has no role. Its cells are undecoded bytes."""

    title: str
    """The header field as written."""
    name: str
    """The title in lower case, without spaces or punctuation."""
    cells: Any
    lines: Int[np.ndarray, " N"]

    def find_mismatch(self, is_expected: Callable[[str], object]) -> tuple[int, str] | None:
        """Return the line and text of the first non-empty cell that fails `is_expected`."""
        # Arrow lists distinct values in order of first occurrence.
        for cell in self.cells.unique():
            text = cell.as_py().decode(errors="replace").strip()
            if text and not is_expected(text):
                return int(self.lines[self.cells.index(cell).as_py()]), text[:40]
        return None


@dataclasses.dataclass
class Columns:
    """Some columns of a file, each under the name of its role."""

    extras: list[ExtraColumn]
    names: dict[str, str]
    """The name that each role has in the header."""
    cells: dict[str, Any]
    lines: np.ndarray
    """The line of each row, counted from 1."""
    numbers: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def line(self, row: int) -> int:
        """The line that a row is on."""
        return int(self.lines[row])

    def refuse(self, rows: Bool[Any, " N"], role: str, fault: str) -> None:
        """Raise for the first of these rows, if there is one."""
        if (flags := np.asarray(rows)).any():
            row = int(flags.argmax())
            text = self.cells[role][row].as_py()
            cause = f"{text[:40]!r} {fault}" if text else "is missing"
            raise ValueError(f"line {self.line(row)}: the {role} {cause}")


def read_columns(path: PathLike, roles: dict[str, set[str]]) -> Columns:
    """The numbers of each role, which the header may call by any of several names."""
    # Importing Arrow takes a while, and most programs never read a file.
    import pyarrow.compute as pc
    import pyarrow.csv

    header_line, separator, titles = _find_header(path, roles)
    header = list(map(_normalize_title, titles))
    places = {role: _place(header, role, known, header_line) for role, known in roles.items()}
    names, skipped, faults = list(map(str, range(len(header)))), [], []

    def handle_odd_row(row: Any) -> str:
        if not row.text.replace(separator, "").strip():
            skipped.append(row.number)
            return "skip"
        faults.append(
            f"line {row.number} has {row.actual_columns} fields, but the header has {len(header)}: "
            f"{row.text[:60]!r}"
        )
        return "error"

    try:
        with open(path, "rb") as file:
            table = pyarrow.csv.read_csv(
                file,
                # Only a single thread knows the number of a line.
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    skip_rows=header_line,
                    column_names=names,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    ignore_empty_lines=False,
                    invalid_row_handler=handle_odd_row,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, "binary")
                    | dict.fromkeys(places.values(), "string")
                ),
            )
    except pyarrow.ArrowInvalid as error:
        raise ValueError(faults[0] if faults else f"after line {header_line}: {error}") from None

    cells = {role: pc.utf8_trim_whitespace(table[place]) for role, place in places.items()}
    lines = header_line + 1 + np.arange(len(table) + len(skipped))
    lines = np.delete(lines, np.array(skipped, int) - header_line - 1)
    extras = [
        ExtraColumn(title.strip(), name, table[key], lines)
        for key, title, name in zip(names, titles, header, strict=True)
        if key not in places.values()
    ]
    # A stray quote in a column of notes would swallow the rows after it.
    for extra in extras:
        if (broken := np.asarray(pc.match_substring_regex(extra.cells, "[\r\n]"))).any():
            raise ValueError(f"line {lines[broken.argmax()]}: a quote is not closed on its line")
    filled = np.any([np.asarray(pc.not_equal(column, "")) for column in cells.values()], 0)
    if not filled.any():
        raise ValueError(f"there are no rows below the header on line {header_line}")
    if not filled.all():
        cells, lines = {role: x.filter(filled) for role, x in cells.items()}, lines[filled]
    columns = Columns(extras, {role: header[int(i)] for role, i in places.items()}, cells, lines)
    _read_numbers(columns, separator)
    return columns


def _normalize_title(title: str) -> str:
    return re.sub(r"[^\w'\0]|_", "", title.lower())


def _find_header(path: PathLike, roles: dict[str, set[str]]) -> tuple[int, str, list[str]]:
    """The header's line, its separator and its fields."""
    nearest, number = list(roles), 0
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = iter(lambda: file.readline(_LONGEST_LINE), "")
        for position, line in enumerate(itertools.islice(lines, _HEADER_LINES), 1):
            for separator in _SEPARATORS:
                fields = next(csv.reader([line], delimiter=separator))
                header = list(map(_normalize_title, fields))
                missing = [role for role, names in roles.items() if names.isdisjoint(header)]
                if not missing:
                    return position, separator, fields
                if len(missing) < min(len(nearest), len(roles) - 1):
                    nearest, number = missing, position
    if number:
        raise ValueError(
            f"line {number}: the header has no column for the {' or the '.join(nearest)}"
        )
    raise ValueError(
        f"found no header in the first {_HEADER_LINES} lines. The file must be UTF-8 text, with a "
        f"line such as: {','.join(roles)}"
    )


def _place(header: list[str], role: str, names: set[str], line: int) -> str:
    first, *others = (place for place, name in enumerate(header) if name in names)
    if others:
        both = f"{header[first]!r} and {header[others[0]]!r}"
        raise ValueError(f"line {line}: the columns {both} could each be the {role}")
    return str(first)


def _read_numbers(columns: Columns, separator: str) -> None:
    import pyarrow.compute as pc

    marked: dict[str, dict[str, np.ndarray]] = {".": {}, ",": {}}
    for role, cells in columns.cells.items():
        for mark, found in marked.items():
            if (rows := np.asarray(pc.match_substring(cells, mark))).any():
                found[role] = rows
        try:
            plain = pc.replace_substring(cells, ",", ".") if role in marked[","] else cells
            columns.numbers[role] = np.asarray(plain.cast("float64"))
        except ValueError:
            valid = pc.match_substring_regex(cells, _NUMBER, ignore_case=True)
            columns.refuse(pc.invert(valid), role, "is not a plain number")
            raise

    if marked["."] and marked[","]:
        role, rows = min(
            (item for x in marked.values() for item in x.items()), key=lambda x: x[1].sum()
        )
        columns.refuse(rows, role, "is ambiguous, since the file has both '.' and ',' in numbers")
    # Where the decimal mark may be either, 1.500 and 1,500 need another number to explain them.
    doubtful = marked[","] or (marked["."] if separator != "," else {})
    if doubtful and "probability" not in doubtful:
        grouped = (pc.match_substring_regex(columns.cells[role], _THOUSANDS) for role in doubtful)
        if all(map(np.array_equal, grouped, doubtful.values())):
            role, rows = next(iter(doubtful.items()))
            fault = "may have decimals or thousands. Add a decimal place, or remove the mark"
            columns.refuse(rows, role, fault)
