"""Fault injection inside real vLLM workers, for the chaos campaign and the tests.

An engine started with ``options(folder)`` loads this module in each worker. ``arm`` then plants one fault,
which fires the next time that worker passes through the phase.
"""

import contextlib
import functools
import gc
import os
import signal
import time
import typing
from pathlib import Path

import gpu_layout
import psutil

PHASES = ("agree", "receive", "load", "finish")
VARIABLE = "TORCHRL_VLLM_FAULTS"


def options(folder):
    env = {VARIABLE: str(folder), "TORCHINDUCTOR_CACHE_DIR": str(Path(folder) / "compiled")}
    return {"worker_extension_cls": "faults.Hooks", "env": env}


def worker_pids(folder, pid):
    """The workers of the engine with this process id, in the order they started."""
    family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    return [member for member in sorted(family) if (Path(folder) / f"worker-{member}").exists()]


def arm(folder, pid, phase, action):
    """``action`` is kill, freeze, hang, raise, cut, flip (when receiving), stale_head or stale_layer."""
    draft = Path(folder) / "draft"
    draft.write_text(action)
    draft.rename(Path(folder) / f"{pid}-{phase}")


def disarm(folder, pid, phase):
    """Remove the fault. Returns whether it had fired."""
    try:
        (Path(folder) / f"{pid}-{phase}").unlink()
    except FileNotFoundError:
        return True
    return False


def thaw(folder, pid):
    (Path(folder) / f"hanging-{pid}").unlink(missing_ok=True)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


def install(folder):
    """Have this process, a worker or a rank, look for a planted fault at each of the package's fault points."""
    from torchrl_vllm.wire import fault_points

    (folder / f"worker-{os.getpid()}").touch()
    for point in typing.get_args(fault_points.Point):
        fault_points.planted[point] = functools.partial(_fire, folder, point)


def _planted(folder, phase):
    with contextlib.suppress(FileNotFoundError):
        return (folder / f"{os.getpid()}-{phase}").read_text()


def _fire(folder, phase, data):
    from torchrl_vllm.net.link import Link

    action = _planted(folder, phase)
    if action is None or (action == "flip" and not data) or disarm(folder, os.getpid(), phase):
        return
    if action == "raise":
        raise RuntimeError("an injected fault")
    if action == "flip":
        data[0] ^= 4
    elif action == "cut":
        for link in (found for found in gc.get_objects() if type(found) is Link):
            link.close(ConnectionError("an injected fault"))
    elif action == "hang":
        marker = folder / f"hanging-{os.getpid()}"
        marker.touch()
        while marker.exists():
            time.sleep(0.05)
    else:
        # To this thread: a signal to the process lets it run on until the main thread is scheduled.
        signal.raise_signal({"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[action])


def _install_silent_faults(folder):
    """Loads that go wrong without an error, for `torchrl-vllm check` to find."""
    from torchrl_vllm.worker import compat, loader

    load, repack = loader.Loader.load, compat.repack

    def load_but_for_one(self, names, tensors, *tick):
        stale = _planted(folder, "always") == "stale_layer"
        load(
            self,
            names,
            (item for item in tensors if not (stale and "layers.1.mlp.down_proj" in item[0])),
            *tick,
        )

    loader.Loader.load = load_but_for_one
    compat.repack = lambda layer: _planted(folder, "always") == "stale_head" or repack(layer)


class Hooks:
    """vLLM imports this class in each worker, which is all that it is for."""


if gpu_layout.VARIABLE in os.environ:
    gpu_layout.install()
if VARIABLE in os.environ:
    gc.freeze()  # A worker collects when a trainer leaves, and would walk over all of vLLM each time.
    install(Path(os.environ[VARIABLE]))
    _install_silent_faults(Path(os.environ[VARIABLE]))
