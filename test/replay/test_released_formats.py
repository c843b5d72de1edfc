"""Directories and dumps that earlier releases wrote. ``replay_format_1.py`` and ``replay_format_2.py`` made them."""

import itertools
import json
import os
import tarfile
from pathlib import Path

import pytest
import replay_format_2
import torch
from helpers import killed_at_step
from replay_format_1 import CASES, dense, ragged
from tensordict import NonTensorStack

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError

each_format = pytest.mark.parametrize("format", [1, 2])


def unpack(folder, format):
    with tarfile.open(Path(__file__).with_name(f"format_{format}.tar.xz")) as archive:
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


@pytest.mark.parametrize(
    ("format", "name"), [*((1, name) for name in CASES), *((2, name) for name in replay_format_2.CASES)]
)
def test_it_opens_whole_and_takes_new_rows(tmp_path, format, name):
    make, options = CASES[name]
    folder = unpack(tmp_path, format) / name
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
    assert (before["format"], after["format"]) == (format, 3)
    assert all(before[key] == after[key] for key in ("id", "token", "port"))


@pytest.mark.parametrize(("name", "make"), [("ragged-dump", ragged), ("prioritized-dump", dense)])
@each_format
def test_a_dump_loads_and_stays_as_it_was(tmp_path, format, name, make):
    folder = unpack(tmp_path, format) / name
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with ReplayBufferNode(8) as node:
        node.extend(make([0, 1]))
        node.loads(folder)
        check(RemoteReplayBuffer(node.serve()), make, [2, 3, 4, 5, 6])
        assert node.sample(3, layout="jagged")["reward"].shape == (3, 1)
        assert isinstance(node.sample(3, layout="padded").get("text"), NonTensorStack)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("format", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_migration_that_is_killed_at_any_step_loses_nothing(tmp_path, format):
    for number in itertools.count():
        folder = unpack(tmp_path / str(number), format) / "ragged"
        killed = killed_at_step(number, ReplayBufferNode, 5, scratch_dir=folder)
        with ReplayBufferNode(5, scratch_dir=folder) as node:
            check(node, ragged, [5, 6, 2, 3, 4])
        if not killed:
            break
    assert number > 20


@each_format
def test_a_cut_directory_is_not_converted(tmp_path, format):
    folder = unpack(tmp_path, format) / "ragged"
    os.truncate(folder / "heap", 100)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ReplayError, match="heap"):
        ReplayBufferNode(5, scratch_dir=folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("how", ["opened", "loaded"])
def test_groups_and_held_rows_of_format_2_are_found(tmp_path, how):
    folder = unpack(tmp_path, 2) / "grouped"
    with ReplayBufferNode(
        12, scratch_dir=folder if how == "opened" else None, **replay_format_2.GROUPED
    ) as node:
        if how == "loaded":
            node.loads(f"{folder}-dump")
        check(node, dense, list(range(10)))
        assert node.stats()["held"] == 2
        node.rewind(1)
        node.extend(dense([10]).set("query", torch.tensor([3])))
        assert node.sample(groups=9, order="oldest")["id"].tolist() == [2, 3, 5, 6, 7, 8, 9, 10]


def test_a_folder_that_shows_consumed_rows_is_read_so_without_the_option(tmp_path):
    with ReplayBufferNode(5, scratch_dir=unpack(tmp_path, 1) / "consumed") as node:
        assert sorted(node.sample(5)["id"].tolist()) == [5, 6] and not len(node)
