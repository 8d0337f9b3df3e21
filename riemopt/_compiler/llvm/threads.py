"""Running one kernel on several threads."""

import ctypes
import functools
import os
import threading
from typing import Any

import torch

# The `team` of work that stays on the calling thread.
ALONE = (1, 0)
_HOME_PROCESS = os.getpid()


def thread_count() -> int:
    """PyTorch's setting; but one in a forked child, whose copy of the OpenMP pool has no threads."""
    return torch.get_num_threads() if os.getpid() == _HOME_PROCESS else 1


@functools.cache
def _openmp_parallel() -> Any:
    """The entry to PyTorch's own pool. A second pool would fight its workers, which spin when idle."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2, None
    return parallel


@functools.cache
def _thread_number_address() -> int:
    if _openmp_parallel() is None:
        return 0
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).omp_get_thread_num, ctypes.c_void_p).value or 0


def team() -> tuple[int, int]:
    """How many threads to use, and the address of a C function that tells each its number, or zero."""
    return thread_count(), _thread_number_address()


def run_on_threads(function: Any, job: Any, threads: int) -> None:
    """Call the C function `function(job)` once on each thread, and wait for them all."""
    parallel = _openmp_parallel()
    if parallel is not None:
        parallel(function, job, threads, 0)
        return
    helpers = [threading.Thread(target=function, args=(job,)) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    try:
        function(job)
    finally:
        for helper in helpers:
            helper.join()
