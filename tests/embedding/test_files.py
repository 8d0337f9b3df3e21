import csv
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from riemopt import PoincareEmbedding
from riemopt.embedding._output.export import export
from riemopt.embedding._trainer import training as _training

from .graphs import ANIMALS, pairs, tree
from .interrupting import interrupt

DATA = Path(__file__).parent / "data"


def rewrite(path, header=(), **arrays):
    with np.load(path) as archive:
        contents = dict(archive)
    changed = json.dumps(json.loads(contents["header"].tobytes()) | dict(header))
    with open(path, "wb") as file:
        np.savez(file, **contents | arrays | {"header": np.frombuffer(changed.encode(), np.uint8)})


def test_a_model_comes_back_whole(model, tmp_path):
    model.save(tmp_path / "m")
    loaded = PoincareEmbedding.load(tmp_path / "m")
    assert np.array_equal(loaded.vectors_, model.vectors_) and list(loaded.edges_) == list(model.edges_)
    assert (loaded.names_, loaded.loss_curve_) == (model.names_, model.loss_curve_)
    assert loaded.get_params() == model.get_params()
    assert os.listdir(tmp_path) == ["m"]


def test_files_of_version_1_still_open():
    loaded = PoincareEmbedding.load(DATA / "version-1.model")
    assert pairs(loaded.edges_) == set(ANIMALS) and loaded.vectors_.shape == (14, 3) and loaded.score() == 1


def test_files_of_version_2_still_open():
    loaded = PoincareEmbedding.load(DATA / "version-2.model")
    assert loaded.closure is False and (loaded.evaluate().edges, loaded.score()) == (25, 1)
    assert loaded.distance("dog", "bird") == pytest.approx(8.0954267) and loaded.labels_ == {"007": "Bond"}
    assert loaded.threshold().held_out and loaded.threshold().value == pytest.approx(-4.0714904)


@pytest.mark.parametrize("version", [1, 2])
def test_an_interrupted_model_says_so_takes_no_new_nodes_and_resumes(version, tmp_path):
    with pytest.warns(UserWarning, match="stopped at epoch 120 of 200.*--resume"):
        checkpoint = PoincareEmbedding.load(DATA / f"version-{version}-checkpoint.model")
    with pytest.raises(ValueError, match=r"cannot add nodes.*stopped at epoch 120"):
        checkpoint.add([("beagle", "dog")])
    checkpoint.save(tmp_path / "m")
    closure = checkpoint.closure
    # The default follows the checkpoint, which may have been made when no closure was taken.
    resumed = checkpoint.set_params(closure=None).fit(ANIMALS, checkpoint=tmp_path / "m", resume=True)
    assert resumed.score() == 1 and resumed.evaluate().edges == (28 if closure else 13)


def test_every_truncation_and_flipped_bit_is_refused_or_harmless(model, tmp_path):
    path = tmp_path / "m"
    model.save(path)
    whole = path.read_bytes()
    for size in range(0, len(whole), 37):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            PoincareEmbedding.load(path)
    for place in range(0, len(whole), 11):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            assert np.array_equal(PoincareEmbedding.load(path).vectors_, model.vectors_)
        except ValueError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"header": {"version": 99}}, "version 99.*upgrade"),
        ({"header": {"format": "other"}}, "not a model file"),
        ({"header": {"names": ["a"]}}, "damaged"),
        ({"vectors": np.ones((14, 5))}, "damaged"),
        ({"edge_parents": np.full(13, 99)}, "damaged"),
        ({"rivals": np.full((14, 4), 99)}, "damaged"),
        ({"vectors": np.array([print], dtype=object)}, "damaged"),
    ],
)
@pytest.mark.slow
def test_other_files_are_refused(model, tmp_path, changes, cause):
    model.save(tmp_path / "m")
    rewrite(tmp_path / "m", **changes)
    with pytest.raises(ValueError, match=cause):
        PoincareEmbedding.load(tmp_path / "m")


def test_a_failed_write_leaves_the_old_file(model, tmp_path, monkeypatch):
    def disk_full(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "m").write_text("old")
    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match=r"cannot write .*No space"):
        model.save(tmp_path / "m")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
