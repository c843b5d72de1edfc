import contextlib

import pytest

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode


@pytest.fixture(params=["node", "files", "socket"])
def connect(request):
    """Makes a node, and returns it, a client that maps its files, or a client that does not."""
    with contextlib.ExitStack() as stack:

        def connect(capacity, batch_size=None, **options):
            node = stack.enter_context(ReplayBufferNode(capacity, batch_size=batch_size, **options))
            if request.param == "node":
                return node
            return stack.enter_context(
                RemoteReplayBuffer(node.serve(), batch_size, direct=request.param == "files")
            )

        yield connect
