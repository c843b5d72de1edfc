"""The retry policy, case by case."""

import pytest

from torchrl_vllm.errors import EngineDiedError, NoRoomError, ResendError, TransportError
from torchrl_vllm.sync.retries import Verdict, after_failure

EXCUSE, RETRY, RELOAD, STREAM, DROP = Verdict


@pytest.mark.parametrize(
    ("error", "beside", "history", "may_stream", "verdict"),
    [
        (TransportError, None, [], False, RETRY),
        (TransportError, TransportError, [], False, RETRY),
        (TransportError, None, [EXCUSE, EXCUSE, STREAM], False, RETRY),
        (TransportError, None, [RETRY], True, DROP),
        (TransportError, None, [RELOAD], False, DROP),
        (TransportError, TransportError, [RETRY], False, DROP),
        (TransportError, EngineDiedError, [RETRY], False, EXCUSE),
        (TransportError, ResendError, [RELOAD] * 3, False, EXCUSE),
        (ResendError, None, [], False, RELOAD),
        (ResendError, EngineDiedError, [RETRY, RELOAD, EXCUSE], False, RELOAD),
        (ResendError, None, [RETRY, RELOAD, RELOAD], False, DROP),
        (NoRoomError, None, [RELOAD] * 3, True, STREAM),
        (NoRoomError, EngineDiedError, [], False, DROP),
        (EngineDiedError, EngineDiedError, [], True, DROP),
        (RuntimeError, None, [], True, DROP),
    ],
)
def test_verdicts(error, beside, history, may_stream, verdict):
    failures = {"engine": error()}
    if beside:
        failures["other"] = beside()
    verdicts = after_failure(failures, {"engine": history}, ["engine"] if may_stream else [])
    assert verdicts.keys() == failures.keys() and verdicts["engine"] is verdict
