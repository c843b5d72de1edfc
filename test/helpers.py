"""Tiny random models, and the oracle: an engine's log-probabilities against transformers."""

import contextlib
import functools
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import torch

from torchrl_vllm.net.channel import reserved_port

ROOT = Path(__file__).parent.parent
# The newest vLLM, under `make test-newest`.
OVERLAY = [path for path in sys.path if Path(path) == ROOT / ".venv" / "newest"]
INHERITED_PATH = [
    os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path
]
VOCAB = 300
PROBES = [[5, 9, 200, 17, 33, 4, 8, 150, 290, 12, 64, 7], [250, 6, 77, 31, 19]]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
LLAMA_8B = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
SMALL = {"kv_cache_memory_bytes": 16 << 20, "max_model_len": 256, "max_num_seqs": 32}


@functools.cache
def tokenizer():
    """One token for each byte. As in many chat models, the pad token is also the one that ends a turn."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"t{i}" for i in range(VOCAB - len(pieces))]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def save_tiny(path, model_type="llama", **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **{**SIZES, **changes})
    ).save_pretrained(path)
    tokenizer().save_pretrained(path)
    return str(path)


def load(path, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path, **{"dtype": torch.float32, **options})


@torch.no_grad()
def perturb(model, scale=0.02):
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=scale)
    return model


@torch.no_grad()
def perturb_few(model, share=0.01):
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * (torch.rand_like(parameter) < share), alpha=0.2)
    return model


@torch.no_grad()
def logprobs(model, tokens, temperature=1):
    ids = torch.tensor([tokens], device=next(model.parameters()).device)
    logits = model(input_ids=ids).logits[0, :-1].float() / temperature
    return logits.log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0].cpu()


def gap(engine, model):
    """The largest difference in log-probability between an engine and a transformers model."""
    scores = engine.score(PROBES)
    return max(
        float((torch.tensor(s) - logprobs(model, p)).abs().max()) for s, p in zip(scores, PROBES, strict=True)
    )


def completion_gap(completion, model):
    expected = logprobs(model, completion.prompt_token_ids + completion.token_ids)
    return float((expected[-len(completion.token_ids) :] - torch.tensor(completion.logprobs)).abs().max())


@contextlib.contextmanager
def own_llm(path, size=1, **options):
    """A user's LLM, with its core in a process of its own and ``spies`` in its workers; and its handle."""
    from torchrl_vllm.engines.attached import as_engine
    from torchrl_vllm.engines.local import engine_defaults

    defaults, env = engine_defaults(path, 2)
    with mock.patch.dict(os.environ, env), tidying_after_vllm() as (_, note_files):
        from vllm import LLM

        options = {**defaults, **SMALL, "worker_extension_cls": "spies.Spies", **options}
        llm = LLM(path, tensor_parallel_size=size, **options)
        note_files()
        try:
            with as_engine(llm) as engine:
                yield llm, engine
        finally:
            llm.llm_engine.engine_core.shutdown()


def shared_files(pid):
    """What a process and its descendants have mapped from /dev/shm."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    found = set()
    for process in family:
        with contextlib.suppress(psutil.Error):
            found |= {m.path for m in process.memory_maps() if m.path.startswith("/dev/shm/")}
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def killed_at_step(number, function, *arguments, **options):
    """Run it in a fork that dies at its ``number``-th change to a folder. False if it ended before that."""
    if not (pid := os.fork()):
        steps = itertools.count()
        for name in ("replace", "rename", "fsync", "rmdir"):
            real = getattr(os, name)
            setattr(os, name, lambda *a, f=real: os._exit(1) if next(steps) == number else f(*a))
        try:
            function(*arguments, **options)
        finally:
            os._exit(0)
    return bool(os.waitpid(pid, 0)[1])


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def tidying_after_vllm():
    """For engines that we did not start, and that get killed. Yields a TMPDIR, and a call to make once they run."""
    before, found = shared_files(os.getpid()), set()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            yield folder, lambda: found.update(shared_files(os.getpid()) - before)
        finally:
            for name in found:
                Path(name).unlink(missing_ok=True)


def run_python(*arguments, timeout=500, env=None, check=True, prefix=(), **options):
    """Run a script with the test helpers importable, and return the finished process."""
    path = os.pathsep.join([str(ROOT / "test"), str(ROOT / "benchmarks"), *INHERITED_PATH])
    done = subprocess.run(
        [*prefix, sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout[-4000:] + done.stderr[-6000:]
    return done


def torchrun(*arguments, ranks=2, **options):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    with reserved_port() as port:
        return run_python(*launcher, f"--master-port={port}", *arguments, **options)


def token_gap(completion, models):
    """As completion_gap, with each token held to the model of its own version."""
    tokens, count = completion.prompt_token_ids + completion.token_ids, len(completion.token_ids)
    expected = {v: logprobs(models[v], tokens)[-count:] for v in set(completion.token_versions)}
    steps = enumerate(zip(completion.token_versions, completion.logprobs, strict=True))
    return max(abs(float(expected[version][step]) - value) for step, (version, value) in steps)


@torch.no_grad()
def from_kept_cache(tokens, readers):
    """The log-probability of each token after the first. ``readers`` has the model that reads the one before it."""
    from transformers import DynamicCache

    cache, found, start = DynamicCache(), [], 0
    for model, run in itertools.groupby(readers):
        stop = start + len(list(run))
        logits = model(
            input_ids=torch.tensor([tokens[start:stop]]), past_key_values=cache, use_cache=True
        ).logits
        found.append(
            logits[0].log_softmax(-1).gather(-1, torch.tensor(tokens[start + 1 : stop + 1])[:, None])[:, 0]
        )
        start = stop
    return torch.cat(found)


def kept_gap(completion, models, block=128):
    """As token_gap, where a token may come from the cache of those before it, since any sync that emptied that.

    If the request waited through a sync, its first block may be as old as it says.
    """
    tokens, count = completion.prompt_token_ids + completion.token_ids, len(completion.token_ids)
    own, gaps = [completion.version] * (len(tokens) - count - 1) + completion.token_versions, []
    older = [
        v
        for v in models
        if 0 < completion.version - v <= completion.context_age and len(tokens) - count > block
    ]
    for versions in (own, *([v] * block + own[block:] for v in older)):
        for emptied in set(versions):
            expected = from_kept_cache(tokens, [models[max(v, emptied)] for v in versions])[-count:]
            off = (expected - torch.tensor(completion.logprobs)).abs()
            gaps.append(off.where(torch.tensor(completion.token_versions) >= emptied, torch.inf))
    return float(torch.stack(gaps).amin(0).max())


def row_gap(row, models, temperature=1):
    """The same for an episode's row."""
    tokens, versions = row["tokens", "full"].tolist(), row["token_versions"][1:]
    assert row["masks", "all_assistant_mask"].equal(row["token_versions"] >= 0)
    return max(
        float(
            (logprobs(models[v], tokens, temperature) - row["log_probs", "full"][1:])[versions == v]
            .abs()
            .max()
        )
        for v in set(versions.tolist()) - {-1}
    )


def saying(text):
    """Sampling options under which any model says just this."""
    return {"structured_outputs": {"choice": [text]}}


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
