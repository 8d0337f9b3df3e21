"""Dropping the choices that only kept a derivative finite, since a program has its derivatives already."""

import copy

from .. import ops
from ..graph import REDUCTIONS, Graph
from ..program import Program
from ..schedule import copy_nodes

# A condition's node, and a value of it.
Fact = tuple[int, bool]

EXPANSIONS = {"root": ops.sqrt, "detached": lambda x: x, "rarely": ops.where}


def without_idle_guards(program: Program) -> Program:
    """The same values, with no `where` whose result is only ever used once its condition is known."""
    graph, program = Graph(EXPANSIONS), copy.copy(program)
    copies = copy_nodes(program.nodes, graph)
    program.valid = copies[program.valid.number]
    program.pieces = [piece._replace(value=copies[piece.value.number]) for piece in program.pieces]
    goals = [program.valid, *(piece.value for piece in program.pieces)]
    # What holds wherever the value of each node matters.
    facts: dict[int, frozenset[Fact]] = {goal.number: frozenset() for goal in goals}
    for node in reversed(graph.nodes):
        if (known := facts.get(node.number)) is None:
            continue
        # A sum needs every coordinate.
        uses = [(source, frozenset() if node.operation in REDUCTIONS else known) for source in node.inputs]
        if node.operation == "where":
            test, *choices = node.inputs
            branches = dict(zip([(test.number, True), (test.number, False)], choices, strict=True))
            uses[1:] = [(choice, known | {fact}) for fact, choice in branches.items()]
            for fact, choice in branches.items():
                if fact in known and choice.width == node.width:
                    node.replace_with(choice)
                    uses = [(choice, known)]
        for source, held in uses:
            facts[source.number] = facts.get(source.number, held) & held
    program.nodes = graph.needed_for(goals)
    return program
