"""Servers that write a store or follow one, in their own processes."""

import logging
import os
import pickle
import signal
import threading
import time

import pytest
import torch
from helpers import is_gone, run_python, wait_until
from store_parts import fill, pid_of, same, steps

from torchrl_vllm import ParameterServer, StoreError, SyncError
from torchrl_vllm.store.objects import Objects
from torchrl_vllm.store.reader import StoreReader


def test_a_writer_that_is_killed_goes_on_and_a_second_is_refused(url):
    every = list(steps(8))
    writer = ParameterServer(store=url)
    with ParameterServer(follow=url) as follower:
        with pytest.raises(StoreError, match="There is no version at"):
            follower.weights()
        assert [writer.publish(tensors) for tensors in every[:3]] == [1, 2, 3]
        assert same(writer.weights(2), every[1]) and same(writer.weights(), every[2])
        with pytest.raises(StoreError, match=f"another writer, process {pid_of(writer)}"):
            ParameterServer(store=url)
        with pytest.raises(StoreError, match="only follows"):
            follower.publish(every[0])
        wait_until(lambda: follower.version == 3)
        writer.publish(every[3])
        os.kill(pid_of(writer), signal.SIGKILL)
        with pytest.raises(StoreError, match="may not be stored"):
            writer.close()
        with ParameterServer(store=url) as writer:
            assert writer.version in (3, 4) and same(writer.weights(), every[writer.version - 1])
            for tensors in every[writer.version :]:
                writer.publish(tensors)
        copy = pickle.loads(pickle.dumps(follower))
        assert all(same(copy.weights(n), every[n - 1]) for n in range(8, 0, -1))
        assert StoreReader(url).record(8).origin == 1


def test_a_slow_or_absent_store_costs_no_version_and_publish_waits_only_behind_four(s3, caplog):
    from s3_mock import SECRET

    caplog.set_level(logging.DEBUG)
    every, gate = list(steps(8)), threading.Event()
    with ParameterServer(follow=s3.url) as follower, ParameterServer(store=s3.url) as writer:
        s3.before = lambda method, path: "/parts/" in path and gate.wait(60)
        for tensors in every[:4]:
            writer.publish(tensors)
        assert follower.version == 0
        threading.Timer(1, gate.set).start()
        assert writer.publish(every[4]) == 5 and gate.is_set()
        back = s3.away_for(1.5)
        for tensors in every[5:]:
            writer.publish(tensors)
        s3.before = lambda method, path: time.sleep(0.02)
        writer.close()
        back.join()
        assert all(same(follower.weights(n), every[n - 1]) for n in range(1, 9))
    assert SECRET not in caplog.text


@pytest.mark.slow
def test_a_store_that_never_answers_or_is_not_there_is_an_error(s3, tmp_path, caplog):
    first, second, third = steps(3)
    writer, gate = ParameterServer(store=s3.url, timeout=2), threading.Event()
    writer.publish(first)
    wait_until(StoreReader(s3.url).newest)
    pid, s3.before = pid_of(writer), lambda method, path: "/parts/" in path and (gate.wait(60), 1 / 0)
    assert [writer.publish(second), writer.publish(third)] == [2, 3]
    with pytest.raises(
        StoreError, match=r"Versions 2, 3 could not be stored\. Cannot write s3://.* within 2 s"
    ):
        writer.close()
    gate.set()
    assert is_gone(pid) and "Version 2 is not stored yet" in caplog.text and StoreReader(s3.url).newest() == 1
    with pytest.raises(StoreError, match=r"Cannot write s3://no-such-bucket/.*bucket does not exist"):
        ParameterServer(store="s3://no-such-bucket/run")
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=r"(?i)not a (folder|directory)"):
        Objects(tmp_path / "file", 5).write("a/b", b"")


FULL_DISK = """
import os, subprocess, sys, pytest
from pathlib import Path
from helpers import wait_until
from store_parts import same, steps
from torchrl_vllm import ParameterServer, StoreError
from torchrl_vllm.store.reader import StoreReader

subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk := sys.argv[1]], check=True)

def fill_up():
    with pytest.raises(OSError):
        Path(disk, "ballast").write_bytes(bytes(2 << 20))

every, store = list(steps(7)), f"{disk}/store"
server = ParameterServer(store=store)
server.publish(every[0])
server.publish(every[1])
wait_until(lambda: StoreReader(store).newest() == 2)
fill_up()
assert [server.publish(tensors) for tensors in every[2:6]] == [3, 4, 5, 6]
with pytest.raises(StoreError, match="Versions 3, 4, 5, 6 could not be stored.*No space left"):
    server.publish(every[6])
assert StoreReader(store).newest() == 2
os.unlink(f"{disk}/ballast")
assert server.publish(every[6]) == 7
server.close()
assert all(same(StoreReader(store).rebuild(n).tensors(), every[n - 1]) for n in range(1, 8))
"""


@pytest.mark.slow
def test_a_full_disk_is_reported_and_loses_nothing_once_there_is_room(tmp_path):
    done = run_python("-c", FULL_DISK, tmp_path, prefix=["unshare", "-rm"])
    assert "Version 3 is not stored yet" in done.stderr


@pytest.mark.slow
def test_a_program_that_ends_without_closing_stores_all(s3):
    s3.before = lambda method, path: "/parts/" in path and time.sleep(0.5)
    script = (
        "import sys, store_parts, torchrl_vllm\nserver = torchrl_vllm.ParameterServer(store=sys.argv[1])\n"
    )
    run_python("-c", f"{script}list(map(server.publish, store_parts.steps(4)))", s3.url)
    assert StoreReader(s3.url).newest() == 4


def test_a_damaged_version_leaves_the_older_ones_and_the_next_is_stored_whole(tmp_path, caplog):
    *every, last = steps(4)
    fill(tmp_path, every)
    (part := tmp_path / StoreReader(tmp_path).record(3).name.part("delta", 0)).unlink()
    with ParameterServer(follow=tmp_path) as follower:
        assert follower.version == 0 and f"stay at version 0. {part} is missing" in caplog.text
        for version in (None, 3):
            with pytest.raises(StoreError, match=f"{part} is missing"):
                follower.weights(version)
        assert same(follower.weights(2), every[1])
        with ParameterServer(store=tmp_path) as writer:
            assert writer.publish(last) == 4 and "The next version is stored whole" in caplog.text
        wait_until(lambda: follower.version == 4)
        assert same(follower.weights(), last)


def test_without_a_store_a_server_has_its_latest_version_in_the_dtype_asked_for():
    tensors = {"w": torch.randn(5, 3), "count": torch.tensor([1 << 40])}
    with ParameterServer(dtype=torch.bfloat16) as server:
        assert [server.publish(tensors), server.publish(tensors)] == [1, 2]
        assert same(server.weights(2), {**tensors, "w": tensors["w"].bfloat16()})
        with pytest.raises(SyncError, match="only version 2, not 1"):
            server.weights(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": "a", "follow": "b"}, "takes no store"),
        ({"follow": "a", "dtype": "bfloat16"}, "takes no store or dtype"),
        ({"keep_versions": 3}, "needs store="),
        ({"store": "a", "keep_versions": 0}, "at least 1"),
        ({"store": "a", "dtype": "bf16"}, "one of 'bfloat16'"),
    ],
)
def test_options_that_make_no_sense(options, message):
    with pytest.raises(ValueError, match=message):
        ParameterServer(**options)
