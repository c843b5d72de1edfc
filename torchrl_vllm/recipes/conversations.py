"""What the model is to see of a row: its messages and tools, as token ids. Nothing is dropped without a word."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, cast

from ..errors import ConfigError
from ..net.messages import Json
from ..rollouts.chat.messages import tidy_messages
from ..rollouts.chat.template import Templates, Wanted
from .keys import Config
from .prompts import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MEDIA = ("images", "image", "videos", "video", "audios", "audio")


class PromptRow(NamedTuple):
    """A row, where it stands for messages, and what the chat template gets of it. An agent gets only the row."""

    row: Row
    place: str
    messages: list[Json]
    tools: list[Json] | None = None
    template_options: Json | None = None


def as_messages(prompt: str | list[Json]) -> list[Json]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def plain_prompt(row: Row, place: str, is_data_set: bool, is_rewards: Callable[[str], bool]) -> PromptRow:
    """A column that a reward asks for by name may hold anything."""
    for column in _MEDIA:
        if row.get(column) and not is_rewards(column):
            raise ConfigError(
                f"{place}: the column {column!r} would never reach the model, since prompts are text only. "
                "Remove it, or rename it if only the reward needs it."
            )
    given = {key: row.get(key) for key in ("prompt", "tools", "chat_template_kwargs")}
    columns = cast(Json, _without_nulls(given) if is_data_set else given)
    try:
        messages = tidy_messages(as_messages(columns["prompt"]))
    except ValueError as error:
        raise ConfigError(f"{place}: {error}") from None
    tools, options = _parsed(columns.get("tools")) or [], _parsed(columns.get("chat_template_kwargs")) or {}
    if not isinstance(tools, list) or not all(map(_is_tool, tools)):
        if not is_rewards("tools"):
            raise ConfigError(
                f'{place}: tools must be a list of {{"type": "function", "function": {{"name": ...}}}}. '
                "Rename the column if it holds something else."
            )
        tools = []
    if not isinstance(options, dict):
        raise ConfigError(f"{place}: chat_template_kwargs must be a mapping. Rename the column otherwise.")
    return PromptRow(row, place, messages, tools or None, options or None)


def _without_nulls(value: object) -> object:
    """Parquet gives each mapping the keys of all the others, as None."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parsed(value: object) -> object:
    """CSV files, and many data sets, keep JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value


def _is_tool(tool: object) -> bool:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return isinstance(function, dict) and "name" in function


class Renderer:
    def __init__(self, config: Config, tokenizer: PreTrainedTokenizerBase) -> None:
        self._config, self._tokenizer, self._system = config, tokenizer, config.system_prompt
        if config.prompts is None and self._system is None:
            self._system = (
                "You are helpful."  # Shorter than most templates' own, and prompts are most of the work.
            )
        self._templates = Templates(tokenizer)

    def tokens(self, prompt: PromptRow) -> list[int]:
        messages = prompt.messages
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        options = {**self._config.rollout.chat_template_kwargs, **(prompt.template_options or {})}
        if not self._templates.has_one(options):
            if prompt.tools:
                raise ValueError("The model has no chat template to show it the tools. Remove that column.")
            # Without a template, a text is the model's input as its author has rendered it. Messages are not.
            text = "\n\n".join(message["content"] for message in messages)
            return self._tokenizer.encode(
                text, split_special_tokens=isinstance(prompt.row.get("prompt"), list)
            )
        tools, template = prompt.tools or options.get("tools"), self._templates.of(options)
        if tools and not template.shows_tools:
            raise ValueError(
                "The model's chat template leaves out the tools. Remove or rename that column, or give a "
                "template that shows them as rollout.chat_template_kwargs.chat_template."
            )
        return template.whole(messages, Wanted(tools), may_lose_system=True).tokens
