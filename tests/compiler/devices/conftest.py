import pytest

from riemopt._compiler import cache, fuse
from riemopt._compiler.recent import Recent
from riemopt._compiler.triton import bundle, check, jit


class Launches(list):
    """The name of each kernel that was launched, and in `programs` the size of each one's grid."""

    def __init__(self):
        self.programs = []


@pytest.fixture
def launches(monkeypatch):
    """Notes the launches of Triton's kernels. Each kernel also takes the check that a GPU would give it."""
    seen, launch, checked = Launches(), jit.Function.__call__, check.checked

    def launch_noted(function, programs, *arguments):
        seen.append(function.source.name)
        seen.programs.append(programs)
        launch(function, programs, *arguments)

    def checked_unnoted(*args):
        before = len(seen), len(seen.programs)
        code = checked(*args)
        del seen[before[0] :], seen.programs[before[1] :]
        return code

    monkeypatch.setattr(jit.Function, "__call__", launch_noted)
    monkeypatch.setattr(check, "checked", checked_unnoted)
    monkeypatch.setattr(check, "TRUSTED_DEVICES", ())
    monkeypatch.setattr(check, "_has_warned", False)
    return seen


@pytest.fixture
def no_kernels_yet(monkeypatch):
    monkeypatch.setattr(cache, "_kernels", Recent(cache._kernels.room))
    monkeypatch.setattr(bundle, "_codes", Recent(bundle._codes.room))
    monkeypatch.setattr(fuse, "_sites", {})
