import contextlib

import pytest
from torch.distributed import rpc

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode


@pytest.fixture(scope="module")
def rpc_group(tmp_path_factory):
    """A group of one, whose calls to itself take the same road as any other."""
    options = rpc.TensorPipeRpcBackendOptions(init_method=(tmp_path_factory.mktemp("rpc") / "store").as_uri())
    rpc.init_rpc("node", rank=0, world_size=1, rpc_backend_options=options)
    yield
    rpc.shutdown()


@pytest.fixture(params=["node", "socket, files", "socket", "rpc, files", "rpc"])
def connect(request):
    """Makes a node, and returns it or a client, which may map its files."""
    over_rpc = request.param.startswith("rpc")
    if over_rpc:
        request.getfixturevalue("rpc_group")
    with contextlib.ExitStack() as stack:

        def connect(capacity, batch_size=None, **options):
            if over_rpc:
                stack.close()  # A worker serves one node at a time.
            node = stack.enter_context(ReplayBufferNode(capacity, batch_size=batch_size, **options))
            if request.param == "node":
                return node
            address = node.serve_rpc() if over_rpc else node.serve()
            return stack.enter_context(
                RemoteReplayBuffer(address, batch_size, direct="files" in request.param)
            )

        yield connect
