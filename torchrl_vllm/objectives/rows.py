"""The keys of a row that the trainer reads, and rows side by side as TorchRL's losses take them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, is_leaf_nontensor
from tensordict.tensorclass import NonTensorStack

from .forest import Indices

TOKENS, LOG_PROBS = ("tokens", "full"), ("log_probs", "full")
TRAINED, REAL = ("masks", "all_assistant_mask"), ("masks", "all_attention_mask")


def check(row: TensorDictBase) -> None:
    for key in (TOKENS, TRAINED):
        if row.get(key, None) is None:
            raise ValueError(f"A row has no {key}. The actor takes rows as Episode.finish gives them.")
    if row[TOKENS].ndim != 1 or row[TRAINED].shape != row[TOKENS].shape:
        raise ValueError(
            f"A row's {TOKENS} and {TRAINED} are one value for each token, but their shapes are "
            f"{tuple(row[TOKENS].shape)} and {tuple(row[TRAINED].shape)}. Flatten a batch to one dimension of rows."
        )


def tokens_of(row: TensorDictBase) -> Indices:
    """Without any padding."""
    tokens, real = row[TOKENS].numpy(force=True).astype(np.int64, copy=False), row.get(REAL, None)
    return tokens if real is None else tokens[real.numpy(force=True).astype(bool)]


def blank_row() -> TensorDictBase:
    tokens = torch.zeros(2, dtype=torch.int64)
    row = {TOKENS: tokens, LOG_PROBS: tokens.float(), TRAINED: tokens.bool(), "token_versions": tokens - 1}
    return TensorDict({**row, "advantage": torch.zeros(1, 1)})


def side_by_side(rows: Sequence[TensorDictBase]) -> TensorDictBase:
    """Padded on the left, with the keys that all of them have."""
    batch = TensorDict(batch_size=[len(rows)])
    key: NestedKey
    for key in rows[0].keys(True, True, is_leaf=is_leaf_nontensor):
        values = [row.get(key, None) for row in rows]
        if any(value is None for value in values):
            continue
        if not isinstance(values[0], torch.Tensor):
            batch.set(key, NonTensorStack(*values))
        elif values[0].ndim:
            padding = -1 if key == "token_versions" else 0
            batch.set(key, torch.nn.utils.rnn.pad_sequence(values, True, padding, padding_side="left"))
        else:
            batch.set(key, torch.stack(values))
    real = [row.get(REAL, torch.ones_like(row[TOKENS])).bool() for row in rows]
    return batch.set(REAL, torch.nn.utils.rnn.pad_sequence(real, True, False, padding_side="left"))
