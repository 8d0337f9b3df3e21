"""Small files in the manner of published hierarchies, each of which could be misread in silence."""

import io
import json
import random

import networkx as nx
import openpyxl
import pytest

from riemopt import PoincareEmbedding, read_edges
from riemopt.cli import main

from .graphs import pairs

TREE = "b<a c<a d<b e<b f<c g<c"
EDGES = [edge.split("<") for edge in TREE.split()]
NUMBERED = "2<1 3<1 4<2 5<2 6<3 7<3"
NODES = [(1, ""), *(edge.split("<") for edge in NUMBERED.split())]


def rows(template, cells):
    return "".join(template.format(*row) + "\n" for row in cells)


def read(text, **options):
    return read_edges(io.StringIO(text), **options)


def listed(edges):
    return {f"{child}<{parent}" for child, parent in pairs(edges)}


def nested(members, name="a"):
    return members(name) | {"children": [nested(members, child) for child, up in EDGES if up == name]}


def described(name):
    return {"about": f"{name}!"} | {child: described(child) for child, up in EDGES if up == name}


LINKS = rows("{2},{0},{1}", [(*edge, number) for number, edge in enumerate(NODES[:0:-1], 1)])
RANKS = "Kingdom,Phylum,Genus\nA,B,x\nA,B,NA\nA,NA,y\nA,C,NA\n"
BLOCKS = "A00-B99\nA00-A09\nA00\nA00.1\nA09\nB15-B19\nB15\nC00-D49\nC01\n"
OWL = (
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" '
    'xmlns:rdfs="http://www.w3.org/2000/01/rdf-schema#">\n'
    + rows('<rdfs:Class rdf:about="{}"><rdfs:subClassOf rdf:resource="{}"/></rdfs:Class>', EDGES)
)
NOTHING = '<rdfs:Class rdf:about="http://www.w3.org/2002/07/owl#Nothing"><rdfs:subClassOf rdf:resource="g"/>'

READ = {
    "Darwin Core, beside its ranks": (
        "taxonID,parentNameUsageID,kingdom,phylum,class\n" + rows("{},{},K,P,C", NODES),
        NUMBERED,
    ),
    "Darwin Core, in capitals": (
        "TAXONID,PARENTNAMEUSAGEID,KINGDOM,PHYLUM,CLASS\n" + rows("{},{},K,P,C", NODES),
        NUMBERED,
    ),
    "titles with a namespace": ("dwc:taxonID,dwc:parentNameUsageID\n" + rows("{},{}", NODES), NUMBERED),
    "a parent beside another's id": ("id,parent_org_id,parent_id\n" + rows("{0},9,{1}", NODES), NUMBERED),
    "a parent beside its label": ("item,itemLabel,parent,parentLabel\n" + rows("{0},x,{1},y", EDGES), TREE),
    "row numbers beside the ids": ("id,category_id,parent_category_id\n" + LINKS, NUMBERED),
    "a lookup that found no parent": ("id,parent\n1,#N/A\n" + rows("{},{}", NODES[1:]), NUMBERED),
    "a further parent with no row": (
        "id,subTypeOf\na,\n" + rows("{},{}", EDGES).replace("d,b", 'd,"b, x"'),
        f"{TREE} d<x",
    ),
    "Markdown": ("| child | parent |\n|:---|---:|\n" + rows("| {} | {} |", EDGES), TREE),
    "a type on a tree's edges": ("source,target,type\n" + rows("{0},{1},to {1}", EDGES), TREE),
    "genomes that share a taxon id": (
        "accession\ttaxonomy\ttaxid\nG1\td__A;p__B\t9\nG2\td__A;p__B\t9\nG3\td__A;p__C\t9\n",
        "G1<p__B G2<p__B G3<p__C p__B<d__A p__C<d__A",
    ),
    "mothur's confidences": (
        "s1\tA(100);B(99);\ns2\tA(100);B(87);\ns3\tA(98);C(60);\ns4\tA(9);D(5);\n",
        "s1<B s2<B s3<C s4<D B<A C<A D<A",
    ),
    "paths with arrows": ("a -> b -> d\na -> b -> e\na -> c -> f\na -> c -> g\n", TREE),
    "a DataFrame's lists": (
        json.dumps({"child": [c for c, _ in EDGES], "parent": [p for _, p in EDGES]}),
        TREE,
    ),
    "a DataFrame's columns": (
        json.dumps({key: {n: e[i] for n, e in enumerate(EDGES)} for i, key in enumerate(["id", "parent"])}),
        TREE,
    ),
    "a key that comes twice": (json.dumps(dict(EDGES))[:-1] + ', "d": "c"}', f"{TREE} d<c"),
    "other ids before a node's own": (
        json.dumps(nested(lambda name: {"atlas_id": 1, "parent_id": None, "id": name})),
        TREE,
    ),
    "an undirected node-link graph": (
        json.dumps({"directed": False, "links": [{"source": c, "target": p} for c, p in EDGES]}),
        TREE + rows(" {1}<{0}", EDGES),
    ),
    "a parent under an id that was merged": (
        rows("[Term]\nid: {0}\nalt_id: old_{0}\nis_a: {1}", EDGES).replace("is_a: b", "is_a: old_b", 1),
        TREE,
    ),
    "a reasoner's owl:Nothing": (f"{OWL}{NOTHING}</rdfs:Class></rdf:RDF>", TREE),
}


