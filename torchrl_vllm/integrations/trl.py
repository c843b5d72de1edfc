"""TRL's ``GRPOTrainer``, generating on our engines."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import Any

from .. import ConfigError, EngineError, EnginePool, vLLMRemoteWeightUpdater
from ..errors import require
from .callback import SyncCallback

require("trl", "trl")

import trl  # noqa: E402
from accelerate.utils import broadcast_object_list, gather_object  # noqa: E402

logger = logging.getLogger("torchrl_vllm")


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's trainer with one more argument. It syncs after each optimizer step and on resume, and keeps TRL's
    correction for the engines' log-probabilities. The engines are current when ``train()`` returns, and stay open.

    Args:
        engines: One engine or several, or an updater that has them, for options of your own. Only the first
            process needs engines. The other arguments are TRL's; ``use_vllm`` and its server's are not needed.

    Example:
        >>> GRPOTrainer(name, reward, GRPOConfig("out"), train_dataset=data, engines=[LocalEngine(name)]).train()
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: trl.GRPOConfig | None = None,
        *more: Any,
        engines: Any,
        **options: Any,
    ) -> None:
        if args is not None:
            args = copy.copy(args)
            args.use_vllm = False  # Or TRL would start a vLLM of its own, or wait for its server.
        super().__init__(model, reward_funcs, args, *more, **options)
        # From here on TRL takes the path of a vLLM server, which is where it corrects the log-probabilities.
        self.use_vllm = self.args.use_vllm = True
        self.vllm_mode = self.args.vllm_mode = "server"
        self.vllm_generation, self._last_loaded_step = _Generation(self, engines), -1

    def train(self, *args: Any, **options: Any) -> Any:
        with self.vllm_generation.connected():
            return super().train(*args, **options)

    def evaluation_loop(self, *args: Any, **options: Any) -> Any:
        with self.vllm_generation.connected():
            return super().evaluation_loop(*args, **options)


class _Generation:
    """Stands where TRL has its ``VLLMGeneration``."""

    return_sampling_mask = False

    def __init__(self, trainer: GRPOTrainer, engines: Any) -> None:
        self._trainer, self._engines, self._is_main = trainer, engines, trainer.accelerator.is_main_process
        self._updater: vLLMRemoteWeightUpdater | None = None
        self._sampling = _sampling(trainer.args, trainer.eos_token_ids)
        if self._is_main and not engines:
            raise ConfigError("The first process needs at least one engine in engines=.")

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Only while TRL trains or evaluates, so that nothing is left running."""
        if self._updater is not None:
            yield
            return
        trainer, updater = self._trainer, self._engines
        with contextlib.ExitStack() as stack:
            if not isinstance(updater, vLLMRemoteWeightUpdater):
                updater = stack.enter_context(
                    vLLMRemoteWeightUpdater(updater if self._is_main else [], trainer.model)
                )
            if self._is_main:
                self._pool = stack.enter_context(EnginePool(updater.engines, tokenizer=trainer._tokenizer))
                _check_logprobs(self._pool, trainer.args)
            self._callback = _Callback(updater)
            trainer.add_callback(self._callback)
            stack.callback(trainer.remove_callback, self._callback)
            self._updater, trainer._last_loaded_step = updater, -1
            stack.callback(setattr, self, "_updater", None)
            yield

    def sync_weights(self) -> None:
        """In training the callback has done it already."""
        if not self._callback.has_pushed:
            self._callback._push(self._trainer.model)

    def generate(
        self, prompts: list[list[int]], images: list[object] | None = None, **_: object
    ) -> tuple[list[list[int]], list[list[int]], list[list[list[float]]], None, None]:
        """Each process gives its prompts, repeated for each generation, and gets their completions."""
        if images and any(images):
            raise ConfigError("These engines take text only. Leave the images out, or use TRL's own trainer.")
        each = gather_object([prompts])
        answer: list[Any] = [None]
        try:
            if self._is_main:
                found = self._pool.generate([prompt for own in each for prompt in own], **self._sampling)
                answer = [[(c.token_ids, [[value] for value in c.logprobs]) for c in found]]
        finally:
            broadcast_object_list(answer)  # The others are waiting, also if it failed.
        if answer[0] is None:
            raise EngineError("Generation failed on the first process, whose log has the cause.")
        first = sum(map(len, each[: self._trainer.accelerator.process_index]))
        own = answer[0][first : first + len(prompts)]
        return prompts, [ids for ids, _ in own], [values for _, values in own], None, None


class _Callback(SyncCallback):
    has_pushed = False

    def _push(self, model: Any) -> None:
        super()._push(model)
        self.has_pushed = True


def _sampling(args: trl.GRPOConfig, stop_ids: list[int]) -> dict[str, Any]:
    sampling = {
        name: getattr(args, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    }
    sampling = {name: value for name, value in sampling.items() if value is not None}
    sampling |= {
        "max_tokens": args.max_completion_length,
        "stop_token_ids": stop_ids,
        **(args.generation_kwargs or {}),
    }
    if args.vllm_structured_outputs_regex:
        sampling["structured_outputs"] = {"regex": args.vllm_structured_outputs_regex}
    if args.vllm_importance_sampling_correction:
        if sampling.get("structured_outputs") or sampling["repetition_penalty"] != 1:
            raise ConfigError(
                "The trainer cannot reproduce the probabilities of structured outputs or of a repetition_penalty. "
                "Set vllm_importance_sampling_correction=False."
            )
        if sampling.get("top_p", 1) < 1 or sampling.get("top_k", 0) > 0 or sampling.get("min_p", 0) > 0:
            logger.warning(
                "With top_p, top_k or min_p, TRL's correction for the engines' log-probabilities is biased."
            )
    return {**sampling, "detokenize": bool(sampling.get("stop"))}


def _check_logprobs(pool: EnginePool, args: trl.GRPOConfig) -> None:
    """The trainer divides its logits by the temperature, so the engines must report that too."""
    for engine in pool.engines if args.vllm_importance_sampling_correction and args.temperature != 1 else ():
        if engine._info["logprobs_mode"] != "processed_logprobs":
            raise ConfigError(
                f"At a temperature of {args.temperature:g}, {engine!r} must report what it samples from. "
                'Start it with logprobs_mode="processed_logprobs", or set vllm_importance_sampling_correction=False.'
            )
