"""What an audit needs of a row, whoever made it: an episode, a policy or an engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from tensordict import NestedKey, TensorDictBase

from ..engines.completion import Completion
from ..objectives.rows import LOG_PROBS, REAL, TOKENS
from ..rollouts.groups import Group
from ..rollouts.rows import NOT_SAMPLED

Rows: TypeAlias = "TensorDictBase | Completion | Group | Rollout | Iterable[Rows]"
Columns = tuple[list[int], list[float], list[int]]
"""Tokens, their log-probabilities and their versions."""


class Rollout(NamedTuple):
    """The first three have a value for each token, without padding.

    Attributes:
        temperature: At which the trainer scores it.
        trainer_version: The weights that are trained on it, if it says.
        trainer_log_probs: What the trainer itself has computed for each token, if that is known.
    """

    tokens: list[int]
    log_probs: list[float]
    versions: list[int]
    temperature: float
    context_age: int
    engine: str
    trainer_version: int | None
    trainer_log_probs: list[float] | None = None


def rollouts_in(rows: Rows, temperature: float) -> Iterator[Rollout]:
    """``temperature`` is for those that do not say."""
    if isinstance(rows, Rollout):
        yield rows
    elif isinstance(rows, Completion):
        own = _after(rows.prompt_token_ids, (rows.token_ids, rows.logprobs, rows.token_versions))
        yield Rollout(*own, temperature or 1.0, rows.context_age, rows.engine, None)
    elif isinstance(rows, Group):
        if (own_rows := rows.rows()) is not None:
            yield from rollouts_in(own_rows, temperature)
    elif isinstance(rows, TensorDictBase) and not rows.ndim:
        yield _of_row(rows, temperature)
    elif isinstance(rows, Iterable) and not isinstance(rows, str | bytes | torch.Tensor):
        for each in rows.unbind(0) if isinstance(rows, TensorDictBase) else rows:
            yield from rollouts_in(each, temperature)
    else:
        raise TypeError(
            f"An audit takes the rows of episodes or of a policy, groups or completions, not a {type(rows).__name__}."
        )


def _after(prompt: list[int], reply: Columns) -> Columns:
    tokens, log_probs, versions = reply
    return prompt + tokens, [0.0] * len(prompt) + log_probs, [NOT_SAMPLED] * len(prompt) + versions


def _of_row(row: TensorDictBase, temperature: float) -> Rollout:
    is_episodes = row.get(("tokens", "response"), None) is None
    trainer = row.get("trainer_version", None)
    return Rollout(
        *(_of_episode(row) if is_episodes else _of_policy(row)),
        temperature=float(row.get("temperature", temperature)) or 1.0,
        context_age=int(row.get("context_age", 0)),
        engine=str(row["engine"]) if "engine" in row else "",
        trainer_version=None if trainer is None else int(trainer),
    )


def _column(row: TensorDictBase, key: NestedKey) -> torch.Tensor:
    if (found := row.get(key, None)) is None:
        raise ValueError(f"A row has no {key}. An audit needs its tokens, log-probabilities and versions.")
    return found


def _of_episode(row: TensorDictBase) -> Columns:
    tokens, log_probs, versions = (_column(row, key) for key in (TOKENS, LOG_PROBS, "token_versions"))
    if tokens.ndim != 1 or not tokens.shape == log_probs.shape == versions.shape:
        raise ValueError(
            f"A row's {TOKENS}, {LOG_PROBS} and token_versions must have one value for each token."
        )
    real = row.get(REAL, torch.ones_like(tokens)).bool()
    return tokens[real].tolist(), log_probs[real].tolist(), versions[real].tolist()


def _of_policy(row: TensorDictBase) -> Columns:
    """Its prompt is padded on the left, and its reply on the right."""
    prompt, reply = _column(row, ("tokens", "prompt")), _column(row, ("tokens", "response"))
    if (real := row.get(REAL, None)) is not None and len(real) == len(prompt) + len(reply):
        in_prompt, in_reply = real.bool().split([len(prompt), len(reply)])
        prompt, reply = prompt[in_prompt], reply[in_reply]
    versions = row.get("token_versions", None)
    if versions is None:
        versions = _column(row, "weight_version").expand(len(reply))
    log_probs = _column(row, ("log_probs", "response"))
    return _after(
        prompt.tolist(), (reply.tolist(), log_probs[: len(reply)].tolist(), versions[: len(reply)].tolist())
    )
