"""The two ways to play a prompt's episodes: an agent for each, or one request for all samples of a plain prompt."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Sequence

from ..errors import EpisodeError
from ..net.messages import Json
from ..net.threads import background
from . import groups
from .chat.messages import first_question, tidy_messages
from .chat.replies import Setting
from .chat.template import Wanted
from .decoding import Decoder, hides_reasoning
from .episode import Episode
from .groups import Outcome
from .pool import EnginePool
from .rows import Turn

_OPENING_TOKENS = 32  # A template opens reasoning with no more.
FAILURES = (Exception, SystemExit, asyncio.CancelledError)
"""What users' code may raise."""


async def call_users(function: Callable[..., object], *arguments: object) -> object:
    """A function that is no coroutine gets a thread."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        result = function(*arguments)
    else:
        result = await asyncio.wrap_future(background(function, *arguments))
    return await result if inspect.isawaitable(result) else result


@contextlib.asynccontextmanager
async def within(seconds: float, what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds) as limit:
            yield
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(f"{what} took more than {seconds:g} s (episode_timeout).") from None
        raise


def _is_cancelling() -> bool:
    return bool((task := asyncio.current_task()) and task.cancelling())


async def play_agent(
    episode: Episode, agent: Callable[..., object], row: object, timeout: float, failure_reward: float | None
) -> Outcome:
    """Past the timeout, the calls of an agent that is still running on its thread are refused."""
    outcome, failure = Outcome(), None
    with episode:
        try:
            async with within(timeout, "The episode"):
                result = await call_users(agent, episode, row)
            if result is None:
                raise ValueError(
                    'The agent returned None. Return its reward, or {"score": None} if it has none.'
                )
            groups.score(outcome, result)
        except FAILURES as error:
            if _is_cancelling():
                raise
            failure = error
        with contextlib.suppress(EpisodeError):  # The agent has ended it, or it has expired.
            outcome.turns = episode.dialogue.end("has finished")
    outcome.messages = episode.dialogue.record.transcript
    outcome.completion = outcome.turns[-1].completion.text if outcome.turns else ""
    # An agent that swallows its engine's failure returns a reward that the policy has not earned.
    failure = episode.dialogue.engine_failure or failure
    if failure is None and not outcome.turns:
        failure = EpisodeError(
            f"This episode {episode.dialogue.ended} without a turn, so there is nothing to train on."
        )
    if failure is not None:
        groups.fail(outcome, failure, failure_reward)
    return outcome


async def play_prompt(
    pool: EnginePool, prompt: Callable[..., object], row: object, count: int, options: Json, timeout: float
) -> list[Outcome]:
    """``count`` episodes of one turn. They fail together, and never for what the policy did."""
    try:
        async with within(timeout, "The episode"):
            turns = await _complete(pool, await call_users(prompt, row), count, dict(options))
    except FAILURES as error:
        if _is_cancelling():
            raise
        return [Outcome(error=error) for _ in range(count)]
    return [Outcome(_text(pool, turn, options), turns=[turn]) for turn in turns]


def _text(pool: EnginePool, turn: Turn, options: Json) -> str:
    """The engine decodes only where it has to look for stop strings."""
    completion, template_options = turn.completion, options.get("chat_template_kwargs") or {}
    templates = pool.dispatcher.templates
    template = templates.of(template_options) if templates.has_one(template_options) else None
    if template is not None and hides_reasoning(template):
        opened = template.reader.ends_in_reasoning(template.encoder.decode(turn.added[-_OPENING_TOKENS:]))
        return Decoder(template, Setting(opened), turn.added, options).whole(completion).completion.text
    if options.get("stop"):
        return completion.text
    skip = options.get("skip_special_tokens", True)
    return pool.tokenizer.decode(completion.token_ids, skip_special_tokens=skip)


async def _complete(pool: EnginePool, prompt: object, count: int, options: Json) -> list[Turn]:
    template_options = options.pop("chat_template_kwargs", None) or {}
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or not prompt:
        raise TypeError(f"A prompt is text, a list of messages or a list of token ids, not {prompt!r:.200}.")
    if isinstance(prompt[0], int):
        tokens, query = list(prompt), pool.tokenizer.decode(prompt)
    else:
        messages = tidy_messages(prompt)
        template = pool.dispatcher.templates.of(template_options)
        tokens = template.whole(messages, Wanted(), may_lose_system=True).tokens
        query = first_question(messages)
    rules = pool.dispatcher.episode_sampling(options, training=True)
    sampling = {**rules.of_turn({}), "n": count, "detokenize": bool(options.get("stop"))}
    sampled = await asyncio.wrap_future(pool.dispatcher.submit([tokens], sampling))
    rescored = await asyncio.wrap_future(pool.dispatcher.rescored(sampled, sampling, rules.temperature))
    trained = [rules.trained(sampling, *pair) for pair in zip(sampled, rescored, strict=True)]
    return [Turn.after(None, tokens, completion, rules.temperature, query) for completion in trained]
