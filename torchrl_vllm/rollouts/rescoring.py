"""The model's own log-probabilities for tokens that were sampled under a constraint, from further requests."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable

from ..engines.completion import Completion, check_finite
from ..net.messages import Json

_AT_ONCE = 32  # Requests for single tokens, of one completion.
Generating = Callable[[list[int], Json], Awaitable[Completion]]


async def rescored(
    completion: Completion, temperature: float, context: int, generate: Generating
) -> Completion:
    """Each token gets the version that scored it, which a sync may have made newer than ``completion.version``.

    One request scores a whole prompt, but only at a temperature of 1, and if the ``context`` has room for a token
    more. Otherwise each token needs a request that samples in its place; those share the prefix cache.
    """
    tokens, start = completion.prompt_token_ids + completion.token_ids, len(completion.prompt_token_ids)
    options = {"max_tokens": 1, "detokenize": False, "temperature": temperature}
    slots = asyncio.Semaphore(_AT_ONCE)

    async def score(place: int) -> tuple[float, Completion]:
        # Twice, since a server returns only so many entries, and the first is for the token that it samples.
        wanted = {"logprobs": 2, "logprob_token_ids": [tokens[place]] * 2}
        async with slots:
            reply = await generate(tokens[:place], options | wanted)
        return (reply.top_logprobs or [{}])[0][tokens[place]], reply

    if temperature == 1 and len(tokens) < context:
        reply = await generate(tokens, options | {"prompt_logprobs": 0})
        logprobs = (reply.prompt_logprobs or [])[start - 1 :]
        replies = [reply] * len(logprobs)
    else:
        tasks = [asyncio.create_task(score(place)) for place in range(start, len(tokens))]
        try:
            scored = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        logprobs, replies = [value for value, _ in scored], [reply for _, reply in scored]
    versions = [reply.version for reply in replies]
    age = max(each.context_age for each in (completion, *replies))
    return check_finite(
        dataclasses.replace(completion, logprobs=logprobs, token_versions=versions, context_age=age)
    )
