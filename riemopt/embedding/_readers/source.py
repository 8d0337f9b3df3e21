"""A file to read, with what the user said about it."""

import contextlib
import importlib
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import webencodings

from riemopt._support.checks import check_count

from .._messages import counted

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}


@dataclass(kw_only=True)
class ReadOptions:
    """The keywords of `read_edges` that readers look at."""

    delimiter: str | None = None
    header: bool | None = None
    columns: Sequence[str | int] | None = None
    encoding: str | None = None
    skip_rows: int = 0
    comment: str | None = None
    quotes: bool = True
    decimal: str | None = None
    relation: Sequence[str] = ()
    separator: str | None = None
    sheet: str | None = None
    missing: str | None = None

    def __post_init__(self) -> None:
        """Check each option, and give it its one spelling."""
        mark = self.delimiter and DELIMITERS.get(self.delimiter, self.delimiter.replace("\\t", "\t"))
        if mark is not None and (len(mark) != 1 or mark in '"\r\n'):
            raise ValueError(f"delimiter must be one character or one of {list(DELIMITERS)}: {mark!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {self.decimal!r}")
        self.delimiter, self.skip_rows = mark, check_count("skip_rows", self.skip_rows, 0)
        self.columns = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        self.relation = (self.relation,) if isinstance(self.relation, str) else tuple(self.relation or ())
        self.comment_mark = "#" if self.comment is None else self.comment or "\0"  # no text holds a NUL

    def beyond(self, heeded: str) -> list[str]:
        """The options that were given, other than the encoding and those `heeded`."""
        others = [field for field in fields(self) if field.name not in ["encoding", *heeded.split()]]
        return [field.name for field in others if getattr(self, field.name) != field.default]

    def require_only(self, heeded: str, format: str) -> None:
        if unheeded := self.beyond(heeded):
            raise ValueError(f"--{unheeded[0].replace('_', '-')} does not apply to the format {format}")


class Source:
    """The uncompressed content of a file."""

    def __init__(self, data: bytes, path: Path, options: ReadOptions) -> None:
        with parsing("compressed data"), library("xopen").xopen(io.BytesIO(data), "rb", threads=0) as file:
            self.data, self.path, self.options = file.read(), path, options

    def decoded(self, errors: str) -> str:
        data, encoding = self.data, self.options.encoding
        try:
            return data.decode(encoding, errors) if encoding else webencodings.decode(data, "utf8", errors)[0]
        except LookupError:
            raise ValueError(f"there is no text encoding named {encoding!r}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            hint = "name the file's encoding, as in --encoding cp1252"
            raise ValueError(f"line {line} is not {error.encoding} text; {hint}") from None

    @cached_property
    def text(self) -> str:
        # Files that were joined end to end have byte-order marks in the middle too.
        text = self.decoded("strict").replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
        if "\0" in text:
            line, hint = text.count("\n", 0, text.index("\0")) + 1, "or else give --encoding, as utf-16-le"
            raise ValueError(f"line {line} holds a NUL; if this is an archive, unpack it, {hint}")
        return text.removesuffix("\x1a")

    def lines(self, start: int = 0) -> Iterator[str]:
        """A block at a time, to save memory. `splitlines` would also break at form feeds inside a name."""
        blocks = (match[0].removesuffix("\n") for match in re.finditer(r"(?s:.{1,9999}).*\n?", self.text))
        return islice(chain.from_iterable(block.split("\n") for block in blocks), start, None)

    def xml(self) -> Any:
        """A stream for a parser of XML, which declares its own encoding."""
        return io.StringIO(self.text.lstrip()) if self.options.encoding else io.BytesIO(self.data.lstrip())

    def is_reversed(self) -> bool:
        """Whether the user turned round the edges of a format that has no columns, with `--columns 2,1`."""
        order = [str(column).strip() for column in self.options.columns or (1, 2)]
        if sorted(order) != ["1", "2"]:
            raise ValueError("this format has no columns to choose; --columns 2,1 turns its edges round")
        return order[0] == "2"

    def relations(self, counts: Mapping[str, int], *usual: str) -> tuple[set[str], str]:
        """The relations to keep, of those that the file has `counts` of, and a phrase that names them."""
        chosen = list(self.options.relation) or [name for name in usual if name in counts] or list(counts)
        if unknown := [name for name in chosen if name not in counts]:
            raise ValueError(f"there is no relation {unknown[0]!r}; --relation takes {_listed(counts)}")
        if len(chosen) > 1 and not self.options.relation:
            hint = "choose those that lead from child to parent with --relation, which may be repeated"
            raise ValueError(f"there are {len(counts):,} relations; {hint}: {_listed(counts)}")
        rest = {name: count for name, count in counts.items() if name not in chosen}
        phrase = f"kept the relation {' and '.join(map(repr, chosen))}"
        return set(chosen), f"{phrase}, and left out {_listed(rest)} (see --relation)" if rest else phrase


def _listed(counts: Mapping[str, int]) -> str:
    shown = [f"{name[:80]!r} ({counted(count, 'edge')})" for name, count in Counter(counts).most_common(20)]
    return ", ".join(shown) + f" and {len(counts) - len(shown):,} more" * (len(counts) > len(shown))


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f'this format needs {name}: pip install "riemopt[formats]"') from error


@contextlib.contextmanager
def parsing(format: str) -> Iterator[None]:
    """Whatever a library raises for a malformed file becomes a `ValueError`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about parts that we skip
            yield
    except RecursionError:
        raise ValueError(f"the {format} is nested more deeply than the limit") from None
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"this is not valid {format}: {' '.join(str(error).split())[:200]}") from None
