"""The one place that starts child processes. A child, and all that it starts, ends with its parent."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

_GRACE_SECONDS = 10.0


class ChildError(RuntimeError):
    """A child process did not come up."""


class Child:
    """Runs ``target``, a context manager named ``module:function``, in a process group of its own.

    The value that the context manager yields comes back from :meth:`ready` as JSON. The child leaves the
    context when it is closed, or when this process dies.
    """

    def __init__(
        self,
        target: str,
        arguments: Mapping[str, Any],
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
    ) -> None:
        request = pickle.dumps(dict(arguments))
        self._folder = Path(tempfile.mkdtemp(prefix="trv-"))
        (self._folder / "arguments").write_bytes(request)
        read, write = os.pipe()
        self._pipe = open(read, "rb")  # noqa: SIM115 - closed by the finalizer
        environment = {
            **os.environ,
            **(env or {}),
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": str(self._folder),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        }
        self._log = log or self._folder / "log"
        with open(self._log, "ab") as file:
            output = None if os.environ.get("TORCHRL_VLLM_CHILD_OUTPUT") == "1" else file
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    __name__,
                    target,
                    str(self._folder),
                    str(write),
                    str(os.getpid()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(write,),
                env=environment,
                start_new_session=True,
            )
        os.close(write)
        self.pid = self._process.pid
        self._stop = weakref.finalize(self, _stop, self._process, self._folder, self._pipe, os.getpid())

    def close(self) -> None:
        """End the child. Dropping the last reference to it, or exiting, does the same."""
        self._stop()

    def ready(self, timeout: float) -> Any:
        """Wait for the child to come up. If it does not, end it and raise ChildError."""
        try:
            deadline = time.monotonic() + timeout
            poller = select.poll()
            poller.register(self._pipe, select.POLLIN)
            while not poller.poll(200) and self.alive:
                if time.monotonic() > deadline:
                    raise ChildError(f"it was not ready after {timeout:g} s.{self.log_tail()}")
            reply = json.loads((self._pipe.readline() if poller.poll(0) else b"") or b"{}")
            if "ready" not in reply:
                raise ChildError(f"{reply.get('error', 'it exited')}{self.log_tail()}")
        except BaseException:
            self.close()
            raise
        return reply["ready"]

    @property
    def alive(self) -> bool:
        return self.exit_code is None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def log_tail(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()
        return "\nIts last output:\n" + "\n".join(line[:400] for line in lines[-25:]) if lines else ""


def _shared_files(pid: int) -> set[str]:
    """The files in /dev/shm that a process and its descendants have mapped."""
    files: set[str] = set()
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(OSError):
                maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
                files.update(line[line.index("/dev/shm/") :] for line in maps if " /dev/shm/" in line)
    return files


def _sweep(folder: Path) -> None:
    """Remove what a killed child could not."""
    with contextlib.suppress(OSError, ValueError):
        for name in json.loads((folder / "shared").read_text()):
            Path(name).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def _kill_group(group: int) -> None:
    """Python's resource tracker is spared: it removes the others' semaphores once they are gone, and exits."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and pid != os.getpid():
                member = psutil.Process(pid)
                tracker = "resource_tracker" in " ".join(member.cmdline())
                member.send_signal(signal.SIGCONT if tracker else signal.SIGKILL)


def _stop(process: subprocess.Popen[bytes], folder: Path, pipe: Any, owner: int) -> None:
    if os.getpid() != owner:
        return  # A forked copy owns nothing.
    process.terminate()
    process.send_signal(signal.SIGCONT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS + 2)
    _kill_group(process.pid)
    process.wait(_GRACE_SECONDS)
    pipe.close()
    _sweep(folder)


def imports_done() -> None:
    """A child collects garbage as usual from here on. One that works before it is ready calls this itself."""
    gc.freeze()
    gc.set_threshold(700)


def _main(target: str, folder: Path, pipe: int, parent: int) -> None:
    stop, up, down = threading.Event(), threading.Event(), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    os.set_inheritable(pipe, False)

    def watch() -> None:
        while not stop.wait(0.2) and os.getppid() == parent:
            pass
        stop.set()
        if up.is_set():
            down.wait(_GRACE_SECONDS)
        else:
            (folder / "shared").write_text(json.dumps(sorted(_shared_files(os.getpid()))))
        if os.getppid() != parent:
            _sweep(folder)
        _kill_group(os.getpid())
        os._exit(0)

    watcher = threading.Thread(target=watch, name="torchrl-vllm-parent-watch")
    watcher.start()
    try:
        module, name = target.split(":")
        arguments = pickle.loads((folder / "arguments").read_bytes())  # Written by our parent, mode 0700.
        gc.set_threshold(100_000)  # Collecting during large imports costs seconds, and frees nothing.
        with getattr(importlib.import_module(module), name)(**arguments) as value:
            imports_done()
            (folder / "shared").write_text(json.dumps(sorted(_shared_files(os.getpid()))))
            up.set()
            os.write(pipe, json.dumps({"ready": value}).encode() + b"\n")
            while not stop.is_set():
                time.sleep(0.05)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()
        with contextlib.suppress(OSError):
            os.write(pipe, json.dumps({"error": f"{type(error).__name__}: {error}"}).encode() + b"\n")
    down.set()
    stop.set()
    watcher.join()


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
