"""A user's own TP=2 ``vllm.LLM`` with only the worker extension, remote-controlled by a test."""

import contextlib

from helpers import SMALL

from torchrl_vllm.net import rpc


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

    methods = {
        "score": score,
        "rpc": lambda name, args, kwargs: llm.collective_rpc(name, args=tuple(args), kwargs=kwargs),
    }
    with contextlib.closing(rpc.serve(methods)) as listener:
        yield str(listener.address)
