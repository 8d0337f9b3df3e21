"""What cells hold: a row of titles, the columns that the user named, numbers with either decimal mark."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from .._graph.titles import names_a_direction, title_role
from .sheet import Row, Sheet

NUMBER = re.compile(r"[-+−]?[.,]*+\d[\d.,]*+([eE][-+]?\d++)?")
DEEPEST_HEADER = 30
_THOUSANDS = {".": r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", ",": r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?"}


def given_header(sheet: Sheet) -> Row | None:
    """The row with the titles that `--columns` names, or else the first if there is a `--header`."""
    options, rows = sheet.options, sheet.sample
    titles = {text for c in options.columns or () if not (text := str(c).strip().casefold()).isdecimal()}
    named = (row for row in [*rows, *_last_comment(sheet)] if titles <= set(map(str.casefold, row.cells)))
    first = next((row for row in rows if len(row.filled) > 1), rows[0]) if options.header else None
    return next(named, first) if titles and options.header is not False else first


def edge_header(sheet: Sheet) -> Row | None:
    """The row whose titles name a child or a parent. Failing that, the one that the user named.

    `child` is also a noun, so a row whose titles come back as names further down is an edge, unless it is the
    first and only one of them does.
    """
    if sheet.options.header is False:
        return None
    if sheet.sample[0].line == 0:  # the keys of JSON's records
        return sheet.sample[0]
    wide = [row for row in sheet.sample if len(row.filled) > 1]
    for index, row in enumerate(wide[:DEEPEST_HEADER]):
        below = {cell for other in wide[index + 1 :] if other.cells != row.cells for cell in other.filled}
        ends = {cell: role for cell in row.filled if (role := title_role(cell)) in ("child", "parent")}
        both, recurring = len(set(ends.values())) == 2, len(below.intersection(ends))
        with_node = "parent" in ends.values() and "node" in map(title_role, row.filled)
        is_plain = index == 0 and both and min(map(len, ends)) > 1
        if (both or with_node) and recurring <= is_plain:
            return row
        if is_plain and not sheet.options.header:
            raise ValueError(f"line {row.line} may be titles, or an edge; give --header or --no-header")
        if not below.isdisjoint(row.filled):
            break
        if index == 0 and below and any(map(names_a_direction, ends)):
            return row
    for row in _last_comment(sheet):
        roles = set(map(title_role, row.filled))
        if "parent" in roles and roles & {"child", "node"} and None not in roles:
            return row
    return given_header(sheet)


def _last_comment(sheet: Sheet) -> list[Row]:
    """The comment just above the rows, without its mark. `numpy.savetxt` writes the titles there."""
    first, mark = sheet.sample[0].line, sheet.options.comment_mark
    above = [row for row in sheet.comments.values() if row.line < first][-1:]
    rows = [Row(line, [cells[0].removeprefix(mark).strip(), *cells[1:]]) for line, cells in above]
    return [Row(row.line, row.filled) if sheet.delimiter == " " else row for row in rows]


def column_positions(choice: Sequence[str | int], titles: Sequence[str]) -> list[int]:
    folded = [title.casefold() for title in titles]
    positions = []
    for column in (str(column).strip() for column in choice):
        if column.casefold() in folded:
            positions.append(folded.index(column.casefold()))
        elif column.isdecimal() and 0 < int(column) < 100_000:
            positions.append(int(column) - 1)
        else:
            known = f"one of {list(titles)} or " if titles else ""
            raise ValueError(f"there is no column {column!r}; give {known}a number from 1")
    if len(set(positions)) < len(positions):
        raise ValueError(f"columns names one column twice: {list(choice)}")
    return positions


def guess_decimal(weights: Iterable[str]) -> str | None:
    """The decimal mark, if some weight leaves no doubt of it."""
    marks = ((weight, mark, other) for weight in weights for mark, other in (".,", ",.") if mark in weight)
    return next((mark for weight, mark, other in marks if not re.fullmatch(_THOUSANDS[other], weight)), None)


def parse_weight(text: str, decimal: str | None, line: int, hint: str = "") -> float:
    number = text.replace("−", "-")
    if decimal is None and re.fullmatch(r"[1-9]\d{0,2},\d{3}", number):
        raise ValueError(f"line {line}: the weight {text!r} is ambiguous; give --decimal , or .")
    mark, grouping = (",", ".") if decimal == "," else (".", ",")
    if grouping in number and re.fullmatch(_THOUSANDS[mark], number):
        number = number.replace(grouping, "")
    with suppress(ValueError):
        if grouping not in number and "_" not in number:
            return float(number.replace(mark, "."))
    raise ValueError(f"line {line}: the weight {text[:40]!r} is not a number{hint}")
