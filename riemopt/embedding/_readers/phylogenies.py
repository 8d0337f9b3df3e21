"""Trees of life: Newick and NEXUS through DendroPy, phyloXML through Biopython, and NCBI's dumps."""

import re
import sys
from collections.abc import Callable
from typing import Any

from .._graph.collector import EdgeCollector
from .._messages import counted
from .cells import NUMBER
from .source import Source, library, parsing
from .tree import DEEPEST, TOP, TitledTree


def read_newick(source: Source, collector: EdgeCollector, format: str = "Newick") -> str:
    options = {"preserve_underscores": True, "extract_comment_metadata": False}
    if format == "Newick":  # without NEXUS's taxa, two tips may have one name
        options |= {"suppress_leaf_node_taxa": True, "terminating_semicolon_required": False}
    text, limit = source.text, sys.getrecursionlimit()
    # DendroPy calls itself once for each level, in Python alone, which takes none of the machine's stack.
    sys.setrecursionlimit(limit + DEEPEST)
    try:
        with parsing(format):
            trees = library("dendropy").TreeList.get(data=text, schema=format.lower(), **options)
    finally:
        sys.setrecursionlimit(limit)

    def parts(node: Any) -> tuple[str | None, float | None, list[Any]]:
        return node.taxon.label if node.taxon else node.label, node.edge.length, node.child_nodes()

    return format + _collect([tree.seed_node for tree in trees], parts, collector, supports=True)


def read_phyloxml(source: Source, collector: EdgeCollector) -> str:
    with parsing("phyloXML"):
        roots = [tree.root for tree in library("Bio.Phylo.PhyloXMLIO").parse(source.xml()) if tree.root]

    def parts(clade: Any) -> tuple[str | None, float | None, list[Any]]:
        taxa = [name for t in clade.taxonomies for name in (t.scientific_name, *t.common_names, t.code)]
        names = filter(None, [clade.name, *taxa, *(sequence.name for sequence in clade.sequences)])
        return next(names, None), clade.branch_length, clade.clades

    return "phyloXML" + _collect(roots, parts, collector, supports=False)


def _collect(roots: list[Any], parts: Callable[[Any], Any], collector: EdgeCollector, supports: bool) -> str:
    if len(roots) != 1:
        raise ValueError(f"there are {len(roots):,} trees, and one is needed; put each in a file of its own")
    tree, inner, pending = TitledTree(), [], [(roots[0], TOP)]
    while pending:
        clade, parent = pending.pop()
        name, length, children = parts(clade)
        node = tree.add(parent, (name or "").strip())
        if length is not None and parent != TOP:
            tree.lengths[node] = length
        inner += [node] if children else []
        pending += [(child, node) for child in reversed(children)]
    _drop_supports(tree, inner if supports else [], collector)
    if negative := sum(length < 0 for length in tree.lengths.values()):  # neighbour joining gives some
        tree.lengths = {node: max(length, 0.0) for node, length in tree.lengths.items()}
        collector.notes.append(f"took {counted(negative, 'negative length')} as zero")
    if tree.lengths and (missing := len(tree.titles) - 1 - len(tree.lengths)):
        collector.notes.append(f"gave length 1 to {counted(missing, 'edge')} with none")
    collector.lengths = True
    tree.collect(collector)
    unnamed = tree.titles.count("")
    return f"; numbered {counted(unnamed, 'unnamed node')}, from #1 in the order of the file" * bool(unnamed)


def _drop_supports(tree: TitledTree, inner: list[int], collector: EdgeCollector) -> None:
    """Numbers on inner nodes are supports, unless all nodes are numbered, or most inner ones have words."""
    numeric = [node for node in inner if all(map(NUMBER.fullmatch, tree.titles[node].split("/")))]
    named = [tree.titles[node] for node in inner if tree.titles[node]]
    are_names = all(map(str.isdecimal, tree.titles)) or 2 * len(numeric) < len(named)
    if not are_names or len({tree.titles[node] for node in numeric}) < len(numeric):
        for node in numeric:
            tree.titles[node] = ""
        collector.dropped["support value"] += len(numeric)


def read_ncbi(source: Source, collector: EdgeCollector) -> str:
    """`nodes.dmp`, with the titles of a `names.dmp` that lies beside it."""
    child, parent = (2, 1) if source.is_reversed() else (1, 2)
    for line, text in enumerate(source.lines(), 1):
        if ends := re.match(r"\s*(\d+)\s*\|\s*(\d+)\s*(\||$)", text):
            collector.add(ends[child], ends[parent])
        elif text.strip():
            raise ValueError(f"line {line} has no taxon ids in fields 1 and 2, as those of nodes.dmp have")
    beside = source.path.with_name(source.path.name.replace("nodes", "names"))
    if beside == source.path or not beside.is_file():
        return "NCBI dump"
    with parsing(f"NCBI dump: {beside.name}, beside it"):
        names = Source(beside.read_bytes(), beside, source.options).text
    collector.titles.update(re.findall(r"(?m)^(\d+)\t\|\t(.*?)\t\|\t.*\t\|\tscientific name\t", names))
    return f"NCBI dump; labels from {beside.name}"
