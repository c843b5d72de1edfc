"""What an agent asks for in one turn, whatever protocol it speaks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..net.messages import Json
from .chat.switches import Wishes

OPENAI_OPTIONS = (
    *("tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort", "verbosity"),
    *("chat_template_kwargs", "continue_final_message", "add_generation_prompt"),
)
"""Those of a chat completion that are not about sampling."""


@dataclass(frozen=True)
class Ask:
    """A request, as an episode takes it.

    Attributes:
        tokens: In place of ``messages``, a prompt that the caller has rendered.
        tool_choice: ``"auto"``, ``"none"``, ``"required"``, or the names of the tools of which one must be called.
        schema: Of an answer that has to be JSON.
        sampling: Fields of ``vllm.SamplingParams``.
        prompting: Whether the template starts a reply after the messages.
        continuing: Whether the reply goes on with the last message.
    """

    messages: Sequence[object] = ()
    tokens: list[int] | None = None
    tools: Sequence[Json] | None = None
    tool_choice: str | list[str] = "auto"
    parallel_calls: bool = True
    schema: Json | None = None
    sampling: Json = field(default_factory=dict)
    wishes: Wishes = field(default_factory=Wishes)
    prompting: bool = True
    continuing: bool = False


def openai_ask(messages: Sequence[object], tools: Sequence[Json] | None, options: Json) -> Ask:
    """``options`` has ``OPENAI_OPTIONS``, and all else in it is for sampling."""
    variables, effort = options.get("chat_template_kwargs") or {}, options.get("reasoning_effort")
    verbosity = options.get("verbosity")
    if not isinstance(variables, dict) or not all(isinstance(v, str | None) for v in (effort, verbosity)):
        raise ValueError("chat_template_kwargs is a mapping, and reasoning_effort and verbosity are text.")
    if (continuing := bool(options.get("continue_final_message"))) and options.get("add_generation_prompt"):
        raise ValueError("continue_final_message and add_generation_prompt exclude each other.")
    return Ask(
        messages,
        tools=tools,
        tool_choice=_tool_choice(options.get("tool_choice")),
        parallel_calls=options.get("parallel_tool_calls") is not False,
        schema=_schema(options.get("response_format")),
        sampling={name: value for name, value in options.items() if name not in OPENAI_OPTIONS},
        wishes=Wishes(
            variables,
            thinking=False if effort == "none" else None,
            effort=None if effort == "none" else effort,
            hints={"verbosity": verbosity} if verbosity else {},
        ),
        prompting=options.get("add_generation_prompt") is not False,
        continuing=continuing,
    )


def _tool_choice(choice: object) -> str | list[str]:
    """As chat completions have it, or responses."""
    match choice:
        case None:
            return "auto"
        case "auto" | "none" | "required":
            return choice
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return [name]
        case {"allowed_tools": {"mode": "required", "tools": [*some]}} | {
            "mode": "required",
            "tools": [*some],
        }:
            return [name for tool in some for name in _tool_choice(tool)]
    raise ValueError(f'tool_choice is "auto", "none", "required" or one of the tools, not {choice!r:.200}.')


def _schema(response_format: object) -> Json | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object", "additionalProperties": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
    raise ValueError("response_format has the type text, json_object, or json_schema with a schema.")
