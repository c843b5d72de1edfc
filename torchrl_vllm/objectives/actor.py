"""TokenActor: what TorchRL's losses ask for a distribution."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from . import attention, head, taps
from .forest import Forest, Indices
from .probe import probe
from .rows import REAL, TOKENS, TRAINED, check, side_by_side


class _Distribution(torch.distributions.Distribution):
    """Over each token of a batch, given those before it. Outside its ``mask``, all that it gives is 0."""

    def __init__(
        self, score: Callable[[Tensor], tuple[Tensor, Tensor]], tokens: Tensor, mask: Tensor
    ) -> None:
        super().__init__(mask.shape, validate_args=False)
        self._score, self._tokens, self.mask = score, tokens, mask
        self._entropy: Tensor | None = None

    def __repr__(self) -> str:
        return f"TokenDistribution(batch_shape={tuple(self.batch_shape)})"

    def log_prob(self, value: Tensor) -> Tensor:
        log_probs, self._entropy = self._score(value[self.mask].long())
        return self._spread(log_probs)

    def entropy(self) -> Tensor:
        if self._entropy is None:
            _, self._entropy = self._score(self._tokens[self.mask].long())
        return self._spread(self._entropy)

    def _spread(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.mask.shape).masked_scatter(self.mask, values)


class TokenActor(nn.Module):
    """The actor for TorchRL's ``GRPOLoss``, ``DAPO`` and ``CISPOLoss``, at the cost of a batch's distinct tokens.

    What rows have in common is computed once, and whole logits never exist. It first tries both on a few tokens.
    A model that gives another result gets padded rows, or computes its own logits, and a warning says why.
    Every rank of a sharded model must make its actor at the same time.

    Args:
        model: A causal model of transformers as it is trained: with PEFT, and under DDP, FSDP2 or DeepSpeed.
        temperature: For rows that do not say at which they were sampled.

    Example:
        >>> from torchrl.objectives.llm import GRPOLoss
        >>> actor = TokenActor(model)
        >>> loss = GRPOLoss(actor, entropy_bonus=False)
        >>> async def agent(episode, row):
        ...     return len((await episode.chat([{"role": "user", "content": row}], max_tokens=4))["content"])
        >>> [group] = EpisodeCollector(engine, agent, ["2 + 2?"], group_size=3)
        >>> for batch, share in micro_batches(group, actor):
        ...     (share * loss(batch).loss_objective).backward()
    """

    def __init__(self, model: nn.Module, temperature: float = 1.0) -> None:
        super().__init__()
        if not hasattr(taps.unwrapped(model), "get_output_embeddings"):
            raise TypeError(
                f"A TokenActor needs a causal model of transformers, not a {type(model).__name__}."
            )
        if not temperature >= 0:
            raise ValueError(f"temperature must be at least 0, not {temperature}.")
        self.model, self._temperature = model, temperature
        self.abilities = probe(model, self.device)

    @property
    def device(self) -> torch.device:
        """Where the model takes its inputs."""
        return taps.unwrapped(self.model).get_input_embeddings().weight.device

    def get_dist(self, batch: TensorDictBase, logits_key: str = "") -> _Distribution:
        """One forward pass on rows, which may be padded.

        The result has ``log_prob(tokens)``, ``entropy()``, and the ``mask`` of the tokens that are trained on.
        """
        if batch.ndim != 1 or not len(batch):
            raise ValueError(
                f"The actor takes one dimension of rows, not a batch of shape {tuple(batch.shape)}."
            )
        check(batch[0])
        batch = side_by_side(batch.select(TOKENS, TRAINED, REAL, "temperature", strict=False).unbind(0))
        tokens, real = batch[TOKENS], batch[REAL]
        mask = batch[TRAINED].bool() & real & (real.cumsum(1) > 1)  # Nothing predicts a row's first token.
        temperatures = batch.get("temperature", torch.full((len(batch),), self._temperature)).to(mask.device)
        # Greedy tokens have the log-probabilities of temperature 1.
        temperatures = temperatures.float().where(temperatures > 0, 1).view(-1, 1).expand(mask.shape)[mask]
        rows, places = [], []
        for own, is_real, is_trained in zip(
            *(x.numpy(force=True) for x in (tokens, real, mask)), strict=True
        ):
            rows.append(own[is_real].astype(np.int64))
            places.append(np.flatnonzero(is_trained[is_real]) - 1)
        score = self._run(rows, places, temperatures.to(self.device))
        return _Distribution(score, tokens.to(self.device), mask.to(self.device))

    def _run(
        self, rows: list[Indices], places: list[Indices], temperatures: Tensor
    ) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """A function from labels, one for each of the rows' ``places``, to their log-probabilities and entropy."""
        finish = self.abilities.finish
        with self._laid_out(rows) as (inputs, paths):
            wanted = np.concatenate([path[own] for path, own in zip(paths, places, strict=True)])
            positions = torch.tensor(wanted, device=self.device)
            if finish is None:
                logits = taps.run_to_logits(self.model, inputs, positions)
                return functools.partial(head.scores_of_logits, logits, temperatures)
            hidden, weight, bias, _ = taps.run_to_head(self.model, inputs, positions)
        return functools.partial(head.scores, hidden, weight, bias, finish, temperatures)

    @contextlib.contextmanager
    def _laid_out(self, rows: list[Indices]) -> Iterator[tuple[dict[str, Tensor], list[Indices]]]:
        """The model's inputs, and where each row's tokens are in them."""
        config = taps.unwrapped(self.model).config.get_text_config()
        if self.abilities.takes_forests and attention.is_installed(config):  # The user may have set another.
            forest = Forest.of(rows)
            with attention.over(forest, self.device) as inputs:
                yield inputs, forest.paths
        else:  # Padded on the right, where no kind of causal layer can see it.
            width = max(map(len, rows))
            padded = np.stack([np.pad(row, (0, width - len(row)), "edge") for row in rows])
            paths = [number * width + np.arange(len(row)) for number, row in enumerate(rows)]
            yield {"input_ids": torch.tensor(padded, device=self.device)}, paths
