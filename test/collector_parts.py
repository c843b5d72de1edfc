"""An environment and policies that worker processes can import."""

import os
import tempfile

import torch
from helpers import SMALL, VOCAB, logprobs
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

PROMPT, RESPONSE = 5, 3


class TokenEnv(EnvBase):
    """Fixed shapes, because TorchRL's general collectors preallocate their batches."""

    def __init__(self):
        super().__init__(batch_size=())
        self.observation_spec = Composite(prompt=Categorical(VOCAB, (PROMPT,)))
        self.action_spec = Categorical(VOCAB, (RESPONSE,))
        self.reward_spec = Unbounded((1,))

    def _reset(self, tensordict):
        return TensorDict(prompt=torch.randint(3, VOCAB, (PROMPT,)))

    def _step(self, tensordict):
        return self._reset(None).update({"reward": torch.zeros(1), "done": torch.tensor([False])})

    def _set_seed(self, seed):
        pass


class Act(TensorDictModuleBase):
    """Puts a vLLMPolicy's, or a vLLMWrapper's, output where the environment wants it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.in_keys, self.out_keys = ["prompt"], ["action", "scores", "weight_version"]

    def forward(self, td):
        out = self.inner(TensorDict({("tokens", "prompt"): td["prompt"]}))
        version = out.get("weight_version", torch.tensor(-1))
        return td.update(
            {
                "action": out["tokens", "response"],
                "scores": out["log_probs", "response"],
                "weight_version": version,
            }
        )


class Direct(Act):
    """A user's own policy on engine handles. Its workers start faster, because they need not import vLLM."""

    def forward(self, td):
        [sample] = self.inner[0].generate([td["prompt"]], max_tokens=RESPONSE, ignore_eos=True)
        values = sample.token_ids, sample.logprobs, sample.version
        return td.update(dict(zip(self.out_keys, map(torch.tensor, values), strict=True)))


def policy_for(api, engines):
    return policy_on(engines) if api == "weight_updater" else Direct(list(engines))


def policy_on(engines):
    from torchrl_vllm import vLLMPolicy

    return Act(
        vLLMPolicy(
            engines, input_mode="tokens", generate_kwargs={"max_new_tokens": RESPONSE, "ignore_eos": True}
        )
    )


def policy_with_own_llm(path, size, scratch):
    """What a user's policy_factory does.

    TP=1 goes under TorchRL's own wrapper, with vLLM's default of a process for the engine's core. TP=2 goes
    under our policy, with the core in this process.
    """
    from torchrl_vllm.engines.local import engine_defaults

    os.environ.update(engine_defaults(path, 2)[1], VLLM_ENABLE_V1_MULTIPROCESSING=str(int(size == 1)))
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    from torchrl.modules.llm import vLLMWrapper
    from vllm import LLM

    llm = LLM(
        path,
        tensor_parallel_size=size,
        dtype="float32",
        enforce_eager=True,
        gpu_memory_utilization=0.1,
        **SMALL,
    )
    if size > 1:
        return policy_on(llm)
    options = {"max_new_tokens": RESPONSE, "vllm_ignore_eos": True}
    return Act(vLLMWrapper(llm, input_mode="tokens", generate_kwargs=options))


def batch_gap(batch, model):
    rows = batch.reshape(-1).unbind(0)
    expected = [
        logprobs(model, torch.cat([row["prompt"], row["action"]]).tolist())[-RESPONSE:] for row in rows
    ]
    return max(float((row["scores"] - value).abs().max()) for row, value in zip(rows, expected, strict=True))


def chat_env(queries=("a", "bcd"), **options):
    from helpers import tokenizer
    from torchrl.envs.llm import ChatEnv

    loader = torch.utils.data.DataLoader(
        [{"query": query} for query in queries] * 50, batch_size=len(queries)
    )
    return ChatEnv.from_dataloader(
        loader, tokenizer=tokenizer(), batch_size=(len(queries),), group_repeats=True, **options
    )
