"""An episode's turns, and the rows that a trainer gets of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ..engines.completion import Completion
from ..net.messages import Json

if TYPE_CHECKING:
    from tensordict import TensorDictBase

NOT_SAMPLED = -1


@dataclass(eq=False)
class Turn:
    """One reply. Its prompt begins with all of its parent's tokens.

    Attributes:
        messages: The essence of the conversation, this reply included.
        stop_token: Its last token, if that is what ended it.
    """

    parent: Turn | None
    messages: list[object]
    tools: list[Json] | None
    completion: Completion
    stop_token: int | None

    @property
    def tokens(self) -> list[int]:
        return self.completion.prompt_token_ids + self.completion.token_ids


def chains(turns: list[Turn]) -> list[list[Turn]]:
    """One for each row. Each turn is in just one, so no token is trained on twice."""
    found: list[list[Turn]] = []
    for turn in turns:
        if chain := next((chain for chain in found if chain[-1] is turn.parent), None):
            chain.append(turn)
        else:
            found.append([turn])
    return found


def make_row(chain: list[Turn], reward: float, query: str) -> TensorDictBase:
    from tensordict import TensorDict

    tokens = torch.tensor(chain[-1].tokens)
    log_probs, versions = torch.zeros(len(tokens)), torch.full((len(tokens),), NOT_SAMPLED)
    for completion in (turn.completion for turn in chain):
        start = len(completion.prompt_token_ids)
        sampled = slice(start, start + len(completion.token_ids))
        log_probs[sampled] = torch.tensor(completion.logprobs)
        versions[sampled] = torch.tensor(completion.token_versions)
    mask = versions != NOT_SAMPLED
    row = TensorDict(
        tokens={"full": tokens},
        log_probs={"full": log_probs},
        masks={"all_assistant_mask": mask, "all_attention_mask": torch.ones_like(mask)},
        token_versions=versions,
        weight_version=versions[mask].min(),
        finish_reason=chain[-1].completion.finish_reason,
        query=query,
        next={"reward": torch.tensor([[reward]]), "done": torch.tensor([True])},
    )
    if (experts := chain[-1].completion.routed_experts) is not None:
        experts = experts.clone()
        for turn in reversed(chain[:-1]):  # As they were when each turn was sampled, not under later weights.
            if (own := turn.completion.routed_experts) is not None:
                experts[: len(own)] = own
        row["routed_experts"] = experts
    return row
