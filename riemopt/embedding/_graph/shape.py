"""Whether a directed graph has the shape of a hierarchy. Each matrix has a row for each child."""

import re
import unicodedata
from typing import Any

import numpy as np

from .._messages import counted
from .collector import Collected, EdgeCollector

# What databases, data frames and spreadsheets write where there is no node.
NO_NODE = re.compile(r"null|\(null\)|none|nan|#?n/?a|<na>|\\n|[-#]|-1(\.0+)?", re.IGNORECASE)


def review(edges: Collected, collector: EdgeCollector, from_cells: bool) -> tuple[bool, str]:
    """Whether what a reader collected is upside down, and any reason to refuse it as a hierarchy."""
    upside_down = not collector.direction_stated and is_upside_down(edges.matrix)
    matrix = edges.matrix.T.tocsr() if upside_down else edges.matrix
    remark, splits_a_branch = _look_alikes(edges.names, matrix)
    edges.notes += [remark] * bool(remark)
    faults = ["; ".join(edges.doubts)]
    if not collector.both_ways:
        has_shape = edges.matrix.nnz > 2 or len(collector) > 4  # two edges have none, unless many rows agree
        faults.insert(0, shape_fault(matrix, collector.direction_stated) or "" if has_shape else "")
        faults += [remark * splits_a_branch, _shared_id(collector, matrix)]
        faults += [_placeholder(edges, matrix), _list_as_root(collector.index, matrix)] if from_cells else []
    return upside_down, next(filter(None, faults), "")


def shape_fault(matrix: Any, direction_stated: bool = False) -> str | None:
    """Why the graph is no hierarchy, if it is none.

    A hierarchy has depth, hangs together, and has more leaves than roots. It may be a forest, and have a few
    cycles. A single chain counts only where its direction is stated, since it looks the same upside down.
    So does a graph whose edges were written either way round, which has about as many roots as leaves.
    """
    from scipy.sparse.csgraph import connected_components

    is_child, is_parent = _roles(matrix)
    inner = is_child & is_parent
    leaves, roots = int((is_child & ~inner).sum()), int((is_parent & ~inner).sum())
    if not inner.any():
        if roots == 1:
            return "every edge has the same parent, so it has no depth"
        return "no parent has a parent of its own, so it has no depth"
    if is_mostly_cycles(matrix):
        return "most of its edges lie on cycles"
    count, piece = connected_components(matrix, connection="weak")
    if 2 * np.isin(piece, piece[inner]).sum() < (is_child | is_parent).sum():
        return f"it falls into {count:,} pieces, and most nodes lie in those that have no depth"
    if leaves < roots or (leaves == roots and not (direction_stated and roots == 1)):
        return f"it has {counted(roots, 'root')} and only {leaves:,} {'leaf' if leaves == 1 else 'leaves'}"
    if not direction_stated and leaves < 2 * roots and matrix.nnz > is_child.sum():
        return f"with {roots:,} roots and {leaves:,} leaves, its edges may point either way"
    return None


def is_upside_down(matrix: Any) -> bool:
    """Whether the graph is a hierarchy once it is turned round, and nowhere near one as it stands."""
    is_child, is_parent = _roles(matrix)
    has_many_roots = (is_parent & ~is_child).sum() > 2 * (is_child & ~is_parent).sum()
    return bool(has_many_roots) and shape_fault(matrix.T.tocsr()) is None


def is_mostly_cycles(matrix: Any) -> bool:
    """An undirected graph is, since each of its edges goes both ways."""
    from scipy.sparse.csgraph import connected_components

    loop = connected_components(matrix, connection="strong")[1]
    return bool(2 * (loop.repeat(np.diff(matrix.indptr)) == loop[matrix.indices]).sum() > matrix.nnz)


def is_undirected(matrix: Any) -> bool:
    """Whether every edge goes both ways. Two edges are too few to tell."""
    last = np.searchsorted(matrix.indptr, matrix.nnz) - 1  # in a hierarchy, one edge settles it
    return bool(matrix.nnz > 2 and matrix[matrix.indices[-1], last] and not (matrix != matrix.T).nnz)


def _look_alikes(names: list[str], matrix: Any) -> tuple[str, bool]:
    """A remark on two names that differ only in case or in form, and whether they split a branch in two.

    They do if one is a root, or if both have children and their parents are the same.
    """
    is_child, is_parent = _roles(matrix)
    # Few names share a hash, and only those are kept.
    hashes = np.fromiter(map(hash, map(_folded, names)), np.int64, len(names))
    ordered = np.sort(hashes)
    seen: dict[str, int] = {}
    remark = ""
    for node in np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])).tolist():
        name = names[node]
        twin = seen.setdefault(_folded(name), node)
        if twin != node:
            remark = f"names that look alike are separate nodes, such as {names[twin]!a} and {name!a}"
            parents = [set(matrix.indices[matrix.indptr[i] : matrix.indptr[i + 1]]) for i in (twin, node)]
            if not is_child[[twin, node]].all() or (
                is_parent[[twin, node]].all() and parents[0] == parents[1]
            ):
                return remark, True
    return remark, False


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _shared_id(collector: EdgeCollector, matrix: Any) -> str:
    """An id with two titles and two parents stands for two nodes."""
    parents = np.diff(matrix.indptr)
    for name, title in collector.retitled.items():
        if name in collector.index and parents[collector.index[name]] > 1:
            return f"the id {name[:40]!r} is both {collector.titles[name][:40]!r} and {title[:40]!r}"
    return ""


def _placeholder(edges: Collected, matrix: Any) -> str:
    """A word such as `NA` may be a name, but hardly that of a root, or of nodes in several places."""
    roots = [edges.names[node] for node in np.flatnonzero(np.diff(matrix.indptr) == 0)]
    shared = [label for name, label in edges.labels.items() if name.endswith(f" > {label}")]
    word = next(filter(NO_NODE.fullmatch, roots + shared), None)
    return f"{word!r} may stand for no node; if it does, give --missing '{word}'" if word else ""


def _list_as_root(index: dict[str, int], matrix: Any) -> str:
    """A cell that lists several parents becomes a root, in another piece than the nodes that it lists."""
    from scipy.sparse.csgraph import connected_components

    roots = np.flatnonzero(np.diff(matrix.indptr) == 0)
    if len(roots) < 2:
        return ""
    names, piece = list(index), connected_components(matrix, connection="weak")[1]
    for root in roots:
        for parts in (re.split("[,;|]", names[root]), names[root].split()):
            nodes = [index.get(part.strip(), root) for part in parts]
            if (piece[nodes] != piece[root]).all():
                return f"the root {names[root][:40]!r} seems to list several parents; give each a row"
    return ""


def _roles(matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    is_parent = np.zeros(matrix.shape[0], bool)
    is_parent[matrix.indices] = True
    return np.diff(matrix.indptr) > 0, is_parent
