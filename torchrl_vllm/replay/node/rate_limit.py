"""Holds back whichever of collectors and trainers runs ahead, as Reverb's rate limiter does."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RateLimit:
    """Keeps ``rows sampled`` within ``tolerance`` of ``samples_per_insert * (rows inserted - min_size)``.

    Each side is judged before its batch, so it may overshoot by one batch. In return, one of the two can
    always go on, whatever their batch sizes.
    """

    samples_per_insert: float | None
    min_size: int
    tolerance: float

    def __post_init__(self) -> None:
        if (self.samples_per_insert is not None and self.samples_per_insert <= 0) or min(
            self.min_size, self.tolerance
        ) < 0:
            raise ValueError(
                "samples_per_insert must be positive; min_size and tolerance cannot be negative."
            )

    def _lead(self, inserted: int, sampled: int) -> float:
        return (self.samples_per_insert or 0) * (inserted - self.min_size) - sampled

    def may_insert(self, inserted: int, sampled: int) -> bool:
        return self.samples_per_insert is None or self._lead(inserted, sampled) <= self.tolerance

    def may_sample(self, inserted: int, sampled: int) -> bool:
        if inserted < self.min_size:
            return False
        return self.samples_per_insert is None or self._lead(inserted, sampled) > -self.tolerance
