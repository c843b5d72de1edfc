"""An episode's turns, and the rows that a trainer gets of them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ..engines.completion import Completion

if TYPE_CHECKING:
    from tensordict import TensorDictBase

NOT_SAMPLED = -1
_LARGEST_REWARD = torch.finfo(torch.float32).max


@dataclass(eq=False, repr=False)
class Turn:
    """One reply. That to a plain prompt is a whole episode. It keeps only what it adds to its parent.

    Attributes:
        added: The tokens of its prompt that follow its parent's.
        start: The length of its whole prompt.
        completion: With the model's own log-probabilities at ``temperature``, and without the prompt. Its
            ``routed_experts`` begin at ``experts_start``, where its ancestors' end.
        query: The first user message of its episode.
    """

    parent: Turn | None
    added: list[int]
    start: int
    completion: Completion
    temperature: float
    query: str
    experts_start: int = 0

    @classmethod
    def after(
        cls, parent: Turn | None, prompt: list[int], completion: Completion, temperature: float, query: str
    ) -> Turn:
        added, known, experts = prompt, 0, completion.routed_experts
        if parent is not None:
            earlier = parent.completion.routed_experts
            added = prompt[parent.length :]
            known = parent.experts_start + (0 if earlier is None else len(earlier))
        experts = None if experts is None else experts[known:].clone()
        completion = dataclasses.replace(completion, prompt_token_ids=[], routed_experts=experts)
        return cls(parent, added, len(prompt), completion, temperature, query, known)

    @property
    def length(self) -> int:
        return self.start + len(self.completion.token_ids)

    def lineage(self) -> list[Turn]:
        """From the first turn of its conversation to itself."""
        turns = [self]
        while (parent := turns[-1].parent) is not None:
            turns.append(parent)
        return turns[::-1]

    @property
    def tokens(self) -> list[int]:
        tokens: list[int] = []
        for turn in self.lineage():
            tokens += turn.added
            tokens += turn.completion.token_ids
        return tokens

    @property
    def version(self) -> int:
        """The oldest that had a part in it."""
        return min({self.completion.version, *self.completion.token_versions} - {NOT_SAMPLED})


def without_forced(own: Completion, sampled: Completion) -> Completion:
    """A token that was certain under the constraint was not the model's choice, so it does not count as sampled."""
    forced = [logprob == 0 for logprob in sampled.logprobs]
    return dataclasses.replace(
        own,
        logprobs=[0.0 if drop else value for drop, value in zip(forced, own.logprobs, strict=True)],
        token_versions=[
            NOT_SAMPLED if drop else v for drop, v in zip(forced, own.token_versions, strict=True)
        ],
    )


def shortened(completion: Completion, count: int, finish_reason: str) -> Completion:
    """As if it had ended after so many tokens."""
    experts, dropped = completion.routed_experts, len(completion.token_ids) - count
    return dataclasses.replace(
        completion,
        token_ids=completion.token_ids[:count],
        logprobs=completion.logprobs[:count],
        token_versions=completion.token_versions[:count],
        top_logprobs=completion.top_logprobs and completion.top_logprobs[:count],
        routed_experts=None if experts is None else experts[: len(experts) - dropped],
        finish_reason=finish_reason,
    )


def chains(turns: list[Turn]) -> list[list[Turn]]:
    """One for each unbroken conversation. Each turn is in just one, so no token is trained on twice."""
    found: list[list[Turn]] = []
    ending_in: dict[Turn | None, list[Turn]] = {}
    for turn in turns:
        if not (chain := ending_in.pop(turn.parent, [])):
            found.append(chain)
        chain.append(turn)
        ending_in[turn] = chain
    return found


def make_rows(turns: list[Turn], reward: float) -> list[TensorDictBase]:
    return [_make_row(chain, reward) for chain in chains(turns)]


def _make_row(chain: list[Turn], reward: float) -> TensorDictBase:
    from tensordict import TensorDict

    tokens = torch.tensor(chain[-1].tokens)
    log_probs, versions = torch.zeros(len(tokens)), torch.full((len(tokens),), NOT_SAMPLED)
    for turn in chain:
        log_probs[turn.start : turn.length] = torch.tensor(turn.completion.logprobs)
        versions[turn.start : turn.length] = torch.tensor(turn.completion.token_versions)
    mask, stored_reward = versions != NOT_SAMPLED, max(-_LARGEST_REWARD, min(reward, _LARGEST_REWARD))
    row = TensorDict(
        tokens={"full": tokens},
        log_probs={"full": log_probs},
        masks={"all_assistant_mask": mask, "all_attention_mask": torch.ones_like(mask)},
        token_versions=versions,
        weight_version=torch.tensor(min(turn.version for turn in chain)),
        context_age=torch.tensor(max(turn.completion.context_age for turn in chain)),
        temperature=torch.tensor(float(chain[-1].temperature)),
        engine=", ".join(dict.fromkeys(turn.completion.engine for turn in chain)),
        finish_reason=chain[-1].completion.finish_reason,
        query=chain[-1].query,
        next={"reward": torch.tensor([[float(stored_reward)]]), "done": torch.tensor([True])},
    )
    # As they were when each turn was sampled, not under later weights.
    experts = [own for turn in chain[-1].lineage() if (own := turn.completion.routed_experts) is not None]
    if experts:
        row["routed_experts"] = torch.cat(experts)
    return row
