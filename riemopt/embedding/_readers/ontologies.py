"""OBO and OBO-Graphs; OWL, RDFS and SKOS in any syntax of RDF, through Oxigraph; and OWL/XML."""

import re
from collections import Counter
from typing import Any
from xml.etree import ElementTree

from .._graph.collector import EdgeCollector
from .source import Source, library, parsing

# An OBO value ends where its qualifiers or its comment begin.
_CLAUSE = re.compile(r"([\w-]++)\s*+:((?:[^\\!{]|\\.?|\{(?![^}]*=))*+)(\{.*)?")
_BASE, _OWL = "file:///", "{http://www.w3.org/2002/07/owl#}"  # the base is for files that give none
_NOTHING = "http://www.w3.org/2002/07/owl#Nothing"  # reasoners put it under every leaf
_LANG, _XML_BASE = (f"{{http://www.w3.org/XML/1998/namespace}}{name}" for name in ("lang", "base"))


class Terms:
    """Statements about terms, in the vocabulary of any of these formats."""

    def __init__(self) -> None:
        self.edges: list[tuple[str, str, str]] = []
        self.labels: list[tuple[bool, bool, str, str]] = []
        self.obsolete: set[str] = set()

    def link(self, term: str, relation: str, other: str) -> None:
        self.edges.append((other, "broader", term) if relation == "narrower" else (term, relation, other))

    def describe(self, term: str, tag: str, text: str, language: str | None = None) -> None:
        if tag in ("name", "label", "prefLabel") and text:
            self.labels.append(((language or "en")[:2] == "en", tag == "prefLabel", term, text))
        elif tag in ("is_obsolete", "deprecated") and text.lower() in ("true", "1"):
            self.obsolete.add(term)

    def collect(self, source: Source, collector: EdgeCollector) -> str:
        edges = [edge for edge in self.edges if self.obsolete.isdisjoint(edge[::2]) and edge[0] != _NOTHING]
        relations, kept = source.relations(Counter(e[1] for e in edges), "is_a", "subClassOf", "broader")
        for child, _, parent in (edge for edge in edges if edge[1] in relations):
            collector.add(child, parent)
        # The later label wins: an English one, a preferred one, any other, or else the end of the IRI.
        collector.titles.update((term, _local(term)) for term in collector.index if re.search("[/#]", term))
        collector.titles.update(label[2:] for label in sorted(self.labels))
        lone = collector.titles.keys() - collector.index.keys() - self.obsolete
        collector.dropped.update({"obsolete term": len(self.obsolete), "lone node": len(lone)})
        return f"{kept}; nodes are named by id"


def read_obo(source: Source, collector: EdgeCollector) -> str:
    terms, start = Terms(), 0
    stanzas: dict[int, list[tuple[str, str]]] = {}
    for number, line in enumerate(map(str.strip, source.lines()), 1):
        if line.startswith("["):
            start = number if line.startswith("[Term]") else 0
        elif start and line and not line.startswith("!"):
            if not (clause := _CLAUSE.match(line)):
                raise ValueError(f"line {number} is not valid OBO: {line[:40]!r} has no tag")
            # An edge with a `gci_relation` holds only under a condition, such as in one species.
            if "gci_relation" in (clause[3] or ""):
                collector.dropped["conditional edge"] += 1
            elif clause[1] in ("id", "alt_id", "name", "is_a", "relationship", "is_obsolete"):
                stanzas.setdefault(start, []).append((clause[1], re.sub(r"\\(.)", r"\1", clause[2].strip())))
    merged = {old: dict(s).get("id", old) for s in stanzas.values() for tag, old in s if tag == "alt_id"}
    for start, clauses in stanzas.items():
        ids = [value for tag, value in clauses if tag == "id"]
        for tag, value in clauses:
            link = [tag] * (tag == "is_a") + value.split()
            if len(ids) != 1 or (tag in ("is_a", "relationship") and len(link) != 2):
                raise ValueError(f"the [Term] on line {start} has no id of its own, or a malformed {tag}")
            if tag in ("is_a", "relationship"):
                terms.link(ids[0], link[0], merged.get(link[1], link[1]))
            terms.describe(ids[0], tag, value)
    return f"OBO; {terms.collect(source, collector)}"


