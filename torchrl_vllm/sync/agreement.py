"""Step one of a sync: every engine checks the manifest before a byte moves."""

from __future__ import annotations

import functools
import logging

import torch

from ..errors import WeightsError
from ..protocol.ranks import ReadModel, Sharing
from ..protocol.workers import Agree
from ..trainer import names
from ..trainer.capture import RankCapture
from ..trainer.source import Source
from ..wire.layout import Layout, Manifest, Spec, enclose
from ..wire.plan import LoadPlan
from .fleet import Fleet
from .options import Route
from .rank_links import RankCall
from .session import Agreed, Session
from .versions import Contract, Version

logger = logging.getLogger("torchrl_vllm")


def _reading(fleet: Fleet) -> ReadModel:
    first, *others = sessions = fleet.sessions
    quantization = first.model.checkpoint_quantization
    if odd := next((s for s in others if s.model.checkpoint_quantization != quantization), None):
        raise WeightsError(
            f"{fleet.name(odd.engine)} and {fleet.name(first.engine)} were started from checkpoints that are "
            "quantized differently. Give each kind an updater of its own. No engine was changed."
        )
    gpus = (worker.machine.gpu for session in sessions if session.model.sleeps for worker in session.workers)
    return ReadModel(first.model.config, quantization, list(filter(None, gpus)))


def _adapter(fleet: Fleet, capture: RankCapture, previous: Contract | None) -> Layout | None:
    """None if there is no LoRA, or it is merged."""
    lora = fleet.options.lora
    if lora == "adapter" and not capture.source.has_lora:
        raise WeightsError('lora="adapter", but the model has no active LoRA adapter. Use lora="auto".')
    if lora == "merge" or not capture.source.has_lora:
        return None
    if (problem := capture.source.adapter_problem) is None:
        adapter = _layout(capture.part("adapter").manifest.specs, previous.adapter if previous else None)
        if (problem := _adapter_problem(fleet, capture.part("base").manifest, adapter)) is None:
            return adapter
    if lora == "adapter":
        raise WeightsError(f'LoRA cannot go as an adapter: {problem}. lora="merge" works.')
    if previous is None or previous.adapter is not None:
        logger.warning("LoRA is merged into the weights, not sent as an adapter: %s.", problem)
    return None


def still_holds(contract: Contract, call: RankCall) -> bool:
    """Whether it is good for the weights of this call too. No engine is asked."""
    call.all(contract.reading)
    return contract.covers(call.capture)


def agree(fleet: Fleet, call: RankCall, previous: Contract | None) -> Contract:
    """Have the ranks read their model, choose between adapter and merge, and check that against every engine."""
    reading = _reading(fleet) if fleet.sessions else previous.reading if previous else ReadModel()
    call.all(reading)
    adapter = _adapter(fleet, call.capture, previous)
    part = "merged" if adapter is None else "base"
    manifest = call.capture.part(part).manifest
    _insist(fleet, manifest, adapter)
    wanted = [session.agreed.dtypes for session in fleet.sessions if session.agreed]
    specs = [
        spec._replace(dtype=_narrowest(spec, [d.get(spec.name) for d in wanted])) for spec in manifest.specs
    ]
    layout = _layout(tuple(specs), previous.layout if previous else None)
    # Replicas have links to add, but on one host the first rank's snapshot serves without any copy.
    remote = any(not worker.shares_memory for session in fleet.sessions for worker in session.workers)
    sharing = Sharing(fleet.options.routing.near is not Route.DEVICE, remote, sorted(fleet.must_equal))
    return Contract(part, manifest, layout, adapter, sharing, reading)


def _layout(specs: tuple[Spec, ...], previous: Layout | None) -> Layout:
    return previous if previous and previous.specs == specs else Layout(specs)


def _narrowest(spec: Spec, wanted: list[torch.dtype | None]) -> torch.dtype:
    kinds = set(wanted) - {None}
    only = kinds.pop() if len(kinds) == 1 else None
    return only if only and only.is_floating_point and only.itemsize < spec.dtype.itemsize else spec.dtype


def _suits(session: Session, contract: Contract) -> bool:
    """Whether a snapshot made under this contract, perhaps for other engines, loses nothing for this one."""
    if contract.adapter is not None and (_cannot_hold(session, contract.adapter) or session.adapter_problem):
        return False
    assert session.agreed is not None
    return all(
        sent.dtype in (spec.dtype, session.agreed.dtypes.get(spec.name, sent.dtype))
        for spec, sent in zip(contract.manifest.specs, contract.layout.specs, strict=True)
    )


def admit(fleet: Fleet, sessions: list[Session], version: Version) -> list[Session]:
    """For engines that may have come since its contract was agreed. One that refuses the version has failed.

    Returns those that need another: in another form, or with a higher number, since versions only rise.
    """
    contract = version.contract
    for session, refusal in refusals(fleet, sessions, contract.manifest, contract.adapter).items():
        fleet.fail(session, WeightsError(refusal))
    accepting = [session for session in sessions if session in fleet.sessions]
    return [s for s in accepting if 0 < version.number < s.state.version or not _suits(s, contract)]


def _insist(fleet: Fleet, manifest: Manifest, adapter: Layout | None) -> None:
    for refusal in refusals(fleet, fleet.sessions, manifest, adapter).values():
        raise WeightsError(f"{refusal} No engine was changed.")


def _adapter_problem(fleet: Fleet, manifest: Manifest, adapter: Layout) -> str | None:
    if not any(_cannot_hold(session, adapter) for session in fleet.sessions):
        _insist(fleet, manifest, adapter)
    for session in fleet.sessions:
        if problem := _cannot_hold(session, adapter) or session.adapter_problem:
            return f"{fleet.name(session.engine)} cannot take it: {problem}"
    return None


