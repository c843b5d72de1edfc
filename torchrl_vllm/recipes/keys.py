"""The recipe's settings: each key with its type, default and meaning."""

# ruff: noqa: RUF009 - _key makes a field with a factory.

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

T = TypeVar("T")
# At the usual rate, the demo's dozen steps add up to less than bfloat16 can show. At 3e-5, float32 overshoots.
DEMO_LR = 2e-5


def _key(default: T, meaning: str) -> T:
    return field(default_factory=lambda: copy.copy(default), metadata={"help": meaning})


@dataclass
class RolloutKeys:
    prompts_per_step: PositiveInt = _key(4, "prompts in one step")
    samples_per_prompt: PositiveInt = _key(6, "completions, or episodes, that are compared with each other")
    max_new_tokens: PositiveInt = _key(12, "the most tokens of a completion, or of an agent's turn")
    temperature: PositiveFloat = _key(1.0, "for sampling")
    stop: list[str] = _key([], "strings that end a completion")
    chat_template_kwargs: dict[str, Any] = _key({}, "for the chat template, such as {enable_thinking: false}")
    tool_parser: str | None = _key(
        None,
        "one of vLLM's parsers for an agent's tool calls; by default they are read in the template's own form",
    )
    max_prompt_tokens: PositiveInt | None = _key(
        None, "the longest prompt; by default, whatever leaves room to answer"
    )
    long_prompts: Literal["refuse", "skip"] = _key("refuse", "what to do about longer ones")
    episode_timeout: PositiveFloat = _key(600.0, "seconds after which an agent's episode has failed")
    failure_reward: float | None = _key(
        None, "the reward of an agent's episode that fails; by default it is left out"
    )
    dynamic_sampling: Literal["auto"] | bool = _key(
        "auto", "replace a group that has no advantage by the next prompt's; auto is true for dapo"
    )
    max_replacements: PositiveInt = _key(
        8, "for each prompt of a step, on average; then it takes groups as they are"
    )
    collectors: PositiveInt = _key(1, "async mode: processes that generate and score")
    max_staleness: NonNegativeInt = _key(2, "async mode: how many steps generation may run ahead of training")


@dataclass
class ScoringKeys:
    concurrency: PositiveInt | None = _key(
        None, "calls of a reward at once; by default 16, but 1 for a plain function that takes completion"
    )
    timeout: PositiveFloat = _key(
        600.0, "seconds after which a call is stopped, and its rollout has no advantage"
    )


@dataclass
class EvaluationKeys:
    samples_per_prompt: PositiveInt = _key(1, "for each held-out prompt; several give pass@k")
    temperature: NonNegativeFloat | None = _key(
        None, "by default 0 for one sample, and rollout.temperature for several"
    )
    pass_reward: float = _key(1.0, "the least reward with which a sample passes")


@dataclass
class OptimizerKeys:
    lr: NonNegativeFloat = _key(1e-5, f"AdamW's learning rate; {DEMO_LR:g} for the built-in task")
    warmup_steps: NonNegativeInt = _key(0, "steps over which the learning rate rises to lr")
    schedule: Literal["constant", "linear", "cosine"] = _key(
        "constant", "how it then falls until the last step"
    )
    weight_decay: NonNegativeFloat = _key(0.0, "AdamW's")
    max_grad_norm: PositiveFloat = _key(1.0, "gradients are clipped to this norm")
    loss: Literal["grpo", "dapo", "cispo"] = _key(
        "grpo", "each as in its paper; grpo weighs episodes alike, and the others tokens"
    )
    clip_epsilon: PositiveFloat = _key(
        0.2, "how far the ratio to the engines' probability may fall below 1; cispo has no such bound"
    )
    clip_epsilon_high: PositiveFloat | None = _key(
        None, "the same upwards; by default clip_epsilon, and 0.28 for dapo"
    )
    kl_coeff: NonNegativeFloat = _key(
        0.0, "the weight of the KL divergence from the starting model (TRL's beta)"
    )
    mask_truncated: bool = _key(False, "do not train on completions that reached max_new_tokens")
    ratio_cap: PositiveFloat | None = _key(
        None, "a token counts as if its ratio to the engines' probability were at most this, such as 2"
    )
    ratio_mask: PositiveFloat | None = _key(
        None, "a token whose ratio is above this, or below its inverse, is left out"
    )
    minibatches: PositiveInt = _key(1, "a step's groups are split among this many optimizer steps")
    epochs: PositiveInt = _key(1, "how often a step goes through its minibatches")
    micro_batch_tokens: PositiveInt | None = _key(
        None, "distinct tokens in one forward pass of a rank; by default 8192, or as rows and memory need"
    )
    micro_batch_size: PositiveInt | None = _key(None, "the most rows in such a pass")


@dataclass
class TrainerKeys:
    sharding: Literal["auto", "ddp", "fsdp2", "zero2", "zero3"] = _key(
        "auto", "for several ranks; auto follows accelerate launch, and is fsdp2 under torchrun"
    )
    precision: Literal["auto", "float32", "bfloat16"] = _key(
        "auto", "of the arithmetic, since weights stay float32; auto is bfloat16 on a GPU"
    )
    gradient_checkpointing: Literal["auto"] | bool = _key(
        "auto", "recompute activations to save memory; auto does if the run would not fit otherwise"
    )
    memory_gb: PositiveFloat | None = _key(None, "what a rank may use; by default, found from its device")


