"""The backend for engines that run our own service: local, Ray and attached ones."""

from __future__ import annotations

from typing import Any

from ..net.rpc import Client
from ..wire.label import Label
from ..wire.protocol import Json, Turn, encode
from .base import Status, Workers


class HostedBackend:
    def __init__(self, address: str, timeout: float) -> None:
        self.address, self.timeout = address, timeout
        self._client = Client(address)
        self.host = self._client.address.host

    def describe(self) -> Json:
        return self._client.call("describe", self.timeout)

    def status(self, timeout: float) -> Status:
        reply = self._client.call("status", timeout)
        return Status(Label.parse(reply["label"]), reply["load"], reply["stuck"])

    def generate(self, prompts: list[Any], sampling: dict[str, Any]) -> list[Json]:
        return self._client.call("generate", self.timeout, prompts=prompts, sampling=sampling)

    def call_workers(self, message: Json, timeout: float) -> list[Json]:
        return self._client.call("call_workers", timeout, message=message)

    def commit(self, turn: Turn, in_flight: str, workers: Workers, timeout: float) -> tuple[Label, float]:
        reply = self._client.call("commit", timeout, order=encode(turn), in_flight=in_flight)
        return Label.parse(reply["label"]), reply["stall"]

    def sleep(self, level: int) -> None:
        self._client.call("sleep", self.timeout, level=level)

    def wake_up(self) -> None:
        self._client.call("wake_up", self.timeout)

    def interrupt(self) -> None:
        self._client.close()
