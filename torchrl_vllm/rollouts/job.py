"""One request of a pool, followed to its end over deaths and syncs."""

from __future__ import annotations

import asyncio
import bisect
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..engines.completion import Completion, Sample, check_finite, samples_for
from ..errors import EngineError
from ..net.messages import Json
from ..protocol.generation import Generate, SamplePiece, sampling_of_each
from .router import Affinity, PooledEngine, Router
from .sampling import derived_seed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DEFAULT_MAX_TOKENS = 16  # vLLM's.
_CONTEXT_TOKENS = 5  # Of the prompt, which tell whether the text starts with a space.
# These depend on which tokens were generated, and would take the earlier ones for the prompt.
_REMEMBERING = (
    "structured_outputs",
    "presence_penalty",
    "frequency_penalty",
    "thinking_token_budget",
    "trace_decode_token_ids",
    "repetition_detection",
    "bad_words",
)


def can_resume(sampling: Json) -> bool:
    return not any(sampling.get(name) for name in _REMEMBERING)


@dataclass
class CachedContext:
    """Where some requests that go on from each other have their cache, and the version under which that began."""

    member: PooledEngine | None = None
    version: int | None = None


@dataclass
class Job:
    """Runs on the pool's event loop.

    Attributes:
        timeout: Seconds without a new token, while no engine serves it, after which it fails.
        tokenizer: Gives the tokenizer, if it can be had. The text of a sample that moved needs it.
        resume: With False, an interrupted request starts again, so that its samples keep to one version.
        on_tokens: Called with a sample whenever that has grown.
    """

    router: Router
    request: Generate
    timeout: float
    tokenizer: Callable[[], Awaitable[PreTrainedTokenizerBase | None]]
    affinity: Affinity | None = None
    resume: bool = True
    on_tokens: Callable[[Sample], None] | None = None
    context: CachedContext = field(default_factory=CachedContext)

    async def run(self) -> list[Completion]:
        self._deadline = time.monotonic() + self.timeout
        self._failure = ""
        sampling = self.request.sampling
        while True:
            samples = samples_for(self.request)
            if await self._attempt(self.request, samples):
                break
            if self.resume and can_resume(sampling) and any(sample.token_ids for sample in samples):
                wants_text = sampling.get("detokenize", True)
                tokenizer = await self.tokenizer() if wants_text else None
                if tokenizer is not None or not wants_text:
                    await self._resume_all(samples, tokenizer)
                    break
        return [check_finite(sample.completion()) for sample in samples]

    async def _attempt(self, request: Generate, samples: list[Sample]) -> bool:
        """Whether all samples have ended."""

        def deliver(pieces: list[SamplePiece]) -> None:
            for piece in pieces:
                sample = samples[piece.index]
                sample.add(piece)
                if self.resume:
                    self.context.member, self.context.version = member, piece.context
                if self.resume and piece.token_ids and can_resume(request.sampling):
                    self._deadline = time.monotonic() + self.timeout
                if self.on_tokens is not None:
                    self.on_tokens(sample)

        try:
            if self._failure and time.monotonic() > self._deadline:
                raise TimeoutError
            member = await self.router.choose(self.affinity, self._deadline)
        except TimeoutError:
            why = await self.router.explain() or self._failure
            raise EngineError(f"No engine has served for {self.timeout:g} s. Last error: {why}") from None
        member.load += len(samples)
        if member is self.context.member:
            request = replace(request, context=self.context.version)
        for sample in samples:
            sample.engine = member.engine.name
        try:
            await member.stream.generate(request, deliver)
        except (OSError, EngineError) as error:
            self._failure = f"{member.engine!r}: {error}"
            await asyncio.sleep(0.02)  # The router hears of it meanwhile.
        finally:
            member.load -= len(samples)
        for sample in samples:
            if sample.ending is not None and sample.ending.finish_reason == "abort":
                sample.ending, self._failure = None, "syncs keep aborting the requests"
        return all(sample.ending for sample in samples)

    async def _resume_all(self, samples: list[Sample], tokenizer: PreTrainedTokenizerBase | None) -> None:
        each = sampling_of_each(self.request.sampling)
        tasks = [
            asyncio.create_task(self._resume(sample, each[index % len(each)], tokenizer))
            for index, sample in enumerate(samples)
            if sample.ending is None
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _resume(
        self, sample: Sample, sampling: Json, tokenizer: PreTrainedTokenizerBase | None
    ) -> None:
        while sample.ending is None:
            done, rest = len(sample.token_ids), dict(sampling)
            if (most := sampling.get("max_tokens", _DEFAULT_MAX_TOKENS)) is not None:
                rest["max_tokens"] = most - done
            rest["min_tokens"] = max(0, sampling.get("min_tokens", 0) - done)
            if done and sampling.get("seed") not in (None, -1):  # Or it would draw the same numbers again.
                rest["seed"] = derived_seed(sampling["seed"], done)
            prompt = sample.prompt if isinstance(sample.prompt, str) else sample.prompt + sample.token_ids
            await self._attempt(Generate([prompt], rest, self.request.every, self.request.episode), [sample])
        if tokenizer is not None:
            _write_text(sample, sampling, tokenizer)


def _write_text(sample: Sample, sampling: Json, tokenizer: PreTrainedTokenizerBase) -> None:
    """No engine saw all of it: a character or a stop string may lie across the place where it moved."""
    assert sample.ending is not None and not isinstance(sample.prompt, str)
    context, skip = sample.prompt[-_CONTEXT_TOKENS:], sampling.get("skip_special_tokens", True)

    def decode(count: int) -> str:
        return tokenizer.decode(context + sample.token_ids[:count], skip_special_tokens=skip)

    start, length = len(decode(0)), len(sample.token_ids)
    keeps_stop = sampling.get("include_stop_str_in_output", False)
    stops = [stop] if isinstance(stop := sampling.get("stop") or [], str) else stop
    unchecked = len(decode(sampling.get("min_tokens", 0)))

    def first_stop(count: int) -> tuple[int, str] | None:
        text = decode(count)
        found = [(text.find(stop, max(start, unchecked - len(stop) + 1)), stop) for stop in stops]
        return min((place for place in found if place[0] >= 0), default=None)

    if stops and first_stop(length):
        length = bisect.bisect_left(range(length), True, key=lambda count: first_stop(count) is not None)
        position, stop = first_stop(length) or (0, "")
        sample.cut(length)
        text = decode(length)[start : position + len(stop) if keeps_stop else position]
        sample.ending.text, sample.ending.finish_reason = text, "stop"
    else:
        ends_in_stop_token = sample.ending.finish_reason == "stop" and not keeps_stop
        sample.ending.text = decode(length - ends_in_stop_token)[start:]
