"""Trinity's protocol, with the trainer as rank 0 and with the first worker as rank 0."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from helpers import gap, perturb
from trinity_host import CollectiveRPC, Score

from torchrl_vllm import ParameterServer
from torchrl_vllm.engines.local import engine_defaults
from torchrl_vllm.net.process import Child
from torchrl_vllm.net.rpc import Client

pytestmark = pytest.mark.slow


class Host:
    def __init__(self, address):
        self.client, self.pool = Client(address), ThreadPoolExecutor(1)

    def score(self, token_ids):
        return self.client.ask(Score(token_ids), 120)

    def rpc(self, name, *args, **kwargs):
        return self.pool.submit(self.client.ask, CollectiveRPC(name, args, kwargs), 120)


@pytest.fixture(scope="module")
def host(tied, ray_cluster):
    import ray

    env = {**engine_defaults(tied, 2)[1], "VLLM_PLUGINS": "", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    child = Child(
        "trinity_host:run", {"path": tied}, {**env, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    )
    host = Host(child.ready(400))
    yield host
    host.pool.shutdown()
    child.close()


def test_the_trainer_is_rank_0(host, model, port):
    c10d = dist.distributed_c10d
    meta = [(name, "torch.bfloat16", tensor.shape) for name, tensor in model.state_dict().items()]
    joining = host.rpc("init_process_group", "127.0.0.1", port, 1, 3, "sync", "gloo", 60, meta)
    # A sender joins by torch's TCP rendezvous, under a store prefixed with the group's name.
    store, _, _ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, 3, timeout=timedelta(seconds=60)))
    group, _ = c10d._new_process_group_helper(
        3, 0, [], "gloo", dist.PrefixStore("sync", store), "sync", timeout=timedelta(seconds=60)
    )
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(3)}
    dist.barrier(group)
    joining.result()
    for _ in range(2):
        perturb(model).bfloat16().float()
        updating = host.rpc("update_weight")
        for tensor in model.state_dict().values():
            dist.broadcast(tensor.to(torch.bfloat16), 0, group)
        dist.barrier(group)
        updating.result()
        assert gap(host, model) < 1e-4
    dist.destroy_process_group(group)


def test_the_first_worker_is_rank_0_and_reads_from_the_parameter_server(host, model, port):
    with ParameterServer(namespace="trinity") as server:
        options = {"backend": "gloo", "timeout": 60, "explorer_name": "explorer", "namespace": "trinity"}
        host.rpc("init_process_group", "127.0.0.1", port, 0, 2, "own", **options).result()
        for _ in range(2):
            server.publish(perturb(model))
            host.rpc("update_weight").result()
            assert gap(host, model) < 1e-4
