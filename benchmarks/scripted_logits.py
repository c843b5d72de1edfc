"""The logits processor behind ``scripted.saying``. It only raises a logit, so a grammar still has the last word."""

import importlib.util


def script_of(params):
    return (params.extra_args or {}).get("script")


def reply_to(prompt, script):
    text = "".join(map(chr, prompt))
    return [reply for cue, reply in script if "".join(map(chr, cue)) in text][-1]


def raise_next(logits, reply, generated):
    if generated < len(reply):
        logits[reply[generated]] += 1000
    return logits


# The newest vLLM has dropped the interface of the runner that 0.32 uses on a CPU.
if importlib.util.find_spec("vllm.v1.sample.logits_processor"):
    from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

    class Script(AdapterLogitsProcessor):
        def is_argmax_invariant(self):
            return False

        def new_req_logits_processor(self, params):
            script, chosen = script_of(params), []

            def process(prompt, generated, logits):
                if not chosen:
                    chosen.extend(reply_to(prompt, script))
                return raise_next(logits, chosen, len(generated))

            return process if script else None

else:
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

    class Script(LogitsProcessor):
        def __init__(self, vllm_config, req_states):
            self.states, self.scripts, self.chosen = req_states, {}, {}

        def add_request(self, req_idx, sampling_params):
            self.scripts[req_idx], self.chosen[req_idx] = script_of(sampling_params), None
            return bool(self.scripts[req_idx])

        def apply(self, logits, ctx):
            # A GPU's runner wraps its tensors.
            tokens, lengths = (
                getattr(each, "gpu", each) for each in (self.states.all_token_ids, self.states.prompt_len)
            )
            slots, positions = ctx.expanded_idx_mapping.tolist(), ctx.pos.tolist()
            for row, slot, position in zip(logits, slots, positions, strict=True):
                if (script := self.scripts.get(slot)) and position + 1 >= (length := int(lengths[slot])):
                    self.chosen[slot] = self.chosen[slot] or reply_to(tokens[slot, :length].tolist(), script)
                    raise_next(row, self.chosen[slot], position + 1 - length)
            return logits
