"""Is a sync right for every causal architecture that both transformers and vLLM know?

For each, a tiny random model starts a real engine. Every tensor is then changed alone and pushed, and the
engine's log-probabilities are compared with the trainer's. A family ends as one of:

  right     every push was within the tolerance
  refused   a push raised an error of ours, which names the cause
  WRONG     a push succeeded, and the engine is off
  unable    transformers or vLLM cannot run the tiny model here, before any sync

A second engine, started from the trainer's last weights, must agree too. Where vLLM and transformers compute
differently even without a sync, that is the only oracle. Last, a hundredth of all values is changed twice, and what
the engine then holds must equal a whole load bit for bit. ``patched`` is the share of its values in patched layers.

usage: families.py [--results FILE] [--jobs N] [--table] [--gpu-layout] [MODEL_TYPE ...]
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

os.environ.update(OMP_NUM_THREADS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", HF_HUB_OFFLINE="1")

import gpu_layout
import torch
from tiny_configs import tiny_config

from torchrl_vllm import SyncError, WeightsError
from torchrl_vllm.engines.local import engine_defaults
from torchrl_vllm.protocol.workers import FindForeignWeights
from torchrl_vllm.worker.patch import Patch

sys.path.append(str(Path(__file__).parent.parent / "test"))
from helpers import VOCAB, tokenizer

os.environ.update(engine_defaults("", ranks=os.cpu_count())[1])

PROBES = torch.randint(3, VOCAB, (4, 24), generator=torch.Generator().manual_seed(0))
TOLERANCE = 1e-3
SECONDS = 400


def model_types():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as known
    from vllm.model_executor.models import registry

    served = {*registry._TEXT_GENERATION_MODELS, *registry._MULTIMODAL_MODELS}
    served |= set(registry._TRANSFORMERS_SUPPORTED_MODELS)
    return sorted(kind for kind, architecture in known.items() if architecture in served)


@torch.no_grad()
def expected(model):
    logits = model(input_ids=PROBES, use_cache=False).logits[:, :-1].float()
    return logits.log_softmax(-1).gather(-1, PROBES[:, 1:, None])[..., 0]


def scores(engine):
    return torch.tensor(engine.score(PROBES.tolist()))


def fingerprint(engine):
    """Decoding too, which in some attention layers has derived weights of its own."""
    decoded = engine.generate(PROBES.tolist(), max_tokens=3, temperature=0, ignore_eos=True)
    return torch.cat([scores(engine), torch.tensor([sample.logprobs for sample in decoded])], 1).tolist()


def distance(a, b):
    """The mean: in an MoE, rounding can flip one token's experts, which says nothing about the weights."""
    return float((a - b).abs().nan_to_num(torch.inf).mean())


def start(folder, dtype):
    from vllm import LLM

    from torchrl_vllm.engines.attached import as_engine

    if gpu_layout.VARIABLE in os.environ:
        gpu_layout.install()
    options = {"kv_cache_memory_bytes": 64 << 20} if not torch.cuda.is_available() else {}
    options |= {"max_model_len": 128, "max_num_seqs": 4, "enable_prefix_caching": False}
    llm = LLM(folder, dtype=dtype, enforce_eager=True, **options)
    return llm, as_engine(llm)


@torch.no_grad()
def shake(tensor, strength):
    spread = float(tensor.float().std()) if tensor.numel() > 1 else 0.0
    tensor.add_(torch.randn_like(tensor), alpha=strength * (spread or 0.2))


@torch.no_grad()
def shake_few(model):
    for tensor in changeable(model).values():
        tensor.mul_(torch.where(torch.rand(tensor.shape) < 0.01, 1.25, 1))
    return model


def foreign_weights(updater):
    return any(updater._fleet.sessions[0].take_turn(FindForeignWeights()))


def contents(llm):
    def read(model):
        tensors = (*model.named_parameters(), *model.named_buffers())
        return {name: t.detach().contiguous().view(-1).view(torch.uint8).clone() for name, t in tensors}

    return llm.apply_model(read)[0]


