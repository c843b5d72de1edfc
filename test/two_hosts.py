"""A trainer with its replay node on one host; an engine and its collector on another. Prints what happened."""

import json
import pickle
import sys
import tempfile

import hosts

if sys.argv[1] == "far":
    hosts.arrive_far()
    import torch
    from helpers import SMALL
    from tensordict import TensorDict, lazy_stack

    from torchrl_vllm import LocalEngine, RemoteReplayBuffer

    with LocalEngine(sys.argv[2], host=hosts.FAR, dtype="float32", **SMALL) as engine:
        buffer = RemoteReplayBuffer(sys.argv[3])
        print("ENGINE", pickle.dumps(engine).hex(), flush=True)
        for _ in sys.stdin:
            samples = engine.generate([[5, 6, 7]], n=4, max_tokens=6)
            rows = [
                TensorDict(tokens=torch.tensor([5, 6, 7, *s.token_ids]), weight_version=s.version)
                for s in samples
            ]
            buffer.extend(lazy_stack(rows))
    sys.exit(buffer._connection.direct)

hosts.enter()
import torch  # noqa: E402
from helpers import gap, load  # noqa: E402

from torchrl_vllm import ReplayBufferNode, vLLMRemoteWeightUpdater  # noqa: E402

model = load(sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
with tempfile.TemporaryDirectory() as scratch, ReplayBufferNode(16, scratch_dir=scratch) as node:
    port, token = node.serve("0.0.0.0").rpartition(":")[2], node.serve().partition("@")[0]
    far = hosts.start_far([__file__, "far", sys.argv[1], f"{token}@{hosts.NEAR}:{port}"], hide=[scratch])
    engine = pickle.loads(
        bytes.fromhex(next(line for line in far.stdout if line.startswith("ENGINE")).split()[1])
    )
    steps = []
    with vLLMRemoteWeightUpdater([engine], model) as updater:
        for version in range(2):
            print(file=far.stdin, flush=True)
            for row in node.sample(4, min_version=version, timeout=60).unbind(0):
                model(input_ids=row["tokens"][None], labels=row["tokens"][None]).loss.backward()
            optimizer.step()
            stale, sent = gap(engine, model), hosts.bytes_sent("near")
            updater.push_weights()
            steps.append(
                {"stale": stale, "gap": gap(engine, model), "bytes": hosts.bytes_sent("near") - sent}
            )
    far.stdin.close()
    print(json.dumps({"steps": steps, "far_exit": far.wait(60)}))
