"""From source text to a function that Triton compiles for a GPU, or interprets on the CPU."""

import hashlib
import linecache
import threading
import warnings
from typing import Any

import numpy as np
import torch

from .source import TritonSource
from .tile import WARPS

OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": True}

# The interpreter patches Triton's modules while it runs.
_interpreting = threading.Lock()


def define(source: TritonSource, *, interpreted: bool) -> Any:
    import triton
    import triton.language as tl

    text = str(source)
    # Triton asks Python for a function's source, which is then found here and not on the disk.
    path = f"<riemopt kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    # The interpreter knows these two ways of combining by heart, and would take any other a number at a time.
    scope = {
        "__name__": __name__,
        "tl": tl,
        "add": tl.standard._sum_combine,
        "larger": tl.standard._elementwise_max,
        **{callee.name: define(callee, interpreted=interpreted) for callee in source.callees},
    }
    exec(compile(text, path, "exec"), scope)
    if interpreted:
        from triton.runtime.interpreter import InterpretedFunction

        return InterpretedFunction(scope[source.name])
    # Triton would build other code for other sizes and alignments, which no check would have seen.
    return triton.jit(scope[source.name], do_not_specialize=[*source.pointers, *source.integers])


class Function:
    """One kernel's source, ready to run on one device."""

    def __init__(self, source: TritonSource, device: torch.device) -> None:
        self.source, self._device = source, device
        self._function = define(source, interpreted=device.type == "cpu")

    def __call__(self, programs: int, *arguments: torch.Tensor | int) -> None:
        if self._device.type == "cpu":
            self._interpret(programs, *arguments)
            return
        with torch.cuda.device(self._device):
            self._function[(programs,)](*arguments, **OPTIONS)

    def _interpret(self, programs: int, *arguments: torch.Tensor | int) -> None:
        # NumPy would warn of the lanes that are masked out.
        with _interpreting, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            self._function[(programs,)](
                *[a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
            )
