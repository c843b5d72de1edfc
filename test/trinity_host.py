"""A user's own TP=2 ``vllm.LLM`` with only the worker extension, remote-controlled by a test."""

import contextlib

from helpers import SMALL

from torchrl_vllm.net import rpc
from torchrl_vllm.net.messages import Request


class Score(Request[list[list[float]]]):
    token_ids: list[list[int]]


class CollectiveRPC(Request[list]):
    name: str
    args: tuple
    kwargs: dict


@contextlib.contextmanager
def run(path):
    from vllm import LLM, SamplingParams

    extension = "torchrl_vllm.worker.WorkerExtension"
    llm = LLM(
        path,
        tensor_parallel_size=2,
        dtype="float32",
        enforce_eager=True,
        worker_extension_cls=extension,
        **SMALL,
    )

    def score(token_ids):
        outputs = llm.generate(
            [{"prompt_token_ids": ids} for ids in token_ids], SamplingParams(max_tokens=1, prompt_logprobs=0)
        )
        return [
            [top[t].logprob for t, top in zip(o.prompt_token_ids, o.prompt_logprobs, strict=True) if top]
            for o in outputs
        ]

    handlers = {
        Score: lambda request, _: score(request.token_ids),
        CollectiveRPC: lambda call, _: llm.collective_rpc(call.name, args=call.args, kwargs=call.kwargs),
    }
    with contextlib.closing(rpc.serve(handlers)) as listener:
        yield str(listener.address)
