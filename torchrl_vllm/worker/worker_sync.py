"""A worker's side of a sync. Calls arrive on its main thread, between the engine's steps."""

from __future__ import annotations

import collections
import functools
import os
import threading
from pathlib import Path

import psutil
import torch

from ..errors import ResendError
from ..net.messages import Message
from ..net.threads import spawn
from ..protocol import TensorSums
from ..protocol.engine import Restore, WorkerState
from ..protocol.state import Condition, ServingState
from ..protocol.workers import (
    Adopt,
    Agree,
    Agreement,
    Commit,
    Compare,
    FindForeignWeights,
    ForgetWeights,
    KeepStash,
    ModelInfo,
    ServerAccess,
    Share,
    WatchPause,
)
from ..wire import fault_points
from ..wire.checksum import matches
from . import adapters, compat
from .ballot import Ballot
from .draft import Loaders, draft_layers
from .endpoint import Endpoint
from .imprint import Imprint
from .loader import Stash
from .patcher import Patcher
from .receiver import Receiver
from .rescue import announce, rescue, restore


def has_sync(worker: compat.Worker) -> bool:
    return hasattr(worker, "_torchrl_vllm_sync")


def sync_of(worker: compat.Worker) -> WorkerSync:
    if not has_sync(worker):
        worker._torchrl_vllm_sync = WorkerSync(worker)
    return worker._torchrl_vllm_sync


