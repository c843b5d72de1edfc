"""What an engine generates, and how that is put together from the pieces in which it arrives."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from ..errors import NotFiniteError
from ..protocol.generation import Generate, Prompt, SampleEnd, SamplePiece

_CLAMPED = -9999.0  # What a server writes for NaN and minus infinity, which JSON lacks.


@dataclass(frozen=True)
class Completion:
    """One sample for one prompt.

    Attributes:
        text: The generated text.
        token_ids: The generated tokens.
        logprobs: The log-probability of each generated token.
        version: The weight version that generated the first token.
        token_versions: The version that generated each token. They differ where a request outlasted a sync.
        finish_reason: ``"stop"``, ``"length"`` or ``"abort"``. A pool never returns the last.
        prompt_token_ids: The prompt, as the engine saw it.
        prompt_logprobs: For each prompt token after the first, if ``prompt_logprobs=0`` was asked for.
        top_logprobs: With ``logprobs=k``, for each generated token the log-probabilities of the k likeliest
            tokens by id. The one that was sampled is always among them.
        top_prompt_logprobs: The same for the prompt, with ``prompt_logprobs=k``.
        cached_tokens: How much of the prompt came from the prefix cache, where the engine says so.
        routed_experts: ``[tokens - 1, layers, experts]`` over prompt and completion, from an MoE engine with
            ``enable_return_routed_experts=True``.
        engine: From a pool, the name of the engine that generated the last token.
        context_age: Under ``cache="keep"``, by at most how many versions the cache that a token was computed from
            is older than that token. With 0, each log-probability is just what its version gives.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    version: int
    token_versions: list[int]
    finish_reason: str
    prompt_token_ids: list[int]
    prompt_logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None = None
    top_prompt_logprobs: list[dict[int, float]] | None = None
    cached_tokens: int = field(default=0, compare=False)
    routed_experts: torch.Tensor | None = field(default=None, compare=False, repr=False)
    engine: str = field(default="", compare=False)
    context_age: int = 0


def check_finite(completion: Completion) -> Completion:
    for value in completion.logprobs:
        if not _CLAMPED < value < math.inf:
            raise NotFiniteError(
                f"{completion.engine} gave a sampled token the log-probability {value}. Its logits overflow, as "
                "they can in float16, or its speculative decoding or a logits processor is at fault."
            )
    return completion


class Sample:
    """A completion in the making.

    Attributes:
        ending: Its last piece, once that has come.
    """

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.token_versions: list[int] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.ending: SampleEnd | None = None
        self.engine, self.context_age = "", 0

    def add(self, piece: SamplePiece) -> None:
        if isinstance(self.prompt, str) and piece.prompt_token_ids:
            self.prompt = piece.prompt_token_ids
        self.token_ids += piece.token_ids
        self.logprobs += piece.logprobs
        self.token_versions += piece.token_versions
        self.top_logprobs += map(dict, piece.top_logprobs or ())
        self.ending = piece.ending or self.ending
        self.context_age = max(self.context_age, piece.context_age)

    def cut(self, length: int) -> None:
        for values in (self.token_ids, self.logprobs, self.token_versions, self.top_logprobs):
            del values[length:]

    def so_far(self) -> Completion:
        """A copy of what has come, as if it broke off here. It has neither text nor prompt."""
        tokens, logprobs, versions = list(self.token_ids), list(self.logprobs), list(self.token_versions)
        tables = list(self.top_logprobs) or None
        return Completion(
            "",
            tokens,
            logprobs,
            versions[0],
            versions,
            "abort",
            [],
            None,
            tables,
            engine=self.engine,
            context_age=self.context_age,
        )

    def completion(self) -> Completion:
        ending, prompt = self.ending, [] if isinstance(self.prompt, str) else list(self.prompt)
        assert ending is not None
        # A request that went on elsewhere had its earlier tokens in its prompt.
        scored = len(prompt) - 1
        scores, tables, experts = ending.prompt_logprobs, ending.top_prompt_logprobs, ending.routed_experts
        return Completion(
            text=ending.text,
            token_ids=self.token_ids,
            logprobs=self.logprobs,
            version=self.token_versions[0] if self.token_versions else ending.version,
            token_versions=self.token_versions,
            finish_reason=ending.finish_reason,
            prompt_token_ids=prompt,
            prompt_logprobs=scores[:scored] if scores else None,
            top_logprobs=self.top_logprobs or None,
            top_prompt_logprobs=list(map(dict, tables[:scored])) if tables else None,
            cached_tokens=min(ending.cached_tokens, len(prompt)),
            routed_experts=None if experts is None else experts[: scored + len(self.token_ids)].clone(),
            engine=self.engine,
            context_age=self.context_age,
        )


def samples_for(request: Generate) -> list[Sample]:
    return [Sample(prompt) for prompt in request.prompts for _ in range(request.sampling.get("n", 1))]
