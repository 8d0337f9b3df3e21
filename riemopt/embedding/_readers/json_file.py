"""JSON and JSON Lines: a nested tree, a list of records or pairs, or a mapping between nodes."""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from .._graph.collector import EdgeCollector
from .._graph.titles import is_id_title, is_label_title, title_role, title_words
from . import ontologies
from .sheet import Row, Sheet
from .source import Source, parsing
from .table import SEVERAL, EdgeTable
from .tree import TOP, TitledTree

# The standard parser recurses, and gives up at about 500 levels of a tree.
DEEPEST = 200


class _Number(str):
    """A number as it was written, since it may be a name."""


def read(source: Source, collector: EdgeCollector) -> str:
    numbers: dict[str, Any] = dict.fromkeys(["parse_int", "parse_float", "parse_constant"], _Number)
    decoder = json.JSONDecoder(object_pairs_hook=_object, **numbers)
    values, position, filled, text = [], 0, re.compile(r"\S"), source.text
    with parsing("JSON"):
        while start := filled.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    top = _unwrap(values[0]) if len(values) == 1 else values
    collector.both_ways = any(isinstance(v, dict) and v.get("directed") is False for v in values[:1])
    if isinstance(top, dict) and isinstance(top.get("graphs"), list):
        return ontologies.read_obo_graphs(top["graphs"], source, collector)
    if isinstance(top, dict) and (not _is_node(top) or sum(_cell(v) in top for v in top.values()) > 1):
        return f"JSON, {_read_mapping(top, source, collector)}"
    # Beside a parent's name, only a member that is titled so holds the children.
    keys = {key for item in _as_list(top) for key in _branches(item)}
    is_nested = "child" in map(title_role, keys) or (keys and not _name_parents(_as_list(top)))
    return f"JSON, {(_read_nested if is_nested else _read_records)(_as_list(top), source, collector)}"


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that comes again with another value keeps both."""
    merged: dict[str, Any] = {}
    for key, value in members:
        if (known := merged.setdefault(key, value)) is not value and known != value:
            merged[key] = _as_list(known) + _as_list(value)
    return merged


def _as_list(value: Any) -> list[Any]:
    """The items of a member that may hold one, several or none."""
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def _cell(value: Any) -> str:
    return SEVERAL.join(item.strip() for item in _as_list(value) if isinstance(item, str) and item.strip())


def _name_parents(items: list[Any]) -> bool:
    records = (item for item in items if isinstance(item, dict))
    return any(title_role(key) == "parent" and _cell(record[key]) for record in records for key in record)


def _own(node: dict[str, Any], has_title: Callable[[str], bool]) -> str:
    """Of `atlas_id`, `parent_id` and `id`, the one with the fewest words is the node's own."""
    keys = (k for k, v in node.items() if isinstance(v, str) and has_title(k) and title_role(k) != "parent")
    return next((node[key].strip() for key in sorted(keys, key=lambda key: len(title_words(key)))), "")


def _is_node(value: Any, key: str | None = None) -> bool:
    """Whether an object has `key` or describes one node or edge, and is no mapping whose keys are nodes."""
    node = value if isinstance(value, dict) else {}
    return bool(key in node or _own(node, is_label_title) or _own(node, is_id_title) or _name_parents([node]))


def _branches(node: Any) -> dict[str, list[Any]]:
    """The members that hold a list of nodes."""
    lists = {key: v for key, v in node.items() if isinstance(v, list)} if isinstance(node, dict) else {}
    return {key: v for key, v in lists.items() if title_role(key) != "parent" and any(map(_is_node, v))}


def _unwrap(value: Any) -> Any:
    """The records inside a node-link graph or `{"items": [...]}`, under their ids, or saved as columns."""
    if not isinstance(value, dict) or "graphs" in value:
        return value
    if isinstance(links := value.get("links", value.get("edges")), list) and _name_parents(links):
        return links
    columns = [[*v.values()] if isinstance(v, dict) else v if type(v) is list else [] for v in value.values()]
    if "parent" in map(title_role, value) and len({*map(len, columns)}) == 1 < len(value) <= len(columns[0]):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    if value and all(_is_node(item, "children") for item in value.values()):
        return [{"id": key} | item for key, item in value.items()] if len(value) > 1 else [*value.values()]
    branches = _branches(value)
    if len(branches) != 1 or (_is_node(value) and "child" in map(title_role, branches)):
        return value
    return next((items for items in branches.values() if not _is_node(value) or _name_parents(items)), value)


