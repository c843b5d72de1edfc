"""Directories and dumps that the first release wrote. ``replay_format_1.py`` made them."""

import itertools
import json
import os
import tarfile
from pathlib import Path

import pytest
import torch
from replay_format_1 import CASES, dense, ragged
from tensordict import NonTensorStack

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError


def unpack(folder):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def check(buffer, make, expected):
    stored = buffer[:].unbind(0)
    assert [int(row["id"]) for row in stored] == expected
    for row in stored:
        given = make([int(row["id"])])[0]
        assert type(row.get("history", None)) is type(given.get("history", None))
        for key, value in given.items(True, True, is_leaf=lambda kind: issubclass(kind, torch.Tensor)):
            assert row[key].equal(value)
        assert (row["text"], row["more"]) == (given["text"], given["more"])
        assert "history" not in given or list(row["history"].content) == list(given["history"].content)


@pytest.mark.parametrize("name", CASES)
def test_it_opens_whole_and_takes_new_rows(tmp_path, name):
    make, options = CASES[name]
    folder = unpack(tmp_path) / name
    before = json.loads((folder / "replay.json").read_text())
    with ReplayBufferNode(5, scratch_dir=folder, **options) as node:
        check(node, make, [5, 6, 2, 3, 4])
        assert node.write_count == 7 and node.generations_of(range(5)).tolist() == [5, 6, 2, 3, 4]
        if name == "consumed":
            assert sorted(node.sample(5)["id"].tolist()) == [5, 6]
        if name == "prioritized":
            assert set(node.sample(20)["id"].tolist()) == {3}
        assert node.extend(make([7])).tolist() == [2]
    with ReplayBufferNode(5, scratch_dir=folder, **options) as node:
        check(node, make, [5, 6, 7, 3, 4])
    after = json.loads((folder / "replay.json").read_text())
    assert (before["format"], after["format"]) == (1, 3)
    assert all(before[key] == after[key] for key in ("id", "token", "port"))


@pytest.mark.parametrize(("name", "make"), [("ragged-dump", ragged), ("prioritized-dump", dense)])
def test_a_dump_loads_and_stays_as_it_was(tmp_path, name, make):
    folder = unpack(tmp_path) / name
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with ReplayBufferNode(8) as node:
        node.extend(make([0, 1]))
        node.loads(folder)
        check(RemoteReplayBuffer(node.serve()), make, [2, 3, 4, 5, 6])
        assert node.sample(3, layout="jagged")["reward"].shape == (3, 1)
        assert isinstance(node.sample(3, layout="padded").get("text"), NonTensorStack)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_migration_that_is_killed_at_any_step_loses_nothing(tmp_path):
    for number in itertools.count():
        folder = unpack(tmp_path / str(number)) / "ragged"
        if not (pid := os.fork()):
            steps = itertools.count()
            for name in ("replace", "rename", "fsync", "rmdir"):
                real = getattr(os, name)
                setattr(os, name, lambda *a, f=real: os._exit(1) if next(steps) == number else f(*a))  # noqa: B023
            try:
                ReplayBufferNode(5, scratch_dir=folder)
            finally:
                os._exit(0)
        killed = os.waitpid(pid, 0)[1]
        with ReplayBufferNode(5, scratch_dir=folder) as node:
            check(node, ragged, [5, 6, 2, 3, 4])
        if not killed:
            break
    assert number > 20


def test_a_cut_directory_is_not_converted(tmp_path):
    folder = unpack(tmp_path) / "ragged"
    os.truncate(folder / "heap", 100)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ReplayError, match="heap"):
        ReplayBufferNode(5, scratch_dir=folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
