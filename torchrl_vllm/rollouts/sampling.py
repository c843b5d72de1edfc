"""What each sampling option means for training.

A trainer computes the model's own probabilities, at one temperature. An option is *harmless* if it leaves those
alone, *reshaping* if it only bends them, and *constraining* if it rules tokens out, which an agent may rely on.
For training, reshaping options are overridden. Whatever is left that bends what an engine reports makes the pool
score the sampled tokens again: see ``rescoring``.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence

from ..engines.base import Engine
from ..engines.completion import Completion
from ..errors import ConfigError
from ..net.messages import Json
from .rows import without_forced

logger = logging.getLogger("torchrl_vllm")

_PROCESSED = "processed_logprobs"
_BANNED = -100  # A logit_bias of this or less rules its token out, in OpenAI's protocol.
_HARMLESS = {
    *("n", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "repetition_detection"),
    *("logprobs", "logprob_token_ids", "flat_logprobs", "routed_experts_prompt_start"),
    *("prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start", "skip_reading_prefix_cache"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("output_kind", "stream_interval", "skip_clone", "output_text_buffer_length"),
}
_RESHAPING: Json = {  # Each with the value at which it does nothing.
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "watermarking": False,
}
_TRAINERS_OWN = ("temperature", "seed")
_FORCING = ("structured_outputs", "allowed_token_ids", "thinking_token_budget")


def _is_set(name: str, value: object) -> bool:
    if name in _RESHAPING:
        return value not in (None, _RESHAPING[name]) and (name, value) != ("top_k", -1)
    return value is not None if name == "thinking_token_budget" else bool(value)


def is_forcing(sampling: Json) -> bool:
    return any(_is_set(name, sampling.get(name)) for name in _FORCING)


def without_reshaping(options: Json) -> tuple[Json, set[str]]:
    """The other options, and the names of those that this has changed."""
    kept = {name: value for name, value in options.items() if name not in _RESHAPING}
    changed = {name for name in options.keys() - kept.keys() if _is_set(name, options[name])}
    if biases := options.get("logit_bias"):
        kept["logit_bias"] = {token: bias for token, bias in biases.items() if bias <= _BANNED} or None
        if kept["logit_bias"] != biases:
            changed.add("logit_bias")
    return kept, changed


def report_overridden(names: set[str], reported: set[str]) -> None:
    """Each name once."""
    if new := names - reported:
        reported |= new
        logger.warning(
            "Overriding %s: to be trained on, tokens are sampled from the model's own distribution, at the "
            "trainer's temperature.",
            ", ".join(sorted(new)),
        )


def derived_seed(seed: int, *numbers: int) -> int:
    """Requests with one seed draw the same random numbers, so each needs its own."""
    return hash((seed, *numbers)) % 2**62


def check_logprobs(engines: Sequence[Engine], temperature: float) -> None:
    """Raise unless the engines report the distribution that they sample from."""
    for engine in engines:
        mode = engine.info.logprobs_mode
        if mode != _PROCESSED and (mode != "raw_logprobs" or temperature not in (0, 1)):
            raise ConfigError(
                f"{engine!r} has logprobs_mode={mode}, which is not what it samples from at a temperature of "
                f'{temperature:g}. Start it with logprobs_mode="{_PROCESSED}", or a server with '
                f"--logprobs-mode {_PROCESSED}."
            )


def reported_temperature(engines: Sequence[Engine], temperature: float) -> float:
    """The temperature at which all of these engines can give the log-probabilities of such samples."""
    return temperature if temperature and all(map(_is_processed, engines)) else 1.0


def _is_processed(engine: Engine) -> bool:
    return engine.info.logprobs_mode == _PROCESSED


def needs_rescoring(engines: Sequence[Engine], sampling: Json, temperature: float) -> bool:
    """Whether an engine may report other than the model's own log-probabilities at ``temperature``."""
    if sampling.get("structured_outputs"):  # A grammar's mask comes before even the raw ones.
        return True
    # An option that we do not know may be a constraint.
    others = sampling.keys() - _HARMLESS - set(_TRAINERS_OWN)
    bent = any(_is_set(name, sampling[name]) for name in others)
    return any(map(_is_processed, engines)) and (bent or (sampling.get("temperature") or 1) != temperature)


class EpisodeSampling:
    """How the turns of one episode are sampled. The ``pinned`` options outrank those that a turn asks for.

    Attributes:
        temperature: At which the episode's log-probabilities are taken.
    """

    def __init__(self, engines: Sequence[Engine], pinned: Json, training: bool, reported: set[str]) -> None:
        temperature = pinned.get("temperature", 1.0)
        check_logprobs(engines, temperature if training else 1)
        self.temperature, self.training = reported_temperature(engines, temperature), training
        self.pinned, self._reported, self._turns = pinned, reported, itertools.count()
        if training:
            kept, changed = without_reshaping(pinned)
            report_overridden(changed, reported)
            self.pinned = {**kept, "temperature": temperature}
            if "watermarking" in (engines[0].info.sampling or ()):  # An engine may do it unasked.
                self.pinned["watermarking"] = False

    def of_turn(self, asked: Json) -> Json:
        if self.training:
            asked, changed = without_reshaping(asked)
            for name in _TRAINERS_OWN:
                if asked.pop(name, None) not in (None, self.pinned.get(name)):
                    changed.add(name)
            report_overridden(changed, self._reported)
        sampling = {**asked, **self.pinned}
        limits = [source.get("max_tokens") for source in (asked, self.pinned)]
        sampling["max_tokens"] = min(filter(None, limits), default=None)
        sampling["logprobs"] = sampling.get("logprobs") or 0
        if self.training and sampling.get("seed") not in (None, -1):
            sampling["seed"] = derived_seed(sampling["seed"], next(self._turns))
        return sampling

    def trained(self, sampling: Json, sampled: Completion, rescored: Completion) -> Completion:
        """What a row gets of a reply."""
        return without_forced(rescored, sampled) if self.training and is_forcing(sampling) else rescored
