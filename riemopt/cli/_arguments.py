"""The arguments of the `riemopt` command."""

import argparse
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

from riemopt.embedding._graph.edges import MAX_EDGES
from riemopt.embedding._output.export import WRITERS
from riemopt.embedding._readers.files import FORMATS

_EDGES_HELP = "a table of child, parent and optional weight, or another --format; - reads standard input"
_SWITCH = argparse.BooleanOptionalAction


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading EDGES (what is not given is taken from the file)").add_argument
    formats = [*FORMATS, "matrix"] if parser.prog.endswith("embed") else FORMATS
    add("--format", choices=formats, metavar="NAME", help=", ".join(formats))
    add("--relation", action="append", metavar="NAME", help="the relation to keep; may be repeated")
    add("--separator", metavar="TEXT", help="what stands between the steps of a path or a code")
    add("--delimiter", metavar="CHAR", help="one character, or tab, comma, semicolon, pipe or space")
    add("--header", action=_SWITCH, help="whether there is a row of column titles")
    add("--columns", metavar="CHILD,PARENT[,WEIGHT]", help="by title, or by number from 1")
    add("--encoding", help="such as cp1252; needed unless it is UTF-8, or UTF-16 with its mark")
    add("--skip-rows", type=_at_least(0), default=0, metavar="N", help="lines to pass over at the top")
    add("--comment", metavar="TEXT", help="drop lines that start with this (#); '' keeps them")
    add("--quotes", action=_SWITCH, help="whether double quotes enclose cells, as in CSV (they do)")
    add("--sheet", metavar="NAME", help="the sheet to read, where a workbook has several")
    add("--missing", metavar="TEXT", help="what stands for no parent or an unknown level, such as NA")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark of the weights: . or ,")


def _add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("edges", nargs="?", metavar="EDGES", help=_EDGES_HELP)
    add("-o", "--output", metavar="MODEL", help="the model file; it is also the checkpoint")
    add("--demo", action="store_true", help="use WordNet's mammals for EDGES (and mammals.model for MODEL)")
    add("--dim", type=_at_least(2), metavar="N", help="dimensions of the ball (10)")
    add(
        "--closure", action=_SWITCH, help="join each node to all its ancestors (on, for a directed hierarchy)"
    )
    add("--check", action=_SWITCH, help="refuse EDGES that are no hierarchy, or turn them round (on)")
    add("--undirected", action="store_true", default=None, help="train on each edge in both directions")
    add("--epochs", type=_at_least(1), metavar="N", help="passes over the edges (20 to 1,000, by size)")
    add("--negatives", type=_at_least(1), metavar="N", help="non-ancestors drawn for each step (50)")
    add("--lr", type=float, metavar="RATE", help="the peak learning rate (0.4 to 1.2, by size)")
    add(
        "--sharpness",
        type=float,
        metavar="B",
        help="the loss compares exp(-B * distance) (up to 8, by --dim)",
    )
    add("--seed", type=_at_least(0), metavar="N", help="a run repeats exactly on one thread (0)")
    add("--hold-out", type=float, metavar="SHARE", help="fit the is-a threshold on this share of the closure")
    add("--distances", action="store_true", help="keep distances: EDGES is a matrix, or a graph with lengths")
    add("--resume", action="store_true", help="go on from MODEL, with its settings, if it exists")


def _add_questions(command: Callable[[str, str], argparse.ArgumentParser]) -> argparse.ArgumentParser:
    """Add the commands that ask about nodes. Returns `is-a`, which also reads edges."""
    neighbors = command("neighbors", "list the nodes nearest to one")
    parents = command("parents", "suggest where a node belongs")
    for sub, count in ((neighbors, 10), (parents, 5)):
        sub.add_argument("name", metavar="NAME", help="a node's name or label")
        sub.add_argument("-k", type=_at_least(1), default=count, metavar="N", help=f"how many ({count})")
    parents.add_argument("--new", action="store_true", help="leave out the ancestors that it has already")

    is_a = command("is-a", "say whether one node is a kind of another")
    is_a.add_argument("child", nargs="?", metavar="CHILD", help="a node's name or label")
    is_a.add_argument("parent", nargs="?", metavar="PARENT", help="what it may be a kind of")
    is_a.add_argument("--pairs", metavar="EDGES", help="ask about every edge of this file instead")
    is_a.add_argument("--held-out", metavar="EDGES", help="fit the threshold on these true, untrained edges")
    return is_a


