"""GML, GraphML and GEXF through NetworkX, Matrix Market through SciPy, and Pajek."""

import csv
import io
import re
from collections import Counter
from itertools import compress, pairwise
from typing import Any
from xml.etree import ElementTree

from .._graph.collector import EdgeCollector
from .._graph.titles import holds_relations, is_length_title
from .cells import NUMBER
from .source import Source, library, parsing


def read_gml(source: Source, collector: EdgeCollector) -> str:
    # NetworkX refuses a repeated edge unless the file declares some, and reads `1e-05` as 1 and a key `e`.
    text = re.sub(r"(?m)^([ \t]*+graph\s*+\[)", r"\1 multigraph 1 ", source.text, count=1)
    text = re.sub(r'"[^"]*+"|(?<![\w.])(\d++)(?=[eE][-+]?\d)', lambda m: m[0] + "." * bool(m[1]), text)
    with parsing("GML"):
        graph = library("networkx").parse_gml(text, label=None)
    return f"GML; {_collect(graph, source, collector, by_label=True)}"


def read_graphml(source: Source, collector: EdgeCollector) -> str:
    with parsing("GraphML"):
        graph = library("networkx").read_graphml(source.xml(), force_multigraph=True)
        edges = sum(node.tag.rpartition("}")[2] == "edge" for _, node in ElementTree.iterparse(source.xml()))
    if missing := edges - graph.number_of_edges():
        raise ValueError(f"{missing:,} of its edges lie in nested or further graphs; save it as a flat one")
    return f"GraphML; {_collect(graph, source, collector, by_label=False)}"


def read_gexf(source: Source, collector: EdgeCollector) -> str:
    with parsing("GEXF"):
        graph = library("networkx").read_gexf(source.xml())
    # GEXF also has its own way to give a hierarchy, beside the edges.
    above = {node: [data.get("pid"), *data.get("parents", ())] for node, data in graph.nodes(data=True)}
    nesting: Any = [(node, parent, {}) for node in above for parent in above[node] if parent is not None]
    return f"GEXF; {_collect(graph, source, collector, by_label=False, nesting=nesting)}"


def read_matrix_market(source: Source, collector: EdgeCollector) -> str:
    # SciPy stops at whatever it does not know in a number, such as Fortran's `D` or a decimal comma.
    text = re.sub(r"(?<=[\d.])[dD](?=[-+]?\d)", "e", source.text.strip()) + "\n"
    with parsing("Matrix Market"):
        if stray := re.search(r"(?m)^(?! *%).*?([^-+.eE\d\s]|\d[-+])", text):
            raise ValueError(f"{stray[0][-40:]!r} is not made of numbers")
        rows, columns, entries, _, field, symmetry = library("scipy.io").mminfo(io.StringIO(text))
        # SciPy would set memory aside for whatever the header claims.
        if entries > len(text):
            raise ValueError(f"the header promises {entries:,} entries, and the file is too short for them")
        matrix = library("scipy.sparse").coo_array(library("scipy.io").mmread(io.StringIO(text)))
    if rows != columns or field == "complex":
        raise ValueError(f"a graph needs a square matrix of real numbers, not {rows} × {columns}, {field}")
    step, collector.both_ways = -1 if source.is_reversed() else 1, symmetry != "general"
    collector.direction_stated = collector.both_ways or source.options.columns is not None
    for child, parent, weight in zip(*matrix.coords[::step], matrix.data.tolist(), strict=True):
        collector.add(str(child + 1), str(parent + 1), weight)
    return f"Matrix Market; {'rows' if step > 0 else 'columns'} are children; nodes are numbered from 1"


