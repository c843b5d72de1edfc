"""What a request wishes of the prompt, as variables of the chat template."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ...net.messages import Json
from .messages import check_depth
from .template import Template, Templates

# The variables by which templates turn reasoning on and off.
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("reasoning_effort", "high", "none"),
)
SWITCH_NAMES = {name for name, _, _ in _SWITCHES}
_LONGEST = 1 << 16
_LEVELS = ("low", "high", "none")


@dataclass(frozen=True)
class Wishes:
    """What an agent would like of the prompt.

    Attributes:
        variables: The request's ``chat_template_kwargs``.
        thinking: Whether the model is to reason; None leaves that to the template.
        effort: How much. It is refused if the template has no levels.
        hints: Variables that no protocol promises to obey, by the names that templates give them.
    """

    variables: Json = field(default_factory=dict)
    thinking: bool | None = None
    effort: str | None = None
    hints: Json = field(default_factory=dict)


def choose_template(
    templates: Templates, pinned: Json, wishes: Wishes, notify: Callable[[str], None]
) -> Template:
    """The episode's ``pinned`` options outrank the wishes."""
    plain = templates.of(pinned)
    wished = plain.encoder.as_text(_checked(wishes.variables))
    if wishes.thinking is not None:
        wished = {**_switch(plain, wishes.thinking), **wished}
    if wishes.effort is not None:
        if "reasoning_effort" not in pinned and not _has_effect(
            plain, "reasoning_effort", wishes.effort, _LEVELS
        ):
            raise ValueError(
                f"A reasoning_effort of {wishes.effort!r:.40} cannot be honoured: this model's chat template has no "
                'such level. Leave it out, or give the episode chat_template_kwargs={"reasoning_effort": None}.'
            )
        wished["reasoning_effort"] = plain.encoder.as_text(wishes.effort)
    for name, value in wishes.hints.items():
        if _has_effect(plain, name, value, (1, 4096) if isinstance(value, int) else _LEVELS):
            wished.setdefault(name, plain.encoder.as_text(value))
        else:
            notify(f"An agent gives the hint {name}, for which the chat template has no use.")
    for name in wished.keys() & pinned.keys():
        if wished[name] != pinned[name]:
            notify(f"Overriding an agent's {name} with that of the episode's chat_template_kwargs.")
    options = {**wished, **pinned}
    if options.get("reasoning_effort", "") is None:
        del options["reasoning_effort"]
    return templates.of(options)


def _checked(variables: Json) -> Json:
    check_depth(variables, "chat_template_kwargs")
    if len(repr(variables)) > _LONGEST:
        raise ValueError(f"A request's chat_template_kwargs may have {_LONGEST} characters.")
    for name in variables:
        if name in _not_variables() or name.endswith("_token"):
            raise ValueError(f"A request's chat_template_kwargs may not set {name}. Only an episode's may.")
    return variables


@functools.cache
def _not_variables() -> set[str]:
    from transformers import PreTrainedTokenizerBase

    own = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return {*own, "messages", "conversations"} - {"documents"}


def _switch(template: Template, on: bool) -> Json:
    for name, if_on, if_off in _SWITCHES:
        if _has_effect(template, name, if_on, [if_off]) and template.example(name, if_off):
            is_off = template.example(name, if_off) == template.example()
            return {} if on and not is_off else {name: if_on if on else if_off}
    if on and template.form.reasoning is None:
        raise ValueError("thinking cannot be turned on: this model's chat template has no reasoning.")
    return {}


def _has_effect(template: Template, name: str, value: object, others: Iterable[object]) -> bool:
    """Whether the template takes this value, and makes another prompt of one of the others."""
    own = template.example(name, value)
    return bool(own) and any(template.example(name, other) != own for other in others)
