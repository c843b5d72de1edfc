"""Scores rollouts with the store's versions: each is rebuilt once, and one is in memory at a time."""

from __future__ import annotations

import bisect
import inspect
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from ..bars import others_bars_hidden
from ..errors import ConfigError
from ..protocol.engine import PRECISIONS, coarsest
from ..rollouts.rows import NOT_SAMPLED
from ..store.export import config_of
from ..store.reader import Rebuilt, StoreReader
from ..trainer.names import reference_model
from .rollouts import Rollout
from .sampler import Logits

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

_TOKENS_OF_A_ROW = 256  # Their logits are in memory together.


class Rescored(NamedTuple):
    """A value for each audited token. Those from ``reported`` to ``oldest`` are log-probabilities.

    Attributes:
        row: The place of its rollout in the sample.
        position: Its own place in that.
        exact: Under its own version, in float32.
        stored: Under the trainer's version, likewise.
        trainer: As the trainer has computed it. If that is not known, as ``stored``.
        rounded: Under its own, in the engine's precision.
        cached: Under its own, from the cache that each earlier version computed.
        rivals: A column for each of its version's :func:`rivals`.
        oldest: Under the oldest that may have computed its context.
        is_aged: Whether any of its context may come from an older version.
    """

    row: Tensor
    position: Tensor
    version: Tensor
    reported: Tensor
    exact: Tensor
    stored: Tensor
    trainer: Tensor
    rounded: Tensor
    cached: Tensor
    rivals: Tensor
    oldest: Tensor
    is_aged: Tensor


