import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.filterwarnings("default")
def test_an_example_runs_in_its_short_mode(example, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), "--quick", "--output", str(tmp_path)])
    runpy.run_path(str(example), run_name="__main__")
    plt.close("all")
    printed = capsys.readouterr().out
    assert printed and "nan" not in printed.lower().split()
    assert any(tmp_path.glob("*.png")) == (
        "savefig" in example.read_text("utf-8") or "output /" in example.read_text("utf-8")
    )
