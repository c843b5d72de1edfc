"""Runs inside a worker, as its extension: plants faults, and notes the order of vLLM's calls."""

import contextlib
import hashlib
import importlib.util
from unittest import mock

import torch


class Spies:
    def sabotage(self, how, rank=0):
        """Until the next call. A dry run never notices: it has only meta tensors."""
        vars(self).setdefault("undo", contextlib.ExitStack()).close()
        if how == "nothing" or self.rank != rank:
            return
        model = self.model_runner.get_model()
        load, layer = model.load_weights, model.model.layers[0].mlp.down_proj

        def dropping(weights):
            return load((name, t) for name, t in weights if t.is_meta or not name.endswith(how))

        def raising(*_):
            raise RuntimeError("an injected fault")

        def forgetting(layer, process=layer.quant_method.process_weights_after_loading):
            packed = layer.cpu_linear
            process(layer)
            layer.cpu_linear = packed

        if how in ("repack", "raise"):
            replacement = raising if how == "raise" else forgetting
            patch = mock.patch.object(layer.quant_method, "process_weights_after_loading", replacement)
        else:
            patch = mock.patch.object(model, "load_weights", dropping)
        self.undo.enter_context(patch)

    def load_by_other_means(self, how):
        """Change a layer of the first block, as a user's own extension might."""
        block = self.model_runner.get_model().model.layers[0]
        if how == "one value":
            block.input_layernorm.weight.data[3] += 2**-6
        else:
            layer = getattr(block.mlp.down_proj, "base_layer", block.mlp.down_proj)
            layer.weight.data = (
                torch.randn(layer.output_size, layer.input_size, dtype=layer.params_dtype) / 50
            )
            layer.quant_method.process_weights_after_loading(layer)

    def misreport_sampled_tokens(self):
        """Until the next ``sabotage``."""
        sampler = self.model_runner.sampler
        forward = sampler.forward

        def sharpened(logits, *arguments, **options):
            return forward(logits * 9, *arguments, **options)

        vars(self).setdefault("undo", contextlib.ExitStack()).enter_context(
            mock.patch.object(sampler, "forward", sharpened)
        )

    def all_reduce_when_quantizing(self):
        """As the GPU's quantizers do. The CPU's need no collective."""
        from vllm.distributed import get_tp_group

        for block in self.model_runner.get_model().model.layers:
            method = block.mlp.gate_up_proj.quant_method

            def process(layer, process=method.process_weights_after_loading):
                torch.distributed.all_reduce(torch.ones(3), group=get_tp_group().cpu_group)
                process(layer)

            method.process_weights_after_loading = process

    def watch(self):
        self.calls = calls = []
        model = self.model_runner.get_model()

        def noting(owner, name, describe):
            real = getattr(owner, name, lambda: None)
            setattr(owner, name, lambda *a, **k: calls.append(describe(*a, **k)) or real(*a, **k))

        noting(self, "wake_up", lambda tags=None: f"wake {' '.join(tags or ['all'])}")
        noting(model, "process_weights_after_loading", lambda: "model's hook")
        noting(model, "load_weights", lambda weights: "load")
        if importlib.util.find_spec("vllm.model_executor.model_loader.reload.lifecycle"):
            from vllm.model_executor.model_loader.reload import weight_update_active
            from vllm.v1.worker import extensible_kv_cache

            lend = extensible_kv_cache.kv_cache_lent_for_weight_update

            @contextlib.contextmanager
            def lending(*arguments, **options):
                calls.append(f"lend, reclaimable={options['reclaimable']}")
                with lend(*arguments, **options):
                    yield
                calls.append("return")

            extensible_kv_cache.kv_cache_lent_for_weight_update = lending
            noting(model, "load_weights", lambda weights: f"updating={weight_update_active()}")
            noting(model.model.layers[0], "process_weights_after_loading", lambda: "parent's hook")
            noting(self.model_runner, "on_target_weights_replaced", lambda: "draft")

    def seen(self):
        calls, self.calls[:] = list(self.calls), []
        return calls

    def weights(self):
        """Of the model and of a draft, bit for bit."""
        models = {"": self.model_runner.get_model(), "draft.": self.model_runner.get_draft_model()}
        return {
            prefix + name: hashlib.sha1(tensor.contiguous().view(-1).view(torch.uint8).numpy()).hexdigest()
            for prefix, model in models.items()
            for name, tensor in (model.state_dict() if model else {}).items()
        }

    def set_eplb(self, enabled):
        self.vllm_config.parallel_config.enable_eplb = enabled
