"""The one argument of a kernel: a job of 8-byte words, which any number of threads may run together.

The points come in up to 64 batches, each with a bit in `claimed`. A thread starts at its own share of them,
where PyTorch's operations leave their data in its cache, and goes on to whatever the others have not reached.

After the `HEADER` come a pointer for each operand, the constants, and the walk: its sizes and each strided
operand's strides. A summed operand also has its length, and where in the job its partial sums are. Each
batch has partial sums of its own, so that the order of additions does not depend on which thread took it.
"""

import struct

from ..program import Program
from ..walk import Walk

# The last word is the address of a C function that gives a thread's number, or zero.
HEADER = ("claimed", "invalid", "finished", "count", "batch", "threads", "thread number")
MOST_BATCHES = 64
WORD = 8
# Partial sums are padded to whole cache lines, so that threads do not contend for one.
LINE_WORDS = 8


class JobLayout:
    """Which word of a job holds what."""

    def __init__(self, program: Program) -> None:
        operands = program.operands
        self._program = program
        self.strided = [name for name, operand in operands.items() if operand.strided]
        self.summed = [name for name, operand in operands.items() if operand.summed]
        self._fields = [
            *((field,) for field in HEADER),
            *(("pointer", name) for name in operands),
            *(("constant", number) for number in range(program.constants)),
            *(("size", axis) for axis in range(program.rank)),
            *(("stride", name, axis) for name in self.strided for axis in range(program.rank)),
            *((field, name) for name in self.summed for field in ("length", "sums")),
        ]
        # What changes from call to call: the last two words of the header, the pointers and the constants.
        self.arguments = struct.Struct(f"qQ{len(operands)}Q{program.constants}d")
        head = f"{HEADER.index('threads')}q{self.arguments.format}"
        self.words = struct.Struct(f"{head}{len(self._fields) - struct.calcsize(head) // WORD}q")

    def position(self, *field: str | int) -> int:
        return self._fields.index(field)

    def blank(self, walk: Walk, batch: int, batches: int) -> tuple[bytes, int]:
        """The start of a job, with its `arguments` unset; and the bytes that the whole job needs."""
        words = [*walk.sizes, *(stride for name in self.strided for stride in walk.strides[name])]
        end = len(self._fields) + LINE_WORDS
        for name in self.summed:
            length = walk.rows(name) * self._program.operands[name].size
            words += [length, end]
            end += batches * (length + -length % LINE_WORDS)
        unset = [0] * (self.arguments.size // WORD)
        return self.words.pack(0, 0, 0, walk.count, batch, *unset, *words), end * WORD
