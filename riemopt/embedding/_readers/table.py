"""Tables with a row for each edge, which may name its relation, or for each node with its parent."""

import re
import sys
from collections import Counter
from dataclasses import astuple, replace
from functools import partial
from itertools import dropwhile, islice, product
from operator import itemgetter

from .._graph.collector import EdgeCollector
from .._graph.shape import NO_NODE
from .._graph.titles import Columns, holds_relations, is_id_title, is_label_title, named_columns, title_role
from .._messages import counted
from .cells import NUMBER, column_positions, edge_header, guess_decimal, parse_weight
from .sheet import Row, Sheet

SEVERAL = "\0"  # joins the items of a list of JSON's in one cell
_HINT = "; put quotes around a name that holds the delimiter, or give --columns, with --header for titles"
_RELATION = re.compile(r"(?i)^[_/]|^-+>$|^is[ _-]?an?$|[ _-]of$|(?-i:Of$)|nym$|subclass|broader|^has[ _-]")


class EdgeTable:
    """The columns are those that the user or the header names, or else the first. Triples give `relation`."""

    def __init__(self, sheet: Sheet, collector: EdgeCollector, relation: int | None = None) -> None:
        self.sheet, self.collector, options = sheet, collector, sheet.options
        self.top = edge_header(sheet) or self._above_the_edges()
        self.titles, self.header = self.top.cells, self.top if self.top.cells else None
        self._rows = partial(sheet.rows, self.top)
        if not (rows := [row for row in sheet.sample if row.line > self.top.line]):
            raise ValueError("there are no edges below the header")
        if options.columns is not None and len(options.columns) not in (2, 3):
            raise ValueError(f"columns must be child, parent and optionally weight, got {[*options.columns]}")
        chosen = column_positions(options.columns or (), self.titles)
        columns = Columns(chosen[0], chosen[1], min(chosen[2:], default=None)) if chosen else None
        if relation is not None:
            child, parent = chosen[:2] or (0, 3 - relation)
            relation = min({0, 1, 2} - {child, parent})
            columns = Columns(child, parent, relation=relation, direction_stated=bool(chosen))
        columns = columns or named_columns(self.titles, (r.cells for r in self._rows()), collector.lengths)
        self.positional, columns = columns is None, columns or _positional_columns(rows)
        # In a table of nodes, one column lists them all, and the other refers to that.
        ends = {i: title_role(self.top.cell(i)) for i in (columns.child, columns.parent)}
        own = [i for i, role in ends.items() if role not in ("child", "parent")]
        self.own = own[0] if len(own) == 1 else None
        self.columns = self._with_extras(columns)
        self.decimal = options.decimal or guess_decimal(row.cell(columns.weight) for row in rows)
        # pandas writes a column of whole numbers that has a blank as `7.0`.
        pairs = (f"{row.cell(columns.child)},{row.cell(columns.parent)}" for row in self._rows())
        self.floats = self.header and all(re.fullmatch(r"\d+(\.0+)?,(\d+\.0+)?", pair) for pair in pairs)
        cells = () if self.own is None else (row.cell(self.own) for row in self._rows())
        self.listed = {cell.partition(".")[0] if self.floats else cell for cell in cells}

    def read(self) -> str:
        collector, columns, width = self.collector, self.columns, self._width()
        collector.direction_stated = columns.direction_stated
        relations, kept = self._relations()
        unjoined, weighted, unweighted = dict[str, Row](), 0, 0
        places = [-1 if i is None else i for i in astuple(columns)[:5]]
        pick, blanks, missing = itemgetter(*places), [""] * (max(places) + 1), self.sheet.options.missing
        for row in self._rows(collector.dropped):
            child, parent, text, title, relation = pick(row.cells + blanks)
            if relations and relation not in relations and parent:
                continue
            if not (child and parent) or len(row.cells) > width or "\n" in child or "\n" in parent:
                self._check(row, child, parent, width)
            if self.floats:
                child, parent = child.partition(".")[0], parent.partition(".")[0]
            children, parents = self._referred(child), [] if parent == missing else self._referred(parent)
            if title:
                collector.entitle(parent if self.own == columns.parent else child, title)
            if not (children and parents):
                unjoined.setdefault((children or parents or [child])[0], row)
                continue
            weighted, unweighted = weighted + bool(text), unweighted + (not text)
            weight = parse_weight(text, self.decimal, row.line, _HINT * self.positional) if text else 1
            for child, parent in product(children, parents):
                collector.add(child, parent, weight, text and f"line {row.line}")
        self._account_for(unjoined)
        is_weight = self.sheet.options.columns or "weight" in self.top.cell(columns.weight).lower()
        if collector.dropped["zero-weight edge"] and not is_weight:
            collector.doubts.append("zeros drop edges, if they are weights; say so or not with --columns")
        if weighted and unweighted:
            collector.notes.append(f"gave weight 1 to {counted(unweighted, 'row')} with none")
        return "; ".join(filter(None, [self._describe(bool(weighted)), kept]))

    def _above_the_edges(self) -> Row:
        """With no known titles, the last row that cannot be an edge: a heading, titles or counts."""
        first, *rest = self.sheet.sample
        if self.sheet.options.header is not None or not rest:
            return Row(0, [])
        if self._gives_counts(first):
            self.collector.notes.append(f"line {first.line} gives the numbers of nodes and edges")
            return Row(first.line, [])
        first, *rest = list(dropwhile(lambda row: len(row.filled) < 2, self.sheet.sample)) or [first]
        words = first.cell(2) and not any(map(NUMBER.fullmatch, first.cells))
        is_apart = {cell for row in rest for cell in row.filled}.isdisjoint(first.filled)
        if words and is_apart and len(rest) > 1 and all(NUMBER.fullmatch(row.cell(2)) for row in rest):
            return first
        # Lone cells above a blank line are a heading.
        above = [row.line for row in self.sheet.sample if row.line < first.line]
        return Row(above[-1] if above and above[-1] < first.line - 1 else 0, [])

    def _gives_counts(self, first: Row) -> bool:
        counts, below = re.fullmatch(r"(\d{1,11})\s+(\d{1,11})", " ".join(first.filled)), Row(first.line, [])
        nodes, edges = map(int, counts.groups() if counts else (0, 0))
        if not edges or edges != sum(1 for _ in islice(self.sheet.rows(below), edges + 1)):
            return False
        names = {name for row in self.sheet.rows(below) for name in row.filled[:2]}
        if len(names) == nodes and not names.isdisjoint(first.filled):
            hint = f"give --no-header or --skip-rows {first.line}"
            raise ValueError(f"line {first.line} may be an edge, or the numbers of nodes and edges; {hint}")
        return len(names) == nodes or (len(first.filled) == 1 and len(names) < nodes)

    def _with_extras(self, columns: Columns) -> Columns:
        """Add the columns of titles and of relations."""
        used = (columns.child, columns.parent, columns.weight)
        spare = {i: title for i, title in enumerate(self.titles) if i not in used}
        labels = [i for i in spare if is_label_title(spare[i])]
        if self.own is None:  # beside `child` and `parent`, a `label` is as likely to be the edge's
            labels = [i for i in labels if title_role(spare[i]) == title_role(self.top.cell(columns.child))]
        asked = bool(self.sheet.options.relation)
        rows = self._rows if asked or not (columns.direction_stated or self.collector.lengths) else list
        edges = ((map(row.cell, (*used[:2], i)) for row in rows()) for i in spare)
        kinds = (i for i, cells in zip(spare, edges, strict=True) if holds_relations(spare[i], cells, asked))
        return replace(columns, label=min(labels, default=None), relation=next(kinds, columns.relation))

    def _width(self) -> int:
        """How many cells a row may fill. More mean that a name held the delimiter, and others shifted."""
        columns = self.columns
        last = max(columns.child, columns.parent, columns.weight or 0, columns.relation or 0)
        if self.header is None:
            return last + 1 if self.sheet.options.columns is None else sys.maxsize
        if is_id_title(self.top.cell(columns.child)) and last == 1 + (columns.weight is not None):
            return sys.maxsize  # ids hold no delimiters, so whatever follows them cannot move them
        return max(i for i, title in enumerate(self.titles) if title or self.sheet.delimiter == "\t") + 1

    def _relations(self) -> tuple[set[str], str]:
        columns, options = self.columns, self.sheet.options
        if columns.relation is None and options.relation:
            raise ValueError("no column is titled as the relation; with three, give --format triples")
        if columns.relation is None:
            return set(), ""
        counts = Counter(row.cell(columns.relation) for row in self._rows() if row.cell(columns.parent))
        # Where the user or the title calls a column the parent, every relation leads to one.
        is_plain = options.columns is not None or "parent" in self.top.cell(columns.parent).lower()
        if is_plain and not options.relation:
            return set(), f"kept all {len(counts):,} relations (see --relation)" * (len(counts) > 1)
        return self.sheet.source.relations(counts)

    def _check(self, row: Row, child: str, parent: str, width: int) -> None:
        if len(row.cells) <= max(self.columns.child, self.columns.parent) and not row.cell(self.own):
            raise _too_short(row)
        if any(row.cells[width:]):
            raise ValueError(f"line {row.line} has too many columns ({len(row.filled)}){_HINT}")
        if not (parent if self.own == self.columns.parent else child):
            raise ValueError(f"line {row.line} has no {'id' if self.own == self.columns.parent else 'child'}")
        if "\n" in child + parent and not self.sheet.grid:
            raise ValueError(f"line {row.line} has a quoted name that runs on to the next line")

    def _referred(self, cell: str) -> list[str]:
        """The nodes in a cell. Where the table lists its nodes, it shows which cells hold none or several."""
        if self.own is None or cell in self.listed or SEVERAL in cell or not cell:
            return cell.split(SEVERAL) if cell else []
        parts = [part.strip() for part in re.split("[,;|]", cell) if part.strip()]
        has = any if is_id_title(self.top.cell(self.own)) else all  # an id holds no such marks
        return [] if NO_NODE.fullmatch(cell) else parts if has(p in self.listed for p in parts) else [cell]

    def _account_for(self, unjoined: dict[str, Row]) -> None:
        """A row with no parent is a root's. In a list of edges, one with no children either is a mistake."""
        collector = self.collector
        for name, row in unjoined.items():
            is_lone = name not in collector.index
            if is_lone and len(row.cells) <= self.columns.parent:
                raise _too_short(row)
            if is_lone and self.own is None:
                raise ValueError(f"line {row.line} has no parent for {name!r}")
            collector.dropped["lone node" if is_lone else "edgeless row"] += 1
        if unlisted := self.own == self.columns.child and unjoined and collector.index.keys() - self.listed:
            remark = f"no row has the id of {counted(len(unlisted), 'node')}, such as {min(unlisted)[:40]!r}"
            (collector.doubts if 4 * len(unlisted) > len(self.listed) else collector.notes).append(remark)
        if collector.dropped["title row"] and self.top.cell(self.columns.parent) in collector.index:
            collector.doubts.append("a row that was dropped as titles may be an edge; see --no-header")
        may_be_titles = self.header is None and self.sheet.options.header is None
        if may_be_titles and self.sheet.delimiter != " ":
            collector.doubt_numbered_titles()
        collector.doubt_lone_ends(first=may_be_titles, last=self.own is None or bool(unlisted))

    def _describe(self, weighted: bool) -> str:
        used = ["child", "parent", *["weight"] * weighted, "label", "relation"]
        roles = {i: role for role in used if (i := getattr(self.columns, role)) is not None}
        titles = {i: f" ({title!r})" for i, title in enumerate(self.titles) if title}
        parts = [f"{role} in column {i + 1}{titles.get(i, '')}" for i, role in roles.items()]
        parts += [f"ignored column {i + 1}{title}" for i, title in titles.items() if i not in roles]
        return f"{self.sheet.describe(self.header)}; {', '.join(parts)}"