def test_a_link_is_followed_and_a_pipe_is_not_replaced(model, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    model.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").is_file()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        model.save(tmp_path / "pipe")


@pytest.mark.parametrize("stop", [3, 17, 29])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, stop):
    model = PoincareEmbedding(closure=True, epochs=30, seed=3, threads=1)

    def train(**options):
        return clone(model).fit(tree(80), **options)

    interrupt(model, tree(80), tmp_path / "m", stop)
    unbroken, epochs, epoch = train(), [], _training.Training.epoch
    monkeypatch.setattr(_training.Training, "epoch", lambda *args: epochs.append(args[1]) or epoch(*args))
    resumed = train(checkpoint=tmp_path / "m", resume=True)
    assert epochs == list(range(stop, 30))
    assert np.array_equal(resumed.vectors_, unbroken.vectors_) and resumed.loss_curve_ == unbroken.loss_curve_


def test_resuming_a_finished_model_changes_nothing_unless_epochs_are_added(model, tmp_path):
    model.save(tmp_path / "m")
    vectors, losses = model.vectors_, list(model.loss_curve_)
    assert np.array_equal(model.fit(ANIMALS, checkpoint=tmp_path / "m", resume=True).vectors_, vectors)
    model.set_params(epochs=260).fit(ANIMALS, checkpoint=tmp_path / "m", resume=True)
    assert len(model.loss_curve_) == 260 and model.loss_curve_[:200] == losses and model.score() == 1


@pytest.mark.parametrize(
    ("edges", "options", "cause"),
    [
        (ANIMALS[1:], {}, "other edges"),
        (ANIMALS, {"dim": 6}, "dim=6"),
        (ANIMALS, {"epochs": 9}, "200 are done"),
    ],
)
@pytest.mark.slow
def test_resuming_something_else_is_refused(model, tmp_path, edges, options, cause):
    model.save(tmp_path / "m")
    before = (tmp_path / "m").read_bytes()
    with pytest.raises(ValueError, match=cause):
        model.set_params(**options).fit(edges, checkpoint=tmp_path / "m", resume=True)
    assert (tmp_path / "m").read_bytes() == before


def test_npz_export(model, tmp_path):
    model.export(tmp_path / "vectors", "npz")
    with np.load(tmp_path / "vectors", allow_pickle=False) as archive:
        assert archive["names"].tolist() == model.names_
        assert np.array_equal(archive["vectors"], model.vectors_)


def test_csv_export_is_exact_and_holds_no_formula(model, tmp_path):
    model.add([(name, "dog") for name in ("+1", "-x", "@a", "'=b", "'hood")]).export(tmp_path / "v.csv")
    with open(tmp_path / "v.csv", encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert [row[1:] for row in rows] == model.vectors_.tolist()
    assert [row[0] for row in rows[-7:]] == ["'=1+1", "<b>pup</b>", "'+1", "'-x", "'@a", "''=b", "'hood"]
    names = pd.read_csv(tmp_path / "v.csv", dtype={"name": str}, keep_default_na=False)["name"]
    assert names.str.replace(r"^'(?='*[-=+@])", "", regex=True).tolist() == model.names_


def test_word2vec_export(model, tmp_path):
    with pytest.warns(UserWarning, match="2 names like 'sea_lion'"):
        model.export(tmp_path / "v.vec")
    size, *rows = (line.split(" ") for line in (tmp_path / "v.vec").read_text("utf-8").splitlines())
    assert size == ["14", "5"] and [row[0] for row in rows] == [n.replace(" ", "_") for n in model.names_]
    assert np.array_equal(np.array([row[1:] for row in rows], float), model.vectors_)
    with pytest.raises(ValueError, match="would clash"):
        model.add([("sea_lion", "dog")]).export(tmp_path / "clash.vec")
    assert os.listdir(tmp_path) == ["v.vec"]


def test_npz_export_refuses_to_pad_every_name_to_a_huge_one(tmp_path):
    names = ["x" * 30_000, *map(str, range(50_000))]
    with pytest.raises(ValueError, match=r"30,000 characters.*6\.0 GB; use the format csv"):
        export(names, np.zeros((len(names), 2)), tmp_path / "v.npz", None)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*stopped at epoch")
def test_flipped_bits_in_a_checkpoint_are_refused_or_harmless(tmp_path):
    whole, path = (DATA / "version-1-checkpoint.model").read_bytes(), tmp_path / "m"
    vectors = PoincareEmbedding.load(DATA / "version-1-checkpoint.model").vectors_
    for bit in np.random.default_rng(0).integers(8 * len(whole), size=500):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            assert np.array_equal(PoincareEmbedding.load(path).vectors_, vectors)
        except ValueError as error:
            assert str(path) in str(error)
