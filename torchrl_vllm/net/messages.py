"""Typed messages. One travels as JSON, with its class's name under ``op``, and with tensors as raw bytes beside it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar, dataclass_transform

T = TypeVar("T")
Json = dict[str, Any]


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Message:
    """Every subclass is a frozen dataclass."""

    kinds: ClassVar[dict[str, type[Message]]] = {}
    op: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True)(cls)
        cls.op = re.sub(r"\B(?=[A-Z])", "_", cls.__name__).lower()
        Message.kinds[cls.op] = cls


class Request(Message, Generic[T]):
    """A message that is answered with a ``T``, or with an error."""


def arguments_of(message: Message) -> Json:
    return {name: encode(value) for name, value in vars(message).items()}


def make(op: str, arguments: Json) -> Any:
    if op not in Message.kinds:
        raise ValueError(f"This release of torchrl-vllm has no message {op!r}. Use the same at both ends.")
    return Message.kinds[op](**{name: decode(value) for name, value in arguments.items() if name != "op"})


def encode(value: object) -> Any:
    if isinstance(value, Message):
        return {"op": value.op, **arguments_of(value)}
    if isinstance(value, list) and value and isinstance(value[0], Message):
        return list(map(encode, value))
    return value


def decode(value: Any) -> Any:
    if isinstance(value, dict) and isinstance(value.get("op"), str):
        return make(value["op"], value)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return list(map(decode, value))
    return value
