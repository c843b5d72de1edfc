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
from ..net.link import Link, PendingAnswer
from ..protocol.engine import EngineCounters
from ..protocol.generation import Generate, SampleEnd, SamplePiece, TopTokens, about_prompt, sampling_of_each
from ..protocol.state import ADAPTER_PATH, SALT, ServingState
from . import compat
from .kept_cache import ADAPTER_IDS

if TYPE_CHECKING:
    from vllm import LLMEngine, RequestOutput
    from vllm.logprobs import Logprob
    from vllm.lora.request import LoRARequest


@dataclass(eq=False)
class QueuedRequest:
    """One ``Generate``, from when it is queued until its last sample ends.

    Attributes:
        future: Gets the pieces that were not sent ahead. If it is a reply, they can be.
    """

    request: Generate
    future: Future[list[SamplePiece]]
    pieces: list[SamplePiece] = field(default_factory=list)
    running: dict[str, _RunningSample] = field(default_factory=dict)
    version: int = 0
    context: int = 0
    noted: float = field(default_factory=time.monotonic)

    @property
    def size(self) -> int:
        return len(self.request.prompts) * self.request.sampling.get("n", 1)

    @property
    def link(self) -> Link | None:
        return self.future.link if isinstance(self.future, PendingAnswer) else None


@dataclass(eq=False)
class _RunningSample:
    queued: QueuedRequest
    index: int
    prompt_token_ids: list[int] | None
    """Until the client has them, if it sent text."""
    sent: int = 0


def adapter_request(state: ServingState) -> LoRARequest | None:
    from vllm.lora.request import LoRARequest

    return (
        LoRARequest(state.adapter_name, ADAPTER_IDS + state.version, ADAPTER_PATH) if state.adapter else None
    )


class Generation:
    """Any thread may append to ``waiting`` and ``withdrawn``. All else is for the engine's thread."""

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        self.waiting: collections.deque[QueuedRequest] = collections.deque()
        self.withdrawn: collections.deque[QueuedRequest] = collections.deque()
        self.running: dict[str, _RunningSample] = {}
        self._admitted: set[QueuedRequest] = set()
        self._ids = itertools.count()
        self._generated_tokens = self._prompt_tokens = self._cached_tokens = 0
        self._next_notes = 0.0

    def loads(self) -> collections.Counter[Link | None]:
        """The unfinished samples of each client."""
        loads: collections.Counter[Link | None] = collections.Counter()
        for queued in list(self.waiting):
            if not queued.future.done():
                loads[queued.link] += queued.size
        for queued in list(self._admitted):
            loads[queued.link] += len(queued.running)
        return loads

    def counters(self, version: int) -> EngineCounters:
        lengths = [len(so_far.token_ids) for name in list(self.running) if (so_far := self._so_far(name))]
        running = sum(map(bool, lengths))
        return EngineCounters(
            running=running,
            waiting=max(0, self.loads().total() - running),
            generated_tokens=self._generated_tokens + sum(lengths),
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            cache_usage=compat.cache_usage(self._engine),
            version=version,
        )

    def _so_far(self, name: str) -> compat.SoFar | None:
        return compat.output_so_far(self._engine, name)

    def admit(self, state: ServingState) -> None:
        for _ in range(len(self.waiting)):
            queued = self.waiting.popleft()
            if queued.future.done():
                continue
            try:
                self._admit(queued, state)
            except Exception as error:
                self._drop(queued)
                known = isinstance(error, EngineError | TypeError)
                _answer(queued.future, error if known else ValueError(str(error)))

    def _admit(self, queued: QueuedRequest, state: ServingState) -> None:
        state.check_serving()
        request, queued.version = queued.request, state.version
        each = [compat.sampling_parameters(sampling) for sampling in sampling_of_each(request.sampling)]
        adapter, queued.context = adapter_request(state), state.context_for(request.context)
        salt = {"cache_salt": f"{SALT}{queued.context}"} if state.max_age else {}
        self._admitted.add(queued)
        for number, prompt in enumerate(request.prompts):
            is_text = isinstance(prompt, str)
            try:
                [rendered] = self._engine.renderer.render_cmpl(
                    [{"prompt" if is_text else "prompt_token_ids": prompt, **salt}]
                )
                for parameters in each:
                    name = f"torchrl-vllm-{next(self._ids)}"
                    self._engine.add_request(name, rendered, parameters, lora_request=adapter)
                    sample = _RunningSample(
                        queued, len(queued.running), rendered["prompt_token_ids"] if is_text else None
                    )
                    self.running[name] = queued.running[name] = sample
            except Exception as error:
                raise about_prompt(error, number, len(request.prompts)) from None

    def _drop(self, queued: QueuedRequest) -> None:
        self._engine.abort_request(list(queued.running))
        for name in queued.running:
            del self.running[name]
        queued.running.clear()
        self._admitted.discard(queued)

    def drop_withdrawn(self) -> None:
        while self.withdrawn:
            self._drop(self.withdrawn.popleft())

    def step(self) -> None:
        for output in self._engine.step():
            if output.finished and (sample := self.running.get(output.request_id)):
                self._end(output.request_id, _last_piece(sample, output))
                self._prompt_tokens += len(output.prompt_token_ids)
                self._cached_tokens += output.num_cached_tokens or 0
        if (now := time.monotonic()) >= self._next_notes:
            self._note_progress(now)

    def _end(self, name: str, piece: SamplePiece) -> None:
        sample = self.running.pop(name)
        queued = sample.queued
        del queued.running[name]
        self._generated_tokens += sample.sent
        queued.pieces.append(piece)
        if not queued.running:
            self._admitted.discard(queued)
            _answer(queued.future, queued.pieces)

    def _note_progress(self, now: float) -> None:
        """Send ahead what has been generated, so that it outlives this engine."""
        soonest = 0.05
        for queued in self._admitted:
            if (every := queued.request.every) is None or not isinstance(queued.future, PendingAnswer):
                continue
            soonest = min(soonest, every)
            if now - queued.noted >= every:
                for name, sample in queued.running.items():
                    if (so_far := self._so_far(name)) and len(so_far.token_ids) > sample.sent:
                        queued.pieces.append(_piece(sample, so_far))
                if queued.pieces:
                    queued.future.note(queued.pieces)
                queued.pieces, queued.noted = [], now
        self._next_notes = now + soonest

    def abort_all(self) -> None:
        """Each sample ends with the tokens that it has."""
        last = {}
        for name, sample in self.running.items():
            so_far = self._so_far(name) or compat.SoFar([], None, [], "")
            last[name] = _piece(sample, so_far, SampleEnd("abort", so_far.text, sample.queued.version))
        self._engine.abort_request(list(last))
        for name, piece in last.items():
            self._end(name, piece)


