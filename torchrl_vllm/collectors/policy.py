"""vLLMPolicy: TorchRL's ``vLLMWrapper`` over a set of engines, with version stamps."""

from __future__ import annotations

import dataclasses
import functools
import re
import threading
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.modules.llm import vLLMWrapper
from torchrl.modules.llm.policies import Text, vllm_wrapper

from ..engines.attached import as_engines
from ..engines.base import Engine
from ..engines.completion import Completion
from ..engines.sampling import check_prompts
from ..errors import require
from ..rollouts.pool import EnginePool
from ..rollouts.sampling import reported_temperature
from . import masks, padding
from .history import Closed, Turns, fit, mend_incremental_tokenizer, messages_of
from .history_text import mend_history

_NO_TOKEN = -1
# vLLMWrapper reads these itself. It drops most other fields of SamplingParams without a word.
_RENAMED = {"max_new_tokens", "max_tokens", "n", "logprobs"}
_replies = threading.local()


class _UnusedModel:
    """Passes vLLMWrapper's test for a model; the policy never calls it."""

    generate = remote = None


class vLLMPolicy(vLLMWrapper):
    """A TorchRL policy that generates on vLLM engines, with ``vLLMWrapper``'s options and output keys.

    It also writes ``finish_reason``, and ``weight_version``: the version that generated each sample's first
    token, as the engine reports it. Requests go through an :class:`EnginePool`. Copies use the same engines.

    In history mode, ``("tokens", "full")`` ends with whatever the template puts after the reply, masked off,
    and the next turn's prompt extends it. Those tokens have log-probabilities if the prompt's do.

    Args:
        engines: An :class:`EnginePool`, or engines to make one of; a ``vllm.LLM`` counts as one.
        generate_kwargs: TorchRL's generation options, or any field of ``vllm.SamplingParams``.
            ``prompt_logprobs=None`` lets the engines use their prefix caches. ``logprobs=k`` with k above 1
            also writes ``top_token_ids`` and ``top_log_probs``: the k likeliest tokens at each generated one.
        return_token_versions: Also write ``token_versions``, one for each new token, and ``context_age``. A request
            that is interrupted then goes on from its tokens. Without it, it starts again under one version.
        retokenize: In history mode, make ``full`` the tokens of the rendered history even where those differ
            from the sampled ones, which are then masked off. A trainer in history mode needs this. With False,
            ``full`` keeps every sampled token, which only a trainer in tokens mode can use.
        timeout: Seconds to wait when no engine is in service.
        **kwargs: As for ``vLLMWrapper``. The tokenizer defaults to the engines', and keeps its chat template.

    Attributes:
        engines: The engines in use. Append to the list to add one.
    """

    sampling_params: Any
    out_keys: list[Any]

    def __init__(
        self,
        engines: Any,
        *,
        generate_kwargs: dict[str, Any] | None = None,
        return_token_versions: bool = False,
        timeout: float = 300.0,
        retokenize: bool = True,
        **kwargs: Any,
    ) -> None:
        require("vllm", "vllm")
        from transformers import AutoTokenizer
        from vllm import SamplingParams

        handles = engines.engines if isinstance(engines, EnginePool) else as_engines(engines)
        if not handles:
            raise ValueError("vLLMPolicy needs at least one engine.")
        arguments = {
            **kwargs,
            "return_token_versions": return_token_versions,
            "timeout": timeout,
            "retokenize": retokenize,
        }
        tokenizer = kwargs.pop("tokenizer", None) or handles[0].info.tokenizer
        if isinstance(tokenizer, str):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        if not (kwargs.get("chat_template") or kwargs.get("chat_template_name")):  # Or TorchRL picks its own.
            kwargs["chat_template"] = tokenizer.chat_template
        options = dict(generate_kwargs or {})
        native = {key for key in options if key in SamplingParams.__struct_fields__} - _RENAMED
        known = self.COMMON_GENERATION_PARAMS | native | _RENAMED
        if unknown := sorted(key for key in options.keys() - known if not key.startswith("vllm_")):
            raise ValueError(f"generate_kwargs has {unknown[0]!r}, which neither TorchRL nor vLLM knows.")
        self._top = 0 if isinstance(top := options.get("logprobs") or 0, bool) or top == 1 else top
        if self._top:
            options["logprobs"] = True
        if options.get("do_sample") is False:
            options["temperature"] = 0.0
        # The wrapper runs unpadded, and with a padding value that is no token. It takes every pad token for
        # padding, and so drops real ones from models whose pad token also ends a turn.
        padded = kwargs.pop("pad_output", False)
        tokenizer_kwargs = dict(kwargs.pop("tokenizer_kwargs", None) or {})
        for key in ("padding", "return_tensors"):
            tokenizer_kwargs.pop(key, None)
        plain = {key: value for key, value in options.items() if key not in native}
        super().__init__(
            _UnusedModel(),
            tokenizer=tokenizer,
            generate_kwargs=plain,
            tokenizer_kwargs=tokenizer_kwargs,
            **kwargs,
        )
        self._sampling = {**_fields(self.sampling_params), **{key: options[key] for key in native}}
        self.sampling_params = SamplingParams(**self._sampling)
        self._pad_token, self.padding_value = tokenizer.pad_token_id, _NO_TOKEN
        self._padded = padded
        self._arguments = {**arguments, "generate_kwargs": generate_kwargs, "tokenizer": tokenizer}
        self._pool = (
            engines
            if isinstance(engines, EnginePool)
            else EnginePool(handles, tokenizer=tokenizer, timeout=timeout)
        )
        self.engines: list[Engine] = self._pool.engines
        template = {"chat_template": self.chat_template, "chat_template_name": self.chat_template_name}
        self._turns = Turns(tokenizer, template, retokenize)
        self._stamps = ["weight_version"]
        self._stamps += ["token_versions", "context_age"] if return_token_versions else []
        self._stamps += ["top_token_ids", "top_log_probs"] if self._top and self.generate else []
        self._stamps += ["finish_reason"] if self.generate else []
        self.out_keys = [*self.out_keys, *self._stamps]

    def get_new_version(self, **kwargs: Any) -> vLLMPolicy:
        """A policy on the same engines, with some options changed."""
        return type(self)(kwargs.pop("model", self._pool), **{**self._arguments, **kwargs})

    def _call_generate(
        self, prompts: Any = None, *, sampling_params: Any, prompt_token_ids: Any = None
    ) -> Any:
        sampling = _fields(sampling_params)
        for key in ("logprobs", "prompt_logprobs"):  # Only the chosen token's is used.
            sampling[key] = None if sampling.get(key) is None else 0
        if "top_token_ids" in self._stamps:
            sampling["logprobs"] = self._top
        # As when scoring. The engine would add special tokens, whatever was asked.
        if prompt_token_ids is None:
            prompt_token_ids = self.tokenizer(prompts, **self.tokenizer_kwargs)["input_ids"]
        checked, pool = self._pool.dispatcher.checked(sampling), self._pool
        samples = pool.dispatcher.generate(
            check_prompts(prompt_token_ids), checked, resume="token_versions" in self._stamps
        )
        if self.generate and sampling["logprobs"] is not None:
            temperature = reported_temperature(self.engines, checked.get("temperature", 1.0))
            rescoring = [pool.dispatcher.rescored(group, checked, temperature) for group in samples]
            samples = [future.result() for future in rescoring]  # Each request has the pool's deadline.
        if sampling["prompt_logprobs"] is None:  # They were not asked for, so their absence is no news.
            vllm_wrapper._PROMPT_LOGPROBS_MISSING_WARNED = True
        _replies.samples = samples
        return [_request_output(group) for group in samples]

    def _stamp(self, out: TensorDictBase) -> TensorDictBase:
        samples = [sample for group in _replies.samples for sample in group]
        rows = _rows(out)
        width = max(len(sample.token_versions) for sample in samples)
        for row, sample in zip(rows, samples, strict=True):
            row.set("weight_version", torch.tensor(sample.version))
            if self.generate:
                row.set("finish_reason", sample.finish_reason)
            if "token_versions" in self._stamps:
                filler = [-1] * (width - len(sample.token_versions)) if self._padded else []
                row.set("token_versions", torch.tensor(sample.token_versions + filler, dtype=torch.long))
                row.set("context_age", torch.tensor(sample.context_age))
            if "top_token_ids" in self._stamps:
                row.update(_likeliest(sample, self._top, width if self._padded else len(sample.token_ids)))
            if self.input_mode == "history" and not self.generate:
                self._mark_assistant(row)
        if self._padded:
            padding.pad(rows, self.tokens_key, self.log_probs_key, self.masks_key, self._pad_token)
        return out

    def _from_vllm_generate_history(
        self, td: TensorDictBase, sampling_params: Any, out: TensorDictBase
    ) -> TensorDictBase:
        if self.input_key not in td:
            raise ValueError(
                f"History mode needs {self.input_key}, and the input has only {list(td.keys())}."
            )
        histories = [row.get(self.input_key) for row in td.unbind(0)]
        prompts = [
            self._history_prompt(row, history) for row, history in zip(td.unbind(0), histories, strict=True)
        ]
        out = self._generate_from_tokens(
            [torch.tensor(prompt) for prompt in prompts], None, sampling_params, out
        )
        samples = [
            (history, sample)
            for history, group in zip(histories, _replies.samples, strict=True)
            for sample in group
        ]
        turns = [
            self._turns.close(history, s.prompt_token_ids, s.token_ids, s.finish_reason == "stop")
            for history, s in samples
        ]
        for row, (_, sample), closed in zip(_rows(out), samples, turns, strict=True):
            self._close_turn(row, sample, closed)
        if sampling_params.prompt_logprobs is not None:
            self._score_endings(_rows(out), turns)
        return self._stamp(out)

    def _history_prompt(self, row: TensorDictBase, history: Any) -> list[int]:
        """An environment carries the last turn's tokens over, unless a transform has put a new prompt there."""
        prompt, full = (row.get((self.tokens_key, field), None) for field in ("prompt", "full"))
        real = row.get((self.masks_key, "all_attention_mask"), None)
        last = (
            []
            if full is None
            else (full[real.bool()] if real is not None and real.shape == full.shape else full).tolist()
        )
        if (
            self.prefer_tokens
            and prompt is not None
            and (full is None or not full[: len(prompt)].equal(prompt))
            and not self._turns.is_forged(history, prompt.tolist())
        ):
            return prompt.tolist()
        return self._turns.prompt(history, last)

    def _score_endings(self, rows: list[TensorDictBase], turns: list[Closed]) -> None:
        """The log-probabilities of what the template has put after each reply."""
        key, limit = (self.log_probs_key, "full"), self._pool.dispatcher.info.max_model_len
        wanted = [
            (row, turn)
            for row, turn in zip(rows, turns, strict=True)
            if turn.kept < len(turn.full) < limit and row.get(key, None) is not None
        ]
        sampling = self._pool.dispatcher.checked({"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False})
        scored = self._pool.dispatcher.generate([turn.full for _, turn in wanted], sampling, resume=False)
        for (row, turn), [found] in zip(wanted, scored, strict=True):
            row[key][max(1, turn.kept) :] = torch.tensor(found.prompt_logprobs)[max(0, turn.kept - 1) :]

    def _close_turn(self, row: TensorDictBase, sample: Completion, closed: Closed) -> None:
        prompt, response = sample.prompt_token_ids, sample.token_ids
        row.set((self.tokens_key, "full"), torch.tensor(closed.full))
        fillers = {
            (self.masks_key, "all_attention_mask"): True,
            (self.masks_key, "all_assistant_mask"): False,
            (self.log_probs_key, "full"): torch.nan,
        }
        for key, filler in fillers.items():
            if (values := row.get(key, None)) is not None:
                row.set(key, fit(values, closed, filler))
        texts = {"prompt": prompt, "response": response, "full": closed.full}
        row.set(self.text_key, Text(**{field: self._turns.decode(tokens) for field, tokens in texts.items()}))
        row.set(self.history_key, closed.history)

    def _mark_assistant(self, row: TensorDictBase) -> None:
        """For a template that marks nothing, TorchRL searches for the replies' text and misses their last token."""
        if self.chat_template and not re.search(r"{%-?\s*generation\s*-?%}", self.chat_template):
            messages = messages_of(row[self.history_key].full)
            tokens = row[self.tokens_key, "full"].tolist()
            if (
                mask := masks.assistant_mask(self.tokenizer, self.chat_template, messages, tokens)
            ) is not None:
                row.set((self.masks_key, "all_assistant_mask"), mask)

    def _unpadded(self, td: TensorDictBase) -> TensorDictBase:
        if self.input_mode != "tokens" or self.input_key not in td:
            return td
        mask_keys = [(self.masks_key, "all_attention_mask"), self.attention_mask_key]
        if not self._padded and not any(key in td for key in mask_keys):
            return td
        ends_turn = self._pad_token == self.tokenizer.eos_token_id
        return padding.unpad(
            td, self.input_key, mask_keys, self._pad_token if self._padded else _NO_TOKEN, ends_turn
        )


def _rows(out: TensorDictBase) -> list[TensorDictBase]:
    return [row for part in out.unbind(0) for row in (part.unbind(0) if part.ndim else [part])]


def _likeliest(sample: Completion, count: int, length: int) -> dict[str, torch.Tensor]:
    """Likeliest first. Padding, and what a server left out, is token -1 at minus infinity."""
    tables = [sorted(top.items(), key=lambda item: -item[1]) for top in sample.top_logprobs or ()]
    count = count if count > 0 else max(map(len, tables), default=0)
    ids, values = torch.full((length, count), _NO_TOKEN), torch.full((length, count), -torch.inf)
    for step, table in enumerate(tables):
        tokens, logprobs = zip(*table[:count], strict=True)
        ids[step, : len(tokens)], values[step, : len(tokens)] = torch.tensor(tokens), torch.tensor(logprobs)
    return {"top_token_ids": ids, "top_log_probs": values}


def _stamped(name: str) -> Any:
    def method(self: vLLMPolicy, td: TensorDictBase, sampling_params: Any, out: TensorDictBase) -> Any:
        return self._stamp(getattr(vLLMWrapper, name)(self, self._unpadded(td), sampling_params, out))

    return method


# vLLMWrapper has one method for each kind of input and of work, and no hook after them.
for _work in ("generate", "logprobs"):
    for _input in ("history", "text", "tokens"):
        if (_name := f"_from_vllm_{_work}_{_input}") not in vars(vLLMPolicy):
            setattr(vLLMPolicy, _name, _stamped(_name))
mend_incremental_tokenizer()
mend_history()


@functools.cache
def _defaults() -> object:
    from vllm import SamplingParams

    return SamplingParams()


def _fields(parameters: Any) -> dict[str, Any]:
    """The fields of a SamplingParams that differ from the defaults, as JSON values."""
    default = _defaults()
    fields = {name: getattr(parameters, name) for name in parameters.__struct_fields__}
    return {
        name: dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value  # type: ignore[arg-type]
        for name, value in fields.items()
        if value != getattr(default, name) and not name.startswith(("_", "output_"))
    }


def _request_output(samples: list[Completion]) -> Any:
    from vllm import CompletionOutput, RequestOutput
    from vllm.logprobs import Logprob

    def table(tokens: list[int], logprobs: list[float]) -> list[Any]:
        return [{token: Logprob(value)} for token, value in zip(tokens, logprobs, strict=False)]

    prompt, scores = samples[0].prompt_token_ids, samples[0].prompt_logprobs
    outputs = [
        CompletionOutput(
            i, s.text, s.token_ids, None, table(s.token_ids, s.logprobs), finish_reason=s.finish_reason
        )
        for i, s in enumerate(samples)
    ]
    scored = None if scores is None else [None, *table(prompt[1:], scores)]
    return RequestOutput("", None, prompt, scored, outputs, True, num_cached_tokens=0)
