"""Text into token ids, such that only the template can write a control token.

Before rendering, a mark goes into each control token that outside text happens to spell. Encoding takes the marks out
again, and gives such text the ids that it would have if the tokenizer knew no control tokens.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar, cast

from ...net.messages import Json

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")

MARK = f"text{secrets.token_hex(8)}"
_REAL = f"real{secrets.token_hex(8)}"
_MARKUP = re.compile(r"[<\[|\uff5c].+[>\]|\uff5c]")
_CHUNK = 1 << 14  # Characters that are counted at a time.
_SPLIT_TOKENS = 32  # More than the tokens that cutting a text in two can add.
CONTEXT_TOKENS = 5
"""So many of a prompt's last tokens tell whether the text after them starts with a space."""


class ContextLengthError(ValueError):
    """A conversation has outgrown the engine's context."""

    def __init__(self, tokens: int, limit: float, or_more: bool = False) -> None:
        self.tokens, self.limit = tokens, limit
        count = f"at least {tokens}" if or_more else tokens
        super().__init__(f"The messages have {count} tokens, and the engine's limit is {limit}.")


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of these words. It branches by character, since some models have thousands."""
    words, branches = sorted(set(words)), []
    for first, group in itertools.groupby(filter(None, words), key=lambda word: word[0]):
        branches.append(re.escape(first) + _any_of(word[1:] for word in group))
    if not branches:
        return "" if words else "(?!)"
    return f"(?:{'|'.join(branches)}){'?' if '' in words else ''}"


def source_of(tokenizer: PreTrainedTokenizerBase, options: Json) -> str:
    """The chat template's text. A tokenizer may have several, by name."""
    own, given = tokenizer.chat_template or "", options.get("chat_template")
    if isinstance(own, dict):
        return given if given and given not in own else "".join(own.values())
    return given or own


class Encoder:
    """``source`` is the chat template's.

    Attributes:
        special: The tokenizer's special tokens, by id.
        control: The ids of those, and of the other added tokens that the template writes, such as ``<tool_call>``.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str) -> None:
        self._tokenizer, self._added = tokenizer, getattr(tokenizer, "added_tokens_decoder", {})
        self.special: dict[int, str] = dict(
            zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True)
        )
        self.special |= {index: token.content for index, token in self._added.items() if token.special}
        # Words and runs of whitespace are added to vocabularies too.
        markup = {i: t.content for i, t in self._added.items() if _MARKUP.fullmatch(t.content)}
        written = {index: text for index, text in markup.items() if text in source}
        self.control = {text: index for index, text in (self.special | written).items() if len(text) > 1}
        self.pattern = re.compile(_any_of(self.control))
        self._special_pattern = re.compile(_any_of(text for text in self.special.values() if len(text) > 1))

    def as_text(self, value: T, pattern: re.Pattern[str] | None = None) -> T:
        """The same value, with marks in all its strings."""
        pattern = pattern or self.pattern
        if isinstance(value, str):
            text, found = str(value), 1
            while found:  # One token may begin inside another.
                text, found = pattern.subn(lambda match: match[0][0] + MARK + match[0][1:], text)
            return cast(T, text)
        if isinstance(value, dict):
            return cast(T, {self.as_text(k, pattern): self.as_text(v, pattern) for k, v in value.items()})
        if isinstance(value, list):
            return cast(T, [self.as_text(item, pattern) for item in value])
        return value

    def marked(self, message: Json) -> Json:
        """A model's replies are not outside text, and a system prompt may name tags like ``<think>``."""
        if message["role"] == "assistant":
            return message
        return self.as_text(message, self._special_pattern if message["role"] == "system" else None)

    def check_length(self, text: str, limit: float) -> None:
        """Raises for a text that is clearly too long, after no more work than one that fits takes."""
        if len(text) > max(limit, _CHUNK):
            count = 0
            for start in range(0, len(text), _CHUNK):
                count += len(self._plain(text[start : start + _CHUNK].replace(MARK, ""))) - _SPLIT_TOKENS
                if count > limit:
                    raise ContextLengthError(count, limit, or_more=True)

    def encode(self, text: str, limit: float = math.inf) -> list[int]:
        self.check_length(text, limit)
        if MARK not in text:
            return self._plain(text)
        _check_surrogates(text)
        twin, renamed = self._twin
        text = self.pattern.sub(lambda match: _REAL + match[0], text).replace(MARK, "")
        ids, unknown = [], self._tokenizer.unk_token_id
        for index in twin.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            if index in renamed:
                ids.append(renamed[index])
            elif index != unknown and (piece := twin.id_to_token(index) or "") in self.control:
                # Some vocabularies have their control tokens among the ordinary pieces too.
                ids += [token.id for character in piece for token in twin.model.tokenize(character)]
            else:
                ids.append(index)
        return ids

    def after(self, token: int, text: str, limit: float = math.inf) -> list[int]:
        """The ids of a text that follows this token. With that in front, a tokenizer adds no space of its own."""
        ids = self.encode(self.decode([token]) + text, limit)
        return ids[1:] if ids[:1] == [token] else self.encode(text)

    def decode(self, tokens: list[int], before: list[int] | None = None, skip_special: bool = False) -> str:
        """The text that these tokens add to those ``before``."""
        context = (before or [])[-CONTEXT_TOKENS:]
        options = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
        start = len(self._tokenizer.decode(context, **options).rstrip("\ufffd")) if context else 0
        return self._tokenizer.decode(context + tokens, **options)[start:]

    def _plain(self, text: str) -> list[int]:
        _check_surrogates(text)
        # A template writes its own BOS.
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @functools.cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows the control tokens under other names, and the true ids of its added tokens."""
        from tokenizers import AddedToken, Tokenizer

        if (own := getattr(self._tokenizer, "backend_tokenizer", None)) is None:
            raise ValueError(
                "A message spells one of the model's control tokens, which only a tokenizer with a "
                "tokenizer.json can keep as text."
            )
        twin = Tokenizer(own.model)  # They share it.
        twin.normalizer, twin.pre_tokenizer = own.normalizer, own.pre_tokenizer
        tokens = {
            index: AddedToken(
                _REAL + token.content if token.content in self.control else token.content,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                single_word=token.single_word,
                normalized=token.normalized,
            )
            for index, token in self._added.items()
        }
        twin.add_tokens(list(tokens.values()))
        return twin, {cast(int, twin.token_to_id(token.content)): index for index, token in tokens.items()}


def _check_surrogates(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("A message has half of a surrogate pair, which is no text.") from None
