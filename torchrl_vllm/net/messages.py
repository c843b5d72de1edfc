"""Typed messages. msgspec turns them into JSON's values and back, and checks each against its class on arrival.

Tensors stay as they are, for ``frames`` to put their bytes beside the JSON. The text itself is the standard
library's, which can write the NaN of a log-probability.
"""

from __future__ import annotations

import json
import re
import typing
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
import numpy as np
import torch
from msgspec import Struct

from .. import errors
from .frames import parse_dtype

T = TypeVar("T")
Json = dict[str, Any]


def _op_of(name: str) -> str:
    return re.sub(r"\B(?=[A-Z])", "_", name).lower()


class Message(Struct, tag_field="op", tag=_op_of):
    """It carries its class's name, so that a receiver can tell several kinds apart."""


class Request(Message, Generic[T]):
    """A message that is answered with a ``T``, or with an error."""

    op: ClassVar[str]
    answer_type: ClassVar[object]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.op, [cls.answer_type] = _op_of(cls.__name__), typing.get_args(vars(cls)["__orig_bases__"][0])
        _REQUESTS[cls.op] = cls


_REQUESTS: dict[str, type[Request[Any]]] = {}


class MisfitError(ValueError):
    """A message is not what its class says."""

    def __init__(self, problem: object) -> None:
        self.problem = problem
        super().__init__(
            f"A message does not fit ({problem}). Use the same release of torchrl-vllm at both ends."
        )


def _to_builtin(value: object) -> object:
    match value:
        case torch.dtype() | str():
            return str(value)
        case np.generic():
            return value.item()
        case BaseException():
            return errors.with_traceback(value)
    raise TypeError(f"A {type(value).__name__} cannot be sent: only JSON values and tensors can.")


def _from_builtin(kind: type, value: Any) -> object:
    if kind is torch.dtype:
        return parse_dtype(value)
    if kind is BaseException or kind is Exception:
        return errors.from_message(value)
    return value


def encode(value: object) -> Any:
    return msgspec.to_builtins(value, builtin_types=(torch.Tensor,), enc_hook=_to_builtin)


@typing.overload
def decode(value: object, kind: type[T]) -> T: ...
@typing.overload
def decode(value: object, kind: object) -> Any: ...


def decode(value: object, kind: object) -> Any:
    try:
        return msgspec.convert(value, kind, dec_hook=_from_builtin)
    except msgspec.ValidationError as error:
        raise MisfitError(error) from None


def decode_request(op: object, arguments: object) -> Request[Any]:
    if not isinstance(op, str) or op not in _REQUESTS:
        raise MisfitError(f"there is no request {op!r:.80}")
    return decode(arguments, _REQUESTS[op])


def to_text(value: object) -> str:
    """For the places that take only text, and so no tensor."""
    return json.dumps(encode(value))
