"""``torchrl-vllm check``: is sync right for this model, engine version and hardware, and what does it cost?"""

from __future__ import annotations

import contextlib
import json
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from . import Engine, HTTPEngine, LocalEngine, SyncError, vLLMRemoteWeightUpdater
from .engines.http import HTTPBackend
from .errors import ConfigError, loading_model
from .protocol.workers import Commit, KeepStash, ServerAccess
from .sync import verify
from .sync.session import Session

_NOISE = 0.1  # Of each tensor's own spread: enough to show in any dtype, and little enough to stay tame.
_ROUNDS = 3


class _CheckingUpdater(vLLMRemoteWeightUpdater):
    def session(self) -> Session:
        """With its one engine."""
        self._connect()
        return self._fleet.sessions[0]


def run(
    model: str, tp: int, url: str | None, api_key: str | None, transport: str, device: str | None = None
) -> int:
    trainer = _load(model, device or ("cuda" if torch.cuda.is_available() else "cpu"))
    with HTTPEngine(url, api_key=api_key) if url else _local(model, tp) as engine:
        return 0 if check(engine, trainer, transport) else 1


def _local(model: str, tp: int) -> Engine:
    print(f"Starting vLLM on {model} with TP={tp} ...", flush=True)
    return LocalEngine(model, tp, max_model_len=512) if torch.cuda.is_available() else LocalEngine(model, tp)


def _load(model: str, device: str) -> Any:
    """Where a trainer would be, and in float32, so that the reference adds no rounding."""
    import transformers

    with loading_model(model):
        config = transformers.AutoConfig.from_pretrained(model)
        if getattr(config, "quantization_config", None):
            raise ConfigError(
                f"{model} is quantized, and a trainer's weights are not. Name the unquantized model, and with "
                "--url a server on this one."
            )
        kind = getattr(transformers, config.architectures[0], transformers.AutoModelForCausalLM)
        trainer = kind.from_pretrained(model, dtype=torch.float32)
    try:
        return trainer.to(device)
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(
            f"The trainer's model cannot go on {device}: {str(error).splitlines()[0]} Choose another --device."
        ) from None


@torch.no_grad()
def _perturb(model: Any) -> None:
    for parameter in model.parameters():
        spread = float(parameter.std()) if parameter.numel() > 1 else 0.0
        parameter.add_(torch.randn_like(parameter), alpha=_NOISE * (spread or 0.1))


@contextlib.contextmanager
def _restoring(updater: _CheckingUpdater, session: Session) -> Iterator[None]:
    """The workers keep a host copy of what they hold, which need not be any checkpoint's weights."""
    state, probes = session.state, verify.probes(session)
    before = verify.scores_of(session, probes)
    server, backend = None, session.backend
    if isinstance(backend, HTTPBackend):  # It outlives this process, so its workers must see to it.
        server = ServerAccess(backend.address, backend.api_key, session.timeout, state)
    session.take_turn(KeepStash(server))
    try:
        yield
    finally:
        session = updater.session()
        _, answers = session.commit([Commit(state, restore=True)] * session.size, "wait")
        errors = [str(answer.error) for answer in answers if answer.error]
        after = None if errors else verify.scores_of(session, probes)
        if after is None or (after - before).abs().mean() > verify.tolerance_for(session, updater.model):
            raise SyncError(f"The engine did not get its own weights back ({errors}). Restart or sync it.")
        print(f"The engine has its own weights back, as version {state.version}.")


def check(engine: Engine, model: Any, transport: str = "auto") -> bool:
    """Change every parameter, sync and compare, several times. Leaves the engine as it was."""
    torch.manual_seed(0)
    with _CheckingUpdater([engine], model, transport=transport) as updater:
        session = updater.session()
        kind = json.loads(session.model.config)["architectures"][0]
        where = "GPU" if session.workers[0].machine.gpu else "CPU"
        print(f"{engine!r}: {kind}, {session.model.dtype}, vLLM {session.vllm_version} on {where}")
        print(f"The trainer is on {next(model.parameters()).device}.")
        reports = []
        with _restoring(updater, session):
            for number in range(1, _ROUNDS + 1):
                _perturb(model)
                try:
                    reports.append(updater.push_weights())
                    gap = updater.verify()[engine]
                except SyncError as error:
                    print(f"FAILED: after sync {number}, {error}")
                    return False
                print(f"sync {number}: every parameter changed; log-probabilities agree to {gap:.1e}")
    seconds, stall = (
        statistics.median(getattr(r, key) for r in reports[1:]) for key in ("seconds", "stall_seconds")
    )
    print(
        f"OK. A sync of {reports[-1].bytes_sent / 1e6:.1f} MB takes {seconds:.2f} s, {stall:.2f} s of it paused."
    )
    return True
