"""Checks a request before it is sent. vLLM trusts the types, and a wrong one ends the engine in mid-step."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from ..net import frames
from ..net.messages import Json
from ..protocol.generation import Prompt

_INT32, _INT64 = 2**31 - 1, 2**63 - 1
# The sampler computes in float32, where a factor beyond these makes a logit infinite.
_TINY, _HUGE = 1e-20, 1e20
# Pydantic's other errors are of types.
_BAD_VALUES = ("greater_than_equal", "less_than_equal", "string_unicode")


class _Rule(NamedTuple):
    """``kind`` is a type for pydantic, and ``wanted`` the same in words."""

    wanted: str
    kind: Any


def _whole(low: int, high: int = _INT32, or_float: bool = False) -> _Rule:
    def index(value: Any) -> int:
        return (
            int(value)
            if or_float and isinstance(value, float) and value.is_integer()
            else operator.index(value)
        )

    return _Rule(
        f"a whole number from {low} to {high}", Annotated[int, Field(ge=low, le=high), BeforeValidator(index)]
    )


def _number(low: float, high: float) -> _Rule:
    return _Rule(f"a number from {low:g} to {high:g}", Annotated[float, Field(strict=True, ge=low, le=high)])


def _optional(rule: _Rule) -> _Rule:
    return _Rule(rule.wanted, rule.kind | None)


def _list_of(rule: _Rule) -> _Rule:
    return _Rule(f"a list, each item {rule.wanted}", types.GenericAlias(list, rule.kind))


def _either(rule: _Rule, other: _Rule) -> _Rule:
    return _Rule(f"{rule.wanted} or {other.wanted}", rule.kind | other.kind)


def _record(**rules: _Rule) -> _Rule:
    """Also as the dataclass that vLLM has for it."""

    def public(value: object) -> object:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        return (
            {k: v for k, v in value.items() if not str(k).startswith("_")}
            if isinstance(value, Mapping)
            else value
        )

    fields = TypedDict("fields", {key: rule.kind for key, rule in rules.items()}, total=False)  # type: ignore[misc]
    wanted = ", ".join(f"{key} ({rule.wanted})" for key, rule in rules.items())
    return _Rule(
        f"a dict of {wanted}", Annotated[with_config(extra="forbid")(fields), BeforeValidator(public)]
    )


def _sendable(value: Json) -> Json:
    frames.encode(value)
    return value


_FLAG = _Rule("True or False", Annotated[Literal[True, False, 0, 1, None], AfterValidator(bool)])
# A bound makes it refuse lone surrogates.
_TEXT = _Rule("text", Annotated[str, Field(strict=True, min_length=0)])
_DICT = _Rule("a dict", Annotated[dict, AfterValidator(_sendable)])
_TOKEN = _whole(0)
_TOKEN_AS_KEY = Annotated[int, Field(ge=0, le=_INT32)]  # In JSON it is text.
_BIAS = Annotated[
    float, Field(strict=True, ge=-_HUGE, le=_HUGE), BeforeValidator(lambda b: -_HUGE if b == -math.inf else b)
]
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
    # Only the final output is ever returned.
    "output_kind": _Rule("anything", Annotated[object, AfterValidator(lambda _: 2)]),
    "stream_interval": _optional(_whole(1)),
    "output_text_buffer_length": _whole(0),
    "logit_bias": _optional(_Rule("a dict from token ids to finite numbers", dict[_TOKEN_AS_KEY, _BIAS])),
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


@functools.cache
def _adapter(name: str) -> TypeAdapter[object]:
    return TypeAdapter(_RULES[name].kind)


def check_sampling(sampling: Mapping[str, object], fields: Collection[str] | None) -> dict[str, object]:
    """The same options in plain types. ``fields`` are the engine's: a server would ignore others silently."""
    checked = {}
    for name, value in sampling.items():
        if name.startswith("_") or name not in (_RULES if fields is None else fields):
            raise TypeError(f"vllm.SamplingParams has no field {name!r}.")
        try:
            checked[name] = _adapter(name).validate_python(value) if name in _RULES else value
        except (TypeError, ValidationError) as error:
            out_of_range = isinstance(error, ValidationError) and any(
                e["type"] in _BAD_VALUES for e in error.errors()
            )
            kind = ValueError if out_of_range else TypeError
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
