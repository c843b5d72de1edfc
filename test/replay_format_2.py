"""Writes replay/format_2.tar.xz. Run it with commit 410b628 first on PYTHONPATH."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from replay_format_1 import dense, ragged

from torchrl_vllm import ReplayBufferNode

GROUPED = {"consume_after_n_samples": 1, "group_key": "query", "group_size": 2}
CASES = {
    "ragged": (ragged, {}),
    "killed": (ragged, {}),  # In the middle of its last commit.
    "prioritized": (dense, {"alpha": 0.7}),
}


def write_grouped(folder):
    """Group [0, 1] is consumed and [2, 3] held. Row 4 has lost its mate, and row 9 awaits one."""
    with ReplayBufferNode(12, scratch_dir=folder, **GROUPED) as node:
        for query, ids in ((0, [0, 1]), (0, [2]), (0, [3]), (1, [4]), (1, [5, 6]), (2, [7, 8]), (3, [9])):
            node.extend(dense(ids).set("query", torch.full((len(ids),), query)))
        for step in (1, 2):
            with node.take(2, step=step, order="oldest"):
                pass
        node.acknowledge(1)
        node.dumps(f"{folder}-dump")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for name, (make, options) in CASES.items():
            with ReplayBufferNode(5, scratch_dir=Path(root, name), **options) as node:
                node.serve()
                node.extend(make(range(5)))
                kill = mock.patch("torchrl_vllm.replay.storage.ledger.Ledger._apply", lambda _: sys.exit())
                with contextlib.suppress(SystemExit), kill if name == "killed" else contextlib.nullcontext():
                    node.extend(make([5, 6]))
                if name == "prioritized":
                    node.update_priority(range(5), torch.tensor([0.0, 0, 0, 9e9, 0]))
                if name != "killed":
                    node.dumps(Path(root, f"{name}-dump"))
        write_grouped(Path(root, "grouped"))
        shutil.make_archive(str(Path(__file__).with_name("replay") / "format_2"), "xztar", root)
