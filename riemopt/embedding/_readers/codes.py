"""Codes that begin with their parent's code, and rows that list a parent and then its children."""

import re
from collections.abc import Collection

from .._graph.collector import EdgeCollector
from .._graph.titles import is_label_title, title_words
from .cells import column_positions, given_header
from .sheet import Sheet

_LONGEST_CODE = 200
_DOTTED = re.compile(r"\w+\.\d+\.\d")


def are_dotted(sheet: Sheet) -> bool:
    """Whether a column holds different codes such as `1.2.3`, and the parent of each. Whole numbers from 1
    begin with one another too, so codes with no dots are read only on request."""
    for column in {i for row in sheet.sample for i, cell in enumerate(row.cells) if _DOTTED.match(cell)}:
        cells = [row.cell(column).removesuffix(".") for row in sheet.rows()]
        codes = {*cells, ""}
        if len(codes) > len(cells) and all(code.rpartition(".")[0] in codes for code in cells[1:]):
            return True
    return False


def read(sheet: Sheet, collector: EdgeCollector) -> str:
    options, header, separator = sheet.options, given_header(sheet), sheet.options.separator
    rows, titles = list(sheet.rows(header, collector.dropped)), (header or sheet.sample[0]).cells
    columns = column_positions(options.columns or (), titles)
    if not columns:
        cells = [{row.cell(i).removesuffix(".") for row in rows} for i in range(min(len(titles), 100))]
        found = [i for i, codes in enumerate(cells) if 3 * len(_parents(codes, separator or "")) > len(rows)]
        columns = [i for i in found if "code" in title_words(titles[i])] or found
        if len(columns) != 1:
            raise ValueError("no one column has codes that begin with others; give --columns CODE,TITLE")
        others = [i for i, title in enumerate(titles) if title and i != columns[0]]
        is_untitled = len(others) == 1 or re.search(r"\d", titles[columns[0]])
        columns += others if is_untitled else [i for i in others if is_label_title(titles[i])]
    labels = {row.cell(columns[0]).removesuffix("."): row.cell([*columns, None][1]) for row in rows}
    parents = _parents(labels, separator or "")
    for mark in ".-/_:" if separator is None else "":
        marked = _parents(labels, mark) if any(mark in code for code in labels) else {}
        if marked and (code := next((code for code in labels if marked.get(code) != parents.get(code)), "")):
            where = f"lies under {parents.get(code)!r} with --separator ''"
            raise ValueError(f"{code!r} {where}, not with --separator {mark}")
    for code, parent in parents.items():
        collector.add(code, parent)
    collector.titles.update((code, title) for code, title in labels.items() if title)
    collector.dropped["lone node"] += len(labels) - len(collector.index)
    return f"codes, {sheet.describe(header)}; each code in column {columns[0] + 1} lies under its prefix"


def _parents(codes: Collection[str], separator: str) -> dict[str, str]:
    """For each code, the longest other that begins it and that `separator` follows, or else its range."""
    halves = ((code, code.split("-")) for code in codes if "-" in code and separator != "-")
    spans = {code: s for code, s in halves if len(s) == 2 <= len(s[0]) == len(s[1]) and s[0] <= s[1]}
    parents, ranges = {}, list[str]()
    # Of those that begin together, such as `A00-B99`, `A00-A09` and `A00`, the widest comes first.
    widest = sorted(codes, key=lambda code: spans.get(code, [""])[-1], reverse=True)
    for code in sorted(widest, key=lambda code: spans.get(code, [code])[0]) if spans else codes:
        while ranges and spans.get(code, [code])[-1] > spans[ranges[-1]][1] + "\uffff":
            ranges.pop()
        ends = range(len(code) - 1, 0, -1) if len(code) <= _LONGEST_CODE and code not in spans else ()
        prefixes = (code[:end] for end in ends if code[:end] in codes and code.startswith(separator, end))
        if parent := next(prefixes, ranges[-1] if ranges and re.search(r"^.?\d", code) else ""):
            parents[code] = parent
        ranges += [code] * (code in spans)
    return parents


def read_adjacency(sheet: Sheet, collector: EdgeCollector) -> str:
    header, turned = given_header(sheet), sheet.source.is_reversed()
    for row in sheet.rows(header, collector.dropped):
        if not row.cells[0]:
            raise ValueError(f"line {row.line} has no node in its first column")
        for other in row.filled[1:]:
            collector.add(*((row.cells[0], other) if turned else (other, row.cells[0])))
    collector.direction_stated = sheet.options.columns is not None
    return f"adjacency, {sheet.describe(header)}; a node and then its {'parents' if turned else 'children'}"
