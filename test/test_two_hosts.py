import json

import pytest
from helpers import ROOT, run_python


@pytest.mark.slow
def test_a_sync_and_a_training_step_across_network_namespaces(tied, model):
    done = run_python(ROOT / "test" / "two_hosts.py", tied)
    outcome = json.loads(done.stdout.splitlines()[-1])
    assert outcome["far_exit"] == 0
    for step in outcome["steps"]:
        assert step["stale"] > 1e-2 and step["gap"] < 1e-4
    assert outcome["steps"][0]["bytes"] > sum(parameter.nbytes for parameter in model.parameters())
