"""Time and memory to read one hierarchy in each layout, at two sizes a factor of ten apart."""

import argparse
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import networkx as nx

import riemopt

BRANCHES = 8


def children(node, size):
    return range(BRANCHES * node + 1, min(BRANCHES * (node + 1) + 1, size))


def parent(node):
    return (node - 1) // BRANCHES


def path(node):
    return [*(path(parent(node)) if node else []), f"Kind {node}"]


def each_edge(template, heading=""):
    return lambda size: (
        heading + "".join(template.format(n + 1, parent(n) + 1) + "\n" for n in range(1, size))
    )


def nested(node, size):
    return {"name": f"Kind {node}", "children": [nested(child, size) for child in children(node, size)]}


def newick(node, size):
    inner = ",".join(newick(child, size) for child in children(node, size))
    return f"({inner})" * bool(inner) + f"kind{node}:1"


def graph(size):
    return nx.DiGraph((f"kind{node}", f"kind{parent(node)}") for node in range(1, size))


LAYOUTS = {
    "edges.tsv": each_edge("{}\t{}"),
    "table.csv": each_edge("{0},Kind {0},{1}", "id,name,parent_id\n"),
    "triples.txt": each_edge("{}\t_kind_of\t{}"),
    "paths.txt": lambda size: "".join(f"{n} - {' > '.join(path(n))}\n" for n in range(size)),
    "levels.csv": lambda size: (
        ",".join(f"Level {i + 1}" for i in range(len(path(size - 1))))
        + "".join("\n" + ",".join(path(n)) for n in range(size))
    ),
    "nested.json": lambda size: json.dumps(nested(0, size)),
    "edges.jsonl": each_edge('{{"child": "n{}", "parent": "n{}"}}'),
    "terms.obo": each_edge("[Term]\nid: T:{0}\nname: Kind {0}\nis_a: T:{1}\n", "[Term]\nid: T:1\n\n"),
    "nodes.dmp": each_edge("{}\t|\t{}\t|\tno rank\t|", "1\t|\t1\t|\tno rank\t|\n"),
    "tree.nwk": lambda size: newick(0, size) + ";",
    "graph.gml": lambda size: "\n".join(nx.generate_gml(graph(size))),
    "graph.graphml": lambda size: "\n".join(nx.generate_graphml(graph(size))),
    "matrix.mtx": lambda size: each_edge(
        "{} {}", f"%%MatrixMarket matrix coordinate pattern general\n{size} {size} {size - 1}\n"
    )(size),
}


def measure(file, size):
    """The file's bytes, the CPU seconds to read it, and the peak bytes that reading takes."""
    file.write_text(LAYOUTS[file.name](size), "utf-8")
    start = time.process_time()
    edges = riemopt.read_edges(file)
    seconds = time.process_time() - start
    assert len(edges) == size - 1
    tracemalloc.start()
    riemopt.read_edges(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return file.stat().st_size, seconds, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000, help="the larger size")
    size = parser.parse_args().nodes
    with tempfile.TemporaryDirectory() as folder:
        for name in LAYOUTS:
            # The first reading imports what it needs.
            _, small, large = (measure(Path(folder, name), n) for n in (100, size // 10, size))
            longer, slower, larger = (b / a for a, b in zip(small, large, strict=True))
            print(
                f"{name:14} {large[0] / 1e6:5.1f} MB ({longer:4.1f}x): {large[1]:5.2f} s ({slower:4.1f}x), "
                f"peak {large[2] / 1e6:4.0f} MB ({larger:4.1f}x)",
                flush=True,
            )


if __name__ == "__main__":
    main()
