import json

import pytest

from riemopt import PoincareEmbedding
from riemopt.cli import main
from riemopt.embedding import _diagnosis

from .graphs import hierarchy, tree

TANGLED = hierarchy(200, second_parents=30)


def advice(edges, **settings):
    model = PoincareEmbedding(seed=0, **settings).fit(edges)
    assert model.score() < _diagnosis.LOW_MAP
    return " ".join(_diagnosis.diagnose(model._snapshot(), model.score(), threads=1))


@pytest.mark.slow
def test_the_command_blames_dimensions_and_its_advice_helps(tmp_path, capsys):
    def embed(*flags):
        assert main(["embed", str(tmp_path / "edges.tsv"), "-o", str(tmp_path / "m"), *flags]) == 0
        return capsys.readouterr().out

    (tmp_path / "edges.tsv").write_text("".join(f"{child}\t{parent}\n" for child, parent in TANGLED))
    out = embed("--dim", "2")
    assert "low for want of dimensions" in out and "Try --dim 10" in out
    result = json.loads(embed("--dim", "10", "--json"))
    assert result["map"] > 0.99 and result["advice"] == []


@pytest.mark.parametrize(
    ("settings", "cause"), [({"epochs": 3}, "It had 3 epochs"), ({"lr": 1e-6}, "without --lr")], ids=str
)
@pytest.mark.parametrize("dim", [3, 10])
@pytest.mark.slow
def test_poor_training_is_not_blamed_on_dimensions(settings, cause, dim):
    text = advice(TANGLED, dim=dim, **settings)
    assert cause in text and "The default settings reach" in text and "want of" not in text


@pytest.mark.slow
def test_a_graph_that_no_dimensions_can_fit_gets_no_advice():
    assert advice([(i, (i + 1) % 9) for i in range(9)]) == ""
    assert advice([(i, (i + 1) % 9) for i in range(9)], negatives=60) == ""


@pytest.mark.slow
def test_a_part_speaks_for_a_large_graph_only_after_default_training(monkeypatch):
    monkeypatch.setattr(_diagnosis, "_MOST_EDGES", 700)
    assert "want of dimensions: with the default settings, a part of" in advice(TANGLED, dim=2)
    assert advice(TANGLED, dim=2, epochs=3).startswith("It had 3 epochs, and the default")
    assert "dimensions" not in advice(tree(300), dim=2, epochs=1, lr=1e-6)
