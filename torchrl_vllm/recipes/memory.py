"""How much memory a rank will need, from the model's configuration alone; and the settings under which it fits."""

from __future__ import annotations

import dataclasses
import logging
import os
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch
from torch import nn

from ..engines.budget import GB, USUAL_SHARE
from ..errors import ConfigError
from ..objectives.batches import MAX_TOKENS
from .keys import Config
from .loading import blocks_of, outline

logger = logging.getLogger("torchrl_vllm")

USABLE = 0.9  # The rest is for the allocator and the libraries.
_FEWEST_TOKENS, _MOST_TOKENS = 2048, 32768  # A smaller pass leaves a GPU idle.
# A layer keeps about this many values for each that enters or leaves one of its matrices.
_KEPT_PER_WIDTH = 1.5
# Each block of queries has its own copy of a shared prefix's keys. For each token, that makes at most these.
_MOST_COPIES, _FEWEST_QUERIES = 4, 256
_HEAD_BYTES = {"cpu": 0.1 * GB, "cuda": 2 * GB}  # A few copies of a chunk of logits.


class Lengths(NamedTuple):
    """In tokens: a row that the run will surely meet, the longest that it may, and the most that rows share."""

    certain: int
    longest: int
    shared: int


class Room(NamedTuple):
    """In bytes: all that a rank could have, and what it can count on beside the engines."""

    total: float
    free: float


class Choice(NamedTuple):
    micro_batch_tokens: int
    gradient_checkpointing: bool

    def applied_to(self, config: Config) -> Config:
        return dataclasses.replace(
            config,
            optimizer=dataclasses.replace(config.optimizer, micro_batch_tokens=self.micro_batch_tokens),
            trainer=dataclasses.replace(config.trainer, gradient_checkpointing=self.gradient_checkpointing),
        )


class Fit(NamedTuple):
    """The bytes that a choice takes: for rows that the run will surely meet, and for the longest that it may."""

    choice: Choice
    least: float
    most: float


@dataclass(frozen=True)
class MemoryNeeds:
    """In bytes, for one rank.

    Attributes:
        state: Weights, gradients and the optimizer.
        at_rest: What stays of that between steps.
        passing: What any pass holds of the weights and their gradients besides.
        head: The most that the chunks of logits take, and ``logits`` what they take for each token below that.
        casts: Autocast's copies of the layers' weights, which only checkpointing frees.
        layer: A layer's activations for one token, and ``scores`` those for a pair of tokens.
        keys: A token's key and value in a layer, for all heads.
        between: One token's input to a layer.
    """

    state: float
    at_rest: float
    passing: float
    head: float
    logits: float
    casts: float
    layers: int
    layer: float
    scores: float
    keys: float
    between: float

    def peak(self, tokens: int, length: int, shared: int, checkpointing: bool) -> float:
        """For a micro-batch of so many tokens, in rows of this length that may share so many."""
        copies = min(_MOST_COPIES, shared / _FEWEST_QUERIES)
        layer = tokens * (self.layer + self.scores * length + self.keys * copies) + self.casts / self.layers
        fixed = self.state + self.passing + min(self.head, tokens * self.logits)
        if checkpointing:  # One layer and its gradients.
            return fixed + 2 * layer + tokens * self.layers * self.between
        return fixed + (self.layers + 1) * layer


def needs_of(
    config: Config, sharding: str | None, ranks: int, device_type: str, bfloat16: bool
) -> MemoryNeeds:
    model, size = outline(config), 2 if bfloat16 else 4
    settings, blocks = model.config.get_text_config(), blocks_of(model) or [model]
    every, trained = _count(model), sum(p.numel() for p in model.parameters() if p.requires_grad)
    in_blocks, head = sum(map(_count, blocks)), model.get_output_embeddings().weight
    weight_shards = ranks if sharding in ("fsdp2", "zero3") else 1
    state = 4 * every / weight_shards + 12 * trained / (1 if sharding == "ddp" else ranks)
    if sharding in ("zero2", "zero3"):  # It keeps a second copy of its part for the optimizer.
        state += 4 * trained / ranks
    if config.optimizer.kl_coeff and not config.lora.rank:
        state += 4 * every / weight_shards
    passing = head.numel() * (size + (size + 4) * head.requires_grad)
    if weight_shards > 1:  # What is gathered: all outside the blocks, and two of those.
        passing += (every - in_blocks + 2 * in_blocks / len(blocks)) * (size + size * trained / every)
    is_eager = settings._attn_implementation == "eager"
    experts = getattr(settings, "num_experts_per_tok", None) or 1
    return MemoryNeeds(
        state=state,
        at_rest=state - 4 * trained / ranks if sharding in (None, "fsdp2") else state,
        passing=passing,
        head=_HEAD_BYTES[device_type],
        logits=16 * len(head),  # Four copies in float32.
        casts=2 * in_blocks if bfloat16 and weight_shards == 1 else 0,
        layers=len(blocks),
        layer=_KEPT_PER_WIDTH * size * sum(_widths(block, experts) for block in blocks) / len(blocks),
        scores=getattr(settings, "num_attention_heads", 0) * size if is_eager else 0,
        keys=2 * head.shape[1] * size,
        between=head.shape[1] * (size if sharding == "fsdp2" else 4),
    )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _widths(block: nn.Module, experts: int) -> int:
    """Of all matrices that a token passes through. An MoE has its experts' in one tensor."""
    matrices = [p for name, p in block.named_parameters() if p.ndim > 1 and "lora_" not in name]
    return sum(sum(p.shape[-2:]) * (experts if p.ndim == 3 else 1) for p in matrices)


