"""The requests that an engine's service has in vLLM, and the pieces in which their tokens go back."""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from ..errors import EngineError
from ..net.link import Link, Reply
from ..net.messages import Json
from ..wire.label import ADAPTER_PATH, Label
from ..wire.protocol import Generate
from ..wire.samples import about_prompt, sampling_of_each
from . import compat

if TYPE_CHECKING:
    from vllm import LLMEngine, RequestOutput
    from vllm.logprobs import Logprob
    from vllm.lora.request import LoRARequest

_ADAPTER_IDS = 1 << 20  # Ours start here, clear of those that a user gives to adapters on disk.


@dataclass(eq=False)
class Batch:
    """One ``Generate``, from when it is queued until its last sample ends.

    Attributes:
        future: Gets the pieces that were not sent ahead. If it is a reply, they can be.
    """

    request: Generate
    future: Future[list[Json]]
    pieces: list[Json] = field(default_factory=list)
    running: dict[str, _Sample] = field(default_factory=dict)
    version: int = 0
    noted: float = field(default_factory=time.monotonic)

    @property
    def size(self) -> int:
        return len(self.request.prompts) * self.request.sampling.get("n", 1)

    @property
    def link(self) -> Link | None:
        return self.future.link if isinstance(self.future, Reply) else None


@dataclass(eq=False)
class _Sample:
    batch: Batch
    index: int
    prompt_token_ids: list[int] | None
    """Until the client has them, if it sent text."""
    sent: int = 0


def check_serving(label: Label) -> None:
    if label.state:
        raise EngineError(f"it is out of service ({label.state}) until a sync gives it weights")


def adapter_request(label: Label) -> LoRARequest | None:
    from vllm.lora.request import LoRARequest

    return (
        LoRARequest(label.adapter_name, _ADAPTER_IDS + label.version, ADAPTER_PATH) if label.adapter else None
    )


class Generation:
    """Any thread may append to ``waiting`` and ``withdrawn``. All else is for the engine's thread."""

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        self.waiting: collections.deque[Batch] = collections.deque()
        self.withdrawn: collections.deque[Batch] = collections.deque()
        self.running: dict[str, _Sample] = {}
        self._batches: set[Batch] = set()
        self._ids = itertools.count()
        self._totals = {"generated_tokens": 0, "prompt_tokens": 0, "cached_tokens": 0}
        self._next_notes = 0.0

    def loads(self) -> collections.Counter[Link | None]:
        """The unfinished samples of each client."""
        loads: collections.Counter[Link | None] = collections.Counter()
        for batch in list(self.waiting):
            loads[batch.link] += batch.size * (not batch.future.done())
        for batch in list(self._batches):
            loads[batch.link] += len(batch.running)
        return loads

    def counters(self) -> Json:
        lengths = [len(so_far.token_ids) for name in list(self.running) if (so_far := self._so_far(name))]
        running = sum(map(bool, lengths))
        return {
            **self._totals,
            "generated_tokens": self._totals["generated_tokens"] + sum(lengths),
            "running": running,
            "waiting": max(0, self.loads().total() - running),
            "cache_usage": compat.cache_usage(self._engine),
        }

    def _so_far(self, name: str) -> compat.SoFar | None:
        return compat.output_so_far(self._engine, name)

    def admit(self, label: Label) -> None:
        for _ in range(len(self.waiting)):
            batch = self.waiting.popleft()
            if batch.future.done():
                continue
            try:
                self._admit(batch, label)
            except Exception as error:
                self._drop(batch)
                known = isinstance(error, EngineError | TypeError)
                _settle(batch.future, error if known else ValueError(str(error)))

    def _admit(self, batch: Batch, label: Label) -> None:
        check_serving(label)
        request, batch.version = batch.request, label.version
        each = [compat.sampling_parameters(sampling) for sampling in sampling_of_each(request.sampling)]
        adapter = adapter_request(label)
        self._batches.add(batch)
        for number, prompt in enumerate(request.prompts):
            is_text = isinstance(prompt, str)
            try:
                [rendered] = self._engine.renderer.render_cmpl(
                    [{"prompt" if is_text else "prompt_token_ids": prompt}]
                )
                for parameters in each:
                    name = f"torchrl-vllm-{next(self._ids)}"
                    self._engine.add_request(name, rendered, parameters, lora_request=adapter)
                    sample = _Sample(
                        batch, len(batch.running), rendered["prompt_token_ids"] if is_text else None
                    )
                    self.running[name] = batch.running[name] = sample
            except Exception as error:
                raise about_prompt(error, number, len(request.prompts)) from None

    def _drop(self, batch: Batch) -> None:
        self._engine.abort_request(list(batch.running))
        for name in batch.running:
            del self.running[name]
        batch.running.clear()
        self._batches.discard(batch)

    def drop_withdrawn(self) -> None:
        while self.withdrawn:
            self._drop(self.withdrawn.popleft())

    def step(self) -> None:
        for output in self._engine.step():
            if output.finished and (sample := self.running.get(output.request_id)):
                self._end(output.request_id, _last_piece(sample, output))
                self._totals["prompt_tokens"] += len(output.prompt_token_ids)
                self._totals["cached_tokens"] += output.num_cached_tokens or 0
        if (now := time.monotonic()) >= self._next_notes:
            self._note_progress(now)

    def _end(self, name: str, piece: Json) -> None:
        sample = self.running.pop(name)
        batch = sample.batch
        del batch.running[name]
        self._totals["generated_tokens"] += sample.sent
        batch.pieces.append(piece)
        if not batch.running:
            self._batches.discard(batch)
            _settle(batch.future, batch.pieces)

    def _note_progress(self, now: float) -> None:
        """Send ahead what has been generated, so that it outlives this engine."""
        soonest = 0.05
        for batch in self._batches:
            if (every := batch.request.every) is None or not isinstance(batch.future, Reply):
                continue
            soonest = min(soonest, every)
            if now - batch.noted >= every:
                for name, sample in batch.running.items():
                    if (so_far := self._so_far(name)) and len(so_far.token_ids) > sample.sent:
                        batch.pieces.append(_piece(sample, so_far))
                if batch.pieces:
                    batch.future.note(batch.pieces)
                batch.pieces, batch.noted = [], now
        self._next_notes = now + soonest

    def abort_all(self) -> None:
        """Each sample ends with the tokens that it has."""
        endings = {}
        for name, sample in self.running.items():
            so_far = self._so_far(name) or compat.SoFar([], None, [], "")
            ending = {"finish_reason": "abort", "text": so_far.text, "version": sample.batch.version}
            endings[name] = _piece(sample, so_far) | ending
        self._engine.abort_request(list(endings))
        for name, piece in endings.items():
            self._end(name, piece)


