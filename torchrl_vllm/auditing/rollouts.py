"""What an audit needs of a row, whoever made it: an episode, a policy or an engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from tensordict import TensorDictBase

from ..engines.completion import Completion
from ..objectives.rows import LOG_PROBS, REAL, TOKENS
from ..rollouts.groups import Group
from ..rollouts.rows import NOT_SAMPLED

Rows: TypeAlias = "TensorDictBase | Completion | Group | Rollout | Iterable[Rows]"


class Rollout(NamedTuple):
    """The first three have a value for each token, without padding.

    Attributes:
        temperature: At which the trainer scores it.
        trainer_version: The weights that are trained on it, if it says.
    """

    tokens: list[int]
    log_probs: list[float]
    versions: list[int]
    temperature: float
    context_age: int
    engine: str
    trainer_version: int | None


def rollouts_in(rows: Rows, temperature: float) -> Iterator[Rollout]:
    """``temperature`` is for those that do not say."""
    if isinstance(rows, Rollout):
        yield rows
    elif isinstance(rows, Completion):
        prompt = rows.prompt_token_ids
        own = _after(prompt, rows.token_ids, rows.logprobs, rows.token_versions)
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


def _after(
    prompt: list[int], sampled: list[int], log_probs: list[float], versions: list[int]
) -> tuple[list[int], list[float], list[int]]:
    return prompt + sampled, [0.0] * len(prompt) + log_probs, [NOT_SAMPLED] * len(prompt) + versions


def _of_row(row: TensorDictBase, temperature: float) -> Rollout:
    def values(key: str | tuple[str, str]) -> torch.Tensor:
        if (found := row.get(key, None)) is None:
            raise ValueError(
                f"A row has no {key}. An audit needs its tokens, log-probabilities and versions."
            )
        return found.cpu()

    real = row.get(REAL, None)
    if row.get(("tokens", "response"), None) is None:  # An episode's.
        columns = [values(key) for key in (TOKENS, LOG_PROBS, "token_versions")]
        if len({column.shape for column in columns}) > 1 or columns[0].ndim != 1:
            raise ValueError(
                f"A row's {TOKENS}, {LOG_PROBS} and token_versions must have one value for each token."
            )
        tokens, log_probs, versions = (
            (c if real is None else c[real.cpu().bool()]).tolist() for c in columns
        )
    else:
        prompt, response = values(("tokens", "prompt")), values(("tokens", "response"))
        if real is not None and len(real) == len(prompt) + len(response) and not real.all():
            in_prompt, in_response = real.cpu().bool().split([len(prompt), len(response)])
            prompt, response = prompt[in_prompt], response[in_response]
        stamps = (
            values("token_versions")
            if "token_versions" in row
            else values("weight_version").expand(len(response))
        )
        reported = values(("log_probs", "response"))[: len(response)].tolist()
        tokens, log_probs, versions = _after(
            prompt.tolist(), response.tolist(), reported, stamps[: len(response)].tolist()
        )
    trainer = row.get("trainer_version", None)
    return Rollout(
        tokens,
        log_probs,
        versions,
        float(row.get("temperature", temperature)) or 1.0,
        int(row.get("context_age", 0)),
        str(row["engine"]) if "engine" in row else "",
        None if trainer is None else int(trainer),
    )
