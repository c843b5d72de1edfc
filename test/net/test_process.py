"""Children: what goes with them, and what stays."""

import contextlib
import mmap
import os
import re
import signal
import tempfile
import time
from pathlib import Path

import pytest
from helpers import run_python, wait_until

from torchrl_vllm.net.process import Child, ChildError

BODY = """
import contextlib, mmap, time
from pathlib import Path
from torchrl_vllm.net import process

@contextlib.contextmanager
def body(theirs, own, hang):
    with open(theirs, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    process.remove_with_child(own)
    print("last words")
    Path(own).touch()
    time.sleep(hang)
    yield len(memory)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "child_body.py").write_text(BODY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        theirs, own = Path(folder) / "model.safetensors", Path(folder) / "own"
        theirs.write_bytes(bytes(mmap.PAGESIZE))

        def start(hang):
            child = Child("child_body:body", {"theirs": theirs, "own": str(own), "hang": hang}, keep_log=True)
            wait_until(own.exists, 120)
            return child

        yield start
        assert theirs.exists() and not own.exists()


@pytest.mark.parametrize("hang", [0, 600])
def test_closing_removes_only_what_the_child_recorded(start, hang, tmp_path):
    with contextlib.closing(start(hang)):
        time.sleep(0.2)
    assert not [*tmp_path.glob("trv-*"), *tmp_path.glob("*.log")]


def test_a_killed_child_is_explained_and_its_log_kept(start):
    child = start(600)
    os.kill(child.pid, signal.SIGKILL)
    with pytest.raises(ChildError, match=r"(?s)killed by SIGKILL.*last words") as failure:
        child.ready(60)
    assert Path(re.search(r"kept at (\S+)", str(failure.value))[1]).read_text() == "last words\n"


LISTENING_RAY = """
import socket, threading, time
import hosts
from pyroute2 import IPRoute

hosts.enter()
with IPRoute() as ip:  # In this namespace every address is our own, so whatever is asked arrives here.
    ip.route("add", dst="0.0.0.0/0", type="local", scope="host", oif=1, table=255)
asked = []
web = socket.create_server(("", 80))
threading.Thread(target=lambda: asked.append(web.accept()[0].recv(99)), daemon=True).start()
from torchrl_vllm.net.ray import start_ray

start_ray(num_cpus=1)
import psutil, ray

assert ray.get(ray.remote(lambda: 1).remote()) == 1
time.sleep(3)
print(asked, [p.pid for p in psutil.Process().children(True) if "UsageStatsHead" in " ".join(p.cmdline())])
"""


@pytest.mark.slow
def test_a_private_ray_asks_no_cloud_and_writes_nothing_at_home(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "script.py").write_text(LISTENING_RAY)
    assert run_python(tmp_path / "script.py", env={"HOME": str(tmp_path / "home")}).stdout.endswith("[] []\n")
    assert not list((tmp_path / "home").iterdir())