def _cannot_hold(session: Session, adapter: Layout) -> str | None:
    rank = max(spec.shape[0] for spec in adapter.specs if "lora_A" in spec.name)
    limit = session.model.max_lora_rank
    if not limit:
        return "it was started without enable_lora=True (--enable-lora)"
    if rank > limit:
        return f"its max_lora_rank of {limit} is below the adapter's rank of {rank}"
    return session.engine.info.adapter_problem


def refusals(
    fleet: Fleet, sessions: list[Session], manifest: Manifest, adapter: Layout | None
) -> dict[Session, str]:
    """Dry-run the manifest on each engine that has not accepted it yet. Returns why some do not."""

    def current(session: Session) -> bool:
        return (
            session.agreed is not None
            and session.agreed.manifest == manifest
            and adapter in (None, session.agreed.adapter)
        )

    def dry_run(session: Session) -> None:
        session.agreed = None
        adapter_names = (
            [spec.name for spec in adapter.specs] if adapter and session.model.max_lora_rank else []
        )
        replies = session.take_turn(Agree(manifest, adapter_names))
        for worker, reply in zip(session.workers, replies, strict=True):
            worker.plan = reply.plan
        session.adapter_problem = next((r.adapter_problem for r in replies if r.adapter_problem), None)

    refused = {}
    for session in fleet.each([session for session in sessions if not current(session)], dry_run):
        plans = [worker.plan for worker in session.workers]
        if problem := _problem(session, manifest, plans):
            if session.model.quantization:
                problem += f" The engine is quantized with {session.model.quantization}."
            refused[session] = f"{fleet.name(session.engine)} {problem}"
            continue
        dtypes = {name: use.dtype for plan in plans for name, use in plan.uses.items()}
        session.agreed = Agreed(manifest, adapter, dtypes, _ignored_heads(manifest, plans))
        heads = {head for head, _ in session.agreed.must_equal}
        if skipped := [
            spec.name for spec in manifest.specs if spec.name not in dtypes and spec.name not in heads
        ]:
            logger.warning("%s does not use %s.", fleet.name(session.engine), _some(skipped))
        if why := next((plan.stale_draft for plan in plans if plan.stale_draft), None):
            logger.warning(
                "%s keeps the layers of its MTP draft as they are, since %s. Results stay right, but fewer drafted "
                "tokens are accepted as the model moves away from it.",
                *(fleet.name(session.engine), why),
            )
    return refused


def _ignored_heads(manifest: Manifest, plans: list[LoadPlan]) -> frozenset[tuple[str, str]]:
    """A tied engine skips the head. That is right only while the trainer's head equals its embedding."""
    specs = manifest.by_name()
    unused = [spec for spec in manifest.specs if not any(spec.name in plan.uses for plan in plans)]
    tied = {name for plan in plans for name in plan.tied}
    return frozenset((s.name, name) for s in unused for name in tied if s.shape == specs[name].shape)


def _problem(session: Session, manifest: Manifest, plans: list[LoadPlan]) -> str | None:
    """Why the engine cannot take the manifest, by name."""
    problems = [problem for plan in plans for problem in plan.problems]
    used = {name for plan in plans for name in plan.uses}
    for spec in manifest.specs:
        uses = [plan.uses[spec.name] for plan in plans if spec.name in plan.uses]
        if not uses:
            if spec.name.endswith(".bias") and f"{spec.name.removesuffix('.bias')}.weight" in used:
                problems.append(f"has no {spec.name}, and would skip it")
            continue
        read = functools.reduce(enclose, (use.box for use in uses))
        kept = uses[0].dtype
        if read != spec.box:
            problems.append(f"would read only a part of {spec.name}, which is too large at {spec.shape}")
        elif (
            spec.dtype.is_floating_point
            and spec.dtype.itemsize > 1
            and (kept.itemsize == 1 or not kept.is_floating_point)
        ):
            problems.append(f"keeps {spec.name} as {kept}, and would not quantize it")
    partial = [name for plan in plans for name in plan.partial]
    if not problems and not partial:
        return None
    reference = names.reference_model(session.model.config)
    if reference is None:
        problems += [f"would fill only a part of its parameter {name}" for name in partial]
    elif difference := _difference(manifest, reference, session.model.checkpoint_quantization):
        return difference
    # With every tensor in order, a parameter that is filled in part is merely padded.
    return f"{problems[0]}." if problems else None


def _difference(manifest: Manifest, reference: torch.nn.Module, quantization: str) -> str | None:
    """How the manifest departs from the model that transformers builds from the engine's configuration."""
    expected = Source(reference, None, "", quantization).weights(merge=False).manifest
    wanted, given = expected.by_name(), manifest.by_name()
    for name, spec in given.items():
        if name in wanted and spec.shape != wanted[name].shape:
            return (
                f"expects {name} of shape {wanted[name].shape} but the trainer has {spec.shape}. "
                "If you resized the model, save it and start the engine from that."
            )
    if not given.keys() & wanted.keys():
        return None  # Another naming scheme that vLLM also reads, such as a base model's.
    unknown = [name for name in given if name not in wanted]
    aliases = {name: alias for alias, name in expected.ties}
    missing = [s.name for s in expected.specs if s.name not in given and aliases.get(s.name) not in given]
    faults = []
    if missing:
        faults.append(f"needs {_some(missing)}, which the trainer lacks")
    if unknown:
        faults.append(f"has no place for {_some(unknown)}")
    return f"{', and '.join(faults)}. Start the engine from the model that you train." if faults else None


def _some(items: list[str]) -> str:
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")