def _check_embed(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if arguments.demo == (arguments.edges is not None):
        parser.error("give either EDGES or --demo")
    if arguments.output is None and not arguments.demo:
        parser.error("say where to write the model, with -o MODEL")
    if arguments.output is None:
        arguments.output = "mammals.model"
    for flag in ("closure", "negatives", "lr", "sharpness", "hold_out", "resume", "demo"):
        if arguments.distances and getattr(arguments, flag):
            parser.error(f"--{flag.replace('_', '-')} does not apply to --distances")
    if arguments.format == "matrix" and not arguments.distances:
        parser.error("--format matrix needs --distances")
    if arguments.hold_out is not None and (arguments.undirected or not 0 < arguments.hold_out < 1):
        parser.error("--hold-out takes a share between 0 and 1, and needs directed edges")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="riemopt",
        description="Embed a hierarchy in hyperbolic space.",
        epilog="Start with: riemopt embed --demo",
    )
    parser.add_argument("--version", action="version", version=f"riemopt {_version()}")
    commands: Any = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        if name != "embed":
            sub.add_argument("model", metavar="MODEL", help="a file written by riemopt embed")
        return sub

    embed = command("embed", "train an embedding of the nodes in an edge file")
    _add_training(embed)

    add = command("add", "place new nodes in a model, while the trained ones stay fixed")
    add.add_argument("edges", metavar="EDGES", help=_EDGES_HELP)
    add.add_argument("-o", "--output", required=True, metavar="FILE", help="the new model; it may be MODEL")

    evaluate = command("evaluate", "score a model by mean rank and MAP")
    evaluate.add_argument("edges", nargs="?", metavar="EDGES", help="by default those it was trained on")
    evaluate.add_argument("--closure", action=_SWITCH, help="score the closure of EDGES (as in training)")
    evaluate.add_argument(
        "--held-out", action="store_true", help="link prediction: EDGES were not trained on"
    )
    evaluate.add_argument("--sample", type=_at_least(1), metavar="N", help="score only N of the nodes")

    is_a = _add_questions(command)

    plot = command("plot", "draw a model on the Poincare disk")
    plot.add_argument("-o", "--output", required=True, metavar="FILE", help="a .png, .svg or .pdf file")
    plot.add_argument("--labels", type=_at_least(0), metavar="N", help="the most labels to show (36)")
    plot.add_argument(
        "--label", action="append", metavar="NAME", help="label only this node; may be repeated"
    )
    plot.add_argument("--title", help="a heading")
    plot.add_argument("--scale", type=float, help="a factor on distances from the centre; 1 is exact")
    plot.add_argument("--max-nodes", type=_at_least(1), metavar="N", help="the most nodes to draw (3,000)")

    export = command("export", "write a model's names and vectors for other programs")
    export.add_argument("-o", "--output", required=True, metavar="FILE", help="the file to write")
    export.add_argument("--format", choices=list(WRITERS), help="by default as the suffix of FILE says")

    for sub in (embed, add, evaluate):
        sub.add_argument(
            "--max-edges", type=_at_least(1), metavar="N", help=f"largest closure ({MAX_EDGES:,})"
        )
        sub.add_argument("--threads", type=_at_least(1), metavar="N", help="by default one for each core")
    for sub in (embed, add, evaluate, is_a):
        _add_reading(sub)
    for sub in commands.choices.values():
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument("-q", "--quiet", action="store_true", help="show no progress and no notes")

    arguments = parser.parse_args(argv)
    if arguments.command == "embed":
        _check_embed(embed, arguments)
    if arguments.command == "is-a" and (arguments.child if arguments.pairs else arguments.parent is None):
        is_a.error("give either CHILD and PARENT, or --pairs EDGES")
    if arguments.command == "evaluate" and arguments.held_out and arguments.edges is None:
        evaluate.error("--held-out needs EDGES")
    return arguments


def _version() -> str:
    try:
        return metadata.version("riemopt")
    except metadata.PackageNotFoundError:
        return "(not installed)"
