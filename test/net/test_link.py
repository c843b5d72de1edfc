"""Many requests on one link: any order, notes, cancelling, and a server that goes."""

import asyncio

import pytest
import torch
from helpers import wait_until

from torchrl_vllm.net import aio, rpc
from torchrl_vllm.net.messages import Request


class Hold(Request[torch.Tensor]):
    number: int


def test_answers_come_in_any_order_and_a_loss_fails_the_rest():
    held = {}

    def hold(request, caller):
        held[request.number] = caller.answer
        return caller.answer

    async def use(listener):
        notes = []
        async with aio.linked(listener.address, 30) as link:
            asked = [link.ask(Hold(number), notes.append) for number in range(4)]
            await asyncio.to_thread(wait_until, lambda: len(held) == 4)
            held[2].note("soon")
            await asyncio.to_thread(held[2].set_result, torch.arange(1 << 20))
            assert (await aio.answer_of(asked[2])).equal(torch.arange(1 << 20)) and notes == ["soon"]
            held[1].set_exception(ValueError("no"))
            with pytest.raises(ValueError, match="no"):
                await aio.answer_of(asked[1])
            asked[3].cancel()
            await asyncio.to_thread(wait_until, held[3].cancelled)
            listener.close()
            with pytest.raises(ConnectionError):
                await aio.answer_of(asked[0])

    listener = rpc.serve({Hold: hold})
    try:
        asyncio.run(use(listener))
    finally:
        listener.close()
