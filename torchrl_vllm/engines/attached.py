"""Turns what users pass as engines, a ``vllm.LLM`` of their own among them, into handles."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..net.ray import node_address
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
            "sleep": lambda level=1, **_: service.sleep(level),
            "wake_up": lambda tags=None: service.wake_up(tags),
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


def engine_to_json(engine: Engine) -> dict[str, Any]:
    """A handle in a form that crosses the network without pickle."""
    backend = engine.backend
    key = {"api_key": backend.api_key} if isinstance(backend, HTTPBackend) else {}
    return {
        "address": backend.address,
        "timeout": backend.timeout,
        "name": engine.name,
        "info": engine.info,
        **key,
    }


def engine_from_json(value: dict[str, Any]) -> Engine:
    if "api_key" not in value:
        return Engine(HostedBackend(value["address"], value["timeout"]), value["name"], value["info"])
    return Engine(
        HTTPBackend(value["address"], value["api_key"], value["timeout"]), value["name"], value["info"]
    )