def _read_records(items: list[Any], source: Source, collector: EdgeCollector) -> str:
    """As a table whose titles are the keys, and whose lines are the records."""
    keys = list(dict.fromkeys(key for item in items if isinstance(item, dict) for key in item))
    if not all(isinstance(item, dict if keys else list) for item in items):
        raise ValueError("the records must be all objects, or all lists of a child, a parent and any weight")
    # A record that lists both its parents and its children says everything twice.
    if {"parent", "node"} <= set(map(title_role, keys)):
        lists = {key for item in items for key in item if isinstance(item[key], list)}
        keys = [key for key in keys if key not in lists or title_role(key) != "child"]
    rows = [Row(n, [*map(_cell, map(item.get, keys) if keys else item)]) for n, item in enumerate(items, 1)]
    source.options.header, source.options.decimal = bool(keys), "."
    try:
        table = EdgeTable(Sheet(source, kind="records", grid=[Row(0, keys), *rows]), collector)
        if keys and table.positional:
            raise ValueError(f"cannot tell the child and parent among {keys[:30]}; choose with --columns")
        return table.read()
    except ValueError as error:
        raise ValueError(re.sub("^line", "record", str(error))) from None


def _read_nested(roots: list[Any], source: Source, collector: EdgeCollector) -> str:
    counts, stack = Counter[str](), list(roots)
    while stack:
        for key, children in _branches(stack.pop()).items():
            counts[key] += len(children)
            stack += children
    keys, kept = source.relations(counts, "children")
    tree, pending = TitledTree(DEEPEST), [(root, TOP) for root in reversed(roots)]
    while pending:
        item, parent = pending.pop()
        members = item if isinstance(item, dict) else {"name": item}
        title, code = _own(members, is_label_title), _own(members, is_id_title)
        node = tree.descend([title], parent) if title and not code else tree.add(parent, title)
        tree.ids |= {node: code} if code else {}
        children = [child for key in members if key in keys for child in _as_list(members[key])]
        pending += [(child, node) for child in reversed(children)]
    return f"a nested tree; {kept}; {tree.collect(collector)}"


def _read_mapping(mapping: dict[str, Any], source: Source, collector: EdgeCollector) -> str:
    pairs = [(key, item) for key, value in mapping.items() for item in _as_list(value)]
    if all(isinstance(item, str) for _, item in pairs):
        # Of the two ways to read it, only that with more children than parents can be a hierarchy.
        downward = (len({item for _, item in pairs}) > len({key for key, _ in pairs})) ^ source.is_reversed()
        for key, item in (pair for pair in pairs if pair[1]):
            collector.add(*((str(item), key) if downward else (key, str(item))))
        return f"a mapping from each {'parent to its children' if downward else 'child to its parents'}"
    tree, objects = TitledTree(DEEPEST), []
    pending: list[tuple[Any, int]] = [(mapping, TOP)]
    while pending:
        value, parent = pending.pop()
        if _is_node(value, "children"):
            raise ValueError(f"cannot tell whether the keys {list(value)[:5]} are nodes, or describe one")
        if isinstance(value, dict):
            objects += [value] * bool(value)
            nodes = [(below, tree.descend([key], parent)) for key, below in value.items()]
            pending += [pair for pair in nodes if not isinstance(pair[0], _Number)]  # a number is a size
        elif isinstance(value, list):
            pending += [(item, parent) for item in reversed(value)]
        elif isinstance(value, str) and value:
            tree.descend([str(value)], parent)
    for key, uses in Counter(key for keys in objects for key in keys).most_common(1):
        if uses > 3 and 3 * uses > len(objects):
            collector.doubts.append(f"{key[:40]!r} comes in {uses:,} places, so it may only describe nodes")
    return f"nested objects whose keys are nodes; {tree.collect(collector)}"
