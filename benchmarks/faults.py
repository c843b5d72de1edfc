"""Fault injection inside real vLLM workers, for the chaos campaign and the tests.

An engine started with ``options(folder)`` loads this module in each worker. ``arm`` then plants one fault,
which fires the next time that worker passes through the phase.
"""

import contextlib
import os
import signal
import time
from pathlib import Path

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


def _install(folder):
    from torchrl_vllm.wire import receiver, stream
    from torchrl_vllm.worker import compat, loader

    (folder / f"worker-{os.getpid()}").touch()
    sessions = []

    def planted(phase):
        with contextlib.suppress(FileNotFoundError):
            return (folder / f"{os.getpid()}-{phase}").read_text()

    def fire(phase, bucket=None):
        action = planted(phase)
        if action is None or disarm(folder, os.getpid(), phase):
            return bucket
        if action == "raise":
            raise RuntimeError("an injected fault")
        if action == "flip":
            bucket = bucket.clone()
            bucket[len(bucket) // 2] ^= 4
        elif action == "cut":
            sessions[-1].link.close()
        elif action == "hang":
            marker = folder / f"hanging-{os.getpid()}"
            marker.touch()
            while marker.exists():
                time.sleep(0.05)
        else:
            # To this thread: a signal to the process lets it run on until the main thread is scheduled.
            signal.raise_signal({"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[action])
        return bucket

    start, verify, drop = receiver.Receiver.start, stream.verify, compat.drop_adapters
    dry_run, load, repack = loader.dry_run, loader.Loader.load, compat.repack

    def load_with_faults(self, names, tensors, *tick):
        def halfway():
            for index, item in enumerate(tensors):
                if index == len(names) // 2:
                    fire("load")
                if "layers.1.mlp.down_proj" not in item[0] or planted("always") != "stale_layer":
                    yield item

        load(self, names, halfway(), *tick)

    def start_and_remember(self, hello):
        sessions[:] = [self]
        start(self, hello)

    share = receiver.Receiver._share
    receiver.Receiver._share = lambda self, task: (
        (planted("receive") != "flip" and fire("receive")) or share(self, task)
    )
    receiver.Receiver.start = start_and_remember
    stream.verify = lambda bucket, header: verify(fire("receive", bucket), header)
    loader.dry_run = lambda *arguments: fire("agree") or dry_run(*arguments)
    loader.Loader.load = load_with_faults
    compat.drop_adapters = lambda worker: fire("finish") or drop(worker)
    compat.repack = lambda layer: planted("always") == "stale_head" or repack(layer)


class Hooks:
    """vLLM imports this class in each worker, which is all that it is for."""


if VARIABLE in os.environ:
    _install(Path(os.environ[VARIABLE]))
