"""Writes replay/format_1.tar.xz. Run it with commit 68124a6 first on PYTHONPATH."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack
from torchrl.data.llm import History

from torchrl_vllm import ReplayBufferNode


def ragged(ids):
    def row(i):
        history = History.from_chats([[{"role": "user", "content": f"ü{i}"}] * (1 + i % 2)])[0]
        tensors = {"id": i, "reward": torch.ones(1) * i, ("tokens", "full"): torch.arange(i % 3 * 7)}
        return TensorDict(
            {**tensors, "text": f"é\0{i}", "more": NonTensorData({"k": (i,)}), "history": history}
        )

    return lazy_stack([row(i) for i in ids])


def dense(ids):
    text, more = (NonTensorStack(*(NonTensorData(kind(i)) for i in ids)) for kind in (str, float))
    ids = torch.tensor(list(ids))
    return TensorDict(id=ids, reward=ids[:, None].bfloat16(), text=text, more=more, batch_size=[len(ids)])


CASES = {
    "ragged": (ragged, {}),
    "killed": (ragged, {}),  # In the middle of its last commit.
    "consumed": (ragged, {"consume_after_n_samples": 1}),
    "prioritized": (dense, {"alpha": 0.7}),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for name, (make, options) in CASES.items():
            with ReplayBufferNode(5, scratch_dir=Path(root, name), **options) as node:
                node.serve()
                node.extend(make(range(5)))
                kill = mock.patch("torchrl_vllm.replay.ledger.Ledger._apply", lambda _: sys.exit())
                with contextlib.suppress(SystemExit), kill if name == "killed" else contextlib.nullcontext():
                    node.extend(make([5, 6]))
                if name == "consumed":
                    node._core.selector.mark_consumed(torch.arange(2, 5).numpy())
                    node._core._table.note_draws(torch.arange(2, 5).numpy())
                if name == "prioritized":
                    node.update_priority(range(5), torch.tensor([0.0, 0, 0, 9e9, 0]))
                if name in ("ragged", "prioritized"):
                    node.dumps(Path(root, f"{name}-dump"))
        shutil.make_archive(str(Path(__file__).with_name("replay") / "format_1"), "xztar", root)
