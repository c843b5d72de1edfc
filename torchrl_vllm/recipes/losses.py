"""TorchRL's losses, held to their papers, or the user's own: each token's term, and its weight in the step.

GRPO (arXiv:2402.03300) averages within each episode, and then over the episodes. DAPO (arXiv:2503.14476) and CISPO
(arXiv:2506.13585) average over all tokens.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives.llm import GRPOLoss

from ..errors import ConfigError
from ..objectives.actor import TokenActor
from ..objectives.rows import LOG_PROBS, TOKENS, TRAINED
from .keys import Config, OptimizerKeys
from .user_code import import_loss

_DAPO_EPSILON_HIGH = 0.28
OWN = "loss/"
"""Before the names of the other numbers that the user's loss gives."""


class ClippedLoss(GRPOLoss):
    """The term of GRPO and of DAPO, which differ in their bounds and weights.

    Attributes:
        log_probs: The actor's, for the last batch; and so is ``entropy``.
    """

    def _get_cur_log_prob(self, tensordict: TensorDictBase) -> tuple[Tensor, object, bool]:
        self.log_probs, distribution, is_composite = super()._get_cur_log_prob(tensordict)
        self.entropy = distribution.entropy()
        return self.log_probs, distribution, is_composite


class CISPOLoss(ClippedLoss):
    """TorchRL's differentiates the clipped ratio, which drops the very tokens that CISPO is there to keep."""

    def _compute_policy_objective(self, log_weight: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        clipped = log_weight.detach().clamp(max=self._clip_bounds[1])
        return -clipped.exp() * advantage * self.log_probs[..., None], (clipped != log_weight).float().mean()


class Objective:
    """The ratio is to the engines' own log-probabilities, which corrects for rollouts from older versions."""

    def __init__(self, config: Config, actor: TokenActor) -> None:
        self._options = options = config.optimizer
        self._actor, self._own = actor, import_loss(config.loss) if config.loss else None
        usual_high = _DAPO_EPSILON_HIGH if options.loss == "dapo" else options.clip_epsilon
        self._loss = (CISPOLoss if options.loss == "cispo" else ClippedLoss)(
            actor,
            clip_epsilon=(options.clip_epsilon, options.clip_epsilon_high or usual_high),
            aggregation="none",
            entropy_bonus=False,
            device=actor.device,
        )

    def __call__(
        self, batch: TensorDictBase, reference: Tensor | None, version: int | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """This batch's part of the loss; and the metrics, each summed over the trained tokens.

        Args:
            reference: The starting model's log-probabilities.
            version: That of the trainer's weights. None once they have moved on, and say nothing of the engines.
        """
        mask = batch[TRAINED]
        if self._own:
            distribution = self._actor.get_dist(batch)
            log_probs, entropy = distribution.log_prob(batch[TOKENS]), distribution.entropy()
            terms, found = _call_own(self._own, batch, log_probs, entropy)
            clipped = mask.new_zeros(())
        else:
            result, found = self._loss(batch), {}
            log_probs = self._loss.log_probs
            entropy = self._loss.entropy
            terms = result.loss_objective[..., 0]
            clipped = result.clip_fraction * mask.numel()  # TorchRL counts padding too.
        log_ratio = log_probs.detach() - batch[LOG_PROBS]
        factor = _correction(self._options, log_ratio)
        terms, gaps = terms * factor, log_ratio.abs()
        found |= {"tokens": mask, "entropy": entropy, "ratio_limited": factor != 1}
        if version is not None:
            fresh = batch["token_versions"] == version
            if (age := batch.get("context_age", None)) is not None:
                fresh &= age[:, None] == 0
            found |= {"compared": mask, "gap": gaps, "fresh": fresh, "fresh_gap": gaps * fresh}
        if reference is not None:
            found["kl"] = (reference - log_probs).expm1() - (reference - log_probs)
            terms = terms + self._options.kl_coeff * found["kl"]
        loss = (terms.where(mask, 0) * batch["weight"][:, None]).sum()
        sums = {name: values.detach().float().where(mask, 0).sum() for name, values in found.items()}
        return loss, {**sums, "clip_fraction": clipped, "loss": loss.detach()}


def _correction(options: OptimizerKeys, log_ratio: Tensor) -> Tensor:
    """A term is proportional to its ratio, so this makes it count as with ``ratio_cap`` at most, or not at all."""
    factor = torch.ones_like(log_ratio)
    if options.ratio_cap:
        factor = (math.log(options.ratio_cap) - log_ratio).clamp(max=0).exp()
    if options.ratio_mask:
        factor = factor.where(log_ratio.abs() <= math.log(options.ratio_mask), 0)
    return factor


def _call_own(
    function: Callable[..., object], batch: TensorDictBase, log_probs: Tensor, entropy: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    offered = {"log_probs": log_probs, "engine_log_probs": batch[LOG_PROBS], "entropy": entropy}
    offered |= {"advantage": batch["advantage"][:, 0], "mask": batch[TRAINED]}
    asked = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in asked.values())
    result = function(**{name: value for name, value in offered.items() if takes_any or name in asked})
    given = {"loss": None, **result} if isinstance(result, Mapping) else {"loss": result}
    results = {name: _checked(name, value, log_probs.shape) for name, value in given.items()}
    if not (terms := results.pop("loss")).requires_grad:
        raise ConfigError("The loss has no gradient. Compute it from log_probs or entropy.")
    return terms, {f"{OWN}{name}": value for name, value in results.items()}


def _checked(name: str, value: object, shape: torch.Size) -> Tensor:
    if isinstance(value, Tensor) and value.shape in (shape, (shape[0], 1)):
        return value
    given = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.100}"
    raise ConfigError(
        f"The loss gave {given} for {name!r}. It must give a value for each token, {tuple(shape)}, or for each "
        f"row, ({shape[0]}, 1), and leave the average to train: a step has several micro-batches."
    )


def weighed(config: Config, episodes: Sequence[Sequence[TensorDictBase]]) -> list[TensorDictBase]:
    """Those rows of an optimizer step's episodes that have a gradient, each with the ``weight`` of its tokens.

    If none has, one stays all the same, since the metrics compare the trainer with the engines on it.
    """
    tokens = [sum(int(row[TRAINED].sum()) for row in rows) for rows in episodes]
    episode_count, token_count = sum(map(bool, episodes)), sum(tokens)
    sampled = []
    for rows, count in zip(episodes, tokens, strict=True):
        weight = 1 / max(1, count * episode_count if config.optimizer.loss == "grpo" else token_count)
        sampled += [row.set("weight", torch.tensor(weight)) for row in rows if row[TRAINED].any()]
    if config.optimizer.kl_coeff or config.loss:
        return sampled
    return [row for row in sampled if row["advantage"]] or sampled[:1]
