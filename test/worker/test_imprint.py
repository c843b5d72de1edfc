"""The sum by which a worker on a GPU notices that its parameters have changed."""

import torch

from torchrl_vllm.worker.imprint import weighted_sum


def test_any_flipped_bit_and_a_moved_page_change_it(device):
    data = torch.randint(256, (3 * 4096 + 5,), dtype=torch.uint8, generator=torch.manual_seed(0)).to(device)
    before = int(weighted_sum(data))
    for place in (*range(8), 5000, len(data) - 1):
        for bit in (1, 128):
            flipped = data.clone()
            flipped[place] ^= bit
            assert int(weighted_sum(flipped)) != before
    assert int(weighted_sum(torch.cat([data[4096:8192], data[:4096], data[8192:]]))) != before
    assert int(weighted_sum(data.clone())) == before
