"""Other trainers on our engines: a ``callback`` that syncs any ``transformers.Trainer``, and ``trl`` for TRL's GRPO."""

from .callback import SyncCallback

__all__ = ["SyncCallback"]
