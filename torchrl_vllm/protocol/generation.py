"""How a ``Generate`` becomes one request to vLLM for each sample, so that each can end or move by itself."""

from __future__ import annotations

import torch
from msgspec import Struct

from ..net.messages import Json, Request

_GREEDY_BELOW = 1e-5  # As in vLLM.


def is_greedy(sampling: Json) -> bool:
    return sampling.get("temperature", 1.0) < _GREEDY_BELOW


def sampling_of_each(sampling: Json) -> list[Json]:
    """The options of a prompt's ``n`` samples. Their seeds count up, as vLLM's own do."""
    n, seed = sampling.get("n", 1), sampling.get("seed")
    if n == 1:
        return [sampling]
    if is_greedy(sampling):
        raise ValueError(f"n must be 1 at a temperature of 0, where all {n} samples would be the same.")
    if seed in (None, -1):
        return [{**sampling, "n": 1}] * n
    return [{**sampling, "n": 1, "seed": (seed + index + 2**63) % 2**64 - 2**63} for index in range(n)]


def about_prompt(error: Exception, number: int, prompts: int) -> ValueError:
    return ValueError(f"Prompt {number}: {error}" if prompts > 1 else str(error))


Prompt = str | list[int]


TopTokens = list[tuple[int, float]]
"""Tokens with their log-probabilities. JSON has no numbers for keys."""


class SampleEnd(Struct, omit_defaults=True):
    """What is known of a sample only at its end. ``version`` is the one that it began under."""

    finish_reason: str
    text: str
    version: int
    cached_tokens: int = 0
    prompt_logprobs: list[float] | None = None
    top_prompt_logprobs: list[TopTokens] | None = None
    routed_experts: torch.Tensor | None = None


class SamplePiece(Struct, omit_defaults=True):
    """The next of each list in a ``Completion``. The prompt's tokens come at least once, if it was text.

    ``context`` is the version whose cache the request was given, and ``context_age`` is for these tokens.
    """

    index: int
    token_ids: list[int]
    logprobs: list[float]
    token_versions: list[int]
    top_logprobs: list[TopTokens] | None = None
    prompt_token_ids: list[int] | None = None
    ending: SampleEnd | None = None
    context: int = 0
    context_age: int = 0


class Generate(Request[list[SamplePiece]]):
    """``n`` samples of each prompt, numbered through. Notes bring their pieces ahead of the answer.

    ``every`` is the seconds between notes, or None for none. ``episode`` is its name, if there is one.
    ``context`` is what this engine's last piece said, for a request that goes on from that one.
    """

    prompts: list[Prompt]
    sampling: Json
    every: float | None = None
    episode: str | None = None
    context: int | None = None
