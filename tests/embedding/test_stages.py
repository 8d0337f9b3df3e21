import numpy as np
import pytest

from riemopt import Edges, PoincareEmbedding, score_embedding
from riemopt.embedding._trainer import stages
from riemopt.embedding._trainer.halfway import LIMIT, doubled
from riemopt.embedding._trainer.stages import Plan, Stages
from riemopt.embedding._trainer.training import Mix, Pace, Training, default_epochs
from riemopt.embedding._trainer.trees import Trees

from .graphs import hierarchy, tree
from .interrupting import interrupt


@pytest.mark.parametrize("kind", ["closed", "direct", "split", "undirected", "cyclic"])
def test_trees_hang_from_the_core_as_defined(kind):
    edges = Edges(hierarchy(2500, second_parents=30) + [(7, 900), (900, 7)] * (kind == "cyclic"))
    edges = {"direct": edges, "undirected": edges.undirected()}.get(kind, edges.closure())
    matrix = (edges.split(0.002, seed=0)[0] if kind == "split" else edges).matrix
    above = [set(row) for row in np.split(matrix.indices, matrix.indptr[1:-1])]
    tangled = [i for i, row in enumerate(above) if row and not any(row == above[j] | {j} for j in row)]
    trees = Trees(matrix)
    core = set(trees.core)
    assert trees.tangled.tolist() == tangled and core >= set(tangled)
    assert all(above[node] <= core for node in core)
    assert Plan(matrix, 10).is_staged == (kind not in ("direct", "undirected"))


def test_a_core_node_is_visited_for_the_nodes_that_hang_from_it():
    knot = [("knot", 1), ("knot", 2), ("stem", "knot"), *((f"leaf {i}", "stem") for i in range(500))]
    edges = Edges([*tree(3000), *knot]).closure()
    trees, core = Trees(edges.matrix), Stages(edges.matrix, 10, seed=0, threads=1)._core
    stem, knot = np.searchsorted(trees.core, [edges.names.index("stem"), edges.names.index("knot")])
    carried = trees.carried()
    assert (carried[stem], carried[knot], carried.sum()) == (500, 0, len(edges.names) - len(trees.core))
    core.strains[:] = 1
    visits = np.bincount(core._order(np.random.default_rng(0), 0.5), minlength=len(carried))
    assert visits[stem] > 100 and visits[knot] <= 1


def test_a_graph_that_crowds_its_dimensions_has_no_stages():
    matrix = Edges(hierarchy(10_000, second_parents=400)).closure().matrix
    assert [Plan(matrix, dim).is_staged for dim in (4, 5, 6, 1000)] == [False, False, True, True]


