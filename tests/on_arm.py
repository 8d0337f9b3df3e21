"""The README's examples on an ARM processor, where each kind of kernel must really run, for `make arm`.

A fallback to PyTorch gives the right numbers too, so each test also looks at the code that gave them.
"""

import math
import platform
import re
import shlex
import subprocess
import sys

import pytest
import torch

import riemopt
from riemopt._compiler import cache, fuse
from riemopt._compiler.llvm import jit
from riemopt._compiler.llvm.kernel import LlvmKernel
from riemopt._compiler.matrices.door import _MatrixKernel
from riemopt._compiler.recent import Recent
from riemopt.cli import main
from riemopt.embedding._trainer.kernel import visit

from .sources import ROOT

README = (ROOT / "README.md").read_text("utf-8")
# An ELF file starts with its name, and has its machine at byte 18.
AARCH64 = b"\x7fELF", 183


@pytest.fixture
def launched(monkeypatch):
    """The class of each kernel that ran. All are built anew, and must be for aarch64."""
    kinds, machines, load, run = [], set(), jit._loaded, LlvmKernel._run

    def loaded(llvm, code):
        machines.add((code[:4], code[18]))
        return load(llvm, code)

    monkeypatch.setattr(jit, "_loaded", loaded)
    monkeypatch.setattr(jit, "_machine_code", Recent(jit._machine_code.room))
    monkeypatch.setattr(cache, "_kernels", Recent(cache._kernels.room))
    monkeypatch.setattr(fuse, "_sites", {})
    monkeypatch.setattr(LlvmKernel, "_run", lambda self, *rest: kinds.append(type(self)) or run(self, *rest))
    yield kinds
    assert machines == {AARCH64}


def test_this_process_and_those_that_it_starts_are_on_arm():
    command = [sys.executable, "-c", "import platform; print(platform.machine())"]
    assert platform.machine() == subprocess.check_output(command, text=True).strip() == "aarch64"


def test_the_readme_steps_and_samples_in_machine_code(launched):
    (block,), names = re.findall(r"^```python\n(.*?)^```", README, re.DOTALL | re.MULTILINE), {}
    optimise, sample = block.split("# Sample:")
    exec(optimise, names)
    # A map, its backward pass, and a step.
    assert launched.count(LlvmKernel) >= 3
    exec("#" + sample, names)
    trace = names["trace"]
    assert (trace.info["density"], trace.info["transitions"]) == ("compiled", "compiled")
    exact = 1 / math.tanh(5) - 1 / 5
    assert abs(trace.draws["x"][..., 2].mean() - exact) < 4 * trace.diagnostics("x")["mcse_mean"][2]


def test_the_readme_embeds_in_machine_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^riemopt (.*)", README, re.MULTILINE):
        assert main(shlex.split(line, comments=True)) == 0
    assert riemopt.PoincareEmbedding.load("mammals.model").evaluate().map >= 0.96
    assert (tmp_path / "disk.png").read_bytes().startswith(b"\x89PNG")
    assert visit.nopython_signatures and visit.targetctx.codegen().magic_tuple()[0].startswith("aarch64")


def test_small_matrices_run_in_lanes(launched):
    spd = riemopt.SymmetricPositiveDefinite()
    with riemopt.set_backend("torch"):
        x, y = spd.random(2, 5000, 3, 3, dtype=torch.float64).detach()
    values = torch.linalg.eigvals(torch.linalg.solve(x, y)).real
    torch.testing.assert_close(spd.dist(x, y), values.log().norm(dim=1))
    assert _MatrixKernel in launched
