"""The sync alone, for any ``transformers.Trainer``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..errors import require

require("transformers", "vllm")

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments  # noqa: E402

if TYPE_CHECKING:
    from torch import nn

    from ..updater import vLLMRemoteWeightUpdater


class SyncCallback(TrainerCallback):
    """Pushes the weights when training starts or resumes, after each optimizer step, and if the best model is loaded.

    Args:
        updater: One on each rank. Without a ``model`` of its own, it gets the trainer's.

    Example:
        >>> Trainer(model, arguments, callbacks=[SyncCallback(vLLMRemoteWeightUpdater([engine]))]).train()
    """

    def __init__(self, updater: vLLMRemoteWeightUpdater) -> None:
        self.updater = updater

    def _push(self, model: nn.Module) -> None:
        self.updater.push_weights(model if self.updater.model is None else None)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        self._push(more["model"])

    on_step_end = on_train_begin

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        if args.load_best_model_at_end:
            self._push(more["model"])