def room_in(config: Config, total: float, engines_share: float) -> Room:
    if config.trainer.memory_gb:
        return Room(config.trainer.memory_gb * GB, config.trainer.memory_gb * GB)
    return Room(total, total * (USABLE - engines_share))


def room_on_host(config: Config) -> Room:
    """For a rank that trains on the CPU."""
    total = psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    share = config.engine.options.get("gpu_memory_utilization", USUAL_SHARE)
    return room_in(config, total, 0 if config.engine.urls else share)


def room_on_gpu(device: torch.device) -> Room:
    """Without any engine."""
    total = torch.cuda.get_device_properties(device).total_memory
    return Room(total, USABLE * total)


def fit(config: Config, needs: MemoryNeeds, free: float, lengths: Lengths, ranks: int) -> Fit:
    """The best that fits, or else the least that the configuration allows. Recomputing is the last resort."""
    asked, longest = config.trainer.gradient_checkpointing, lengths.longest
    if config.optimizer.micro_batch_tokens:
        budgets = [config.optimizer.micro_batch_tokens]
    else:  # A long prefix is computed once in each pass, so its rows need room beside it.
        budgets = [max(MAX_TOKENS, min(4 * lengths.shared, _MOST_TOKENS))]
        while budgets[-1] > (fewest := max(lengths.certain, _FEWEST_TOKENS)):
            budgets.append(max(budgets[-1] // 2, fewest))

    def peak(budget: int, checkpointing: bool, length: int) -> float:
        in_step = budget if config.agent else length * -(-config.rows_per_step // ranks)
        return needs.peak(max(length, min(budget, in_step)), length, lengths.shared, checkpointing)

    choices = [(b, on) for on in ((False, True) if asked == "auto" else (asked,)) for b in budgets]
    choice = next((choice for choice in choices if peak(*choice, longest) <= free), choices[-1])
    return Fit(Choice(*choice), peak(*choice, lengths.certain), peak(*choice, longest))


def choose(config: Config, needs: MemoryNeeds, room: Room, lengths: Lengths, ranks: int) -> Choice:
    """Says what it has chosen, and refuses what cannot fit."""
    (budget, checkpointing), least, most = fit(config, needs, room.free, lengths, ranks)
    longest = lengths.longest
    if least > room.total:
        raise ConfigError(
            f"A rank needs about {least / GB:.3g} GB for rows of {lengths.certain} tokens, and has "
            f"{room.total / GB:.3g} GB. {advice(config, needs, budget > lengths.certain, ranks)}"
        )
    if most > room.free:
        logger.warning(
            "A rank may run out of memory: it needs about %.3g GB for rows of %d tokens, and can count on %.3g GB. %s",
            *(most / GB, longest, room.free / GB, advice(config, needs, budget > longest, ranks)),
        )
    print(
        f"A rank needs up to {most / GB:.3g} GB of its {room.total / GB:.3g} GB, with {budget} tokens in a "
        f"micro-batch and gradient checkpointing {'on' if checkpointing else 'off'}.",
        flush=True,
    )
    return Choice(budget, checkpointing)


def advice(config: Config, needs: MemoryNeeds, has_slack: bool, ranks: int) -> str:
    options = config.optimizer
    shorter = "engine.options.max_model_len" if config.agent else "rollout.max_new_tokens"
    for_state = {
        "set lora.rank": not config.lora.rank,
        "set trainer.sharding to fsdp2": config.trainer.sharding in ("ddp", "zero2"),
        "set optimizer.kl_coeff to 0": options.kl_coeff and not config.lora.rank,
        "start more ranks" if ranks > 1 else "start several ranks with torchrun": True,
    }
    for_rows = {
        "set trainer.gradient_checkpointing to auto": config.trainer.gradient_checkpointing is False,
        "lower optimizer.micro_batch_tokens": has_slack,
        "set trainer.precision to bfloat16": config.trainer.precision == "float32",
        f"lower {shorter}": True,
    }
    state, rows = (
        ", or ".join(text for text, helps in own.items() if helps) for own in (for_state, for_rows)
    )
    return (
        f"Weights, gradients and the optimizer take {needs.state / GB:.3g} GB; for less, {state}. For the rest, "
        f"{rows}. If it has more memory than that, say so in trainer.memory_gb."
    )
