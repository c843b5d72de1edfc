"""TorchRL tokenizes a history in its environments, its policies and its trainers, and all must get the same ids.

They all do it through ``History.apply_chat_template``, so that is where a user's or a tool's text is kept from
becoming control tokens. A history whose messages spell none is left to the tokenizer.
"""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING, cast

from torchrl.data.llm import History

from ..net.messages import Json
from ..rollouts.chat.encoding import MARK, Encoder, source_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@functools.lru_cache(8)
def encoder_for(tokenizer: PreTrainedTokenizerBase, template: str | None) -> Encoder:
    return Encoder(tokenizer, source_of(tokenizer, {"chat_template": template}))


class TextKeeping:
    """Stands in for a tokenizer. With ``leaves_marks``, a rendered text is one for :meth:`Encoder.encode`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, leaves_marks: bool = False) -> None:
        self._tokenizer, self._leaves_marks = tokenizer, leaves_marks
        self._template: str | None = None

    def __getattr__(self, name: str) -> object:
        return getattr(self._tokenizer, name)

    def __call__(self, text: str, **options: object) -> object:
        """Where a template does not mark the replies, TorchRL finds them by counting the tokens before each."""
        if MARK in text:
            return {"input_ids": encoder_for(self._tokenizer, self._template).encode(text)}
        return self._tokenizer(text, **options)

    def apply_chat_template(self, conversation: list[Json], **options: object) -> object:
        self._template = cast(str | None, options.get("chat_template"))
        encoder = encoder_for(self._tokenizer, self._template)
        marked, apply = list(map(encoder.marked, conversation)), self._tokenizer.apply_chat_template
        if marked == conversation or not options.get("tokenize"):
            return apply(marked if self._leaves_marks else conversation, **options)
        plain = {
            **options,
            "padding": False,
            "truncation": False,
            "return_tensors": None,
            "return_dict": True,
        }
        ids = encoder.encode(
            apply(marked, **{**plain, "tokenize": False, "return_assistant_tokens_mask": False})
        )
        found = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        if options.get("return_assistant_tokens_mask"):
            found["assistant_masks"] = _mask_without_marks(encoder, apply(marked, **plain), len(ids))
        return self._as_asked(found, options)

    def _as_asked(self, found: dict[str, list[int]], options: Json) -> object:
        from transformers import BatchEncoding

        length = options.get("max_length") or self._tokenizer.model_max_length
        for key, values in found.items():
            if options.get("truncation"):
                values = values[:length] if self._tokenizer.truncation_side == "right" else values[-length:]
            if options.get("padding") == "max_length":
                filler = [self._tokenizer.pad_token_id if key == "input_ids" else 0] * (length - len(values))
                values = values + filler if self._tokenizer.padding_side == "right" else filler + values
            found[key] = values
        result = BatchEncoding(found, tensor_type=options.get("return_tensors"), prepend_batch_axis=True)
        return result if options.get("return_dict") else result["input_ids"]


def _mask_without_marks(encoder: Encoder, marked: Json, length: int) -> list[int]:
    """A run of the assistant's tokens moves by as much as the marks before it have added."""
    mask, place = [0] * length, 0
    for is_assistants, run in itertools.groupby(marked["assistant_masks"]):
        count = len(list(run))
        if is_assistants:
            start = len(encoder.encode(encoder.decode(marked["input_ids"][:place])))
            mask[start : start + count] = [1] * count
        place += count
    return mask[:length]


def mend_history() -> None:
    stock = History.apply_chat_template
    if getattr(stock, "keeps_text", False):
        return

    @functools.wraps(stock)
    def apply_chat_template(self: History, *, tokenizer: object, **options: object) -> object:
        from transformers import PreTrainedTokenizerBase

        if isinstance(tokenizer, PreTrainedTokenizerBase):
            # With a mask, the caller gets tokens, and a rendered text serves only to find the replies.
            is_masking = bool(options.get("return_assistant_tokens_mask"))
            tokenizer = TextKeeping(tokenizer, leaves_marks=is_masking)
        return stock(self, tokenizer=tokenizer, **options)

    vars(apply_chat_template)["keeps_text"] = True
    History.apply_chat_template = apply_chat_template
