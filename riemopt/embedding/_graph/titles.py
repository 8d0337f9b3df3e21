"""What the titles of a table's columns say of them, in a file or in a DataFrame."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

_CHILD = "child children hyponym subclass subtype subcategory sub descendant narrower"
_PARENT = (
    "parent parents hypernym superclass supertype supercategory super ancestor broader isa "
    "subclassof subtypeof"
)
# These name the two ends of an arrow, which may point either way.
_TAIL = "source src from id1 node1 u head subject"
_HEAD = "target dst dest destination to id2 node2 v tail object"
# These mean the child only where another column is plainly the parent.
_NODE = (
    "id name node term concept label code taxon tax entity item class category "
    "ids names nodes terms labels codes"
)
_WEIGHT = "weight weights w count frequency freq strength score"
_WORDS = {"child": f"{_CHILD} {_TAIL}", "parent": f"{_PARENT} {_HEAD}", "node": _NODE, "weight": _WEIGHT}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
_DIRECTED_WORDS = {*_CHILD.split(), *_PARENT.split()}
_RUN_TOGETHER = re.compile(rf"\b({'|'.join(_ROLES)})(ids?|code|key|name)\b")
_ID_WORDS = {"id", "ids", "code", "codes", "key", "uid", "taxid"}
_LABEL_WORDS = {"name", "names", "label", "labels", "title", "titles", "text"}
_LENGTH_TITLES = {"length", "branchlength", "edgelength", "distance", "dist"}
_RELATION_TITLES = {"relation", "relations", "rel", "predicate", "relationship", "relationtype", "edgetype"}
_RELATION_TITLES |= {"relationshipid", "relationshiptype"}
# Beside the ends of an arrow, these may name its relation, or only describe it.
_KIND_TITLES = {"type", "typeid", "kind", "interaction", "label", "key"}
_NUMBERED_LEVEL = re.compile(r"(level|lvl|l|tier|depth|rank|cat|category|categorylevel)\d+(name|title)?")
_NAMED_LEVEL = re.compile(
    r"(super|sub|main)*(domain|kingdom|phylum|division|class|order|family|tribe|genus|species|category"
    r"|department|segment|sector|section|group|commodity)"
)
# A longer cell is no title, and the patterns below would take time in the square of its length.
_LONGEST_TITLE = 200


@dataclass(frozen=True)
class Columns:
    """Positions, from 0, of the cells of an edge. `label` holds the child's title."""

    child: int
    parent: int
    weight: int | None = None
    label: int | None = None
    relation: int | None = None
    direction_stated: bool = True


@functools.lru_cache(maxsize=1024)  # the records of a JSON file repeat their keys
def title_words(title: str) -> list[str]:
    if len(title) > _LONGEST_TITLE:
        return []
    title = re.sub(r"\(.*\)|\[.*\]|^(dwc|col|rdfs|skos):", "", unicodedata.normalize("NFKC", title))
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", title).lower()
    spaced = re.sub(r"^parent ?\d(?= |$|id)", "parent ", spaced)  # a second parent is a parent too
    spaced = re.sub(r"^parent([a-z]{3,})id$", r"parent \1 id", spaced)  # as a database folds `parentTaxonID`
    return re.findall(r"\w+", _RUN_TOGETHER.sub(r"\1 \2", spaced))


@functools.lru_cache(maxsize=1024)
def title_role(title: str) -> str | None:
    """What a title such as `Parent ID`, `child_name` or `parentNameUsageID` says of its column."""
    words = title_words(title)
    refers_up = words[:1] in (["parent"], ["broader"]) and words[-1] in {*_ID_WORDS, "uri", "iri"}
    return "parent" if refers_up else _plain_role(words)


def _plain_role(words: list[str]) -> str | None:
    if "".join(words) in _ROLES:
        return _ROLES["".join(words)]
    roles = {_ROLES.get(word) for word in words if word != "edge"}
    if len(roles) > 1:
        roles.discard("node")
    return roles.pop() if len(roles) == 1 else None


def names_a_direction(title: str) -> bool:
    """Whether a title says child or parent outright, as `source` and `target` do not."""
    words = title_words(title)
    return title_role(title) is not None and not _DIRECTED_WORDS.isdisjoint([*words, "".join(words)])


@functools.lru_cache(maxsize=1024)
def is_id_title(title: str) -> bool:
    # Open Images calls its ids `LabelName`.
    return title == "LabelName" or not _ID_WORDS.isdisjoint(title_words(title)[-1:])


