"""Other trainers on our engines, through the public API only. ``integrations.trl`` has TRL's."""

from .callback import SyncCallback

__all__ = ["SyncCallback"]
