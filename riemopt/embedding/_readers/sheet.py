"""Delimited text, or a sheet of a workbook, as rows of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from .source import DELIMITERS, Source, library, parsing

# These first rows propose a layout. Every row must then fit it.
_SAMPLE = 500


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def cell(self, position: int | None) -> str:
        """The cell at `position`, which is empty if the row has none there."""
        return self.cells[position] if position is not None and position < len(self.cells) else ""


class Sheet:
    """A file under one delimiter, or the `grid` of a workbook or of JSON. `comments` holds those passed."""

    def __init__(
        self, source: Source, delimiter: str = "\t", start: int = 0, kind: str = "", grid: Sequence[Row] = ()
    ) -> None:
        self.source, self.options, self.delimiter, self.start = source, source.options, delimiter, start
        self.delimiter_name = {mark: name for name, mark in DELIMITERS.items()}.get(delimiter, delimiter)
        self.kind, self.grid = kind or f"{self.delimiter_name}-separated", grid
        self.comments: dict[int, Row] = {}

    def rows(self, header: Row | None = None, dropped: Counter[str] | None = None) -> Iterator[Row]:
        """The rows that are not blank, below `header`. The others are counted in `dropped`."""
        dropped = Counter() if dropped is None else dropped
        for row in self.grid or self._parsed():
            if not any(row.cells):
                dropped["blank row"] += 1
            elif header and (row.line <= header.line or row.cells == header.cells):
                dropped["title row"] += row.line != header.line
            elif header and row.line == header.line + 1 and re.fullmatch("[-:+=]{6,}", "".join(row.cells)):
                dropped["rule under the titles"] += 1
            else:
                yield row
        dropped["comment"] += len(self.comments.keys() - {header and header.line})

    def _parsed(self) -> Iterator[Row]:
        first, last, mark, gap = 0, 0, self.options.comment_mark, self.delimiter

        def lines() -> Iterator[str]:
            nonlocal first, last
            for last, line in enumerate(self.source.lines(self.start), self.start + 1):
                # Inside a quoted cell, where a row has begun, no line is a comment.
                if mark in line and not first and line.lstrip().startswith(mark):
                    self.comments[last] = Row(last, [*map(str.strip, line.split(gap.strip(" ") or None))])
                else:
                    first = first or last
                    yield " ".join(line.split()) if gap == " " else line.rstrip(" ") + "\n"

        csv.field_size_limit(2**31 - 1)
        style: dict[str, Any] = {"delimiter": gap, "quotechar": '"' if self.options.quotes else None}
        try:
            for cells in csv.reader(lines(), strict=True, skipinitialspace=True, **style):
                joined = gap.join(cells).split("\n") if last > first and gap != "," else ()
                if joined and all(line.count(gap) == len(cells) - 1 > 0 for line in joined):
                    raise csv.Error(f"two quotes join it to the whole rows up to line {last}")
                yield Row(first, [*map(str.strip, cells)])
                first = 0
        except csv.Error as error:
            hint = "quotes must enclose a whole cell, so give --no-quotes if they are part of the names"
            raise ValueError(f"line {first} is not valid CSV ({error}); {hint}") from None

    @cached_property
    def sample(self) -> list[Row]:
        if rows := list(islice(self.rows(), _SAMPLE)):
            return rows
        raise ValueError("there are no edges: the file is empty, or holds only comments")

    def refuse_doubtful_comments(self, names: Container[str]) -> None:
        """A name may begin with `#`. So may a row, if it has a path or a node, or lies among the others."""
        for line, cells in self.comments.values() if self.options.comment is None else ():
            is_row = cells[1:] and (line > self.sample[0].line or any(c.strip('"') in names for c in cells))
            if cells[0].lstrip("#")[:1].strip() and (is_row or re.search(">|; ", "".join(cells))):
                raise ValueError(
                    f"line {line} may be a comment, or begin with the name {cells[0][:40]!r}; "
                    "give --comment '#' to drop such lines, or --comment '' to read them"
                )

    def describe(self, header: Row | None) -> str:
        where = f", header on line {header.line}" if header else ", no header"
        return self.kind if header and not header.line else self.kind + where


def sheets_of(source: Source) -> list[Sheet]:
    """The file under each delimiter that may be meant: those that most of its lines hold."""
    if source.data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return [_worksheet(source)]
    if source.options.sheet is not None:
        raise ValueError("--sheet applies only to a workbook")
    start, given = source.options.skip_rows, source.options.delimiter
    if hint := re.fullmatch(r'"?sep=(.)"?[\s,;]*', next(source.lines(start), ""), re.IGNORECASE):
        given, start = given or hint[1], start + 1
    comment = source.options.comment_mark
    lines = (line for line in source.lines(start) if not line.lstrip().startswith(comment))
    text = re.sub(r'(?<![^\s,;|])"(?:[^"]|"")*+"', "x", "\n".join(islice(lines, 4 * _SAMPLE)))
    held = [set(line) for line in text.split("\n") if line.strip(" \t,;|")]
    counts = {mark: sum(mark in line for line in held) for mark in "\t;,| "}
    most = max(counts[mark] for mark in "\t;,|")
    marks = " " if 2 * most < len(held) and most < counts[" "] else [m for m in "\t;,|" if counts[m] == most]
    # No name holds a tab. A mark that is always before a space, or a comma among digits, is a cell's own.
    tight = [mark for mark in marks if re.search(r"\D,\S|,[^\d ]" if mark == "," else f"[{mark}][^ ]", text)]
    return [Sheet(source, mark, start) for mark in given or ("\t" if "\t" in marks else tight or marks)]


def _worksheet(source: Source) -> Sheet:
    with parsing("as a workbook (a zip archive must be unpacked first)"):
        book = library("python_calamine").CalamineWorkbook.from_filelike(io.BytesIO(source.data))
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    names = [name for name, sheet in sheets.items() if sheet.height]
    if (name := source.options.sheet or (names[0] if len(names) == 1 else "")) not in names:
        raise ValueError(f"choose one of the sheets that hold cells with --sheet: {names}")
    cells = sheets[name].to_python(skip_empty_area=False)
    is_ods = b"opendocument" in source.data[:100]  # Calamine does not find its merged cells
    for (top, left), (bottom, _) in () if is_ods else sheets[name].merged_cell_ranges or ():
        for row in cells[top + 1 : bottom + 1]:
            row[left : left + 1] = cells[top][left : left + 1]
    exact = ([f"{c:.{15 if c % 1 else 20}g}" if type(c) is float else str(c) for c in row] for row in cells)
    rows = [Row(n, [*map(str.strip, row)]) for n, row in enumerate(exact, 1) if n > source.options.skip_rows]
    return Sheet(source, kind=f"sheet {name!r}", grid=rows or [Row(0, [])])