@functools.lru_cache(maxsize=1024)
def is_label_title(title: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(title_words(title)[-1:]) and title_role(title) != "parent"


def is_length_title(title: str) -> bool:
    return "".join(title_words(title)) in _LENGTH_TITLES


def level_columns(titles: Sequence[str]) -> list[int]:
    """The columns whose titles are those of levels, such as `Tier 1` or `Kingdom`."""
    words = ["".join(title_words(title)) for title in titles]
    numbered = [i for i, word in enumerate(words) if _NUMBERED_LEVEL.fullmatch(word)]
    ranked = [i for i, word in enumerate(words) if _NAMED_LEVEL.fullmatch(word)]
    numbered.sort(key=lambda i: int(re.sub(r"\D", "", words[i])))
    return numbered if len(numbered) > 1 else ranked if len(ranked) > 2 else []


def holds_relations(title: str, edges: Iterable[Iterable[Any]], asked: bool) -> bool:
    """Whether a column or an attribute names the relation of each edge.

    Args:
        title: Its title.
        edges: The two ends of each edge, and its value there. They settle a title such as `type`: it must
            have a few values, in a graph that is no forest, which it would be under one relation.
        asked: Whether the user asked for a relation. Several values are then enough.
    """
    word = "".join(title_words(title))
    if word not in _KIND_TITLES:
        return word in _RELATION_TITLES
    rows = [tuple(edge) for edge in edges]
    tails, heads, kinds = ({str(row[i]) for row in rows} for i in range(3))
    is_tangled = max(len(tails), len(heads)) < len({row[:2] for row in rows})
    are_words = word == "typeid" or any(re.search(r"[^\W\d]", kind) for kind in kinds - {"None"})
    return len(kinds) > 1 and (asked or (are_words and is_tangled and 2 * len(kinds) <= len(rows)))


def named_columns(
    titles: Sequence[str], rows: Iterable[Sequence[str]] = (), lengths: bool = False
) -> Columns | None:
    """The columns that a header names, if its titles are ones we know.

    Args:
        titles: The header.
        rows: The cells below it. Where several columns could be the node's own, these show which it is.
        lengths: Whether the weights are lengths, which have titles of their own.
    """
    roles = [title_role(title) for title in titles]
    stated = [names_a_direction(title) for title in titles]
    if any(stated):  # beside `parent`, a `source` is only one more column
        roles = [
            r if said or r in ("node", "weight") else None for r, said in zip(roles, stated, strict=True)
        ]
    children, parents, nodes, weights = ([i for i, r in enumerate(roles) if r == role] for role in _WORDS)
    others = [i for i, title in enumerate(titles) if title and roles[i] is None]
    if not (children or parents):
        return None
    children, parents = _prefer_id(children, titles), _prefer_id(parents, titles)
    if len(children) > 1 or len(parents) > 1:
        raise ValueError(f"several columns of {list(titles)} could be meant; choose two with --columns")
    if not (children and parents):
        # `parent_id` goes with `id`, and not with `name`.
        named = (children or parents)[0]
        alike = [i for i in nodes if title_words(titles[i])[-1] == title_words(titles[named])[-1]]
        ids = [i for i in nodes if is_id_title(titles[i])]
        own = _referred_to(named, alike + nodes + others, titles, rows) or alike or ids or nodes or others
        children, parents = children or own, parents or own
        # In a row for each node, a `count` or a `score` is the node's.
        weights = [i for i in weights if "weight" in titles[i].lower() or not nodes]
    if len(children) != 1 or len(parents) != 1:
        raise ValueError(f"cannot tell the child and parent in {list(titles)}; choose with --columns")
    if lengths:
        weights = [i for i in others if is_length_title(titles[i])] or weights
    return Columns(children[0], parents[0], min(weights, default=None), direction_stated=any(stated))


def _prefer_id(columns: list[int], titles: Sequence[str]) -> list[int]:
    """Of `parent_id` and `parent_name`, or `parent` and `parentLabel`, the first."""
    words = {i: title_words(titles[i]) for i in columns}
    plain = [i for i in columns if _plain_role(words[i])] or columns
    ids = [i for i in plain if is_id_title(titles[i])] or [
        i for i in plain if words[i][-1] not in _LABEL_WORDS
    ]
    return ids if len(ids) == len({words[i][0] for i in plain}) == 1 else plain


def _referred_to(
    named: int, candidates: list[int], titles: Sequence[str], rows: Iterable[Sequence[str]]
) -> list[int]:
    """The candidate that holds the most values of the column `named`, if that is half of them.

    Row numbers hold such values as well as the true ids do, so another column of ids that fits is given too.
    """
    columns: dict[int, list[str]] = {i: [] for i in [*candidates, named]}
    for row in rows if len(columns) > 2 else ():
        for i, cells in columns.items():
            cells.append(row[i] if i < len(row) else "")
    wanted = set(columns.pop(named)) - {""}
    found = {i: len(wanted.intersection(cells)) for i, cells in columns.items()}
    fitting = sorted((i for i in found if 2 * found[i] >= len(wanted) > 0), key=lambda i: -found[i])
    if not fitting:
        return []
    # `parent_category_id` refers to `category_id`, and `parent_code` to `code`, whatever an `id` holds.
    stem = title_words(titles[named])[1:]
    if own := [i for i in fitting if title_words(titles[i]) == stem and stem not in ([], ["id"])]:
        return own[:1]
    best, *rest = fitting
    rivals = [i for i in rest if is_id_title(titles[i]) and len(set(columns[i])) > len(wanted) + 1]
    return [best, *(i for i in rivals if is_id_title(titles[best]) and columns[i] != columns[best])]