@pytest.mark.parametrize("name", READ)
def test_it_is_read_exactly(name):
    text, expected = READ[name]
    assert listed(read(text)) == set(expected.split())


def mixed(write, title):
    graph = nx.DiGraph()
    graph.add_edges_from(EDGES, **{title: "is_a"})
    graph.add_edge("d", "f", **{title: "eats"})
    return "\n".join(write(graph))


IS_A = ("--relation.*'is_a'.*'eats'", {"relation": "is_a"}, TREE)
# A file, the cause of its refusal, and the options with which it then gives these edges.
REFUSED = {
    "row numbers that could be the ids": (
        "id,category_id,parent_id\n" + LINKS,
        "choose with --columns",
        {"columns": "category_id,parent_id"},
        NUMBERED,
    ),
    "a second column of parents": (
        "id,parent,parent2\na,,\n" + rows("{},{},", EDGES).replace("d,b,", "d,b,c"),
        "choose two with --columns",
        {"columns": "id,parent"},
        TREE,
    ),
    "a word for no parent": (rows("{}\t{}", [("a", r"\N"), *EDGES]), "--missing", {"missing": r"\N"}, TREE),
    "R's unknown ranks": (RANKS, "--missing 'NA'", {"missing": "NA"}, "B<A C<A x<B y<A"),
    "unknown steps in lineages": (
        "id\tlineage\n1\tA;B;NA\n2\tA;C;NA\n",
        "--missing 'NA'",
        {"missing": "NA"},
        "1<B 2<C B<A C<A",
    ),
    "ranks in alphabetical order": (
        "Class,Genus,Kingdom\nb,d,a\nb,e,a\nc,f,a\nc,g,a\n",
        "'Kingdom' seems to lie above 'Genus'",
        {"format": "levels", "columns": "Kingdom,Class,Genus"},
        TREE,
    ),
    "blank levels beside repeated ones": (
        "L1,L2,L3\na,b,d\na,b,e\n,c,f\n,c,g\n",
        "blank levels that begin line 4",
        {"check": False},
        TREE,
    ),
    "stray quotes that join rows": (
        "id\tparent\tname\n"
        + rows("{}\t{}\tx", NODES).replace("2\tx", '2\t"x', 1).replace("3\tx", '3\tx"', 1),
        "line 5 .*up to line 7.*--no-quotes",
        {"quotes": False},
        NUMBERED,
    ),
    "counts of zero": (
        "child,parent,count\n" + rows("{},{},1", EDGES).replace("g,c,1", "g,c,0"),
        "zeros drop edges",
        {"columns": "child,parent"},
        TREE,
    ),
    "a key that describes every node": (json.dumps({"a": described("a")}), "'about' comes in 7", None, ""),
    "SPARQL's results": (
        json.dumps({"results": {"bindings": [{"s": {"value": c}, "o": {"value": p}} for c, p in EDGES]}}),
        "'value' comes in 12",
        None,
        "",
    ),
    "several parents in a list of edges": (
        "child,parents\n" + rows("{},{}", [*EDGES, ("h", "d|f"), ("i", "h"), ("j", "h")]),
        r"'d\|f' seems to list several parents",
        None,
        "",
    ),
    "one id for two nodes": (
        "id,parent,name\n" + rows("{0},{1},n{0}", NODES) + "4,3,other\n",
        "the id '4' is both 'n4' and 'other'",
        None,
        "",
    ),
    "ids that count within a branch": (
        json.dumps(nested(lambda name: {"id": {"f": "d", "g": "e"}.get(name, name), "name": name.upper()})),
        "the id 'd' is both 'D' and 'F'",
        None,
        "",
    ),
    "an edge that reads like the titles": (
        "child,parent\nson,kin\nchild,parent\nparent,kin\nmother,parent\nfather,parent\n",
        "dropped as titles may be an edge",
        {"header": False, "skip_rows": 1},
        "son<kin child<parent parent<kin mother<parent father<parent",
    ),
    "prose with one path in it": ("a, x\nb, x > y > z\nc, y\nd, z\ne, z\n", "no depth", None, ""),
    "RDF/XML that was cut short": (OWL, "not valid RDF", None, ""),
    "relations under another title": (
        "source,interaction,target\n" + rows("{},is_a,{}", EDGES) + "d,eats,f\n",
        *IS_A,
    ),
    "pandas' numbers for titles": (
        "0,1\n" + rows("{},{}", NODES[1:]),
        "may be titles; give --header",
        {"header": True},
        NUMBERED,
    ),
    "pandas' numbers above nodes of those names": (
        "0,1\n1,0\n2,0\n3,1\n4,1\n5,2\n6,2\n",
        "may be titles; give --header",
        {"header": True},
        "1<0 2<0 3<1 4<1 5<2 6<2",
    ),
    "relations as Pajek's labels": (
        "*Vertices 7\n"
        + rows("{} {}", enumerate("abcdefg", 1))
        + "*Arcs\n"
        + rows("{} {} 1 l is_a", NODES[1:])
        + "4 6 1 l eats\n",
        *IS_A,
    ),
    "relations in GML": (mixed(nx.generate_gml, "label"), *IS_A),
    "relations in GraphML": (mixed(nx.generate_graphml, "relation"), *IS_A),
    "relations in GEXF": (mixed(nx.generate_gexf, "interaction"), *IS_A),
    "relations in NetworkX's Pajek": (mixed(nx.generate_pajek, "relation"), *IS_A),
    "relations in Pajek": (
        '*Vertices 7\n*Arcs :1 "is_a"\n' + rows("{} {}", NODES[1:]) + '*Arcs :2 "eats"\n4 6\n',
        *IS_A[:2],
        NUMBERED,
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_for_its_cause_with_flags_that_work(name):
    text, cause, options, expected = REFUSED[name]
    with pytest.raises(ValueError, match=cause):
        read(text)
    if options:
        assert listed(read(text, **options)) == set(expected.split())


def test_a_code_lies_under_the_narrowest_range_that_holds_it():
    sectors = rows("{},x", [["Code"], ["31-33"], [311], [3111], [321], [331], [42], [421], [4211]])
    expected = "311<31-33 321<31-33 331<31-33 3111<311 421<42 4211<421"
    assert listed(read(sectors, format="codes")) == set(expected.split())
    expected = "A00-A09<A00-B99 B15-B19<A00-B99 A00<A00-A09 A09<A00-A09 A00.1<A00 B15<B15-B19 C01<C00-D49"
    assert listed(read(f"Code\n{BLOCKS}", format="codes", separator="")) == set(expected.split())
    with pytest.raises(ValueError, match="not with --separator"):
        read(BLOCKS, format="codes")


def test_any_mark_between_the_steps_of_a_code_may_change_its_parent():
    outline = "1\n1-1\n1-1-1\n1-10\n"
    with pytest.raises(
        ValueError, match="'1-10' lies under '1-1' with --separator '', not with --separator -"
    ):
        read(outline, format="codes")
    assert listed(read(outline, format="codes", separator="-")) == {"1-1<1", "1-1-1<1-1", "1-10<1"}


def test_a_tree_whose_edges_were_written_either_way_round_is_no_hierarchy():
    for seed in range(20):
        r = random.Random(seed)
        text = rows("{} {}", (r.sample([node, r.randrange(node)], 2) for node in range(1, 200)))
        with pytest.raises(ValueError, match=r"(?s)roots.*--undirected"):
            read(text)


def test_merged_cells_and_long_numbers_in_a_workbook(tmp_path):
    book, big = openpyxl.Workbook(), 10**15
    for row in [("id", "parent"), (big + 1,), *((big + int(c), big + int(p)) for c, p in NODES[1:])]:
        book.active.append(row)
    book.active.merge_cells("B7:B8")
    book.save(tmp_path / "merged.xlsx")
    found = {f"{int(c) - big}<{int(p) - big}" for c, p in pairs(read_edges(tmp_path / "merged.xlsx"))}
    assert found == set(NUMBERED.split())


def test_a_file_with_the_parent_first_is_not_scored_upside_down(tmp_path, capsys):
    path, model = str(tmp_path / "down.txt"), str(tmp_path / "m")
    (tmp_path / "down.txt").write_text(rows("{1} {0}", EDGES))
    PoincareEmbedding(epochs=1).fit(read_edges(path, columns="2,1")).save(model)
    assert main(["evaluate", model, path]) == 1
    assert "seems to have the parent first; give --columns 2,1" in capsys.readouterr().err
    assert main(["evaluate", model, path, "--columns", "2,1", "--missing", "NA"]) == 0


def test_a_file_that_is_undirected_answers_no_question_of_kind(tmp_path, capsys):
    nx.write_gexf(nx.balanced_tree(3, 3), path := str(tmp_path / "tree.gexf"))
    with pytest.raises(ValueError, match="undirected edges"):
        PoincareEmbedding(epochs=1).fit(path).is_a("1", "13")
    assert main(["embed", path, "-o", str(tmp_path / "m"), "--hold-out", "0.1"]) == 1
    assert "--hold-out needs a hierarchy" in capsys.readouterr().err


def test_lines_are_whole_and_numbered_across_the_blocks_of_a_long_file():
    text = "".join(f"n{node}\tn{node // 3}\n" + "\n" * (node % 2) for node in range(1, 5000))
    assert pairs(read(text)) == {(f"n{node}", f"n{node // 3}") for node in range(1, 5000)}
    with pytest.raises(ValueError, match=f"line {text.count(chr(10)) + 1} has only 1 column"):
        read(text + "short")