def rivals(kept: Sequence[int], version: int) -> list[int]:
    """What an engine may have served in its place: the next, the last, and ever older ones back to the first.

    Each version gets as many, and those near each other share the older ones.
    """
    place = bisect.bisect_left(kept, version)
    strides = [4**power for power in range(1, math.ceil(math.log(len(kept), 4)) + 1)]
    places = [place + 1, place - 1, *((place - stride // 2) // stride * stride for stride in strides)]
    return [kept[max(0, min(each, len(kept) - 1))] for each in places]


class RowScorer:
    """It is shown the versions in ``wanted``, in rising order."""

    def __init__(self, rollout: Rollout, kept: list[int], trainer: int, device: torch.device) -> None:
        self.rollout, self._trainer = rollout, trainer
        self._tokens, versions = torch.tensor(rollout.tokens, device=device), torch.tensor(rollout.versions)
        places = torch.isin(versions[1:], torch.tensor(kept)).nonzero()[:, 0] + 1
        self._places = places[:: -(-len(places) // _TOKENS_OF_A_ROW)]
        self._versions = versions[self._places]
        is_sampled, positions = versions != NOT_SAMPLED, torch.arange(len(versions))
        self._reply_starts = positions.where(~is_sampled, 0).cummax(0).values[self._places] + 1
        # Each token is read by the version that samples next.
        sampled = is_sampled.nonzero()[:, 0]
        self._readers = versions[sampled[torch.searchsorted(sampled, positions[: sampled[-1]], right=True)]]
        self.own = set(self._versions.tolist())
        first, oldest = int(self._readers[0]), int(self._readers.max()) - rollout.context_age
        self._is_aged = (self._versions > min(first, oldest)) & (rollout.context_age > 0)
        self._oldest = kept[min(bisect.bisect_left(kept, min(first, oldest)), len(kept) - 1)]
        readers = set(self._readers.tolist())
        is_rising = bool((self._readers.diff() >= 0).all())
        can_replay = rollout.context_age and len(readers) > 1 and is_rising and readers.issubset(kept)
        self._replayed = readers if can_replay else set()
        self._rivals = {version: rivals(kept, version) for version in self.own}
        around = {other for others in self._rivals.values() for other in others}
        self.wanted = self.own | around | self._replayed | {trainer, self._oldest}
        self._by_version: dict[int, Tensor] = {}
        self._rounded, self._cached = torch.full((2, len(self._places)), math.nan)
        self._logits: list[tuple[Tensor, Logits]] = []
        self._cache: Cache | None = None
        given = rollout.trainer_log_probs
        self._trainers_own = None if given is None else torch.tensor(given)[self._places]

    def _log_probs(self, logits: Tensor, places: Tensor) -> Tensor:
        everything = (logits / self.rollout.temperature).log_softmax(-1)
        labels = torch.tensor([[self.rollout.tokens[n]] for n in places.tolist()], device=logits.device)
        return everything.gather(1, labels)[:, 0].cpu()

    def score(self, number: int, model: PreTrainedModel) -> None:
        logits, _ = _run(model, self._tokens[: self._places[-1]], self._places - 1, use_cache=False)
        self._by_version[number] = self._log_probs(logits, self._places)
        if number in self.own:
            own = self._versions == number
            places, starts = self._places[own].tolist(), self._reply_starts[own].tolist()
            self._logits.append((own.nonzero()[:, 0], Logits.of(logits[own], self._tokens, places, starts)))
        if number in self._replayed:
            self._replay(number, model)

    def _replay(self, number: int, model: PreTrainedModel) -> None:
        """Go on from the cache of the versions before, as an engine does that keeps it."""
        read, own = (self._readers == number).nonzero()[:, 0], self._versions == number
        if read[0] and self._cache is None:  # This kind of model has none.
            return
        wanted = self._places[own] - 1 - read[0]
        logits, cache = _run(model, self._tokens[read], wanted, use_cache=True, past_key_values=self._cache)
        self._cache = None if number == max(self._replayed) else cache
        self._cached[own] = self._log_probs(logits, self._places[own])

    @torch.no_grad()
    def score_as_trainer(self, model: nn.Module) -> None:
        tokens = torch.tensor(self.rollout.tokens[: self._places[-1]], device=next(model.parameters()).device)
        logits, _ = _run(model, tokens, self._places - 1, use_cache=False)
        self._trainers_own = self._log_probs(logits, self._places)

    def score_rounded(self, number: int, model: PreTrainedModel) -> None:
        places = self._places[own := self._versions == number]
        logits, _ = _run(model, self._tokens[: places[-1]], places - 1, use_cache=False)
        self._rounded[own] = self._log_probs(logits, places)

    def result(self, row: int) -> tuple[Rescored, Logits]:
        own, scores = self._versions.tolist(), {v: values.tolist() for v, values in self._by_version.items()}
        exact = torch.tensor([scores[version][n] for n, version in enumerate(own)])
        others = [[scores[v][n] for v in self._rivals[version]] for n, version in enumerate(own)]
        tokens = Rescored(
            row=torch.full((len(own),), row),
            position=self._places,
            version=self._versions,
            reported=torch.tensor(self.rollout.log_probs)[self._places],
            exact=exact,
            stored=self._by_version[self._trainer],
            trainer=self._by_version[self._trainer] if self._trainers_own is None else self._trainers_own,
            rounded=exact.where(self._rounded.isnan(), self._rounded),
            cached=exact.where(self._cached.isnan() | ~self._is_aged, self._cached),
            rivals=torch.tensor(others),
            oldest=self._by_version[self._oldest],
            is_aged=self._is_aged,
        )
        indices, parts = zip(*self._logits, strict=True)
        return tokens, Logits(*map(torch.cat, zip(*parts, strict=True))).at(torch.cat(indices).argsort())


def _run(model: nn.Module, tokens: Tensor, places: Tensor, **options: object) -> tuple[Tensor, Cache | None]:
    """The logits at these places alone, where the model can leave the others out."""
    if can_choose := "logits_to_keep" in inspect.signature(model.forward).parameters:
        options["logits_to_keep"] = places
    output = model(input_ids=tokens[None], **options)
    logits = output.logits[0] if can_choose else output.logits[0, places]
    return logits.float(), output.get("past_key_values")


def _load(version: Rebuilt, config: str, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    outline: PreTrainedModel | None = reference_model(config)
    if outline is None:
        raise ConfigError("The audit needs a model that transformers has, without code of its own.")
    with others_bars_hidden(also_on_a_terminal=True):
        model, found = type(outline).from_pretrained(
            None, config=outline.config, state_dict=version.tensors(), dtype=dtype, output_loading_info=True
        )
    if missing := sorted(found["missing_keys"]):
        raise ConfigError(f"Version {version.name.version} has no {missing[0]}, so it is not of this model.")
    return model.to(device).eval()


def _quantize(model: PreTrainedModel, bits: int) -> None:
    """As coarse as the usual schemes: FP8 has three bits after the first, and int4 a scale for each row."""
    spared = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    for parameter in model.parameters():
        if parameter.ndim > 1 and not any(parameter is other for other in spared):
            scale = parameter.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / (
                448 if bits == 8 else 7
            )
            scaled = parameter / scale
            rounded = scaled.to(torch.float8_e4m3fn).float() if bits == 8 else scaled.round()
            parameter.data = (rounded * scale).to(parameter.dtype)


def precision_of(version: Rebuilt) -> str:
    """Of the engines. If the store does not say, they are taken to compute in its dtype."""
    return next(
        (each for each in (version.model.about.precision, version.dtype) if each in PRECISIONS), "8-bit"
    )


@torch.no_grad()
def rescore(
    scorers: list[RowScorer],
    store: StoreReader,
    precision: str | None,
    name: str | None,
    device: torch.device,
) -> tuple[Rescored, Logits, str, Rebuilt]:
    """Also returns the precision that the engines were taken to have, and the last version that was read."""
    version, assumed = None, []
    ids = {token for scorer in scorers for token in scorer.rollout.tokens}
    lowest, highest = min(ids), max(ids)
    for number in sorted({number for scorer in scorers for number in scorer.wanted}):
        version = store.rebuild(number, version)
        model = _load(version, config := config_of(version, name), torch.float32, device)
        size = model.get_input_embeddings().num_embeddings
        if lowest < 0 or highest >= size:
            raise ConfigError(
                f"A row has tokens outside the {size} of the store's model. Name the store of its run."
            )
        for scorer in scorers:
            if number in scorer.wanted:
                scorer.score(number, model)
        del model
        if generated := [scorer for scorer in scorers if number in scorer.own]:
            assumed.append(precision or precision_of(version))
            if assumed[-1] != "float32":
                model = _load(
                    version, config, torch.float16 if assumed[-1] == "float16" else torch.bfloat16, device
                )
                if assumed[-1].endswith("-bit"):
                    _quantize(model, int(assumed[-1][0]))
                for scorer in generated:
                    scorer.score_rounded(number, model)
                del model
    assert version is not None
    tokens, logits = zip(*(scorer.result(row) for row, scorer in enumerate(scorers)), strict=True)
    joined = (
        Rescored(*map(torch.cat, zip(*tokens, strict=True))),
        Logits(*map(torch.cat, zip(*logits, strict=True))),
    )
    return *joined, coarsest(assumed), version