class WorkerSync(Endpoint):
    """Knows what this worker's model holds.

    Attributes:
        loaded: The trainer's snapshot that it holds; None when that is not known for certain.
    """

    def __init__(self, worker: compat.Worker) -> None:
        super().__init__(torch.device(worker.device))
        self.loaded: int | None = None
        self.pristine = True
        self._worker = worker
        self._loader: Loaders | None = None
        self._patcher = Patcher(worker, self._device)
        self._model_lock = threading.Lock()  # The staging thread reads the parameters for a patch.
        self._sleeping_draft: Stash | None = None
        self._adapters = adapters.Adapters(worker)
        self._stash: tuple[Stash, adapters.MemoryAdapter | None] | None = None
        self._lent_server: ServerAccess | None = None  # It gets the stash back if the trainer dies.
        self._paused_server: ServerAccess | None = None
        self._server: ServerAccess | None = None
        self._ballot = Ballot(compat.quantizing_group(worker))
        self._weights_asleep: bool | None = None  # Unknown at first: it may have slept before we were here.
        self._sleep, self._wake_up = worker.sleep, worker.wake_up
        worker.sleep, worker.wake_up = self._sleep_and_forget, self._wake_up_and_note
        compat.prepare(worker)
        # Weights that may be asleep must not be read.
        sleeps = worker.vllm_config.model_config.enable_sleep_mode
        self._imprint = None if sleeps else Imprint(compat.model_of(worker))

    def report(self) -> WorkerState:
        fields, unfit = compat.sampling_fields(), compat.samples_wrongly(self._worker)
        return WorkerState(self.state, sampling=fields, asleep=self._weights_asleep, unfit=unfit)

    def _sleep_and_forget(self, level: int = 1) -> object:
        # vLLM discards a draft too, and no sync may bring that back.
        if level > 1 and not self._weights_asleep:
            self._sleeping_draft = Stash(draft_layers(self._worker).values())
        with self._model_lock:
            self.forget()
            self._weights_asleep, self._imprint = True, None
        self.state = (self.state or ServingState()).but(Condition.STALE)
        if self._server is not None:
            spawn(announce, self._server, self.state, name="announce")
        return self._sleep(level)

    def _wake_up_and_note(self, tags: list[str] | None = None) -> None:
        self._wake_up(tags)
        if tags is None or "weights" in tags:
            draft, self._sleeping_draft, self._weights_asleep = self._sleeping_draft, None, False
            if draft is not None:
                draft.restore()

    @functools.cached_property
    def _quantization(self) -> str:
        return compat.describe_quantization(self._worker)

    def forget(self) -> None:
        """Make the next sync load everything."""
        self.loaded, self.pristine = None, False
        self._patcher.forget()

    def introduce(self) -> tuple[int, str, ModelInfo]:
        if self._paused_server or self._lent_server:
            raise ResendError("it is recovering from its last trainer's death")
        self._loader = self.loaded = None
        return (
            compat.rank_of(self._worker),
            compat.version(),
            compat.describe_model(self._worker, self._quantization),
        )

    def handle(self, request: Message) -> object:
        match request:
            case WatchPause():  # The trainer is about to pause our server over HTTP, or has resumed it.
                self._paused_server = request.server
                self._server = request.server or self._server
            case Share(slot="adapter") if self._receiver is not None:
                staged = self._receiver.staged("adapter", request.id)
                self._adapters.prepare(request.id, staged.tensors())
                staged.check()
            case Share(slot="weights") if self._receiver is not None:
                with self._model_lock:
                    self._prepare_patch(self._receiver, request)
            case Adopt():
                adopted = self._compare(request.checksums) == []
                self.loaded = request.id if adopted else self.loaded
                return adopted
            case Compare():
                return None if self._quantization else self._compare(request.checksums)
            case FindForeignWeights():
                return self._imprint.changed() if self._imprint else []
            case ForgetWeights():
                self.forget()
            case KeepStash():
                layers = [*compat.model_of(self._worker).modules(), *draft_layers(self._worker).values()]
                self._stash = Stash(layers), self._adapters.copy_of_served()
                self._lent_server = None if compat.rank_of(self._worker) else request.server
            case Restore():
                adapter = self._restore(request.state.but(Condition.BROKEN))
                self._finish(request.state, adapter)
                self.state = request.state
        return None

    def agree(self, request: Agree) -> Agreement:
        fault_points.passing("agree")
        with self._model_lock:
            self._loader = loader = Loaders(self._worker, request.manifest, self._ballot.unanimous)
        if self._receiver is not None:
            self._receiver.boxes = {name: use.box for name, use in loader.plan.uses.items()}
        problem = adapters.adapter_problem(self._worker, request.adapter) if request.adapter else None
        return Agreement(loader.plan, problem)

    def _prepare_patch(self, receiver: Receiver, request: Share) -> None:
        self._patcher.forget()
        if request.changed and self._loader is not None and self.loaded is not None:
            self._patcher.prepare(receiver, request.id, request.changed, self._loader)

    def _compare(self, checksums: TensorSums) -> list[str] | None:
        if not (self.pristine and self._loader and self._receiver) or self._checkpoint_was_rewritten():
            return None
        spans, sums = self._receiver.layouts["weights"].spans, collections.defaultdict(list)
        for name, first, size, checksum in checksums:
            sums[name].append((slice(first, first + size), checksum))
        wanted = {alias: name for name, aliases in self._loader.feeds.items() for alias in aliases}
        for alias, tensor in compat.checkpoint_weights(self._worker):
            if name := wanted.pop(alias, ""):
                data = tensor.to(spans[name].spec.dtype).reshape(-1).view(torch.uint8)
                if len(data) != spans[name].spec.nbytes or not all(
                    matches(data[at], c) for at, c in sums[name]
                ):
                    return [name]
        return None if wanted else []

    def _checkpoint_was_rewritten(self) -> bool:
        folder = Path(self._worker.vllm_config.model_config.model)
        started = psutil.Process(os.getpid()).create_time() + 1  # The start time is rounded down.
        return folder.is_dir() and any(file.stat().st_ctime > started for file in folder.iterdir())

    def commit(self, receiver: Receiver, order: Commit, before: ServingState) -> None:
        """The engine is paused, with its weights awake."""
        self._weights_asleep = False
        is_empty = not order.state.keeps_cache_of(before)
        with self._model_lock, self._ballot.voting(), compat.borrowing_kv_cache(self._worker, is_empty):
            self._commit(receiver, order, before.but(Condition.BROKEN))

    def _commit(self, receiver: Receiver, order: Commit, broken: ServingState) -> None:
        """Whatever can fail without touching the model comes first."""
        adapter = self._adapters.prepared(order.adapter) if order.adapter else None
        self._notice_foreign_weights(order)
        if order.restore:
            adapter = self._restore(broken)
        elif order.stream is not None:
            self._load_stream(receiver, order, broken)
        elif not self._ballot.unanimous(order.weights == self.loaded):
            self._load_shadow(receiver, order, broken)
        self.state = broken
        self.loaded = order.weights
        self._finish(order.state, adapter)
        self.state = order.state

    def _notice_foreign_weights(self, order: Commit) -> None:
        """Before any layer is skipped."""
        skips = order.weights == self.loaded or order.changed is not None
        if not skips or self.loaded is None or self._imprint is None or self._loader is None:
            return
        plan = self._loader.plan
        names = [] if order.weights == self.loaded else plan.with_whole_layers(order.changed)
        if self._imprint.changed(but={layer for name in names for layer in plan.uses[name].layers}):
            self.forget()

    def _restore(self, broken: ServingState) -> adapters.MemoryAdapter | None:
        """Returns the adapter that goes with the stash. If there is none, it has been put back before."""
        if self._stash is None:
            return self._adapters.served
        self._touch(broken)
        self._stash[0].restore()
        adapter, self._stash, self._lent_server = self._stash[1], None, None
        return adapter

    def _finish(self, state: ServingState, adapter: adapters.MemoryAdapter | None) -> None:
        fault_points.passing("finish")
        self._imprint = self._imprint or Imprint(compat.model_of(self._worker))
        compat.drop_adapters(self._worker)
        if state.adapter and adapter is not None:
            self._adapters.serve(adapter)

    def _touch(self, broken: ServingState) -> None:
        self.forget()
        self.state, self._imprint = broken, None

    def _load_shadow(self, receiver: Receiver, order: Commit, broken: ServingState) -> None:
        assert self._loader is not None and order.weights is not None
        shadow = receiver.staged("weights", order.weights)
        incremental = self._ballot.unanimous(order.base is not None and order.base == self.loaded)
        names = self._loader.plan.with_whole_layers(order.changed if incremental else None)
        patch = self._patcher.prepared(order.weights) if incremental else None
        self._touch(broken)
        names = [name for name in names if patch is None or name not in patch.names]
        self._loader.load(names, receiver.staged_tensors(shadow, names), receiver.tick, patch)
        shadow.check()  # A worker that froze half-way may have read on in a later version.
        if patch is not None:
            self._imprint = self._patcher.imprint_after(patch)

    def _load_stream(self, receiver: Receiver, order: Commit, broken: ServingState) -> None:
        assert self._loader is not None and order.weights is not None and order.stream is not None
        if order.base not in (None, self.loaded):
            raise ResendError("the stream leaves out layers that this worker lacks")
        boxes = {name: receiver.boxes[name] for name in order.stream.names}
        tensors = receiver.streamed(order.weights, order.stream, boxes)
        self._touch(broken)
        self._loader.load(boxes, tensors, receiver.tick)
        collections.deque(tensors, maxlen=0)  # A broadcast goes on with what only others need.

    def trainer_lost(self) -> None:
        self._patcher.forget()
        self._paused_server = self._paused_server or self._lent_server
        try:
            if self._lent_server is not None:
                restore(self._lent_server)
            elif self._paused_server is not None:
                rescue(self._paused_server)
        finally:
            self._paused_server = self._lent_server = None
