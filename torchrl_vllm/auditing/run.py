"""audit(): from rows and a store to a report."""

from __future__ import annotations

import math
import os
import random
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..errors import ConfigError, check_choice, require
from ..protocol.engine import PRECISIONS
from ..store.export import tokenizer_of
from ..store.reader import StoreReader
from .causes import KEPT_CACHE, NOTHING, NUMERICS, SAMPLING, SOMETHING_ELSE, STALENESS, Diagnosis, size
from .report import AuditReport, WorstToken
from .rescoring import Rescored, RowScorer, rescore
from .rollouts import Rollout, Rows, rollouts_in

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_WORST, _CONTEXT, _FINDINGS = 5, 8, 3
_ADVICE = {
    SOMETHING_ELSE: (
        "Do not train on those rows. Look for other code that loads weights, an adapter or a logits processor in the "
        "engine, and run verify() or torchrl-vllm check. If it is quantized, or its KV cache is, give its precision."
    ),
    SAMPLING: (
        "Sample from the model's own distribution at the trainer's temperature, with "
        'logprobs_mode="processed_logprobs". A server also takes settings from its model\'s generation_config.json.'
    ),
}


def audit(
    rows: Rows,
    store: str | os.PathLike[str],
    *,
    version: int | None = None,
    trainer: nn.Module | None = None,
    temperature: float = 1.0,
    precision: str | None = None,
    sample: int = 64,
    model: str | None = None,
    device: str | torch.device | None = None,
) -> AuditReport:
    """Score rollouts again with the weights that generated each token, and say why trainer and engines differ.

    Args:
        rows: Those of episodes or of a :class:`vLLMPolicy`, groups or completions; in batches or in lists.
        store: A folder or URL to which a :class:`ParameterServer` has written their versions.
        version: The trainer's, for rows without a ``trainer_version``. By default, the store's newest.
        trainer: Its model, unsharded and at that version. Then its own rounding is measured too, under any
            ``torch.autocast`` around this call. By default it is taken to be the stored version in float32.
        temperature: The trainer's, for rows that do not say.
        precision: The engines': ``"float32"``, ``"float16"``, ``"bfloat16"``, ``"8-bit"`` or ``"4-bit"``. By
            default that of the store's own engines, or else its dtype.
        sample: The most rows to take, at random. Each gives at most 256 tokens.
        model: A name or folder with the configuration and the tokenizer. By default, those of the published model.
        device: It must hold the model in float32. By default, a GPU if there is one.

    Raises:
        ConfigError: The store has none of the rows' versions, or is of another model.
        StoreError: It cannot be read, or lacks the trainer's version.
    """
    require("transformers", "vllm")
    check_choice("precision", precision, (None, *PRECISIONS))
    if sample < 1 or not temperature >= 0:
        raise ValueError(
            f"sample must be at least 1 and temperature at least 0, not {sample} and {temperature}."
        )
    given, reader = list(rollouts_in(rows, temperature)), StoreReader(store)
    if not (kept := sorted(reader.newest_first())) or version not in (None, *kept):
        raise reader.lacking(version)
    trainers, known = [each.trainer_version or version or kept[-1] for each in given], set(kept)
    usable = [
        n for n, each in enumerate(given) if trainers[n] in known and not known.isdisjoint(each.versions[1:])
    ]
    if not usable:
        raise ConfigError(
            f"None of the {len(given)} rows was generated and trained on by versions that {reader.url} has, which are "
            f"{kept[0]} to {kept[-1]}. Audit later rows, or name the store of their run."
        )
    chosen = sorted(random.Random(0).sample(usable, min(sample, len(usable))))
    if broken := [n for n in chosen if not all(map(math.isfinite, given[n].log_probs))]:
        raise ConfigError(
            f"Row {broken[0]} has a log-probability that is not finite: its engine's logits overflow."
        )
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    scorers = [RowScorer(given[n], kept, trainers[n], place) for n in chosen]
    if trainer is not None:
        for scorer in scorers:
            scorer.score_as_trainer(trainer)
    with torch.autocast(place.type, enabled=False):
        tokens, logits, precision, last = rescore(scorers, reader, precision, model, place)
        diagnosis = Diagnosis(tokens, logits, rollouts := [given[n] for n in chosen], kept)
    gaps = {cause: size(part) for cause, part in diagnosis.parts.items()}
    causes = sorted(
        (c for c in gaps if gaps[c] > NOTHING or diagnosis.findings.get(c)), key=lambda c: -gaps[c]
    )
    ages = torch.tensor([trainers[n] for n in chosen])[tokens.row] - tokens.version
    lines = _verdict(causes, diagnosis, int(ages.abs().max()), precision)
    if left_out := len(given) - len(usable):
        lines.append(f"{left_out} rows were left out, since the store lacks their versions.")
    return AuditReport(
        gap=size(tokens.trainer - tokens.reported),
        gaps=gaps,
        causes=causes,
        verdict="\n".join(lines),
        worst=_worst(tokens, diagnosis, rollouts, chosen, tokenizer_of(last, model)) if causes else [],
        tokens=len(tokens.row),
        rows=len(chosen),
        _parts=diagnosis.parts,
        _positions=tokens.position,
        _versions=tokens.version,
    )


