"""A worker's side of a sync. Calls arrive on its main thread, between the engine's steps."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from ..errors import ResendError
from ..net.threads import spawn
from ..wire.attendant import Attendant
from ..wire.checksum import matches
from ..wire.label import ADAPTER_PATH, BROKEN, STALE, Label
from ..wire.layout import Layout, Manifest
from ..wire.link import Message
from ..wire.receiver import Receiver
from . import adapters, compat
from .ballot import Ballot
from .loader import Loader, Stash
from .rescue import announce, rescue


def agent_of(worker: compat.Worker) -> Agent:
    if not hasattr(worker, "_torchrl_vllm_agent"):
        worker._torchrl_vllm_agent = Agent(worker)
    return worker._torchrl_vllm_agent


class Agent(Attendant):
    """Knows what this worker's model holds.

    Attributes:
        loaded: The trainer's snapshot that it holds; None when that is not known for certain.
    """

    def __init__(self, worker: compat.Worker) -> None:
        super().__init__(torch.device(worker.device))
        self.loaded: int | None = None
        self.pristine = True
        self._worker = worker
        self._loader: Loader | None = None
        self._adapter: adapters.MemoryAdapter | None = None
        self._stash: tuple[Stash, dict[str, torch.Tensor]] | None = None
        self._paused_server: Message | None = None
        self._server: Message | None = None
        self._ballot = Ballot(compat.quantizing_group(worker))
        self._weights_asleep: bool | None = None  # Unknown at first: it may have slept before we were here.
        self._sleep, self._wake_up = worker.sleep, worker.wake_up
        worker.sleep, worker.wake_up = self._sleep_and_forget, self._wake_up_and_note
        compat.prepare(worker)

    def call(self, message: Message) -> Message:
        if message["op"] == "describe":  # A handle asks this, with no trainer connected.
            return {"label": self.label, "sampling": compat.sampling_fields(), "asleep": self._weights_asleep}
        return super().call(message)

    def _sleep_and_forget(self, *args: Any, **kwargs: Any) -> Any:
        self.forget()
        self._weights_asleep = True
        self.label = str(Label.parse(self.label)._replace(state=STALE))
        if self._server is not None:
            spawn(announce, self._server, self.label, name="announce")
        return self._sleep(*args, **kwargs)

    def _wake_up_and_note(self, tags: list[str] | None = None) -> None:
        self._wake_up(tags)
        if tags is None or "weights" in tags:
            self._weights_asleep = False

    @functools.cached_property
    def _quantization(self) -> str:
        return compat.describe_quantization(self._worker)

    def forget(self, _: Message | None = None) -> None:
        """Make the next sync load everything."""
        self.loaded, self.pristine = None, False

    def hello(self) -> Message:
        if self._paused_server is not None:
            raise ResendError("it is recovering from its last trainer's death")
        self._loader = self.loaded = None
        on_gpu = self._device.type == "cuda"
        return {
            "rank": compat.rank_of(self._worker),
            "gpu": str(torch.cuda.get_device_properties(self._device).uuid) if on_gpu else None,
            "vllm": compat.version(),
            "model": {**compat.describe_model(self._worker), "checkpoint_quantization": self._quantization},
        }

    def staging_operations(self) -> dict[str, Callable[[Message], Any]]:
        return {"window": self._window, "adopt": self._adopt, "forget": self.forget}

    def op_agree(self, session: Receiver, message: Message) -> Message:
        loader = Loader(self._worker, Manifest.from_json(message["manifest"]))
        loader.keep_step = self._ballot.unanimous
        self._loader = loader
        problem = adapters.adapter_problem(self._worker, message["adapter"]) if message["adapter"] else None
        return {"plan": dataclasses.asdict(loader.plan), "adapter_problem": problem}

    def _adopt(self, message: Message) -> bool:
        """Take a snapshot as loaded if it equals the checkpoint that this worker still holds."""
        if not self.pristine or self._loader is None or self._checkpoint_was_rewritten():
            return False
        specs = {spec.name: spec for spec in Layout.from_json(message["layout"]).specs}
        wanted = {alias: name for name, aliases in self._loader.feeds.items() for alias in aliases}
        for alias, tensor in compat.checkpoint_weights(self._worker):
            name = wanted.pop(alias, None)
            if name and not matches(tensor.to(specs[name].dtype), message["checksums"][name]):
                return False
        if not wanted:
            self.loaded = message["id"]
        return not wanted

    def _checkpoint_was_rewritten(self) -> bool:
        folder = Path(self._worker.vllm_config.model_config.model)
        started = psutil.Process(os.getpid()).create_time() + 1  # The start time is rounded down.
        return folder.is_dir() and any(file.stat().st_ctime > started for file in folder.iterdir())

    def op_stash(self, session: Receiver, message: Message) -> None:
        self._stash = (
            Stash(compat.model_of(self._worker)),
            copy.deepcopy(self._adapter.tensors if self._adapter else {}),
        )

    def op_commit(self, session: Receiver, order: Message) -> None:
        """The engine is paused, with its weights awake and its cache empty."""
        self._weights_asleep = False
        with self._ballot.voting(), compat.borrowing_kv_cache(self._worker, is_empty=True):
            self._commit(session, order)

    def _commit(self, session: Receiver, order: Message) -> None:
        """Whatever can fail without touching the model comes first."""
        label = Label.parse(order["label"])
        broken = str(Label.parse(order["before"])._replace(state=BROKEN))
        shadow = order.get("adapter") and session.shadow("adapter", order["adapter"])
        adapter = shadow.segment.views(shadow.layout) if shadow else {}
        if order.get("restore"):
            assert self._stash is not None
            self._touch(broken)
            self._stash[0].restore()
            adapter, self._stash = self._stash[1], None
        elif order["streaming"]:
            self._load_stream(session, broken)
        elif not self._ballot.unanimous(order["weights"] == self.loaded):
            self._load_shadow(session, order, broken)
        self.label = broken
        self.loaded = order.get("weights")
        compat.drop_adapters(self._worker)
        if label.adapter and not (self._adapter and self._adapter.refill(adapter)):
            self._adapter = adapters.MemoryAdapter(self._worker, ADAPTER_PATH, adapter)
        if shadow:
            shadow.check()
        self.label = order["label"]

    def _touch(self, broken: str) -> None:
        self.forget()
        self.label = broken

    def _load_shadow(self, session: Receiver, order: Message, broken: str) -> None:
        assert self._loader is not None
        shadow = session.shadow("weights", order["weights"])
        incremental = self._ballot.unanimous(order["base"] is not None and order["base"] == self.loaded)
        names = self._loader.plan.closure(order["changed"] if incremental else None)
        self._touch(broken)
        self._loader.load(names, ((name, shadow.tensor(name)) for name in names), session.tick)
        shadow.check()  # A worker that froze half-way may have read on in a later version.

    def _load_stream(self, session: Receiver, broken: str) -> None:
        assert self._loader is not None
        with session.streaming() as (task, tensors):
            if task["base"] not in (None, self.loaded):
                raise ResendError("the stream leaves out layers that this worker lacks")
            names = [spec.name for spec in task["layout"].specs]
            self._touch(broken)
            self._loader.load(names, tensors, session.tick)

    def _window(self, message: Message) -> None:
        """The trainer is about to pause our server over HTTP, or has resumed it."""
        self._paused_server = message["server"]
        self._server = message["server"] or self._server

    def trainer_lost(self) -> None:
        try:
            if self._paused_server is not None:
                rescue(self._paused_server)
        finally:
            self._paused_server = None
