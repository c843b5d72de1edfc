"""Log-probabilities and entropy from hidden states, with only a chunk of the logits in memory at a time.

A chunk is a range of the vocabulary, for all positions. Each row of the weight's gradient is then written once,
where chunks of positions would each add to a float32 copy of all of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# Logits in a chunk. A GPU needs few, large kernels, where a CPU gains nothing from them.
_CPU_CHUNK, _GPU_CHUNK = 1 << 20, 1 << 27
_ALIGNMENT = 256


class Finish(NamedTuple):
    """What a family does to its head's output: the first ``width`` become ``cap * tanh(scale * x / cap)``."""

    width: int
    scale: float = 1.0
    cap: float | None = None


class _Head(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    temperatures: Tensor
    finish: Finish

    def chunks(self) -> Iterator[slice]:
        size = (_CPU_CHUNK if self.hidden.is_cpu else _GPU_CHUNK) // max(1, len(self.hidden))
        width = max(1, size // _ALIGNMENT) * _ALIGNMENT
        for start in range(0, self.finish.width, width):
            yield slice(start, min(start + width, self.finish.width))

    def logits(self, chunk: slice) -> Tensor:
        """In float32, and at their temperatures."""
        bias = None if self.bias is None else self.bias[chunk]
        logits = torch.nn.functional.linear(self.hidden, self.weight[chunk], bias).float()
        _, scale, cap = self.finish
        if cap is None:
            return logits.mul_(scale / self.temperatures)
        return logits.mul_(scale / cap).tanh_().mul_(cap / self.temperatures)

    def slopes(self, logits: Tensor) -> Tensor:
        """Of these logits, by the head's output."""
        _, scale, cap = self.finish
        if cap is None:
            return scale / self.temperatures
        return (1 - (logits * (self.temperatures / cap)).square_()).mul_(scale / self.temperatures)

    def labels_in(self, chunk: slice) -> tuple[Tensor, Tensor]:
        """A column for each position, and whether that is its label."""
        nearest = self.labels.clamp(chunk.start, chunk.stop - 1)
        return nearest - chunk.start, nearest == self.labels


def _float32_product(left: Tensor, right: Tensor) -> Tensor:
    """For a sum over the chunks, in which a term that was rounded to 16 bits would bias the gradient."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


class _Context(Protocol):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    finish: Finish

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


class _Scores(torch.autograd.Function):
    """All that is kept for each position is a column, so that it broadcasts over a chunk."""

    @staticmethod
    def forward(
        context: _Context,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        temperatures: Tensor,
        finish: Finish,
    ) -> tuple[Tensor, Tensor]:
        head = _Head(hidden, weight, bias, labels, temperatures, finish)
        # Over the chunks so far, with x for a logit less the largest: the sums of exp(x) and of x * exp(x).
        chosen, total, moment = torch.zeros((3, *labels.shape), device=labels.device)
        largest = torch.full_like(total, -1e30)
        for chunk in head.chunks():
            logits, (columns, is_label) = head.logits(chunk), head.labels_in(chunk)
            chosen = torch.where(is_label, logits.gather(1, columns), chosen)
            before, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
            powers, shift = logits.sub_(largest).exp(), before - largest
            moment = (moment + shift * total) * shift.exp() + logits.mul_(powers).sum(1, keepdim=True)
            total = total * shift.exp() + powers.sum(1, keepdim=True)
        normalizer, entropy = largest + total.log(), total.log() - moment / total
        context.save_for_backward(hidden, weight, bias, labels, temperatures, normalizer, entropy)
        context.set_materialize_grads(False)
        context.finish = finish
        return chosen - largest - total.log(), entropy

    @staticmethod
    @once_differentiable
    def backward(
        context: _Context,
        of_log_probs: Tensor | None,
        of_entropy: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, temperatures, normalizer, entropy = context.saved_tensors
        head = _Head(hidden, weight, bias, labels, temperatures, context.finish)
        if of_log_probs is None:
            of_log_probs = torch.zeros_like(normalizer)
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight = torch.zeros_like(weight) if context.needs_input_grad[1] else None
        of_bias = torch.zeros_like(bias) if context.needs_input_grad[2] else None
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in head.chunks():
                logits, (columns, is_label) = head.logits(chunk), head.labels_in(chunk)
                slopes, log_probs = head.slopes(logits), logits.sub_(normalizer)
                factor = -of_log_probs
                if of_entropy is not None:
                    factor = factor - of_entropy * (log_probs + entropy)
                of_logits = log_probs.exp_().mul_(factor).scatter_add_(1, columns, of_log_probs * is_label)
                of_output = of_logits.mul_(slopes).to(hidden.dtype)
                of_hidden += _float32_product(of_output, weight[chunk])
                if of_weight is not None:
                    of_weight[chunk] = of_output.T @ hidden
                if of_bias is not None:
                    of_bias[chunk] = of_logits.sum(0)
        return of_hidden.to(hidden.dtype), of_weight, of_bias, None, None, None


def scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, finish: Finish, temperatures: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """For each row of ``hidden``, its label's log-probability and the entropy."""
    columns = labels[:, None].to(hidden.device), temperatures[:, None].to(hidden.device)
    with torch.autocast(hidden.device.type, enabled=False):
        log_probs, entropy = _Scores.apply(hidden, weight, bias, *columns, finish)
    return log_probs[:, 0].to(labels.device), entropy[:, 0].to(labels.device)


def scores_of_logits(logits: Tensor, temperatures: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The same, for a model whose head we cannot stand in for."""
    log_probs = (logits.float() / temperatures[:, None]).log_softmax(-1)
    finite = log_probs.clamp(min=torch.finfo(torch.float32).min)
    return log_probs.gather(1, labels[:, None])[:, 0], -(log_probs.exp() * finite).sum(1)
