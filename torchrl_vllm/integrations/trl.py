"""TRL's ``GRPOTrainer``, generating on our engines."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from .. import Completion, ConfigError, EngineError, EnginePool, vLLMRemoteWeightUpdater
from ..errors import require
from ..net.collectives import Collectives
from ..net.messages import Json
from ..protocol.generation import is_greedy
from ..rollouts.sampling import check_logprobs, derived_seed, report_overridden, without_reshaping

require("trl", "trl")

import trl  # noqa: E402


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's trainer with one more argument. It syncs when it is about to generate with new weights, and keeps TRL's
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
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = trl.GRPOConfig(f"{name.split('/')[-1]}-GRPO")  # As TRL names it.
        args = copy.copy(args)
        args.use_vllm = False  # Or TRL would start a vLLM of its own, or wait for its server.
        _keep_to_one_gpu(args, loads_a_model=isinstance(model, str) or bool(args.beta))
        super().__init__(model, reward_funcs, args, *more, **options)
        # From here on TRL takes the path of a vLLM beside it that all processes share. There it corrects the
        # log-probabilities, and asks that vLLM how long a conversation may grow.
        self.use_vllm = self.args.use_vllm = True
        self.vllm_mode = self.args.vllm_mode = "colocate"
        self.args.vllm_tensor_parallel_size = self.accelerator.num_processes
        self.vllm_generation, self._last_loaded_step = _PoolGeneration(self, engines), -1

    def train(self, *args: Any, **options: Any) -> Any:
        with self.vllm_generation.connected():
            result = super().train(*args, **options)
            if self._last_loaded_step != self.state.global_step or self.args.load_best_model_at_end:
                self.vllm_generation.sync_weights()
            return result

    def evaluation_loop(self, *args: Any, **options: Any) -> Any:
        with self.vllm_generation.connected():
            return super().evaluation_loop(*args, **options)


def _keep_to_one_gpu(args: trl.GRPOConfig, loads_a_model: bool) -> None:
    """A lone process would spread its models over all GPUs that it sees, those that engines have filled too."""
    if args.n_gpu <= 1:
        return
    if loads_a_model:
        args.model_init_kwargs = {
            "device_map": {"": args.device.index or 0},
            **(args.model_init_kwargs or {}),
        }
    args._n_gpu = 1  # As transformers does for a model that is placed by a map. TRL refuses any other count.


class _PoolGeneration:
    """Stands where TRL has its ``VLLMGeneration``."""

    return_sampling_mask = False

    def __init__(self, trainer: GRPOTrainer, engines: Any) -> None:
        self._trainer, self._engines, self._is_main = trainer, engines, trainer.accelerator.is_main_process
        self._updater: vLLMRemoteWeightUpdater | None = None
        self._ranks = Collectives(None, trainer.accelerator.device)
        self._sampling = _sampling(trainer.args, trainer.eos_token_ids)
        self._corrects = trainer.args.vllm_importance_sampling_correction
        self._step, self._requests = -1, itertools.count()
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
                if self._corrects:
                    check_logprobs(self._pool.engines, trainer.args.temperature)
            lengths = [engine.info.max_model_len for engine in updater.engines] if self._is_main else [0]
            model_config = SimpleNamespace(max_model_len=self._ranks.from_first(min(lengths)))
            self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=model_config))
            self._updater, trainer._last_loaded_step = updater, -1
            stack.callback(setattr, self, "_updater", None)
            yield

    def sync_weights(self) -> None:
        """TRL calls this before it generates, if there has been a step since the last call."""
        assert self._updater is not None
        self._updater.push_weights(self._trainer.model if self._updater.model is None else None)

    def generate(
        self, prompts: list[list[int]], images: list[object] | None = None, **_: object
    ) -> tuple[list[list[int]], list[list[int]], list[list[list[float]]], None, None]:
        """Each process gives its prompts, repeated for each generation, and gets their completions."""
        if images and any(images):
            raise ConfigError("These engines take text only. Leave the images out, or use TRL's own trainer.")
        each, answer = self._ranks.from_each(prompts), None
        try:
            if self._is_main:
                found = self._complete([prompt for own in each for prompt in own])
                answer = [(c.token_ids, [[value] for value in c.logprobs]) for c in found]
        finally:
            answer = self._ranks.from_first(answer)  # The others are waiting, also if it failed.
        if answer is None:
            raise EngineError("Generation failed on the first process, whose log has the cause.")
        first = sum(map(len, each[: self._trainer.accelerator.process_index]))
        own = answer[first : first + len(prompts)]
        return prompts, [ids for ids, _ in own], [values for _, values in own], None, None

    def _complete(self, prompts: list[list[int]]) -> list[Completion]:
        """One completion of each. A seed makes a run repeatable, but never two of its requests alike."""
        pool, sampling, step = self._pool, self._sampling, self._trainer.state.global_step
        if sampling.get("seed") is None or is_greedy(sampling):
            sampled = pool.generate(prompts, **sampling)
        else:
            if step != self._step:
                self._step, self._requests = step, itertools.count()
            seeds = [derived_seed(sampling["seed"], step, next(self._requests)) for _ in prompts]
            futures = [
                pool.submit(p, **{**sampling, "seed": seed}) for p, seed in zip(prompts, seeds, strict=True)
            ]
            sampled = [future.result()[0] for future in futures]  # The pool has deadlines of its own.
        if not self._corrects:
            return sampled
        return pool.dispatcher.rescored(sampled, sampling, self._trainer.args.temperature or 1.0).result()


def _sampling(args: trl.GRPOConfig, stop_ids: list[int]) -> Json:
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
        _check_correction(args, sampling)
        sampling, changed = without_reshaping(sampling)
        if sampling["temperature"] != args.temperature:  # The trainer divides its logits by the second.
            changed.add("temperature")
        report_overridden(changed, set())
        sampling["temperature"] = args.temperature
    return {**sampling, "n": 1, "logprobs": 0, "detokenize": bool(sampling.get("stop"))}


def _check_correction(args: trl.GRPOConfig, sampling: Json) -> None:
    """What TRL refuses under ``use_vllm``, which is off while it is built."""
    if sampling.get("structured_outputs") or sampling["repetition_penalty"] != 1:
        raise ConfigError(
            "The trainer cannot reproduce the probabilities of structured outputs or of a repetition_penalty. "
            "Set vllm_importance_sampling_correction=False."
        )
    if args.loss_type == "vespo" and not args.vllm_importance_sampling_mode.startswith("token_"):
        raise ConfigError(
            'The VESPO loss weighs sequences itself. Set vllm_importance_sampling_mode to "token_truncate" or '
            f'"token_mask", not {args.vllm_importance_sampling_mode!r}.'
        )
