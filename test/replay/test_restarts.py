"""What a folder remembers, and what it can prove after a power loss."""

import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import wait_until
from tensordict import TensorDict, lazy_stack
from torchrl.data import RandomSampler, SamplerWithoutReplacement, TensorDictMaxValueWriter
from torchrl.objectives.llm import MCAdvantage

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError
from torchrl_vllm.replay.node import sealer
from torchrl_vllm.replay.storage import ledger, recovery

ONCE = {"consume_after_n_samples": 1}


def rows(ids):
    return lazy_stack([TensorDict(id=i, tokens=torch.full((200 + i % 7 * 90,), i), note=str(i)) for i in ids])


def checked_ids(buffer):
    stored = buffer[:].unbind(0)
    assert all(row["tokens"].equal(rows([int(row["id"])])[0]["tokens"]) for row in stored)
    assert all(row["note"] == str(int(row["id"])) for row in stored)
    return [int(row["id"]) for row in stored]


@pytest.mark.slow
def test_serve_reads_a_folder_as_it_was_read_before(tmp_path):
    with ReplayBufferNode(4, scratch_dir=tmp_path, **ONCE) as node:
        node.extend(rows(range(4)))
        node.sample(1, order="oldest")
        with node.take(2, step=1, order="oldest"):
            pass
    command = [sys.executable, "-m", "torchrl_vllm", "replay", "serve", "--scratch_dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            buffer = RemoteReplayBuffer(server.stdout.readline().strip())
            with pytest.raises(TimeoutError):
                buffer.extend(rows([4, 5]), timeout=0)
            assert buffer.stats()["held"] == 2 and buffer.sample(4)["id"].tolist() == [3]
        finally:
            server.kill()


def test_options_are_remembered_until_others_are_given(tmp_path):
    with ReplayBufferNode(4, scratch_dir=tmp_path / "a", alpha=1.0, beta=0.5, priority_key="id") as node:
        node.extend(rows([0, 9]))
    with ReplayBufferNode(4, scratch_dir=tmp_path / "a") as node:
        assert set(node.sample(20)["id"].tolist()) == {9} and node.sampler.beta == 0.5
    with ReplayBufferNode(4, scratch_dir=tmp_path / "a", sampler=RandomSampler()) as node:
        assert set(node.sample(99)["id"].tolist()) == {0, 9}
    ReplayBufferNode(4, scratch_dir=tmp_path / "b", writer=TensorDictMaxValueWriter(rank_key="id")).close()
    with pytest.raises(ReplayError, match="writer=TensorDictMaxValueWriter"):
        ReplayBufferNode(4, scratch_dir=tmp_path / "b")
    ReplayBufferNode(4, scratch_dir=tmp_path / "c", **ONCE).close()
    for options in ({"alpha": 0.5}, {"sampler": SamplerWithoutReplacement()}):
        with pytest.raises(ReplayError, match="would come again"):
            ReplayBufferNode(4, scratch_dir=tmp_path / "c", **options)


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def after_power_loss(moments, folder, rng):
    """Each file's size, and each of its pages, is as at any one of these moments."""
    folder.mkdir()
    for name in moments[-1]:
        size = len(rng.choice(moments)[name])
        pages = (rng.choice(moments)[name][at : at + 4096].ljust(4096, b"\0") for at in range(0, size, 4096))
        (folder / name).write_bytes(b"".join(pages)[:size])
    return folder


@pytest.mark.parametrize("options", [{}, {**ONCE, "drop_oldest": True}], ids=str)
def test_after_a_power_loss_every_row_is_whole_and_flushed_ones_are_there(
    tmp_path, monkeypatch, caplog, options
):
    with ReplayBufferNode(200, scratch_dir=tmp_path / "node", **options) as node:
        node.extend(rows(range(150)))
        node.flush()
        flushed, moments = snapshot(node.scratch_dir), []
        for first in range(150, 300, 30):
            node.extend(rows(range(first, first + 30)))
            moments.append(snapshot(node.scratch_dir))
    moments.append({**flushed, "state": moments[0]["state"]})  # That page is forced to disk before a change.
    monkeypatch.setattr(recovery, "boot_id", lambda: "the next")
    losses = []
    for seed in range(12):
        folder = after_power_loss(moments, tmp_path / str(seed), random.Random(seed))
        caplog.clear()
        with ReplayBufferNode(200) as other:
            other.loads(folder)
            with ReplayBufferNode(200, scratch_dir=folder) as node:
                kept, lost = checked_ids(node), node.stats()["lost_count"]
                assert sorted(kept) == checked_ids(other) and set(range(100, 150)) <= set(kept)
                assert f"{len(kept)} rows are proved whole and kept; {lost} could not" in caplog.text
                node.extend(rows(range(900, 1050)))
                assert set(checked_ids(node)) == {*sorted(kept)[-50:], *range(900, 1050)}
        losses.append(lost)
    assert all(losses)
    caplog.clear()
    with ReplayBufferNode(200, scratch_dir=after_power_loss([flushed], tmp_path / "flushed", random)) as node:
        assert checked_ids(node) == list(range(150)) and not caplog.text


def test_large_writes_are_sealed_afterwards_and_damage_shows_without_a_reboot(tmp_path, monkeypatch):
    monkeypatch.setattr(sealer, "_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(sealer, "_STEP_BYTES", 20_000)
    with ReplayBufferNode(50, scratch_dir=tmp_path / "node") as node:
        node.extend(rows(range(70)))
        node.update_if_present(index=torch.tensor([3]), generation=torch.tensor([53]), patch={"note": ["53"]})
        wait_until(lambda: not node._core._sealer.behind)
        for name in ("intact", "damaged"):
            shutil.copytree(node.scratch_dir, tmp_path / name)
    with open(tmp_path / "damaged" / "heap", "r+b") as heap:
        heap.seek(heap.read().index((40).to_bytes(8, "little") * 2))
        heap.write(b"x")
    with ReplayBufferNode(50, scratch_dir=tmp_path / "damaged") as node:
        assert checked_ids(node) == [*range(20, 40), *range(41, 70)] and node.stats()["lost_count"] == 1
    monkeypatch.setattr(recovery, "boot_id", lambda: "the next")
    with ReplayBufferNode(50, scratch_dir=tmp_path / "intact") as node:
        assert checked_ids(node) == [*range(50, 70), *range(20, 50)]


def test_a_flush_seals_every_row_although_the_node_grew_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setattr(sealer, "_STEP_ROWS", 4)
    with ReplayBufferNode(60, scratch_dir=tmp_path / "node") as node:
        behind = node._core._sealer
        with node._core.locked():
            behind.eager = False  # So that only this test takes its steps.
        node.extend(rows(range(20)))
        behind.step()
        node[:1] = rows([0])
        behind.step()
        with monkeypatch.context() as patch:
            patch.setattr(behind, "seals_for", lambda _, cells: behind._of(cells))
            node.extend(rows(range(20, 50)))
        node.flush()
        node.extend(rows([50]))
        shutil.copytree(node.scratch_dir, tmp_path / "copy")
    monkeypatch.setattr(recovery, "boot_id", lambda: "the next")
    with ReplayBufferNode(60, scratch_dir=tmp_path / "copy") as node:
        assert checked_ids(node) == list(range(50))


def test_a_flush_says_so_if_a_file_is_gone(tmp_path):
    with ReplayBufferNode(4, scratch_dir=tmp_path / "node") as node:
        node.extend(rows([0]))
        (node.scratch_dir / "heap").rename(tmp_path / "heap")
        with pytest.raises(ReplayError, match="Cannot force"):
            node.flush()
        (tmp_path / "heap").rename(node.scratch_dir / "heap")


def turns(*rewards, query="q"):
    def turn(reward):
        after = {"reward": torch.tensor([[float(reward)]]), "done": torch.ones(1, dtype=torch.bool)}
        return TensorDict(query=query, tokens=torch.arange(reward + 1), next=after)

    return lazy_stack([turn(reward) for reward in rewards])


def advantages(node):
    return {len(row["tokens"]) - 1: float(row["advantage"]) for row in node.storage[:].unbind(0)}


def by_hand(*rewards):
    values = torch.tensor(rewards).float()
    return pytest.approx(
        dict(zip(rewards, ((values - values.mean()) / values.std()).tolist(), strict=True)), abs=1e-4
    )


@pytest.mark.parametrize("where", ["client", "node", "node, in its process"])
def test_parts_that_await_their_advantages_outlive_the_node_and_a_full_buffer(tmp_path, port, where):
    def start():
        transform = None if where == "client" else MCAdvantage(4)
        node = ReplayBufferNode(4, scratch_dir=tmp_path, transform=transform, **ONCE)
        client = RemoteReplayBuffer(node.serve(port=port), transform=None if transform else MCAdvantage(4))
        return node, node if "process" in where else client

    for rewards in ([7, 8, 9], [0, 1], [2]):  # The first group has lost an episode.
        node, writer = start()
        with node:
            assert not len(writer.extend(turns(*rewards)))
    node, writer = start()
    with node:
        writer.extend(turns(1, 1, 1, 1, query="other"))
        with pytest.raises(TimeoutError):
            writer.extend(turns(5), timeout=0)
        node.sample(4)
        assert len(writer.extend(turns(3))) == 4 and advantages(node) == by_hand(0, 1, 2, 3)
        assert not list((tmp_path / "waiting").iterdir())


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_kill_around_the_commit_leaves_a_group_waiting_or_stored(tmp_path, moment):
    def start():
        return ReplayBufferNode(8, scratch_dir=tmp_path, transform=MCAdvantage(2))

    if not (pid := os.fork()):
        try:
            torch.set_num_threads(1)
            node, commit = start(), ledger.Ledger.commit
            node.extend(turns(0))
            ledger.Ledger.commit = lambda *a: os._exit((moment == "after" and commit(*a)) or 0)
            node.extend(turns(1))
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    with start() as node:
        node.extend(turns(2))
        assert advantages(node) == (by_hand(0, 2) if moment == "before" else by_hand(0, 1))
