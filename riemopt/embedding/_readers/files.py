"""Choosing the reader for a file: by a flag, or else by its signature, or else by its suffix."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import resources
from pathlib import Path
from typing import IO, Any

from .._graph.collector import EdgeCollector
from .._graph.edges import Edges
from . import distance_matrix, json_file, networks, ontologies, phylogenies
from .readings import LAYOUTS, Reading, choose, offers, readings_of
from .sheet import sheets_of
from .source import ReadOptions, Source

_XML = r"(?s:<\?.*?\?>\s*|<!--.*?-->\s*|<!DOCTYPE[^>[]*(?:\[.*?\]\s*)?>\s*)*+<(?:\w+:)?"
_TURTLE = r"(?:#.*\s+)*+(?:@prefix|@base|(?i:prefix)\s+\S*:\s*<|(?:<\w+:\S*>\s+){2}\S.*[.;,]\s*(?:\n|\Z))"
_LD = r'[\s[]*\{\s*"@(?:context|graph|id)"'
_NEWICK = r"(?s)(\[[^\]]*+\]\s*)?\((?=.*\)).*;\s*+\Z"
_PAJEK = r"(?i)(?:%.*\s+)*+\*(?:vertices|network)\s"
_JSON = r'(\[\s*)?\{\s*"|\[\s*\[\s*["\d]'
# For each format: its reader, the options that it heeds, the suffixes of its files, and how they begin.
_STANDARD: dict[str, tuple[Callable[[Source, EdgeCollector], str], str, str, str]] = {
    "rdf": (ontologies.read_rdf, "relation", ".rdf .owl .ttl .nt .nq .jsonld", f"{_XML}RDF|{_TURTLE}|{_LD}"),
    "owx": (ontologies.read_owl_xml, "", ".owx", rf"{_XML}Ontology\b"),
    "json": (json_file.read, "columns relation", ".json .jsonl .ndjson", _JSON),
    "obo": (ontologies.read_obo, "relation", ".obo", r"format-version:|\[Term\]"),
    "ncbi": (phylogenies.read_ncbi, "columns", ".dmp", r"\d+\t\|\t"),
    "newick": (phylogenies.read_newick, "", ".nwk .newick .tre .nhx .treefile", _NEWICK),
    "nexus": (partial(phylogenies.read_newick, format="NEXUS"), "", ".nex .nexus .nxs", r"(?i)#NEXUS\b"),
    "phyloxml": (phylogenies.read_phyloxml, "", ".phyloxml", f"{_XML}phyloxml"),
    "gml": (networks.read_gml, "columns relation", ".gml", r"(?:(?:Creator|Version) .*\s+)*graph\s*\[\s"),
    "graphml": (networks.read_graphml, "columns relation", ".graphml", f"{_XML}graphml"),
    "gexf": (networks.read_gexf, "columns relation", ".gexf", f"{_XML}gexf"),
    "pajek": (networks.read_pajek, "columns relation", ".net .paj", _PAJEK),
    "mtx": (networks.read_matrix_market, "columns", ".mtx", "%%MatrixMarket"),
}
FORMATS = [*LAYOUTS, *_STANDARD]


def read_edges(
    source: str | os.PathLike[str] | IO[Any],
    *,
    format: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    columns: Sequence[str | int] | None = None,
    encoding: str | None = None,
    skip_rows: int = 0,
    comment: str | None = None,
    quotes: bool = True,
    decimal: str | None = None,
    relation: str | Sequence[str] = (),
    separator: str | None = None,
    sheet: str | None = None,
    missing: str | None = None,
    lengths: bool = False,
    check: bool = True,
) -> Edges:
    """Read a hierarchy from a file. What is left as `None` is taken from the file, if that leaves no doubt.

    Args:
        source: A path, `"-"` for standard input, or an open file. It may be compressed, or a workbook.
        format: The name of a layout or a format, such as `table`, `paths`, `codes`, `rdf` or `newick`.
        delimiter: One character, or `tab`, `comma`, `semicolon`, `pipe` or `space`.
        header: Whether there is a row of column titles.
        columns: The child, parent and optional weight columns, by title or by number from 1. For
            `levels`, the columns from the root down. `(2, 1)` turns round the edges of a graph format.
        encoding: Needed unless the text is UTF-8, or UTF-16 with a byte-order mark.
        skip_rows: Lines to pass over at the top.
        comment: Lines that start with this are dropped; `""` keeps them. By default `"#"`.
        quotes: Whether double quotes enclose cells, as in CSV. If not, they are part of the names.
        decimal: The decimal mark of the weights, `"."` or `","`.
        relation: The relation or relations to keep, where a file has several.
        separator: What stands between the steps of a path or a code, such as `"/"`.
        sheet: The sheet to read, where a workbook has several.
        missing: What the file writes for no parent or an unknown level, such as `"NA"`.
        lengths: Read the number on each edge as its length, for `fit_distances`. The graph is not checked.
        check: Turn round a hierarchy that is upside down, and refuse a directed graph that is no hierarchy.
            Give `False` for another kind of graph, or for a part of one, such as held-out edges.

    Returns:
        The graph. Its `notes` say how it was read. A refusal is a `ValueError` with the cause and the line.
    """
    given = {name: value for name, value in locals().items() if name in ReadOptions.__annotations__}
    with _opened(source, **given) as opened:
        reading = _read(opened, format, lengths=lengths, check=check and not lengths)
    return reading.upright() if check and not lengths else reading.edges


def read_part(source: Any, whole: Edges, format: str | None = None, **options: Any) -> Edges:
    """Some edges for the model of `whole`. They need not be a hierarchy themselves."""
    with _opened(source, **options) as opened:
        reading = _read(opened, format, lengths=False, check=False)
        if not reading.direction_stated and whole.turned != reading.upside_down:
            which = "the model's own file had" if whole.turned else "unlike the model's own, it seems to have"
            raise ValueError(f"{which} the parent first; give --columns 2,1 if this has, or else 1,2")
    return reading.upright()


def read_distances(source: Any, format: str | None = None, **options: Any) -> tuple[Any, list[str] | None]:
    """A square matrix and maybe its names, if the file is one; or else a graph with lengths, and no names."""
    with _opened(source, **options) as opened:
        if format == "matrix" or not (format or opened.options.columns or _standard_format(opened)):
            if matrix := next(filter(None, map(distance_matrix.read, sheets_of(opened))), None):
                return matrix
            if format or opened.path.suffix.lower() in (".phy", ".phylip"):
                raise ValueError("its rows are neither a square of numbers nor one of PHYLIP's triangles")
        return _read(opened, format, lengths=True, check=False).edges, None


def wordnet_mammals() -> Edges:
    """WordNet 3.0's 1,182 mammals, each joined to all its ancestors. WordNet is Princeton's work."""
    with (resources.files("riemopt.embedding") / "data" / "wordnet-mammals.tsv").open("rb") as file:
        return read_edges(file)


@contextlib.contextmanager
def _opened(source: Any, **given: Any) -> Iterator[Source]:
    """Errors inside this context begin with the name of the file."""
    options, name = ReadOptions(**given), getattr(source, "name", None)
    if source == "-":
        name, data = "standard input", sys.stdin.buffer.read()
    elif isinstance(source, str | os.PathLike):
        name, data = os.fspath(source), Path(source).read_bytes()
    else:
        name, data = name if isinstance(name, str) else "the file", source.read()
    if isinstance(data, str):
        data, options.encoding = data.encode(errors="surrogatepass"), "utf-8"
    try:
        yield Source(data, Path(name), options)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _read(source: Source, format: str | None, *, lengths: bool, check: bool) -> Reading:
    format = format or _standard_format(source)
    if format is None or format in LAYOUTS:
        sheets = sheets_of(source)
        return choose(readings_of(sheets, format, lengths), check, offers([] if format else sheets))
    if format not in _STANDARD:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
    source.options.require_only(_STANDARD[format][1], format)
    return choose([Reading(partial(_STANDARD[format][0], source), lengths)], check)


def _standard_format(source: Source) -> str | None:
    """The format that the file shows, unless the user's options are those of a table."""
    suffix = Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", source.path.name.lower())).suffix
    if suffix in (".csv", ".tsv") or source.options.beyond("columns relation"):
        return None
    text = source.decoded("replace").lstrip("\ufeff \t\r\n")
    signed = [name for name, (*_, signature) in _STANDARD.items() if re.match(signature, text)]
    if not signed and re.match(r"<\?xml|<!DOCTYPE|(?:Prefix|Ontology)[(:]" + "|<" * (suffix == ".xml"), text):
        raise ValueError("this markup is none of GraphML, GEXF, phyloXML, RDF/XML, Turtle and OWL/XML")
    named = (name for name, (*_, suffixes, _) in _STANDARD.items() if suffix in suffixes.split())
    return signed[0] if signed else next(named, None)
