"""Takes layers from their kernels' format to the checkpoint's and back, and proves that each write landed.

vLLM's own reload replays calls to a parameter's ``weight_loader``, and so loses whatever a model writes with a
bare ``copy_``. Here a layer has real memory from its first tensor to its last, as when the engine started.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator

import torch
from torch import nn

from ..errors import SyncError
from . import compat
from .dry_run import Trace, Witnesses


def _form(tensor: torch.Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _own_tensors(layer: nn.Module) -> dict[str, torch.Tensor]:
    return {name: t for name, t in (*layer._parameters.items(), *layer._buffers.items()) if t is not None}


@contextlib.contextmanager
def _repacking(name: str, layer: nn.Module) -> Iterator[None]:
    before = compat.opaque_weights(layer)
    yield
    if before is not None and compat.opaque_weights(layer) is before:
        raise SyncError(f"The engine's {name} got new weights, but its kernel still has the old ones.")


class _Marks:
    """NaN, put where a write must go. Weights are finite, so a NaN that stays is a write that was lost.

    That holds whatever the values are, and costs two elements for each tensor.
    """

    def __init__(self, tensor: torch.Tensor, witnesses: Witnesses) -> None:
        self.witnesses = witnesses
        self._flat = tensor.data.as_strided((witnesses.span,), (1,))
        self._flat.index_fill_(0, witnesses.offsets, math.nan)

    def read(self) -> torch.Tensor:
        return self._flat.index_select(0, self.witnesses.offsets)


class Reload:
    """One update of some layers. Results go into the old parameters' memory, so CUDA graphs stay valid.

    Args:
        worker: vLLM's.
        layers: By name, in the model's order.
        followers: Layers that get no tensor, but are patched, or share their weight with one that changes.
        in_place: Layers whose parameters are still as their loaders made them.
        trace: What the dry run saw.
    """

    def __init__(
        self,
        worker: compat.Worker,
        layers: dict[str, nn.Module],
        followers: dict[str, nn.Module],
        in_place: Collection[str],
        trace: Trace,
    ) -> None:
        self._worker, self._layers, self._followers, self._trace = worker, layers, followers, trace
        self._attention = [name for name, layer in layers.items() if compat.is_attention(layer)]
        self._swapped = [name for name in layers if name not in in_place and name not in self._attention]
        self._live = {name: _own_tensors(layers[name]) for name in self._swapped}
        self._marks: dict[str, list[_Marks]] = {}
        self._found: list[tuple[list[str], torch.Tensor]] = []
        self._unfinished = dict.fromkeys(n for n in layers if n not in self._attention)

    @property
    def unfinished(self) -> list[str]:
        return list(self._unfinished)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """After an exception the layers hold rubbish, but have their parameters back and can be reloaded."""
        attention = [self._layers[name] for name in self._attention]
        with compat.updating(self._worker, attention):
            try:
                for name in self._swapped:
                    compat.swap_out(self._layers[name])
                yield
            finally:
                for name in self._swapped:
                    compat.swap_back(self._layers[name])
            for name, layer in self._followers.items():
                with _repacking(name, layer):
                    compat.repack(layer)
        self._check()

    def open(self, name: str) -> None:
        """Get a layer ready for its first tensor."""
        if name in self._marks or name not in self._unfinished:
            return
        tensors = _own_tensors(self._layers[name])
        for key, tensor in tensors.items():
            if tensor.is_meta:
                self._give_memory(name, key, tensor)
        witnesses = self._trace.witnesses.get(name, {})
        self._marks[name] = [_Marks(tensors[key], found) for key, found in witnesses.items()]

    def _give_memory(self, name: str, key: str, stand_in: torch.Tensor) -> None:
        """In place: the model's loader already holds this very object."""
        live = self._live[name].get(key)
        if live is not None and _form(live) == _form(stand_in):
            memory = live.data
        else:
            memory = torch.empty_like(stand_in.data, device=self._worker.device)
        if f"{name}.{key}" in self._trace.padded:
            memory.zero_()
        torch._C._swap_tensor_impl(stand_in, memory)

    def finish(self, name: str) -> None:
        """Turn a layer that has all of its tensors into its kernel's format."""
        if name not in self._unfinished:
            return
        self.open(name)
        del self._unfinished[name]
        layer = self._layers[name]
        self._found += [(marks.witnesses.sources, marks.read()) for marks in self._marks.pop(name)]
        with _repacking(name, layer):
            if name not in self._live:
                return compat.repack(layer)
            loaded = _own_tensors(layer)
            targets = [
                _Marks(live, witnesses.first_element)
                for key, witnesses in self._trace.witnesses.get(name, {}).items()
                if (live := self._live[name].get(key)) is not None
                and live.numel()
                and Witnesses.fit(live)
                and live.data_ptr() != loaded[key].data_ptr()
            ]
            compat.swap_in(self._worker, layer)
            self._found += [(marks.witnesses.sources, marks.read()) for marks in targets]

    def _check(self) -> None:
        if not self._found:
            return
        lost = torch.cat([values for _, values in self._found]).isnan()
        if lost.any():
            sources = [source for names, _ in self._found for source in names]
            raise SyncError(
                f"{sources[lost.tolist().index(True)]} did not reach the engine's parameters, although its loader "
                "took it. Report this model; until then, restart the engine from a checkpoint."
            )