def read_obo_graphs(graphs: list[Any], source: Source, collector: EdgeCollector) -> str:
    terms = Terms()
    with parsing("OBO-Graphs"):
        for edge in (edge for graph in graphs for edge in graph.get("edges", ())):
            terms.link(*(edge[part].strip() for part in ("sub", "pred", "obj")))
        for node in (node for graph in graphs for node in graph.get("nodes", ())):
            terms.describe(node["id"].strip(), "label", (node.get("lbl") or "").strip())
            terms.describe(node["id"].strip(), "deprecated", str((node.get("meta") or {}).get("deprecated")))
    return f"OBO-Graphs; {terms.collect(source, collector)}"


def read_rdf(source: Source, collector: EdgeCollector) -> str:
    oxigraph, terms = library("pyoxigraph"), Terms()
    # Oxigraph takes only UTF-8, whatever an XML declaration says.
    text = re.sub(r"\A<\?xml[^>]*>", "<?xml version='1.0'?>", source.text.lstrip())
    starts = {"RDF_XML": r"<[?!]|<[\w:]+\s+xml", "JSON_LD": r'[\s[]*\{\s*"'}
    other = "N_QUADS" if ".nq" in source.path.suffixes else "TRIG"  # TriG includes Turtle and N-Triples
    syntax = next((name for name, start in starts.items() if re.match(start, text)), other)
    with parsing("RDF"):
        if syntax == "RDF_XML":
            # Oxigraph lets pass a file that was cut short, and entities that expand without bound.
            ElementTree.XML(text, ElementTree.XMLParser(target=object()))
        for quad in oxigraph.parse(text, getattr(oxigraph.RdfFormat, syntax), base_iri=_BASE, lenient=True):
            term, tag, end = quad.subject, _local(quad.predicate.value), quad.object
            if isinstance(term, oxigraph.NamedNode) and isinstance(end, oxigraph.NamedNode):
                terms.link(term.value.removeprefix(_BASE), tag, end.value.removeprefix(_BASE))
            elif isinstance(term, oxigraph.NamedNode) and isinstance(end, oxigraph.Literal):
                terms.describe(term.value.removeprefix(_BASE), tag, end.value, end.language)
    return f"RDF; {terms.collect(source, collector)}"


def read_owl_xml(source: Source, collector: EdgeCollector) -> str:
    with parsing("OWL/XML"):
        root, terms = ElementTree.parse(source.xml()).getroot(), Terms()
    prefixes = {prefix.get("name"): prefix.get("IRI", "") for prefix in root.iter(f"{_OWL}Prefix")}

    def iri(element: ElementTree.Element) -> str:
        text = element.get("IRI") or element.get("abbreviatedIRI") or element.text or ""
        prefix, colon, rest = text.partition(":")
        return prefixes.get(prefix, f"{prefix}:") + rest if colon else root.get(_XML_BASE, "") + text

    for axiom in root:
        parts = [part for part in axiom if part.tag != f"{_OWL}Annotation"]
        if axiom.tag == f"{_OWL}SubClassOf" and [part.tag for part in parts] == [f"{_OWL}Class"] * 2:
            terms.link(iri(parts[0]), "subClassOf", iri(parts[1]))
        elif axiom.tag == f"{_OWL}AnnotationAssertion" and len(parts) == 3:
            terms.describe(iri(parts[1]), _local(iri(parts[0])), parts[2].text or "", parts[2].get(_LANG))
    return f"OWL/XML; {terms.collect(source, collector)}"


def _local(iri: str) -> str:
    return re.split("[#/:]", iri.rstrip("/#"))[-1]
