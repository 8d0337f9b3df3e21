"""The ways in which a file can be read, the one check of each result, and the choice among them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import islice, permutations
from typing import Any

from .._graph.collector import EdgeCollector
from .._graph.edges import Edges
from .._graph.shape import review
from .._graph.titles import title_role
from . import codes, levels, paths, table
from .cells import edge_header
from .sheet import Sheet

_IMPLIED = {"codes": {"separator": "."}}  # only dotted codes are inferred
_HEEDED_BY_ALL = "delimiter header columns skip_rows comment quotes sheet"
# The reader of each layout of rows, and the other options that it heeds.
LAYOUTS: dict[str, tuple[Callable[[Sheet, EdgeCollector], str], str]] = {
    "table": (lambda sheet, edges: table.EdgeTable(sheet, edges).read(), "decimal relation missing"),
    "triples": (table.read_triples, "relation"),
    "levels": (levels.read, "missing"),
    "paths": (lambda sheet, edges: paths.Paths(sheet, "paths").read(edges), "separator missing"),
    "lineages": (lambda sheet, edges: paths.Paths(sheet, "lineages").read(edges), "separator missing"),
    "codes": (codes.read, "separator"),
    "adjacency": (codes.read_adjacency, ""),
}


class Reading:
    """A file as some `flags` would read it: an `error`, or `edges` and any `fault` that the check finds."""

    def __init__(self, read: Callable[[EdgeCollector], str], lengths: bool, flags: str = "") -> None:
        self.flags, self.error, collector = flags, "", EdgeCollector(lengths)
        try:
            collector.notes.insert(0, read(collector))
            collected = collector.finish()
        except ValueError as error:
            self.error = str(error)
            return
        self.upside_down, self.fault = review(collected, collector, from_cells=bool(flags))
        self.edges, self.direction_stated = Edges(collected), collector.direction_stated

    def upright(self) -> Edges:
        return self.edges._turned() if self.upside_down else self.edges

    def preview(self) -> str:
        return ", ".join(f"{edge[0][:40]!r} under {edge[1][:40]!r}" for edge in islice(self.upright(), 3))


def choose(readings: list[Reading], check: bool, others: Iterable[Reading] = ()) -> Reading:
    """The only reading that gives a hierarchy. Without `check`, any graph will do if none does."""
    readable = [reading for reading in readings if not reading.error]
    fitting = [reading for reading in readable if not reading.fault] or ([] if check else readable)
    if any(set(other.edges) != set(fitting[0].edges) for other in fitting[1:]):
        raise ValueError(f"it can be read in {len(fitting)} ways; give the flags of one:{_shown(fitting)}")
    if fitting:
        return fitting[0]
    first, offered = readings[0], ""
    others = () if re.match(r"line \d{4}", first.error) else others  # a thousand rows have borne it out
    with suppress(ValueError):
        offered = _shown(r for r in others if not (r.error or r.fault or len(r.edges) < 3))
    cause = first.error or (
        f"this does not read as a hierarchy: {first.fault}\nIt was read as {first.edges.notes[0]}.\n"
        f"That gives {first.preview()}. If it is wrong, give --format or --columns; if it is right, "
        "--no-check (check=False in Python) or --undirected."
    )
    raise ValueError(cause + f"\nThese flags would give a hierarchy:{offered}" * bool(offered))


def _shown(readings: Iterable[Reading]) -> str:
    return "".join(f"\n  {reading.flags}: {reading.preview()}" for reading in readings)


def readings_of(sheets: list[Sheet], format: str | None, lengths: bool) -> list[Reading]:
    """The layout that a flag or a header names, or else all that fit. The likeliest meant comes first."""
    titled, inferred, plain = (list[Reading]() for _ in range(3))
    for sheet in sheets:
        given = {"delimiter": sheet.delimiter_name} if len(sheets) > 1 else {}
        title, flag, fitting = None, None, []
        with suppress(ValueError):  # the text is no CSV under this delimiter, as reading it will say
            title = _titled(sheet)
            flag = _flagged(sheet, title)
            fitting = [] if format or flag or title else _fitting(sheet)
        inferred += [_reading(sheet, name, lengths, **given, **_IMPLIED.get(name, {})) for name in fitting]
        reading = _reading(sheet, format or flag or title or "table", lengths, **given)
        (titled if title else plain).append(reading)
    return titled or inferred + plain


def offers(sheets: list[Sheet]) -> Iterator[Reading]:
    """Readings that no evidence supports, but that a refusal may offer."""
    for sheet in sheets:
        first, *rest = (set(row.filled) for row in sheet.sample)
        header = {"header": True} if len(first) > 1 and all(map(first.isdisjoint, rest)) else {}
        is_ragged = sheet.delimiter == " " and len({len(row.cells) for row in sheet.sample}) > 1
        if not is_ragged and (links := _linked_columns(sheet)):  # there, the names may hold spaces
            yield _reading(sheet, "table", columns=f"{links[0] + 1},{links[1] + 1}", **header)
        if not edge_header(sheet):
            yield from (_reading(sheet, name) for name in ("codes", "paths", "lineages"))
            yield _reading(sheet, "paths", separator="/")
        if not edge_header(sheet) and any(len(row.cells) > 2 for row in sheet.sample):
            later = [cell for row in sheet.sample for cell in row.filled[1:]]
            is_tree = len(set(later)) == len(later) and all(row.cells[0] for row in sheet.sample)
            yield _reading(sheet, "adjacency" if is_tree else "levels", **header)


def _reading(sheet: Sheet, layout: str, lengths: bool = False, **options: Any) -> Reading:
    def read(collector: EdgeCollector) -> str:
        reader, heeded = LAYOUTS[layout]
        sheet.options.require_only(f"{_HEEDED_BY_ALL} {heeded}", layout)
        how = reader(sheet, collector)
        sheet.refuse_doubtful_comments(collector.index)
        return how

    sheet = copy(sheet)
    sheet.options = replace(sheet.options, **options)
    flags = "".join(f" --{name}" + f" {value}" * (value is not True) for name, value in options.items())
    return Reading(read, lengths, f"--format {layout}{flags}")


def _titled(sheet: Sheet) -> str | None:
    header = edge_header(sheet)
    roles = set(map(title_role, header.cells)) if header else set()
    if "parent" not in roles and levels.level_header(sheet):
        return "levels"
    return "table" if roles & {"child", "parent"} else next(paths.fitting(sheet, titled=True), None)


def _flagged(sheet: Sheet, titled: str | None) -> str | None:
    options, has_paths = sheet.options, titled in ("paths", "lineages")
    if options.separator is not None and not has_paths:
        return "paths"
    if options.relation:
        return "table" if edge_header(sheet) else "triples"
    if options.columns is not None and not has_paths:
        return "levels" if len(options.columns) > 3 else "table"
    return "table" if options.decimal else None


def _fitting(sheet: Sheet) -> list[str]:
    trees = [*paths.fitting(sheet, titled=False), *["codes"] * codes.are_dotted(sheet)]
    trees = trees or ["levels"] * levels.fits(sheet)
    # Where one column refers to another, those may be the edges, whatever the other columns look like.
    is_linked = trees and sheet.delimiter != " " and _linked_columns(sheet)
    return ["triples"] * bool(table.relation_column(sheet)) + ([] if is_linked else trees)


def _linked_columns(sheet: Sheet) -> tuple[int, int] | None:
    """Two columns such that most names in the second are in the first too."""
    names = defaultdict(set)
    for row in sheet.rows():
        for i, cell in enumerate(row.cells[:50]):
            if cell and row.cells.count(cell) == 1:
                names[i].add(cell)
    shared = {(i, j): len(names[i] & names[j]) for i, j in permutations(names, 2)}
    links = [(i, j) for (i, j), count in shared.items() if 2 * count >= max(len(names[j]) - 1, 1)]
    return max(links, key=lambda link: (shared[link], len(names[link[0]])), default=None)