@dataclass
class LoraKeys:
    rank: NonNegativeInt = _key(0, "0 trains all weights; LoRA wants a learning rate about ten times higher")
    alpha: PositiveFloat = _key(32.0, "the update is scaled by alpha / rank")
    target_modules: list[str] = _key(["all-linear"], "the layers that get an adapter")


@dataclass
class EngineKeys:
    count: PositiveInt = _key(1, "vLLM engines to start")
    tensor_parallel_size: PositiveInt = _key(1, "workers of each")
    urls: list[str] = _key([], "running vLLM servers to use instead")
    options: dict[str, Any] = _key({}, "for vLLM, as --engine.options.NAME VALUE")


@dataclass
class SyncKeys:
    enabled: bool = _key(True, "false leaves the engines on the starting weights")
    transport: Literal["auto", "shm", "tcp", "gloo", "nccl", "ipc"] = _key("auto", "how weights travel")
    lora: Literal["auto", "merge", "adapter"] = _key("auto", "how LoRA reaches the engines")
    in_flight: Literal["auto", "wait", "abort", "keep"] | NonNegativeFloat = _key(
        "auto", "what a sync does with running requests, or seconds to wait; auto keeps them in async mode"
    )
    cache: Literal["auto", "drop", "keep"] = _key(
        "auto", "whether running episodes keep their cache across a sync; auto keeps it in async mode"
    )
    timeout: PositiveFloat = _key(
        300.0, "seconds without progress after which an engine or a rank is given up"
    )


@dataclass
class Config:
    model: str = _key("HuggingFaceTB/SmolLM2-135M-Instruct", "a name on the Hub, or a folder")
    prompts: str | None = _key(
        None,
        "JSON Lines, CSV, Parquet, a saved data set, or NAME[:CONFIG][:SPLIT] on the Hub; by default, sums",
    )
    validation: str | None = _key(None, "prompts for evaluation, in the same forms, in place of held_out")
    encoding: str = _key("utf-8", "of prompt files without a byte-order mark, such as cp1250")
    prompt_column: str = _key("prompt", "the column that has the text or the messages")
    system_prompt: str | None = _key(None, "goes before prompts that have none")
    reward: str | list[str] | None = _key(
        None, "file.py:function, or several; by default, whether the last number is the column answer"
    )
    reward_weights: list[float] = _key([], "one for each reward; by default 1")
    agent: str | None = _key(None, "file.py:function that runs an episode and returns its reward")
    advantage: str | None = _key(
        None, "file.py:function from a group's rewards to their advantages; by default they are standardized"
    )
    loss: str | None = _key(
        None, "file.py:function that gives each token's term, in place of optimizer.loss's"
    )
    held_out: NonNegativeFloat = _key(0.2, "the share of prompts, at most 256, kept for evaluation")
    steps: PositiveInt = _key(12, "batches of rollouts in all, each followed by a sync")
    seed: NonNegativeInt = _key(0, "for the order of prompts, LoRA and the engines")
    output_dir: str = _key("runs/grpo", "for all results; a run found there is resumed")
    mode: Literal["sync", "async"] = _key("sync", "async generates while the trainer steps")
    eval_every: NonNegativeInt = _key(0, "steps between evaluations; 0 evaluates only before and after")
    checkpoint_every: PositiveInt = _key(6, "steps between checkpoints")
    keep_checkpoints: PositiveInt = _key(1, "how many of the last checkpoints stay")
    store: str | None = _key(
        None, "a folder, or a URL such as s3://bucket/run, for each version of the weights; audit needs it"
    )
    keep_versions: PositiveInt | None = _key(None, "how many of the last versions stay there; by default all")
    show_completions: NonNegativeInt = _key(2, "how many to print at the first step and at each checkpoint")
    loggers: list[Literal["csv", "tensorboard", "wandb"]] = _key([], "where metrics go besides metrics.jsonl")
    ray_address: str | None = _key(
        None, "a Ray cluster for engines and collectors; local starts a private one"
    )
    rollout: RolloutKeys = field(default_factory=RolloutKeys)
    scoring: ScoringKeys = field(default_factory=ScoringKeys)
    evaluation: EvaluationKeys = field(default_factory=EvaluationKeys)
    optimizer: OptimizerKeys = field(default_factory=OptimizerKeys)
    trainer: TrainerKeys = field(default_factory=TrainerKeys)
    lora: LoraKeys = field(default_factory=LoraKeys)
    engine: EngineKeys = field(default_factory=EngineKeys)
    sync: SyncKeys = field(default_factory=SyncKeys)

    @property
    def rewards(self) -> list[str]:
        return [self.reward] if isinstance(self.reward, str) else self.reward or []

    @property
    def rows_per_step(self) -> int:
        return self.rollout.prompts_per_step * self.rollout.samples_per_prompt

    @property
    def replacements_per_prompt(self) -> int:
        asked = self.rollout.dynamic_sampling
        is_on = self.optimizer.loss == "dapo" if asked == "auto" else asked
        return self.rollout.max_replacements if is_on else 0

    @property
    def evaluation_temperature(self) -> float:
        if self.evaluation.temperature is not None:
            return self.evaluation.temperature
        return self.rollout.temperature if self.evaluation.samples_per_prompt > 1 else 0.0
