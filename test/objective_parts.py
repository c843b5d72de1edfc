"""The oracle for training: the gradient of the plain computation, row by row."""

import collections

import torch
from helpers import VOCAB
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.objectives.llm import GRPOLoss

from torchrl_vllm import micro_batches

TOKENS, LOG_PROBS, MASK = ("tokens", "full"), ("log_probs", "full"), ("masks", "all_assistant_mask")
ENTROPY_COEFF = 0.3


def make_row(tokens, trained, advantage=1.0, temperature=1.0):
    """``trained`` has places. The engine found each token so likely that a positive advantage is never clipped."""
    mask = torch.zeros(len(tokens), dtype=torch.bool).index_fill(0, torch.tensor(list(trained)).long(), True)
    row = {
        TOKENS: torch.as_tensor(tokens),
        LOG_PROBS: mask * -4.0,
        MASK: mask,
        "token_versions": mask.long() - 1,
    }
    return TensorDict({**row, "advantage": [[float(advantage)]], "temperature": float(temperature)})


def mixed_rows(scale=1):
    """Two groups; an agent's rows that branch, repeat and end within each other; and a row that shares nothing."""
    generator = torch.Generator().manual_seed(0)

    def text(length):
        return torch.randint(3, VOCAB, (length * scale,), generator=generator).tolist()

    first, second, history, reply = text(9), text(3), text(14), text(5)
    parts = [(first, text(n)) for n in (2, 7, 12)] + [
        (second, reply),
        (second, reply),
        (second, reply[:2] + text(6)),
    ]
    parts += [
        (history[:6], history[6:]),
        (history + text(2), text(3)),
        (history[:10], text(20)),
        (text(1), text(4)),
    ]
    return [
        make_row(prompt + own, range(len(prompt), len(prompt + own)), 0.5 + n / 5, (0.7, 1, 1.3)[n % 3])
        for n, (prompt, own) in enumerate(parts)
    ]


def plain_gradient(model, rows):
    """Of the mean over all trained tokens of PPO's term and an entropy bonus, from each row's whole logits."""
    model.zero_grad()
    count, device = sum(int(row[MASK].sum()) for row in rows), next(model.parameters()).device
    for row in (row.to(device) for row in rows):
        logits = model(input_ids=row[TOKENS][None], use_cache=False).logits[0, :-1].float()
        every = torch.distributions.Categorical(logits=logits / row["temperature"])
        ratio, advantage = (every.log_prob(row[TOKENS][1:]) - row[LOG_PROBS][1:]).exp(), row["advantage"][0]
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        (-(gain + ENTROPY_COEFF * every.entropy())[row[MASK][1:]].sum() / count).backward()
    return taken_gradient(model)


def losses(actor, rows, *arguments, **options):
    """The same, one micro-batch at a time, through TorchRL's own loss."""
    loss = GRPOLoss(actor, entropy_coeff=ENTROPY_COEFF, device=actor.device)
    for batch, share in micro_batches(rows, actor, *arguments, **options):
        result = loss(batch)
        yield share * (result.loss_objective + result.loss_entropy)


def actors_gradient(actor, rows, *arguments, **options):
    for loss in losses(actor, rows, *arguments, **options):
        loss.backward()
    return taken_gradient(actor.model)


def taken_gradient(model):
    found = {name: p.grad.float().cpu() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def error_of(found, expected):
    """The worst tensor's, relative to its norm. A gradient that is 0 but for rounding counts by the others' size."""
    floor = 1e-3 * max(float(gradient.norm()) for gradient in expected.values())
    assert floor > 0 and found.keys() <= expected.keys() | {n for n, g in found.items() if not g.any()}
    errors = [(found.get(name, 0) - g).norm() / max(float(g.norm()), floor) for name, g in expected.items()]
    return float(torch.stack(errors).max())


class Products(TorchDispatchMode):
    """Notes the size of the largest result, and the dtypes of each operation's."""

    def __init__(self):
        super().__init__()
        self.largest, self.dtypes = 0, collections.defaultdict(set)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
            self.dtypes[function.overloadpacket.__name__].add(result.dtype)
        return result
