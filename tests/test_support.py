"""The plumbing that every folder shares."""

import errno
import os
import time

import numpy as np
import pytest
import torch

from riemopt._support.archive import Archive
from riemopt._support.atomic import replacing
from riemopt._support.checks import check_count
from riemopt._support.timer import CheckpointTimer
from riemopt._support.vectorise import Mapped


def test_a_whole_number_is_any_integer_but_a_bool():
    assert [check_count("n", value, 0) for value in (0, np.int8(3), torch.tensor(4))] == [0, 3, 4]
    for value in (True, 2.0, "2", None, torch.tensor(2.0)):
        with pytest.raises(TypeError, match="n must be a whole number"):
            check_count("n", value)
    with pytest.raises(ValueError, match="n must be at least 1, got 0"):
        check_count("n", 0)


def test_a_file_is_replaced_where_chmod_is_refused(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "chmod", refuse)
    for content in (b"first", b"second"):
        with replacing(tmp_path / "file") as file:
            file.write(content)
    assert (tmp_path / "file").read_bytes() == b"second" and os.listdir(tmp_path) == ["file"]


def test_an_archive_reads_every_version_up_to_its_own(tmp_path):
    old, new = (Archive("notes", version, "a file of notes") for version in (1, 2))
    old.write(path := tmp_path / "file", {"title": "θ"}, {"x": np.arange(3)})
    header, arrays = new.read(path)
    assert (header["version"], header["title"], arrays["x"].tolist()) == (1, "θ", [0, 1, 2])
    with pytest.raises(ValueError, match="is not a song"):
        Archive("songs", 1, "a song").read(path)
    new.write(path, {}, {})
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        old.read(path)


def test_an_archive_with_any_byte_changed_is_whole_or_refused(tmp_path):
    archive = Archive("notes", 1, "a file of notes")
    archive.write(path := tmp_path / "file", {}, {"x": np.arange(3)})
    content, refused = path.read_bytes(), 0
    for place in range(len(content)):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1 << place % 8]) + content[place + 1 :])
        try:
            arrays = archive.read(path)[1]
        except ValueError as error:
            refused += 1
            assert str(path) in str(error)
        else:  # damage to the directory can hide an entry, which each reader then misses
            assert all(array.tolist() == [0, 1, 2] for array in arrays.values())
    assert refused > len(content) / 2


@pytest.mark.parametrize(("worked", "writing", "wait"), [(2, 0, 1), (100, 0, 10), (1000, 0, 30), (10, 3, 60)])
def test_the_wait_for_a_checkpoint_follows_the_work_done_and_the_cost(monkeypatch, worked, writing, wait):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: sum(clock))
    timer = CheckpointTimer()
    clock.append(worked)
    assert timer.is_due
    with timer.writing():
        clock.append(writing)
    clock.append(wait - 0.1)
    assert not timer.is_due
    clock.append(0.2)
    assert timer.is_due


@pytest.mark.parametrize("read", [lambda x: x, torch.Tensor.item])
def test_a_nested_map_gives_the_same_numbers_in_a_loop(read):
    mapped, x, y = Mapped((0, None), (None, 0)), torch.arange(2.0), torch.arange(3.0)
    assert torch.equal(mapped(lambda p, y: read(p["x"]) - y, {"x": x}, y), x[:, None] - y)
    assert (mapped.refusal is not None) == (read is torch.Tensor.item)


CUBE, PLACES, ORDER = torch.arange(27.0).view(3, 3, 3), torch.tensor([0, 2, -1, 1]), torch.tensor([2, 0, 1])


@pytest.mark.parametrize(
    "read",
    [
        lambda x, k: x[k],
        lambda x, k: x[..., k.int(), None],
        lambda x, k: x[k, :, 1 - k.abs()],
        lambda x, k: x[k, :, ORDER],
        lambda x, k: x[[1, 2, 0], :, k],
        lambda x, k: x[CUBE[0] > 3, k],
    ],
)
def test_an_integer_for_each_item_indexes_as_in_a_loop(read):
    mapped, cubes = Mapped((0, None), (None, 0)), torch.stack([CUBE, -CUBE])
    assert torch.equal(mapped(read, cubes, PLACES), mapped.loop(read, cubes, PLACES))
    assert mapped.refusal is None


def writes_through_a_row(x, k):
    x[k][0] = -1
    return x


def writes_under_a_row(x, k):
    row = x[k]
    x += 1
    return row


def writes_beside_an_array(x, k):
    x[k, :, ORDER] = CUBE[0]
    return x


@pytest.mark.parametrize("write", [writes_through_a_row, writes_under_a_row, writes_beside_an_array])
def test_a_write_at_an_integer_for_each_item_is_as_in_a_loop(write):
    def function(k):
        return write(CUBE + k, k)

    assert torch.equal(Mapped()(function, PLACES), torch.stack([function(k) for k in PLACES]))