def changeable(model):
    tensors = {id(tensor): (name, tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    return dict(pair for pair in tensors.values() if pair[1].is_floating_point() and pair[1].numel())


def first_engine(kind, folder, dtype):
    """The outcome so far, with the checkpoints and scores that fresh engines must confirm."""
    from transformers import AutoModelForCausalLM

    from torchrl_vllm import vLLMRemoteWeightUpdater

    with unable("transformers"):
        torch.manual_seed(0)
        model = (
            AutoModelForCausalLM.from_config(tiny_config(kind), attn_implementation="eager").float().eval()
        )
        for tensor in changeable(model).values():
            shake(tensor, 0.5)
        start_from = save(model, folder, "start")
        before = expected(model)
    with unable("vLLM"):
        llm, engine = start(start_from, dtype)
        agrees = distance(scores(engine), before) < TOLERANCE
        fingerprint(engine)
    for module in model.modules():  # vLLM's transformers back end has changed the trainer's classes too.
        module.do_not_compile = True
    worst, visible, claims = 0.0, 0, {}
    with vLLMRemoteWeightUpdater(engine, model) as updater:
        for name, tensor in {"nothing": torch.ones(1), **changeable(model)}.items():
            shake(tensor, 0.7)
            try:
                updater.push_weights()
            except (WeightsError, SyncError) as error:
                return {"outcome": "refused", "why": " ".join(str(error).split())}
            if agrees:
                after = expected(model)
                visible += distance(after, before) > 2 * TOLERANCE
                worst, before = max(worst, distance(scores(engine), after)), after
                if not (agrees := worst < TOLERANCE):
                    claims[save(model, folder, name)] = fingerprint(engine)
        claims[save(model, folder, "every tensor")] = fingerprint(engine)
        with mock.patch.object(Patch, "apply", autospec=True, side_effect=Patch.apply) as applied:
            for _ in range(2):
                updater.push_weights(shake_few(model))
            assert not foreign_weights(updater), "its imprint is not what the patch foresaw"
    held, scored = contents(llm), fingerprint(engine)
    with vLLMRemoteWeightUpdater(engine, model, delta=False) as updater:
        updater.push_weights()
    if differ := [name for name, value in contents(llm).items() if not value.equal(held[name])]:
        return {"outcome": "WRONG", "why": f"a patch left {differ[0]} unlike a load"}
    if distance(torch.tensor(scored), torch.tensor(fingerprint(engine))) > 1e-6:
        return {"outcome": "WRONG", "why": "a patch gave other log-probabilities than a load"}
    patched = applied.call_args.args[0].parameters.values() if applied.called else ()
    share = sum(each.parameter.numel() for each in patched) / sum(
        map(torch.numel, changeable(model).values())
    )
    found = {"outcome": "right", "tensors": len(changeable(model)), "dtype": dtype, "claims": claims}
    found["patched"] = round(min(1, share), 2)
    return found | (
        {"oracle": "transformers", "visible": visible, "gap": worst}
        if agrees
        else {"oracle": "a fresh engine"}
    )


def save(model, folder, name):
    model.save_pretrained(path := f"{folder}/{name}")
    tokenizer().save_pretrained(path)
    return path


def second_engine(folder, dtype):
    return {"scores": fingerprint(start(folder, dtype)[1])}


class Unable(Exception):
    pass


@contextlib.contextmanager
def unable(who):
    try:
        yield
    except Exception as error:
        raise Unable(f"{who}: {type(error).__name__}: {' '.join(str(error).split())[:200]}") from error


def in_child(function, arguments, log, pipe):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        pipe.send(function(*arguments))
    except Exception as error:
        traceback.print_exc()
        outcome = "unable" if isinstance(error, Unable) else "WRONG"
        pipe.send({"outcome": outcome, "why": str(error)[:300]})
    os._exit(0)


def isolated(context, log, function, *arguments):
    """A process holds only one engine, and some kernels end it."""
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=in_child, args=(function, arguments, log, sender))
    process.start()
    sender.close()
    try:
        if receiver.poll(SECONDS):
            return receiver.recv()
        return {"outcome": "unable", "why": f"vLLM: no result in {SECONDS} s"}
    except EOFError:
        process.join(10)
        return {"outcome": "unable", "why": f"vLLM: the process ended with code {process.exitcode}"}
    finally:
        process.kill()
        process.join()


def judge(context, kind, logs):
    log = Path(logs) / f"{kind}.log"
    with tempfile.TemporaryDirectory() as folder:
        for dtype in ("float32", "bfloat16"):  # Some kernels have no float32.
            found = isolated(context, log, first_engine, kind, folder, dtype)
            if found["outcome"] != "unable" or found["why"].startswith("transformers"):
                break
        for path, synced in found.pop("claims", {}).items():
            fresh = isolated(context, log, second_engine, path, dtype)
            if "scores" not in fresh or not torch.tensor(fresh["scores"]).isfinite().all():
                return {"outcome": "unable", "why": "vLLM: a fresh engine gives no finite log-probabilities"}
            if (gap := distance(torch.tensor(synced), torch.tensor(fresh["scores"]))) > 1e-5:
                return {
                    "outcome": "WRONG",
                    "why": f"{gap:.2g} nats off a fresh engine after {Path(path).name}",
                }
    return found


def table(results):
    groups = collections.defaultdict(list)
    for kind, found in sorted(results.items()):
        how = f"against {found['oracle']}" if "oracle" in found else ""
        if found["outcome"] == "unable":
            how = f"to run in {found['why'].partition(':')[0]}"
        groups[f"{found['outcome']} {how}"].append(f"`{kind}`")
    rows = (f"| {outcome} | {len(kinds)} | {', '.join(kinds)} |" for outcome, kinds in sorted(groups.items()))
    return "\n".join(["| Outcome | Families | Model types |", "|---|---|---|", *rows])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--results", type=Path, help="a JSON file to add to; logs go beside it")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--table", action="store_true", help="only print the table of --results")
    parser.add_argument("--gpu-layout", action="store_true", help="keep a CPU's weights as a GPU does")
    options = parser.parse_args()
    if options.gpu_layout:
        os.environ[gpu_layout.VARIABLE] = "1"
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    context = multiprocessing.get_context("forkserver")  # The imports are most of an engine's start.
    context.set_forkserver_preload(["families", "families_preload"])
    kinds = [] if options.table else options.kinds or [kind for kind in model_types() if kind not in results]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        logs = options.results.parent if options.results else scratch
        for kind, found in zip(kinds, pool.map(lambda kind: judge(context, kind, logs), kinds), strict=True):
            results[kind] = found
            print(kind, json.dumps(found), flush=True)
            if options.results:
                options.results.write_text(json.dumps(results))
    print(table(results))
    return any(found["outcome"] == "WRONG" for found in results.values())


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # For the fork server.
    sys.exit(main())
