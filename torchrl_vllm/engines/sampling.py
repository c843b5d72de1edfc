"""Checks a request before it is sent. vLLM trusts the types, and a wrong one ends the engine in mid-step."""

from __future__ import annotations

import dataclasses
import math
import numbers
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ..net.messages import Json
from ..protocol.generation import Prompt

_INT32, _INT64 = 2**31 - 1, 2**63 - 1
# The sampler computes in float32, where a factor beyond these makes a logit infinite.
_TINY, _HUGE = 1e-20, 1e20


class _Rule(NamedTuple):
    """``convert`` gives the value in plain types, or raises TypeError or ValueError."""

    wanted: str
    convert: Callable[[object], object]


def _within(value: float, low: float, high: float) -> float:
    if not low <= value <= high:
        raise ValueError
    return value


def _whole(low: int, high: int = _INT32, or_float: bool = False) -> _Rule:
    def convert(value: object) -> object:
        if or_float and isinstance(value, float) and value.is_integer():
            value = int(value)
        return _within(operator.index(value), low, high)  # type: ignore[arg-type]

    return _Rule(f"a whole number from {low} to {high}", convert)


def _number(low: float, high: float) -> _Rule:
    def convert(value: object) -> object:
        if not isinstance(value, numbers.Real):
            raise TypeError
        return _within(float(value), low, high)

    return _Rule(f"a number from {low:g} to {high:g}", convert)


def _flag(value: object) -> bool:
    if not isinstance(value, int | None) or value not in (None, 0, 1):
        raise TypeError
    return bool(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    value.encode()  # A lone surrogate is a ValueError.
    return value


def _mapping(value: object) -> dict[object, object]:
    if not isinstance(value, Mapping):
        raise TypeError
    return dict(value)


def _optional(rule: _Rule) -> _Rule:
    return _Rule(rule.wanted, lambda value: None if value is None else rule.convert(value))


def _list_of(rule: _Rule) -> _Rule:
    def convert(value: object) -> object:
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
            raise TypeError
        return [rule.convert(item) for item in value]

    return _Rule(f"a list, each item {rule.wanted}", convert)


def _either(rule: _Rule, other: _Rule) -> _Rule:
    """``rule`` is for text, and ``other`` for all else."""
    return _Rule(
        f"{rule.wanted} or {other.wanted}",
        lambda value: (rule if isinstance(value, str) else other).convert(value),
    )


def _record(**rules: _Rule) -> _Rule:
    def convert(value: object) -> object:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        given = {key: item for key, item in _mapping(value).items() if not str(key).startswith("_")}
        if not given.keys() <= rules.keys():
            raise TypeError
        return {key: rules[str(key)].convert(item) for key, item in given.items()}

    return _Rule(f"a dict of {', '.join(f'{key} ({rule.wanted})' for key, rule in rules.items())}", convert)


def _biases(value: object) -> object:
    return {
        _TOKEN.convert(int(token) if isinstance(token, str) else token): _BIAS.convert(
            -_HUGE if bias == -math.inf else bias
        )
        for token, bias in _mapping(value).items()
    }


_FLAG, _TEXT, _DICT = _Rule("True or False", _flag), _Rule("text", _text), _Rule("a dict", _mapping)
_TOKEN, _BIAS = _whole(0), _number(-_HUGE, _HUGE)
_TOKENS = _optional(_list_of(_TOKEN))
_RULES = {
    "n": _whole(1, 16_384),  # As in vLLM, which sees each sample alone and so cannot check it.
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "repetition_penalty": _number(_TINY, _HUGE),
    "temperature": _number(0, _HUGE),
    "top_p": _number(_TINY, 1),
    "top_k": _whole(-1),
    "min_p": _number(0, 1),
    "seed": _optional(_whole(-_INT64 - 1, _INT64)),
    "stop": _optional(_either(_TEXT, _list_of(_TEXT))),
    "stop_token_ids": _TOKENS,
    "max_tokens": _optional(_whole(1, _INT64, or_float=True)),
    "min_tokens": _whole(0, or_float=True),
    "logprobs": _optional(_whole(-1)),
    "prompt_logprobs": _optional(_whole(-1)),
    "prompt_logprob_token_ids": _optional(_list_of(_list_of(_whole(-1)))),
    "prompt_logprob_start": _optional(_whole(0)),
    "logprob_token_ids": _TOKENS,
    "output_kind": _Rule("anything", lambda _: 2),  # Only the final output is ever returned.
    "stream_interval": _optional(_whole(1)),
    "output_text_buffer_length": _whole(0),
    "logit_bias": _optional(_Rule("a dict from token ids to finite numbers", _biases)),
    "allowed_token_ids": _TOKENS,
    "extra_args": _optional(_DICT),
    "bad_words": _optional(_list_of(_TEXT)),
    "thinking_token_budget": _optional(_whole(-1)),
    "routed_experts_prompt_start": _whole(0),
    "trace_decode_token_ids": _TOKENS,
    "repetition_detection": _optional(
        _record(max_pattern_size=_whole(0), min_pattern_size=_whole(0), min_count=_whole(0))
    ),
    "structured_outputs": _optional(
        _record(
            json=_optional(_either(_TEXT, _DICT)),
            choice=_optional(_list_of(_TEXT)),
            json_object=_optional(_FLAG),
            **dict.fromkeys(("regex", "grammar", "whitespace_pattern", "structural_tag"), _optional(_TEXT)),
            **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), _FLAG),
        )
    ),
    **dict.fromkeys(("watermarking", "skip_reading_prefix_cache"), _optional(_FLAG)),
    **dict.fromkeys(("ignore_eos", "flat_logprobs", "detokenize", "skip_clone"), _FLAG),
    **dict.fromkeys(
        ("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"), _FLAG
    ),
}


def check_sampling(sampling: Mapping[str, object], fields: Collection[str] | None) -> dict[str, object]:
    """The same options in plain types. ``fields`` are the engine's: a server would ignore others silently."""
    checked = {}
    for name, value in sampling.items():
        if name.startswith("_") or name not in (_RULES if fields is None else fields):
            raise TypeError(f"vllm.SamplingParams has no field {name!r}.")
        try:
            checked[name] = _RULES[name].convert(value) if name in _RULES else value
        except (TypeError, ValueError, OverflowError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{name} must be {_RULES[name].wanted}, not {value!r:.200}.") from None
    return checked


def with_logprobs(sampling: Json) -> Json:
    """Each sampled token's log-probability comes back unless the options say otherwise."""
    return sampling if sampling.get("logprob_token_ids") else {"logprobs": 0, **sampling}


def check_prompts(prompts: str | Sequence[str | Sequence[int]]) -> list[Prompt]:
    checked: list[Prompt] = []
    for index, prompt in enumerate([prompts] if isinstance(prompts, str) else prompts):
        try:
            checked.append(prompt if isinstance(prompt, str) else list(map(operator.index, prompt)))
        except TypeError:
            raise TypeError("prompts must be a list of texts, or a list of lists of token ids.") from None
        if not isinstance(last := checked[-1], str) and min(last, default=0) < 0:
            raise ValueError(f"Prompt {index} has the token id {min(last)}. Remove its padding.")
    return checked
