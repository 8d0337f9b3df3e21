"""A path in each row: a node's own, as in `Plants > Trees > Oak`, or the lineage of what the row names."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from .._graph.collector import EdgeCollector
from .._graph.titles import is_id_title, title_words
from .cells import column_positions, given_header
from .levels import are_nested
from .sheet import Row, Sheet
from .tree import TOP, TitledTree

_SEPARATORS = {"paths": (" > ", " >> ", " » ", " › ", " -> ", " → ", ">"), "lineages": (";", "|")}
_TITLES = {"paths": "path breadcrumb category taxonomy", "lineages": "lineage taxon taxonomy classification"}
# An id, a dash or a colon, and the path: `5181 - Luggage > Bags`.
_NUMBERED = re.compile(r"(\S++)\s++[-:–]\s++(.*)")
_ID = re.compile(r"(?!.*\d[.,]\d+$)(?=.*\d)\S+")
_RANK = re.compile(r"[a-zA-Z]__")  # alone, `g__` is an unknown genus
_CONFIDENCE = re.compile(r"(?<=\S)\(\d{1,3}\)(?=;)")  # mothur's, as in `Bacteria(100);`


def fitting(sheet: Sheet, titled: bool) -> Iterator[str]:
    """Of `paths` and `lineages`, those that every row fits, under a title that says so or under none."""
    for layout in _SEPARATORS:
        with suppress(ValueError):
            if (paths := Paths(sheet, layout)).is_titled == titled and paths.fits():
                yield layout


class Paths:
    """Where a sheet has its paths. `columns` holds those in which half of the cells or more have steps."""

    def __init__(self, sheet: Sheet, layout: str) -> None:
        self.sheet, self.layout, options = _split(sheet), layout, sheet.options
        self.header, sample = given_header(self.sheet), self.sheet.sample
        self.chosen = column_positions(options.columns or (), self.header.cells if self.header else [])
        among = self.chosen[:1] or range(min(max(len(row.cells) for row in sample), 100))
        for self.separator in [options.separator] if options.separator else _SEPARATORS[layout]:
            counts = {i: sum(len(self._steps(row, i)) > 1 for row in sample) for i in among}
            self.columns = [i for i in counts if 2 * counts[i] >= max(len(sample) - 2, 1)]
            if self.columns:
                break
        top = self.header or next((row for row in sample if len(row.filled) > 1), sample[0])
        words = _TITLES[layout].split() if options.header is not False else []
        titled = [i for i in self.columns if "".join(title_words(top.cell(i))[-1:]) in words]
        titled = [i for i in titled if self.separator not in top.cell(i)]
        self.is_titled, self.columns = len(titled) == 1, titled or self.columns
        self.column = max(self.columns or counts, key=counts.__getitem__)
        self.header = self.header or (top if titled else None)

    def fits(self) -> bool:
        """Markup, prose and tags have such marks too. So with no title, only an id may be beside a path."""
        if len(self.columns) != 1:
            return False
        rows = list(self.sheet.rows(self.header))
        paths, width = [self._steps(row, self.column) for row in rows], max(len(row.filled) for row in rows)
        if self.is_titled or width > 2 or 2 * sum(len(path) > 1 for path in paths) + 1 < len(paths):
            return self.is_titled
        if self.layout == "lineages":
            return width == 2 and (all(_RANK.match(p[-1]) for p in paths if p[1:]) or are_nested(paths))
        is_markup = self.separator == ">" and any("<" in row.cell(self.column) for row in rows)
        is_one_to_one = len({tuple(row.cells) for row in rows}) == len(set(map(tuple, paths)))
        return not is_markup and (width == 1 or (is_one_to_one and self._id_column(rows[1:]) is not None))

    def read(self, collector: EdgeCollector) -> str:
        if len(self.columns) > 1:
            raise ValueError("several columns hold paths; choose one with --columns")
        rows, tree = list(self.sheet.rows(self.header, collector.dropped)), TitledTree()
        paths = [self._steps(row, self.column) for row in rows]
        deep = [row for row, path in zip(rows, paths, strict=True) if path[1:]]
        width = len(self.header.cells) if self.header else min((len(row.cells) for row in deep), default=1)
        # A root such as `Arts - Crafts` would give several rows one id.
        heads = [_NUMBERED.match(cell) for cell in {row.cell(self.column) for row in deep}]
        codes = {head[1] for head in heads if head}
        is_numbered = len(codes) == len(heads) and (len(codes) > 1 or all(map(_ID.fullmatch, codes)))
        id_column, roots = self._id_column(deep), {path[0] for path in paths if path[1:]}
        for row, path in zip(rows, paths, strict=True):
            if any(row.cells[width:]) and self.separator in "".join(row.cells):
                raise ValueError(f"line {row.line} has too many columns; quote a path with the delimiter")
            head, code = is_numbered and path and _NUMBERED.match(path[0]), row.cell(id_column)
            if not head and len(path) == 1 and path[0] not in roots and self.separator.strip() in path[0]:
                collector.doubts.append(f"line {row.line} is not split at {self.separator!r}, as others are")
            node = tree.descend([head[2], *path[1:]] if head else path)
            if self.layout == "paths":
                tree.give_id(node, head[1] if head else code)
            elif code and node != TOP and code != path[-1] and (path[1:] or path[0] in roots):
                tree.descend([code], node)
        where = f"{self.sheet.describe(self.header)}; column {self.column + 1} is split at {self.separator!r}"
        return f"{self.layout}, {where}; {tree.collect(collector)}"

    def _steps(self, row: Row, column: int) -> list[str]:
        cell, blanks = row.cell(column).replace("\xa0", " "), ("", self.sheet.options.missing)
        steps = map(str.strip, _CONFIDENCE.sub("", cell).split(self.separator))
        return [step for step in steps if step not in blanks and not _RANK.fullmatch(step)]

    def _id_column(self, rows: list[Row]) -> int | None:
        others = sorted({i for row in rows for i, cell in enumerate(row.cells) if cell} - {self.column})
        titled = [i for i in others if self.header and is_id_title(self.header.cell(i))]
        if self.chosen or (titled and self.layout == "paths"):
            return next(iter(self.chosen[1:] if self.chosen else titled), None)
        if self.layout == "lineages":  # each item has a row of its own
            items = titled + [0] * (0 in others)
            return next((i for i in items if len({row.cell(i) for row in rows}) == len(rows)), None)
        beside = [] if self.header else others if len(others) == 1 else [0] * (0 in others)
        return next((i for i in beside if all(_ID.fullmatch(row.cell(i)) for row in rows)), None)


def _split(sheet: Sheet) -> Sheet:
    """The sheet, or its whole lines if the delimiter is only punctuation, as in `Food, Drink > Tea`."""
    if sheet.options.delimiter or sheet.delimiter == "\t":
        return sheet
    whole = Sheet(sheet.source, start=sheet.start, kind="whole lines")
    if sheet.delimiter in (" ", sheet.options.separator):
        return whole
    rows = [row for row in sheet.sample if len(row.cells) > 1]
    top = ["", *islice(sheet.source.lines(), sheet.sample[-1].line)]
    is_prose = all(f"{sheet.delimiter} " in top[n] and '"' not in top[n][:1] + top[n][-1:] for n, _ in rows)
    ends = ({row.cells[end] for row in rows if _ID.fullmatch(row.cells[end])} for end in (0, -1))
    has_ids = any(len(ids) >= max(len(sheet.sample) - 1, 1) for ids in ends)
    return whole if 2 * len(rows) < len(sheet.sample) or (is_prose and not has_ids) else sheet
