"""Turns what users pass as engines, a ``vllm.LLM`` of their own among them, into handles."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..net.ray import node_address
from ..net.rpc import Caller
from ..protocol.engine import EngineAddress
from .base import Engine
from .hosted import HostedBackend
from .http import HTTPBackend

_ATTACHED = "_torchrl_vllm_engine"


def is_llm(value: Any) -> bool:
    return hasattr(value, "llm_engine") and type(value.llm_engine).__module__.startswith("vllm")


def as_engine(value: Any) -> Engine:
    """The handle for an engine. An LLM gets one, the same each time; closing it gives the LLM back."""
    if isinstance(value, Engine):
        return value
    if not is_llm(value):
        raise TypeError(
            f"An engine is a LocalEngine, RayEngine, HTTPEngine or vllm.LLM, not a {type(value).__name__}."
        )
    if _ATTACHED not in vars(value):
        from ..worker.service import EngineService

        service = EngineService(value, node_address())
        backend = HostedBackend(service.address, timeout=300.0)
        added = {
            "generate": service.guard(value.generate),
            "chat": service.guard(value.chat),
            "sleep": lambda level=1, **_: service.sleep(level, Caller()),
            "wake_up": lambda tags=None: service.wake_up(tags, Caller()),
        }

        def detach() -> None:
            service.close()
            for name in (*added, _ATTACHED):
                delattr(value, name)

        engine = Engine(backend, f"vllm.LLM at {backend.address.rpartition('@')[2]}", release=detach)
        vars(value).update({**added, _ATTACHED: engine})
    return getattr(value, _ATTACHED)


def as_engines(values: Any) -> list[Engine]:
    """Handles for one engine or several, without repeats."""
    several = isinstance(values, Iterable) and not isinstance(values, str)
    return list(dict.fromkeys(map(as_engine, values if several else [values])))


def address_of(engine: Engine) -> EngineAddress:
    backend = engine.backend
    api_key = backend.api_key if isinstance(backend, HTTPBackend) else None
    return EngineAddress(backend.address, backend.timeout, engine.name, engine.info, api_key)


def engine_at(where: EngineAddress) -> Engine:
    if where.address.startswith("tcp://"):
        return Engine(HostedBackend(where.address, where.timeout), where.name, where.info)
    return Engine(HTTPBackend(where.address, where.api_key, where.timeout), where.name, where.info)