def _settle(future: Future[list[Json]], outcome: list[Json] | Exception) -> None:
    if future.set_running_or_notify_cancel():
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _chosen(tokens: Iterable[int], tops: Iterable[Mapping[int, Logprob] | None]) -> list[float]:
    return [top[token].logprob for token, top in zip(tokens, tops, strict=True) if top]


def _tables(tops: Sequence[Mapping[int, Logprob] | None]) -> list[list[tuple[int, float]]]:
    return [[(token, entry.logprob) for token, entry in top.items()] for top in tops if top]


def _piece(sample: _Sample, so_far: compat.SoFar) -> Json:
    """What has not been sent yet."""
    sampling, start, stop = sample.batch.request.sampling, sample.sent, len(so_far.token_ids)
    tokens, tops = list(so_far.token_ids[start:]), so_far.logprobs[start:] if so_far.logprobs else []
    versions: list[int] = []
    for (text, first), (_, end) in itertools.pairwise([*so_far.versions, ("", stop)]):
        if end > start:
            versions += [Label.parse(text).version] * (end - max(first, start))
    piece = {
        "index": sample.index,
        "token_ids": tokens,
        "logprobs": _chosen(tokens, tops) if tops else [],
        "token_versions": versions,
    }
    if sampling.get("logprobs") or sampling.get("logprob_token_ids"):
        piece["top_logprobs"] = _tables(tops)
    if sample.prompt_token_ids is not None:
        piece["prompt_token_ids"] = sample.prompt_token_ids
    sample.sent, sample.prompt_token_ids = stop, None
    return piece


def _last_piece(sample: _Sample, output: RequestOutput) -> Json:
    [own] = output.outputs
    versions = [(span.version, span.start) for span in own.weight_versions or ()]
    piece = _piece(sample, compat.SoFar(own.token_ids, own.logprobs, versions, own.text))
    piece |= {"finish_reason": own.finish_reason, "text": own.text, "version": sample.batch.version}
    piece["cached_tokens"] = output.num_cached_tokens
    if output.prompt_logprobs:
        piece["prompt_logprobs"] = _chosen(output.prompt_token_ids, output.prompt_logprobs)
        if sample.batch.request.sampling.get("prompt_logprobs"):
            piece["top_prompt_logprobs"] = _tables(output.prompt_logprobs)
    if own.routed_experts is not None:
        piece["routed_experts"] = torch.from_numpy(own.routed_experts)
    return piece