def read_pajek(source: Source, collector: EdgeCollector) -> str:
    """NetworkX's reader merges vertices that share a label, and takes a list of arcs for a weighted one."""
    graph, section, row, sections = library("networkx").MultiDiGraph(), "", 0, set()
    for number, line in enumerate((" ".join(line.split()) for line in source.lines()), 1):
        if line.startswith("*"):  # maybe with a relation, as in `*Arcs :2 "part of"`
            section, row, kind = line.split()[0].lower(), 0, re.sub(r'^[^:]*(:\d* "?|:)?|"$', "", line)
        elif line and not line.startswith("%"):
            with parsing(f"Pajek on line {number}"):
                cells, row = next(csv.reader([line], delimiter=" ", strict=True)), row + 1
                if section == "*vertices":
                    graph.add_node(int(cells[0]), label="".join(cells[1:2]))
                    continue
                if section in ("*arcs", "*edges"):
                    weight = float(cells[2]) if cells[2:] and not cells[2].isalpha() else 1.0
                    edges = [(int(cells[0]), int(cells[1]), weight)]
                elif section in ("*arcslist", "*edgeslist"):
                    edges = [(int(cells[0]), int(head), 1.0) for head in cells[1:]]
                elif section == "*matrix":
                    edges = [(row, head, float(cell)) for head, cell in enumerate(cells, 1) if float(cell)]
                else:
                    raise ValueError(f"only vertices, arcs, edges and a matrix are read, not {section!r}")
            words = {"relation": kind} | dict(pairwise(cells))
            graph.add_weighted_edges_from(edges, relation=words["relation"], label=words.get("l"))
            sections.add(section.startswith("*edges"))
    if len(sections) > 1:
        raise ValueError("it has both arcs and undirected edges; save the hierarchy's arcs alone")
    return f"Pajek; {_collect(graph.to_undirected() if True in sections else graph, source, collector, True)}"


def _collect(graph: Any, source: Source, collector: EdgeCollector, by_label: bool, nesting: Any = ()) -> str:
    """`by_label` says that ids are only positions in the file, so labels are the names where they can be."""
    labels = {node: str(data.get("label") or data.get("name") or "") for node, data in graph.nodes(data=True)}
    by_label = by_label and all(labels.values()) and len(set(labels.values())) == len(labels)
    names, turned = labels if by_label else {node: str(node) for node in graph}, source.is_reversed()
    edges = [(*ends, graph.graph.get("edge_default", {}) | data) for *ends, data in graph.edges(data=True)]
    asked, is_hierarchy = bool(source.options.relation), graph.is_directed() and not collector.lengths
    keys = dict.fromkeys(key for *_, data in edges for key in data if data[key] and (asked or is_hierarchy))
    kind = next((k for k in keys if holds_relations(k, ((a, b, d.get(k)) for a, b, d in edges), asked)), None)
    kinds = [str(data.get(kind, "edges")) for *_, data in edges] + ["parents"] * len(nesting)
    relations, kept = source.relations(Counter(kinds))
    for tail, head, data in compress([*edges, *nesting], map(relations.__contains__, kinds)):
        titles = [*filter(is_length_title, data if collector.lengths else ()), "weight", "value"]
        number = next((data[title] for title in titles if title in data), 1.0)
        child, parent = (names.get(end, str(end)) for end in ((head, tail) if turned else (tail, head)))
        if not NUMBER.fullmatch(str(number)):
            raise ValueError(f"the weight {number!r} from {child!r} to {parent!r} is not a number")
        collector.add(child, parent, float(number))
    collector.titles.update((names[node], title) for node, title in labels.items() if title)
    collector.dropped["lone node"] += len({*names.values()} - collector.index.keys())
    collector.both_ways = not graph.is_directed() and relations != {"parents"}
    collector.direction_stated = collector.both_ways or source.options.columns is not None
    arrows = f"arrows point to the {'child' if turned else 'parent'}"
    how = "the graph is undirected, so each edge goes both ways" if collector.both_ways else arrows
    return f"{kept}; " * (len(set(kinds)) > 1) + f"{how}; nodes are named by {'label' if by_label else 'id'}"