def _verdict(causes: list[str], diagnosis: Diagnosis, oldest: int, precision: str) -> list[str]:
    faults = [cause for cause in causes if cause in _ADVICE]
    if not causes:
        return ["Nothing found: the engines reported just what the trainer computes."]
    lines = [
        f"Something is wrong: {' and '.join(faults)}."
        if faults
        else "Nothing is broken, as far as these tokens show."
    ]
    sentences = {
        STALENESS: (
            f"The trainer is up to {oldest} version{'s' * (oldest != 1)} away from the weights that generated a token. "
            "A loss's ratio corrects for that; to shrink it, lower the staleness or the learning rate."
        ),
        KEPT_CACHE: 'Some tokens went on from a cache that older versions computed. cache="drop" makes them exact.',
        NUMERICS: _on_numerics(diagnosis, precision),
    }
    for cause in causes:
        found = diagnosis.findings.get(cause, [])
        more = [f"There are {len(found) - _FINDINGS} more like these."] if len(found) > _FINDINGS else []
        text = sentences.get(cause) or " ".join([*found[:_FINDINGS], *more, _ADVICE[cause]])
        lines.append(f"{cause.capitalize()}: {text}")
    if not faults and (step := diagnosis.hidden_step()):
        lines.append(
            f"One step changes these tokens by {step:.1g} nats, so their rounding could hide a few missed ones. "
            "updater.verify() shows even one."
        )
    return lines


def _on_numerics(diagnosis: Diagnosis, precision: str) -> str:
    engines, trainer, sentences = diagnosis.engines_rounding, diagnosis.trainers_rounding, []
    if engines > NOTHING or trainer <= NOTHING:
        sentences.append(f"The engines' rounding gives {engines:.2g} nats, which {precision} explains.")
    if trainer > NOTHING:
        sentences.append(f"The trainer is {trainer:.2g} nats from its own version, as that is stored.")
    if trainer > max(NOTHING, 3 * engines):
        sentences.append(
            "Its weights hold steps that the engines' dtype rounds away, or it is not at that version. A forward "
            "pass in the engines' dtype, as under trainer.precision or autocast, sees the weights that they do."
        )
    return " ".join(sentences)


def _worst(
    tokens: Rescored,
    diagnosis: Diagnosis,
    rollouts: list[Rollout],
    numbers: list[int],
    tokenizer: PreTrainedTokenizerBase | None,
) -> list[WorstToken]:
    """Of tokens that are alike in the same context, only the first."""

    def text(ids: list[int]) -> str:
        return tokenizer.decode(ids) if tokenizer is not None else " ".join(map(str, ids))

    found: dict[tuple[str, str], WorstToken] = {}
    for n in (tokens.trainer - tokens.reported).abs().argsort(descending=True).tolist():
        row, place = int(tokens.row[n]), int(tokens.position[n])
        ids = rollouts[row].tokens
        shown = text(ids[max(0, place - _CONTEXT) : place]), text(ids[place : place + 1])
        cause = max(diagnosis.parts, key=lambda cause: abs(float(diagnosis.parts[cause][n])))
        scores = float(tokens.trainer[n]), float(tokens.reported[n])
        found.setdefault(
            shown, WorstToken(numbers[row], place, int(tokens.version[n]), *scores, cause, *shown)
        )
        if len(found) == _WORST:
            break
    return list(found.values())
