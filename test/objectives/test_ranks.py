from pathlib import Path

import pytest
from helpers import save_tiny, torchrun


@pytest.mark.slow
def test_the_gradient_under_ddp_fsdp2_and_zero3_with_uneven_ranks(tmp_path, tied):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    moe = save_tiny(tmp_path / "moe", "qwen3_moe", **experts)
    recurrent = save_tiny(tmp_path / "lfm2", "lfm2", layer_types=["conv", "full_attention"])
    done = torchrun(Path(__file__).with_name("gradient_ranks.py"), tied, moe, recurrent, cwd=tmp_path)
    assert done.stdout.count("equal") == 2 * 18