def _too_short(row: Row) -> ValueError:
    cause = f"line {row.line} has only {counted(len(row.cells), 'column')} ({row.cells[0][:40]!r})"
    return ValueError(f"{cause}, too few for an edge; give --delimiter, or --skip-rows for a title")


def _positional_columns(rows: list[Row]) -> Columns:
    """Child, parent and weight in that order, passing over columns that are empty throughout."""
    if len(used := sorted({i for row in rows for i, cell in enumerate(row.cells) if cell})) < 2:
        raise _too_short(Row(rows[0].line, rows[0].filled))
    if all(len(row.filled) > 3 for row in rows):
        hint = "say which are the child and the parent, as in --columns 1,2, or give --format"
        raise ValueError(f"line {rows[0].line} has {len(rows[0].filled)} columns; {hint}")
    return Columns(used[0], used[1], used[2] if len(used) > 2 else used[1] + 1, direction_stated=False)


def read_triples(sheet: Sheet, collector: EdgeCollector) -> str:
    return "triples, " + EdgeTable(sheet, collector, relation_column(sheet) or 1).read()


def relation_column(sheet: Sheet) -> int | None:
    """The second or third column, if it has a few words that are no nodes, and the other two share nodes."""
    if 2 * sum(len(row.filled) == 3 for row in sheet.sample) < len(sheet.sample):
        return None
    for position in (1, 2):
        few = {row.cell(position) for row in sheet.sample} - {""}
        if any(map(NUMBER.fullmatch, few)) or len(few) > max(len(sheet.sample) / 2, 3):
            continue
        rows = [row for row in sheet.rows() if len(row.filled) > 2]
        children, words, parents = ({row.cell(i) for row in rows} for i in (0, position, 3 - position))
        named = all(map(_RELATION.search, words)) and not all(map(NUMBER.fullmatch, parents))
        if words.isdisjoint(children | parents) and (named or children & parents):
            return position
    return None
