"""Every name, signature and route of vLLM that we use, in the installed build and the newest release's source.

The newest release cannot run on the CPU build's kernels, so its source is read, never imported.
"""

import ast
import functools
import importlib.util
import re
from pathlib import Path

import pytest
from helpers import ROOT

from torchrl_vllm.sync.fleet import TESTED_VLLM

NEWEST = re.search(r"NEWEST_VLLM := (\S+)", (ROOT / "Makefile").read_text())[1]
SOURCES = {
    "installed": Path(importlib.util.find_spec("vllm").origin).parent,
    "newest": ROOT / ".venv" / f"vllm-{NEWEST}" / "vllm",
}
OURS = [*(ROOT / "torchrl_vllm").rglob("*.py")]
RELOAD = "model_executor/model_loader/reload"
# In each file: definitions, with the parameters (for a class: fields and attributes) that we rely on.
USES = {
    f"{RELOAD}/layerwise.py": {
        "initialize_layerwise_reload": "model",
        "finalize_layerwise_processing": "model model_config",
        "_place_kernel_tensors": "layer info",
        "_get_original_loader": "tensor",
        "get_layerwise_info": "layer",
    },
    f"{RELOAD}/types.py": {"LayerReloadingInfo": "restore_metadata kernel_tensors reset"},
    f"{RELOAD}/sanitize.py": {"restore_layer_refs": "tensor layer"},
    "model_executor/model_loader/default_loader.py": {"get_all_weights": "model_config model"},
    "model_executor/models/utils.py": {"is_pp_missing_parameter": "name model", "get_rename_mapper": ""},
    "lora/lora_model.py": {
        "from_lora_tensors": "lora_model_id tensors peft_helper device dtype weights_mapper",
        "LoRAModel": "clone loras",
    },
    "lora/peft_helper.py": {"PEFTHelper": "r lora_alpha target_modules"},
    "lora/request.py": {"LoRARequest": "lora_name lora_int_id lora_path"},
    "lora/utils.py": {"parse_fine_tuned_lora_name": "name weights_mapper"},
    "lora/worker_manager.py": {
        "WorkerLoRAManager": "_load_adapter _adapter_manager lora_config remove_all_adapters"
    },
    "lora/model_manager.py": {"LoRAModelManager": "modules packed_modules"},
    "config/parallel.py": {
        "ParallelConfig": "data_parallel_index world_size tensor_parallel_size pipeline_parallel_size"
    },
    "v1/worker/worker_base.py": {"WorkerBase": "rank device vllm_config model_runner"},
    "v1/worker/gpu_worker.py": {"sleep": "level"},
    "v1/engine/llm_engine.py": {
        "LLMEngine": "renderer engine_core step reset_encoder_cache get_weight_version set_weight_version",
        "add_request": "request_id prompt params lora_request",
        "abort_request": "request_ids",
        "collective_rpc": "method args",
        "reset_prefix_cache": "reset_running_requests",
        "sleep": "level mode",
        "wake_up": "tags",
    },
    "renderers/base.py": {"render_cmpl": "prompts"},
    "outputs.py": {
        "WeightVersionSpan": "version start end",
        "CompletionOutput": "index text token_ids cumulative_logprob logprobs finish_reason weight_versions",
        "RequestOutput": "request_id prompt_token_ids prompt_logprobs outputs finished num_cached_tokens",
    },
    "entrypoints/scale_out/token_in_token_out/protocol.py": {
        "GenerateRequest": "token_ids sampling_params model output_mode"
    },
}
WORDS = [
    "weight_versions",
    "enable_scale_out",
    "VLLM_SERVER_DEV_MODE",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "load_inplace",
    "new_version",
    "config_format",
    "clear_cache",
]


@pytest.fixture(params=SOURCES)
def source(request):
    assert SOURCES[request.param].is_dir(), "`make test` fetches it"
    return SOURCES[request.param]


@functools.cache
def parse(path):
    return ast.parse(path.read_text())


def names_in(node):
    if isinstance(node, ast.FunctionDef):
        return {argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)}
    return {
        getattr(n, key, None)
        for n in ast.walk(node)
        for key in ("name", "asname", "id", "attr", "value")
        if isinstance(getattr(n, key, None), str)
    }


def test_the_supported_range_ends_at_the_newest_release():
    assert tuple(map(int, NEWEST.split(".")[:2])) == TESTED_VLLM[1]


def test_everything_that_we_import_exists(source):
    imports = [
        n
        for path in OURS
        for n in ast.walk(parse(path))
        if isinstance(n, ast.ImportFrom) and not n.level and n.module.split(".")[0] == "vllm"
    ]
    assert len(imports) > 15
    for statement in imports:
        base = source.joinpath(*statement.module.split(".")[1:])
        module = parse(base / "__init__.py" if base.is_dir() else base.with_suffix(".py"))
        assert {alias.name for alias in statement.names} <= names_in(module), statement.module


def test_signatures_and_fields(source):
    for file, definitions in USES.items():
        for name, needed in definitions.items():
            nodes = [
                n
                for n in ast.walk(parse(source / file))
                if isinstance(n, ast.FunctionDef | ast.ClassDef) and n.name == name
            ]
            assert any(set(needed.split()) <= names_in(node) for node in nodes), (file, name)


def test_routes_and_flags(source):
    server = "".join(path.read_text() for path in (source / "entrypoints").rglob("*.py"))
    clients = "".join(
        (ROOT / "torchrl_vllm" / name).read_text() for name in ("engines/http.py", "worker/rescue.py")
    )
    routes = set(re.findall(r'"(/[a-z_0-9/]+)[?"]', clients)) - {"/v1"}
    assert len(routes) > 12
    assert [word for word in [*(f'"{route}"' for route in routes), *WORDS] if word not in server] == []
