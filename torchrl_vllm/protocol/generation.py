"""How a ``Generate`` becomes one request to vLLM for each sample, so that each can end or move by itself."""

from __future__ import annotations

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


class Generate(Request[list[Json]]):
    """``n`` samples of each prompt, numbered through. Notes and the answer are lists of their pieces.

    A piece has its sample's ``index`` and the next of each list in a ``Completion``; the last has the other
    fields too. ``every`` is the seconds between notes, or None for none. ``episode`` is its name, if there is one.
    """

    prompts: list[Prompt]
    sampling: Json
    every: float | None = None
    episode: str | None = None