def _answer(future: Future[list[SamplePiece]], outcome: list[SamplePiece] | Exception) -> None:
    if future.set_running_or_notify_cancel():
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _chosen(tokens: Iterable[int], tops: Iterable[Mapping[int, Logprob] | None]) -> list[float]:
    return [top[token].logprob for token, top in zip(tokens, tops, strict=True) if top]


def _tables(tops: Sequence[Mapping[int, Logprob] | None]) -> list[TopTokens]:
    return [[(token, entry.logprob) for token, entry in top.items()] for top in tops if top]


def _piece(sample: _RunningSample, so_far: compat.SoFar, ending: SampleEnd | None = None) -> SamplePiece:
    """What has not been sent yet."""
    sampling, start, stop = sample.queued.request.sampling, sample.sent, len(so_far.token_ids)
    tokens, tops = list(so_far.token_ids[start:]), so_far.logprobs[start:] if so_far.logprobs else []
    versions, context, age = list[int](), sample.queued.context, 0
    for (text, first), (_, end) in itertools.pairwise([*so_far.versions, ("", stop)]):
        if end > start:
            state = ServingState.from_label(text)
            versions += [state.version] * (end - max(first, start))
            age = max(age, state.age_of(context))
    logprobs = _chosen(tokens, tops) if tops else []
    piece = SamplePiece(
        sample.index, tokens, logprobs, versions, None, sample.prompt_token_ids, ending, context, age
    )
    if sampling.get("logprobs") or sampling.get("logprob_token_ids"):
        piece.top_logprobs = _tables(tops)
    sample.sent, sample.prompt_token_ids = stop, None
    return piece


def _last_piece(sample: _RunningSample, output: RequestOutput) -> SamplePiece:
    [own] = output.outputs
    ending = SampleEnd(own.finish_reason, own.text, sample.queued.version, output.num_cached_tokens or 0)
    if output.prompt_logprobs:
        ending.prompt_logprobs = _chosen(output.prompt_token_ids, output.prompt_logprobs)
        if sample.queued.request.sampling.get("prompt_logprobs"):
            ending.top_prompt_logprobs = _tables(output.prompt_logprobs)
    if own.routed_experts is not None:
        ending.routed_experts = torch.from_numpy(own.routed_experts)
    versions = [(span.version, span.start) for span in own.weight_versions or ()]
    return _piece(sample, compat.SoFar(own.token_ids, own.logprobs, versions, own.text), ending)