SHAPES = {
    "random": hierarchy(3000),
    "binary": tree(1023, 2),
    "star": tree(3000, 3000),
    "forest": [(child, parent) for child, parent in tree(3000) if parent > 40],
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dim", [10, 40])
def test_a_layout_ranks_ancestors_first_with_no_training(shape, dim):
    edges = Edges(SHAPES[shape]).closure()
    trees, halfway = Trees(edges.matrix), np.zeros((len(edges.names), dim))
    trees.lay_out(halfway, np.random.default_rng(0))
    assert not len(trees.core) and np.linalg.norm(halfway, axis=1).max() <= LIMIT
    assert score_embedding(doubled(halfway), edges, sample=300).map > 0.9


def test_a_layout_stays_inside_the_limit_below_a_long_chain_and_around_any_core():
    edges = Edges([*tree(1200, 1), ("knot", 5), ("knot", "elsewhere")]).closure()
    trees = Trees(edges.matrix)
    for length in (0, LIMIT):
        halfway = np.full((len(edges.names), 9), np.nan)
        halfway[trees.core] = length / 3
        trees.lay_out(halfway, np.random.default_rng(0))
        assert 0 < len(trees.core) < 1100 and np.linalg.norm(halfway, axis=1).max() <= LIMIT + 1e-12


def test_a_point_past_the_limit_is_drawn_back():
    training = Training(Edges(tree(20)).closure().matrix, 4, seed=0, threads=1)
    directions = np.random.default_rng(0).normal(size=(20, 4))
    training.halfway[:] = np.tanh(16 / 4) * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    training.epoch(0, Pace(0.01, 4.0), Mix(10))
    assert np.linalg.norm(training.halfway, axis=1).max() < LIMIT + 1e-6


@pytest.mark.parametrize("second_parents", [0, 100])
@pytest.mark.long
def test_defaults_fit_a_large_hierarchy_in_few_epochs(second_parents):
    edges = Edges(hierarchy(5000, second_parents))
    model = PoincareEmbedding(seed=0).fit(edges)
    assert model.epochs_ < default_epochs(edges.closure().matrix) / 2
    assert model.score() > 0.998 and model.threshold().f1 > 0.995
    model.add([("new", 4999), ("newer", "new")])
    assert model.score() > 0.998
    assert model.is_a("newer", [0, 4999]).min() > 0 > model.is_a(0, "newer")


@pytest.mark.slow
def test_a_deep_tree_keeps_its_root_at_the_centre():
    edges = tree(40, 1) + [(40 + leaf, leaf % 40) for leaf in range(2500)]
    model = PoincareEmbedding(seed=0, epochs=30).fit(edges)
    assert np.linalg.norm(model.transform(0)) < 0.01 and model.score() > 0.99


def short():
    return PoincareEmbedding(epochs=12, seed=3, threads=1)


@pytest.mark.parametrize(("second_parents", "stop"), [(0, 4), (30, 2), (30, 6), (30, 9)])
@pytest.mark.slow
def test_a_run_resumes_exactly_in_any_stage(second_parents, stop, tmp_path):
    edges = hierarchy(2500, second_parents)
    interrupt(short(), edges, tmp_path / "m", stop)
    resumed = PoincareEmbedding(threads=1).fit(edges, checkpoint=tmp_path / "m", resume=True)
    unbroken = short().fit(edges)
    assert np.array_equal(resumed.vectors_, unbroken.vectors_) and resumed.loss_curve_ == unbroken.loss_curve_


@pytest.mark.parametrize(("stop", "epochs"), [(5, 8), (9, 30)])
@pytest.mark.slow
def test_trees_are_laid_out_when_a_resume_changes_the_epochs(stop, epochs, tmp_path):
    edges = hierarchy(2500, second_parents=30)
    interrupt(short(), edges, tmp_path / "m", stop)
    assert PoincareEmbedding(epochs=epochs).fit(edges, checkpoint=tmp_path / "m", resume=True).score() > 0.95


@pytest.mark.slow
def test_a_checkpoint_with_no_stages_ends_as_it_was_planned(tmp_path, monkeypatch):
    """Those of 0.2.0 have none."""
    edges = hierarchy(2500)
    with monkeypatch.context() as patch:
        patch.setattr(stages, "_LEAST_NODES", 10**9)
        interrupt(short(), edges, tmp_path / "m", 3)
        unbroken = short().fit(edges)
    resumed = PoincareEmbedding(threads=1).fit(edges, checkpoint=tmp_path / "m", resume=True)
    assert np.array_equal(resumed.vectors_, unbroken.vectors_)


def test_edges_with_some_held_out_are_trained_as_one(monkeypatch):
    monkeypatch.setattr(Trees, "lay_out", lambda *_: pytest.fail("a part of a closure was laid out"))
    train, *_ = Edges(tree(2500)).closure().split(0.003, seed=0)
    assert Plan(train.matrix, 10).is_staged
    assert len(PoincareEmbedding(epochs=2, seed=0).fit(train).loss_curve_) == 2


@pytest.mark.slow
def test_a_deep_tree_denies_none_of_its_edges():
    edges = [(f"n{i}", f"n{i - 1}") for i in range(1, 250)]
    edges += [(f"leaf{i}.{j}", f"n{i}") for i in range(250) for j in range(8)]
    model = PoincareEmbedding(seed=0).fit(edges)
    assert (model.is_a(*map(list, zip(*edges, strict=True))) > 0).all() and model.threshold().f1 > 0.95
