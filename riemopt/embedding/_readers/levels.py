"""A table with a column for each level, and a row for each node or each leaf."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from .._graph.collector import EdgeCollector
from .._graph.shape import NO_NODE
from .._graph.titles import is_id_title, level_columns
from .cells import DEEPEST_HEADER, NUMBER, column_positions, given_header
from .sheet import Row, Sheet
from .tree import TOP, TitledTree


def fits(sheet: Sheet) -> bool:
    """Whether every row is a path from a root, though no titles say so."""
    if sheet.delimiter == " " or sum(len(row.filled) > 2 for row in sheet.sample) < 3:
        return False
    start = int(_has_ids(sheet.sample))
    rows = (row for row in sheet.rows(given_header(sheet)) if len(row.filled) > 1)
    return are_nested("\0".join(row.cells[start:]).rstrip("\0").split("\0") for row in rows)


def are_nested(paths: Iterable[list[str]]) -> bool:
    """Whether each title is a word with one place in the tree, and no level only describes the one above."""
    places: dict[str, tuple[int, str]] = {}
    for path in paths:
        for title, place in zip(path, enumerate(["", *path]), strict=False):
            if not title or NUMBER.fullmatch(title) or places.setdefault(title, place) != place:
                return False
    titles = Counter(depth for depth, _ in places.values())
    parents = Counter(depth for depth, _ in set(places.values()))
    return len(places) > 3 and not any(1 < titles[d - 1] == parents[d] == titles[d] for d in titles)


def read(sheet: Sheet, collector: EdgeCollector) -> str:
    tree, (header, levels, id_column) = TitledTree(), _layout(sheet)
    above, repeats, blank_start = list[int](), False, 0
    for row in sheet.rows(header, collector.dropped):
        if header and any(row.cells[len(header.cells) :]):
            raise ValueError(f"line {row.line} has too many columns; quote a title that holds the delimiter")
        cells = [row.cell(i) for i in levels] if levels else row.cells[id_column is not None :]
        if not any(known := ["" if cell == sheet.options.missing else cell for cell in cells]):
            continue
        # Leading blanks repeat the row above, as merged cells are saved.
        start = next(i for i, cell in enumerate(cells) if cell)
        nodes = [above[min(i, len(above) - 1)] if above else TOP for i in range(start)]
        for cell in known[start:]:
            nodes.append(tree.descend([cell] * bool(cell), nodes[-1] if nodes else TOP))
        repeats |= not start and above[:1] == nodes[:1]
        above, blank_start = nodes, blank_start or row.line * bool(start and above)
        tree.give_id(above[-1], row.cell(id_column))
    if repeats and blank_start:
        doubt = "may be unknown, or repeat the row above; other rows write their root out"
        collector.doubts.append(f"the blank levels that begin line {blank_start} {doubt}")
    which = f"columns {', '.join(str(i + 1) for i in levels)}" if levels else "the columns"
    naming = tree.collect(collector)
    collector.doubt_lone_ends(first=header is None and sheet.options.header is None, last=True)
    return f"levels, {sheet.describe(header)}; {which} go from the root down; {naming}"


def level_header(sheet: Sheet) -> Row | None:
    """The row whose titles are those of levels, such as `Tier 1` or `Kingdom`."""
    for row in [] if sheet.options.header is False else sheet.sample[:DEEPEST_HEADER]:
        if titles := {row.cells[i] for i in level_columns(row.cells)}:
            others = (other for other in sheet.sample if other.cells != row.cells)
            return row if all(titles.isdisjoint(other.cells) for other in others) else None
    return None


def _has_ids(rows: list[Row]) -> bool:
    codes = [row.cells[0] for row in rows]
    return len(codes) > 1 and 2 * sum(map(str.isdecimal, set(codes))) > len(codes)


def _layout(sheet: Sheet) -> tuple[Row | None, list[int], int | None]:
    """The header, the columns of the levels (none means all), and the column of ids."""
    options, rows = sheet.options, [row for row in sheet.sample if len(row.filled) > 1]
    header = level_header(sheet) or given_header(sheet)
    if header is None and options.header is None and len(rows) > 2:
        uses = Counter(cell for row in rows for cell in set(row.filled))
        is_widest = len(rows[0].filled) == max(len(row.filled) for row in rows)
        if is_widest and all(uses[cell] == 1 for cell in rows[0].filled):
            raise ValueError(f"line {rows[0].line} may be titles, or a branch; give --header or --no-header")
    titles = header.cells if header else []
    levels = level_columns(titles) if options.columns is None else column_positions(options.columns, titles)
    for i, j in pairwise(i for i in levels if options.columns is None and not re.search(r"\d", titles[i])):
        pairs = {(row.cell(i), row.cell(j)) for row in sheet.rows(header)}
        pairs = {p for p in pairs if all(c and c != options.missing and not NO_NODE.fullmatch(c) for c in p)}
        if len(pairs) == len(dict(pairs)) > len({lower for _, lower in pairs}):
            hint = "give --format levels, and --columns from the root down"
            raise ValueError(f"the level {titles[j]!r} seems to lie above {titles[i]!r}; {hint}")
    ids = [i for i, title in enumerate(titles) if is_id_title(title) and i not in levels]
    ids = ids or [0] * (not levels and _has_ids(rows))
    levels = levels or [i for i in range(len(titles)) if i not in ids]
    return header, levels, ids[0] if len(ids) == 1 else None
