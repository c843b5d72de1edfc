"""Chooses what reads a model's calls, by trying each candidate on calls that the template itself renders."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
from typing import TYPE_CHECKING

from ...net.messages import Json
from .form import TAG, CallForm, Form
from .parsers import ToolParser, response_template_parser
from .probing import TemplateProbe
from .rendering import NAME, Rendering
from .replies import ReplyReader, Setting

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TRIAL: list[Json] = [
    {"text": 'say "a" \\ b\n<c> & é', "digits": "12", "count": 3, "flag": False, "items": [1.5, {"k": "v"}]},
    {},
]
_TRIAL_TYPES = {"text": "string", "digits": "string", "count": "integer", "flag": "boolean", "items": "array"}
_TRIAL_SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in _TRIAL_TYPES.items()}}
_TRIAL_TOOLS = [{"type": "function", "function": {"name": NAME, "parameters": _TRIAL_SCHEMA}}]
_SIMPLE: Json = {"count": 3}  # For other people's parsers, which trim or unescape some strings.
_TAGGED_JSON = CallForm(
    "<tool_call>\n",
    f'{{"name": "{NAME}", "arguments": ',
    "}",
    "\n</tool_call>\n<tool_call>\n",
    "\n</tool_call>",
    object_keys=("name", "arguments", None),
)


def choose_reader(
    rendering: Rendering, tokenizer: PreTrainedTokenizerBase, source: str, named: ToolParser | None
) -> tuple[Form, ReplyReader]:
    """A parser that the user has ``named`` is trusted. If no candidate fits, the reader reads no calls."""
    has_tags = "</think>" in getattr(tokenizer, "added_tokens_encoder", ())
    probe = TemplateProbe(rendering, f"{source}</think>" if has_tags else source)
    if not _is_readable(form := probe.learn(), probe):
        form = dataclasses.replace(form, calls=None)
    if form.calls and named is None:
        return form, ReplyReader(form)
    reader = ReplyReader(form, named or response_template_parser(tokenizer))
    if named is None and rendering.call_style is not None:
        end = "".join(TAG.findall(form.text_closing))
        if not _reads_back(reader, probe.answer([_SIMPLE], _TRIAL_TOOLS), [_SIMPLE], end):
            return form, ReplyReader(form)
    tagged = f"{_TAGGED_JSON.opening}{_TAGGED_JSON.head}{json.dumps(_SIMPLE)}}}{_TAGGED_JSON.closing}"
    if form.calls is None and _reads_back(reader, tagged, [_SIMPLE]):
        form = dataclasses.replace(form, calls=_TAGGED_JSON)  # For a call that is demanded.
    return form, reader


def _is_readable(form: Form, probe: TemplateProbe) -> bool:
    if form.calls is not None:
        trials = [[each] for each in _TRIAL] + ([] if form.calls.between is None else [_TRIAL])
        with contextlib.suppress(re.error):
            return all(
                _reads_back(ReplyReader(form), probe.answer(each, _TRIAL_TOOLS), each) for each in trials
            )
    return False


def _reads_back(reader: ReplyReader, answer: str, arguments: list[Json], end: str = "") -> bool:
    reading = reader.read(answer, Setting(tools=_TRIAL_TOOLS), (), end)
    found = [(call.name, json.dumps(call.arguments, sort_keys=True)) for call in reading.calls]
    return not reading.text and found == [(NAME, json.dumps(each, sort_keys=True)) for each in arguments]
