"""The bookkeeping that the newest vLLM does in its CPU extension, for kernels that are older than that.

``newest.py`` appends this file to the overlay's ``_cpu_ops.py``. A batch is a list of request slots, and
``starts`` has the offset of each one's tokens in it. Speculative decoding is not covered.
"""

import torch


def _by_token(slots, starts):
    """For each token of the batch: its request's slot, and its place among that request's new tokens."""
    starts = starts[: len(slots) + 1].long()
    counts = starts.diff()
    return slots.long().repeat_interleave(counts), torch.arange(starts[-1]) - starts[:-1].repeat_interleave(
        counts
    )


def gather_block_table_cpu(block_table, output, slots, num_blocks, padded_requests):
    output[: len(slots)] = block_table[slots.long()]
    output[len(slots) : padded_requests] = 0


def compute_slot_mapping_cpu(block_table, mapping, slots, starts, positions, block_size, enabled, padding):
    mapping.fill_(padding)
    if enabled:
        owner, _ = _by_token(slots, starts)
        places = positions[: len(owner)].long()
        mapping[: len(owner)] = block_table[owner, places // block_size] * block_size + places % block_size


def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, starts, all_tokens, prompt_lengths, computed):
    owner, offset = _by_token(slots, starts)
    reading = computed[owner] < prompt_lengths[owner]
    input_ids[: len(owner)][reading] = all_tokens[owner, computed[owner] + offset][reading].to(
        input_ids.dtype
    )


def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, all_tokens):
    owner, offset = _by_token(slots, starts)
    following = (computed[owner] + offset + 1).clamp(max=all_tokens.shape[1] - 1)
    return torch.nn.functional.pad(all_tokens[owner, following].long(), (0, count - len(owner)))


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    owner, offset = _by_token(slots, starts)
    positions[: len(owner)] = computed[owner] + offset
    lengths.zero_()
    lengths[: len(slots)] = computed[slots.long()] + starts[: len(slots) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(
    input_ids, slots, last_sampled, starts, lengths, prompt_lengths, drafts, logit_starts, logits, new_tokens
):
    if (logits, new_tokens) != (len(slots), 1):
        raise NotImplementedError("The overlay has no speculative decoding.")
    slots, ends = slots.long(), starts[1 : len(slots) + 1].long() - 1
    decoding = lengths[: len(slots)] > prompt_lengths[slots]
    input_ids[ends[decoding]] = last_sampled.view(-1)[slots[decoding]].to(input_ids.dtype)
    return ends


def post_update_cpu(
    slots, computed, last_sampled, counts, sampled, accepted, rejected, starts, all_tokens, lengths
):
    present, slots = slots >= 0, slots.long()
    advanced = -rejected if starts is None else starts[: len(slots) + 1].diff() - rejected
    computed[slots[present]] += advanced[present].to(computed.dtype)
    emitted = present & (accepted > 0)
    owner, token = slots[emitted], sampled[emitted, 0]
    last_sampled.view(-1)[owner] = token.to(last_sampled.dtype)
    all_tokens[owner, lengths[owner].long()] = token.to(all_tokens.dtype)
    lengths[owner] += 1
    if counts is not None:
        counts[owner, token.long()] += 1


def gumbel_sample_cpu(
    logits, slots, temperatures, seeds, positions, apply_temperature, is_drafting, use_fp64
):
    tokens = logits.argmax(-1)
    for row in temperatures[slots.long()].nonzero().view(-1).tolist():
        slot = int(slots[row])
        generator = torch.Generator().manual_seed(
            (int(seeds[slot]) * 1_000_003 + int(positions[row])) % 2**63
        )
        scaled = logits[row].float() / (temperatures[slot] if apply_temperature else 1)
        tokens[row] = torch.multinomial(scaled.softmax(-1), 1, generator=generator)
    return tokens


def apply_logit_bias_cpu(
    logits, slots, positions, n_allowed, allowed, n_biased, biased, bias, shortest, n_stops, lenient, stops, _
):
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=False):
        if n_allowed[slot]:
            banned = torch.ones_like(row, dtype=torch.bool)
            banned[allowed[slot, : n_allowed[slot]]] = False
            row[banned] = -torch.inf
        row[biased[slot, : n_biased[slot]]] += bias[slot, : n_biased[slot]]
        if position + 1 < shortest[slot]:
            going_on = row.index_fill(0, stops[slot, : n_stops[slot]].long(), -torch.inf)
            if going_on.isfinite().any() or not lenient[slot]:  # A grammar may leave nothing but to stop.
                row.copy_(going_on)


def cpu_topk_topp_exact(logits, k, p):
    ranked, order = logits.sort(descending=True)
    if k is not None:
        ranked.masked_fill_(ranked < ranked.gather(1, k.long()[:, None] - 1), -torch.inf)
    if p is not None:
        probabilities = ranked.softmax(-1)
        ranked.masked_fill_(probabilities.cumsum(-1) - probabilities >= p[:, None], -torch.inf)
    logits.scatter_(1, order, ranked)
