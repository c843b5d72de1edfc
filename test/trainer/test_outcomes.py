"""Ranks that only stand by get the report of their own call, and talk without pickle."""

import json

import pytest
from helpers import run_python

SCRIPT = """
import json, os, pickle, sys, time, torch
import torch.distributed as dist
from concurrent.futures import Future
from tensordict import TensorDict
from torchrl_vllm.recipes.ranks import Ranks
from torchrl_vllm.trainer import outcomes

rank = int(not (pid := os.fork()))
dist.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=2)
outcomes._GRACE_SECONDS, seen, version = 1.0, [], 0

def push(value, alone=False, late=None):
    global version
    version += 1
    time.sleep(0.2 * (rank == late))
    weights = {"w": torch.full((40,), float(value))}
    if not rank:
        outcomes.post(outcome := Future(), weights, 20)
        outcome.set_result(version)
    elif not alone:
        seen.append([version, outcomes.outcome_for(weights, 20).result()])

for late in (0, 1):
    push(1, alone=True)
    dist.barrier()
    push(1, late=late)  # The same weights, but a collective lies between.
    push(2, alone=True)
    for value in (3, 4):  # No collective, but other weights.
        push(value, late=late)
for _ in range(2):
    dist.barrier()
    push(5 + rank)

ranks, pickle.Pickler, pickle.loads = Ranks(torch.device("cpu")), None, None
dist.distributed_c10d._pickler = dist.distributed_c10d._unpickler = None
rows = [TensorDict({("tokens", "full"): torch.arange(9) + r, "advantage": r + 0.5}) for r in range(2)]
[row] = ranks.deal_rows(None if rank else rows)
said = [len(row["tokens", "full"]), float(row["advantage"]), ranks.from_first({"a": rank}), ranks.from_each("x" * rank)]
dist.barrier()
print(json.dumps([seen, said]) if rank else "", flush=True)
if pid:
    os.waitpid(pid, 0)
os._exit(0)
"""


@pytest.mark.slow
def test_two_ranks(tmp_path):
    output = run_python(
        "-c", SCRIPT, tmp_path / "store", env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=120
    ).stdout
    seen, said = json.loads(output.strip().splitlines()[-1])
    assert len(seen) == 8 and all(own == got for own, got in seen)
    assert said == [9, 1.5, {"a": 0}, ["", "x"]]
