"""Proof that engines serve the trainer's weights: the same bytes, and the same log-probabilities."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable

import torch
from torch import nn

from ..engines.base import Engine
from ..errors import EngineError, SyncError
from ..protocol.ranks import ScoreTokens
from ..protocol.workers import Compare, FindForeignWeights
from .fleet import Fleet
from .rank_links import RankCall
from .session import Session
from .versions import Version

# The mean gap in nats that rounding alone can explain, by the narrower dtype of trainer and engine.
_TOLERANCE = {"torch.float16": 0.02, "torch.bfloat16": 0.12}
_FLOAT32_TOLERANCE = {False: 2e-4, True: 5e-3}  # GPU attention kernels may use TF32.
_QUANTIZED_TOLERANCE = 0.5
# Whatever a server's defaults are, these give the model's own distribution.
_PLAIN = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def probes(session: Session) -> list[list[int]]:
    """Seeded sequences of ordinary tokens. Special ones, such as an image's placeholder, would need inputs."""
    config = json.loads(session.model.config)
    special = {
        value
        for key, value in config.items()
        if key.endswith(("_token_id", "_token_index")) and isinstance(value, int)
    }
    size = config.get("vocab_size") or config["text_config"]["vocab_size"]
    ordinary = torch.tensor([token for token in range(min(size, 8192)) if token not in special])
    shape = (4, min(32, session.model.max_length - 1))
    return ordinary[torch.randint(len(ordinary), shape, generator=torch.Generator().manual_seed(0))].tolist()


def scores_of(session: Session, token_ids: list[list[int]]) -> torch.Tensor:
    return torch.tensor(session.engine.score(token_ids))


def _samples_of(session: Session, token_ids: list[list[int]]) -> tuple[list[list[int]], torch.Tensor]:
    """Sequences of the same length whose second half the engine has sampled, and what it says of that half."""
    quarter = max(1, len(token_ids[0]) // 4)
    prompts = [ids[:quarter] * 2 for ids in token_ids]  # A repeat invites an engine to speculate.
    options = {**_PLAIN, "max_tokens": 2 * quarter, "seed": 0, "ignore_eos": True, "detokenize": False}
    samples = session.engine.generate(prompts, **options)
    if any(len(sample.token_ids) != 2 * quarter for sample in samples):
        raise EngineError("it cut a sample short")
    sequences = [prompt + sample.token_ids for prompt, sample in zip(prompts, samples, strict=True)]
    return sequences, torch.tensor([sample.logprobs for sample in samples])


def rounding_gap(dtypes: Iterable[str], quantized: bool, on_gpu: bool) -> float:
    """For an engine and a trainer that compute in these dtypes."""
    if quantized:
        return _QUANTIZED_TOLERANCE
    return max(_TOLERANCE.get(dtype, _FLOAT32_TOLERANCE[on_gpu]) for dtype in dtypes)


def tolerance_for(session: Session, model: nn.Module) -> float:
    dtypes = {session.model.dtype, *(str(parameter.dtype) for parameter in model.parameters())}
    on_gpu = any(worker.machine.gpu for worker in session.workers)
    return rounding_gap(dtypes, bool(session.model.quantization), on_gpu)


def _gaps(fleet: Fleet, call: RankCall) -> dict[Session, dict[str, float]]:
    """The mean gap on given tokens, and on sampled ones, which take another road through an engine."""

    def trainer_scores(token_ids: list[list[int]]) -> torch.Tensor:
        return call.all(ScoreTokens(token_ids))[0]

    ids = probes(fleet.sessions[0])
    expected = trainer_scores(ids)

    def ask(session: Session) -> tuple[torch.Tensor, list[list[int]], torch.Tensor]:
        # Sent together, the copies spread over the replicas of a data-parallel engine.
        copies = 2 * session.engine.data_parallel_size - 1
        return scores_of(session, ids * copies).view(copies, *expected.shape), *_samples_of(session, ids)

    return {
        session: {
            "given": float((scores - expected).abs().mean((1, 2)).max()),
            "sampled": float((reported - trainer_scores(sequences)[:, -reported.shape[1] :]).abs().mean()),
        }
        for session, (scores, sequences, reported) in fleet.each(fleet.sessions, ask).items()
    }


def _changed_since(published: Version, now: Version) -> list[str] | None:
    """The tensors that differ, as they are sent. None if the two cannot be compared."""
    if published.contract.part != now.contract.part:
        return None
    changed, compared = [], False
    for old, new in ((published.weights, now.weights), (published.adapter, now.adapter)):
        if old is not None and new is not None and old is not new:
            before = {(name, first, size): value for name, first, size, value in old.checksums()}
            both = [row for row in new.checksums() if tuple(row[:3]) in before]
            changed += [name for name, first, size, value in both if before[name, first, size] != value]
            compared = compared or bool(both)
    return changed if compared else None


def _staleness(fleet: Fleet, published: Version | None, now: Version | None) -> dict[Session, str | None]:
    """For each engine, how its bytes differ from the trainer's: "" if they do not, and None if that is unknown."""
    changed = _changed_since(published, now) if published and now else None
    unsynced = published is None and any(session.state.version == 0 for session in fleet.sessions)
    sums = now.weights.checksums() if unsynced and now and not now.adapter else []

    def find(session: Session) -> str | None:
        if foreign := [name for names in session.take_turn(FindForeignWeights()) for name in names]:
            return f"its {foreign[0]} was changed by other means than a sync"
        if published is not None and session.state.version != published.number:
            return f"it has missed version {published.number}"
        differing = changed
        if sums and now and not session.state.version:
            for worker in session.workers:
                worker.set_layout("weights", now.weights.partition, fetches=False)
            answers = session.ask(Compare(sums))
            differing = None if None in answers else [name for names in answers for name in names or ()]
        return None if differing is None else f"it has other values in {differing[0]}" if differing else ""

    return fleet.each(fleet.sessions, find)


def compare(
    fleet: Fleet,
    call: RankCall,
    model: nn.Module,
    versions: tuple[Version | None, Version | None],
    tolerance: float | None,
) -> dict[Engine, float]:
    """Each engine's larger mean gap. Raises SyncError if an engine differs from the trainer, or cannot be asked.

    Args:
        versions: The last that was published, and one of the model as it is now; each None if there is none.
    """
    gaps = _gaps(fleet, call)
    stale = _staleness(fleet, *versions)
    faults = [str(error) for error in fleet.failed.values()]
    for session, how in stale.items():
        rounding = tolerance_for(session, model)
        limit = rounding if tolerance is None else tolerance
        reasons = [how] if how and limit <= rounding else []
        reasons += [
            f"by {gap:.3g} nats a token on {kind} tokens, where {limit:g} is allowed"
            for kind, gap in gaps[session].items()
            if math.isnan(gap) or gap > limit
        ]
        engine = f"{fleet.name(session.engine)} at version {session.state.version}"
        if reasons:
            faults.append(
                f"{engine} differs from the trainer: {'; '.join(reasons)}. Either the trainer has changed since "
                "the last sync, or the engine is wrong. The next sync reloads all of its weights."
            )
            fleet.each([session], Session.force_full_reload)
        elif how is None and tolerance is None and rounding > max(_FLOAT32_TOLERANCE.values()):
            faults.append(
                f"{engine} did not get this model from this updater, and in its dtype a missed step does not show "
                f"in log-probabilities. Push the model first, or pass tolerance={rounding:g} to compare only those."
            )
    if faults:
        raise SyncError("Verification failed:\n  " + "\n  ".join(faults))
    return {session.engine: max(gaps[session].values()) for session in stale}
