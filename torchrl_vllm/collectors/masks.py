"""Which tokens of a conversation are the assistant's, for chat templates that do not mark them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import torch

from .history_text import TextKeeping

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def assistant_mask(
    tokenizer: PreTrainedTokenizerBase, template: str, messages: list[dict[str, Any]], tokens: list[int]
) -> torch.Tensor | None:
    """What an engine would have sampled: from the end of each generation prompt to the token that ends the turn.

    None if the template rewrites earlier turns, so that they are no prefix of the whole.
    """

    def encode(count: int, prompting: bool) -> list[int]:
        options = {"chat_template": template, "add_generation_prompt": prompting, "return_dict": False}
        return cast(
            list[int], TextKeeping(tokenizer).apply_chat_template(messages[:count], tokenize=True, **options)
        )

    special = {
        *tokenizer.all_special_ids,
        *(i for i, t in tokenizer.added_tokens_decoder.items() if t.special),
    }
    mask = torch.zeros(len(tokens), dtype=torch.bool)
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if not index:
            return None
        prompt, turn = encode(index, True), encode(index + 1, False)
        start, stop = (shared_length(ids, tokens) for ids in (prompt, turn))
        if start < len(prompt) - 1 or stop < len(turn) - 1:  # The last token may merge with the next.
            return None
        ends = [position + 1 for position in range(start, stop) if tokens[position] in special]
        mask[start : ends[-1] if ends else stop] = True
    return mask


def shared_length(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
