"""Padding by length rather than by token value: a real token may well equal the pad token."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack


def pad(rows: list[TensorDictBase], tokens: Any, log_probs: Any, masks: Any, pad_token: int) -> None:
    """Pad prompts on the left and responses on the right, in place. Log-probabilities are padded with 0."""

    def lengths(field: str) -> list[int] | None:
        values = [row.get((tokens, field), None) for row in rows]
        return [len(value) for value in values] if isinstance(values[0], torch.Tensor) else None

    none = [0] * len(rows)
    responses = lengths("response") or none
    prompts = lengths("prompt") or (none if lengths("response") else lengths("full")) or none
    # In history mode, a template's closing follows the response.
    tails = (
        [full - prompt for full, prompt in zip(fulls, prompts, strict=True)]
        if (fulls := lengths("full"))
        else responses
    )
    for row, prompt, response, tail in zip(rows, prompts, responses, tails, strict=True):
        left, right = max(prompts) - prompt, max(responses) - response
        sides = {"prompt": (left, 0), "response": (0, right)}
        whole = (left, max(tails) - tail)
        for key, value in ((tokens, pad_token), (log_probs, 0), (masks, 0)):
            group = row.get(key, None)
            if group is None:
                continue
            for field, tensor in list(group.items()):
                if isinstance(tensor, torch.Tensor):
                    padded = torch.nn.functional.pad(tensor, sides.get(field, whole), value=value)
                    group.set(field, padded)
            group.set("padded", True)


def unpad(
    td: TensorDictBase, key: Any, mask_keys: list[Any], pad_token: int, ends_turn: bool
) -> TensorDictBase:
    """The tokens under ``key`` without padding: by an attention mask if there is one, else at both ends."""
    rows = []
    for row in td.unbind(0):
        tokens = row.get(key)
        masks = (row.get(name, None) for name in mask_keys)
        mask = next((m for m in masks if isinstance(m, torch.Tensor) and m.shape == tokens.shape), None)
        if mask is not None:
            tokens = tokens[mask.bool()]
        elif len(real := (tokens != pad_token).nonzero()):
            tokens = tokens[int(real[0]) : int(real[-1]) + 1 + ends_turn]
        rows.append(TensorDict({key: tokens}))
    return lazy_stack(rows)
